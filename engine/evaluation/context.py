"""What evaluating works with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from llmobs_tui.engine.apps.app import App
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.evaluation.scorers.build import Scorer
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.state import RunState


@dataclass(frozen=True)
class Scoring:
    """What it takes to evaluate a version."""

    config: Config
    journal: Journal
    meter: Meter
    app_of: Callable[[Version], Awaitable[App]]  # it serves until another is asked for
    scorer: Scorer | None  # None where the score is the cost, latency or tokens
    metric_scorers: dict[str, Scorer]
    # After a stop, but not after a kill, a person may have fixed what caused the errors.
    retries_errors: bool
    size_of: Callable[[Version], int] | None = field(default=None, kw_only=True)  # of the scope

    @property
    def state(self) -> RunState:
        return self.journal.state
