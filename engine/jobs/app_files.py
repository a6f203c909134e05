"""The files of an app that is scored where it lies, so that no score is of two versions of it.

Any file may be part of an app, so all are known by their content. An app also writes files, and
nothing says who wrote one. A change is an edit unless there is a sign that it is the app's own.
"""

import asyncio
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import TypeAlias

from dotenv import dotenv_values

from llmobs_tui.engine.apps.app import App
from llmobs_tui.engine.apps.git import Git
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import ExpectedError, InputError, RunFailed
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.outputs import LABELS_SUFFIX, files_named_in
from llmobs_tui.engine.core.redaction import looks_secret
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.core.values import listed
from llmobs_tui.engine.evaluation.results import MIXED
from llmobs_tui.engine.store.folder import HOME, RunFolder, home_of, list_runs
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.settings import dump_config
from llmobs_tui.engine.store.state import RunState

AppOf: TypeAlias = Callable[[Version], Awaitable[App]]

_RECORD = "app.json"
_AGAIN = "Start again with `llmobs-tui eval`."
_NOT_OF_THE_APP = re.compile(
    rf"\.git|{re.escape(HOME)}|node_modules|__pycache__|\.(mypy|ruff|pytest)_cache|\.idea|\.vscode"
    rf"|\.DS_Store|nohup\.out|\.#.*|.*(\.log(\.\d+)?|\.sw[op]|~|{re.escape(LABELS_SUFFIX)})"
)
_SOURCE = re.compile(r".*\.(py|[mc]?js|[jt]sx?|go|rs|rb|java|sh|md|prompt|j2|jinja2?|ya?ml|toml)")
_SCRATCH = re.compile(r"(?i)(?<![a-z])(logs?|caches?|te?mp|traces?|pid|lock|db|sqlite)(?![a-z])")
# Past these, a file is known by its size and time, as reading it would hold up every evaluation.
_MOST_HASHED, _MOST_BYTES_HASHED = 20_000, 200_000_000
_SECONDS_BETWEEN_LOOKS, _SHARE_OF_TIME = 1.0, 0.02
_SECONDS_TO_START = 600
_OUR_ESTIMATE = b" will make about "
_SLACK_SECONDS = 0.1  # a file's time and a call's are taken by two clocks


@dataclass(frozen=True)
class _Stored:
    digests: dict[str, str]  # by path from the config's folder
    outputs: Sequence[str] = ()  # of the command itself
    written: Sequence[str] = ()  # by the app
    written_before: Sequence[str] = ()  # by the app, in earlier evaluations
    is_open: bool = False  # the app may have run since `written` was taken

    def save(self, path: Path) -> None:
        # ASCII, since a file's name need not be valid UTF-8.
        write_atomically(path, json.dumps(vars(self)))


@dataclass(frozen=True)
class _Change:
    name: str
    time: float | None  # None: it is gone
    digest: str | None


class AppFiles:
    def __init__(self, folder: RunFolder, experiment: Experiment) -> None:
        self._folder, self._experiment, self._root = folder, experiment, experiment.folder
        self._path = folder.path / _RECORD
        self._hashes: dict[tuple[str, int, int], str] = {}
        self._stored = _Stored({})
        self._known_written: Sequence[str] = ()  # before the app was last started
        self._lock = asyncio.Lock()

    def record(self, outputs: Sequence[Path]) -> None:
        """`outputs` are files that the command will write."""
        files = self._files()
        left_out = [self._name(path.resolve()) for path in outputs]
        left_out += _redirections(files) + self._piped(files)
        digests, size = {}, 0
        nearest = sorted(files, key=lambda name: (name.startswith(".."), files[name].st_size))
        for count, name in enumerate(nearest):
            if (found := files[name]).st_size and name not in left_out:
                size += found.st_size
                is_hashed = count < _MOST_HASHED and size < _MOST_BYTES_HASHED
                digests[name] = self._hash(name, found) if is_hashed else _stamp(found)
        # A file that a person made while the app ran is one of its own once git tracks it.
        written = last_written(self._root) & files.keys()
        before = sorted(n for n in written if n not in self._tracked or _SCRATCH.search(n))
        self._save(_Stored(digests=digests, outputs=left_out, written_before=before))

    def check_unchanged(self, state: RunState) -> None:
        """Before a resume. Raises `InputError`."""
        if MIXED in state.notices:
            raise InputError(f"This evaluation has answers of two versions of the app. {_AGAIN}")
        if (stored := _read(self._path)) is None:
            raise InputError(f"This evaluation has no record of the app's files. {_AGAIN}")
        self._stored = stored
        piped = self._piped(self._files())
        self._stored = stored = replace(stored, outputs=[*stored.outputs, *piped])
        ended = self._folder.events.stat().st_mtime
        written: list[str] = []
        edited: list[str] = []
        for change in self._changes():
            if change.name in stored.written:
                continue
            # After a kill, nobody has looked at what the app wrote last.
            is_its_own = stored.is_open and (change.time or 0) < ended + _SLACK_SECONDS
            is_its_own = is_its_own and self._is_written_by_app(change, _last_call(state))
            (written if is_its_own else edited).append(change.name)
        if edited:
            raise InputError(
                f"{listed(edited)} changed since this evaluation began, so the rest of it would be "
                "of another app. Undo that, or start again with `llmobs-tui eval`."
            )
        outputs = [*stored.outputs, *_redirections(self._files())]
        self._save(replace(stored, written=[*stored.written, *written], outputs=outputs))

    @asynccontextmanager
    async def watching(self, journal: Journal) -> AsyncIterator[Callable[[AppOf], AppOf]]:
        """Ends the work at the first edit. Each app is to be started through what it yields."""
        self._save(replace(_read(self._path) or self._stored, is_open=True))
        self._known_written = self._stored.written
        work = asyncio.current_task()
        assert work is not None
        watcher = asyncio.create_task(self._watch(journal, work))
        try:
            yield lambda app_of: lambda version: self._start(journal, app_of, version)
        finally:
            watcher.cancel()
            self._judge(journal, self._changes(), _last_call(journal.state))
            self._save(replace(self._stored, is_open=False))
            if notice := journal.state.notices.get(MIXED):
                raise RunFailed(
                    f"{notice.message} Its answers may be of two versions, so it has no score. "
                    f"{_AGAIN} If the app writes such a file itself, keep it in a folder "
                    "named `cache` or `logs`."
                )
            known = {*self._known_written, *self._stored.written_before}
            if own := [
                n for n in self._stored.written if n in self._stored.digests and n not in known
            ]:
                message = f"The app seems to write {listed(own)}, so that change counts as no edit."
                journal.notice("written", message)

    async def _watch(self, journal: Journal, work: asyncio.Task[object]) -> None:
        wait = _SECONDS_BETWEEN_LOOKS
        while MIXED not in journal.state.notices:
            await asyncio.sleep(wait)
            async with self._lock:
                began = time.monotonic()
                last_call = _last_call(journal.state)
                self._judge(journal, await asyncio.to_thread(self._changes), last_call)
                wait = max(_SECONDS_BETWEEN_LOOKS, (time.monotonic() - began) / _SHARE_OF_TIME)
        work.cancel()

    async def _start(self, journal: Journal, app_of: AppOf, version: Version) -> App:
        """What `setup` or `serve` builds is the version that is scored."""
        if not (self._experiment.config.app.setup or self._experiment.config.app.serve):
            return await app_of(version)
        async with self._lock:
            last_call = _last_call(journal.state)
            self._judge(journal, await asyncio.to_thread(self._changes), last_call)
            try:
                return await app_of(version)
            finally:
                built = {each.name: each.digest for each in self._changes()}
                digests = self._stored.digests | built
                self._save(replace(self._stored, digests={n: d for n, d in digests.items() if d}))

    def _judge(self, journal: Journal, changes: list[_Change], last_call: float) -> None:
        """Each look judges every change anew, since a file may turn out not to be written again."""
        known = set(self._known_written)
        own = {c.name for c in changes if c.name in known or self._is_written_by_app(c, last_call)}
        if edited := [each.name for each in changes if each.name not in own]:
            journal.notice(
                MIXED, f"{listed(edited)} changed while the app was being scored.", "info"
            )
        elif (written := sorted(known | own)) != self._stored.written:
            self._save(replace(self._stored, written=written))

    def _is_written_by_app(self, change: _Change, last_call: float) -> bool:
        """Of a change that was made while the app ran."""
        name = change.name
        if name not in self._stored.digests:
            return True
        if name in self._stored.written_before and name not in self._tracked:
            return name not in self._named
        if name in self._named or _SOURCE.fullmatch(name) or self._is_env_file(name):
            return False
        if _SCRATCH.search(name) or (self.is_ignored(name) and not name.endswith(".txt")):
            return True
        # A file that each call writes is never older than the last call. An edit soon is.
        is_fresh = change.time is not None and change.time > last_call - _SLACK_SECONDS
        return is_fresh and name not in self._tracked

    def _piped(self, files: dict[str, os.stat_result]) -> list[str]:
        """Before the app starts, what `tee` has just opened or written for our own output."""
        if not any(stat.S_ISFIFO(os.fstat(stream).st_mode) for stream in (1, 2)):
            return []
        since = time.time() - _SECONDS_TO_START
        new = {name for name, found in files.items() if found.st_mtime > since}
        piped = []
        for name in new - self._named - self._tracked - self._stored.digests.keys():
            with suppress(OSError), open(self._root / name, "rb") as file:
                file.seek(max(0, files[name].st_size - 20_000))
                if not (end := file.read()) or _OUR_ESTIMATE in end:
                    piped.append(name)
        return [name for name in piped if not _SOURCE.fullmatch(name)]

    def _changes(self) -> list[_Change]:
        stored, files = self._stored, self._files()
        skipped = {*stored.outputs, *_redirections(files)}
        changes = [_Change(name, None, None) for name in stored.digests if name not in files]
        for name, found in files.items():
            was = stored.digests.get(name)
            if name in skipped or not (was or found.st_size):
                continue
            is_hashed = was and ":" not in was and found.st_size < _MOST_BYTES_HASHED
            if (now := self._hash(name, found) if is_hashed else _stamp(found)) != was:
                changes.append(_Change(name, found.st_ctime, now))
        return sorted(changes, key=lambda change: change.name)

    def _files(self) -> dict[str, os.stat_result]:
        """All below the config, and what git does not ignore in the rest of the repository."""
        config, names = self._experiment.config, set(self._named)
        runs_code = config.app.setup or any(each.callable for each in config.output_metrics)
        if runs_code or config.app.tool_results or not config.app.prompt:
            names.update(map(self._name, _walk(self._root)))
            elsewhere = (name for name in self._in_git("-co") if name.startswith(".."))
            names.update(
                n for n in elsewhere if not any(map(_NOT_OF_THE_APP.fullmatch, n.split("/")))
            )
        # The cases and the settings are stored with the evaluation.
        stored = (
            self._experiment.path.name,
            config.local_dataset_path,
            *self._experiment.data_files,
        )
        inputs = [self._name((self._root / name).resolve()) for name in stored if name]
        inputs += (os.path.normpath(name) for name in stored if name)
        below = tuple(f"{name}/" for name in inputs)
        files = {}
        for name in names.difference(inputs):
            with suppress(OSError):
                found = os.stat(self._root / name)
                if stat.S_ISREG(found.st_mode) and not name.startswith(below):
                    files[name] = found
        return files

    def _hash(self, name: str, found: os.stat_result) -> str:
        if (key := (name, found.st_size, found.st_ctime_ns)) not in self._hashes:
            try:
                data = (self._root / name).read_bytes()
            except OSError:
                return _stamp(found)
            if self._is_env_file(name):  # a key may be put right before a resume
                values = dotenv_values(stream=StringIO(data.decode(errors="replace")))
                data = ascii(
                    [each for each in values.items() if not looks_secret(each[0])]
                ).encode()
            self._hashes[key] = hashlib.sha256(data).hexdigest()[:32]
        return self._hashes[key]

    def _is_env_file(self, name: str) -> bool:
        env_file = os.path.normpath(self._experiment.config.env_file or ".env")
        return name == env_file or os.path.basename(name) == ".env"

    def is_tracked(self, name: str) -> bool:
        return name in self._tracked

    def is_named_or_tracked(self, name: str) -> bool:
        return name in self._named or name in self._tracked

    def is_source(self, name: str) -> bool:
        """Whether a person is likely to have written it for the app."""
        if self._is_env_file(name):
            return False
        is_written = _is_like_source(name) and not self.is_ignored(name)
        return self.is_named_or_tracked(name) or is_written

    def is_ignored(self, name: str) -> bool:
        return bool(self._not_ignored) and name not in self._not_ignored

    @cached_property
    def _not_ignored(self) -> set[str]:
        return set(self._in_git("-co"))

    @cached_property
    def _named(self) -> set[str]:
        config = self._experiment.config
        return set(map(self._name, files_named_in(dump_config(config), self._root)))

    @cached_property
    def _tracked(self) -> set[str]:
        return set(self._in_git("-c"))

    def _in_git(self, which: str) -> list[str]:
        with suppress(ExpectedError):
            if (home_of(self._root).parent / ".git").exists():
                return Git(self._root).records("ls-files", "-z", which, "--exclude-standard", ":/")
        return []

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self._root)

    def _save(self, stored: _Stored) -> None:
        self._stored = stored
        stored.save(self._path)


def last_written(root: Path) -> set[str]:
    """What the last evaluation of a config in this folder took for the app's own writing."""
    top = home_of(root).parent
    earlier = (run for run in list_runs(root, "evaluations") if top / run.config_folder == root)
    last = next(filter(None, (_read(run.path / _RECORD) for run in earlier)), _Stored({}))
    return {*last.written, *last.written_before}


def add_outputs(folder: RunFolder, root: Path, outputs: Sequence[Path]) -> None:
    """Files that a resume will write, so that a later one does not take them for edits."""
    if stored := _read(folder.path / _RECORD):
        names = [os.path.relpath(path.resolve(), root) for path in outputs]
        replace(stored, outputs=[*stored.outputs, *names]).save(folder.path / _RECORD)


def recorded_digests(folder: RunFolder, but: RunFolder | None = None) -> dict[str, str]:
    """By file, without what the app or the command wrote there, or in the other folder."""
    records = [_read(each.path / _RECORD) or _Stored({}) for each in (folder, but) if each]
    made = {n for each in records for n in (*each.outputs, *each.written)}
    made |= {n for each in records for n in each.written_before if not _is_like_source(n)}
    return {name: digest for name, digest in records[0].digests.items() if name not in made}


def _read(path: Path) -> _Stored | None:
    try:
        return _Stored(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _is_like_source(name: str) -> bool:
    return bool(_SOURCE.fullmatch(name)) or name.endswith(".txt")


def _stamp(found: os.stat_result) -> str:
    return f"{found.st_size}:{found.st_mtime_ns}"


def _last_call(state: RunState) -> float:
    """When the last of the calls that have ended began."""
    passes = (one for each in state.evaluations.values() for one in each.passes)
    return max((each.last_began_ms for each in passes), default=0) / 1000


def _walk(top: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(top, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _NOT_OF_THE_APP.fullmatch(name))
        yield from (Path(parent, name) for name in names if not _NOT_OF_THE_APP.fullmatch(name))


def _redirections(files: dict[str, os.stat_result]) -> list[str]:
    """The files that this command's own output goes to."""
    streams = []
    for descriptor in (1, 2):
        with suppress(OSError):
            streams.append(os.fstat(descriptor))
    return [name for name in files if any(os.path.samestat(files[name], s) for s in streams)]
