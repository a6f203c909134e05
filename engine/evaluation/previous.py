"""An evaluation's default variant beside the last evaluation with the same cases and scorer."""

from dataclasses import dataclass

from llmobs_tui.engine.core.stats import Paired
from llmobs_tui.engine.evaluation.comparison import Comparison
from llmobs_tui.engine.evaluation.results import VersionResults
from llmobs_tui.engine.store.events import PreviousFound
from llmobs_tui.engine.store.view import RunView

NO_PREVIOUS = "previous"  # the key of the notice that says why there is none


@dataclass(frozen=True)
class SinceLast:
    found: PreviousFound
    before: VersionResults
    after: VersionResults
    comparison: Comparison

    @classmethod
    def of(cls, view: RunView) -> "SinceLast | None":
        """None until the default variant is scored."""
        state = view.state
        now = state.find_evaluation(state.versions[0])
        if state.previous is None or now is None:
            return None
        found, evaluation = state.previous
        after = VersionResults(view, now, before := VersionResults(view, evaluation, None))
        return cls(found, before, after, after.comparison) if after.comparison else None

    @property
    def paired(self) -> Paired | None:
        return self.comparison.paired

    @property
    def worse(self) -> list[str]:
        """The broken cases, and then those with new errors."""
        return [*dict.fromkeys([*self.comparison.broken, *self.comparison.newly_unscored])]
