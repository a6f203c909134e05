"""How many calls a run will make, and how it saves enough of its budget for the final test."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.evaluation.evaluate import scoring_calls
from llmobs_tui.engine.evaluation.scorers.judge import MAX_CHECK_CALLS
from llmobs_tui.engine.review.synthesizer import BATCH_DESCRIPTIONS
from llmobs_tui.engine.search.context import Context

# These were chosen in simulation, on other seeds than the benchmark's.
PILOT_CASES = 30
FIRST_TRIALS = 8
AIMED_CASES = 12  # failing cases that a trial is probed on
FEWEST_OTHERS = 32  # cases that it is then probed on for harm

OUT_OF_BUDGET = "the rest of the budget is kept for the final test"
# For cases that are tried again, and for calls that cost more than the mean.
_MARGIN = 1.05


@dataclass(frozen=True)
class Estimate:
    by_role: dict[str, int]
    final_test: int  # the part of the total that a budget reserves
    proposals: int  # whoever makes them: a model, a command or a person

    @property
    def total(self) -> int:
        return sum(self.by_role.values())

    def __str__(self) -> str:
        roles = ", ".join(f"{role} {calls:,}" for role, calls in self.by_role.items())
        return f"about {self.total:,} calls ({roles}) and {counted(self.proposals, 'proposal')}"


def most_trials(config: Config) -> int:
    return config.search.trials if config.search else 1


def fewest_others(config: Config) -> int:
    """The probe for harm protects the rest of a stack, and may drop a good trial by chance.

    So where rounds have one trial, the whole pass decides.
    """
    return FEWEST_OTHERS if most_trials(config) > 1 else 0


def final_test_calls(config: Config, test_count: int) -> dict[str, int]:
    """For one pass of the baseline and one of the best version."""
    return scoring_calls(config, 2 * test_count)


def least_calls(config: Config, val_count: int) -> int:
    """For the baseline and a round of one trial, without the final test."""
    few = min(PILOT_CASES, val_count) + min(AIMED_CASES + fewest_others(config), val_count)
    return sum(scoring_calls(config, 2 * val_count + few).values())


def estimate_calls(config: Config, val_count: int, test_count: int) -> Estimate:
    """For a run that keeps a change in every iteration. Noise and tracing can add more."""
    iterations, trials = config.max_iterations, most_trials(config)
    proposals = sum(min(trials, FIRST_TRIALS * 2**n) for n in range(iterations))
    rechecked = AIMED_CASES if trials > 1 else 0
    probed = min(rechecked + AIMED_CASES + fewest_others(config), val_count)
    piloted = 0 if config.single_pass else min(PILOT_CASES, val_count)
    outputs = (1 + iterations) * val_count + proposals * probed + piloted
    final_test = Counter(final_test_calls(config, test_count))
    calls = Counter(scoring_calls(config, outputs)) + final_test
    if config.scorer.is_judge:
        calls["judge"] += MAX_CHECK_CALLS
    if config.census.max_described:
        described = min(config.census.max_described, val_count)
        calls["describer"] = described * (1 + iterations)
        calls["synthesizer"] = math.ceil(described / BATCH_DESCRIPTIONS) * (1 + iterations)
    if config.proposer.resolved_kind == "model":
        calls["proposer"] = proposals
    return Estimate(dict(calls), final_test.total(), proposals)


def reserve_budget(
    run: Context, outputs: int = 0, proposals: int = 0, *, with_margin: bool = False
) -> None:
    """Have the meter hold enough for these scored outputs and proposals, and the final test."""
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
    """At the rate so far, which includes retries."""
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
    # The meter allows a call only if there is room for its role's most costly one.
    headroom = max((spend.max_call_usd for spend in state.spend.values()), default=0.0)
    cost = sum(count * _usd_per_call(run, role) for role, count in calls.items())
    return state.usd + cost + headroom <= budget.max_usd


def _usd_per_call(run: Context, role: str) -> float:
    state, spend = run.state, run.state.spend.get(role)
    mean = spend.usd / spend.priced if spend and spend.priced else 0.0
    if role != "app" or not state.rows:
        return mean
    # A change may make the app cost more, and the calls to come are the changed app's.
    stacked = [each for each in state.trials_of(len(state.rows)) if each.outcome == "accepted"]
    latest = [
        state.best_evaluation,
        *(state.evaluations[n] for t in stacked[-1:] for n in t.probes),
    ]
    costs = (each.passes[0].usage["cost"] for each in latest)
    return max([mean, *(fmean(each) for each in costs if each)])
