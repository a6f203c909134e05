"""Where the next change aims: a bucket, and the failing cases in the order that they are used."""

from collections import Counter
from collections.abc import Sequence

from llmobs_tui.engine.core.buckets import Bucket, in_force
from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.standing import standing
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView


def choose_target(view: RunView) -> Bucket | None:
    """A person's choice since the last attempt began, the proposer's, or the largest least missed.

    Its members are those that still fail.
    """
    census, state = view.census(), view.state
    if census is None:
        return None
    failing = standing(state).failing()
    buckets = {
        bucket.key: bucket.model_copy(update={"members": members})
        for bucket in census.targets
        if not census.wrong_references.issuperset(
            members := [case for case in bucket.members if case in failing]
        )
    }
    edits_seen = state.trials[-1].edits_seen if state.trials else 0
    for edit in reversed(in_force(view.inbox.read().edits)):
        key = census.key_now(edit.bucket)
        if edit.action == "target" and edit.number > edits_seen and key in buckets:
            return buckets[key]
    # The proposer's choice counts for the attempt after the one in which it was made.
    suggested = {each.better_target for each in state.remarks if each.proposal == state.proposals}
    if better := [each for each in buckets.values() if each.tag in suggested]:
        return better[0]
    misses = Counter(map(census.key_now, _missed_targets(state)))
    return min(buckets.values(), key=lambda each: (misses[each.key], -each.count), default=None)


def _missed_targets(state: RunState) -> list[str | None]:
    not_kept = {row.iteration for row in state.rows[1:] if row.decision != "kept"}
    return [
        trial.target_key
        for trial in state.trials
        if trial.outcome == "dropped" or trial.iteration in not_kept
    ]


def failing_cases(run: Context, target_cases: Sequence[str] = ()) -> list[str]:
    """All of them, the target's first. A briefing and a probe both take theirs from the front."""
    view, now = run.journal.view, standing(run.state)
    labels, failing = OutputLabels(view).on(now.best), now.failing()
    failing -= {case for case, each in labels.items() if each.label == "pass"}
    if census := view.census():
        failing -= census.wrong_references
        failing -= {case for each in census.buckets if each.not_apps_fault for case in each.members}
    # Each trial gets another order, or a case that nothing fixes would lead every briefing.
    seed = run.config.seed + sum(trial.outcome != "open" for trial in run.state.trials)
    first = failing.intersection(target_cases)
    return sample(first, len(first), seed) + sample(failing - first, len(failing), seed)
