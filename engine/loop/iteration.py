"""One iteration: propose, probe, score, decide. Each part is skipped if the log already has it."""

from functools import partial

from llmobs_tui.engine import clock
from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.loop.briefing import failing_cases, write_briefing
from llmobs_tui.engine.loop.context import Context
from llmobs_tui.engine.loop.estimate import PROBE_CASES
from llmobs_tui.engine.loop.measuring import errors_in_words, open_evaluation
from llmobs_tui.engine.loop.outages import handles_easy_cases, measure_in_doubt
from llmobs_tui.engine.loop.proposers.proposal import ProposalFailed
from llmobs_tui.engine.loop.quoting import quoted_cases
from llmobs_tui.engine.loop.rows import candidate_row, no_change_row
from llmobs_tui.engine.loop.targeting import choose_target
from llmobs_tui.engine.loop.yardstick import evaluation_of, fix_rubric, under_current_rubric
from llmobs_tui.engine.runs.evaluation import Evaluation, case_mean, run_means
from llmobs_tui.engine.runs.events import ChangeProposed, IterationDecided, IterationStarted
from llmobs_tui.engine.runs.results import IterationRow
from llmobs_tui.engine.values import counted


def start_iteration(run: Context) -> None:
    view = run.journal.view
    target = choose_target(view)
    members = target.members if target else []
    failing = failing_cases(run, evaluation_of(run, run.state.kept[-1]).passes[-1], members)
    aimed_at = [case for case in failing if case in members] or failing
    run.journal.record(
        IterationStarted(
            iteration=len(run.state.rows),
            time=clock.now(),
            target_key=target.key if target else None,
            target=target.tag if target else None,
            target_cases=members,
            probe_cases=aimed_at[:PROBE_CASES],
            edits_seen=len(view.inbox.read().edits),
        )
    )


async def finish_iteration(run: Context) -> None:
    best = evaluation_of(run, run.state.kept[-1])
    try:
        row = await _try_change(run, await _change(run, best), best)
    except ProposalFailed as failure:
        row = no_change_row(run, best, failure.message, was_tried=False)
    except AppUnusable as failure:
        why = f"The changed app does not start: {failure.message}"
        row = no_change_row(run, best, why, was_tried=False)
    run.journal.record(IterationDecided(row=row))


async def _change(run: Context, best: Evaluation) -> ChangeProposed:
    state = run.state
    if state.iteration not in state.changes:
        run.journal.enter("proposing")
        brief = partial(write_briefing, run, best.passes[-1])
        run.journal.record(await run.versions.change(best.opened.sha, brief))
    change = state.changes[state.iteration]
    for row in state.rows[state.kept[-1].iteration + 1 :]:
        earlier = state.changes.get(row.iteration)
        if earlier and earlier.diff == change.diff and row.error is None:
            raise ProposalFailed(f"It repeats the change of iteration {row.iteration}.")
    return change


async def _try_change(run: Context, change: ChangeProposed, best: Evaluation) -> IterationRow:
    state, cases = run.state, run.journal.view.cases().values()
    assert state.calibration is not None
    if state.find_evaluation(change.iteration) is None:
        if state.find_evaluation(change.iteration, purpose="probe") is None:
            await _take_in_notes(run)
        if rejection := await _probe(run, change, best):
            return no_change_row(run, best, rejection, was_tried=True)
        await _take_in_notes(run)
    candidate = open_evaluation(
        run, change.iteration, change.sha, case_count=len(cases), passes=state.calibration.runs
    )
    await measure_in_doubt(run, candidate, cases, "scoring")
    if not run_means(candidate.passes):
        errors = errors_in_words(candidate.passes[-1], candidate)
        return no_change_row(run, best, f"It got no score: {errors}", was_tried=True)
    return candidate_row(run, best, candidate, quoted_cases(change.diff, cases))


async def _take_in_notes(run: Context) -> None:
    fix_rubric(run)
    await under_current_rubric(run, run.state.kept[-1])


async def _probe(run: Context, change: ChangeProposed, best: Evaluation) -> str | None:
    """Why the change is not worth a full evaluation, if it is not.

    Its results are never reused: only candidates that did well here go on, which would bias them.
    """
    state = run.state
    cases = [run.journal.view.cases()[c] for c in state.started[change.iteration].probe_cases]
    probe = open_evaluation(
        run, change.iteration, change.sha, case_count=len(cases), passes=1, purpose="probe"
    )
    await measure_in_doubt(run, probe, cases, "probing")
    result, before = probe.passes[0], best.by_rubric[probe.opened.rubric]
    for case, score in result.scores().items():
        was = case_mean(before, case)
        if was is None or state.objective.improves(score - was):
            return None
    # Errors leave open whether those cases got better. If the app runs at all, the audit decides.
    has_new_errors = any(result.error(c.id) and case_mean(before, c.id) is not None for c in cases)
    if has_new_errors and await handles_easy_cases(run, change.sha, "probing"):
        return None
    errors = f" It had errors: {errors_in_words(result, probe)}" if result.errors else ""
    return (
        f"The probe ran it on {counted(len(cases), 'failing case')}, and none got better.{errors}"
    )
