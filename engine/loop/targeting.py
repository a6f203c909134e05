"""Which bucket the next change aims at."""

from collections import Counter

from llmobs_tui.engine.census.buckets import Bucket
from llmobs_tui.engine.census.edits import in_force
from llmobs_tui.engine.runs.view import RunView


def choose_target(view: RunView) -> Bucket | None:
    """A person's choice since the last iteration began; else the largest of the least missed."""
    census, state = view.census(), view.state
    if census is None:
        return None
    buckets = {
        bucket.key: bucket
        for bucket in census.buckets
        if not census.wrong_references.issuperset(bucket.members)
    }
    edits_seen = max((started.edits_seen for started in state.started.values()), default=0)
    for edit in reversed(in_force(view.inbox.read().edits)):
        if edit.action == "target" and edit.number > edits_seen and edit.bucket in buckets:
            return buckets[edit.bucket]
    misses = Counter(
        state.started[row.iteration].target_key for row in state.rows[1:] if row.decision != "kept"
    )
    return min(buckets.values(), key=lambda each: (misses[each.key], -each.count), default=None)
