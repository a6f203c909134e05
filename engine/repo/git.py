"""Running git so that hooks, signing, identity and inherited variables cannot interfere."""

import os
import re
import signal
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from llmobs_tui.engine.base.errors import InputError, RunFailed, RunStopped
from llmobs_tui.engine.base.redaction import MASK, redact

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
_NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded|\bENOSPC\b", re.IGNORECASE)
_KEY_FILE = re.compile(
    r"\.env(rc|\..*)?|.*\.(env|pem|key|p12|pfx)|\.(netrc|npmrc|pypirc)|id_(rsa|ecdsa|ed25519)"
    r"|\.?(secrets?|credentials?)(\.(json|toml|ya?ml|ini|txt))?",
    re.IGNORECASE,
)
# For keys that are in no variable of this run, and so are unknown to `redact`.
_KEY_SHAPE = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----"
    r"|\b(?:sk-(?=[\w-]*\d)[\w-]{32,}|AKIA[0-9A-Z]{16}|gh[pousr]_\w{36}|xox[bap]-[\w-]{20,})"
)


class GitFailed(RunFailed):
    title = "Git failed"


def tells_of_a_full_disk(text: str) -> bool:
    return _NO_ROOM.search(text) is not None


def without_git_location(env: Mapping[str, str]) -> dict[str, str]:
    """The environment for any program that runs in a worktree."""
    return {name: value for name, value in env.items() if name not in _LOCATION_VARIABLES}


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

    def modes(self, sha: str) -> dict[str, str]:
        """Each path of a commit, with its mode."""
        entries = self.records("ls-tree", "-r", "-z", "--full-tree", sha)
        return {entry.partition("\t")[2]: entry[:6] for entry in entries}

    def file_at(self, sha: str, path: str) -> bytes:
        """As a checkout would write it."""
        return self.run("cat-file", "--filters", f"{sha}:{path}")

    def update_index(self, paths: Iterable[str], *flags: str) -> None:
        if listed := b"".join(os.fsencode(path) + b"\0" for path in paths):
            self.run("update-index", *flags, "-z", "--stdin", stdin=listed)

    def commit_index(self, parent: str, message: str) -> str:
        text = redact(message).replace("\0", "").strip() + "\n"
        arguments = ("commit-tree", "--no-gpg-sign", "-p", parent, self.text("write-tree"))
        return self.run(*arguments, stdin=text.encode(errors="replace")).decode().strip()


def is_key_file(path: str) -> bool:
    return _KEY_FILE.fullmatch(PurePosixPath(path).name) is not None


def adds_key(git: Git, parent: str, path: str) -> bool:
    """Whether the file holds a key that the user has not already committed there."""
    file = git.folder / path
    if file.is_symlink() or not file.is_file():
        return False
    found = _count_keys(file.read_bytes().decode(errors="replace"))
    return found > 0 and found > _count_keys(
        git.text_or_none("cat-file", "blob", f"{parent}:{path}") or ""
    )


def _count_keys(text: str) -> int:
    return _KEY_SHAPE.sub(MASK, redact(text)).count(MASK) - text.count(MASK)
