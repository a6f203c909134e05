"""How many calls a run will make, and how it saves enough of its budget for the final test."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.evaluation.scorers.judge import MAX_CHECK_CALLS
from llmobs_tui.engine.evaluation.workload import (
    TASK_TOKENS,
    calls_per_case,
    file_tokens,
    prompt_tokens,
    rates_of,
    reading,
    spread_over,
    transcript_tokens,
)
from llmobs_tui.engine.models.estimate import Calls, Estimate
from llmobs_tui.engine.review.synthesizer import BATCH_DESCRIPTIONS
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.forecast import LEAST_BATCH
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.state import RunState, Spend

# These were chosen in simulation, on other seeds than the benchmark's.
PILOT_CASES = 30
# The failing cases that a trial is probed on: the target's, and others if that has too few.
FEWEST_AIMED, MOST_AIMED = 8, 40
_USUAL_PROBE = 80  # calls, with its rechecks

OUT_OF_BUDGET = "the rest of the budget is kept for the final test"
# For cases that are tried again, and for calls that cost more than the mean.
_MARGIN = 1.05
# In tokens.
_DESCRIPTION, _BRIEFING, _LONGEST_FAILURES, _PROPOSAL = 50, 2000, 25_000, 3000


def _least_probe(config: Config, cases: int) -> int:
    return min(cases, FEWEST_AIMED + (LEAST_BATCH if config.rounds.trials > 1 else 0))


def work_of_trials(run: Context, more: int = 1) -> tuple[int, int]:
    """The outputs and proposals to probe the waiting trials, begin `more`, and score the stack."""
    cases = len(run.journal.view.cases())
    waiting = [each for each in run.state.open_trials if not each.probes]
    outputs = cases + len(waiting) * _USUAL_PROBE + more * _least_probe(run.config, cases)
    return outputs, more + sum(each.version is None for each in waiting)


def least_calls(experiment: Experiment, val: Collection[Case]) -> int:
    """For the baseline and an iteration of one trial, without the final test."""
    config, count = experiment.config, len(val)
    few = min(PILOT_CASES, count) + _least_probe(config, count)
    return round((2 * count + few) * sum(each.count for each in calls_per_case(config, val)))


def estimate_run(
    experiment: Experiment,
    val: Collection[Case],
    test_count: int,
    state: RunState | None = None,
    *,
    finish: bool = False,
    trial: Mapping[str, Spend] | None = None,
) -> Estimate:
    """For a run that keeps a change in every iteration. Noise and tracing can add more.

    With `state`, for what is left of it. `trial` is what a trial of the set-up spent.
    """
    config, count, trials = experiment.config, len(val), experiment.config.rounds.trials
    done = len(state.rows) if state else 0
    is_over = finish or bool(state and state.stop_reason)
    rounds = range(0 if is_over else done, 0 if is_over else 1 + config.max_iterations)
    proposals = sum(trials for n in rounds if n)
    probed = min(_USUAL_PROBE if trials > 1 else MOST_AIMED, count)
    piloted = min(PILOT_CASES, count) if 0 in rounds and not config.single_pass else 0
    tested = 2 * test_count * (state.calibration.final_runs if state and state.calibration else 1)
    outputs = len(rounds) * count + proposals * probed + piloted + tested

    per_case = calls_per_case(config, val, prompt_tokens(experiment))
    if state and state.rows:
        rates = _calls_per_output(config, state)
        per_case = [replace(each, count=rates[each.role]) for each in per_case]
    work = [each.times(outputs) for each in per_case]
    if config.scorer.is_judge and 0 in rounds:
        work += [replace(each, count=MAX_CHECK_CALLS) for each in per_case if each.role == "judge"]
    sizes = [transcript_tokens(config, case) for case in spread_over(val)]
    described = min(config.census.max_described, count)
    work += [each.times(len(rounds)) for each in census_calls(described, sizes)]
    if config.proposer.resolved_kind != "human":
        files = file_tokens(experiment, [*config.files_to_optimize, *config.proposer.read])
        work.append(proposal_calls(proposals, files, sizes))
    prices = rates_of(experiment, state.spend if state else trial)
    final_test = round(tested * sum(each.count for each in per_case))
    estimate = Estimate.of((each, prices) for each in work)
    return replace(estimate, final_test=final_test, proposals=proposals)


def census_calls(described: int, sizes: Sequence[float]) -> tuple[Calls, Calls]:
    """`sizes` are the tokens of some of the cases."""
    batch = _DESCRIPTION * min(described, BATCH_DESCRIPTIONS)
    batches = math.ceil(described / BATCH_DESCRIPTIONS)
    grouping = Calls("synthesizer", batches, TASK_TOKENS + batch, TASK_TOKENS + batch / 4)
    return reading("describer", described, sizes), grouping


def proposal_calls(count: int, files: float, sizes: Sequence[float]) -> Calls:
    return Calls(
        "proposer", count, _BRIEFING + files + min(sum(sizes), _LONGEST_FAILURES), _PROPOSAL
    )


def reserve_final_test(run: Context) -> None:
    """Before there is a baseline to go by."""
    per_case = calls_per_case(run.config, run.journal.view.cases().values())
    outputs = 2 * run.state.created.test_count
    run.meter.reserve({each.role: math.ceil(outputs * each.count) for each in per_case})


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
    if run.config.proposer.resolved_kind != "human":
        made = state.spend["proposer"].calls if "proposer" in state.spend else 0
        answered = len(state.trials) - sum(each.version is None for each in state.open_trials)
        calls["proposer"] = proposals * max(1, math.ceil(made / max(1, answered)))
    return calls


def _calls_for(run: Context, outputs: int) -> Counter[str]:
    rates = _calls_per_output(run.config, run.state)
    return Counter({role: round(outputs * rate) for role, rate in rates.items()})


def _calls_per_output(config: Config, state: RunState) -> dict[str, float]:
    """At the rate so far, which includes retries."""
    rates = {"app": 1.0, "simulator": 0.0, "judge": float(config.judges_per_case)}
    made = sum(one.scored + one.errors for e in state.evaluations.values() for one in e.passes)
    for role, spend in state.spend.items():
        if rates.get(role) or role == "simulator":
            rates[role] = max(rates[role], spend.calls / max(1, made))
    if config.conversation is None:
        return rates
    # A change may make conversations longer. And versions that say the same share their
    # simulated turns, which the final test's new cases cannot count on.
    plays_user = config.conversation.replay == "simulated"
    for one in _latest_passes(state):
        counts, size = one.conversations, max(1, one.scored + one.errors)
        steps = counts["turns"] + (counts["tool_calls"] if config.app.prompt else 0)
        played = counts["invented"] + (counts["turns"] if plays_user else 0)
        rates["app"] = max(rates["app"], steps / size)
        rates["simulator"] = max(rates["simulator"], played / size)
    return rates


def _latest_passes(state: RunState) -> list[Pass]:
    """Of the versions that the calls to come will be made by."""
    if not state.rows:
        return [each.passes[0] for each in state.evaluations.values()]
    stacked = [each for each in state.trials_of(len(state.rows)) if each.outcome == "accepted"]
    latest = [
        state.best_evaluation,
        *(state.evaluations[n] for t in stacked[-1:] for n in t.probes),
    ]
    return [each.passes[0] for each in latest]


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
    if role == "proposer" and run.config.proposer.cost_usd is not None:
        return run.config.proposer.cost_usd
    if role != "app" or not state.rows:
        return mean
    # A change may make the app cost more, and the calls to come are the changed app's.
    calls = _calls_per_output(run.config, state)["app"] if run.config.conversation else 1
    costs = (each.usage["cost"] for each in _latest_passes(state))
    return max([mean, *(fmean(each) / calls for each in costs if each)])
