"""A case and its score, which way is better, and a fair sample of cases."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from hashlib import blake2b
from heapq import nsmallest
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.values import Fields, Json, Record

Split: TypeAlias = Literal["val", "test"]


@dataclass(frozen=True, slots=True)
class Case:
    id: str
    input: Json  # where its run starts
    expected: Json = None  # None: the case has no reference
    group: str | None = None  # cases of one group share a side of the split, and count as one
    metadata: Fields | None = None  # further columns; the app never sees them
    tools: list[Fields] | None = None  # the logged definitions, in OpenAI's shape
    system: str | None = None  # the logged system prompt, where the app's own took its place
    log: list[Fields] | None = None  # the whole logged conversation, which `input` begins
    scenario: str | None = None  # what the user wants and knows, for the simulator
    logged_pass: bool | None = None  # by the log's label or score
    session: str | None = None  # its conversation, where `group` is another column
    row: Fields | None = None  # all of its columns, for a custom scorer

    def to_row(self) -> Fields:
        row = {"id": self.id, "input": self.input}
        for name, key in _OPTIONAL.items():
            if (value := getattr(self, name)) is not None:
                row[key] = value
        return row

    @classmethod
    def from_row(cls, row: Fields) -> "Case":
        return cls(row["id"], row["input"], *map(row.get, _OPTIONAL.values()))


# Each field's key in a row.
_OPTIONAL = {each.name: each.name for each in fields(Case)[2:]} | {"expected": "expected_output"}


class Failure(Record):
    """A failing case, as describers and proposers see it. Without a score, the app crashed."""

    id: str
    input: Json
    expected: Json = None
    output: Json = None
    trace: Json = None
    score: float | None = None
    justification: str = ""
    system: str | None = None  # these two: the case's
    tools: list[Fields] | None = None
    cut_short: bool = False


def sample(cases: Iterable[str], size: int, seed: int) -> list[str]:
    """The first `size` in hash order. A case's place does not depend on which others are there."""
    return nsmallest(
        size, cases, key=lambda case: blake2b(f"sample:{seed}:{case}".encode()).digest()
    )


# Means of the same scores, added up in another order, differ by about this much.
_ROUNDING = 1e-12

NO_SCORE_IN_LOGS = "The logs give no score."  # most logs have none, so it is no error


@dataclass(slots=True)
class Score:
    value: float  # always finite
    justification: str = ""


@dataclass(slots=True)
class Unscored:
    cause: str
    raw_reply: str | None = None


@dataclass(frozen=True, slots=True)
class Objective:
    maximize: bool = True
    pass_at: float = 1.0

    def gain(self, delta: float) -> float:
        """A difference of scores, signed so that more is better."""
        return delta if self.maximize else -delta

    def improves(self, delta: float) -> bool:
        return self.gain(delta) > _ROUNDING

    def fails(self, score: float) -> bool:
        return self.improves(self.pass_at - score)
