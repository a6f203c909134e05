"""Iteration 0: the baseline, its noise, and what the data can show."""

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.stats import (
    calibrate_on_repeats,
    confirmable_gain,
    expected_spread,
    units_needed,
)
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.core.wording import breach_in_words
from llmobs_tui.engine.evaluation.evaluate import (
    all_zero_warning,
    errors_in_words,
    measure,
    open_evaluation,
    snapshot_judge_notes,
)
from llmobs_tui.engine.evaluation.judge_check import check_judge
from llmobs_tui.engine.search.budget import affordable_test_passes
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.estimate import PILOT_CASES, final_test_calls
from llmobs_tui.engine.search.reuse import Earlier
from llmobs_tui.engine.search.rows import baseline_row
from llmobs_tui.engine.store.evaluation import Evaluation, case_mean
from llmobs_tui.engine.store.events import Calibrated, IterationDecided, IterationStarted

_SMALL_GAIN = 0.05


async def measure_baseline(run: Context) -> None:
    state, journal = run.state, run.journal
    if 0 not in state.started:
        snapshot_judge_notes(run)
        journal.record(IterationStarted(iteration=0, time=clock.now()))
    earlier = Earlier.find(run)
    evaluation = await _measure(run, earlier)
    if state.calibration is None:
        await _calibrate(run, evaluation)
    if run.scorer and run.config.scorer.is_judge:
        await check_judge(journal, run.scorer, evaluation.passes[-1], run.config.concurrency)
    row = baseline_row(run, evaluation)
    _warn_about_baseline(run, row, evaluation)
    if state.created.test_units:
        _say_what_data_can_show(run, evaluation)
    if earlier:
        earlier.copy_census(evaluation)
    journal.record(IterationDecided(row=row))


async def _calibrate(run: Context, baseline: Evaluation) -> None:
    """The pilot scores a few cases again. Their noise sets the final test's passes."""
    config, cases = run.config, run.journal.view.cases()
    scores, repeats = baseline.passes[0].scores(), {}
    if not config.single_pass:
        few = [cases[case] for case in sample(scores, PILOT_CASES, config.seed)]
        pilot = open_evaluation(run, baseline.version, few, passes=1, purpose="pilot")
        await measure(run, pilot, few, "pilot", trusted=False)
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
            pass_at=_mirrored_pass_at(run, baseline),
        )
    )


async def _measure(run: Context, earlier: Earlier | None) -> Evaluation:
    run.meter.reserve(final_test_calls(run.config, run.state.created.test_count))
    cases = run.journal.view.cases().values()
    evaluation = open_evaluation(run, run.state.versions[0], cases, passes=1)
    if earlier:
        earlier.copy_results(evaluation)
    await measure(run, evaluation, cases, "baseline", trusted=True)
    return evaluation


def _mirrored_pass_at(run: Context, pilot: Evaluation) -> float | None:
    """When minimizing a metric of 0 to 1, nothing is worse than the default of 1."""
    if run.config.direction == "maximize" or "pass_at" in run.config.scorer.model_fields_set:
        return None
    if any(run.state.objective.fails(s) for each in pilot.passes for s in each.scores().values()):
        return None
    message = "No score is above the default pass_at of 1, so a case fails when it is above 0."
    run.journal.notice("pass_at", message, "info")
    return 0.0


def _warn_about_baseline(run: Context, row: IterationRow, evaluation: Evaluation) -> None:
    journal = run.journal
    if warning := all_zero_warning(journal.view, evaluation.passes):
        journal.notice("all-zero", warning)
    if row.errors:
        errors = errors_in_words(evaluation.passes[-1], evaluation)
        journal.notice("baseline-errors", f"The baseline has errors: {errors}")
    for result in row.guardrails:
        if not result.holds:
            journal.notice(
                f"guardrail-{result.name}",
                f"Already in the baseline, {breach_in_words(result)}. "
                "A change is kept only if it fixes that.",
            )


def _say_what_data_can_show(run: Context, evaluation: Evaluation) -> None:
    created, objective = run.state.created, run.state.objective
    means = (case_mean(evaluation.passes, case) for case in run.journal.view.cases())
    scores = [mean for mean in means if mean is not None]
    spread = expected_spread(scores)
    gain = confirmable_gain(spread, created.test_units)
    size = counted(created.test_count, "test case")
    if created.test_units != created.test_count:
        size += f" in {counted(created.test_units, 'group')}"
    run.journal.notice(
        "power",
        f"With {size}, only gains above about {gain:.2g} can be confirmed. A gain of "
        f"{_SMALL_GAIN} needs about {units_needed(spread, _SMALL_GAIN):,} independent test cases.",
        "info",
    )
    mean = sum(scores) / len(scores)
    headroom = 1 - mean if objective.maximize else mean
    if not any(map(objective.fails, scores)):
        why = f"no validation case scores worse than pass_at = {objective.pass_at:g}"
    elif min(scores) >= 0 and max(scores) <= 1 and headroom < min(gain, 0.1):
        why = f"it can gain {headroom:.2g} at most, which this test split can hardly confirm"
    else:
        return
    run.journal.notice("ceiling", f"The baseline is at the ceiling: {why}. Add harder cases.")
