"""Each version's own copy of its submodules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.apps.git import (
    SUBMODULE_MODE,
    Git,
    Repository,
)
from llmobs_tui.engine.apps.scope import PathSet, changed_files
from llmobs_tui.engine.core.errors import RunStopped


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
