"""A person's corrections to a census. They are laid over the model's grouping, which stays."""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from llmobs_tui.engine.census.buckets import Bucket
from llmobs_tui.engine.record import Record


class Edit(Record):
    """`bucket` and `into` are bucket keys.

    rename: bucket, tag. merge: bucket, into. split: bucket, cases, tag. move: cases, into.
    wrong_reference: cases. target: bucket. undo: undoes.
    """

    action: Literal["rename", "merge", "split", "move", "wrong_reference", "target", "undo"]
    bucket: str | None = None
    into: str | None = None
    tag: str | None = None
    cases: list[str] = []
    undoes: int | None = None
    number: int = 0  # the inbox sets this and the time
    time: str = ""

    @property
    def new_key(self) -> str:
        """The key of the bucket that a split makes. It survives an import, unlike the number."""
        return f"{self.tag}@{self.time}"


def in_force(edits: Sequence[Edit]) -> list[Edit]:
    undone = {edit.undoes for edit in edits if edit.action == "undo"}
    return [edit for edit in edits if edit.action != "undo" and edit.number not in undone]


def wrong_references(edits: Sequence[Edit]) -> frozenset[str]:
    marks = (edit for edit in in_force(edits) if edit.action == "wrong_reference")
    return frozenset(case for edit in marks for case in edit.cases)


def apply_edits(buckets: Iterable[Bucket], edits: Iterable[Edit]) -> list[Bucket]:
    """The buckets after the edits, largest first. An edit of a bucket that is gone is skipped."""
    by_key = {bucket.key: bucket for bucket in buckets}
    for edit in edits:
        source, into = by_key.get(edit.bucket or ""), edit.into
        if edit.action == "rename" and source and edit.tag:
            by_key[source.key] = source.model_copy(update={"tag": edit.tag})
        elif edit.action == "merge" and source and into in by_key and into != source.key:
            del by_key[source.key]
            by_key[into] = _resized(
                by_key[into], by_key[into].members + source.members, source.count
            )
        elif edit.action == "split" and source and edit.tag:
            by_key[edit.new_key] = Bucket(
                key=edit.new_key, tag=edit.tag, definition=f"Split from {source.tag}."
            )
            _move(by_key, set(edit.cases), edit.new_key)
        elif edit.action == "move" and into in by_key:
            _move(by_key, set(edit.cases), into)
    return sorted(by_key.values(), key=lambda bucket: -bucket.count)


def _move(by_key: dict[str, Bucket], cases: Collection[str], into: str) -> None:
    moved: list[str] = []
    for key, bucket in by_key.items():
        if leaving := [case for case in bucket.members if case in cases]:
            staying = [case for case in bucket.members if case not in cases]
            by_key[key] = _resized(bucket, staying, -len(leaving))
            moved += leaving
    by_key[into] = _resized(by_key[into], by_key[into].members + moved, len(moved))


def _resized(bucket: Bucket, members: list[str], change: int) -> Bucket:
    count = bucket.count + change
    stated = None if count == len(members) else count
    return bucket.model_copy(update={"members": members, "stated_count": stated})
