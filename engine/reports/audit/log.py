"""A run of ours against its own evidence: each recorded result is derived again from the scores."""

from collections.abc import Iterator
from statistics import fmean, pstdev

from llmobs_tui.engine.core.results import (
    DECISION_RULES,
    VERDICT_RULES,
    BoundResult,
    FinalResult,
    Finding,
    IterationRow,
    error,
    some,
    warning,
)
from llmobs_tui.engine.core.stats import (
    PILOT_PASSES,
    Calibration,
    Paired,
    PassLevelTest,
    calibrate,
    calibrate_on_repeats,
    distribution_of,
    pass_level_test,
)
from llmobs_tui.engine.core.trial import Trial
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.core.wording import movement_in_words
from llmobs_tui.engine.evaluation.comparison import compare, mean_delta
from llmobs_tui.engine.reports.audit.differences import differences
from llmobs_tui.engine.search.decision import (
    check_bounds,
    decide,
    find_veto,
    metrics_with_usage,
)
from llmobs_tui.engine.search.probing import findings_of
from llmobs_tui.engine.search.quoting import quoted_cases
from llmobs_tui.engine.search.tracing import HarmTrace
from llmobs_tui.engine.search.verdict import held_out_result
from llmobs_tui.engine.store.census import CensusRound
from llmobs_tui.engine.store.evaluation import Pass, pass_means
from llmobs_tui.engine.store.kinds import StoredSettings
from llmobs_tui.engine.store.state import RunState, pass_of
from llmobs_tui.engine.store.view import RunView

_SOURCE = "the recorded scores give"
_AS_STORED = "was made under older rules. It is shown as stored, and not derived again."
_WITHOUT_RESULTS = ("no_proposal", "declined", "unusable", "repeat", "budget")


def check_trials(view: RunView) -> Iterator[Finding]:
    """Raises `LookupError` where the log lacks the evidence."""
    for trial in view.state.trials:
        if trial.outcome != "open" and trial.findings.cause not in _WITHOUT_RESULTS:
            yield from _check_probes(view, trial)
    for iteration in view.state.stacks:
        yield from _check_stacks(view, iteration)


def _check_probes(view: RunView, trial: Trial) -> Iterator[Finding]:
    name, diff = f"events.jsonl, trial {trial.number}", view.state.trial_changes[trial.number].diff
    stated = trial.findings.model_dump() | {"quoted": trial.quoted}
    derived = findings_of(view, trial).model_dump(exclude={"detail"})
    derived["quoted"] = quoted_cases(diff, view.cases().values())
    yield from differences(name, stated, derived, _SOURCE)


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


SOURCE = "the recorded scores give"
_FROM_TEST_SCORES = {
    "verdict",
    *(name for name in FinalResult.model_fields if name.startswith("held_out")),
} - {"held_out_openings"}


class NoiseCheck:
    """Raises `LookupError` where the log lacks the passes."""

    def __init__(self, state: RunState, max_runs: int) -> None:
        self._state = state
        self._max_runs = max_runs
        self.calibration = self._calibrate()

    def check(self) -> Iterator[Finding]:
        state, name = self._state, "events.jsonl, the calibration"
        if state.calibration is None:
            yield error("events.jsonl has a scored iteration, but no calibration.")
        else:
            stated, derived = state.calibration.model_dump(), self.calibration.model_dump()
            yield from differences(name, stated, derived, SOURCE)
        if state.confirmed is not None:
            confirmed = {
                "iteration": state.best_row.iteration,
                "test": self._confirmation().model_dump(),
                "promoted": self.promoted is not None,
            }
            name = "events.jsonl, the confirmation"
            yield from differences(name, state.confirmed.model_dump(), confirmed, SOURCE)

    @property
    def promoted(self) -> int | None:
        """The iteration whose further passes bear its gain out."""
        if self._state.confirmed is None:
            return None
        test = self._confirmation()
        holds = test.significant and self._state.objective.improves(test.delta)
        return self._state.best_row.iteration if holds else None

    def _calibrate(self) -> Calibration:
        baseline = self._state.find_evaluation(self._state.versions[0])
        passes = baseline.by_revision[self._state.pilot_revision] if baseline else []
        if pass_means(passes):
            return self._calibrate_on_repeats(passes[0])
        count = 1 if self._state.settings.single_pass else PILOT_PASSES
        return calibrate(_means(passes, count), self._max_runs)

    def _calibrate_on_repeats(self, baseline: Pass) -> Calibration:
        state = self._state
        pilot = state.find_evaluation(state.versions[0], purpose="pilot")
        repeats = pilot.passes[0].scores() if pilot else {}
        derived = calibrate_on_repeats(baseline.scores(), repeats, self._max_runs)
        # A budget, which may have been changed since, can leave the final test fewer passes.
        stated = state.calibration.final_runs if state.calibration else derived.final_runs
        return derived.replace(test_runs=min(stated, derived.final_runs))

    def _confirmation(self) -> PassLevelTest:
        state, count = self._state, self.calibration.runs + self._max_runs
        before, after = (
            _means(state.evaluation_of(state.kept[at]).passes, count) for at in (-2, -1)
        )
        return pass_level_test(before, after, self.calibration.min_delta)


def check_log(view: RunView, settings: StoredSettings) -> Iterator[Finding]:
    state = view.state
    has_cases = len(view.cases()) == state.created.val_count
    if not has_cases:
        yield _lacks_cases("data.val.jsonl", len(view.cases()), state.created.val_count)
    if state.has_scorecard and has_cases:
        yield from _check_scorecard(view)
    try:
        yield from _check_rows(view, settings, has_cases)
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


def _check_rows(view: RunView, settings: StoredSettings, has_cases: bool) -> Iterator[Finding]:
    state = view.state
    if not (measured := [row for row in state.rows if row.evaluation is not None]):
        return
    if _began_earlier(state):
        calibration = state.calibration
    else:
        noise = NoiseCheck(state, settings.max_runs)
        calibration = noise.calibration
        yield from noise.check()
    if calibration is None:
        raise LookupError
    older = [
        row.iteration
        for row in measured[1:]
        if row.rules != DECISION_RULES and _began_earlier(state)
    ]
    if older:
        yield warning(f"The decision of iteration {some(older)} {_AS_STORED}")
    for row in measured:
        yield from _check_row(
            view, row, settings, calibration, has_cases and row.iteration not in older
        )


def _began_earlier(state: RunState) -> bool:
    return state.created.rules < DECISION_RULES


def _check_row(
    view: RunView, row: IterationRow, settings: StoredSettings, noise: Calibration, has_cases: bool
) -> Iterator[Finding]:
    name, passes = f"events.jsonl, iteration {row.iteration}", view.state.passes_of(row)
    means = pass_means(passes)
    if not means:
        yield error(f"{name} has a score, but no case was scored.")
        return
    spread = distribution_of(passes[-1].scores().values())
    guardrails = check_bounds(settings.metrics, passes)
    derived: dict[str, Json] = {
        "guardrails": [each.model_dump() for each in guardrails],
        "runs": noise.runs,
        "run_means": means,
        "after_score": fmean(means),
        "after_stdev": pstdev(means),
        "scored": passes[-1].scored,
        "errors": passes[-1].errors,
        "score_distribution": spread and spread.model_dump(),
    }
    if row.metrics:
        derived["metrics"] = [m.model_dump() for m in metrics_with_usage(settings.metrics, passes)]
    if row.iteration and has_cases:
        derived |= _compared(view, row, guardrails, noise)
    yield from differences(name, row.model_dump(mode="json"), derived, SOURCE)


def _compared(
    view: RunView, row: IterationRow, guardrails: list[BoundResult], noise: Calibration
) -> dict[str, Json]:
    state, min_delta = view.state, noise.min_delta
    passes = state.passes_of(row)
    best = state.best_before(row.iteration)
    before = state.passes_of(best.replace(scoring_revision=row.scoring_revision, runs=row.runs))
    best_means = pass_means(before)
    if not best_means:
        raise LookupError
    test = pass_level_test(best_means, pass_means(passes), min_delta)
    comparison = compare(before, passes, view.cases().values(), state.objective)
    # Too many errors are also a veto, by a setting that may have been changed since.
    failure = row.audit_failure or find_veto(
        comparison, test.delta, row.quoted, guardrails, state.objective
    )
    by_case = mean_delta(comparison.pairs)
    decision, basis = decide(by_case, test.significant, failure, state.objective)
    is_promoted = (
        basis == "within_noise"
        and state.confirmed
        and state.confirmed.promoted
        and state.confirmed.iteration == row.iteration
    )
    return test.model_dump() | {
        "compared_with": best.evaluation,
        "before_score": fmean(best_means),
        "best_stdev": pstdev(best_means),
        "paired": _dumped(comparison.paired),
        "with_crashes": _dumped(comparison.with_crashes),
        "fixed": comparison.fixed,
        "broken": comparison.broken,
        "min_delta": min_delta,
        "decision": decision,
        "is_best": decision == "kept",
        "best_score": fmean(pass_means(passes) if decision == "kept" else best_means),
        "basis": "promoted" if is_promoted else basis,
    }


def _dumped(paired: Paired | None) -> Json:
    return paired and paired.model_dump(mode="json")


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
    if final.rules != VERDICT_RULES and _began_earlier(state):
        yield warning(f"The verdict {_AS_STORED}")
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
    yield from differences("events.jsonl, the final result", stated, derived, SOURCE)


def _means(passes: list[Pass], count: int) -> list[float]:
    if len(passes) < count or not (means := pass_means(passes[:count])):
        raise LookupError
    return means


def _check_stated_scores(final: FinalResult) -> Iterator[Finding]:
    if final.held_out and (went := movement_in_words(final.held_out)) not in final.reasoning:
        yield error(f"The verdict's words do not give its scores, which went {went}.")
