"""The versions of the app whose results a person may look at, and filters over their cases."""

from collections.abc import Callable
from dataclasses import dataclass, field

from llmobs_tui.engine.domain.case import Split
from llmobs_tui.engine.domain.score import Objective
from llmobs_tui.engine.store.evaluation import Pass, case_mean
from llmobs_tui.engine.store.events import CensusOpened
from llmobs_tui.engine.store.state import RunState

HELD_OUT_BASELINE, HELD_OUT_BEST = -1, -2


@dataclass(frozen=True)
class Version:
    key: int  # the iteration, or one of the two held-out keys
    label: str
    evaluation: int
    passes: list[Pass] = field(repr=False)
    before: list[Pass] = field(repr=False, default_factory=list)  # what it was compared with
    split: Split = "val"
    is_finished: bool = True

    def mean(self, case: str) -> float | None:
        return case_mean(self.passes, case)

    def error(self, case: str) -> str | None:
        return next((error for each in self.passes if (error := each.error(case))), None)

    def is_flaky(self, case: str) -> bool:
        return len({each.score(case) for each in self.passes if each.is_finished(case)}) > 1

    def has_changed(self, case: str) -> bool:
        is_done = bool(self.before) and self.passes[-1].is_finished(case)
        return is_done and self.mean(case) != case_mean(self.before, case)

    def telling_pass(self, case: str, objective: Objective) -> int:
        """The last pass in which the case failed, or else the last that it finished."""
        done = [rep for rep, each in enumerate(self.passes) if each.is_finished(case)] or [0]
        scores = {rep: self.passes[rep].score(case) for rep in done}
        failed = [rep for rep, score in scores.items() if score is None or objective.fails(score)]
        return (failed or done)[-1]


def versions(state: RunState) -> list[Version]:
    """In order of time. The held-out ones appear only with the verdict."""
    found = []
    for row in state.rows:
        if row.evaluation is not None and (passes := state.passes_of(row)):
            other = None if row.compared_with is None else state.evaluations[row.compared_with]
            before = other.by_rubric.get(row.rubric, [])[: row.runs] if other else []
            label = "baseline" if row.iteration == 0 else f"iteration {row.iteration}"
            found.append(Version(row.iteration, label, row.evaluation, passes, before))
    return found + _undecided(state, found) + _held_out(state)


def best_version(state: RunState, among: list[Version]) -> Version | None:
    best = state.kept[-1].iteration if state.kept else 0
    return next((each for each in among if each.key == best), among[0] if among else None)


def census_version(state: RunState, opened: CensusOpened) -> Version | None:
    """With the scores that made its cases failures, which a later rubric may have changed."""
    if opened.evaluation is None:
        return None
    evaluation = state.evaluations[opened.evaluation]
    label = next((each.label for each in versions(state) if each.key == opened.iteration), "")
    return Version(opened.iteration, label, evaluation.number, evaluation.by_rubric[opened.rubric])


def _undecided(state: RunState, decided: list[Version]) -> list[Version]:
    taken = {row.iteration for row in state.rows}
    best = best_version(state, decided)
    found = {}
    for evaluation in state.evaluations.values():
        opened = evaluation.opened
        if state.created.kind == "foreign":
            if opened.split == "val" and not decided:
                label = "excerpts" if opened.purpose == "check" else "results"
                found[opened.iteration] = Version(
                    opened.iteration, label, opened.number, evaluation.passes
                )
        elif (opened.split, opened.purpose) == ("val", "score") and opened.iteration not in taken:
            is_census = state.created.kind == "census"
            name = f"iteration {opened.iteration}" if opened.iteration else "baseline"
            found[opened.iteration] = Version(
                opened.iteration,
                "results" if is_census else f"{name}, unfinished",
                opened.number,
                evaluation.passes,
                state.evaluations[best.evaluation].passes if best else [],
                is_finished=is_census,
            )
    return [each for each in found.values() if each.passes]


def _held_out(state: RunState) -> list[Version]:
    if state.final is None or state.final.held_out_evaluations is None:
        return []
    first, second = (state.evaluations[number] for number in state.final.held_out_evaluations)
    return [
        Version(HELD_OUT_BASELINE, "held-out, baseline", first.number, first.passes, [], "test"),
        Version(
            HELD_OUT_BEST, "held-out, best", second.number, second.passes, first.passes, "test"
        ),
    ]


def case_filters(version: Version, objective: Objective) -> dict[str, Callable[[str], bool]]:
    """`unscored`, `zero` and `perfect` go by the last pass, as an iteration's counts do."""
    last = version.passes[-1]
    return {
        "all": lambda case: True,
        "failing": lambda case: (mean := version.mean(case)) is not None and objective.fails(mean),
        "unscored": lambda case: last.error(case) is not None,
        "changed": version.has_changed,
        "flaky": version.is_flaky,
        "zero": lambda case: last.score(case) == 0,
        "perfect": lambda case: last.score(case) == 1,
    }
