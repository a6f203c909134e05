"""The end of a run: the held-out test and the verdict."""

from collections.abc import Iterable

from llmobs_tui.engine.core.case import Case, Objective
from llmobs_tui.engine.core.results import VERDICT_RULES, FinalResult, Verdict
from llmobs_tui.engine.core.stats import ALPHA, needs_more_cases, paired_test
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.core.wording import describe_verdict
from llmobs_tui.engine.evaluation.comparison import Comparison, compare, mean_delta
from llmobs_tui.engine.evaluation.evaluate import (
    evaluate,
    pass_with_too_many_errors,
    retry_unscored,
    snapshot_judge_notes,
    stop_for_errors,
)
from llmobs_tui.engine.evaluation.fidelity import simulation_note
from llmobs_tui.engine.evaluation.gate import new_breaches
from llmobs_tui.engine.evaluation.openings import overuse_warning, record_opening
from llmobs_tui.engine.evaluation.results import metrics_with_usage
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.store.evaluation import Evaluation
from llmobs_tui.engine.store.events import HeldOutOpened, RunConcluded
from llmobs_tui.engine.store.state import RunState


async def conclude(run: Context) -> None:
    state = run.state
    result = await _test_held_out(run) if len(state.kept) > 1 else FinalResult(verdict="no_gain")
    baseline = state.rows[0] if state.rows else None
    winner = baseline if result.verdict == "no_gain" else state.best_row
    if baseline and winner and baseline.scoring_revision != winner.scoring_revision:
        run.journal.notice(
            "two-rubrics",
            "Notes changed the judge in mid-run, so the validation scores of the baseline and "
            "the best do not compare. The held-out scores of both were made in the same way.",
        )
    result = result.replace(
        rules=VERDICT_RULES,
        baseline_score=baseline.after_score if baseline else None,
        best_score=winner.after_score if winner else None,
        best_iteration=winner.iteration if winner else 0,
        best_sha=winner.sha if winner and winner is not baseline else "",
        iterations_run=len(state.rows[1:]),
        stop_reason=state.stop_reason,
        warnings=state.warnings,
        simulation=simulation_note(state),
    )
    run.journal.record(RunConcluded(result=result.replace(reasoning=describe_verdict(result))))


def held_out_result(
    state: RunState, before: Evaluation, after: Evaluation, cases: Iterable[Case]
) -> FinalResult:
    """The part of the final result that follows from the held-out cases' scores."""
    comparison = compare(before.passes, after.passes, cases, state.objective)
    verdict, metrics = verdict_of(comparison, state.objective), state.settings.metrics
    means = (metrics_with_usage(metrics, before.passes), metrics_with_usage(metrics, after.passes))
    breaches = new_breaches(metrics, before.passes, after.passes)
    return FinalResult(
        verdict="inconclusive" if verdict == "improved" and breaches else verdict,
        held_out=comparison.paired,
        held_out_with_crashes=comparison.with_crashes,
        held_out_crashes_fixed=comparison.crashes_fixed,
        held_out_metrics=means if any(means) else None,
        held_out_guardrails=breaches,
        held_out_evaluations=(before.number, after.number),
        held_out_fixed=comparison.fixed,
        held_out_broken=comparison.broken,
    )


def verdict_of(comparison: Comparison, objective: Objective) -> Verdict:
    """A gain counts only if it stands with each new error taken as the worst score.

    A simulator's faults can only keep it from being clear.
    """
    readings = (comparison.pairs, comparison.worst_case)
    if not all(objective.improves(mean_delta(pairs)) for pairs in readings):
        return "no_gain"
    is_clear = all(
        objective.improves(mean_delta(pairs)) and paired_test(list(pairs.values())).p_value < ALPHA
        for pairs in (*readings, comparison.despite_simulator_faults)
    )
    return "improved" if is_clear else "inconclusive"


async def _test_held_out(run: Context) -> FinalResult:
    state, journal, folder = run.state, run.journal, run.journal.view.own_folder
    assert state.calibration is not None
    if state.held_out is None:
        snapshot_judge_notes(run)
        journal.record(HeldOutOpened(scoring_revision=state.scoring_revision.number))
    run.meter.reserve({})
    cases = folder.read_cases("test").values()
    openings = record_opening(folder, cases)
    if warning := overuse_warning(openings):
        journal.notice("overuse", warning)
    evaluations = []
    for row in (state.kept[0], state.best_row):
        evaluation = await evaluate(
            run,
            state.evaluation_of(row).version,
            cases,
            iteration=row.iteration,
            passes=state.calibration.final_runs,
            split="test",
            phase="final test",
        )
        # The test is opened once, so a judge that fails must not get to decide it.
        overrun = pass_with_too_many_errors(run, evaluation)
        if overrun and run.config.judges_per_case and overrun.scoring_errors:
            raise stop_for_errors(overrun, evaluation)
        evaluations.append(evaluation)
    before, after = evaluations
    await retry_unscored(run, evaluations, cases, "final test")
    result = held_out_result(state, before, after, cases)
    _warn_about_test(
        run, result, compare(before.passes, after.passes, cases, state.objective), len(cases)
    )
    return result.replace(held_out_openings=openings)


def _warn_about_test(run: Context, result: FinalResult, comparison: Comparison, cases: int) -> None:
    if lost := comparison.simulator_faults:
        run.journal.notice(
            "held-out-simulator",
            f"The simulator failed in {counted(len(lost), 'held-out case')} of {cases:,}. The "
            "verdict is 'improved' only if the gain is clear however those would have ended.",
        )
    if unscored := cases - len({*comparison.measured, *comparison.crashes_fixed, *lost}):
        run.journal.notice(
            "held-out-errors",
            f"{counted(unscored, 'held-out case')} of {cases:,} lacked a score on one side, also "
            "when tried again, and could not be compared. For the verdict, each new error counted "
            "as the worst score.",
        )
    gains = [run.state.objective.gain(p.after - p.before) for p in comparison.pairs.values()]
    if result.verdict == "improved" and (needed := needs_more_cases(gains)):
        run.journal.notice(
            "skew",
            "The differences are skewed: many small gains stand beside a few large losses. Rarer "
            f"and larger losses may not have shown in {len(gains):,} cases, so the p-value may be "
            f"too small. It would take {needed:,} held-out cases or more to trust it.",
        )
