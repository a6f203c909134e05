"""The user's repository: reading it, keeping a run's commits in it, and applying a change to it.

Git runs so that hooks, signing, identity and inherited variables cannot interfere.
"""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from llmobs_tui.engine.apps.secrets import count_keys, masked_diff
from llmobs_tui.engine.core.errors import ExpectedError, InputError, RunFailed, RunStopped
from llmobs_tui.engine.core.redaction import without_secrets
from llmobs_tui.engine.core.values import listed
from llmobs_tui.engine.store.folder import HOME
from llmobs_tui.engine.store.state import RunState

FILE_MODES = ("100644", "100755")
SYMLINK_MODE = "120000"
SUBMODULE_MODE = "160000"
_ABSENT = "000000"
_EXECUTABLE = FILE_MODES[1]

# A hook or an alias that starts us sets these, and they would aim git at the user's own index.
_LOCATION_VARIABLES = frozenset(
    {
        "GIT_DIR",
        "GIT_WORK_TREE",
        "GIT_INDEX_FILE",
        "GIT_COMMON_DIR",
        "GIT_OBJECT_DIRECTORY",
        "GIT_ALTERNATE_OBJECT_DIRECTORIES",
        "GIT_NAMESPACE",
        "GIT_PREFIX",
    }
)
_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.ignoreStat=false",
    "core.quotePath=false",
    "core.safecrlf=false",
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "core.untrackedCache=false",
    "i18n.commitEncoding=UTF-8",
    "submodule.recurse=false",
)
_ENVIRONMENT = {
    "GIT_AUTHOR_NAME": "llmobs-tui",
    "GIT_AUTHOR_EMAIL": "llmobs-tui@localhost",
    "GIT_COMMITTER_NAME": "llmobs-tui",
    "GIT_COMMITTER_EMAIL": "llmobs-tui@localhost",
    "GIT_OPTIONAL_LOCKS": "0",  # or `git status` rewrites the user's index
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C",
}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded|\bENOSPC\b", re.IGNORECASE)
# A terminal would obey these in `git log`.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_OUR_REFS = "refs/auto-experiment"
_FIRST_COMMIT = 'git add -A && git commit -m "Start"'
_IGNORE_FIRST = "List .env and other private or large files in .gitignore, then run"


class GitFailed(RunFailed):
    title = "Git failed"


def tells_of_a_full_disk(text: str) -> bool:
    return _DISK_FULL.search(text) is not None


def without_git_location(env: Mapping[str, str]) -> dict[str, str]:
    """The environment for any program that runs in a worktree."""
    return {name: value for name, value in env.items() if name not in _LOCATION_VARIABLES}


@dataclass(frozen=True)
class Tree:
    """The paths of a commit."""

    modes: Mapping[str, str]
    sizes: Mapping[str, int]


@dataclass(frozen=True)
class Git:
    folder: Path
    env: Mapping[str, str] = field(default_factory=dict)

    def using(self, **env: str) -> "Git":
        return Git(self.folder, {**self.env, **env})

    def run(self, *arguments: str, stdin: bytes = b"") -> bytes:
        done = self._attempt(arguments, stdin)
        # Until git has a session of its own, a signal for our process group ends it too.
        if -done.returncode in _STOP_SIGNALS:
            done = self._attempt(arguments, stdin)
        if done.returncode == 0:
            return done.stdout
        what, cause = f"git {arguments[0]} in {self.folder}", done.stderr.decode(errors="replace")
        if done.returncode < 0:
            number = -done.returncode
            raise RunStopped(f"{what} was ended by signal {number} ({signal.strsignal(number)}).")
        if tells_of_a_full_disk(cause):
            last = cause.strip().splitlines()[-1]
            raise RunStopped(f"The disk is full, for {what}: {last}. Make room, and resume.")
        raise GitFailed(f"{what}: {cause.strip() or f'exit status {done.returncode}'}")

    def _attempt(
        self, arguments: tuple[str, ...], stdin: bytes
    ) -> subprocess.CompletedProcess[bytes]:
        settings = [part for setting in _SETTINGS for part in ("-c", setting)]
        try:
            return subprocess.run(
                ["git", *settings, *arguments],
                cwd=self.folder,
                env={**without_git_location(os.environ), **_ENVIRONMENT, **self.env},
                input=stdin,
                capture_output=True,
                # Neither Ctrl-C nor our own death stops git halfway, with a lock still held.
                start_new_session=True,
            )
        except FileNotFoundError:
            if self.folder.is_dir():
                raise InputError("git is not installed, or is not on PATH.") from None
            raise InputError(f"The folder {self.folder} does not exist.") from None

    def text(self, *arguments: str) -> str:
        return os.fsdecode(self.run(*arguments)).removesuffix("\n")

    def text_or_none(self, *arguments: str) -> str | None:
        try:
            return self.text(*arguments)
        except GitFailed:
            return None

    def records(self, *arguments: str) -> list[str]:
        """The output of a command that was given `-z`."""
        return self.text(*arguments).split("\0")[:-1]

    def tree(self, sha: str) -> "Tree":
        modes, sizes = {}, {}
        for entry in self.records("ls-tree", "-r", "-l", "-z", "--full-tree", sha):
            about, _, path = entry.partition("\t")
            modes[path], _, _, size = about.split()
            sizes[path] = int(size) if size.isdecimal() else 0
        return Tree(modes, sizes)

    def file_at(self, sha: str, path: str) -> bytes:
        """As a checkout would write it."""
        return self.run("cat-file", "--filters", f"{sha}:{path}")

    def update_index(self, paths: Iterable[str], *flags: str) -> None:
        if listed := b"".join(os.fsencode(path) + b"\0" for path in paths):
            self.run("update-index", *flags, "-z", "--stdin", stdin=listed)

    def commit_index(self, parent: str, message: str) -> str:
        masked = without_secrets(message).replace("\r\n", "\n").strip()
        text = _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], masked) + "\n"
        arguments = ("commit-tree", "--no-gpg-sign", "-p", parent, self.text("write-tree"))
        return self.run(*arguments, stdin=text.encode(errors="replace")).decode().strip()


@lru_cache(maxsize=8)  # a commit never changes, and a run goes back to the same few
def tree_of(root: Path, sha: str) -> Tree:
    """`sha` must not be a name that can move, such as a branch."""
    return Git(root).tree(sha)


def adds_key(git: Git, parent: str, path: str) -> bool:
    """Whether the file holds a key that the user has not already committed there."""
    file = git.folder / path
    if file.is_symlink() or not file.is_file():
        return False
    found = count_keys(path, file.read_bytes().decode(errors="replace"))
    return found > 0 and found > count_keys(
        path, git.text_or_none("cat-file", "blob", f"{parent}:{path}") or ""
    )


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
        undecided = [trial.sha for trial in state.trials if trial.iteration == len(state.rows)]
        for sha in dict.fromkeys([state.versions[0].sha, state.best.sha, *filter(None, undecided)]):
            repo.require(sha, created.id)
        return repo

    @property
    def git(self) -> Git:
        return Git(self.root)

    @property
    def own_folder(self) -> Path:
        """For what must outlive a run's folder, or never be sent along with it."""
        return self.git_folder / "llmobs-tui"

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

    def diff(self, a: str, b: str, paths: Sequence[str] = ()) -> str:
        """For people to read. Plumbing, so no diff setting of the user's changes it."""
        diff = self.git.run("diff-tree", "-r", "-p", a, b, "--", *paths)
        return masked_diff(diff.decode(errors="replace"))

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


class NotApplied(ExpectedError):
    title = "Not applied"


class _Conflict(Exception):
    pass


@dataclass(frozen=True)
class _Content:
    data: bytes | None  # None: there is no file
    permissions: int | None = None


def apply_change(repo: Repository, start: str, best: str) -> list[str]:
    """Writes every file or none, merged with the user's edits. Returns the paths that changed."""
    fields = repo.git.records("diff-tree", "-r", "-z", "--no-renames", start, best)
    edits: dict[str, tuple[_Content, _Content]] = {}
    conflicts = []
    for summary, path in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode = summary[1:].split()[:2]
        try:
            now = _read(repo.root / path)
            old, new = _stored(repo, start, path, old_mode), _stored(repo, best, path, new_mode)
            merged = _Content(
                _merge(repo, now.data, old, new), _permissions(now, old_mode, new_mode)
            )
        except _Conflict:
            conflicts.append(path)
            continue
        if merged != now and (merged.data, now.data) != (None, None):
            edits[path] = (now, merged)
    if conflicts:
        raise NotApplied(
            f"The change conflicts with your edits to {listed(conflicts)}, so no file was touched. "
            f"See it with `git diff {start[:12]} {best[:12]}`. To resolve the conflict by hand, "
            "commit your work and pipe that diff into `git apply --3way`."
        )
    if not edits:
        raise NotApplied("The change is already applied: your working tree has all of it.")
    _write_all(repo.root, edits)
    return list(edits)


def _read(file: Path) -> _Content:
    if os.path.realpath(file) != str(file) or (file.exists() and not file.is_file()):
        raise _Conflict
    return _Content(file.read_bytes(), file.stat().st_mode) if file.exists() else _Content(None)


def _stored(repo: Repository, sha: str, path: str, mode: str) -> bytes | None:
    if mode == _ABSENT:
        return None
    if mode not in FILE_MODES:
        raise _Conflict
    return repo.git.file_at(sha, path)


def _merge(
    repo: Repository,
    now: bytes | None,
    old: bytes | None,
    new: bytes | None,
    *,
    joins: bool = False,
) -> bytes | None:
    if now == old:
        return new
    if new in (now, old):
        return now
    if now is None or old is None or new is None:
        raise _Conflict
    if (b"\r\n" in now) != (b"\r\n" in old):
        # Git converts line ends on the way in or out. The user's file keeps its own.
        line_end = b"\r\n" if b"\r\n" in now else b"\n"
        old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", line_end) for text in (old, new))
    with tempfile.TemporaryDirectory() as scratch:
        files = {f"{scratch}/{number}": data for number, data in enumerate((now, old, new))}
        for file, data in files.items():
            Path(file).write_bytes(data)
        union = ["--union"] if joins and _only_adds(old, now) and _only_adds(old, new) else []
        try:
            return repo.git.run("merge-file", "--stdout", *union, *files)
        except GitFailed:
            raise _Conflict from None


def _only_adds(old: bytes, new: bytes) -> bool:
    lines = iter(new.splitlines())
    return all(line in lines for line in old.splitlines())


def _permissions(now: _Content, old_mode: str, new_mode: str) -> int | None:
    if (old_mode == _EXECUTABLE) == (new_mode == _EXECUTABLE):
        return now.permissions
    permissions = now.permissions or 0o644
    if new_mode == _EXECUTABLE:
        return permissions | (permissions & 0o444) >> 2
    return permissions & ~0o111


def _write_all(root: Path, edits: dict[str, tuple[_Content, _Content]]) -> None:
    written = []
    try:
        for path, (before, after) in edits.items():
            _write(root / path, after)
            written.append((path, before))
    except BaseException as failure:
        for done, before in written:
            _write(root / done, before)
        if isinstance(failure, OSError):
            cause = f"{path} cannot be written: {failure.strerror}. No file was changed."
            raise NotApplied(cause) from None
        raise


def _write(file: Path, content: _Content) -> None:
    """Not `write_atomically`: these are the user's bytes, with nothing masked or re-encoded."""
    if content.data is None:
        file.unlink(missing_ok=True)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".llmobs-tui.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content.data)
        if content.permissions is not None:
            draft.chmod(content.permissions)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def commit_change(
    repo: Repository, start: str, best: str, onto: str, message: str, *, joins: bool = False
) -> str:
    """`onto` with the change merged in, or `onto` itself if it has it. No file is touched.

    With `joins`, where both only add lines to a file, those at one place follow each other.
    """
    modes = {sha: tree_of(repo.root, sha).modes for sha in (onto, start, best)}
    entries, conflicts = [], []
    for path in repo.git.records(
        "diff-tree", "-r", "-z", "--name-only", "--no-renames", start, best
    ):
        try:
            now, old, new = (
                repo.git.run("cat-file", "blob", f"{sha}:{path}") if path in modes[sha] else None
                for sha in (onto, start, best)
            )
            merged = _merge(repo, now, old, new, joins=joins)
        except (_Conflict, GitFailed):
            conflicts.append(path)
            continue
        if merged is None and now is not None:
            entries.append(f"0 {'0' * len(onto)}\t{path}\0")
        elif merged is not None and merged != now:
            blob = repo.git.run("hash-object", "-w", "--stdin", stdin=merged).decode().strip()
            entries.append(f"{modes[best].get(path, FILE_MODES[0])} {blob}\t{path}\0")
    if conflicts:
        raise InputError(
            f"{message} conflicts with your edits to {listed(conflicts)}. See it with "
            f"`git diff {start[:12]} {best[:12]}`, and bring it in by hand, or undo those edits."
        )
    if not entries:
        return onto
    with tempfile.TemporaryDirectory() as scratch:
        git = repo.git.using(GIT_INDEX_FILE=f"{scratch}/index")
        git.run("read-tree", onto)
        git.run("update-index", "-z", "--index-info", stdin=os.fsencode("".join(entries)))
        return git.commit_index(onto, message)
