"""What every scorer gives: a number with its reason, or a cause for having none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from llmobs_tui.engine.cases.case import Case
from llmobs_tui.engine.values import Json


@dataclass(slots=True)
class Score:
    value: float  # always finite
    justification: str = ""


@dataclass(slots=True)
class Unscored:
    cause: str
    raw_reply: str | None = None


class Scorer(Protocol):
    async def score(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        """Raises only `RunStopped`, or `RunFailed` when the scorer itself cannot start."""
