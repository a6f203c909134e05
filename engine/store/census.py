"""The census's events, and what they fold to. As for all events, fields are only ever added."""

from dataclasses import dataclass, field
from typing import Literal

from llmobs_tui.engine.base.values import Record
from llmobs_tui.engine.domain.buckets import Bucket, Description


class CensusOpened(Record):
    """A census of the best version. Cases that still fail keep their descriptions and buckets."""

    type: Literal["census"] = "census"
    iteration: int
    evaluation: int | None
    rep: int = 0  # the pass that the failures come from
    rubric: int = 0
    failing: list[str]


class CaseDescribed(Record):
    """A new description of a case takes it out of its bucket, to be grouped again."""

    type: Literal["described"] = "described"
    description: Description


class CensusGrouped(Record):
    """Ends a step of the census, even one that described nothing."""

    type: Literal["grouped"] = "grouped"
    buckets: list[Bucket]
    author: str
    supersedes_edits: int | None = None  # grouped afresh: bucket edits up to this one lapse


@dataclass
class CensusRound:
    """The model's own census of one version, before anyone's edits."""

    opened: CensusOpened
    failing_total: int | None
    descriptions: dict[str, Description] = field(default_factory=dict)
    buckets: list[Bucket] = field(default_factory=list)
    grouped_by: str | None = None
    is_finished: bool = False
    supersedes_edits: int = 0
    stated_described: int | None = None  # what a foreign census claims


def fold_census(
    censuses: list[CensusRound], event: CensusOpened | CaseDescribed | CensusGrouped
) -> None:
    match event.type:
        case "census":
            censuses.append(_follow(censuses[-1] if censuses else None, event))
        case "described":
            _describe(censuses[-1], event.description)
        case "grouped":
            _group(censuses[-1], event)


def _follow(last: CensusRound | None, opened: CensusOpened) -> CensusRound:
    census = CensusRound(opened, failing_total=len(opened.failing))
    if last is not None:
        failing = set(opened.failing)
        census.descriptions = {case: d for case, d in last.descriptions.items() if case in failing}
        census.buckets = [
            bucket.model_copy(update={"members": [m for m in bucket.members if m in failing]})
            for bucket in last.buckets
        ]
        census.grouped_by, census.supersedes_edits = last.grouped_by, last.supersedes_edits
    return census


def _describe(census: CensusRound, description: Description) -> None:
    if description.id in census.descriptions:
        census.buckets = [
            bucket.model_copy(
                update={"members": [m for m in bucket.members if m != description.id]}
            )
            for bucket in census.buckets
        ]
    census.descriptions[description.id] = description
    census.is_finished = False


def _group(census: CensusRound, event: CensusGrouped) -> None:
    census.buckets, census.grouped_by, census.is_finished = event.buckets, event.author, True
    if event.supersedes_edits is not None:
        census.supersedes_edits = event.supersedes_edits
