"""The version that a run starts from: HEAD, or a snapshot of the user's uncommitted work."""

import difflib
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from llmobs_tui.engine.apps.git import (
    FILE_MODES,
    SUBMODULE_MODE,
    SYMLINK_MODE,
    Git,
    GitFailed,
    Repository,
    adds_key,
    tree_of,
)
from llmobs_tui.engine.apps.scope import PathSet, Scope
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import Json, listed
from llmobs_tui.engine.store.events import Noticed

_MOST_SEARCHED = 40  # git's search slows with each text, and a copy of the data shows in any sample
_SHORTEST_QUOTE = 12  # shorter texts turn up by chance
_LONGEST_QUOTE = 200
# Between these characters, CSV and JSON both spell a text as it is.
_ESCAPED = re.compile(r'["\\\x00-\x1f]')

_LARGEST_NEW_FILE = 1_000_000
_MOST_NEW_FILES = 1_000
_SOURCE_SUFFIX = re.compile(
    r"\.(pyi?|[cm]?[jt]sx?|go|rs|rb|java|kt|cs|php|c|h|cpp|sh|sql"
    r"|md|txt|prompt|j2|jinja2?|tmpl|json|ya?ml|toml|ini|cfg|xml)",
    re.IGNORECASE,
)
_CLUTTER = PathSet(
    globs=["**/node_modules", "**/.venv", "**/venv", "**/*.egg-info", "**/.*_cache", "**/.DS_Store"]
)
_NOT_A_FILE = "not a plain file"
_HOLDS_KEY = "holds a key"
_CONFLICTS = ("DD", "AU", "UD", "UA", "DU", "AA", "UU")


@dataclass(frozen=True)
class BaselinePlan:
    repo: Repository
    head: str
    uncommitted: list[str]  # what the snapshot takes from the checkout
    files: list[str]  # in scope, relative to the config's folder
    notices: list[Noticed]

    def commit(self) -> str:
        if not self.uncommitted:
            return self.head
        # With HEAD's date, the same work is always the same commit, so its results can be reused.
        date = self.repo.git.text("rev-list", "-1", "--timestamp", self.head).split()[0] + " +0000"
        with tempfile.TemporaryDirectory() as scratch:
            git = self.repo.git.using(
                GIT_INDEX_FILE=f"{scratch}/index",
                GIT_AUTHOR_DATE=f"@{date}",
                GIT_COMMITTER_DATE=f"@{date}",
            )
            git.run("read-tree", self.head)
            git.update_index(self.uncommitted, "--add", "--remove", "--replace")
            return git.commit_index(self.head, "Snapshot of uncommitted work")


def plan_baseline(repo: Repository, experiment: Experiment) -> BaselinePlan:
    """Writes nothing."""
    scope, head = Scope(repo.root, experiment), repo.head()
    modes = dict(tree_of(repo.root, head).modes)
    taken, left_out = _sort_uncommitted(repo, scope, head, modes)
    for path in taken:
        if (repo.root / path).is_symlink():
            modes[path] = SYMLINK_MODE
        elif (repo.root / path).is_file():
            modes[path] = FILE_MODES[0]
        elif modes.get(path) != SUBMODULE_MODE or not (repo.root / path).is_dir():
            modes.pop(path, None)
    files = scope.files(modes)
    _check_patterns(repo, scope, modes, files)
    _check_prompt(scope, experiment, modes)
    notices = [*_notices(scope, taken, left_out), *_link_and_submodule_notices(scope, modes)]
    return BaselinePlan(repo, head, taken, scope.from_config(files), notices)


def _sort_uncommitted(
    repo: Repository, scope: Scope, head: str, modes: dict[str, str]
) -> tuple[list[str], dict[str, list[str]]]:
    """The paths that go into the snapshot, and the others by the reason why they do not."""
    paths = _uncommitted(repo, scope, modes)
    too_many = sum(path not in modes for path in paths) > _MOST_NEW_FILES
    taken, left_out = [], defaultdict(list)
    for path in paths:
        if path in modes:
            reason = None
        elif too_many and not scope.covers(path):
            reason = f"one of over {_MOST_NEW_FILES:,} new files"
        else:
            reason = _why_not_source(repo.root / path, in_scope=scope.covers(path))
        if reason is None and adds_key(repo.git, head, path):
            reason = _HOLDS_KEY
        if reason is None:
            taken.append(path)
        elif reason != _NOT_A_FILE and _is_named(scope, path, modes):
            raise InputError(
                f"{path} is to be optimized, but its uncommitted content cannot be part of the "
                f"baseline ({reason}). Move any key to env_file, or commit the file yourself."
            )
        else:
            left_out[reason].append(path)
    return taken, left_out


def _is_named(scope: Scope, path: str, modes: dict[str, str]) -> bool:
    """In scope, and not merely a new file that a glob happens to cover."""
    return scope.covers(path) and (path in modes or path in scope.patterns.values())


def _uncommitted(repo: Repository, scope: Scope, modes: dict[str, str]) -> list[str]:
    options = ("--porcelain", "-z", "--untracked-files=all", "--no-renames")
    # A submodule that stands at another commit goes into the snapshot at that commit.
    entries = repo.git.records("status", *options, "--ignore-submodules=dirty")
    if conflicts := [entry[3:] for entry in entries if entry[:2] in _CONFLICTS]:
        raise InputError(f"{listed(conflicts)}: resolve the merge conflict before a run.")
    return [
        path
        for path in sorted({entry[3:] for entry in entries})
        if not scope.withholds(path)
        and (path in modes or not (path in scope.linked or path in _CLUTTER))
        and (path in modes or (repo.root / path).exists())
    ]


def _why_not_source(file: Path, *, in_scope: bool) -> str | None:
    if file.is_symlink() or not file.is_file():
        return _NOT_A_FILE
    size = file.stat().st_size
    if size > _LARGEST_NEW_FILE:
        return "over 1 MB"
    # An empty file is most often where this very command's output is being sent.
    is_source = file.suffix == ".py" or (size > 0 and _SOURCE_SUFFIX.fullmatch(file.suffix))
    return None if in_scope or is_source else "not source code"


def _notices(scope: Scope, taken: list[str], left_out: dict[str, list[str]]) -> list[Noticed]:
    notices = []
    if taken:
        message = (
            "The baseline is a snapshot of HEAD with your uncommitted work: "
            f"{listed(scope.from_config(taken))}. Your branch and index stay as they are."
        )
        notices.append(Noticed(key="snapshot", level="info", message=message))
    if left_out:
        named = "; ".join(
            f"{listed(scope.from_config(paths))} ({reason})" for reason, paths in left_out.items()
        )
        message = (
            f"Uncommitted, and not in the baseline: {named}. "
            "If the app needs one, commit it or add it to [app] link."
        )
        has_key = _HOLDS_KEY in left_out
        notices.append(
            Noticed(key="left_out", level="warning" if has_key else "info", message=message)
        )
    return notices


def _link_and_submodule_notices(scope: Scope, modes: dict[str, str]) -> list[Noticed]:
    """For symbolic links and submodules that differ between the checkout and a worktree."""
    links, edited = [], []
    for path, mode in modes.items():
        if mode in FILE_MODES:
            continue
        place = scope.root / path
        if mode == SYMLINK_MODE and place.is_symlink():
            if scope.link_into_checkout(path, os.readlink(place)) is not None:
                links.append(path)
        elif mode == SUBMODULE_MODE and (place / ".git").exists():
            options = ("--porcelain", "--untracked-files=no")
            edited += [path] if Git(place).text_or_none("status", *options) else []
    notices = []
    if links:
        message = (
            "A symbolic link leads into your checkout by an absolute path, or from outside it: "
            f"{listed(scope.from_config(links))}. Where it names a committed file, each version "
            "gets its own copy instead. Make the link relative, so that it works in any clone."
        )
        notices.append(Noticed(key="absolute_link", message=message))
    if edited:
        message = (
            "Uncommitted edits in a submodule are not in the baseline: "
            f"{listed(scope.from_config(edited))}. If the app needs them, commit them there."
        )
        notices.append(Noticed(key="submodule", message=message))
    return notices


def _check_patterns(
    repo: Repository, scope: Scope, modes: dict[str, str], files: list[str]
) -> None:
    """Each entry of `files_to_optimize` must name something, and together something editable."""
    refusals = []
    for written, pattern in scope.patterns.items():
        wanted = PathSet(globs=[pattern])
        if any(path in wanted for path in files):
            continue
        found = next((path for path in modes if path in wanted), pattern)
        if reason := scope.why_protected(found):
            refusals.append(f"{written} may not be edited, because {reason}")
        else:
            raise InputError(f"files_to_optimize: {written} {_why_absent(repo, found, modes)}")
    if not files:
        raise InputError(f"files_to_optimize names no file to edit: {'; '.join(refusals)}.")


def _check_prompt(scope: Scope, experiment: Experiment, modes: dict[str, str]) -> None:
    if (prompt := experiment.config.app.prompt) is None:
        return
    path = scope.locate(prompt)
    if path is None or not (path in modes or path in scope.linked):
        raise InputError(f"[app] prompt: {prompt} is no file of the repository. Commit it there.")


def _why_absent(repo: Repository, path: str, modes: dict[str, str]) -> str:
    file = repo.root / path
    if file.resolve() != file:
        return f"is behind a symbolic link. Name the file itself: {file.resolve()}"
    if any(parent.as_posix() in modes for parent in (Path(path), *PurePosixPath(path).parents)):
        return "is in a submodule. Run the experiment from inside that repository."
    if file.exists() and repo.git.text_or_none("check-ignore", "--", path):
        return "is ignored by git, so no commit can hold it. Add it with `git add --force`."
    nearest = difflib.get_close_matches(path, modes, n=1)
    return "matches no file." + "".join(f" Did you mean {repo.root / each}?" for each in nearest)


def find_leaks(
    repo: Repository, experiment: Experiment, sha: str, test_cases: Sequence[Case]
) -> list[Noticed]:
    """Test cases quoted in files that a proposer can read. The notice names no case."""
    sample = test_cases[:: -(-len(test_cases) // _MOST_SEARCHED) or 1]
    quotes = _quotes(sample)
    scope = Scope(repo.root, experiment)
    found: dict[str, set[str]] = defaultdict(set)
    for path, quote in _search(repo, sha, quotes, skipped=scope.data_paths):
        if path not in scope.hidden:
            found[path].add(quote)
    if not found:
        return []
    paths = sorted(found, key=lambda path: -len(found[path]))
    counts = [
        f"{shown} ({len(found[path])} of {len(sample)} looked for)"
        for path, shown in zip(paths, scope.from_config(paths), strict=True)
    ]
    message = (
        f"Test cases are quoted in files that a proposer can read: {listed(counts)}. "
        "Add such a file to [data] hide, or take the cases out of it."
    )
    return [Noticed(key="leak", message=message)]


def _quotes(cases: Sequence[Case]) -> set[str]:
    """For each case, the longest fragment of its input that no other sampled case shares."""
    fragments = [set(_fragments(case.input)) for case in cases]
    quotes = set()
    for own in fragments:
        others = [each for each in fragments if each != own]
        if distinct := own.difference(*others):
            quotes.add(max(sorted(distinct), key=len))
    return quotes


def _fragments(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        for part in map(str.strip, _ESCAPED.split(value[:10_000])):
            if len(part) >= _SHORTEST_QUOTE:
                yield part[-_LONGEST_QUOTE:]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _fragments(item)


def _search(
    repo: Repository, sha: str, quotes: set[str], skipped: list[str]
) -> Iterator[tuple[str, str]]:
    if not quotes:
        return
    options = ("-I", "-F", "-o", "-z", "--no-color", "--no-line-number", "--no-column", "-f", "-")
    excluded = [f":(exclude,literal){path}" for path in skipped]
    patterns = "\n".join(quotes).encode(errors="replace")
    try:
        output = repo.git.run("grep", *options, sha, "--", *excluded, stdin=patterns)
    except GitFailed:
        return  # how `git grep` says that it found nothing
    for line in output.decode(errors="replace").split("\n")[:-1]:
        path, _, quote = line.removeprefix(f"{sha}:").partition("\0")
        yield path, quote
