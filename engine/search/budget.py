"""A run plans its steps so that the budget lasts through the final test."""

import math
from collections import Counter
from statistics import fmean

from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.estimate import scoring_calls

OUT_OF_BUDGET = "the rest of the budget is kept for the final test"

# For cases that are tried again, and for calls that cost more than the mean.
_MARGIN = 1.05


def reserve_budget(
    run: Context, outputs: int = 0, proposals: int = 0, *, with_margin: bool = False
) -> None:
    """Has the meter hold enough for these scored outputs and proposals, and the final test."""
    run.meter.reserve(_planned(run, outputs, proposals, with_margin))


def can_afford(run: Context, outputs: int, proposals: int = 0, *, with_margin: bool = True) -> bool:
    """Whether these scored outputs and proposals leave enough for the final test."""
    return _fits(run, _planned(run, outputs, proposals, with_margin))


def affordable_test_passes(run: Context, wanted: int) -> int:
    """Repeats may take half of what is left, and no more: the search needs the rest."""
    twice_one_pass = 4 * run.state.created.test_count
    fitting = (n for n in range(wanted, 1, -1) if _fits(run, _calls_for(run, n * twice_one_pass)))
    return next(fitting, 1)


def _planned(run: Context, outputs: int, proposals: int, with_margin: bool) -> Counter[str]:
    state = run.state
    assert state.calibration is not None
    outputs += 2 * state.created.test_count * state.calibration.final_runs
    calls = _calls_for(run, math.ceil(_MARGIN * outputs) if with_margin else outputs)
    if run.config.proposer.resolved_kind == "model":
        made = state.spend["proposer"].calls if "proposer" in state.spend else 0
        calls["proposer"] = proposals * max(1, math.ceil(made / max(1, len(state.trials))))
    return calls


def _calls_for(run: Context, outputs: int) -> Counter[str]:
    """At the rate so far, which has the retries in it."""
    state, calls = run.state, Counter(scoring_calls(run.config, outputs))
    made = sum(one.scored + one.errors for e in state.evaluations.values() for one in e.passes)
    for role in calls.keys() & state.spend.keys():
        calls[role] = max(calls[role], outputs * state.spend[role].calls // max(1, made))
    return calls


def _fits(run: Context, calls: Counter[str]) -> bool:
    state, budget = run.state, run.config.budget
    if budget.max_calls is not None and state.calls + calls.total() > budget.max_calls:
        return False
    if budget.max_usd is None:
        return True
    # The meter lets a call out only if it would fit as its role's most costly one.
    headroom = max((spend.max_call_usd for spend in state.spend.values()), default=0.0)
    cost = sum(count * _usd_a_call(run, role) for role, count in calls.items())
    return state.usd + cost + headroom <= budget.max_usd


def _usd_a_call(run: Context, role: str) -> float:
    state, spend = run.state, run.state.spend.get(role)
    mean = spend.usd / spend.priced if spend and spend.priced else 0.0
    if role != "app" or not state.rows:
        return mean
    # A change may make the app cost more, and it is the changed app that is still to be paid for.
    stacked = [each for each in state.trials_of(len(state.rows)) if each.outcome == "accepted"]
    latest = [
        state.best_evaluation,
        *(state.evaluations[n] for t in stacked[-1:] for n in t.probes),
    ]
    costs = (each.passes[0].usage["cost"] for each in latest)
    return max([mean, *(fmean(each) for each in costs if each)])
