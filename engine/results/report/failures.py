"""The census in a report: each bucket at the baseline, and at the latest kept version."""

from dataclasses import dataclass

from llmobs_tui.engine.domain.buckets import Bucket, Census, Description
from llmobs_tui.engine.results.report.evidence import CaseList, Evidence
from llmobs_tui.engine.store.state import CensusRound, pass_of
from llmobs_tui.engine.store.view import RunView


@dataclass(frozen=True)
class Column:
    label: str
    census: Census
    described: CaseList
    failing: CaseList


@dataclass(frozen=True)
class BucketRow:
    tag: str
    definition: str
    cells: list[CaseList]  # one for each column

    @property
    def examples(self) -> CaseList:
        """What still fails, or else what used to."""
        return next((cell for cell in reversed(self.cells) if cell.ids), self.cells[-1])


@dataclass(frozen=True)
class Failures:
    columns: list[Column]
    buckets: list[BucketRow]
    wrong_references: CaseList

    @property
    def caveat(self) -> str:
        if not (self.buckets and any(column.census.is_sample for column in self.columns)):
            return ""
        caveat = "The counts are of the inspected cases only, and are not totals."
        if len(self.columns) > 1:
            caveat += " A bucket may seem to grow when more of its cases are inspected."
        return caveat

    @property
    def largest(self) -> int:
        return max((cell.count for bucket in self.buckets for cell in bucket.cells), default=0)


def failures_of(view: RunView, evidence: Evidence) -> Failures | None:
    rounds = list(zip(view.state.censuses, view.censuses(), strict=True))
    if not rounds:
        return None
    # Notes can make the baseline's census be taken again; the last one of a version stands.
    versions = list({census.iteration: (each, census) for each, census in rounds}.values())
    shown = versions if len(versions) == 1 else [versions[0], versions[-1]]
    columns = [_column(view, each, census, evidence) for each, census in shown]
    named = {bucket.key: bucket for column in columns for bucket in column.census.buckets}
    cells = [{bucket.key: bucket for bucket in column.census.buckets} for column in columns]
    buckets = [
        BucketRow(
            bucket.tag,
            bucket.definition,
            [
                _cell(bucket.tag, by_key.get(key), column, evidence)
                for column, by_key in zip(columns, cells, strict=True)
            ],
        )
        for key, bucket in named.items()
    ]
    marked = sorted(columns[-1].census.wrong_references)
    return Failures(
        columns,
        [bucket for bucket in buckets if any(cell.count for cell in bucket.cells)],
        evidence.add("Cases whose reference is marked wrong", marked, columns[-1].failing.sides),
    )


def _column(view: RunView, of_round: CensusRound, census: Census, evidence: Evidence) -> Column:
    label = f"After iteration {census.iteration}" if census.iteration else "Baseline"
    if not (census.iteration or view.state.rows):
        label = "Failures"
    results = pass_of(view.state, of_round)
    sides = {"Output": [results] if results else []}
    texts = {case: _dated(each, census) for case, each in census.descriptions.items()}
    described = evidence.add(
        f"{label}: inspected cases", list(texts), sides, count=census.described, descriptions=texts
    )
    failing = evidence.add(
        f"{label}: failing cases",
        of_round.opened.failing,
        sides,
        count=census.failing_total,
        descriptions=texts,
    )
    return Column(label, census, described, failing)


def _dated(description: Description, census: Census) -> str:
    """A case that still fails keeps its description, though its output may have changed."""
    if description.iteration == census.iteration:
        return description.text
    return f"{description.text} (Described at iteration {description.iteration}.)"


def _cell(tag: str, bucket: Bucket | None, column: Column, evidence: Evidence) -> CaseList:
    return evidence.add(
        f"{column.label}: {tag}",
        bucket.members if bucket else [],
        column.described.sides,
        count=bucket.count if bucket else 0,
        descriptions=column.described.descriptions,
    )
