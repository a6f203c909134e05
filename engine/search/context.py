"""What the phases of a run work with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol

from llmobs_tui.engine.apps.app import App
from llmobs_tui.engine.census.taker import CensusTaker
from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.domain.results import Version
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.scoring.build import Scorer
from llmobs_tui.engine.search.proposers.proposal import Briefing
from llmobs_tui.engine.store.events import ChangeProposed
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.state import RunState


class Versions(Protocol):
    """The versions of the app: running one, and making a new one."""

    async def app(self, sha: str) -> App:
        """This version, started. It serves until another is asked for."""

    async def change(self, parent: str, brief: Callable[[list[str]], Briefing]) -> ChangeProposed:
        """Have the proposer change `parent`. `brief` takes the files in scope.

        Raises `ProposalFailed` when no change comes of it.
        """

    def replay(self, sha: str, onto: str) -> str | None:
        """That commit's change, made on another parent. None where the two conflict."""

    def diff(self, before: str, after: str) -> str: ...

    def mark_best(self, sha: str) -> bool:
        """Move the run's branch. False when that is not ours to do."""


@dataclass(frozen=True)
class Scoring:
    """What it takes to evaluate a version."""

    config: Config
    journal: Journal
    meter: Meter
    app_of: Callable[[Version], Awaitable[App]]  # it serves until another is asked for
    scorer: Scorer | None  # None where the score is the cost, latency or tokens
    metric_scorers: dict[str, Scorer]
    # After a stop, but not after a kill, a person may have mended what caused the errors.
    retries_errors: bool
    size_of: Callable[[Version], int] | None = field(default=None, kw_only=True)  # of the scope

    @property
    def state(self) -> RunState:
        return self.journal.state


@dataclass(frozen=True)
class Context(Scoring):
    """What it takes to search."""

    versions: Versions
    census: CensusTaker
