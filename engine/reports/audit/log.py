"""A run of ours against its own evidence: each recorded result is derived again from the scores."""

import math
from collections.abc import Iterator
from statistics import fmean, pstdev

from llmobs_tui.engine.core.results import (
    DECISION_RULES,
    VERDICT_RULES,
    FinalResult,
    Finding,
    IterationRow,
    error,
    some,
    warning,
)
from llmobs_tui.engine.core.stats import (
    MIN_DELTA,
    beyond_noise,
    calibrate_on_repeats,
    distribution_of,
)
from llmobs_tui.engine.core.trial import Trial
from llmobs_tui.engine.core.values import Json, Record, as_text, shorten
from llmobs_tui.engine.core.wording import format_movement
from llmobs_tui.engine.evaluation.comparison import compare, mean_delta
from llmobs_tui.engine.evaluation.gate import check_bounds
from llmobs_tui.engine.evaluation.results import metrics_with_usage
from llmobs_tui.engine.search.decision import cases_as_shown, decide, find_veto, quoted_cases
from llmobs_tui.engine.search.probing import Probe
from llmobs_tui.engine.search.rounds import HarmTrace
from llmobs_tui.engine.search.verdict import held_out_result
from llmobs_tui.engine.store.census import CensusRound
from llmobs_tui.engine.store.evaluation import Pass, pass_means
from llmobs_tui.engine.store.state import RunState, pass_of
from llmobs_tui.engine.store.view import RunView

_SHOWN_AT_MOST = 10


def differences(name: str, stated: Json, derived: Json, source: str) -> Iterator[Finding]:
    """Keys that only `stated` has are left alone: a later version may have written them."""
    missing: list[str] = []
    found = list(_walk("", stated, derived, missing))
    for key, ours, theirs in found[:_SHOWN_AT_MOST]:
        yield error(f"{name}: {key} is {ours}, but {source} {theirs}.")
    if rest := found[_SHOWN_AT_MOST:]:
        yield error(f"{name} also differs in {some(key for key, _, _ in rest)}.")
    if missing:
        yield warning(f"{name} lacks {some(missing)}.")


def _walk(key: str, stated: Json, derived: Json, missing: list[str]) -> Iterator[tuple[str, ...]]:
    if stated == derived:
        return
    if isinstance(stated, dict) and isinstance(derived, dict):
        for name, value in derived.items():
            inner = f"{key}.{name}" if key else name
            if name in stated:
                yield from _walk(inner, stated[name], value, missing)
            elif value not in (None, [], ""):
                missing.append(inner)
    elif isinstance(stated, list) and isinstance(derived, list | tuple):
        if len(stated) != len(derived):
            yield f"the length of {key}", str(len(stated)), str(len(derived))
        else:
            for index, pair in enumerate(zip(stated, derived, strict=True)):
                yield from _walk(f"{key}[{index}]", *pair, missing)
    elif not _are_close(stated, derived):
        yield key or "the content", _brief(stated), _brief(derived)


def _are_close(stated: Json, derived: Json) -> bool:
    """Another machine's floating point may differ in the last places."""
    are_floats = isinstance(stated, float) and isinstance(derived, float)
    return are_floats and math.isclose(stated, derived, rel_tol=1e-9, abs_tol=1e-9)


def _brief(value: Json) -> str:
    return f"{value:.10g}" if isinstance(value, float) else shorten(as_text(value), 60)


_SOURCE = "the recorded scores give"
_AS_STORED = "Decided under older rules, so shown as stored and not derived again"
_WITHOUT_RESULTS = ("no_proposal", "declined", "unusable", "repeat", "budget", "outdated")


def check_trials(view: RunView) -> Iterator[Finding]:
    """Raises `LookupError` where the log lacks the evidence."""
    if older := [each.number for each in view.state.trials if _has_older_probe(view.state, each)]:
        yield warning(f"{_AS_STORED}: {some(f'trial {each}' for each in older)}.")
    for trial in view.state.trials:
        if trial.outcome != "open" and trial.findings.cause not in _WITHOUT_RESULTS:
            yield from _check_probes(view, trial)
    for iteration in view.state.stacks:
        yield from _check_stacks(view, iteration)


def _check_probes(view: RunView, trial: Trial) -> Iterator[Finding]:
    name, diff = f"events.jsonl, trial {trial.number}", view.state.trial_changes[trial.number].diff
    stated = trial.findings.model_dump() | {"quoted": trial.quoted}
    undecidable = {"cause", "forecast"} if _has_older_probe(view.state, trial) else set()
    derived = Probe(view, trial).findings().model_dump(exclude={"detail", *undecidable})
    if not _is_older(view.state, None, DECISION_RULES):
        derived["quoted"] = quoted_cases(diff, cases_as_shown(view, trial.iteration))
    yield from differences(name, stated, derived, _SOURCE)


def _has_older_probe(state: RunState, trial: Trial) -> bool:
    """Its counts can be derived again, but not what was made of them."""
    is_probed = trial.findings.probed > 0
    return is_probed and trial.findings.forecast is None and _is_older(state, None, DECISION_RULES)


def _check_stacks(view: RunView, iteration: int) -> Iterator[Finding]:
    state, name = view.state, f"events.jsonl, iteration {iteration}"
    stacks, trials = state.stacks[iteration], state.trials_of(iteration)
    if stacks[0].trials != [each.number for each in trials if each.findings.cause is None]:
        yield error(f"{name}: its stack is not the trials that passed their probes.")
    if stacks[-1].trials != [each.number for each in trials if each.outcome == "accepted"]:
        yield error(f"{name}: its last stack leaves out a trial with no cause.")
    row = next((row for row in state.rows if row.iteration == iteration), None)
    if (
        row
        and row.evaluation is not None
        and state.evaluation_of(row).version != stacks[-1].version
    ):
        yield error(f"{name}: its score is of another version than its stack.")
    harmful = set()
    if traced := state.traces.get(iteration):
        if (scoring := state.find_evaluation(stacks[0].version)) is None:
            raise LookupError
        effects = HarmTrace(view, iteration, scoring).effects()
        stated, derived = ([e.model_dump() for e in each] for each in (traced.effects, effects))
        yield from differences(f"{name}, the trace", stated, derived, _SOURCE)
        harmful = {each.trial for each in effects if each.net < 0}
    for trial in trials:
        if trial.cause == "traced" and trial.number not in harmful:
            yield error(f"{name} drops trial {trial.number}, to which no harm was traced.")


_FROM_TEST_SCORES = {
    "verdict",
    *(name for name in FinalResult.model_fields if name.startswith("held_out")),
} - {"held_out_openings"}


def check_log(view: RunView) -> Iterator[Finding]:
    state = view.state
    has_cases = len(view.cases()) == state.created.val_count
    if not has_cases:
        yield _lacks_cases("data.val.jsonl", len(view.cases()), state.created.val_count)
    if state.has_scorecard and has_cases:
        yield from _check_scorecard(view)
    try:
        yield from _check_rows(view, has_cases)
        if has_cases:
            yield from check_trials(view)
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


def _check_scorecard(view: RunView) -> Iterator[Finding]:
    """It records no figure, only that it is complete. So its evidence must be whole."""
    state, cases = view.state, view.cases()
    if strays := [case for case in state.slots if case not in cases]:
        yield error(f"events.jsonl has results of cases that data.val.jsonl lacks: {some(strays)}.")
    for version in state.versions:
        name, evaluation = version.name or version.sha[:10], state.find_evaluation(version)
        passes = evaluation.passes if evaluation else []
        lacking = [c for c in cases if not (passes and all(p.is_finished(c) for p in passes))]
        if lacking and state.status == "completed":
            yield error(f"events.jsonl is completed, but {name} has no result for {some(lacking)}.")
        if bare := [c for p in passes for c in p.scores() if p.output_at(c) is None]:
            yield error(f"events.jsonl has scores of {name} without an output: {some(bare)}.")
        if any(p.scored > len(p.scores()) for p in passes):
            yield error(f"events.jsonl scores a case of {name} twice in one pass.")


def _is_older(state: RunState, rules: int | None, current: int) -> bool:
    """A run that began under today's rules has no excuse."""
    return rules != current and state.created.rules < DECISION_RULES


def _check_rows(view: RunView, has_cases: bool) -> Iterator[Finding]:
    state = view.state
    measured = [row for row in state.rows if row.evaluation is not None]
    older = [row.iteration for row in measured[1:] if _is_older(state, row.rules, DECISION_RULES)]
    if older:
        yield warning(f"{_AS_STORED}: {some(f'iteration {each}' for each in older)}.")
    for row in measured:
        name, passes = f"events.jsonl, iteration {row.iteration}", state.passes_of(row)
        if not pass_means(passes):
            yield error(f"{name} has a score, but no case was scored.")
            continue
        derived = _measured(state, row, passes)
        if row.iteration and has_cases and row.iteration not in older:
            derived |= _compared(view, row, passes)
        yield from differences(name, row.model_dump(mode="json"), derived, _SOURCE)
    if measured and state.created.rules == DECISION_RULES:
        yield from _check_calibration(state)


def _check_calibration(state: RunState) -> Iterator[Finding]:
    if state.calibration is None:
        yield error("events.jsonl has a scored iteration, but no calibration.")
        return
    baseline = state.evaluation_of(state.rows[0]).by_revision[state.pilot_revision][0]
    pilot = state.find_evaluation(state.versions[0], purpose="pilot")
    repeats = pilot.passes[0].scores() if pilot else {}
    derived = calibrate_on_repeats(baseline.scores(), repeats, state.settings.max_runs)
    # A budget, which may have been changed since, can leave the final test fewer passes.
    derived = derived.replace(test_runs=min(state.calibration.final_runs, derived.final_runs))
    name, stated = "events.jsonl, the calibration", state.calibration.model_dump()
    yield from differences(name, stated, derived.model_dump(), _SOURCE)


def _measured(state: RunState, row: IterationRow, passes: list[Pass]) -> dict[str, Json]:
    means, metrics = pass_means(passes), state.settings.metrics
    derived = {
        "runs": len(passes),
        "run_means": means,
        "after_score": fmean(means),
        "after_stdev": pstdev(means),
        "scored": passes[-1].scored,
        "errors": passes[-1].errors,
        "score_distribution": _dumped(distribution_of(passes[-1].scores().values())),
    }
    if not _is_older(state, row.rules, DECISION_RULES):
        derived["guardrails"] = [each.model_dump() for each in check_bounds(metrics, passes)]
    if row.metrics:
        derived["metrics"] = [each.model_dump() for each in metrics_with_usage(metrics, passes)]
    return derived


def _compared(view: RunView, row: IterationRow, passes: list[Pass]) -> dict[str, Json]:
    state, best = view.state, view.state.best_before(row.iteration)
    best_passes = state.passes_of(best.replace(scoring_revision=row.scoring_revision))
    before, after = pass_means(best_passes)[0], pass_means(passes)[0]
    comparison = compare(best_passes, passes, view.cases().values(), state.objective)
    bounds = check_bounds(state.settings.metrics, passes)
    # Too many errors are also a veto, by a setting that may have been changed since.
    veto = row.audit_failure or find_veto(
        comparison, after - before, row.quoted, bounds, state.objective
    )
    significant = beyond_noise(comparison.with_crashes or comparison.paired)
    decision, basis = decide(mean_delta(comparison.pairs), significant, veto, state.objective)
    return {
        "compared_with": best.evaluation,
        "before_score": before,
        "delta": after - before,
        "min_delta": MIN_DELTA,
        "significant": significant,
        "best_stdev": 0.0,
        "se_diff": 0.0,
        "t_stat": None,
        "paired": _dumped(comparison.paired),
        "with_crashes": _dumped(comparison.with_crashes),
        "fixed": comparison.fixed,
        "broken": comparison.broken,
        "decision": decision,
        "basis": basis,
        "is_best": decision == "kept",
        "best_score": after if decision == "kept" else before,
    }


def _dumped(record: Record | None) -> Json:
    return record and record.model_dump(mode="json")


def _check_census(state: RunState, census: CensusRound) -> Iterator[Finding]:
    opened = census.opened
    name, failing = f"events.jsonl: the census of iteration {opened.iteration}", set(opened.failing)
    if evidence := pass_of(state, census):
        failed = {case for case, score in evidence.scores().items() if state.objective.fails(score)}
        failed -= opened.labels.keys()
        failed |= {case for case, used in opened.labels.items() if used.label == "fail"}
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
    if _is_older(state, final.rules, VERDICT_RULES):
        yield warning(f"{_AS_STORED}: the verdict.")
        return
    derived: dict[str, Json] = {"verdict": "no_gain", "held_out": None}
    if final.held_out_evaluations is not None:
        if len(cases) != state.created.test_count:
            yield _lacks_cases("data.test.jsonl", len(cases), state.created.test_count)
            return
        before, after = (state.evaluations[each] for each in final.held_out_evaluations)
        result = held_out_result(state, before, after, cases.values())
        derived = result.model_dump(mode="json", include=_FROM_TEST_SCORES)
        yield from _check_stated_scores(final)
    if state.kept:
        best = state.kept[0] if derived["verdict"] == "no_gain" else state.best_row
        derived |= {
            "baseline_score": state.kept[0].after_score,
            "best_score": best.after_score,
            "best_iteration": best.iteration,
        }
    stated = final.model_dump(mode="json")
    yield from differences("events.jsonl, the final result", stated, derived, _SOURCE)


def _check_stated_scores(final: FinalResult) -> Iterator[Finding]:
    if final.held_out and (went := format_movement(final.held_out)) not in final.reasoning:
        yield error(f"The verdict's words do not give its scores, which went {went}.")
