"""The cases behind each count in a report, and its census at the baseline and at the end."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from llmobs_tui.engine.core.buckets import Census, Description
from llmobs_tui.engine.core.case import Case, Split
from llmobs_tui.engine.core.conversation import Conversation, is_chat, messages_of
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.steps import Step, step_at, steps_of, users_words
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.reports.census import BucketRow, bucket_rows
from llmobs_tui.engine.reports.metrics import CaseMetric, case_metrics
from llmobs_tui.engine.review.agreement import bucket_shares
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.store.census import CensusRound
from llmobs_tui.engine.store.evaluation import Pass, case_mean
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView

_NOT_APPS_FAULT = {
    "person": "Not the app's fault, says a person",
    "synthesizer": "Not the app's fault, says the model",
}


@dataclass(frozen=True)
class ShownStep:
    step: Step
    mark: str  # who says that it is the first that went wrong


@dataclass(frozen=True)
class ShownOutput:
    label: str  # whose it is
    score: float | None
    output: Json
    reason: str
    metrics: list[CaseMetric]
    opinion: str  # a person's label of it
    steps: list[ShownStep]  # the whole conversation, where the case is one
    offset: int | None  # of the output in the log, which tells it from any other


@dataclass(frozen=True)
class ShownCase:
    id: str
    input: Json  # of a conversation, the user's words
    expected: Json
    description: str
    answers: list[ShownOutput]
    opening: list[ShownStep]  # of a conversation, the part that every answer follows

    @property
    def identity(self) -> Hashable:
        """The same in every list that shows the same conversation."""
        marks = tuple(each.mark for answer in self.answers for each in answer.steps)
        return self.id, self.description, marks, *((a.label, a.offset) for a in self.answers)

    @property
    def steps(self) -> list[Step]:
        own = (each for answer in self.answers for each in answer.steps[len(self.opening) :])
        return [each.step for each in (*self.opening, *own)]


@dataclass(frozen=True)
class ListedCases:
    anchor: str
    title: str
    count: int  # more than there are ids, where a foreign run lists only some
    ids: Sequence[str]
    evidence: "Evidence" = field(repr=False, compare=False)
    split: Split
    sides: Mapping[str, list[Pass]]  # the versions whose answers are shown, by label
    descriptions: Mapping[str, Description]
    is_brief: bool  # one of very many, which shows fewer cases in full

    def first(self, most: int) -> list[ShownCase]:
        """Outputs are read from the log only here, so a long list costs no more than a short."""
        return [self._shown(case) for case in self.ids[:most]]

    def _shown(self, case_id: str) -> ShownCase:
        case = self.evidence.view.cases(self.split).get(case_id) or Case(case_id, None, None)
        found = (self._answer(label, passes, case) for label, passes in self.sides.items())
        answers = [answer for answer in found if answer]
        opening = steps_of(Conversation(case_id, case.input)) if is_chat(case.input) else []
        # A call that ends the input has its result in each answer.
        while opening and opening[-1].kind == "tool" and opening[-1].result_message is None:
            opening.pop()
        marks = [
            " ".join(dict.fromkeys(a.steps[index].mark for a in answers if a.steps[index].mark))
            for index in range(len(opening))
        ]
        description = self.descriptions.get(case_id)
        return ShownCase(
            id=case_id,
            input=users_words(opening) if opening else case.input,
            expected=case.expected,
            description=description.text if description else "",
            answers=answers,
            opening=list(map(ShownStep, opening, marks)),
        )

    def _answer(self, label: str, passes: list[Pass], case: Case) -> ShownOutput | None:
        """The case's mean score, with the output of the pass that comes closest to it."""
        view, mean = self.evidence.view, case_mean(passes, case.id)
        finished = [each for each in reversed(passes) if each.is_finished(case.id)]
        if not finished:
            return None
        scored = [each for each in finished if each.score(case.id) is not None] or finished
        typical = min(scored, key=lambda each: abs((each.score(case.id) or 0.0) - (mean or 0.0)))
        attempt = view.attempt(typical, case.id)
        reason = typical.error(case.id) or (attempt.score.justification if attempt.score else "")
        recorded, person = attempt.output, self.evidence.labels.label_of(typical, case.id)
        output = recorded and recorded.output
        messages = messages_of(case.input, recorded and recorded.trace, output)
        steps = steps_of(Conversation(case.id, messages or []))
        description = self.descriptions.get(case.id)
        return ShownOutput(
            label,
            mean,
            steps[-1].whole.strip() if steps and is_chat([output]) else output,
            reason,
            case_metrics(view.state, attempt),
            _opinion(person, description),
            _marked(steps, person, description),
            typical.output_at(case.id),
        )


def _opinion(label: Label | None, description: Description | None) -> str:
    if label is None:
        return ""
    is_said = description is not None and description.is_observation
    observation = f": {label.observation}" if label.observation and not is_said else "."
    return f"Labelled {label.label} by {label.author or 'a person'}{observation}"


def _marked(
    steps: list[Step], label: Label | None, description: Description | None
) -> list[ShownStep]:
    marks = {}
    if description and description.message is not None:
        marks[step_at(steps, description.message)] = f"First wrong, says {description.author}."
    if label and label.message is not None:
        marks[step_at(steps, label.message)] = f"First wrong, says {label.author or 'a person'}."
    return [ShownStep(step, marks.get(index, "")) for index, step in enumerate(steps)]


@dataclass
class Evidence:
    view: RunView
    ranks_by_metric: bool  # which reads every result again, and only a page can show
    lists: list[ListedCases] = field(default_factory=list)

    @cached_property
    def labels(self) -> OutputLabels:
        return OutputLabels(self.view)

    def add(
        self,
        title: str,
        ids: Sequence[str],
        sides: Mapping[str, list[Pass]],
        *,
        count: int | None = None,
        split: Split = "val",
        descriptions: Mapping[str, Description] | None = None,
        is_brief: bool = False,
    ) -> ListedCases:
        anchor, count = f"cases-{len(self.lists) + 1}", len(ids) if count is None else count
        cases = ListedCases(
            anchor, title, count, ids, self, split, sides, descriptions or {}, is_brief
        )
        if ids:
            self.lists.append(cases)
        return cases


@dataclass(frozen=True)
class CensusColumn:
    label: str
    census: Census
    described: ListedCases
    failing: ListedCases


@dataclass(frozen=True)
class BucketCases:
    row: BucketRow
    cells: list[ListedCases]  # one for each column
    blame: str  # where it is not the app's fault, who says so
    share: str  # of all conversations, where random labels give one

    @property
    def examples(self) -> ListedCases:
        """What still fails, or else what used to."""
        return next((cell for cell in reversed(self.cells) if cell.ids), self.cells[-1])


@dataclass(frozen=True)
class Failures:
    columns: list[CensusColumn]
    buckets: list[BucketCases]
    wrong_references: ListedCases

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
    blame = {
        bucket.key: _NOT_APPS_FAULT[bucket.not_apps_fault]
        for bucket in censuses[-1].buckets
        if bucket.not_apps_fault
    }
    shares = {key: str(share) for key, share in bucket_shares(view).items()}
    buckets = [
        BucketCases(
            row,
            [_cell(row, c, evidence) for c in columns],
            blame.get(row.key, ""),
            shares.get(row.key, ""),
        )
        for row in rows.values()
    ]
    marked = sorted(columns[-1].census.wrong_references)
    return Failures(
        columns,
        [bucket for bucket in buckets if any(cell.count for cell in bucket.cells)],
        evidence.add("Cases whose reference is marked wrong", marked, columns[-1].failing.sides),
    )


def _column(
    view: RunView, of_round: CensusRound, census: Census, evidence: Evidence
) -> CensusColumn:
    label = f"After iteration {census.iteration}" if census.iteration else "Baseline"
    if not (census.iteration or view.state.rows):
        label = "Failures"
    results = pass_of(view.state, of_round)
    sides = {"Output": [results] if results else []}
    texts = {case: _with_source(each, census) for case, each in census.descriptions.items()}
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
    return CensusColumn(label, census, described, failing)


def _with_source(description: Description, census: Census) -> Description:
    """A description may have been written of an earlier version's output."""
    text = description.text
    if description.is_observation:
        text += f" (Observed by {description.author}.)"
    elif description.iteration != census.iteration:
        text += f" (Described at iteration {description.iteration}.)"
    return description.replace(text=text)


def _cell(row: BucketRow, column: CensusColumn, evidence: Evidence) -> ListedCases:
    bucket = next((each for each in column.census.buckets if each.key == row.key), None)
    return evidence.add(
        f"{column.label}: {row.tag}",
        bucket.members if bucket else [],
        column.described.sides,
        count=bucket.count if bucket else 0,
        descriptions=column.described.descriptions,
    )
