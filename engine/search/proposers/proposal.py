"""What a proposer is told, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from llmobs_tui.engine.core.case import Failure
from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.trial import EarlierAttempt, Remark
from llmobs_tui.engine.core.values import Json, Record, as_text, on_one_line, shorten, storable

_REMARK_CHARS = 600
_SUMMARY_CHARS = 4_000


class BriefedBucket(Record):
    tag: str
    definition: str
    count: int
    members: list[str]


class BriefedCase(Failure):
    bucket: str | None = None
    description: str | None = None


class Growth(Record):
    """The files in scope together, in bytes."""

    baseline: int
    now: int


class Briefing(Record):
    """Holds validation cases only. Outside programs read it, so it may gain keys but lose none."""

    iteration: int
    goal: str
    evaluators: str
    direction: str
    best_sha: str
    files: list[str]  # in scope, relative to the folder that the proposer works in
    domain_notes: list[str]
    coverage: str
    buckets: list[BriefedBucket]  # the largest, and the target
    target: str | None  # a bucket's tag
    failures: list[Failure]  # the target's first
    descriptions: dict[str, str]  # by case id
    attempts: list[EarlierAttempt]

    score: float | None = None  # of the best version
    case_count: int = 0
    failing_count: int = 0
    bucket_count: int = 0
    bounds: list[str] = []  # on further metrics, in words
    examples: list[BriefedCase] = []  # varied failures of the target, then a few of each other
    passing: list[BriefedCase] = []  # like the target's failures, and not to be broken
    repository_files: list[str] = []  # that can be read, relative to the same folder
    read_only: list[str] = []  # those of them that the config asks to have read
    growth: Growth | None = None


@dataclass(frozen=True)
class Proposal:
    summary: str
    author: str  # the model, command or person that made the change
    remarks: Sequence[Remark] = ()

    @property
    def stored_summary(self) -> str:
        return shorten(redact(self.summary).strip(), _SUMMARY_CHARS) or "No summary."


class ProposalFailed(ExpectedError):
    title = "No proposal"


class ProposalDeclined(ProposalFailed):
    """The proposer edited nothing, and said why. That is an answer, and no fault."""


class Proposer(Protocol):
    async def propose(self, briefing: Briefing, folder: Path) -> Proposal:
        """Edit files under `folder`. Raises `ProposalFailed`, or `ModelError`."""


def remarks_in(answer: dict[str, Json], briefing: Briefing) -> list[Remark]:
    """Names of buckets and cases that the briefing does not have are left out."""

    def remark(kind: str, text: Json, **more: Json) -> Remark:
        words = text if isinstance(text, str) else as_text(answer.get("summary") or "")
        said = storable(shorten(on_one_line(redact(words)), _REMARK_CHARS))
        return Remark.model_validate({"kind": kind, "text": said, "target": briefing.target} | more)

    remarks = []
    better = answer.get("better_target")
    if better != briefing.target and any(better == each.tag for each in briefing.buckets):
        remarks.append(remark("better_target", None, better_target=better))
    named, known = (
        answer.get("wrong_references"),
        {f.id for f in (*briefing.failures, *briefing.examples)},
    )
    if cases := [
        str(c) for c in (named if isinstance(named, list) else [named]) if str(c) in known
    ]:
        remarks.append(remark("wrong_references", None, cases=cases))
    if cause := answer.get("out_of_scope"):
        remarks.append(remark("out_of_scope", cause))
    return remarks
