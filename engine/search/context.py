"""What the search works with."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from llmobs_tui.engine.evaluation.evaluate import Scoring
from llmobs_tui.engine.review.census import CensusTaker
from llmobs_tui.engine.search.proposers.proposal import Briefing
from llmobs_tui.engine.store.events import ChangeProposed


class Versions(Protocol):
    """Makes new versions of the app: commits, or a rubric's files."""

    async def change(self, parent: str, brief: Callable[[list[str]], Briefing]) -> ChangeProposed:
        """Have the proposer change `parent`. `brief` takes the files in scope.

        Raises `ProposalFailed` when no change comes of it. Up to `proposers` go on at once.
        """

    def replay(self, sha: str, onto: str) -> str | None:
        """That commit's change, made on another parent. None where the two conflict."""

    def diff(self, before: str, after: str) -> str: ...

    def mark_best(self, sha: str) -> bool:
        """Move the run's branch. False while the user has it checked out."""


@dataclass(frozen=True)
class Context(Scoring):
    versions: Versions
    census: CensusTaker
    proposals: dict[int, asyncio.Task[None]] = field(default_factory=dict)  # by trial
