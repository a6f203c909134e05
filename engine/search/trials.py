"""A trial, from its target to its outcome.

Several may be proposed at once. They are probed one at a time, in the order in which they began.
"""

import asyncio
from functools import partial

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.core.trial import Findings, Trial
from llmobs_tui.engine.evaluation.shown import record_shown
from llmobs_tui.engine.models.meter import BudgetReached
from llmobs_tui.engine.search.briefing import write_briefing
from llmobs_tui.engine.search.budget import can_afford, reserve_budget, work_of_trials
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.decision import cases_as_shown, quoted_cases
from llmobs_tui.engine.search.probing import (
    choose_target,
    failing_cases,
    probe_trial,
    recheck_next_target,
    stack_tip,
)
from llmobs_tui.engine.search.proposers.proposal import ProposalDeclined, ProposalFailed
from llmobs_tui.engine.store.events import ChangeProposed, TrialEnded, TrialStarted
from llmobs_tui.engine.store.state import RunState

_MOST_ERRORS_IN_A_ROW = 4


async def continue_trials(run: Context) -> bool:
    """Start one or finish one. False once the iteration has had all of its trials."""
    waiting = run.state.open_trials
    is_probing = bool(waiting and waiting[0].probes)
    if not is_probing and await _is_ready_for_a_trial(run):
        _start(run)
        await _set_proposers_to_work(run)
    elif waiting:
        await _set_proposers_to_work(run)
        await _finish(run, waiting[0].number)
    else:
        return False
    return True


async def _is_ready_for_a_trial(run: Context) -> bool:
    state, search = run.state, run.config.rounds
    trials = state.trials_of(state.iteration)
    errors = [bool(each.error) for each in trials if each.outcome != "open"]
    if (
        len(trials) >= search.trials
        or len(state.open_trials) >= search.proposers
        or sum(errors[-_MOST_ERRORS_IN_A_ROW:]) == _MOST_ERRORS_IN_A_ROW
        or not can_afford(run, *work_of_trials(run))
    ):
        return False
    try:
        reserve_budget(run, work_of_trials(run)[0], proposals=1)
        await recheck_next_target(run)
    except (AppUnusable, BudgetReached):
        return False
    finally:
        reserve_budget(run, len(run.journal.view.cases()))
    if any(each.target for each in state.open_trials) and not choose_target(run.journal.view):
        return False  # every bucket has its proposer
    return bool(failing_cases(run))


def _start(run: Context) -> None:
    state, view = run.state, run.journal.view
    target, census = choose_target(view), view.census()
    assert census is not None
    size: float = len(failing_cases(run))
    if target:
        size = len(target.members) * (census.failing_total or 1) / (census.described or 1)
    run.journal.record(
        TrialStarted(
            number=len(state.trials) + 1,
            iteration=state.iteration,
            time=clock.now(),
            parent=stack_tip(state).number,
            target_key=target.key if target else None,
            target=target.tag if target else None,
            target_cases=target.members if target else [],
            target_size=size,
            edits_seen=len(view.inbox.read().edits),
        )
    )


async def _set_proposers_to_work(run: Context) -> None:
    """A resumed run may have more trials waiting than it now has proposers."""
    reserve_budget(run, len(run.journal.view.cases()))
    for trial in run.state.open_trials[: run.config.rounds.proposers]:
        if trial.version is None and trial.number not in run.proposals:
            run.proposals[trial.number] = asyncio.create_task(_propose(run, trial))
    # Each is briefed now, before anything more is run.
    await asyncio.sleep(0)


async def _propose(run: Context, trial: Trial) -> None:
    """What comes of it is recorded at once, so that no stop has it paid for again."""
    parent = stack_tip(run.state)
    try:
        record_shown(run.journal.view.own_folder)
        change = await run.versions.change(parent.sha, partial(write_briefing, run, trial))
        _record_change(run, trial, change, parent)
    except ProposalDeclined as declined:
        _end(run, trial, Findings(cause="declined", detail=declined.message))
    except ProposalFailed as failure:
        _end(run, trial, Findings(cause="no_proposal"), failure.message)
    except BudgetReached:
        _end(run, trial, Findings(cause="budget"))


def _record_change(run: Context, trial: Trial, change: ChangeProposed, parent: Version) -> None:
    quoted = quoted_cases(change.diff, cases_as_shown(run.journal.view, trial.iteration))
    run.journal.record(change.replace(trial=trial.number, parent=parent.number, quoted=quoted))


async def _finish(run: Context, number: int) -> None:
    """Whatever goes wrong with a trial costs that trial alone."""
    if proposal := run.proposals.get(number):
        if not proposal.done():
            run.journal.enter("proposing")
        await proposal
        del run.proposals[number]
    if (trial := run.state.trial(number)).outcome != "open":
        return
    try:
        _end(run, trial, await _try(run, trial))
    except AppUnusable as failure:
        _end(run, trial, Findings(cause="unusable"), describe_unusable(failure))
    except BudgetReached:
        _end(run, trial, Findings(cause="budget"))


def _end(run: Context, trial: Trial, findings: Findings, error: str | None = None) -> None:
    run.journal.record(TrialEnded(number=trial.number, findings=findings, error=error))


async def _try(run: Context, trial: Trial) -> Findings:
    state, tip = run.state, stack_tip(run.state)
    if trial.parent != tip.number:
        change = state.trial_changes[trial.number]
        moved = run.versions.replay(change.sha, tip.sha)
        if moved is None or moved == tip.sha or _is_forestalled(state, trial):
            return Findings(cause="outdated")
        diff = run.versions.diff(tip.sha, moved)
        _record_change(run, trial, change.replace(sha=moved, diff=diff), tip)
    diffs = {number: change.diff for number, change in state.trial_changes.items()}
    diff = diffs.pop(trial.number)
    lines = _changed_lines(diff)
    earlier = [state.trial(n) for n, other in diffs.items() if _changed_lines(other) == lines]
    missed = [t for t in earlier if t.cause not in (None, "budget", "conflict", "outdated")]
    best = state.best_row.iteration
    on_same_files = [t for t in missed if diffs[t.number] == diff and t.iteration > best]
    if on_same_files and len(missed) > 1:
        return Findings(
            cause="repeat", detail=f"It is the same as trial {on_same_files[0].number}."
        )
    # A probe can miss a small gain, so a change that is proposed again is run on every failure.
    return await probe_trial(run, trial.number, on_every_failure=bool(missed))


def _is_forestalled(state: RunState, trial: Trial) -> bool:
    """Two proposers can take one failure as an example, and git would merge both copies."""
    return any(
        not set(trial.quoted).isdisjoint(each.quoted)
        for each in state.trials_of(trial.iteration)
        if each.outcome == "accepted" and state.version_of(each).number > trial.parent
    )


def _changed_lines(diff: str) -> list[str]:
    """The same for a change wherever in its files it is made."""
    return [line for line in diff.split("\n") if line.startswith(("+", "-"))]


def describe_unusable(failure: AppUnusable) -> str:
    return f"The changed app does not start: {failure.message}"
