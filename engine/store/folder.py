"""Where runs live, and the names of their files."""

import fcntl
import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.files import read_lines
from llmobs_tui.engine.domain.case import Case

HOME = ".auto_experiment"
_IGNORE_ALL = "*\n"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def inbox(self) -> Path:
        return self.path / "inbox.json"

    @property
    def outbox(self) -> Path:
        return self.path / "outbox"

    @property
    def repository(self) -> Path | None:
        """The one that the folder lies in now. None for a run that was sent elsewhere."""
        home = self.path.resolve().parent.parent
        return home.parent if home.name == HOME and (home.parent / ".git").exists() else None

    def data(self, split: str) -> Path:
        return self.path / f"data.{split}.jsonl"

    def read_cases(self, split: str) -> dict[str, Case]:
        cases = {}
        for number, (_, line) in enumerate(read_lines(self.data(split)), 1):
            try:
                case = Case.from_row(json.loads(line))
                cases[case.id] = case
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                message = f"{self.data(split)} is damaged: line {number:,} is not a case."
                raise InputError(message) from error
        return cases

    @contextmanager
    def driving(self) -> Iterator[None]:
        """Held by the one process that appends events. The system frees it if that one dies."""
        lock = FileLock(self._lock_file)
        try:
            # A watcher's look at the lock takes an instant, and must not turn a driver away.
            lock.acquire(timeout=0.5)
        except Timeout:
            raise InputError(
                f"Run {self.path.name} is already going on in another process. "
                "Open `llmobs-tui` to watch or stop it."
            ) from None
        try:
            yield
        finally:
            self._lock_file.unlink(missing_ok=True)
            lock.release()

    def is_driven(self) -> bool:
        """Whether a process drives the run now. Writes nothing."""
        try:
            with self._lock_file.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    @property
    def _lock_file(self) -> Path:
        return self.path / "driver.lock"


def home_of(start: Path) -> Path:
    """`.auto_experiment` at the top of the repository around `start`, or in `start` outside one."""
    start = start.resolve()
    top = next((each for each in (start, *start.parents) if (each / ".git").exists()), start)
    return top / HOME


def make_home(start: Path) -> Path:
    """Creates the folder, which ignores itself so that the user's .gitignore stays as it is."""
    home = home_of(start)
    home.mkdir(exist_ok=True)
    if not (home / ".gitignore").exists():
        (home / ".gitignore").write_text(_IGNORE_ALL)
    return home


def new_folder(start: Path, subfolder: str = "runs") -> RunFolder:
    """An empty folder. Ids sort by age."""
    now = time.time()
    stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(now))
    path = make_home(start) / subfolder / f"{stamp}-{int(now % 1 * 256):02x}{secrets.token_hex(1)}"
    path.mkdir(parents=True)
    # Where upstream's skill has been, the folder's own .gitignore lets our files through.
    if (path.parent.parent / ".gitignore").read_bytes() != _IGNORE_ALL.encode():
        (path / ".gitignore").write_text(_IGNORE_ALL)
    return RunFolder(path)


def list_runs(start: Path, subfolder: str = "runs") -> list[RunFolder]:
    """Newest first."""
    logs = sorted((home_of(start) / subfolder).glob("*/events.jsonl"), reverse=True)
    return [RunFolder(log.parent) for log in logs if log.stat().st_size]


def find_run(name: str | Path | None, start: Path) -> RunFolder:
    """A run by its folder or id, or the newest."""
    if name is None:
        if runs := list_runs(start):
            return runs[0]
        raise InputError(f"There are no runs in {home_of(start)}. Start one with `llmobs-tui run`.")
    for path in (start / name, home_of(start) / "runs" / name):
        if RunFolder(path).events.is_file():
            return RunFolder(path.resolve())
    newest = ", ".join(run.path.name for run in list_runs(start)[:3]) or "none"
    raise InputError(f"{name} is no run id or run folder. Newest runs here: {newest}.")
