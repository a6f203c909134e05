"""Where the next change aims: a bucket, and the failing cases in the order that they are used."""

from collections import Counter
from collections.abc import Sequence

from llmobs_tui.engine.domain.buckets import Bucket, in_force
from llmobs_tui.engine.domain.case import sample
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.standing import standing
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView


def choose_target(view: RunView) -> Bucket | None:
    """A person's choice since the last attempt began; else the largest of the least missed.

    Its members are those that still fail.
    """
    census, state = view.census(), view.state
    if census is None:
        return None
    failing, buckets = standing(state).failing(), {}
    for bucket in census.buckets:
        members = [case for case in bucket.members if case in failing]
        if not census.wrong_references.issuperset(members):
            buckets[bucket.key] = bucket.model_copy(update={"members": members})
    edits_seen = max(each.edits_seen for each in (state.aim, *state.trials[-1:]) if each)
    for edit in reversed(in_force(view.inbox.read().edits)):
        if edit.action == "target" and edit.number > edits_seen and edit.bucket in buckets:
            return buckets[edit.bucket]
    misses = _misses(state)
    return min(buckets.values(), key=lambda each: (misses[each.key], -each.count), default=None)


def _misses(state: RunState) -> Counter[str | None]:
    not_kept = {row.iteration for row in state.rows[1:] if row.decision != "kept"}
    return Counter(state.started[iteration].target_key for iteration in not_kept) + Counter(
        trial.target_key
        for trial in state.trials
        if trial.outcome == "dropped" or trial.iteration in not_kept
    )


def failing_cases(run: Context, target_cases: Sequence[str] = ()) -> list[str]:
    """All of them, the target's first. A briefing and a probe both take theirs from the front."""
    census, failing = run.journal.view.census(), standing(run.state).failing()
    failing -= census.wrong_references if census else set()
    # Each trial gets another order, or a case that nothing mends would lead every briefing.
    seed = run.config.seed + sum(trial.outcome != "open" for trial in run.state.trials)
    first = failing.intersection(target_cases)
    return sample(first, len(first), seed) + sample(failing - first, len(failing), seed)
