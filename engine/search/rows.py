"""Turning evaluations into an iteration's row."""

from collections.abc import Collection
from statistics import fmean
from typing import Literal

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.results import DECISION_RULES, IterationRow
from llmobs_tui.engine.core.stats import MIN_DELTA, distribution_of, is_significant
from llmobs_tui.engine.core.trial import Trial
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.core.wording import (
    cases_in_words,
    crashes_in_words,
    decision_in_words,
    evidence_in_words,
    number_in_words,
)
from llmobs_tui.engine.evaluation.comparison import Comparison, compare, mean_delta
from llmobs_tui.engine.evaluation.evaluate import errors_in_words, pass_with_too_many_errors
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.decision import (
    check_bounds,
    decide,
    find_veto,
    metrics_with_usage,
)
from llmobs_tui.engine.store.evaluation import Evaluation, pass_means
from llmobs_tui.engine.store.state import RunState


def baseline_row(run: Context, evaluation: Evaluation) -> IterationRow:
    row = _measured(run, evaluation, _begun(run, "baseline"))
    reasoning = (
        f"Baseline: {number_in_words(row.after_score)} over 1 pass of the unchanged code, with "
        f"{row.scored:,} of {row.scored + row.errors:,} scored."
    )
    return row.replace(best_score=row.after_score, reasoning=reasoning)


def no_change_row(run: Context, why: str, *, was_tried: bool) -> IterationRow:
    """Carries the best score forward, and measures nothing."""
    row, best = _begun(run, "no_change"), run.state.best_evaluation
    score = fmean(pass_means(best.passes))
    return row.replace(
        sha=row.sha or best.version.sha,
        before_score=score,
        after_score=score,
        best_score=score,
        scoring_revision=best.opened.scoring_revision,
        error=None if was_tried else why,
        reasoning=f"No change. {why}",
    )


def candidate_row(
    run: Context, candidate: Evaluation, quoted: Collection[str] = ()
) -> IterationRow:
    state, best = run.state, run.state.best_evaluation
    row = _measured(run, candidate, _begun(run, "no_change"))
    before = fmean(pass_means(best.passes))
    delta = fmean(row.run_means) - before
    significant = is_significant(delta)
    cases = run.journal.view.cases().values()
    comparison = compare(best.passes, candidate.passes, cases, state.objective)
    if overrun := pass_with_too_many_errors(run, candidate):
        veto: str | None = f"it has too many errors: {errors_in_words(overrun, candidate)}"
    else:
        veto = find_veto(comparison, delta, quoted, row.guardrails, state.objective)
    decision, basis = decide(mean_delta(comparison.pairs), significant, veto, state.objective)
    row = row.replace(
        decision=decision,
        basis=basis,
        rules=DECISION_RULES,
        is_best=decision == "kept",
        before_score=before,
        best_score=row.after_score if decision == "kept" else before,
        best_stdev=0.0,
        delta=delta,
        se_diff=0.0,
        significant=significant,
        min_delta=MIN_DELTA,
        compared_with=best.number,
        paired=comparison.paired,
        with_crashes=comparison.with_crashes,
        crashes_fixed=comparison.crashes_fixed,
        fixed=comparison.fixed,
        broken=comparison.broken,
        quoted=list(quoted),
        audit_failure=veto,
    )
    target_cases = {case for each in _change_of(state) for case in each.target_cases}
    return row.replace(reasoning=_reasoning(row, comparison, target_cases))


def _change_of(state: RunState) -> list[Trial]:
    """The trials that a row describes: the stack, or the round's only trial even if dropped."""
    trials = state.trials_of(state.iteration)
    return [each for each in trials if each.outcome == "accepted" or len(trials) == 1]


def _begun(run: Context, decision: Literal["baseline", "no_change"]) -> IterationRow:
    state, trials = run.state, _change_of(run.state)
    targets = {each.target for each in trials}
    return IterationRow(
        iteration=state.iteration,
        decision=decision,
        basis=decision,
        time_start=state.started[state.iteration].time,
        time_end=clock.now(),
        target=targets.pop() if len(targets) == 1 else None,
        sha=trials[-1].sha if trials else None,
        change="\n".join(each.summary for each in trials),
        author=", ".join(dict.fromkeys(each.author for each in trials if each.author)) or None,
    )


def _measured(run: Context, evaluation: Evaluation, row: IterationRow) -> IterationRow:
    means, last = pass_means(evaluation.passes), evaluation.passes[-1]
    return row.replace(
        sha=evaluation.version.sha,
        evaluation=evaluation.number,
        scoring_revision=evaluation.opened.scoring_revision,
        runs=len(evaluation.passes),
        run_means=means,
        after_score=fmean(means),
        after_stdev=0.0,
        scored=last.scored,
        errors=last.errors,
        score_distribution=distribution_of(last.scores().values()),
        metrics=metrics_with_usage(run.config.metrics, evaluation.passes),
        guardrails=check_bounds(run.config.metrics, evaluation.passes),
    )


def _reasoning(row: IterationRow, comparison: Comparison, target_cases: set[str]) -> str:
    parts = [f"{decision_in_words(row)}."]
    if row.paired:
        parts.append(f"Provisional difference by case: {evidence_in_words(row.paired)}.")
    parts.append(f"Fixed {cases_in_words(row.fixed)}; broke {cases_in_words(row.broken)}.")
    if row.target:
        hits = len(target_cases.intersection(row.fixed))
        parts.append(f"Aimed at {row.target}, and fixed {hits} of its {len(target_cases)}.")
        if row.fixed and not hits:
            parts.append("The gain lies outside its target, which is a warning sign.")
    if comparison.crashes_fixed:
        parts.append(crashes_in_words(row.crashes_fixed, row.with_crashes))
    if comparison.newly_unscored:
        parts.append(f"New errors on {cases_in_words(comparison.newly_unscored)}.")
    if row.audit_failure:
        parts.append(f"Vetoed: {row.audit_failure}.")
    elif row.quoted and row.is_best:
        quotes = counted(len(row.quoted), "validation case")
        parts.append(f"It quotes {quotes}, and also gains on the others.")
    return " ".join(parts)
