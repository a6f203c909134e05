"""Descriptions, buckets, and a person's edits, which are applied over the model's grouping."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias

from pydantic import Field

from llmobs_tui.engine.core.label import Grade
from llmobs_tui.engine.core.values import Record, counted, shorten

Marker: TypeAlias = Literal["describer", "synthesizer", "person"]
Cause: TypeAlias = Literal["app", "user", "outside", "none"]

UNGROUPED = "ungrouped"
ASSORTED = "assorted"  # the embedded model's bucket for failures that match no others
LONGEST_DEFINITION = 600
# A kind that makes up a fifth of the failures shows among this many 96 times in 100.
SATURATED_AFTER = 15
_EXAMPLES_CARRIED = 8
_BLAME: dict[Cause | None, str] = {
    "user": "Caused by the user.",
    "outside": "Caused by an outside service.",
    "none": "No mistake was found.",
}


class Description(Record):
    id: str
    text: str
    author: str  # the model, the code or the person that wrote it
    score: float | None = None
    iteration: int = 0  # whose output it describes
    notes_seen: int = 0
    message: int | None = None  # the place of the first message that went wrong
    cause: Cause | None = None  # whose doing it was; None where the describer did not say
    reference_doubt: str = ""  # why the describer suspects the reference; nobody has checked
    is_labelled: bool = False  # a person failed the output, whatever its score
    is_observation: bool = False  # the text is that person's

    @property
    def is_apps_fault(self) -> bool:
        return self.cause in ("app", None)

    @property
    def blame(self) -> str:
        """Empty where the app is at fault."""
        return _BLAME.get(self.cause, "")


class LabelUsed(Record):
    label: Grade
    author: str = ""
    random: bool = True


class Bucket(Record):
    key: str  # the tag that it was first given: edits and history refer to this
    tag: str
    definition: str = ""
    members: list[str] = []
    upstream_count: int | None = None  # an upstream census may list only some of its members
    not_apps_fault: Marker | None = None  # who says so
    merged: list[str] = []  # the keys of the buckets that went into it
    # Descriptions from before it was carried over, for new failures to be compared with.
    examples: list[str] = Field(default=[], exclude_if=lambda examples: not examples)

    def texts(self, descriptions: Mapping[str, str]) -> list[str]:
        return [*(descriptions[c] for c in self.members if c in descriptions), *self.examples]

    @property
    def count(self) -> int:
        return len(self.members) if self.upstream_count is None else self.upstream_count

    @property
    def is_split_off(self) -> bool:
        """By a person. Only `Edit.new_key` puts an @ in a key."""
        return "@" in self.key

    def joined_by(self, other: "Bucket") -> "Bucket":
        merged = [*self.merged, other.key, *other.merged]
        joined = _resized(self, self.members + other.members, other.count)
        return joined.replace(merged=merged, examples=self.examples + other.examples)


@dataclass(frozen=True)
class Census:
    """One version's failures as a person sees them: the model's grouping, with edits applied."""

    iteration: int
    failing_total: int | None  # None where an upstream census does not say
    described: int | None
    descriptions: Mapping[str, Description]
    buckets: Sequence[Bucket]  # largest first; emptied ones stay, with no members
    wrong_references: frozenset[str] = frozenset()
    labels: Mapping[str, LabelUsed] = field(default_factory=dict)  # these override the scores
    not_the_apps: frozenset[str] = frozenset()  # by the describer's word, where nobody overruled it
    is_regrouped: bool = False

    @property
    def coverage(self) -> str:
        if self.failing_total is None or self.described is None:
            return "coverage not recorded"
        return f"{self.described} of {self.failing_total} inspected"

    @property
    def headline(self) -> str:
        return "no case fails" if self.failing_total == 0 else self.coverage

    @property
    def is_sample(self) -> bool:
        return self.described is None or self.described != self.failing_total

    @cached_property
    def grouped(self) -> int | None:
        """How many of the failures the named buckets speak for."""
        if self.described is None:
            return None
        named = sum(each.count for each in self.buckets if each.key != UNGROUPED)
        ungrouped = sum(each.count for each in self.buckets if each.key == UNGROUPED)
        return self.described - max(ungrouped, len(self.descriptions) - named)

    @property
    def is_whole(self) -> bool:
        """Whether a bucket's count is a total."""
        return not self.is_sample and self.grouped == self.described

    def out_of(self, key: str) -> int | None:
        """The failures that this bucket's count is from."""
        return self.described if key == UNGROUPED else self.grouped

    def says_nothing_of(self, key: str) -> bool:
        return self.out_of(key) == 0 and not self.is_whole

    @cached_property
    def picked(self) -> frozenset[str]:
        """In a sample, the failures that are there because a person looked for them."""
        chosen = {case for case, each in self.labels.items() if self.is_sample and not each.random}
        observed = (case for case, each in self.descriptions.items() if each.is_observation)
        return frozenset(chosen.intersection(observed))

    def weight(self, bucket: Bucket) -> float:
        """To rank it by. A picked failure stands for itself, and a drawn one for many."""
        picked, drawn = len(self.picked), (self.described or 0) - len(self.picked)
        if not (picked and drawn):
            return bucket.count
        own = len(self.picked.intersection(bucket.members))
        return bucket.count - own + own * drawn / ((self.failing_total or 0) - picked)

    @property
    def targets(self) -> list[Bucket]:
        """The buckets that a change to the app could fix, largest first."""
        return [
            bucket
            for bucket in self.buckets
            if not bucket.not_apps_fault and not self.wrong_references.issuperset(bucket.members)
        ]

    @property
    def doubted_references(self) -> dict[str, str]:
        """By case, the describer's suspicions that no person has confirmed."""
        return {
            case: description.reference_doubt
            for case, description in self.descriptions.items()
            if description.reference_doubt and case not in self.wrong_references
        }

    def key_now(self, key: str | None) -> str | None:
        """The key of the bucket that this one was merged into, or else its own."""
        return survivors(self.buckets).get(key, key)


def carried_over(censuses: Sequence[Census]) -> list[Bucket]:
    """The last one's buckets for another job to begin with. Members become examples."""
    examples: dict[str, list[str]] = {}
    for census in reversed(comparable(censuses)):  # a bucket that was fixed is empty in the last
        texts = {case: each.text for case, each in census.descriptions.items()}
        for bucket in census.buckets:
            examples.setdefault(bucket.key, []).extend(bucket.texts(texts))
    return [
        each.replace(
            members=[],
            upstream_count=None,
            examples=[*dict.fromkeys(examples[each.key])][:_EXAMPLES_CARRIED],
            # The describer's mark is about the members, and goes with them.
            not_apps_fault=None if each.not_apps_fault == "describer" else each.not_apps_fault,
        )
        for each in (censuses[-1].buckets if censuses else ())
        if each.key != UNGROUPED
    ]


def comparable(censuses: Sequence[Census]) -> Sequence[Census]:
    """The last ones, as far back as they have the same buckets."""
    return censuses[max((n for n, c in enumerate(censuses) if c.is_regrouped), default=0) :]


class Edit(Record):
    """`bucket` and `into` are bucket keys, and `text` is a definition.

    rename: bucket, tag. define: bucket, text. merge: bucket, into, and perhaps text.
    split: bucket, cases, tag, and perhaps text. move: cases, into. wrong_reference: cases.
    target, not_apps_fault, apps_fault: bucket. undo: undoes.
    """

    action: Literal[
        "rename",
        "define",
        "merge",
        "split",
        "move",
        "wrong_reference",
        "target",
        "not_apps_fault",
        "apps_fault",
        "undo",
    ]
    bucket: str | None = None
    into: str | None = None
    tag: str | None = None
    text: str | None = None
    cases: list[str] = []
    undoes: int | None = None
    number: int = 0  # the inbox sets this and the time
    time: str = ""

    @property
    def new_key(self) -> str:
        """The key of the bucket that a split makes. It survives an import, unlike the number."""
        return f"{self.tag}@{self.time}"


def with_definition(edit: Edit, census: Census) -> Edit:
    """A merge or a split that says what its bucket holds afterwards. Other edits stay the same."""
    definitions: dict[str | None, str] = {each.key: each.definition for each in census.buckets}
    examples = [census.descriptions[c].text for c in edit.cases if c in census.descriptions]
    if edit.text is None and edit.action == "merge":
        text = either(definitions.get(edit.into, ""), definitions.get(edit.bucket, ""))
    elif edit.text is None and edit.action == "split" and examples:
        source = next((each.tag for each in census.buckets if each.key == edit.bucket), edit.bucket)
        text = shorten(f"Split from {source}. Failures like: {examples[0]}", LONGEST_DEFINITION)
    else:
        return edit
    return edit.replace(text=text)


def either(first: str, second: str) -> str:
    """The definition of two buckets together."""
    return shorten(" Or: ".join(dict.fromkeys(filter(None, (first, second)))), LONGEST_DEFINITION)


def in_force(edits: Sequence[Edit]) -> list[Edit]:
    """Without undos and what they undid. To undo an undo is to redo."""
    undone: set[int | None] = set()
    for edit in reversed(edits):
        if edit.action == "undo" and edit.number not in undone:
            undone.add(edit.undoes)
    return [edit for edit in edits if edit.action != "undo" and edit.number not in undone]


def last_undo(edits: Sequence[Edit]) -> Edit | None:
    """The undo that a redo would take back. As in an editor, a new edit clears it."""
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


def survivors(buckets: Iterable[Bucket]) -> dict[str | None, str]:
    """For each bucket that was merged away, the key of the one that took it in."""
    return {gone: bucket.key for bucket in buckets for gone in bucket.merged}


def merged_like(earlier: Iterable[Bucket], later: Iterable[Bucket]) -> list[Bucket]:
    """An earlier census's buckets with a later one's merges, so that their counts compare."""
    into = {gone: bucket for bucket in later for gone in bucket.merged}
    by_key = {bucket.key: bucket for bucket in earlier}
    for key in [key for key in by_key if key in into]:
        empty = into[key].replace(members=[], upstream_count=None, merged=[], examples=[])
        by_key[empty.key] = by_key.get(empty.key, empty).joined_by(by_key.pop(key))
    return list(by_key.values())


def apply_edits(buckets: Iterable[Bucket], edits: Iterable[Edit]) -> list[Bucket]:
    """The buckets after the edits, largest first.

    An edit follows its bucket through the model's merges. One of a bucket that is gone is skipped.
    """
    by_key = {bucket.key: bucket for bucket in buckets}
    now = survivors(by_key.values())
    for edit in edits:
        source = by_key.get(now.get(edit.bucket) or edit.bucket or "")
        into = now.get(edit.into, edit.into)
        defined = {} if edit.text is None else {"definition": edit.text}
        if edit.action == "rename" and source and edit.tag:
            by_key[source.key] = source.replace(tag=edit.tag)
        elif edit.action == "define" and source:
            by_key[source.key] = source.replace(**defined)
        elif edit.action in ("not_apps_fault", "apps_fault") and source:
            mark = "person" if edit.action == "not_apps_fault" else None
            by_key[source.key] = source.replace(not_apps_fault=mark)
        elif edit.action == "merge" and source and into in by_key and into != source.key:
            by_key[into] = by_key[into].joined_by(by_key.pop(source.key)).replace(**defined)
        elif edit.action == "split" and source and edit.tag:
            new = Bucket(key=edit.new_key, tag=edit.tag, definition=f"Split from {source.tag}.")
            # It is there already once the model has put later failures into it.
            by_key.setdefault(new.key, new.replace(**defined))
            _move(by_key, set(edit.cases), new.key)
        elif edit.action == "move" and into in by_key:
            _move(by_key, set(edit.cases), into)
    return sorted(by_key.values(), key=lambda bucket: -bucket.count)


def with_causes(census: Census, edits: Iterable[Edit]) -> Census:
    """Marks what the describer lays at another's door, except in buckets that a person unmarked."""
    overruled = {census.key_now(edit.bucket) for edit in edits if edit.action == "apps_fault"}
    others = {case for case, each in census.descriptions.items() if not each.is_apps_fault}
    others -= {case for each in census.buckets if each.key in overruled for case in each.members}
    buckets = [
        each.replace(not_apps_fault=each.not_apps_fault or "describer")
        if each.members and others.issuperset(each.members)
        else each
        for each in census.buckets
    ]
    return replace(census, buckets=buckets, not_the_apps=frozenset(others))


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
    return bucket.replace(members=members, upstream_count=None if count == len(members) else count)


@dataclass(frozen=True)
class Saturation:
    since_new: int  # how many of the latest failures fell into buckets that earlier ones had made

    @property
    def is_reached(self) -> bool:
        return self.since_new >= SATURATED_AFTER

    def __str__(self) -> str:
        if not self.since_new:
            return "New kinds of failure are still turning up."
        last = "failure" if self.since_new == 1 else counted(self.since_new, "failure")
        advice = " More reading is unlikely to find a common one." if self.is_reached else ""
        return f"The last {last} made no new bucket.{advice}"


def saturation(buckets: Iterable[Bucket], failures: Iterable[str]) -> Saturation:
    """`failures` are in the order that they were labelled. One in no bucket may be a new kind."""
    named = (bucket for bucket in buckets if bucket.key not in (UNGROUPED, ASSORTED))
    key_of = {case: bucket.key for bucket in named for case in bucket.members}
    seen, since_new = set(), 0
    for case in failures:
        since_new = since_new + 1 if key_of.get(case) in seen else 0
        if case in key_of:
            seen.add(key_of[case])
    return Saturation(since_new)
