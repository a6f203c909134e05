"""The results that a census is of."""

from llmobs_tui.engine.runs.evaluation import Pass
from llmobs_tui.engine.runs.state import CensusRound, RunState


def pass_of(state: RunState, census: CensusRound) -> Pass | None:
    """None where a foreign census came without them."""
    opened = census.opened
    if opened.evaluation is None:
        return None
    return state.evaluations[opened.evaluation].by_rubric[opened.rubric][opened.rep]
