"""The cases behind each count in a report, and its census at the baseline and at the end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.domain.buckets import Census, Description
from llmobs_tui.engine.domain.case import Split
from llmobs_tui.engine.results.census import BucketRow, bucket_rows
from llmobs_tui.engine.store.census import CensusRound
from llmobs_tui.engine.store.evaluation import Pass, case_mean
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView


@dataclass(frozen=True)
class ShownOutput:
    label: str  # whose it is
    score: float | None
    output: Json
    reason: str


@dataclass(frozen=True)
class ShownCase:
    id: str
    input: Json
    expected: Json
    description: str
    answers: list[ShownOutput]


@dataclass(frozen=True)
class CaseList:
    anchor: str
    title: str
    count: int  # more than there are ids, where a foreign run lists only some
    ids: Sequence[str]
    view: RunView
    split: Split
    sides: Mapping[str, list[Pass]]  # the versions whose answers are shown, by label
    descriptions: Mapping[str, str]

    def first(self, most: int) -> list[ShownCase]:
        """Outputs are read from the log only here, so a long list costs no more than a short."""
        return [self._shown(case) for case in self.ids[:most]]

    def _shown(self, case_id: str) -> ShownCase:
        case = self.view.cases(self.split).get(case_id)
        answers = (self._answer(label, passes, case_id) for label, passes in self.sides.items())
        return ShownCase(
            id=case_id,
            input=case and case.input,
            expected=case and case.expected,
            description=self.descriptions.get(case_id, ""),
            answers=[answer for answer in answers if answer],
        )

    def _answer(self, label: str, passes: list[Pass], case: str) -> ShownOutput | None:
        """The case's mean score, with the output of the pass that comes closest to it."""
        mean = case_mean(passes, case)
        finished = [each for each in reversed(passes) if each.is_finished(case)]
        if not finished:
            return None
        scored = [each for each in finished if each.score(case) is not None] or finished
        typical = min(scored, key=lambda each: abs((each.score(case) or 0.0) - (mean or 0.0)))
        attempt = self.view.attempt(typical, case)
        reason = typical.error(case) or (attempt.score.justification if attempt.score else "")
        return ShownOutput(label, mean, attempt.output and attempt.output.output, reason)


@dataclass
class Evidence:
    view: RunView
    lists: list[CaseList] = field(default_factory=list)

    def add(
        self,
        title: str,
        ids: Sequence[str],
        sides: Mapping[str, list[Pass]],
        *,
        count: int | None = None,
        split: Split = "val",
        descriptions: Mapping[str, str] | None = None,
    ) -> CaseList:
        anchor, count = f"cases-{len(self.lists) + 1}", len(ids) if count is None else count
        cases = CaseList(anchor, title, count, ids, self.view, split, sides, descriptions or {})
        if ids:
            self.lists.append(cases)
        return cases


@dataclass(frozen=True)
class Column:
    label: str
    census: Census
    described: CaseList
    failing: CaseList


@dataclass(frozen=True)
class BucketCases:
    row: BucketRow
    cells: list[CaseList]  # one for each column

    @property
    def examples(self) -> CaseList:
        """What still fails, or else what used to."""
        return next((cell for cell in reversed(self.cells) if cell.ids), self.cells[-1])


@dataclass(frozen=True)
class Failures:
    columns: list[Column]
    buckets: list[BucketCases]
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
    censuses = [column.census for column in columns]
    # A bucket that grouping afresh did away with still has its count in the first column.
    rows = {row.key: row for row in (*bucket_rows(censuses[:1]), *bucket_rows(censuses))}
    buckets = [
        BucketCases(row, [_cell(row, column, evidence) for column in columns])
        for row in rows.values()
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


def _cell(row: BucketRow, column: Column, evidence: Evidence) -> CaseList:
    bucket = next((each for each in column.census.buckets if each.key == row.key), None)
    return evidence.add(
        f"{column.label}: {row.tag}",
        bucket.members if bucket else [],
        column.described.sides,
        count=bucket.count if bucket else 0,
        descriptions=column.described.descriptions,
    )
