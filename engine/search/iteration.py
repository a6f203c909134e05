"""An iteration of one change: propose, probe, score, decide. Rounds share the first and the third.

Each part is skipped if the log already has it.
"""

from functools import partial

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.results import IterationRow, Version
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.evaluation.evaluate import (
    errors_in_words,
    fix_rubric,
    has_same_outputs,
    open_evaluation,
    under_current_rubric,
)
from llmobs_tui.engine.evaluation.outages import evaluate_past_outages, handles_easy_cases
from llmobs_tui.engine.search.briefing import write_briefing
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.estimate import PROBE_CASES
from llmobs_tui.engine.search.proposers.proposal import ProposalDeclined, ProposalFailed
from llmobs_tui.engine.search.quoting import quoted_cases
from llmobs_tui.engine.search.rows import candidate_row, no_change_row
from llmobs_tui.engine.search.targets import choose_target, failing_cases
from llmobs_tui.engine.store.evaluation import Evaluation, case_mean, pass_means
from llmobs_tui.engine.store.events import ChangeProposed, IterationDecided, IterationStarted
from llmobs_tui.engine.store.state import RunState


def start_iteration(run: Context) -> None:
    view = run.journal.view
    target = choose_target(view)
    members = target.members if target else []
    failing = failing_cases(run, members)[: run.config.proposer.max_failures]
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
    state = run.state
    try:
        if state.iteration not in state.changes:
            run.journal.record(await propose(run, state.best))
        row = await _try_change(run)
    except ProposalFailed as failure:
        row = no_change_row(run, failure.message, was_tried=isinstance(failure, ProposalDeclined))
    except AppUnusable as failure:
        row = no_change_row(run, unusable(failure), was_tried=False)
    run.journal.record(IterationDecided(row=row))


async def propose(run: Context, parent: Version) -> ChangeProposed:
    """Raises `ProposalFailed`."""
    run.journal.enter("proposing")
    return await run.versions.change(parent.sha, partial(write_briefing, run))


def unusable(failure: AppUnusable) -> str:
    return f"The changed app does not start: {failure.message}"


def refuse_repeat(state: RunState) -> None:
    """Raises `ProposalFailed` if the iteration's change has been scored in full before."""
    in_full = {
        e.opened.iteration for e in state.evaluations.values() if e.opened.purpose == "score"
    }
    if scored := [row for row in _earlier_tries(state) if row.iteration in in_full]:
        raise ProposalFailed(f"It repeats the change of iteration {scored[0].iteration}.")


async def score_change(run: Context, version: Version) -> IterationRow:
    """On every validation case. The row is the iteration's, should this version be its last."""
    state, cases = run.state, run.journal.view.cases().values()
    assert state.calibration is not None
    candidate = open_evaluation(run, version, cases, passes=state.calibration.runs)
    await evaluate_past_outages(run, candidate, cases, "scoring")
    if not pass_means(candidate.passes):
        errors = errors_in_words(candidate.passes[-1], candidate)
        return no_change_row(run, f"It got no score: {errors}", was_tried=True)
    return candidate_row(run, candidate, quoted_cases(state.diff_of(version), cases))


def _earlier_tries(state: RunState) -> list[IterationRow]:
    """Of this very change, on the same best version."""
    diff = state.changes[state.iteration].diff
    return [
        row
        for row in state.rows[state.best_row.iteration + 1 :]
        if row.error is None and (tried := state.changes.get(row.iteration)) and tried.diff == diff
    ]


async def _try_change(run: Context) -> IterationRow:
    state, version, best = run.state, run.state.versions[-1], run.state.best_evaluation
    refuse_repeat(state)
    if state.find_evaluation(version) is None:
        if state.find_evaluation(version, purpose="probe") is None:
            await _take_in_notes(run)
        # A probe sees few cases, so a change that is proposed again is scored in full.
        if not _earlier_tries(state) and (rejection := await _probe(run, version, best)):
            return no_change_row(run, rejection, was_tried=True)
        await _take_in_notes(run)
    return await score_change(run, version)


async def _take_in_notes(run: Context) -> None:
    fix_rubric(run)
    await under_current_rubric(run, run.state.best_row)


async def _probe(run: Context, version: Version, best: Evaluation) -> str | None:
    """Why the change is not worth a full evaluation, if it is not.

    Its results are never reused: only candidates that did well here go on, which would bias them.
    """
    state = run.state
    cases = [run.journal.view.cases()[c] for c in state.started[state.iteration].probe_cases]
    probe = open_evaluation(run, version, cases, passes=1, purpose="probe")
    await evaluate_past_outages(run, probe, cases, "probing")
    result, before = probe.passes[0], best.by_rubric[probe.opened.rubric]
    for case, score in result.scores().items():
        was = case_mean(before, case)
        if was is None or state.objective.improves(score - was):
            return None
    # Errors leave open whether those cases got better. If the app runs at all, the vetoes decide.
    has_new_errors = any(result.error(c.id) and case_mean(before, c.id) is not None for c in cases)
    if has_new_errors and await handles_easy_cases(run, version, "probing"):
        return None
    why = f"The probe ran it on {counted(len(cases), 'failing case')}, and none got better."
    if result.errors:
        return f"{why} It had errors: {errors_in_words(result, probe)}"
    return f"{why} Every output was the same." if has_same_outputs(run, probe, best) else why
