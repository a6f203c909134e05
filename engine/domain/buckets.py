"""What a census is made of. A person's edits are laid over the model's grouping, which stays."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from llmobs_tui.engine.base.values import Record

UNGROUPED = "ungrouped"


class Description(Record):
    id: str
    text: str
    author: str  # the model, or the code, that wrote it
    score: float | None = None
    iteration: int = 0  # whose output it describes
    notes_seen: int = 0


class Bucket(Record):
    key: str  # the tag that it was first given: edits and history refer to this
    tag: str
    definition: str = ""
    members: list[str] = []
    stated_count: int | None = None  # a foreign census may list only some of its members

    @property
    def count(self) -> int:
        return len(self.members) if self.stated_count is None else self.stated_count


@dataclass(frozen=True)
class Census:
    """One version's failures as a person sees them: the model's grouping, with edits applied."""

    iteration: int
    failing_total: int | None  # None where a foreign census does not say
    described: int | None
    descriptions: Mapping[str, Description]
    buckets: Sequence[Bucket]  # largest first; emptied ones stay, with no members
    wrong_references: frozenset[str] = frozenset()

    @property
    def coverage(self) -> str:
        if self.failing_total is None or self.described is None:
            return "coverage not recorded"
        return f"{self.described} of {self.failing_total} inspected"

    @property
    def is_sample(self) -> bool:
        return self.described is None or self.described != self.failing_total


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
    """Without undos and what they undid. To undo an undo is to redo."""
    undone: set[int | None] = set()
    for edit in reversed(edits):
        if edit.action == "undo" and edit.number not in undone:
            undone.add(edit.undoes)
    return [edit for edit in edits if edit.action != "undo" and edit.number not in undone]


def last_undo(edits: Sequence[Edit]) -> Edit | None:
    """The undo that a redo would take back. As in an editor, a new edit ends the chance."""
    undos: list[Edit] = []
    for edit in edits:
        if edit.action != "undo":
            undos.clear()
        elif undos and undos[-1].number == edit.undoes:
            undos.pop()
        else:
            undos.append(edit)
    return undos[-1] if undos else None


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
