"""The version that a run starts from: HEAD, or a snapshot of the user's uncommitted work."""

import difflib
import os
import shutil
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from llmobs_tui.engine.apps.git import (
    FILE_MODES,
    SUBMODULE_MODE,
    SYMLINK_MODE,
    Git,
    Repository,
    adds_key,
    tree_of,
)
from llmobs_tui.engine.apps.scope import PathSet, Scope
from llmobs_tui.engine.apps.scratch import remove_tree
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import listed
from llmobs_tui.engine.store.events import Noticed
from llmobs_tui.engine.store.folder import HOME

_LARGEST_NEW_FILE, _LARGEST_COPY = 1_000_000, 50_000_000
_MOST_NEW_FILES = 1_000
CLUTTER = PathSet(
    globs=["**/node_modules", "**/.venv", "**/venv", "**/*.egg-info", "**/.*_cache", "**/.DS_Store"]
)
_NOT_A_FILE = "not a plain file"
_HOLDS_KEY = "holds a key"
_CONFLICTS = ("DD", "AU", "UD", "UA", "DU", "AA", "UU")


@dataclass(frozen=True)
class BaselinePlan:
    repo: Repository
    scope: Scope
    head: str
    modes: dict[str, str]  # of the snapshot
    uncommitted: list[str]  # what the snapshot takes from the checkout
    copied: list[str]  # untracked files, which each version gets and no commit holds
    left_out: dict[str, list[str]]  # by the reason

    @property
    def files(self) -> list[str]:
        """In scope, relative to the config's folder."""
        return self.scope.from_config(self.scope.files(self.modes))

    @property
    def notices(self) -> list[Noticed]:
        return [*_notices(self), *_link_and_submodule_notices(self.scope, self.modes)]

    def keep_untracked(self, run_id: str) -> None:
        """So that a resumed run has the files that it began with. They may hold secrets."""
        kept = kept_files(self.repo, run_id)
        for other in kept.parent.glob("*"):
            if not (self.repo.root / HOME / "runs" / other.name).exists():
                remove_tree(other)
        kept.mkdir(mode=0o700, parents=True)
        for path in self.copied:
            (kept / path).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError, PermissionError):
                shutil.copy2(self.repo.root / path, kept / path)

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


def plan_baseline(
    repo: Repository, experiment: Experiment, hidden: Collection[str] = ()
) -> BaselinePlan:
    """Writes nothing. `hidden` are further files that hold cases."""
    scope, head = Scope(repo.root, experiment), repo.head()
    scope.hidden.files.update(hidden)
    modes = dict(tree_of(repo.root, head).modes)
    changed, untracked = _uncommitted(repo, scope, modes)
    copied, left_out = _sort_untracked(scope, untracked)
    taken = []
    for path in changed:
        reason = None if path in modes else _why_not(repo.root / path, _LARGEST_NEW_FILE)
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
    for path in taken:
        if (repo.root / path).is_symlink():
            modes[path] = SYMLINK_MODE
        elif (repo.root / path).is_file():
            modes[path] = FILE_MODES[0]
        elif modes.get(path) != SUBMODULE_MODE or not (repo.root / path).is_dir():
            modes.pop(path, None)
    _check_patterns(repo, scope, modes, scope.files(modes))
    _check_named_files(scope, experiment, {*modes, *copied})
    return BaselinePlan(repo, scope, head, modes, taken, copied, left_out)


def kept_files(repo: Repository, run_id: str) -> Path:
    """The folder with a run's untracked files. Checkouts that share a `.git` have one each."""
    return repo.own_folder / "untracked" / f"{zlib.crc32(bytes(repo.root)):08x}" / run_id


def untracked_files(repo: Repository, scope: Scope, run_id: str) -> dict[str, Path]:
    """Each with its source: the copy that the run began with, or else the checkout."""
    if (kept := kept_files(repo, run_id)).is_dir():
        return {
            file.relative_to(kept).as_posix(): file for file in kept.rglob("*") if file.is_file()
        }
    _, untracked = _uncommitted(repo, scope, tree_of(repo.root, repo.head()).modes)
    return {path: repo.root / path for path in _sort_untracked(scope, untracked)[0]}


def _sort_untracked(scope: Scope, paths: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Those to copy, and the others by the reason. Of too many, the fullest folders stay out."""
    copied, left_out = [], defaultdict(list)
    sizes = Counter(path.partition("/")[0] for path in paths)
    for place, path in enumerate(sorted(paths, key=lambda path: sizes[path.partition("/")[0]])):
        if place >= _MOST_NEW_FILES:
            left_out[f"beyond {_MOST_NEW_FILES:,} new files"].append(path)
        elif reason := _why_not(scope.root / path, _LARGEST_COPY):
            left_out[reason].append(path)
        else:
            copied.append(path)
    return copied, left_out


def _is_named(scope: Scope, path: str, modes: dict[str, str]) -> bool:
    """In scope, and not merely a new file that a glob happens to cover."""
    return scope.covers(path) and (path in modes or path in scope.patterns.values())


def _uncommitted(
    repo: Repository, scope: Scope, modes: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """The changed paths that git tracks or that are in scope, and the other new ones."""
    options = ("--porcelain", "-z", "--untracked-files=all", "--no-renames")
    # A submodule that stands at another commit goes into the snapshot at that commit.
    entries = repo.git.records("status", *options, "--ignore-submodules=dirty")
    if conflicts := [entry[3:] for entry in entries if entry[:2] in _CONFLICTS]:
        raise InputError(f"{listed(conflicts)}: resolve the merge conflict before a run.")
    tracked = {entry[3:] for entry in entries if entry[:2] != "??"}
    paths: tuple[list[str], list[str]] = ([], [])
    for path in sorted({entry[3:] for entry in entries}):
        is_wanted = path in modes or (
            not (path in scope.linked or path in CLUTTER) and (repo.root / path).exists()
        )
        if is_wanted and not scope.withholds(path):
            paths[not (path in tracked or scope.covers(path))].append(path)
    return paths


def _why_not(file: Path, largest: int) -> str | None:
    if file.is_symlink() or not file.is_file():
        return _NOT_A_FILE
    return f"over {largest // 1_000_000} MB" if file.stat().st_size > largest else None


def _notices(plan: BaselinePlan) -> list[Noticed]:
    scope, left_out, notices = plan.scope, plan.left_out, []
    if plan.uncommitted:
        message = (
            "The baseline is a snapshot of HEAD with your uncommitted work: "
            f"{listed(scope.from_config(plan.uncommitted))}. Your branch and index stay as "
            "they are."
        )
        notices.append(Noticed(key="snapshot", level="info", message=message))
    if plan.copied:
        message = (
            "Each version gets a copy of these untracked files, and no commit holds them: "
            f"{listed(scope.from_config(plan.copied))}."
        )
        notices.append(Noticed(key="copied", level="info", message=message))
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
            f"{listed(scope.from_config(links))}. Each version gets its own copy of the target "
            "instead. Make the link relative, so that it works in any clone."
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


def _check_named_files(scope: Scope, experiment: Experiment, present: set[str]) -> None:
    app = experiment.config.app
    for key, written in (("prompt", app.prompt), ("tools", app.tools)):
        path = scope.locate(written) if written else None
        if written and (path is None or not (path in present or path in scope.linked)):
            raise InputError(
                f"[app] {key}: {written} is no file of the repository. Commit it there."
            )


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
