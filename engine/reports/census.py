"""A census as rows, each bucket with its count in every version, and a person's edits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from llmobs_tui.engine.core.buckets import Census, Edit, Marker, comparable, in_force
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.reports.iterations import open_iteration
from llmobs_tui.engine.store.view import RunView

_BUCKETS_NAMED = 5
_WHO = {
    "person": "a person",
    "synthesizer": "the model that grouped it",
    "describer": "the model that described it",
}


@dataclass(frozen=True)
class BucketRow:
    kind: Literal["bucket", "ungrouped", "uninspected"]
    key: str
    tag: str
    count: int
    out_of: int | None = None  # the sample that `count` is from; None when it is a total
    definition: str = ""
    members: list[str] = field(default_factory=list)
    history: tuple[int | None, ...] = ()  # its count in each census; None before it was named
    not_apps_fault: Marker | None = None  # who says so
    steps: tuple[str, ...] = ()  # its history as it is shown
    are_totals: bool = True  # whether each of those counts is of all failures
    weight: float = 0.0  # for its bar

    @property
    def blame(self) -> str:
        marker = self.not_apps_fault
        return f"Not the app's fault, says {_WHO[marker]}." if marker else ""

    @property
    def count_text(self) -> str:
        if self.out_of is None:
            return counted(self.count, "case")
        return f"{self.count:,} of {self.out_of:,} inspected"


def bucket_rows(censuses: Sequence[Census]) -> list[BucketRow]:
    """The buckets of the last census, largest first."""
    census, censuses = censuses[-1], comparable(censuses)
    counts = [{bucket.key: bucket.count for bucket in each.buckets} for each in censuses]
    are_totals = all(each.is_whole for each in censuses)
    is_bare = are_totals or len(censuses) == 1
    return [
        BucketRow(
            "bucket",
            bucket.key,
            bucket.tag,
            bucket.count,
            census.described if census.is_sample else None,
            bucket.definition,
            bucket.members,
            tuple(each.get(bucket.key) for each in counts),
            bucket.not_apps_fault,
            tuple(
                _step(each, bucket.key, known.get(bucket.key), is_bare=is_bare)
                for each, known in zip(censuses, counts, strict=True)
            ),
            are_totals,
            census.weight(bucket),
        )
        for bucket in census.buckets
    ]


def _step(census: Census, key: str, count: int | None, *, is_bare: bool) -> str:
    """If any count of a row is from a part of the failures, each says out of how many."""
    if census.says_nothing_of(key):
        return "?"
    if count is None:
        return "new"
    out_of = None if is_bare else census.out_of(key)
    return f"{count:,}" if out_of is None else f"{count:,}/{out_of:,}"


def other_rows(census: Census) -> list[BucketRow]:
    """The failures that no bucket holds."""
    grouped = {case for bucket in census.buckets for case in bucket.members}
    ungrouped = [case for case in census.descriptions if case not in grouped]
    uninspected = (census.failing_total or 0) - (census.described or 0)
    rows = [
        BucketRow("ungrouped", "", "described, in no bucket", len(ungrouped), members=ungrouped),
        BucketRow("uninspected", "", "not inspected", uninspected),
    ]
    return [row for row in rows if row.count > 0]


def targets_of(view: RunView) -> tuple[str | None, str | None]:
    """The keys of the bucket that this iteration aims at, and of the one chosen for the next."""
    state = view.state
    if state.final or state.stop_reason:
        return None, None
    started = state.aim
    seen = started.edits_seen if started else 0
    edits = in_force(view.inbox.read().edits)
    chosen = [edit.bucket for edit in edits if edit.action == "target" and edit.number > seen]
    is_open = open_iteration(state) is not None
    now, later = started.target_key if started and is_open else None, chosen[-1] if chosen else None
    census = view.census()
    return (census.key_now(now), census.key_now(later)) if census else (now, later)


def largest_buckets(view: RunView) -> str:
    """The largest buckets in one line. Empty where nothing was described."""
    state, census = view.state, view.census()
    if census is None or not census.descriptions:
        return ""
    named = [f"{row.tag} {row.count}" for row in bucket_rows([census]) if row.count]
    if hidden := len(named[_BUCKETS_NAMED:]):
        named[_BUCKETS_NAMED:] = [f"and {hidden} more"]
    title = "Failures left"
    if state.kept and state.best_row.iteration > census.iteration:
        title = f"Failures before iteration {state.best_row.iteration} was kept"
    return f"{title} ({census.coverage}): {', '.join(named) or 'none is in a bucket yet'}"


def describe_edits(view: RunView) -> dict[int, str]:
    """By number. A bucket goes by the name that it was first given."""
    edits = view.inbox.read().edits
    names: dict[str | None, str] = {
        bucket.key: bucket.tag for census in view.state.censuses for bucket in census.buckets
    }
    names |= {edit.new_key: edit.tag or "" for edit in edits if edit.action == "split"}
    undone = {edit.number: edit.undoes for edit in edits if edit.action == "undo"}
    return {
        edit.number: f"redid edit {undone[edit.undoes]}"
        if edit.undoes in undone
        else _describe_edit(edit, names)
        for edit in edits
    }


def _describe_edit(edit: Edit, names: Mapping[str | None, str]) -> str:
    bucket, into = names.get(edit.bucket, edit.bucket), names.get(edit.into, edit.into)
    cases = ", ".join(edit.cases) if len(edit.cases) <= 3 else counted(len(edit.cases), "case")
    return {
        "rename": f"renamed {bucket} to {edit.tag}",
        "define": f"changed the definition of {bucket}",
        "not_apps_fault": f"marked {bucket} as not the app's fault",
        "apps_fault": f"marked {bucket} as the app's fault",
        "merge": f"merged {bucket} into {into}",
        "split": f"split {cases} from {bucket} as {edit.tag}",
        "move": f"moved {cases} to {into}",
        "wrong_reference": f"marked the reference of {cases} as wrong",
        "target": f"chose {bucket} as the next target",
        "undo": f"undid edit {edit.undoes}",
    }[edit.action]
