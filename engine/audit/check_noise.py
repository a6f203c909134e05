"""What a run of ours concluded from whole passes: the pilot's calibration, and a promotion."""

from collections.abc import Iterator

from llmobs_tui.engine.audit.differences import differences
from llmobs_tui.engine.audit.findings import Finding, error
from llmobs_tui.engine.runs.evaluation import Pass, run_means
from llmobs_tui.engine.runs.state import RunState
from llmobs_tui.engine.stats.noise import (
    PILOT_RUNS,
    Calibration,
    RunLevelTest,
    calibrate,
    run_level_test,
)

SOURCE = "the recorded scores give"


class NoiseCheck:
    """Raises `LookupError` where the log lacks the passes."""

    def __init__(self, state: RunState, max_runs: int) -> None:
        self._state = state
        self._max_runs = max_runs
        self.calibration = self._calibrate()

    def check(self) -> Iterator[Finding]:
        state, name = self._state, "events.jsonl, the calibration"
        if state.calibration is None:
            yield error("events.jsonl has a scored iteration, but no calibration.")
        else:
            stated, derived = state.calibration.model_dump(), self.calibration.model_dump()
            yield from differences(name, stated, derived, SOURCE)
        if state.confirmed is not None:
            confirmed = {
                "iteration": state.kept[-1].iteration,
                "test": self._confirmation().model_dump(),
                "promoted": self.promoted is not None,
            }
            name = "events.jsonl, the confirmation"
            yield from differences(name, state.confirmed.model_dump(), confirmed, SOURCE)

    @property
    def promoted(self) -> int | None:
        """The iteration whose further passes bear its gain out."""
        if self._state.confirmed is None:
            return None
        test = self._confirmation()
        holds = test.significant and self._state.objective.improves(test.delta)
        return self._state.kept[-1].iteration if holds else None

    def _calibrate(self) -> Calibration:
        baseline = self._state.find_evaluation(0)
        # The pilot is scored under the first rubric, whatever notes came later.
        passes = next(iter(baseline.by_rubric.values())) if baseline else []
        count = 1 if self._state.created.config.get("single_pass") else PILOT_RUNS
        return calibrate(_means(passes, count), self._max_runs)

    def _confirmation(self) -> RunLevelTest:
        state, count = self._state, self.calibration.runs + self._max_runs
        best_before, best = (state.find_evaluation(state.kept[at].iteration) for at in (-2, -1))
        before, after = (_means(each.passes if each else [], count) for each in (best_before, best))
        return run_level_test(before, after, self.calibration.min_delta)


def _means(passes: list[Pass], count: int) -> list[float]:
    if len(passes) < count or not (means := run_means(passes[:count])):
        raise LookupError
    return means
