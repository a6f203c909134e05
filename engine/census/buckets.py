"""What a census is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from llmobs_tui.engine.record import Record
from llmobs_tui.engine.values import Json

UNGROUPED = "ungrouped"


class Failure(Record):
    """A failing case, as describers and proposers see it. Without a score, the app crashed."""

    id: str
    input: Json
    expected: Json = None
    output: Json = None
    trace: Json = None
    score: float | None = None
    justification: str = ""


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


class Describer(Protocol):
    async def describe(self, failure: Failure, notes: Sequence[str]) -> tuple[str, str]:
        """The description and its author. Raises `ModelError` when there is none."""


class Synthesizer(Protocol):
    @property
    def author(self) -> str: ...

    async def group(self, descriptions: Mapping[str, str], known: Sequence[Bucket]) -> list[Bucket]:
        """Put each description that is in no `known` bucket into one of them or a new one.

        Returns all buckets; known ones keep their keys and members. May raise `ModelError`.
        """
