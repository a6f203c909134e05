"""The temporary checkout in which each version is edited and run, and its removal after a kill."""

import fcntl
import os
import re
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path, PurePosixPath

from llmobs_tui.engine.apps.git import (
    FILE_MODES,
    SUBMODULE_MODE,
    SYMLINK_MODE,
    Git,
    Repository,
    adds_key,
    is_key_file,
    tells_of_a_full_disk,
    tree_of,
)
from llmobs_tui.engine.apps.scope import PathSet, Scope, changed_files, is_plain
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import ExpectedError, RunStopped
from llmobs_tui.engine.core.values import listed

_PREFIX = "llmobs-tui-"
# Marks a worktree as ours, whatever a user's own may be named.
_MARK = "made-by-llmobs-tui"
_MIN_FREE_BYTES = 65_536
_MOST_WATCHED = 20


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


@dataclass(frozen=True)
class Submodule:
    """Paths that go in or out are relative to the top of the outermost repository."""

    path: str
    sha: str
    git: Git  # reads the user's objects, and writes only our index and our copy
    modes: Mapping[str, str]

    def paths_with(self, mode: str) -> list[str]:
        return [f"{self.path}/{path}" for path, each in self.modes.items() if each == mode]

    def changed_files(self) -> tuple[list[str], list[str]]:
        """Those that were edited, and those that are new."""
        if not self.git.folder.is_dir() or self.git.folder.resolve() != self.git.folder:
            return [self.path], []
        edited, new = changed_files(self.git, self.sha, self.modes)
        return [f"{self.path}/{path}" for path in edited], [f"{self.path}/{path}" for path in new]


class SubmoduleCopier:
    def __init__(self, repo: Repository, worktree: Path, index_folder: Path, hidden: PathSet):
        self._repo = repo
        self._worktree = worktree
        self._index_folder = index_folder
        self._hidden = hidden

    def copy(self, sha: str, modes: Mapping[str, str]) -> list[Submodule]:
        """Nested ones too. One that the user has never fetched stays empty, as it is for them."""
        top = Submodule("", sha, self._repo.git, modes)
        copies: list[Submodule] = []
        pending = list(self._inside(top, self._repo.git_folder))
        while pending:
            path, commit, store = pending.pop()
            copies.append(self._write(path, commit, store, number=len(copies)))
            pending += self._inside(copies[-1], store)
        return copies

    def _inside(self, parent: Submodule, store: Path) -> Iterator[tuple[str, str, Path]]:
        """The path, the commit and the git folder of each submodule of `parent`."""
        for inner in (path for path, mode in parent.modes.items() if mode == SUBMODULE_MODE):
            path = f"{parent.path}/{inner}".removeprefix("/")
            if path in self._hidden:
                continue
            (self._worktree / path).mkdir(parents=True, exist_ok=True)
            commit = parent.git.text("rev-parse", f"{parent.sha}:{inner}")
            stores = [*self._in_checkout(path), store / "modules" / _name_of(parent, inner)]
            stores = [each for each in stores if each.is_dir()]
            if found := next((each for each in stores if self._holds(each, commit)), None):
                yield path, commit, found
            elif stores:
                raise RunStopped(
                    f"The submodule {path} is wanted at commit {commit[:12]}, which your copy of "
                    f"it lacks. Run `git fetch` in {self._repo.root / path}, and try again."
                )

    def _in_checkout(self, path: str) -> list[Path]:
        folder = self._repo.root / path
        return [Repository.around(folder).git_folder] if (folder / ".git").exists() else []

    def _holds(self, store: Path, commit: str) -> bool:
        git = Git(self._worktree, {"GIT_DIR": str(store), "GIT_WORK_TREE": str(self._worktree)})
        return git.text_or_none("cat-file", "-e", f"{commit}^{{commit}}") is not None

    def _write(self, path: str, sha: str, store: Path, number: int) -> Submodule:
        place, index = self._worktree / path, self._index_folder / f"submodule-{number}-index"
        index.unlink(missing_ok=True)
        git = Git(place).using(
            GIT_DIR=str(store), GIT_WORK_TREE=str(place), GIT_INDEX_FILE=str(index)
        )
        modes = git.tree(sha).modes
        git.run("read-tree", sha)
        left_out = [
            inner
            for inner, mode in modes.items()
            if mode == SUBMODULE_MODE or f"{path}/{inner}" in self._hidden
        ]
        git.update_index(left_out, "--skip-worktree")
        git.run("checkout-index", "--all", "--force", "--index")
        for file in (place / inner for inner in left_out):
            if not file.is_dir() or file.is_symlink():
                file.unlink(missing_ok=True)  # git before 2.36 writes them all the same
        return Submodule(path, sha, git, modes)


def _name_of(parent: Submodule, path: str) -> str:
    """Git stores a submodule under its name, which stays when it is moved or removed."""
    options = (
        "-z",
        "--blob",
        f"{parent.sha}:.gitmodules",
        "--get-regexp",
        r"^submodule\..*\.path$",
    )
    for entry in (parent.git.text_or_none("config", *options) or "").split("\0"):
        key, _, value = entry.partition("\n")
        if value == path:
            return key.removeprefix("submodule.").removesuffix(".path")
    return path


class Linker:
    """A folder is linked whole, unless something in it must not lead back to the checkout."""

    def __init__(self, scope: Scope, worktree: Path, *, with_data: bool) -> None:
        self._scope = scope
        self._worktree = worktree
        self._with_data = with_data
        self._data = [
            *scope.data_paths,
            *(found for glob in scope.data_globs for found in _expand(scope.root, glob)),
        ]
        self._packages = _workspace_packages(scope)
        apart = [*self._packages, *([] if with_data else self._data)]
        self._split = {str(parent) for path in apart for parent in PurePosixPath(path).parents}

    def link(self) -> None:
        for path in (*self._scope.links, *(self._data if self._with_data else ())):
            self._link(path)

    def _link(self, path: str) -> None:
        source, place = self._scope.root / path, self._worktree / path
        is_hidden = path in self._scope.hidden and not self._with_data
        if is_hidden or not source.exists() or place.parent.resolve() != place.parent:
            return
        if place.is_symlink() or place.is_file():
            return  # the commit's own version wins
        if source.is_dir() and (place.is_dir() or path in self._split):
            for name in set(os.listdir(source)) - {".git"}:
                self._link(str(PurePosixPath(path, name)))
            return
        place.parent.mkdir(parents=True, exist_ok=True)
        package = self._packages.get(path)
        place.symlink_to(source if package is None else self._worktree / package)


def _expand(root: Path, glob: str) -> list[str]:
    found = [root] if glob == "." else root.glob(glob)
    return [glob, *(path.relative_to(root).as_posix() for path in found)]


def _workspace_packages(scope: Scope) -> dict[str, str]:
    """Links in node_modules to the repository's own packages, which must be the candidate's."""
    packages = {}
    for link in scope.links:
        if PurePosixPath(link).name != "node_modules":
            continue
        for entry in (*(scope.root / link).glob("*"), *(scope.root / link).glob("@*/*")):
            target = scope.locate(os.path.realpath(entry)) if entry.is_symlink() else None
            if target is not None and "node_modules" not in PurePosixPath(target).parts:
                packages[entry.relative_to(scope.root).as_posix()] = target
    return packages


class NothingChanged(ExpectedError):
    title = "Nothing changed"


class OutOfScope(ExpectedError):
    title = "Out of scope"


@dataclass(frozen=True)
class Commit:
    """Paths are relative to the config's folder."""

    sha: str
    files: list[str]
    dropped: list[str]  # new files that were left out


class Worktree:
    def __init__(self, repo: Repository, scope: Scope, root: Path, *, with_data: bool) -> None:
        self.root = root
        self.folder = root / scope.prefix  # the copy of the config's folder
        self.scope = scope
        self._repo = repo
        self._record = record_of(repo, root)
        # Ours is kept apart from the index that a proposer's own git commands use.
        self._index = self._record / "own-index"
        location = {"GIT_DIR": str(self._record), "GIT_WORK_TREE": str(root)}
        self._git = Git(root, location | {"GIT_INDEX_FILE": str(self._index)})
        self._linker = Linker(scope, root, with_data=with_data)
        self._copier = SubmoduleCopier(repo, root, self._record, scope.hidden)
        self._submodules: list[Submodule] = []
        self._redirected: dict[str, Path] = {}  # each link that we changed, and its target
        self._sha = ""
        self._indexed: str | None = None  # the commit that our index holds
        self._skipped: list[str] = []  # the paths that it marks as left out
        self._modes: Mapping[str, str] = {}
        self._in_submodules = PathSet()
        self._ever_in_scope: set[str] = set()

    @classmethod
    @contextmanager
    def open(
        cls, repo: Repository, experiment: Experiment, run_id: str, *, with_data: bool = False
    ) -> Iterator["Worktree"]:
        """Empty until `check_out`. `with_data` is for a scorer, which may read the cases."""
        scope = Scope(repo.root, experiment)
        with scratch_worktree(repo, run_id) as root:
            yield cls(repo, scope, root, with_data=with_data)

    def check_out(self, sha: str) -> None:
        """Leaves exactly this commit, less the hidden files, plus the links."""
        Watch(self.root, []).check()
        is_used = bool(self._sha)
        self._load_index(sha)
        if is_used:
            self._repair()
            self._git.run("clean", "-ffdxq")
        self._git.run("checkout-index", "--all", "--force", "--index")
        if (self._record / "HEAD").read_bytes().strip() != sha.encode():
            self._git.run("update-ref", "--no-deref", "HEAD", sha)
        shutil.copy2(self._index, self._record / "index")
        for path in self._skipped:
            self._remove(path)
        self._submodules = self._copier.copy(sha, self._modes)
        self._linker.link()
        self._redirect_links()
        self.folder.mkdir(parents=True, exist_ok=True)

    def watch(self) -> Watch:
        """Over the files as they are now. Those in scope come first: the app needs them."""
        paths = dict.fromkeys([*self.scope.files(self._modes)[:_MOST_WATCHED], *self._modes])
        present = (path for path in paths if os.path.lexists(self.root / path))
        return Watch(self.root, list(islice(present, 2 * _MOST_WATCHED)))

    def files_in_scope(self) -> list[str]:
        """Of the commit checked out, relative to `folder`."""
        return self.scope.from_config(self.scope.files(self._modes))

    def readable_files(self, globs: Iterable[str] | None = None) -> list[str]:
        """Of the commit, with no case, key or link, nearest first. `globs` narrow them down."""
        scope = self.scope
        located = [path for each in globs or () if (path := scope.locate(each)) is not None]
        wanted = PathSet(globs=["."] if globs is None else located)
        files = [
            path
            for path, mode in self._modes.items()
            if mode in FILE_MODES and path in wanted and not scope.withholds(path)
        ]
        return sorted(
            scope.from_config(files), key=lambda path: (path[:3] == "../", path.count("/"), path)
        )

    @property
    def ever_in_scope(self) -> list[str]:
        """From the top of the repository, with those that an earlier version had."""
        return sorted(self._ever_in_scope)

    def commit(self, parent: str, message: str) -> Commit:
        """What the files now hold, as one commit on `parent`, whatever was committed meanwhile."""
        self._load_index(parent)
        edited, new = changed_files(self._git, parent, self._modes)
        for submodule in self._submodules:
            edited_there, new_there = submodule.changed_files()
            edited += edited_there
            new += new_there
        edited = [path for path in edited if not self._is_our_redirect(path)]
        if outside := [path for path in edited if not self._may_change(path)]:
            raise OutOfScope(
                "The change was rejected, because it touches files outside files_to_optimize: "
                f"{self._named(outside)}."
            )
        added, dropped = self._sort_new_files(new)
        changed = sorted([*edited, *added])
        if with_keys := [path for path in changed if adds_key(self._git, parent, path)]:
            raise OutOfScope(
                f"The change was rejected, because it writes a key into {self._named(with_keys)}."
            )
        if not changed:
            stray = (
                f" New files outside it were dropped: {self._named(dropped)}." if dropped else ""
            )
            raise NothingChanged(f"No file in files_to_optimize was changed.{stray}")
        self._indexed = None
        self._git.update_index(changed, "--add", "--remove", "--replace")
        self._indexed = sha = self._git.commit_index(parent, message)
        self._load_index(sha)
        return Commit(sha, self.scope.from_config(changed), self.scope.from_config(dropped))

    def _load_index(self, sha: str) -> None:
        self._sha, self._modes = sha, tree_of(self._repo.root, sha).modes
        self._in_submodules = PathSet(self._with_mode(SUBMODULE_MODE))
        self._ever_in_scope.update(self.scope.files(self._modes))
        left_out = self._left_out()
        if left_out != self._skipped:
            self._index.unlink(missing_ok=True)  # otherwise it keeps its marks
        is_fresh = not self._index.exists()
        if is_fresh or sha != self._indexed:
            self._git.run("read-tree", "--reset", sha)
        if is_fresh:
            # These stay in every commit that we make, so that no diff shows them deleted.
            self._git.update_index(left_out, "--skip-worktree")
        self._indexed, self._skipped = sha, left_out

    def _left_out(self) -> list[str]:
        hidden = [
            path
            for path, mode in self._modes.items()
            if path in self.scope.hidden or (mode == SYMLINK_MODE and self._leads_to_data(path))
        ]
        return hidden + self._with_mode(SUBMODULE_MODE)

    def _with_mode(self, wanted: str) -> list[str]:
        return [path for path, mode in self._modes.items() if mode == wanted]

    def _redirect_links(self) -> None:
        """A committed link into the checkout would read the user's files, and write to them."""
        own = self._with_mode(SYMLINK_MODE)
        inner = [path for each in self._submodules for path in each.paths_with(SYMLINK_MODE)]
        self._redirected = {}
        for link in (*own, *inner):
            place = self.root / link
            target = (
                self.scope.link_into_checkout(link, os.readlink(place))
                if place.is_symlink()
                else None
            )
            # One to an ignored file stays: only the checkout has that.
            if target is not None and (
                os.path.lexists(self.root / target)
                or target in self._ever_in_scope
                or target in self.scope.hidden
            ):
                place.unlink()
                place.symlink_to(self.root / target)
                self._redirected[link] = self.root / target
        # Or a proposer's `git restore` would undo that.
        proposers_git = self._git.using(GIT_INDEX_FILE=str(self._record / "index"))
        proposers_git.update_index(
            (link for link in own if link in self._redirected), "--skip-worktree"
        )

    def _is_our_redirect(self, path: str) -> bool:
        place = self.root / path
        return place.is_symlink() and place.readlink() == self._redirected.get(path)

    def _leads_to_data(self, link: str) -> bool:
        target = self.scope.locate(os.path.realpath(self._repo.root / link))
        return target is not None and target in self.scope.hidden

    def _remove(self, path: str) -> None:
        place = self.root / path
        if os.path.lexists(place) and place.parent.resolve() == place.parent:
            remove_tree(place)

    def _repair(self) -> None:
        """Undo what a proposer that was killed, or careless, may have done to git's own files."""
        remove_tree(self.root / ".git")
        (self.root / ".git").write_bytes(b"gitdir: %b\n" % bytes(self._record))
        for name in ("index.lock", "HEAD.lock", "MERGE_HEAD"):
            (self._record / name).unlink(missing_ok=True)

    def _may_change(self, path: str) -> bool:
        is_link = self._modes.get(path) == SYMLINK_MODE
        is_foreign = path in self._in_submodules
        return self.scope.covers(path) and is_plain(self.root, path) and not (is_link or is_foreign)

    def _sort_new_files(self, new: list[str]) -> tuple[list[str], list[str]]:
        """Those to commit, and those to drop."""
        added: list[str] = []
        dropped: list[str] = []
        for path in new:
            if path in self.scope.linked or path in self.scope.hidden:
                continue
            is_kept = self._may_change(path) and not is_key_file(path) and not path.endswith("/")
            (added if is_kept else dropped).append(path)
        return added, dropped

    def _named(self, paths: list[str]) -> str:
        return listed(self.scope.from_config(paths))
