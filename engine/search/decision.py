"""Keeping or discarding an iteration's change, and the row that records it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.case import Case, Objective
from llmobs_tui.engine.core.conversation import INSTRUCTIONS, is_chat, text_of
from llmobs_tui.engine.core.results import (
    DECISION_RULES,
    Basis,
    BoundResult,
    Decision,
    IterationRow,
)
from llmobs_tui.engine.core.stats import MIN_DELTA, beyond_noise, distribution_of
from llmobs_tui.engine.core.trial import Trial
from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.core.wording import (
    count_with_ids,
    decision_label,
    describe_breach,
    describe_fixed_crashes,
    format_difference,
    format_number,
)
from llmobs_tui.engine.evaluation.comparison import Comparison, compare, mean_delta
from llmobs_tui.engine.evaluation.evaluate import describe_errors, pass_with_too_many_errors
from llmobs_tui.engine.evaluation.gate import check_bounds
from llmobs_tui.engine.evaluation.results import metrics_with_usage
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.store.evaluation import Evaluation, pass_means
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_RUN_OF_WORDS = 5
_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt])")
# A phrase in more inputs than this is shared wording, such as a template, and no quotation.
_MOST_INPUTS = 2

Phrase = tuple[str, ...]


def baseline_row(run: Context, evaluation: Evaluation) -> IterationRow:
    row = _measured(run, evaluation, _new_row(run.state, "baseline"))
    reasoning = (
        f"Baseline: {format_number(row.after_score)} over 1 pass of the unchanged code, with "
        f"{row.scored:,} of {row.scored + row.errors:,} scored."
    )
    return row.replace(best_score=row.after_score, reasoning=reasoning)


def no_change_row(run: Context, why: str, *, was_tried: bool) -> IterationRow:
    """Carries the best score forward, and measures nothing."""
    row, best = _new_row(run.state, "no_change"), run.state.best_evaluation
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


def candidate_row(run: Context, candidate: Evaluation) -> IterationRow:
    """Upstream's keys on the spread of passes are all 0, since a version gets one pass."""
    state, best = run.state, run.state.best_evaluation
    if not pass_means(candidate.passes):
        errors = describe_errors(candidate.passes[0], candidate)
        return no_change_row(run, f"It got no score: {errors}", was_tried=True)
    row = _measured(run, candidate, _new_row(run.state, "no_change"))
    before = fmean(pass_means(best.passes))
    delta = fmean(row.run_means) - before
    cases = run.journal.view.cases().values()
    stack = next(s for s in state.stacks[state.iteration] if s.version == candidate.version)
    quoted = quoted_cases(stack.diff, cases_as_shown(run.journal.view, state.iteration))
    comparison = compare(best.passes, candidate.passes, cases, state.objective)
    if overrun := pass_with_too_many_errors(run, candidate):
        veto: str | None = f"it has too many errors: {describe_errors(overrun, candidate)}"
    else:
        veto = find_veto(comparison, delta, quoted, row.guardrails, state.objective)
    significant = beyond_noise(comparison.with_crashes or comparison.paired)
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
        quoted=quoted,
        audit_failure=veto,
    )
    target_cases = {case for each in _change_of(state) for case in each.target_cases}
    return row.replace(reasoning=_reasoning(row, comparison, target_cases))


def _change_of(state: RunState) -> list[Trial]:
    """The trials that a row describes: the stack, or the iteration's only trial even if dropped."""
    trials = state.trials_of(state.iteration)
    return [each for each in trials if each.outcome == "accepted" or len(trials) == 1]


def _new_row(state: RunState, decision: Literal["baseline", "no_change"]) -> IterationRow:
    trials = _change_of(state)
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
        runs=1,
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
    parts = [f"{decision_label(row)}."]
    if row.paired:
        parts.append(f"Provisional difference by case: {format_difference(row.paired)}.")
    parts.append(f"Fixed {count_with_ids(row.fixed)}; broke {count_with_ids(row.broken)}.")
    if row.target:
        hits = len(target_cases.intersection(row.fixed))
        parts.append(f"Aimed at {row.target}, and fixed {hits} of its {len(target_cases)}.")
        if row.fixed and not hits:
            parts.append("The gain lies outside its target, which is a warning sign.")
    if comparison.crashes_fixed:
        parts.append(describe_fixed_crashes(row.crashes_fixed, row.with_crashes))
    if comparison.newly_unscored:
        parts.append(f"New errors on {count_with_ids(comparison.newly_unscored)}.")
    if row.audit_failure:
        parts.append(f"Vetoed: {row.audit_failure}.")
    elif row.quoted and row.is_best:
        quotes = counted(len(row.quoted), "validation case")
        parts.append(f"It quotes {quotes}, and also gains on the others.")
    return " ".join(parts)


def find_veto(
    comparison: Comparison,
    delta: float,
    quoted: Collection[str],
    guardrails: Sequence[BoundResult],
    objective: Objective,
) -> str | None:
    """Why a gain cannot be trusted or accepted. `delta` is between the two plain means."""
    gains_by_case = objective.improves(mean_delta(comparison.pairs))
    gains_at_worst = objective.improves(mean_delta(comparison.worst_case))
    seems_to_gain = gains_by_case or objective.improves(delta)
    if comparison.newly_unscored and seems_to_gain and not gains_at_worst:
        lost = counted(len(comparison.newly_unscored), "case")
        return f"it newly leaves {lost} unscored, which could explain its gain"
    if not gains_by_case:
        return None
    if comparison.newly_cut_short and not gains_at_worst:
        endless = counted(len(comparison.newly_cut_short), "conversation")
        return f"its gain lies in {endless} that it no longer brings to an end"
    if comparison.simulator_faults and not objective.improves(
        mean_delta(comparison.with_simulator_faults)
    ):
        lost = counted(len(comparison.simulator_faults), "conversation")
        return f"the simulator failed in {lost}, which could explain its gain"
    if quoted and not objective.improves(_delta_unquoted(comparison, set(quoted), objective)):
        return (
            f"it quotes {counted(len(quoted), 'validation case')} and gains nothing on the others"
        )
    breaches = [describe_breach(result) for result in guardrails if not result.holds]
    return " and ".join(breaches) or None


def _delta_unquoted(comparison: Comparison, quoted: set[str], objective: Objective) -> float:
    """Changes quote failures, so those left stand for all of them, or harm would weigh too much."""
    pairs, total = comparison.worst_case, 0.0
    for fails in (True, False):
        alike = {c: pair for c, pair in pairs.items() if objective.fails(pair.before) == fails}
        total += len(alike) * mean_delta(alike, quoted)
    return total / len(pairs)


def decide(
    by_case_delta: float, significant: bool, veto: str | None, objective: Objective
) -> tuple[Decision, Basis]:
    """The decision and its basis. Significance only labels: it never blocks a keep."""
    if veto is not None:
        return "discarded", "audit_failed"
    if objective.improves(by_case_delta):
        return "kept", "significant" if significant else "within_noise"
    if significant and objective.improves(-by_case_delta):
        return "discarded", "regression"
    return "discarded", "within_noise"


def cases_as_shown(view: RunView, iteration: int) -> Iterator[Case]:
    """The log of each gains what users and tools said when the best version ran it again."""
    state = view.state
    best = state.evaluation_of(state.best_before(iteration)).passes[0]
    is_rerun = state.settings.conversation is not None
    for case in view.cases().values():
        output = view.output(best, case.id) if is_rerun else None
        if output and is_chat(output.trace):
            heard = [message for message in output.trace if message["role"] != "assistant"]
            yield replace(case, log=[*(case.log or ()), *heard])
        else:
            yield case


def quoted_cases(diff: str, cases: Iterable[Case]) -> list[str]:
    """Cases of which the added lines hold five words in a row, or a whole shorter text.

    One that only shares some words with a case that is quoted at twice the length is not quoted.
    """
    added = _phrases_in(_side(diff, "+")) - _phrases_in(_side(diff, "-"))
    vocabulary = {word for phrase in added for word in phrase}
    found: dict[Phrase, dict[str, list[str]]] = {}
    for case in cases:
        said = [text_of(each) for each in case.log or () if each["role"] not in INSTRUCTIONS]
        whole = [case.input, *said, *filter(None, [case.scenario])]
        for text in _texts(whole):
            words = _words(text)
            length = min(len(words), _RUN_OF_WORDS)
            if length and not vocabulary.isdisjoint(words):
                for phrase in added.intersection(_runs(words, length)):
                    found.setdefault(phrase, {}).setdefault(str(whole), []).append(case.id)
    quotations = [inputs for inputs in found.values() if len(inputs) <= _MOST_INPUTS]
    length_of = Counter(each for inputs in quotations for each in inputs)
    return sorted(
        {
            case
            for inputs in quotations
            for each, ids in inputs.items()
            if 2 * length_of[each] > max(map(length_of.__getitem__, inputs))
            for case in ids
        }
    )


def _side(diff: str, sign: str) -> str:
    lines = (line for line in diff.split("\n") if not line.startswith(sign * 3 + " "))
    text = "\n".join(line[1:] for line in lines if line.startswith(sign))
    # A table written as JSON or as source code spells some characters as escapes.
    return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else " ", text)


def _phrases_in(text: str) -> set[Phrase]:
    words = _words(text)
    return {phrase for length in range(1, _RUN_OF_WORDS + 1) for phrase in _runs(words, length)}


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _runs(words: list[str], length: int) -> Iterator[Phrase]:
    return zip(*(words[start:] for start in range(length)), strict=False)


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    else:
        yield str(value)
