"""The temporary folder of a worktree, its faults, and its removal after a kill."""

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

from llmobs_tui.engine.apps.git import (
    Repository,
    tells_of_a_full_disk,
)
from llmobs_tui.engine.core.errors import RunStopped

_PREFIX = "llmobs-tui-"
_MIN_FREE_BYTES = 65_536


@dataclass(frozen=True)
class Watch:
    """Tells a deleted or full temporary folder from a fault of the version in it.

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
        """`failure` is the app's or proposer's error, which may have freed the space again."""
        self.check()
        try:
            with tempfile.TemporaryFile(dir=self.root) as probe:
                probe.write(bytes(_MIN_FREE_BYTES))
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
def scratch_folder(repo: Repository, name: str, *, holds_cases: bool) -> Iterator[Path]:
    """Empty and private. One that holds cases lies far from those in which proposers work."""
    _clear_abandoned(repo)
    stem = f"{_PREFIX}{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{zlib.crc32(bytes(repo.root)):08x}"
    parent = Path(tempfile.gettempdir()).resolve()
    if holds_cases:
        parent, stem = repo.own_folder, f"{stem}-scorer"  # its record goes by its name alone
    elif parent.is_relative_to(repo.root):
        parent = Path("/tmp").resolve()
    choices = (parent / (f"{stem}-{number}" if number else stem) for number in count())
    path = next(choice for choice in choices if not _is_in_use(choice))
    _remove(repo, path)
    path.mkdir(mode=0o700, parents=True)
    # The system frees this lock when we die, which is how the next run knows.
    lock = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        record_of(repo, path).mkdir(parents=True)
        (record_of(repo, path) / "place").write_bytes(bytes(path))
        yield path
    finally:
        _remove(repo, path)
        os.close(lock)


def record_of(repo: Repository, worktree: Path) -> Path:
    """The folder in which we keep a worktree's index, and note where it is."""
    return repo.own_folder / "worktrees" / worktree.name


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
    for pointer in (repo.own_folder / "worktrees").glob(f"{_PREFIX}*/place"):
        with suppress(OSError):
            path = Path(os.fsdecode(pointer.read_bytes()))
            if path.name == pointer.parent.name and not _is_in_use(path):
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
