"""What every scorer gives: a number with its reason, or a cause for having none."""

from collections.abc import Sequence
from typing import Protocol

from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.domain.score import Score, Unscored


class Scorer(Protocol):
    async def score(
        self, case: Case, output: Json, trace: Json, notes: Sequence[str]
    ) -> Score | Unscored:
        """Raises only `RunStopped`, or `RunFailed` when the scorer itself cannot start."""
