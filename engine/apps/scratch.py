"""Where worktrees lie, what may befall them there, and their removal, also after a kill."""

import fcntl
import os
import re
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from llmobs_tui.engine.apps.git import Repository, tells_of_a_full_disk
from llmobs_tui.engine.core.errors import RunStopped

_PREFIX = "llmobs-tui-"
# Marks a worktree as ours, whatever a user's own may be named.
_MARK = "made-by-llmobs-tui"
_LEAST_ROOM_BYTES = 65_536


@dataclass(frozen=True)
class Watch:
    """Tells a fault of the temporary folder from one of the version that lies in it.

    Each check raises `RunStopped`. A resumed run makes a new worktree.
    """

    root: Path
    files: Sequence[str]  # some that the version has

    def check(self) -> None:
        """Cheap enough for every call: an app that misses its files may answer all the same."""
        paths = (os.path.join(self.root, path) for path in self.files or [""])
        if not any(map(os.path.lexists, paths)):
            raise self._deleted(f"The worktree {self.root}")

    def check_room(self, failure: str = "") -> None:
        """`failure` is what the version or its proposer said. It may have cleaned up since."""
        self.check()
        try:
            with tempfile.TemporaryFile(dir=self.root) as probe:
                probe.write(bytes(_LEAST_ROOM_BYTES))
        except OSError as error:
            raise self._full(f"{error.strerror}.") from None
        if tells_of_a_full_disk(failure):
            raise self._full(failure)

    def check_each_file(self) -> None:
        for path in self.files:
            if not os.path.lexists(self.root / path):
                raise self._deleted(f"The file {path} of the worktree {self.root}")

    def _deleted(self, what: str) -> RunStopped:
        return RunStopped(
            f"{what} was deleted while it was in use. That is held against no version. Resume, "
            "and if something cleans that folder, set TMPDIR to another."
        )

    def _full(self, cause: str) -> RunStopped:
        return RunStopped(
            f"There is no room to write, with the worktree in {self.root.parent}: {cause}\n"
            "That is held against no version. Make room, or set TMPDIR to another folder, and "
            "resume."
        )


@contextmanager
def scratch_worktree(repo: Repository, name: str) -> Iterator[Path]:
    """A detached worktree with no files yet, in a private folder."""
    _clear_abandoned(repo)
    stem = f"{_PREFIX}{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{zlib.crc32(bytes(repo.root)):08x}"
    parent = Path(tempfile.gettempdir()).resolve()
    if parent.is_relative_to(repo.root):
        parent = Path("/tmp").resolve()
    choices = (parent / (f"{stem}-{number}" if number else stem) for number in count())
    path = next(choice for choice in choices if not _is_in_use(choice))
    _remove(repo, path)
    path.mkdir(mode=0o700)
    # The system frees this lock when we die, which is how the next run knows.
    lock = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        repo.git.run("worktree", "add", "--quiet", "--detach", "--no-checkout", str(path), "HEAD")
        (record_of(repo, path) / _MARK).touch()
        yield path
    finally:
        _remove(repo, path)
        os.close(lock)


def record_of(repo: Repository, worktree: Path) -> Path:
    """The folder in which git keeps a worktree's HEAD and index."""
    return repo.git_folder / "worktrees" / worktree.name


def remove_tree(path: Path) -> None:
    """Follows no link, and takes read-only folders too, which some build tools leave."""
    if path.is_symlink() or path.is_file():
        path.unlink()
        return
    shutil.rmtree(path, ignore_errors=True)
    for folder, children, _ in os.walk(path):
        for each in (Path(folder), *(Path(folder, child) for child in children)):
            if not each.is_symlink():
                with suppress(OSError):
                    each.chmod(stat.S_IRWXU)
    shutil.rmtree(path, ignore_errors=True)


def _clear_abandoned(repo: Repository) -> None:
    """Only our own: `git worktree prune` would also forget the user's on an unplugged disk."""
    for pointer in (repo.git_folder / "worktrees").glob(f"{_PREFIX}*/gitdir"):
        with suppress(OSError):
            path = (pointer.parent / pointer.read_text().rstrip("\n")).parent
            is_ours = (pointer.parent / _MARK).exists() and path.name == pointer.parent.name
            if is_ours and path.is_dir() and not _is_in_use(path):
                _remove(repo, path)


def _is_in_use(path: Path) -> bool:
    try:
        lock = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    except PermissionError:
        return True
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(lock)
    return False


def _remove(repo: Repository, path: Path) -> None:
    remove_tree(path)
    remove_tree(record_of(repo, path))
    with suppress(OSError):
        record_of(repo, path).parent.rmdir()
