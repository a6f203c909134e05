"""Whose fault many errors are: the version's own, or something else's that is down."""

from collections.abc import Collection

from llmobs_tui.engine.cases.case import Case
from llmobs_tui.engine.loop.context import Context
from llmobs_tui.engine.loop.measuring import (
    allowed_errors,
    measure,
    open_evaluation,
    pass_with_too_many_errors,
    stop_for_errors,
)
from llmobs_tui.engine.loop.yardstick import evaluation_of
from llmobs_tui.engine.runs.evaluation import Evaluation
from llmobs_tui.engine.runs.events import ErrorsCleared

_CHECKED_CASES = 5


async def measure_in_doubt(
    run: Context, evaluation: Evaluation, cases: Collection[Case], phase: str
) -> None:
    """Stops the run in an outage. Errors that are left afterwards are the version's own."""
    await measure(run, evaluation, cases, phase, trusted=False)
    overrun = pass_with_too_many_errors(run, evaluation)
    if overrun is None:
        return
    if not await handles_easy_cases(run, evaluation_of(run, run.state.kept[-1]).opened.sha, phase):
        raise stop_for_errors(overrun, evaluation)
    # The outage may have passed by now.
    for rep, each in enumerate(evaluation.passes):
        if each.errors > allowed_errors(run, evaluation) and not each.was_retried:
            run.journal.record(ErrorsCleared(evaluation=evaluation.number, rep=rep))
    await measure(run, evaluation, cases, phase, trusted=False)


async def handles_easy_cases(run: Context, sha: str, phase: str) -> bool:
    """Whether a version gets a score on a few validation cases that the best does best on."""
    scores = evaluation_of(run, run.state.kept[-1]).passes[-1].scores()
    ranked = sorted(scores, key=lambda case: (-run.state.objective.gain(scores[case]), case))
    passing = [case for case in ranked if not run.state.objective.fails(scores[case])]
    cases = [run.journal.view.cases()[case] for case in (passing or ranked)[:_CHECKED_CASES]]
    check = open_evaluation(
        run, run.state.iteration, sha, case_count=len(cases), passes=1, purpose="check"
    )
    await measure(run, check, cases, phase, trusted=False)
    return 2 * check.passes[0].scored >= len(cases)
