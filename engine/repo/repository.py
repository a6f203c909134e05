"""The user's repository. We add objects and refs of our own to it, and change nothing else."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.repo.git import Git, GitFailed
from llmobs_tui.engine.store.folder import HOME
from llmobs_tui.engine.store.state import RunState

_OUR_REFS = "refs/auto-experiment"
_FIRST_COMMIT = 'git add -A && git commit -m "Start"'
_IGNORE_FIRST = "List .env and other private or large files in .gitignore, then run"


@dataclass(frozen=True)
class Repository:
    root: Path
    git_folder: Path  # the one that all of its worktrees share

    @classmethod
    def around(cls, folder: Path) -> "Repository":
        try:
            found = Git(folder).text("rev-parse", "--show-toplevel", "--git-common-dir")
        except GitFailed as error:
            if "not a git repository" not in error.message:
                raise InputError(error.message) from None
            raise InputError(
                f"{folder} is not in a git repository, and each version of the app is a commit. "
                f"{_IGNORE_FIRST}:\n  cd {shlex.quote(str(folder))} && git init && {_FIRST_COMMIT}"
            ) from None
        root, git_folder = found.split("\n")
        return cls(Path(root).resolve(), (folder / git_folder).resolve())

    @classmethod
    def of_run(cls, state: RunState) -> "Repository":
        """The one in which the run can go on. Raises `InputError` with what to do."""
        created = state.created
        root = Path(created.repo_root or "")
        if not (root / ".git").exists():
            raise InputError(
                f"Run {created.id} was made in {root}, which is no repository on this machine. To "
                f"go on in another clone, put the run's folder in that clone's {HOME}/runs."
            )
        repo = cls.around(root)
        needed = dict.fromkeys([state.versions[0].sha, state.best.sha])
        if change := state.changes.get(len(state.rows)):
            needed[change.sha] = None
        for sha in needed:
            repo.require(sha, created.id)
        return repo

    @property
    def git(self) -> Git:
        return Git(self.root)

    def head(self) -> str:
        if sha := self._commit_named("HEAD"):
            return sha
        raise InputError(
            f"The repository {self.root} has no commit yet. {_IGNORE_FIRST}:\n"
            f"  cd {shlex.quote(str(self.root))} && {_FIRST_COMMIT}"
        )

    def resolve(self, ref: str) -> str:
        if sha := self._commit_named(ref):
            return sha
        raise InputError(f"{ref} is no commit, branch or tag of the repository {self.root}.")

    def require(self, sha: str, run_id: str) -> None:
        if self._commit_named(sha) is None:
            refs = f"{_OUR_REFS}/{run_id}/*"
            raise InputError(
                f"Run {run_id} needs commit {sha[:12]}, which {self.root} does not have: a clone "
                "leaves out the commits that a run makes. Go on where the run began, or bring "
                f"them here from that repository, and try again:\n"
                f"  git fetch PATH_TO_IT {shlex.quote(f'{refs}:{refs}')}"
            )

    def current_branch(self) -> str | None:
        """None on a detached HEAD."""
        return self.git.text("branch", "--show-current") or None

    def remote_url(self) -> str | None:
        """Of `origin`, or else of the first remote, without credentials."""
        listed = self.git.text_or_none("config", "--get-regexp", r"^remote\..*\.url$") or ""
        urls = dict(line.partition(" ")[::2] for line in listed.splitlines())
        url = urls.get("remote.origin.url") or next(iter(urls.values()), None)
        if url is None or "://" not in url:
            return url
        return re.split(r"[?#]", re.sub(r"(?<=://).*@", "", url))[0]

    def diff(self, a: str, b: str) -> str:
        """For people to read. Plumbing, so no diff setting of the user's changes it."""
        return self.git.run("diff-tree", "-r", "-p", a, b).decode(errors="replace")

    def set_branch(self, name: str, sha: str) -> bool:
        """Leaves the branch alone while the user has it checked out, as it is then theirs."""
        ref = f"refs/heads/{name}"
        if self.git.text("for-each-ref", "--format=%(worktreepath)", ref):
            return self.resolve(ref) == sha
        self.git.run("update-ref", ref, sha)
        return True

    def keep_reachable(self, run_id: str, name: int | str, sha: str) -> None:
        """So that `git gc` leaves it."""
        self.git.run("update-ref", f"{_OUR_REFS}/{run_id}/{name}", sha)

    def _commit_named(self, ref: str) -> str | None:
        name = f"{ref}^{{commit}}"
        return self.git.text_or_none("rev-parse", "--verify", "--quiet", "--end-of-options", name)
