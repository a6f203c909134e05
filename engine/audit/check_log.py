"""A run of ours against its own evidence: each recorded result is derived again from the scores."""

from collections.abc import Iterator
from statistics import fmean, pstdev

from pydantic import ValidationError

from llmobs_tui.engine.audit.check_noise import SOURCE, NoiseCheck
from llmobs_tui.engine.audit.differences import differences
from llmobs_tui.engine.audit.findings import Finding, error, some, warning
from llmobs_tui.engine.census.evidence import pass_of
from llmobs_tui.engine.config.experiment import Config, Guardrail
from llmobs_tui.engine.loop.comparison import Comparison, compare, mean_delta
from llmobs_tui.engine.loop.decision import audit_mechanism, decide
from llmobs_tui.engine.loop.ending import verdict_of
from llmobs_tui.engine.loop.guardrails import measure_guardrails
from llmobs_tui.engine.record import Record
from llmobs_tui.engine.runs.evaluation import run_means
from llmobs_tui.engine.runs.results import FinalResult, GuardrailResult, IterationRow
from llmobs_tui.engine.runs.state import CensusRound, RunState
from llmobs_tui.engine.runs.view import RunView
from llmobs_tui.engine.stats.distribution import distribution_of
from llmobs_tui.engine.stats.noise import run_level_test
from llmobs_tui.engine.stats.paired import paired_test
from llmobs_tui.engine.values import Json


class _Rules(Record):
    """Of the settings that a run cannot change, those that its rows rest on."""

    max_runs: int = Config.model_fields["max_runs"].default
    guardrails: list[Guardrail] = []


def check_log(view: RunView) -> Iterator[Finding]:
    state = view.state
    has_cases = len(view.cases()) == state.created.val_count
    if not has_cases:
        yield _lacks_cases("data.val.jsonl", len(view.cases()), state.created.val_count)
    try:
        yield from _check_rows(view, has_cases)
        for census in state.censuses:
            yield from _check_census(state, census)
        if state.final is not None:
            yield from _check_final(view, state.final)
    except LookupError:
        yield error("events.jsonl records a result whose evidence is not in it.")


def _lacks_cases(name: str, found: int, recorded: int) -> Finding:
    if not found:
        return warning(f"{name} is missing, so the versions cannot be compared again by case.")
    return error(f"{name} has {found:,} cases, but the run was made with {recorded:,}.")


def _check_rows(view: RunView, has_cases: bool) -> Iterator[Finding]:
    state = view.state
    if not (measured := [row for row in state.rows if row.evaluation is not None]):
        return
    try:
        rules = _Rules.model_validate(state.created.config)
    except ValidationError:
        yield error("events.jsonl has no readable max_runs or guardrails to check its rows by.")
        return
    noise = NoiseCheck(state, rules.max_runs)
    for row in measured:
        yield from _check_row(view, row, rules, noise, has_cases)
    yield from noise.check()


def _check_row(
    view: RunView, row: IterationRow, rules: _Rules, noise: NoiseCheck, has_cases: bool
) -> Iterator[Finding]:
    name, passes = f"events.jsonl, iteration {row.iteration}", view.state.passes_of(row)
    means = run_means(passes)
    if not means:
        yield error(f"{name} has a score, but no case was scored.")
        return
    spread = distribution_of(passes[-1].scores().values())
    guardrails = measure_guardrails(rules.guardrails, passes)
    derived: dict[str, Json] = {
        "runs": noise.calibration.runs,
        "guardrails": [each.model_dump() for each in guardrails],
        "run_means": means,
        "after_score": fmean(means),
        "after_stdev": pstdev(means),
        "scored": passes[-1].scored,
        "errors": passes[-1].errors,
        "score_distribution": spread and spread.model_dump(),
    }
    if row.iteration and has_cases:
        derived |= _compared(view, row, guardrails, noise)
    yield from differences(name, row.model_dump(mode="json"), derived, SOURCE)


def _compared(
    view: RunView, row: IterationRow, guardrails: list[GuardrailResult], noise: NoiseCheck
) -> dict[str, Json]:
    state, min_delta = view.state, noise.calibration.min_delta
    passes = state.passes_of(row)
    best = [each for each in state.kept if each.iteration < row.iteration][-1]
    before = state.passes_of(best.model_copy(update={"rubric": row.rubric, "runs": row.runs}))
    best_means = run_means(before)
    if not best_means:
        raise LookupError
    test = run_level_test(best_means, run_means(passes), min_delta)
    comparison = compare(before, passes, view.cases().values(), state.objective)
    # Too many errors also fail the audit, by a setting that may have been changed since.
    failure = row.audit_failure or audit_mechanism(
        comparison, test.delta, row.quoted, guardrails, state.objective
    )
    by_case = mean_delta(comparison.pairs)
    decision, basis = decide(by_case, test.significant, failure, state.objective)
    is_promoted = (decision, basis, row.iteration) == ("kept", "within_noise", noise.promoted)
    return test.model_dump() | {
        "compared_with": best.evaluation,
        "before_score": fmean(best_means),
        "best_stdev": pstdev(best_means),
        "paired": _paired(comparison),
        "fixed": comparison.fixed,
        "broken": comparison.broken,
        "min_delta": min_delta,
        "decision": decision,
        "is_best": decision == "kept",
        "best_score": fmean(run_means(passes) if decision == "kept" else best_means),
        "basis": "promoted" if is_promoted else basis,
    }


def _paired(comparison: Comparison) -> Json:
    pairs = list(comparison.pairs.values())
    return paired_test(pairs).model_dump(mode="json") if pairs else None


def _check_census(state: RunState, census: CensusRound) -> Iterator[Finding]:
    opened = census.opened
    name, failing = f"events.jsonl: the census of iteration {opened.iteration}", set(opened.failing)
    if evidence := pass_of(state, census):
        failed = {case for case, score in evidence.scores().items() if state.objective.fails(score)}
        if missed := failed - failing:
            yield error(f"{name} leaves out failing cases: {some(sorted(missed))}.")
        if passed := failing - failed - set(evidence.app_errors):
            yield error(f"{name} counts cases that did not fail: {some(sorted(passed))}.")
    if strays := [case for case in census.descriptions if case not in failing]:
        yield error(f"{name} describes cases that it does not count as failing: {some(strays)}.")
    members = (case for bucket in census.buckets for case in bucket.members)
    if strays := [case for case in members if case not in census.descriptions]:
        yield error(f"{name} groups cases with no description: {some(strays)}.")


def _check_final(view: RunView, final: FinalResult) -> Iterator[Finding]:
    state, cases = view.state, view.cases("test")
    derived: dict[str, Json] = {"verdict": "no_gain", "held_out": None}
    if final.held_out_evaluations is not None:
        if len(cases) != state.created.test_count:
            yield _lacks_cases("data.test.jsonl", len(cases), state.created.test_count)
            return
        before, after = (state.evaluations[each].passes for each in final.held_out_evaluations)
        comparison = compare(before, after, cases.values(), state.objective)
        derived = {
            "verdict": verdict_of(comparison, state.objective),
            "held_out": _paired(comparison),
            "held_out_fixed": comparison.fixed,
            "held_out_broken": comparison.broken,
        }
    if state.kept:
        best = state.kept[0] if derived["verdict"] == "no_gain" else state.kept[-1]
        derived |= {
            "baseline_score": state.kept[0].after_score,
            "best_score": best.after_score,
            "best_iteration": best.iteration,
        }
    stated = final.model_dump(mode="json")
    yield from differences("events.jsonl, the final result", stated, derived, SOURCE)
