"""The temporary checkout in which each version is edited and run.

It is no worktree to git: its own `.git` has no history, and does not lead to the user's.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from llmobs_tui.engine.apps.baseline import untracked_files
from llmobs_tui.engine.apps.copies import Copies
from llmobs_tui.engine.apps.git import (
    FILE_MODES,
    SUBMODULE_MODE,
    SYMLINK_MODE,
    Git,
    Repository,
    adds_key,
    tree_of,
)
from llmobs_tui.engine.apps.scope import PathSet, Scope, changed_files, is_plain
from llmobs_tui.engine.apps.scratch import Watch, record_of, remove_tree, scratch_folder
from llmobs_tui.engine.apps.secrets import is_key_file, is_secret_settings
from llmobs_tui.engine.apps.submodules import Submodule, SubmoduleCopier
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.values import listed
from llmobs_tui.engine.store.folder import HOME

_MOST_WATCHED = 20
_PROSE = (".md", ".txt", ".rst")
_OWN_CONFIG = """
[user]
name = llmobs-tui
email = llmobs-tui@localhost
[gc]
auto = 0
[maintenance]
auto = false
"""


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
    def __init__(
        self,
        repo: Repository,
        scope: Scope,
        root: Path,
        untracked: Mapping[str, Path],
        *,
        with_data: bool,
    ) -> None:
        self.root = root
        self.folder = root / scope.prefix  # the copy of the config's folder
        self.scope = scope
        self._repo = repo
        self._untracked = untracked
        self._with_data = with_data
        self._record = record_of(repo, root)
        self._index = self._record / "index"
        location = {"GIT_DIR": str(repo.git_folder), "GIT_WORK_TREE": str(root)}
        self._git = Git(root, location | {"GIT_INDEX_FILE": str(self._index)})
        self._copies = Copies(scope, root, self._is_copied)
        self._copier = SubmoduleCopier(repo, root, self._record, scope.hidden)
        self._submodules: list[Submodule] = []
        self._redirected: dict[str, Path] = {}  # each link that we changed, and its target
        self._for_app_only = {path for path, file in untracked.items() if is_secret_settings(file)}
        self._for_proposer = False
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
        untracked = untracked_files(repo, scope, run_id) if experiment.searches else {}
        with scratch_folder(repo, run_id, holds_cases=with_data) as root:
            yield cls(repo, scope, root, untracked, with_data=with_data)

    def hide(self, files: Collection[str]) -> None:
        """Further files that hold cases. The app keeps one that the config says it needs."""
        scope = self.scope
        needed = (
            p for p in files if p in scope.links or (p in scope.linked and p.endswith(_PROSE))
        )
        self._for_app_only -= set(files)
        self._for_app_only |= {path for path in needed if path not in scope.hidden}
        scope.hidden.files.update(files)

    @property
    def sealed(self) -> list[str]:
        """The real paths, outside the worktree, of the cases and of the history."""
        scope = self.scope
        names = [HOME, *scope.data_globs, *scope.hidden.files]
        paths = [self._repo.git_folder, *scope.data_sources, *(scope.root / n for n in names)]
        return [] if self._with_data else [os.path.realpath(path) for path in paths]

    def check_out(self, sha: str, *, for_proposer: bool = False) -> None:
        """Leaves exactly this commit, less the hidden files, plus fresh copies of others."""
        Watch(self.root, []).check()
        self._for_proposer = for_proposer
        self._load_index(sha)
        self._copies.remove_all_but(
            self._modes.keys() - self._skipped, self._for_app_only if for_proposer else ()
        )
        self._git.run("checkout-index", "--all", "--force", "--index")
        for path in self._skipped:  # git before 2.36 writes them all the same
            if not (self._copies.has(path) or self._modes[path] == SUBMODULE_MODE):
                self._remove(path)
        self._submodules = self._copier.copy(sha, self._modes)
        scope = self.scope
        for path in (*scope.links, *(scope.data_in_checkout() if self._with_data else ())):
            self._copies.add(path, scope.root / path)
        for path, source in self._untracked.items():
            self._copies.add(path, source)
        self._redirect_links()
        self.folder.mkdir(parents=True, exist_ok=True)
        shutil.copytree(self._empty_repository, self.root / ".git")

    def start_history(self) -> None:
        """For a proposer that uses git: the files become the only commit of its repository."""
        inner = (f"{each.path}/{path}" for each in self._submodules for path in each.modes)
        places = ((path, self.root / path) for path in (*self._modes, *inner))
        git = Git(self.root)
        git.update_index((path for path, at in places if at.is_file() or at.is_symlink()), "--add")
        tree = git.text("write-tree")
        git.run("update-ref", "HEAD", git.text("commit-tree", "--no-gpg-sign", "-m", "Start", tree))

    @cached_property
    def _empty_repository(self) -> Path:
        """With one commit, since apps ask git for their root folder and their version."""
        git, folder = Git(self._record), self._record / ".git"
        git.run("init", "--quiet", "--template=", "--initial-branch=main")
        with (folder / "config").open("a") as config:
            config.write(_OWN_CONFIG)
        git.run("commit", "--quiet", "--allow-empty", "--no-gpg-sign", "--message", "Start")
        remove_tree(folder / "logs")
        return folder

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """Paths into the checkout lead here instead. For the app, those that only it has stay."""
        checkout, sealed = str(self.scope.root), PathSet(self.sealed)

        def moved(part: str) -> str:
            real = os.path.realpath(part) if re.match("/(?!/)", part) else ""  # `//` is of a URL
            if f"{real}/".startswith(f"{checkout}/"):
                copy = f"{self.root}{real.removeprefix(checkout)}"
                is_moved = self._for_proposer or real in sealed or os.path.exists(copy)
                return copy if is_moved else part
            if real in sealed:
                return ""
            return self.relocated(part) if self._for_proposer else part

        return {
            name: os.pathsep.join(map(moved, value.split(os.pathsep)))
            for name, value in env.items()
            if name != "OLDPWD"
        }

    def relocated(self, text: str) -> str:
        """With the worktree's path wherever it names the checkout's."""
        checkout = rf"(?<![\w.-]){re.escape(str(self.scope.root))}(?![\w.-])"
        return re.sub(checkout, lambda _: str(self.root), text)

    def watch(self) -> Watch:
        """Over the files as they are now. Those in scope come first: the app needs them."""
        paths = dict.fromkeys([*self.scope.files(self._modes)[:_MOST_WATCHED], *self._modes])
        present = (path for path in paths if os.path.lexists(self.root / path))
        return Watch(self.root, list(islice(present, 2 * _MOST_WATCHED)))

    def files_in_scope(self) -> list[str]:
        """Of the commit checked out, relative to `folder`."""
        return self.scope.from_config(self.scope.files(self._modes))

    def readable_files(self, globs: Iterable[str] | None = None) -> list[str]:
        """With no case, key or link, nearest first. An untracked one only if `globs` name it."""
        scope = self.scope
        located = [path for each in globs or () if (path := scope.locate(each)) is not None]
        wanted = PathSet(globs=["."] if globs is None else located)
        untracked = dict.fromkeys(() if globs is None else self._untracked, FILE_MODES[0])
        files = [
            path
            for path, mode in (untracked | dict(self._modes)).items()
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
        self._modes = tree_of(self._repo.root, sha).modes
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

    def _is_copied(self, path: str) -> bool:
        if path in self._for_app_only:
            return not self._for_proposer
        is_hidden = path in self.scope.hidden and not self._with_data
        return not (is_hidden or path in self._ever_in_scope)

    def _redirect_links(self) -> None:
        """A committed link into the checkout would read the user's files, and write to them."""
        inner = [path for each in self._submodules for path in each.paths_with(SYMLINK_MODE)]
        self._redirected = {}
        for link in (*self._with_mode(SYMLINK_MODE), *inner):
            place = self.root / link
            text = os.readlink(place) if place.is_symlink() else "."
            if (target := self.scope.link_into_checkout(link, text)) is not None:
                place.unlink()
                place.symlink_to(self.root / target)
                self._redirected[link] = self.root / target
                self._copies.add_if_missing(target)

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

    def _may_change(self, path: str) -> bool:
        is_link = self._modes.get(path) == SYMLINK_MODE
        is_foreign = path in self._in_submodules
        return self.scope.covers(path) and is_plain(self.root, path) and not (is_link or is_foreign)

    def _sort_new_files(self, new: list[str]) -> tuple[list[str], list[str]]:
        """Those to commit, and those to drop."""
        added: list[str] = []
        dropped: list[str] = []
        for path in new:
            if path in self.scope.linked or path in self.scope.hidden or self._copies.has(path):
                continue
            is_kept = self._may_change(path) and not is_key_file(path) and not path.endswith("/")
            (added if is_kept else dropped).append(path)
        return added, dropped

    def _named(self, paths: list[str]) -> str:
        return listed(self.scope.from_config(paths))
