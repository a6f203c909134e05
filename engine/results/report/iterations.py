"""Each iteration as a report shows it."""

from dataclasses import dataclass

from llmobs_tui.engine.domain.results import IterationRow
from llmobs_tui.engine.domain.wording import decision_in_words
from llmobs_tui.engine.results.report.evidence import CaseList, Evidence
from llmobs_tui.engine.results.wording import new_judge_in_words
from llmobs_tui.engine.store.state import RunState


@dataclass(frozen=True)
class Iteration:
    row: IterationRow
    decision: str
    score: float | None  # None where nothing was measured
    new_judge: str  # said where one begins
    best_judged_again: float | None
    diff: str
    scored: CaseList
    unscored: CaseList
    zero: CaseList
    perfect: CaseList
    fixed: CaseList
    broken: CaseList

    @property
    def is_compared_by_case(self) -> bool:
        return bool(self.row.paired or self.row.fixed or self.row.broken)


def iteration_of(state: RunState, row: IterationRow, evidence: Evidence) -> Iteration:
    name, passes, spread = (
        f"Iteration {row.iteration}",
        state.passes_of(row),
        row.score_distribution,
    )
    last = {"Last pass": passes[-1:]}
    scores = passes[-1].scores() if passes else {}
    worst_first = sorted(scores, key=lambda case: state.objective.gain(scores[case]))
    errors = [*passes[-1].app_errors, *passes[-1].scoring_errors] if passes else []
    best = state.evaluations.get(-1 if row.compared_with is None else row.compared_with)
    before = best.by_rubric.get(row.rubric, [])[: row.runs] if best else []
    sides = {"Before": before, "After": passes}
    change, rejudged = state.changes.get(row.iteration), state.judge_changes.get(row.iteration)

    def scoring(score: float, count: int) -> CaseList:
        ids = [case for case in worst_first if scores[case] == score]
        return evidence.add(f"{name}: cases that scored {score:g}", ids, last, count=count)

    return Iteration(
        row=row,
        decision=decision_in_words(row),
        score=None if row.decision == "no_change" else row.after_score,
        new_judge=new_judge_in_words(row.iteration, rejudged) if rejudged else "",
        best_judged_again=rejudged.after if rejudged else None,
        diff=change.diff if change else "",
        scored=evidence.add(
            f"{name}: scored cases, worst first", worst_first, last, count=row.scored or None
        ),
        unscored=evidence.add(f"{name}: unscored cases", errors, last, count=row.errors or None),
        zero=scoring(0, spread.zero if spread else 0),
        perfect=scoring(1, spread.perfect if spread else 0),
        fixed=evidence.add(f"{name}: cases fixed", row.fixed, sides),
        broken=evidence.add(f"{name}: cases broken", row.broken, sides),
    )
