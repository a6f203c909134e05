"""The scores of each version that a person may look at, and one case among them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from llmobs_tui.engine.base.values import Json, as_text
from llmobs_tui.engine.domain.buckets import Bucket, Description
from llmobs_tui.engine.domain.case import Case, Split
from llmobs_tui.engine.domain.requests import Review
from llmobs_tui.engine.domain.results import IterationRow
from llmobs_tui.engine.domain.score import Objective
from llmobs_tui.engine.domain.trial import Trial
from llmobs_tui.engine.results.wording import version_in_words
from llmobs_tui.engine.search.standing import probe_results, standing
from llmobs_tui.engine.store.evaluation import Evaluation, Pass, case_mean
from llmobs_tui.engine.store.events import CensusOpened
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import Attempt, RunView

HELD_OUT_BASELINE, HELD_OUT_BEST = -1, -2
_TRIAL = -3
_SHORT_VALUE = 60  # a longer object is laid out on several lines


@dataclass(frozen=True)
class VersionScores:
    """One version's results on one split, beside those that it was compared with."""

    key: int  # the iteration, or one of the keys above
    label: str
    evaluation: int
    passes: list[Pass] = field(repr=False)
    before: list[Pass] = field(repr=False, default_factory=list)
    split: Split = "val"
    is_finished: bool = True

    def mean(self, case: str) -> float | None:
        return case_mean(self.passes, case)

    def error(self, case: str) -> str | None:
        return next((error for each in self.passes if (error := each.error(case))), None)

    @property
    def compared_with(self) -> "VersionScores":
        """It has no passes where the run kept none of the version before."""
        return replace(self, passes=self.before, before=[])

    def is_flaky(self, case: str) -> bool:
        return len({each.score(case) for each in self.passes if each.is_finished(case)}) > 1

    def has_changed(self, case: str) -> bool:
        is_done = bool(self.before) and self.passes[-1].is_finished(case)
        return is_done and self.mean(case) != case_mean(self.before, case)

    def telling_pass(self, case: str, objective: Objective) -> int:
        """The last pass in which the case failed, or else the last that it finished."""
        scores = {
            index: each.score(case)
            for index, each in enumerate(self.passes)
            if each.is_finished(case)
        }
        failed = [i for i, score in scores.items() if score is None or objective.fails(score)]
        return (failed or list(scores) or [0])[-1]

    def filters(self, objective: Objective) -> dict[str, Callable[[str], bool]]:
        """`unscored`, `zero` and `perfect` go by the last pass, as an iteration's counts do."""
        last = self.passes[-1]
        return {
            "failing": lambda case: (mean := self.mean(case)) is not None and objective.fails(mean),
            "unscored": lambda case: last.error(case) is not None,
            "changed": self.has_changed,
            "flaky": self.is_flaky,
            "zero": lambda case: last.score(case) == 0,
            "perfect": lambda case: last.score(case) == 1,
        }


def versions(state: RunState) -> list[VersionScores]:
    """In order of time. The held-out ones appear only with the verdict."""
    decided = [scores for row in state.rows if (scores := scores_of(state, row))]
    return decided + _undecided(state, decided) + held_out_scores(state)


def scores_of(state: RunState, row: IterationRow) -> VersionScores | None:
    if row.evaluation is None or not (passes := state.passes_of(row)):
        return None
    other = None if row.compared_with is None else state.evaluations[row.compared_with]
    before = other.by_rubric.get(row.rubric, [])[: row.runs] if other else []
    return VersionScores(
        row.iteration, version_in_words(row.iteration), row.evaluation, passes, before
    )


def best_scores(state: RunState, among: list[VersionScores]) -> VersionScores | None:
    best = state.best_row.iteration if state.kept else 0
    return next((each for each in among if each.key == best), among[0] if among else None)


def census_scores(state: RunState, opened: CensusOpened) -> VersionScores | None:
    """The scores that made its cases failures, which a later rubric may have changed."""
    if opened.evaluation is None:
        return None
    passes = state.evaluations[opened.evaluation].by_rubric[opened.rubric]
    label = next((each.label for each in versions(state) if each.key == opened.iteration), "")
    return VersionScores(opened.iteration, label, opened.evaluation, passes)


def held_out_scores(state: RunState) -> list[VersionScores]:
    """The baseline's and the best's, or none."""
    if state.final is None or state.final.held_out_evaluations is None:
        return []
    old, new = (state.evaluations[number] for number in state.final.held_out_evaluations)
    return [
        VersionScores(HELD_OUT_BASELINE, "held-out, baseline", old.number, old.passes, [], "test"),
        VersionScores(HELD_OUT_BEST, "held-out, best", new.number, new.passes, old.passes, "test"),
    ]


def trial_scores(state: RunState, trial: Trial) -> VersionScores:
    """What its probes gave, beside how those cases stood when it began. It is only a sample."""
    after = {case: each for cases, each in probe_results(state, trial) for case in cases}
    stood = standing(state, before=trial)
    before = {case: stood.pass_of(case) for case in after}
    name, first = f"trial {trial.number}", trial.probes[0]
    return VersionScores(_TRIAL, name, first, [Pass.drawn_from(after)], [Pass.drawn_from(before)])


def _undecided(state: RunState, decided: list[VersionScores]) -> list[VersionScores]:
    """What no iteration's row stands for. Without a search, each is set beside the first."""
    kind, taken = state.kind, {row.iteration for row in state.rows}
    if decided and not kind.is_ours:
        return []
    found: dict[int, VersionScores] = {}
    for evaluation in state.evaluations.values():
        opened = evaluation.opened
        is_shown = not kind.is_ours or (opened.purpose == "score" and opened.iteration not in taken)
        if opened.split == "val" and is_shown and evaluation.passes:
            other = best_scores(state, decided if kind.searches else list(found.values()))
            found[opened.iteration] = VersionScores(
                opened.iteration,
                _undecided_label(state, evaluation),
                opened.number,
                evaluation.passes,
                state.evaluations[other.evaluation].passes if other and kind.calls_app else [],
                is_finished=not kind.calls_app or (state.is_done and not kind.searches),
            )
    return list(found.values())


def _undecided_label(state: RunState, evaluation: Evaluation) -> str:
    if state.kind.searches:
        return f"{version_in_words(evaluation.opened.iteration)}, unfinished"
    if state.kind.calls_app:
        return evaluation.version.name or evaluation.version.sha[:10] or "results"
    return "excerpts" if evaluation.opened.purpose == "check" else "results"


@dataclass(frozen=True)
class CaseView:
    """One case in one pass of one version. A lone census may have no version."""

    view: RunView
    case: str
    version: VersionScores | None
    pass_index: int = 0

    @classmethod
    def telling(cls, view: RunView, case: str, version: VersionScores | None) -> Self:
        """In the pass that shows most of what went wrong."""
        index = version.telling_pass(case, view.state.objective) if version else 0
        return cls(view, case, version, index)

    @property
    def split(self) -> Split:
        return self.version.split if self.version else "val"

    @property
    def one_pass(self) -> Pass | None:
        return self.version.passes[self.pass_index] if self.version else None

    @property
    def attempt(self) -> Attempt:
        return self.view.attempt(self.one_pass, self.case) if self.one_pass else Attempt(None, None)

    @property
    def described(self) -> tuple[Description | None, Bucket | None]:
        """By the newest census that has the case, which may be older than this version."""
        if self.split == "val":
            for census in reversed(self.view.censuses()):
                bucket = next((b for b in census.buckets if self.case in b.members), None)
                if bucket or self.case in census.descriptions:
                    return census.descriptions.get(self.case), bucket
        return None, None

    @property
    def review(self) -> Review | None:
        mine = (self.case, self.version and self.version.evaluation, self.pass_index)
        reviews = reversed(self.view.inbox.read().reviews)
        return next((r for r in reviews if (r.case, r.evaluation, r.rep) == mine), None)

    @property
    def has_wrong_reference(self) -> bool:
        census = self.view.census()
        return census is not None and self.case in census.wrong_references

    def texts(self, case: Case | None) -> dict[str, str]:
        """Each part that the case has, uncut."""
        attempt = self.attempt
        output, score = attempt.output, attempt.score
        parts: dict[str, Json] = {
            "Input": case and case.input,
            "Expected": case and case.expected,
            "Output": output and output.output,
            "Error": (output and output.error) or (score and score.error),
            "Trace": output and output.trace,
            "Reason": (score and score.justification) or None,
            "Reply": score and score.raw_reply,
        }
        return {name: _laid_out(value) for name, value in parts.items() if value is not None}


def _laid_out(value: Json) -> str:
    text = as_text(value)
    return text if len(text) <= _SHORT_VALUE else as_text(value, indent=2)


@dataclass(frozen=True)
class CaseSelection:
    """The cases behind one number, such as a slice or a breach, in the order to list them."""

    title: str
    cases: Sequence[str]
    version: VersionScores | int | None = None  # or its key; None is the best, or else the first


@dataclass(frozen=True)
class CaseQuery:
    """Which of a version's cases to list."""

    filter: str = "all"
    bucket: Bucket | None = None
    text: str = ""

    def tests(
        self, view: RunView, version: VersionScores | None, cases: Mapping[str, Case]
    ) -> list[Callable[[str], bool]]:
        """A case is listed if it passes them all. The cheapest come first."""
        wanted = self.text.strip().casefold()

        def has_wanted(values: Iterable[Json]) -> bool:
            return any(wanted in as_text(each).casefold() for each in values if each is not None)

        def mentions(case_id: str) -> bool:
            case = cases.get(case_id)
            if has_wanted((case_id, case and case.input, case and case.expected)):
                return True
            one_pass = CaseView.telling(view, case_id, version).one_pass
            output = view.output(one_pass, case_id) if one_pass else None
            return output is not None and has_wanted((output.error, output.output))

        tests: list[Callable[[str], bool]] = []
        if self.bucket:
            tests.append(set(self.bucket.members).__contains__)
        if self.filter != "all":
            filters = version.filters(view.state.objective) if version else {}
            tests.append(filters.get(self.filter, lambda case: False))
        if wanted:
            tests.append(mentions)
        return tests
