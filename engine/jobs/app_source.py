"""What an evaluation scored, so that a later one can show how the app has changed since.

Its commit has most of that. The folder keeps the rest: uncommitted texts, and the app's settings.
"""

import difflib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from llmobs_tui.engine.apps.git import Git
from llmobs_tui.engine.apps.secrets import is_key_file, masked_file
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.config.template import toml_value
from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.jobs.app_files import AppFiles, recorded_digests
from llmobs_tui.engine.store.events import RunCreated
from llmobs_tui.engine.store.folder import RunFolder, home_of
from llmobs_tui.engine.store.settings import MODEL_IDENTITY

_RECORD = "source.json"
_LARGEST_TEXT, _MOST_TEXT = 300_000, 3_000_000
_LONGEST_DIFF = 200_000


@dataclass(frozen=True)
class _Source:
    commit: str | None = None
    settings: str = ""
    texts: dict[str, str] = field(default_factory=dict)  # by path from the config's folder
    unshown: list[str] = field(default_factory=list)  # uncommitted too, and known by digest alone


def record_source(
    folder: RunFolder, experiment: Experiment, files: AppFiles, created: RunCreated
) -> RunCreated:
    """After `files.record`. Returns the first event, with the commit and what differs from it."""
    root, names = experiment.folder, recorded_digests(folder).keys()
    commit, branch, changed = None, None, set[str]()
    with suppress(ExpectedError):  # git may be absent, or the repository have no commit yet
        if ((top := home_of(root).parent) / ".git").exists():
            git = Git(root)
            commit = git.text("rev-parse", "--verify", "HEAD")
            branch = git.text("branch", "--show-current") or None
            edited = git.records(
                "diff", "--name-only", "--no-relative", "--no-renames", "-z", commit
            )
            changed = {os.path.relpath(top / name, root) for name in edited}
    apart = {name for name in names if not commit or name in changed or not files.is_tracked(name)}
    texts, size = {}, 0
    # An untracked file may be anybody's notes, and the diff goes into pull requests.
    kept = (n for n in apart if files.is_source(n) and (not commit or files.is_named_or_tracked(n)))
    for name in sorted(kept, key=lambda name: (name.startswith(".."), name)):
        if size < _MOST_TEXT and (text := _text(name, _start_of(root / name))) is not None:
            texts[name], size = text, size + len(text)
    unshown = sorted(apart - texts.keys())
    source = _Source(commit, _settings(experiment), texts, unshown)
    write_atomically(folder.path / _RECORD, json.dumps(vars(source)))
    # An untracked file that is no source is as a rule a result or a log.
    gone = {name for name in changed if not (root / name).exists()}
    own = (changed & {*names, experiment.path.name}) | gone | {*filter(files.is_source, apart)}
    uncommitted = sorted(name for name in own if commit and not files.is_ignored(name))
    return created.replace(commit=commit, base_branch=branch, uncommitted=uncommitted)


def app_diff(before: RunFolder, after: RunFolder, root: Path) -> str | None:
    """In git's form. None where one of them has no record. `root` is the config's folder."""
    old, new = _read(before), _read(after)
    if old is None or new is None:
        return None
    was, now = recorded_digests(before, but=after), recorded_digests(after, but=before)
    parts = list(_file_diff("settings", old.settings, new.settings))
    size, unshown = 0, []
    for name in sorted(n for n in was.keys() | now.keys() if was.get(n) != now.get(n)):
        sides = (
            _text_at(source, name, root) if name in digests else ""
            for source, digests in ((old, was), (new, now))
        )
        lines = [*_file_diff(name, *sides)] if size < _LONGEST_DIFF else []
        parts += lines
        size += sum(map(len, lines))
        unshown += [] if lines else [name]
    for name in unshown:
        parts += [f"diff --git a/{name} b/{name}", "It has changed. That is not shown."]
    return "".join(f"{line}\n" for line in parts)


def _file_diff(name: str, old: str | None, new: str | None) -> Iterator[str]:
    if old is not None and new is not None and old.splitlines() != new.splitlines():
        yield f"diff --git a/{name} b/{name}"
        sides = old.splitlines(), new.splitlines(), f"a/{name}", f"b/{name}"
        yield from difflib.unified_diff(*sides, n=2, lineterm="")


def _text_at(source: _Source, name: str, root: Path) -> str | None:
    if name in source.texts or name in source.unshown:
        return source.texts.get(name)
    with suppress(ExpectedError):  # the commit may be gone
        return _text(name, Git(root).run("cat-file", "blob", f"{source.commit}:./{name}"))
    return None


def _start_of(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            return opened.read(_LARGEST_TEXT + 1)
    except OSError:
        return b"\0"


def _text(name: str, data: bytes) -> str | None:
    """Masked, since folders and reports are passed around."""
    if is_key_file(name) or len(data) > _LARGEST_TEXT or b"\0" in data:
        return None
    return masked_file(name, data.decode("utf-8-sig", "replace"))


def _settings(experiment: Experiment) -> str:
    """Those that say what the app is."""
    config = experiment.config
    values = {
        f"app.{key}": each for key, each in config.app.model_dump(exclude_defaults=True).items()
    }
    if config.app.prompt and config.model:
        model = config.model.for_role("app").model_dump(include=MODEL_IDENTITY | {"base_url"})
        values |= {f"model.{key}": each for key, each in model.items() if each}
    text = "".join(f"{key} = {toml_value(each)}\n" for key, each in values.items())
    return masked_file("settings.toml", text)


def _read(folder: RunFolder) -> _Source | None:
    try:
        return _Source(**json.loads((folder.path / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
