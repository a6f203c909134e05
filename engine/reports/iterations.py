"""Each iteration and the verdict, as screens, the terminal's summary and reports show them."""

from dataclasses import dataclass

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import FinalResult, IterationRow, MetricMean
from llmobs_tui.engine.core.wording import (
    crashes_in_words,
    decision_in_words,
    number_in_words,
    places_for,
)
from llmobs_tui.engine.reports.metrics import MetricChange, metric_changes
from llmobs_tui.engine.reports.versions import VersionScores, scores_of
from llmobs_tui.engine.reports.wording import NEW_JUDGE
from llmobs_tui.engine.review.agreement import judge_beside_verdict
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView


@dataclass(frozen=True)
class Iteration:
    row: IterationRow
    scores: VersionScores | None  # the evidence, where the run has it
    diff: str
    best_before: float | None  # the score to beat; under a new judge, as judged again
    new_judge: str  # said where one begins
    metrics: list[MetricChange]  # from the best going in

    @property
    def number(self) -> int:
        return self.row.iteration

    @property
    def decision(self) -> str:
        return decision_in_words(self.row)

    @property
    def score(self) -> float | None:
        """None for no change, whose stored score is the best one carried forward."""
        return None if self.row.decision == "no_change" else self.row.after_score

    @property
    def delta(self) -> float | None:
        """None where the two versions scored no case in common, so that nothing compares."""
        row = self.row
        return row.paired.delta if row.paired else None if row.crashes_fixed else row.delta

    @property
    def places(self) -> int:
        """The decimals that its differences need."""
        return places_for(self.best_before or 0.0, self.score or 0.0)

    @property
    def crashes(self) -> str:
        """What fixed crashes count for. That is assumed, and stands apart from the measured."""
        return (
            crashes_in_words(self.row.crashes_fixed, self.row.with_crashes)
            if self.row.crashes_fixed
            else ""
        )

    @property
    def becomes_best(self) -> bool:
        return self.score is not None and self.row.decision in ("baseline", "kept")

    @property
    def best_after(self) -> float | None:
        return self.score if self.becomes_best else self.best_before

    @property
    def is_compared_by_case(self) -> bool:
        return bool(self.row.paired or self.row.fixed or self.row.broken)

    @property
    def coverage(self) -> str:
        """Empty where every case has a score."""
        row = self.row
        return f"{row.scored:,} of {row.scored + row.errors:,} cases scored" if row.errors else ""

    @property
    def caveats(self) -> list[str]:
        said = (self.row.audit_failure, self.row.error, self.coverage, self.new_judge)
        return [each for each in said if each]


def iterations_of(state: RunState) -> list[Iteration]:
    found: list[Iteration] = []
    judge_changes = state.judge_changes
    best_metrics: list[MetricMean] = []
    for row in state.rows:
        best, new_judge = found[-1].best_after if found else None, ""
        if event := judge_changes.get(row.iteration):
            best = event.after
            new_judge = (
                f"{NEW_JUDGE} before iteration {row.iteration}, so earlier scores do not compare. "
                f"Judged again, the best so far went from {number_in_words(event.before)} to "
                f"{number_in_words(event.after)}."
            )
        change = state.changes.get(row.iteration)
        diff = change.diff if change else ""
        metrics = metric_changes(best_metrics, row.metrics, row.guardrails)
        found.append(Iteration(row, scores_of(state, row), diff, best, new_judge, metrics))
        if found[-1].becomes_best:
            best_metrics = row.metrics
    return found


def open_iteration(state: RunState) -> int | None:
    """The one that was begun and is not decided."""
    is_decided = any(row.iteration == state.iteration for row in state.rows)
    return state.iteration if state.searches and not (is_decided or state.final) else None


def moved_cases(state: RunState, iteration: int | None) -> tuple[list[str], list[str]]:
    """Those fixed and those broken by an iteration or, for None, in the final test."""
    if iteration is None:
        final = state.final
        return (final.held_out_fixed, final.held_out_broken) if final else ([], [])
    row = next((row for row in state.rows if row.iteration == iteration), None)
    return (row.fixed, row.broken) if row else ([], [])


def validation_in_words(state: RunState) -> str:
    """From the baseline to the best of a run that has ended."""
    final = state.final
    if final is None or final.baseline_score is None or final.best_score is None:
        return ""
    before, after = number_in_words(final.baseline_score), number_in_words(final.best_score)
    if any(iteration <= (final.best_iteration or 0) for iteration in state.judge_changes):
        return f"{after}, provisional; the baseline's {before} is by another judge"
    return f"{before} → {after}, provisional"


def has_winner(state: RunState) -> bool:
    final = state.final
    return final is not None and bool(final.best_sha) and final.verdict != "no_gain"


def held_out_metrics(final: FinalResult) -> list[MetricChange]:
    before, after = final.held_out_metrics or ([], [])
    return metric_changes(before, after, final.held_out_guardrails)


def judge_in_words(view: RunView) -> str:
    """How far people agree with the judge. Empty where no model scores."""
    try:
        return judge_beside_verdict(view)
    except InputError as error:
        return f"The judge's agreement with labels is unknown. {error.message}"
