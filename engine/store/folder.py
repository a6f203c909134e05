"""Where runs live, and the names of their files."""

import fcntl
import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import read_lines
from llmobs_tui.engine.core.values import Json

HOME = ".auto_experiment"
ANY_KIND = "*"  # in place of a subfolder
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
    def applied(self) -> Path:
        """Holds the time at which `apply` first changed a file."""
        return self.path / "applied.txt"

    @property
    def repository(self) -> Path | None:
        """The one that the folder lies in now. None for a run that was sent elsewhere."""
        home = self.path.resolve().parent.parent
        return home.parent if home.name == HOME and (home.parent / ".git").exists() else None

    @property
    def began(self) -> datetime:
        """An id is in local time, which jumps with the seasons and differs between machines."""
        try:
            return datetime.fromisoformat(self._first_event()["time"]).astimezone(UTC)
        except (ValueError, LookupError, TypeError):
            return datetime.fromtimestamp(self.events.stat().st_mtime, UTC)

    @property
    def config_folder(self) -> Path:
        """From the top of the repository, wherever that lies now."""
        created = self._first_event()
        top = created.get("repo_root") or str(self.path.resolve().parents[2])
        match created.get("config_path"), top:
            case str(config), str(root):
                return Path(os.path.relpath(config, root)).parent
        return Path()

    def _first_event(self) -> dict[str, Json]:
        """Empty for a damaged log, which is reported when it is opened."""
        try:
            with self.events.open("rb") as log:
                return dict(json.loads(log.readline()))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}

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
    """An empty folder, named after the local time."""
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
    logs = home_of(start).glob(f"{subfolder}/*/events.jsonl")
    runs = [RunFolder(log.parent) for log in logs if log.stat().st_size]
    return sorted(runs, key=lambda run: (run.began, run.path.name), reverse=True)


def find_run(name: str | Path | None, start: Path, *, of_any_kind: bool = False) -> RunFolder:
    """A run by its folder or id, or else the newest that belongs to `start`.

    With `of_any_kind`, that may also be a census, a comparison or the like. A named one always may.
    """
    if name is None:
        return _newest_run_of(start, ANY_KIND if of_any_kind else "runs")
    for path in (start / name, *(each / name for each in home_of(start).glob(ANY_KIND))):
        if RunFolder(path).events.is_file():
            return RunFolder(path.resolve())
    newest = ", ".join(run.path.name for run in list_runs(start)[:3]) or "none"
    raise InputError(f"{name} is no run id or run folder. Newest runs here: {newest}.")


def _newest_run_of(start: Path, subfolder: str) -> RunFolder:
    """The services of one repository share a home, and must not be given each other's runs."""
    home = home_of(start)
    runs = [(run, run.config_folder) for run in list_runs(start, subfolder)]
    if not runs:
        raise InputError(f"There are no runs in {home}. Start one with `llmobs-tui run`.")
    here = start.resolve().relative_to(home.parent)
    for folder in (here, *here.parents):
        own = [run for run, its_folder in runs if its_folder == folder]
        below = [run for run, its_folder in runs if its_folder.is_relative_to(folder)]
        if below:
            return (own or below)[0]
        if (home.parent / folder / "experiment.toml").is_file():
            break
    newest, its_folder = runs[0]
    raise InputError(
        f"There are no runs of {home.parent / folder}. Start one with `llmobs-tui run`, or name "
        f"another folder's: the newest is {newest.path.name}, of {home.parent / its_folder}."
    )
