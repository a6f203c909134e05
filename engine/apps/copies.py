"""What a worktree gets from outside its commit: the files of `[app] link`, and untracked ones.

They are copies, so that no version's write reaches the checkout or the next version. Each is made
once, and again only after it was changed, so a big folder costs little after the first version.
"""

import os
import posixpath
import shutil
import stat
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from llmobs_tui.engine.apps.scope import Scope, is_plain
from llmobs_tui.engine.apps.scratch import Watch, remove_tree
from llmobs_tui.engine.core.errors import RunStopped

_Stamp = tuple[int, ...]


class Copies:
    """Paths are relative to the top of the checkout and of the worktree alike."""

    def __init__(self, scope: Scope, root: Path, is_wanted: Callable[[str], bool]) -> None:
        self._scope = scope
        self._root = root
        self._is_wanted = is_wanted
        self._stamps: dict[str, _Stamp] = {}
        self._folders: set[str] = set()

    def has(self, path: str) -> bool:
        """Whether it is a copy, and still as it was made."""
        try:
            return path in self._stamps and self._stamps[path] == _stamp(f"{self._root}/{path}")
        except OSError:
            return False

    def remove_all_but(self, committed: Collection[str], unwanted: Iterable[str]) -> None:
        """Unchanged copies stay too, unless they are `unwanted`."""
        for path in unwanted:
            self._stamps.pop(path, None)
        folders = self._folders | _folders_of(committed)
        stamps, pending = {}, [""]
        while pending:
            folder = pending.pop()
            if not os.access(self._root / folder, os.R_OK | os.W_OK | os.X_OK):
                (self._root / folder).chmod(stat.S_IRWXU)
            for entry in list(os.scandir(self._root / folder)):
                path, is_folder = folder + entry.name, entry.is_dir(follow_symlinks=False)
                if is_folder and path in folders:
                    pending.append(f"{path}/")
                elif self.has(path) and not entry.is_symlink():  # its target may need copying again
                    stamps[path] = self._stamps[path]
                elif is_folder:
                    remove_tree(Path(entry))
                elif path not in committed:
                    os.unlink(entry)
        self._stamps = stamps

    def add(self, path: str, source: Path) -> None:
        """A file or a folder, or what it links to. The commit's own version of a file wins."""
        folder = posixpath.dirname(path)
        if not (source.exists() and is_plain(self._root, folder) and self._is_wanted(path)):
            return
        try:
            (self._root / folder).mkdir(parents=True, exist_ok=True)
            self._folders |= _folders_of([path])
            # A link into the checkout stays one, since the commit may have its target.
            is_inside = source.is_symlink() and source.resolve().is_relative_to(self._scope.root)
            self._copy(path, str(source if is_inside else source.resolve()))
        except OSError as error:
            Watch(self._root, []).check_room(str(error))
            raise RunStopped(f"{source} cannot be copied for the app: {error}") from None

    def add_if_missing(self, path: str) -> None:
        """The target of a link."""
        if not os.path.lexists(self._root / path) and ".git" not in path.split("/"):
            self.add(path, self._scope.root / path)

    def _copy(self, path: str, source: str) -> None:
        if path in self._stamps or not self._is_wanted(path):
            return
        place = f"{self._root}/{path}"
        with suppress(FileNotFoundError):  # the user's own programs go on writing and deleting
            mode = os.lstat(source).st_mode
            if stat.S_ISDIR(mode) and not (os.path.islink(place) or os.path.isfile(place)):
                os.makedirs(place, exist_ok=True)
                self._folders.add(path)
                for name in set(os.listdir(source)) - {".git"}:
                    self._copy(f"{path}/{name}".removeprefix("./"), f"{source}/{name}")
            elif os.path.lexists(place) or not (stat.S_ISLNK(mode) or stat.S_ISREG(mode)):
                return
            elif stat.S_ISREG(mode):
                shutil.copy2(source, place)
                if mode & stat.S_IXUSR and mode & stat.S_IWUSR:
                    self._move_interpreter(Path(place))
                self._stamps[path] = _stamp(place)
            else:
                self._link(path, Path(os.path.realpath(source)))

    def _move_interpreter(self, script: Path) -> None:
        """Or the `pip` of a copied environment would install into the user's."""
        old, new = (b"#!%b/" % bytes(top) for top in (self._scope.root, self._root))
        with script.open("rb") as file:
            if file.read(len(old)) != old:
                return
            rest = file.read()
        if os.fsdecode(rest.partition(b"\n")[0]) in self._scope.linked:
            script.write_bytes(new + rest)

    def _link(self, path: str, target: Path) -> None:
        checkout, place = self._scope.root, self._root / path
        if target.is_relative_to(checkout):
            inner = target.relative_to(checkout).as_posix()
            place.symlink_to(self._root / inner)
            self.add_if_missing(inner)
        elif any(each.resolve().is_relative_to(target) for each in self._out_of_reach):
            return
        elif target.is_file() and os.access(target, os.W_OK) and not os.access(target, os.X_OK):
            shutil.copy2(target, place)  # a program stays a link, as an interpreter must
        else:
            place.symlink_to(target)
        self._stamps[path] = _stamp(str(place))

    @property
    def _out_of_reach(self) -> list[Path]:
        return [self._scope.root, *self._scope.data_sources]


def _stamp(file: str) -> _Stamp:
    status = os.lstat(file)
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _folders_of(paths: Iterable[str]) -> set[str]:
    folders = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders
