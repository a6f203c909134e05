"""The census's events, and what they fold to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from llmobs_tui.engine.core.buckets import Bucket, Description, Edit, LabelUsed, in_force
from llmobs_tui.engine.core.results import ScoringRevision
from llmobs_tui.engine.core.tally import ErrorRates, Tally
from llmobs_tui.engine.core.values import Record


class CensusOpened(Record):
    """A census of the best version. A case that still fails, and is not stale, stays as it was."""

    type: Literal["census"] = "census"
    iteration: int
    evaluation: int | None
    rep: int = 0  # the pass that the failures come from
    scoring_revision: ScoringRevision = 0
    failing: list[str]
    labels: dict[str, LabelUsed] = {}  # by case, the labels that stood in place of scores
    stale: list[str] = []  # their output or their observation is another than was described
    edits_seen: int = 0  # edits up to this one no longer move the stale cases
    amends: bool = False  # only labels have changed, so it takes the last census's place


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


class Applied(Record):
    """A run's change went into the user's files."""

    run: str
    time: str


class PeriodsCut(Record):
    """Of a census of logs: all that its trend needs besides scores, labels and buckets."""

    type: Literal["periods"] = "periods"
    by: str = ""  # day, week or a column; blank where the logs are one period
    periods: dict[str, list[str]]  # those under "" are in no period
    times: dict[str, int] = {}
    batches: dict[str, str] = {}  # of those that an earlier census had, or had the like of
    first_had: dict[str, str] = {}  # of those that an earlier census counted, that one's time
    errors: ErrorRates | None = None  # of its judge
    applied: list[Applied] = []


class CensusCarried(Record):
    """What it takes over from an earlier census or run, besides buckets and notes."""

    type: Literal["carried"] = "carried"
    source: str
    tallies: list[Tally] = []
    known: list[str] = []  # the keys of buckets that are older than any period
    split_from: dict[str, str] = {}
    described: dict[str, list[Description]] = {}  # by bucket, of conversations that came again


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
    is_regrouped: bool = False  # afresh, so its buckets are not those of the census before
    upstream_described: int | None = None  # what a foreign census claims
    stale_at: dict[str, int] = field(default_factory=dict)  # by case, `edits_seen` at that time
    amended: list["CensusRound"] = field(default_factory=list)  # as it was before labels changed

    def edits_in_force(self, edits: Sequence[Edit]) -> list[Edit]:
        """A person who moved a case was looking at the output that it had then."""
        return [
            edit.model_copy(
                update={"cases": [c for c in edit.cases if edit.number > self.stale_at.get(c, 0)]}
            )
            for edit in in_force(edits)
            if edit.number > self.supersedes_edits
        ]


def fold_census(
    censuses: list[CensusRound],
    event: CensusOpened | CaseDescribed | CensusGrouped,
    inherited: Sequence[Bucket] = (),
    carried: CensusCarried | None = None,
) -> None:
    match event.type:
        case "census" if event.amends:
            last = censuses.pop()
            censuses.append(_follow(last, event))
            censuses[-1].amended = [*last.amended, last]
            censuses[-1].is_regrouped = last.is_regrouped
        case "census" if censuses:
            censuses.append(_follow(censuses[-1], event))
        case "census":
            censuses.append(_first(event, inherited, carried.described if carried else {}))
        case "described":
            _describe(censuses[-1], event.description)
        case "grouped":
            _group(censuses[-1], event)


def _first(
    opened: CensusOpened, buckets: Sequence[Bucket], described: Mapping[str, list[Description]]
) -> CensusRound:
    failing = set(opened.failing)
    still = {key: [d for d in each if d.id in failing] for key, each in described.items()}
    return CensusRound(
        opened,
        len(failing),
        descriptions={each.id: each for members in still.values() for each in members},
        buckets=[b.replace(members=[each.id for each in still.get(b.key, ())]) for b in buckets],
    )


def _follow(last: CensusRound, opened: CensusOpened) -> CensusRound:
    same = set(opened.failing) - set(opened.stale)
    return CensusRound(
        opened,
        failing_total=len(opened.failing),
        descriptions={case: each for case, each in last.descriptions.items() if case in same},
        buckets=[
            bucket.model_copy(update={"members": [m for m in bucket.members if m in same]})
            for bucket in last.buckets
        ],
        grouped_by=last.grouped_by,
        supersedes_edits=last.supersedes_edits,
        stale_at=last.stale_at | dict.fromkeys(opened.stale, opened.edits_seen),
    )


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
        census.supersedes_edits, census.is_regrouped = event.supersedes_edits, True
