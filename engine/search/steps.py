"""The loop. Its next step follows from the state alone, so resuming is the same as running."""

from collections.abc import Sequence

from llmobs_tui.engine.core.errors import RunFailed
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.evaluation.evaluate import (
    has_same_outputs,
    snapshot_judge_notes,
    under_current_revision,
)
from llmobs_tui.engine.models.meter import BudgetReached
from llmobs_tui.engine.search.baseline import measure_baseline
from llmobs_tui.engine.search.budget import OUT_OF_BUDGET, reserve_budget
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.rounds import (
    can_afford_a_trial,
    continue_round,
    outputs_of_a_trial,
    start_round,
)
from llmobs_tui.engine.search.targets import failing_cases
from llmobs_tui.engine.search.verdict import conclude
from llmobs_tui.engine.store.evaluation import Evaluation
from llmobs_tui.engine.store.events import LoopEnded

PLATEAU = "plateau (deltas within noise)"
_MOST_NO_CHANGE = 5


async def take_step(run: Context, *, finish: bool = False) -> None:
    """Call until the state has a final result. `finish` goes straight to the final test."""
    state = run.state
    if state.calibration:
        reserve_budget(run)
    if state.rows and not run.versions.mark_best(state.best.sha):
        run.journal.notice(
            "branch",
            f"{state.created.branch} was checked out during the run, so it may lack later changes. "
            "`llmobs-tui apply` has all of them.",
        )
    if state.stop_reason is not None:
        await conclude(run)
    elif finish:
        _end_loop(run, "finished early, on request")
    elif not state.rows:
        await measure_baseline(run)
    elif state.iteration == len(state.rows):
        await continue_round(run)
    else:
        await _between_iterations(run)


async def _between_iterations(run: Context) -> None:
    state, config = run.state, run.config
    reason = stop_reason(state.rows, config.max_iterations, config.plateau)
    if reason is None and can_afford_a_trial(run):
        snapshot_judge_notes(run)
    best = await under_current_revision(run, state.best_row)
    if len(state.rows) == 1 and failing_cases(run) and not can_afford_a_trial(run):
        raise BudgetReached(
            "The budget is reached: what the baseline left cannot pay for one trial and the final "
            "test, so no change was tried. Raise the cap under [budget] and resume."
        )
    # Also after the last iteration, to show whether the last change emptied its bucket.
    await _take_census(run, best)
    if reason is None and not failing_cases(run):
        reason = "no validation case fails"
    if reason is None and not can_afford_a_trial(run):
        reason = OUT_OF_BUDGET
    if reason is not None:
        _end_loop(run, reason)
        return
    await run.meter.wait_while_paused()
    start_round(run)


async def _take_census(run: Context, best: Evaluation) -> None:
    of_best = (run.state.best_row.iteration, best, len(best.passes) - 1)
    if can_afford_a_trial(run):
        # A thinner census is better than one that leaves too little to act on it.
        reserve_budget(run, outputs_of_a_trial(run), proposals=1, with_margin=True)
    try:
        await run.census.take(*of_best)
    except BudgetReached:
        await run.census.count(*of_best)


def _end_loop(run: Context, reason: str) -> None:
    attempts = run.state.rows[1:]
    if attempts and all(row.error for row in attempts):
        raise RunFailed(
            f"No proposal could be tried. The last cause: {attempts[-1].error}\n"
            "Fix it and start again; `llmobs-tui run --reuse` takes over this run's baseline."
        )
    _warn_if_edits_do_nothing(run)
    run.journal.record(LoopEnded(stop_reason=reason))


def _warn_if_edits_do_nothing(run: Context) -> None:
    state = run.state
    tried = [
        each
        for each in state.evaluations.values()
        if each.version.parent is not None and each.opened.purpose != "check"
    ]
    if tried and all(
        has_same_outputs(run, each, state.evaluation_of(state.rows[0])) for each in tried
    ):
        run.journal.notice(
            "same-outputs",
            "Every output of every change was the same as the baseline's, so the edits may never "
            "have reached the app. That happens when it calls a server that is already running, "
            "uses an installed copy of the code, or answers from a cache. Let [app] start the "
            "code in files_to_optimize itself, with `serve` for a server.",
        )


def stop_reason(rows: Sequence[IterationRow], max_iterations: int, plateau: int) -> str | None:
    """`rows` begins with the baseline. A plateau skips no_change rows: they measure nothing."""
    tried = rows[1:]
    if len(tried) >= max_iterations:
        return f"max_iterations reached ({max_iterations})"
    if [row.decision for row in tried[-_MOST_NO_CHANGE:]] == ["no_change"] * _MOST_NO_CHANGE:
        return f"{_MOST_NO_CHANGE} iterations in a row made no change"
    scored = [(row.decision, row.significant) for row in tried if row.decision != "no_change"]
    if scored[-plateau:] == [("discarded", False)] * plateau:
        return PLATEAU
    return None
