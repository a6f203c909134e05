"""One case, and how a run folder stores it."""

from dataclasses import dataclass

from llmobs_tui.engine.values import Json


@dataclass(frozen=True, slots=True)
class Case:
    id: str
    input: Json
    expected: Json = None  # None: the case has no reference
    group: str | None = None  # cases of one group share a side of the split, and count as one

    def to_row(self) -> dict[str, Json]:
        row = {"id": self.id, "input": self.input}
        if self.expected is not None:
            row["expected_output"] = self.expected
        if self.group is not None:
            row["group"] = self.group
        return row

    @classmethod
    def from_row(cls, row: dict[str, Json]) -> "Case":
        return cls(row["id"], row["input"], row.get("expected_output"), row.get("group"))
