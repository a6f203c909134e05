"""The search, one step at a time. The next step follows from the log, so resuming is running."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.core.errors import ExpectedError, RunFailed
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.stats import (
    calibrate_on_repeats,
    confirmable_gain,
    expected_spread,
    units_needed,
)
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.core.wording import describe_breach
from llmobs_tui.engine.evaluation.evaluate import (
    all_zero_warning,
    describe_errors,
    evaluate,
    has_same_outputs,
    open_evaluation,
    snapshot_judge_notes,
    under_current_revision,
)
from llmobs_tui.engine.evaluation.scorers.judge import check_judge
from llmobs_tui.engine.models.meter import BudgetReached
from llmobs_tui.engine.search.budget import (
    OUT_OF_BUDGET,
    PILOT_CASES,
    affordable_test_passes,
    can_afford,
    reserve_budget,
    reserve_final_test,
    work_of_trials,
)
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.decision import baseline_row
from llmobs_tui.engine.search.probing import case_scores, failing_cases
from llmobs_tui.engine.search.reuse import Earlier
from llmobs_tui.engine.search.rounds import continue_round
from llmobs_tui.engine.search.verdict import conclude
from llmobs_tui.engine.store.evaluation import Evaluation
from llmobs_tui.engine.store.events import Calibrated, IterationDecided, IterationStarted, LoopEnded

PLATEAU = "plateau (deltas within noise)"
_MOST_NO_CHANGE = 5
_SMALL_GAIN = 0.05


async def search(run: Context, after_step: Callable[[], None], *, finish: bool = False) -> None:
    """Until the state has a final result. `finish` goes straight to the final test."""
    proposals = run.proposals.values()
    try:
        while run.state.final is None:
            await run.meter.wait_while_paused()
            await _take_step(run, finish)
            after_step()
    except ExpectedError:
        # Those under way are paid for, so they may finish, unless the driver cancels us.
        await asyncio.gather(*proposals, return_exceptions=True)
        raise
    finally:
        for each in proposals:
            each.cancel()
        await asyncio.gather(*proposals, return_exceptions=True)


async def _take_step(run: Context, finish: bool) -> None:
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
        await _measure_baseline(run)
    elif state.iteration == len(state.rows):
        await continue_round(run)
    else:
        await _start_round_or_end(run)


async def _start_round_or_end(run: Context) -> None:
    state, config = run.state, run.config
    reason = stop_reason(state.rows, config.max_iterations, config.plateau)
    if reason is None and _can_afford_a_trial(run):
        snapshot_judge_notes(run)
    best = await under_current_revision(run, state.best_row)
    # Also after the last iteration, to show whether the last change emptied its bucket.
    await _take_census(run, best)
    if reason is None and not failing_cases(run):
        fails = case_scores(state).failing()
        reason = "no failure that is left is the app's" if fails else "no validation case fails"
    if reason is None and not _can_afford_a_trial(run):
        reason = OUT_OF_BUDGET
    if reason is not None:
        _end_loop(run, reason)
        return
    await run.meter.wait_while_paused()
    run.journal.record(IterationStarted(iteration=len(state.rows), time=clock.now()))


def _can_afford_a_trial(run: Context) -> bool:
    return can_afford(run, *work_of_trials(run))


async def _take_census(run: Context, best: Evaluation) -> None:
    of_best = (run.state.best_row.iteration, best, 0)
    if _can_afford_a_trial(run):
        # A partial census is better than one that leaves no budget for a trial.
        reserve_budget(run, *work_of_trials(run), with_margin=True)
    try:
        await run.census.take(*of_best)
    except BudgetReached:
        await run.census.count(*of_best)


def _end_loop(run: Context, reason: str) -> None:
    attempts = run.state.rows[1:]
    if attempts and all(row.error for row in attempts):
        reuse = "; `llmobs-tui run --reuse` takes over this run's baseline"
        raise RunFailed(
            f"No proposal could be tried. The last cause: {attempts[-1].error}\n"
            f"Fix it and start again{reuse if run.state.created.repo_root else ''}."
        )
    if reason == OUT_OF_BUDGET and not attempts:
        raise BudgetReached(
            "The budget is reached: what is left cannot pay for one trial and the final test, so "
            "no change was tried. Raise the cap under [budget] and resume."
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


async def _measure_baseline(run: Context) -> None:
    state, journal = run.state, run.journal
    if 0 not in state.started:
        snapshot_judge_notes(run)
        journal.record(IterationStarted(iteration=0, time=clock.now()))
    earlier = Earlier.find(run)
    reserve_final_test(run)
    version, cases = state.versions[0], journal.view.cases().values()
    if earlier:
        earlier.copy_results(open_evaluation(run, version, cases))
    evaluation = await evaluate(run, version, cases, phase="baseline", on_errors="stop")
    if state.calibration is None:
        await _calibrate(run, evaluation)
    if run.scorer and run.config.scorer.is_judge:
        await check_judge(journal, run.scorer, evaluation.passes[0], run.config.concurrency)
    row = baseline_row(run, evaluation)
    _warn_about_baseline(run, row, evaluation)
    _report_power(run, list(evaluation.passes[0].scores().values()))
    if earlier:
        earlier.copy_census(evaluation)
    journal.record(IterationDecided(row=row))


async def _calibrate(run: Context, baseline: Evaluation) -> None:
    """The pilot scores a few cases again. Their noise sets the final test's passes."""
    config, cases = run.config, run.journal.view.cases()
    scores, repeats = baseline.passes[0].scores(), {}
    if not config.single_pass:
        few = [cases[case] for case in sample(scores, PILOT_CASES, config.seed)]
        pilot = await evaluate(
            run, baseline.version, few, purpose="pilot", phase="pilot", on_errors="keep"
        )
        repeats = pilot.passes[0].scores()
    calibration = calibrate_on_repeats(scores, repeats, config.max_runs)
    passes = affordable_test_passes(run, calibration.final_runs)
    if calibration.differed:
        message = (
            f"{calibration.differed} of {counted(len(repeats), 'case')} got another score the "
            f"second time. Passes of each version in the final test: {passes}."
        )
        if passes < calibration.final_runs:
            message += f" The noise calls for {calibration.final_runs}, which the budget lacks."
        run.journal.notice("noise", message, "info")
    run.journal.record(
        Calibrated(
            calibration=calibration.replace(test_runs=passes),
            pass_at=_pass_at_when_minimizing(run, scores.values()),
        )
    )


def _pass_at_when_minimizing(run: Context, scores: Iterable[float]) -> float | None:
    """0, where the default of 1 would let no case fail. None leaves `pass_at` as it is."""
    if run.config.direction == "maximize" or "pass_at" in run.config.scorer.model_fields_set:
        return None
    if any(map(run.state.objective.fails, scores)):
        return None
    message = "No score is above the default pass_at of 1, so a case fails when it is above 0."
    run.journal.notice("pass_at", message, "info")
    return 0.0


def _warn_about_baseline(run: Context, row: IterationRow, evaluation: Evaluation) -> None:
    journal = run.journal
    if warning := all_zero_warning(journal.view, evaluation.passes):
        journal.notice("all-zero", warning)
    if row.errors:
        errors = describe_errors(evaluation.passes[0], evaluation)
        journal.notice("baseline-errors", f"The baseline has errors: {errors}")
    for result in row.guardrails:
        if not result.holds:
            journal.notice(
                f"guardrail-{result.name}",
                f"Already in the baseline, {describe_breach(result)}. "
                "A change is kept only if it fixes that.",
            )


def _report_power(run: Context, scores: Sequence[float]) -> None:
    created, objective = run.state.created, run.state.objective
    spread = expected_spread(scores)
    gain = confirmable_gain(spread, created.test_units)
    size = counted(created.test_count, "held-out case")
    if created.test_units != created.test_count:
        size += f" in {counted(created.test_units, 'group')}"
    run.journal.notice(
        "power",
        f"With {size}, only gains above about {gain:.2g} can be confirmed. A gain of "
        f"{_SMALL_GAIN} needs about {units_needed(spread, _SMALL_GAIN):,} independent ones.",
        "info",
    )
    mean = sum(scores) / len(scores)
    headroom = 1 - mean if objective.maximize else mean
    if not any(map(objective.fails, scores)):
        why = f"no validation case scores worse than pass_at = {objective.pass_at:g}"
    elif min(scores) >= 0 and max(scores) <= 1 and headroom < min(gain, 0.1):
        why = f"it can gain {headroom:.2g} at most, which this held-out split can hardly confirm"
    else:
        return
    run.journal.notice("ceiling", f"The baseline is at the ceiling: {why}. Add harder cases.")
