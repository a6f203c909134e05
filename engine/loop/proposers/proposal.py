"""What a proposer is told, and what it gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from llmobs_tui.engine.census.buckets import Failure
from llmobs_tui.engine.errors import ExpectedError
from llmobs_tui.engine.record import Record


class BriefedBucket(Record):
    tag: str
    definition: str
    count: int
    members: list[str]


class EarlierAttempt(Record):
    iteration: int
    target: str | None
    summary: str
    decision: str
    basis: str | None
    delta: float | None
    reasoning: str
    error: str | None


class Briefing(Record):
    """Holds validation cases only."""

    iteration: int
    goal: str
    evaluators: str
    direction: str
    best_sha: str
    files: list[str]  # in scope, relative to the folder that the proposer works in
    domain_notes: list[str]
    coverage: str
    buckets: list[BriefedBucket]
    target: str | None  # a bucket's tag
    failures: list[Failure]  # the target's first
    descriptions: dict[str, str]  # by case id
    attempts: list[EarlierAttempt]


@dataclass(frozen=True)
class Proposal:
    summary: str
    author: str  # the model, command or person that made the change


class ProposalFailed(ExpectedError):
    title = "No proposal"


class Proposer(Protocol):
    async def propose(self, briefing: Briefing, folder: Path) -> Proposal:
        """Edit files under `folder`. Raises `ProposalFailed`, or `ModelError`."""
