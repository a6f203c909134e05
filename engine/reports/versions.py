"""The scores of each version that a person may look at."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from llmobs_tui.engine.core.case import Split
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.score import Objective
from llmobs_tui.engine.core.trial import Trial
from llmobs_tui.engine.reports.wording import version_in_words
from llmobs_tui.engine.search.probing import case_scores, probe_results
from llmobs_tui.engine.store.evaluation import Evaluation, Pass, case_mean
from llmobs_tui.engine.store.events import CensusOpened
from llmobs_tui.engine.store.state import RunState

HELD_OUT_BASELINE, HELD_OUT_BEST = -1, -2
_TRIAL, _BEFORE = -3, -4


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
    before_label: str = "before"

    def mean(self, case: str) -> float | None:
        return case_mean(self.passes, case)

    def error(self, case: str) -> str | None:
        return next((error for each in self.passes if (error := each.error(case))), None)

    @property
    def compared_with(self) -> "VersionScores":
        """It has no passes where the run kept none of the version before."""
        return replace(self, key=_BEFORE, label=self.before_label, passes=self.before, before=[])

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
    before = other.by_revision.get(row.scoring_revision, [])[: row.runs] if other else []
    name = version_in_words(row.iteration)
    old_name = version_in_words(other.opened.iteration) if other else ""
    return VersionScores(row.iteration, name, row.evaluation, passes, before, before_label=old_name)


def version_name(state: RunState, key: int) -> str:
    """In an evaluation or a comparison, that of its variant or ref."""
    return next((each.label for each in versions(state) if each.key == key), version_in_words(key))


def best_scores(state: RunState, among: list[VersionScores]) -> VersionScores | None:
    best = state.best_row.iteration if state.kept else 0
    return next((each for each in among if each.key == best), among[0] if among else None)


def census_scores(state: RunState, opened: CensusOpened) -> VersionScores | None:
    """The scores that made its cases failures, which a later revision may have changed."""
    if opened.evaluation is None:
        return None
    passes = state.evaluations[opened.evaluation].by_revision[opened.scoring_revision]
    label = version_name(state, opened.iteration)
    return VersionScores(opened.iteration, label, opened.evaluation, passes)


def held_out_scores(state: RunState) -> list[VersionScores]:
    """The baseline's and the best's, or none."""
    if state.final is None or state.final.held_out_evaluations is None:
        return []
    old, new = (state.evaluations[number] for number in state.final.held_out_evaluations)
    first = VersionScores(
        HELD_OUT_BASELINE, "held-out, baseline", old.number, old.passes, [], "test"
    )
    best = VersionScores(
        HELD_OUT_BEST, "held-out, best", new.number, new.passes, old.passes, "test"
    )
    return [first, replace(best, before_label=first.label)]


def trial_scores(state: RunState, trial: Trial) -> VersionScores:
    """What its probes gave, beside how those cases stood when it began. It is only a sample."""
    after = {case: each for cases, each in probe_results(state, trial) for case in cases}
    stood = case_scores(state, before=trial)
    before = {case: stood.pass_of(case) for case in after}
    name, first = f"trial {trial.number}", trial.probes[0]
    return VersionScores(_TRIAL, name, first, [Pass.drawn_from(after)], [Pass.drawn_from(before)])


def _undecided(state: RunState, decided: list[VersionScores]) -> list[VersionScores]:
    """What no iteration's row stands for. Without a search, each is set beside the first."""
    taken = {row.iteration for row in state.rows}
    if decided and not state.is_ours:
        return []
    found: dict[int, VersionScores] = {}
    for evaluation in state.evaluations.values():
        opened = evaluation.opened
        is_shown = not state.is_ours or (
            opened.purpose == "score" and opened.iteration not in taken
        )
        if opened.split == "val" and is_shown and evaluation.passes:
            other = best_scores(state, decided if state.searches else list(found.values()))
            found[opened.iteration] = VersionScores(
                opened.iteration,
                _undecided_label(state, evaluation),
                opened.number,
                evaluation.passes,
                state.evaluations[other.evaluation].passes if other and state.calls_app else [],
                is_finished=not state.calls_app or (state.is_done and not state.searches),
                before_label=other.label if other else "",
            )
    return list(found.values())


def _undecided_label(state: RunState, evaluation: Evaluation) -> str:
    if state.searches:
        return f"{version_in_words(evaluation.opened.iteration)}, unfinished"
    if state.calls_app:
        return evaluation.version.name or evaluation.version.sha[:10] or "results"
    return "excerpts" if evaluation.opened.purpose == "check" else "results"


@dataclass(frozen=True)
class CaseSelection:
    """The cases behind one number, such as a slice or a breach, in the order to list them."""

    title: str
    cases: Sequence[str]
    version: VersionScores | int | None = None  # or its key; None is the best, or else the first
