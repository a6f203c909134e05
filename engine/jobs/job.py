"""`Job`: all that differs between kinds of folder, and the one way to run any of them."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import ClassVar

from llmobs_tui.engine import jobs
from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.experiment import BudgetConfig
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import FinalResult
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.jobs.driver import Driver, Reporter, Watcher
from llmobs_tui.engine.models.local.files import HubModel
from llmobs_tui.engine.reports.document import Document
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_JOBS: dict[str, type["Job"]] = {}


@dataclass(frozen=True)
class Brief:
    """A finished job's result, for its line in the list of runs."""

    text: str = ""
    passed: bool | None = None  # None where there was nothing to pass
    reason: str = ""


@dataclass(frozen=True)
class Winner(ABC):
    """A search's best version, ready to go into the user's files."""

    run_id: str
    verdict: str | None
    start_sha: str
    best_sha: str

    @property
    @abstractmethod
    def root(self) -> Path:
        """The folder that it goes into."""

    @property
    @abstractmethod
    def diff(self) -> str: ...

    @property
    def warning(self) -> str | None:
        if self.verdict != "inconclusive":
            return None
        return "The verdict is inconclusive: the held-out cases did not confirm that it helps."

    @abstractmethod
    def apply(self) -> list[str]:
        """The paths that it wrote or removed. Raises `NotApplied` with no file touched."""


class Job(ABC):
    """Subclass it in any module of this package, and set `kind`. Nothing else lists the kinds.

    The lookup calls the class with no arguments. One instance serves one folder, so `prepare` may
    keep settings on it for `run`.
    """

    kind: ClassVar[str]  # as in the folder's first event
    noun: ClassVar[str]
    screen: ClassVar[str] = "run"
    exports: ClassVar[bool] = False  # whether its results can be sent to Datadog
    pages: ClassVar[Sequence[str]] = ("Overview", "Cases", "Details", "Checks")  # of that screen

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _JOBS[cls.kind] = cls

    @abstractmethod
    async def run(self, driver: Driver) -> None:
        """Do what the log still lacks, which may be nothing."""

    @abstractmethod
    def summary(self, view: RunView) -> Document:
        """The result so far. The caller says why it is unfinished, and how to resume."""

    def prepare(self, journal: Journal, *, census_only: bool) -> BudgetConfig:
        """Read and check today's settings. An `InputError` leaves the job's status as it was."""
        return journal.state.settings.budget

    def pages_of(self, state: RunState) -> Sequence[str]:
        return self.pages

    def reporters(self, journal: Journal) -> list[Reporter]:
        return []

    async def serve_census(self, driver: Driver) -> None:
        """Carry out the waiting census requests of an idle job, and take no other step."""
        await self.run(driver)

    def check_resume(self, state: RunState, *, has_screen: bool, finish: bool) -> list[str]:
        """Warnings to show before resuming. Raises `InputError` to refuse."""
        return []

    def check_can_describe(self, state: RunState) -> None:
        """Raise `InputError` if describing more failures is bound to fail."""
        return

    def downloads(self, state: RunState) -> list[HubModel]:
        """The embedded models to fetch before resuming."""
        return []

    def to_json(self, view: RunView) -> dict[str, Json]:
        """What --json prints."""
        state = view.state
        return {"run_id": state.created.id, "status": state.status, "run_dir": str(view.path)}

    def conclusion(self, view: RunView) -> list[str]:
        """What standard error gets beside --json, in place of the summary."""
        return []

    def passed(self, view: RunView) -> bool:
        """Whether the command exits with 0."""
        return view.state.status == "completed"

    def brief(self, folder: RunFolder) -> Brief:
        """Asked of a completed job that is no search. It may read the whole log."""
        return Brief()

    def winner(self, view: RunView, start: Path) -> Winner:
        """What `apply`, called in `start`, would write."""
        raise InputError(f"{view.path.name} is a {self.noun}, and has no change to apply.")


def job_for(kind: str) -> Job:
    if kind not in _JOBS:
        for module in pkgutil.iter_modules(jobs.__path__, f"{jobs.__name__}."):
            import_module(module.name)
    if kind not in _JOBS:
        raise InputError(f'This llmobs-tui knows no job of the kind "{kind}". Upgrade it.')
    return _JOBS[kind]()


def job_of(view: RunView) -> Job:
    return job_for(view.state.created.kind)


def drive(
    folder: RunFolder,
    job: Job | None = None,
    *,
    finish: bool = False,
    census_only: bool = False,
    watcher: Watcher | None = None,
) -> RunView:
    """Run or resume a job until it ends, stops or fails. Its status then says which.

    Pass `job` where it already holds the settings. `census_only` serves the waiting census
    requests, and raises what went wrong, since no status may record it.
    """
    with Journal.open(folder) as journal:
        job = job or job_of(journal.view)
        # Census requests are all the work that a job on logs has left, so they also finish it.
        is_aside = census_only and journal.state.calls_app
        driver = Driver(
            journal,
            job.prepare(journal, census_only=is_aside),
            finish=finish,
            watcher=watcher,
            reporters=[] if is_aside else job.reporters(journal),
            sets_status=not is_aside,
        )
        failure = driver.run(job.serve_census if is_aside else job.run)
    if failure and census_only:
        raise failure
    return journal.view


def apply_winner(view: RunView, winner: Winner) -> list[str]:
    """Notes when, for a trend to show. The files are changed by then, so that may not fail it."""
    files = winner.apply()
    with suppress(OSError):
        if files and view.folder and not view.folder.applied.exists():
            view.folder.applied.write_text(clock.now() + "\n")
    return files


def verdict_of(view: RunView) -> FinalResult:
    """For `Job.winner`."""
    if view.state.final is None:
        raise InputError(
            f"Run {view.path.name} has no verdict yet. Let it end, or use "
            "`llmobs-tui resume --finish`."
        )
    return view.state.final
