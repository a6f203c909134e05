"""Whose fault an error is: the version's own, or that of something that was down.

An error is a version's own only if it comes again just after easy cases have succeeded.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.core.http import backoff
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.evaluation.context import Scoring
from llmobs_tui.engine.evaluation.evaluate import (
    add_evaluation,
    allowed_errors,
    errors_in_words,
    measure,
    open_evaluation,
    pass_with_too_many_errors,
    stop_for_errors,
)
from llmobs_tui.engine.store.evaluation import Evaluation, pass_means
from llmobs_tui.engine.store.events import ErrorsCleared, Purpose

_CHECKED_CASES = 5
_MOST_RETRIES = 3
# The waits between these add up to a minute and a half.
_MOST_FAILED_CHECKS = 8


async def evaluate_past_outages(
    run: Scoring, evaluation: Evaluation, cases: Collection[Case], phase: str
) -> None:
    """For a choice, which may leave a few errors. Stops the run if something is down."""
    await measure(run, evaluation, cases, phase, trusted=False)
    if (overrun := pass_with_too_many_errors(run, evaluation)) is None:
        return
    if not await handles_easy_cases(run, run.state.best, phase):
        raise stop_for_errors(overrun, evaluation)
    allowed = allowed_errors(run, evaluation)
    due = [i for i, one in enumerate(evaluation.passes) if one.errors > allowed and not one.retried]
    await _retry(run, evaluation, due, cases, phase)


async def run_sample(
    run: Scoring, version: Version, cases: Sequence[str], purpose: Purpose
) -> None:
    """One pass over a few validation cases."""
    known = run.journal.view.cases()
    add_evaluation(run, version, [known[case] for case in cases], 1, purpose=purpose)
    await finish_sample(run, purpose)


async def finish_sample(run: Scoring, purpose: Purpose) -> None:
    """The latest evaluation, if it has this purpose: a stop or a kill may have cut it short."""
    state, known = run.state, run.journal.view.cases()
    latest = next(e for e in reversed(state.evaluations.values()) if e.opened.purpose != "check")
    if (latest.opened.purpose, latest.opened.iteration) == (purpose, state.iteration):
        cases = [known[case] for case in latest.opened.cases or ()]
        phase = "tracing" if purpose == "trace" else "probing"
        await evaluate_past_outages(run, latest, cases, phase)


async def settle_errors(
    run: Scoring, evaluations: Sequence[Evaluation], cases: Mapping[str, Case], phase: str
) -> None:
    """For a verdict: tries each unscored case again, for as long as that scores any more."""
    # The last is the version that is still running.
    for evaluation in reversed(evaluations):
        witness = next((e for e in (evaluation, *evaluations) if pass_means(e.passes)), None)
        failed_checks = 0
        while witness and (due := _unsettled(evaluation)):
            await asyncio.sleep(backoff(failed_checks + 1))
            if await _succeeds(run, witness.version, witness, cases, phase):
                await _retry(run, evaluation, due, cases.values(), phase)
            elif (failed_checks := failed_checks + 1) == _MOST_FAILED_CHECKS:
                errors = errors_in_words(evaluation.passes[due[0]], evaluation)
                raise RunStopped(
                    f"Something is down, as cases that had a score now fail too: {errors}\n"
                    "Resume once it is back: the unscored cases are tried again."
                )


async def handles_easy_cases(run: Scoring, version: Version, phase: str) -> bool:
    """Whether a version gets a score on the validation cases that the best does best on."""
    return await _succeeds(run, version, run.state.best_evaluation, run.journal.view.cases(), phase)


def _unsettled(evaluation: Evaluation) -> list[int]:
    return [
        index
        for index, each in enumerate(evaluation.passes)
        if each.errors and len(each.retried) < _MOST_RETRIES and each.retried[-1:] != [each.errors]
    ]


async def _retry(
    run: Scoring, evaluation: Evaluation, passes: list[int], cases: Collection[Case], phase: str
) -> None:
    for index in passes:
        run.journal.record(ErrorsCleared(evaluation=evaluation.number, rep=index, after_check=True))
    await measure(run, evaluation, cases, phase, trusted=False)


async def _succeeds(
    run: Scoring, version: Version, known: Evaluation, cases: Mapping[str, Case], phase: str
) -> bool:
    objective = run.state.objective
    scores = {case: score for each in known.passes for case, score in each.scores().items()}
    ranked = sorted(scores, key=lambda case: (-objective.gain(scores[case]), case))
    passing = [case for case in ranked if not objective.fails(scores[case])]
    easy = [cases[case] for case in (passing or ranked)[:_CHECKED_CASES]]
    check = open_evaluation(run, version, easy, passes=1, split=known.opened.split, purpose="check")
    await measure(run, check, easy, phase, trusted=False)
    return 2 * check.passes[0].scored >= len(easy)
