"""Aiming and probing a trial.

A trial runs on failures of its target and, if it fixes any, on cases that could get worse, until
its forecast is clear. It is compared with each case's latest score: the best version's, updated by
the iteration's probes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from statistics import fmean, pstdev

from llmobs_tui.engine.core.buckets import Bucket, in_force
from llmobs_tui.engine.core.case import Objective, sample
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.core.trial import DropCause, Findings, ProbeCounts, Trial
from llmobs_tui.engine.evaluation.comparison import worst_score
from llmobs_tui.engine.evaluation.evaluate import describe_errors, evaluate, resume_sample
from llmobs_tui.engine.evaluation.results import metric_means
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.search.budget import FEWEST_AIMED, MOST_AIMED, can_afford, work_of_trials
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.forecast import LEAST_BATCH, forecast
from llmobs_tui.engine.store.evaluation import Evaluation, Pass
from llmobs_tui.engine.store.events import Purpose
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

# Up to this many quoted cases may be examples. More are a look-up table, which has to fix
# some case that it does not quote.
_MOST_EXAMPLES = 5
_LEADING_CASES = 4  # of a briefing, that are known to fail still
_CASES_FOR_BOUNDS = 32  # one trial that breaks a bound gets its whole stack vetoed
GAINS = Objective()  # for differences where more is better


class CaseScores:
    """Each validation case's latest score. They mix versions, so their mean is no score."""

    def __init__(
        self,
        version: Version,
        objective: Objective,
        best: Pass,
        since: Iterable[Evaluation] = (),
        *,
        is_stack: bool = False,
    ) -> None:
        """`since` are the iteration's samples of the best and of its stack, oldest first."""
        self.version = version  # that the next change starts from
        self.objective = objective
        self.best = best
        self._scores = dict(_results(best))
        self._newest: dict[str, Pass] = {}
        self._stale = set(self._scores) if is_stack else set()
        self.rechecked: set[str] = set()
        for evaluation in since:
            one = evaluation.passes[0]
            results = _results(one)
            self._scores |= results
            self._newest |= dict.fromkeys(results, one)
            if evaluation.version.number == version.number:
                self._stale.difference_update(results)
                if evaluation.opened.purpose == "recheck":
                    self.rechecked.update(results)

    def stale(self, cases: Iterable[str]) -> list[str]:
        """Those that a trial of the stack may have changed unseen."""
        return [case for case in cases if case in self._stale]

    def passes(self, case: str) -> bool:
        return (score := self._scores.get(case)) is not None and not self.objective.fails(score)

    def pass_of(self, case: str) -> Pass:
        return self._newest.get(case, self.best)

    def failing(self) -> set[str]:
        """Crashing cases included."""
        unscored = (case for case, score in self._scores.items() if score is None)
        crashing = {case for case in unscored if case in self.pass_of(case).app_errors}
        return crashing | self._whose_score(self.objective.fails)

    def passing(self) -> set[str]:
        return self._whose_score(lambda score: not self.objective.fails(score))

    def at_risk(self) -> set[str]:
        """The cases that could get worse. With graded scores, some of them fail."""
        worst = self.worst()
        return self._whose_score(lambda score: self.objective.improves(score - worst))

    def worst(self, *others: Pass) -> float:
        further = (_results(each).values() for each in others)
        seen = set(self._scores.values()).union(*further)
        return worst_score({score for score in seen if score is not None}, self.objective)

    def _whose_score(self, holds: Callable[[float], bool]) -> set[str]:
        return {case for case, score in self._scores.items() if score is not None and holds(score)}

    def gains(self, after: Pass, cases: Iterable[str], worst: float) -> dict[str, float]:
        """By case, where more is better. An error counts as `worst`."""
        return {
            case: self.objective.gain(
                _or(after.score(case), worst) - _or(self._scores.get(case), worst)
            )
            for case in cases
            # A judge's error says nothing of what the app did before, and a simulator's nothing.
            if case not in self.pass_of(case).scoring_errors
            and not any(case in each.simulator_errors for each in (self.pass_of(case), after))
        }


def case_scores(state: RunState, before: Trial | None = None) -> CaseScores:
    """As things are now, or as they were when a trial began."""
    if before is None:
        best, trials = state.best_evaluation, state.trials_of(len(state.rows))
        last_pass = best.passes[-1]
    else:
        best = state.evaluation_of(state.best_before(before.iteration))
        trials = [each for each in state.trials_of(before.iteration) if each.number < before.number]
        last_pass = best.by_revision[before.scoring_revision][-1]
    stack = [state.version_of(each) for each in _stacked(trials)]
    versions = {each.number for each in (best.version, *stack)}
    probes = (number for each in (*trials, *filter(None, [before])) for number in each.probes)
    first, until = next(probes, len(state.evaluations)), before.evaluations_seen if before else None
    since = [
        each
        for each in islice(state.evaluations.values(), first, until)
        if each.version.number in versions and each.opened.purpose in ("probe", "recheck", "repeat")
    ]
    # A version's recheck may be logged after the next version's probes, which are still newer.
    since.sort(key=lambda each: each.version.number)
    tip = stack[-1] if stack else best.version
    return CaseScores(tip, state.objective, last_pass, since, is_stack=bool(stack))


def stack_tip(state: RunState) -> Version:
    """The version that the next change starts from."""
    stack = _stacked(state.trials_of(len(state.rows)))
    return state.version_of(stack[-1]) if stack else state.best


def _stacked(trials: Iterable[Trial]) -> list[Trial]:
    return [each for each in trials if each.outcome != "open" and each.findings.cause is None]


def _results(one: Pass) -> Mapping[str, float | None]:
    return _cached_results(one, one.scored, one.errors)


@lru_cache(maxsize=512)
def _cached_results(one: Pass, scored: int, errors: int) -> Mapping[str, float | None]:
    """Each trial reads an iteration's passes many times. The counts tell when one has changed."""
    unscored = [*one.app_errors, *one.scoring_errors, *one.simulator_errors]
    return {**one.scores(), **dict.fromkeys(unscored)}


def probe_results(state: RunState, trial: Trial) -> Iterator[tuple[list[str], Pass]]:
    for number in trial.probes:
        probe = state.evaluations[number]
        yield probe.opened.cases or [], probe.passes[0]


def _or(score: float | None, worst: float) -> float:
    return worst if score is None else score


def choose_target(view: RunView) -> Bucket | None:
    """A person's choice, else the proposer's, else the largest bucket with the fewest misses.

    Its members are those that still fail. Only a person can choose one that an open trial has.
    """
    census, state = view.census(), view.state
    if census is None:
        return None
    failing = case_scores(state).failing() - census.not_the_apps
    buckets = {
        bucket.key: bucket.model_copy(update={"members": members})
        for bucket in census.targets
        if not census.wrong_references.issuperset(
            members := [case for case in bucket.members if case in failing]
        )
    }
    edits_seen = state.trials[-1].edits_seen if state.trials else 0
    for edit in reversed(in_force(view.inbox.read().edits)):
        key = census.key_now(edit.bucket)
        if edit.action == "target" and edit.number > edits_seen and key in buckets:
            return buckets[key]
    for trial in state.open_trials:
        buckets.pop(census.key_now(trial.target_key) or "", None)
    # A change that no longer applied is asked for again.
    for key, trial in {census.key_now(each.target_key): each for each in state.trials}.items():
        if trial.cause == "outdated" and key in buckets:
            return buckets[key]
    # The proposer's choice counts for the attempt after the one in which it was made.
    suggested = {each.better_target for each in state.remarks if each.proposal == len(state.trials)}
    if better := [each for each in buckets.values() if each.tag in suggested]:
        return better[0]
    not_kept = {row.iteration for row in state.rows[1:] if row.decision != "kept"}
    missed = (t for t in state.trials if t.outcome == "dropped" or t.iteration in not_kept)
    misses = Counter(census.key_now(t.target_key) for t in missed if t.cause != "outdated")
    return min(buckets.values(), key=lambda b: (misses[b.key], -census.weight(b)), default=None)


def failing_cases(run: Context, target_cases: Sequence[str] = (), trial: int = 1) -> list[str]:
    """All of them, the target's first. A briefing and a probe both take theirs from the front."""
    view, now = run.journal.view, case_scores(run.state)
    labels, failing = OutputLabels(view).on(now.best), now.failing()
    failing -= {case for case, each in labels.items() if each.label == "pass"}
    if census := view.census():
        failing -= census.wrong_references | census.not_the_apps
        failing -= {case for each in census.buckets if each.not_apps_fault for case in each.members}
    # Each trial gets another order, or a case that nothing fixes would lead every briefing.
    seed = run.config.seed + trial - 1
    first = failing.intersection(target_cases)
    return sample(first, len(first), seed) + sample(failing - first, len(failing), seed)


async def recheck_next_target(run: Context) -> None:
    """Run the stack on the failures that lead the next briefing, until they are known to fail.

    Otherwise a proposal may go to a fault that an earlier trial has fixed, and get the credit.
    """
    await resume_sample(run, "recheck", "probing")
    while True:
        target, now = choose_target(run.journal.view), case_scores(run.state)
        failing = failing_cases(run, target.members if target else (), len(run.state.trials) + 1)
        if not (stale := now.stale(failing[:_LEADING_CASES])):
            return
        await evaluate_sample(run, now.version, stale, "recheck")


async def probe_trial(run: Context, number: int, *, on_every_failure: bool) -> Findings:
    state, trial = run.state, run.state.trial(number)
    version = state.version_of(trial)
    for purpose in ("probe", "recheck", "repeat") if trial.probes else ("recheck",):
        await resume_sample(run, purpose, "probing")
    while not state.trial(number).probes and (aimed := _aimed(run, trial, on_every_failure)):
        # Asking the stack now saves starting it again later. With noise it gains less.
        now = case_scores(state)
        if not _noise(state) and (stale := now.stale(aimed)):
            await evaluate_sample(run, now.version, stale, "recheck")
        else:
            await evaluate_sample(run, version, aimed, "probe")
    order = sample(cases := run.journal.view.cases(), len(cases), run.config.seed - number)
    while True:
        probe = Probe(run.journal.view, state.trial(number))
        findings = probe.findings()
        # Each change of version starts the app anew, so doubts wait until they would decide.
        if due := _next_batch(run, probe, findings, order):
            await evaluate_sample(run, version, due, "probe")
        elif due := probe.to_recheck():
            await evaluate_sample(run, probe.before.version, due, "recheck")
        elif due := probe.to_repeat():
            await evaluate_sample(run, version, due, "repeat")
        else:
            return findings


async def evaluate_sample(
    run: Context, version: Version, ids: list[str], purpose: Purpose, phase: str = "probing"
) -> None:
    cases = run.journal.view.cases()
    await evaluate(run, version, [cases[case] for case in ids], purpose=purpose, phase=phase)


def _aimed(run: Context, trial: Trial, on_every_failure: bool) -> list[str]:
    looked_up, failing = _looked_up(trial), failing_cases(run, trial.target_cases, trial.number)
    failing = [case for case in failing if case not in looked_up]
    if not can_afford(run, *work_of_trials(run, more=0)):
        return failing[:FEWEST_AIMED]
    inside = len(set(trial.target_cases or failing).intersection(failing))
    return failing if on_every_failure else failing[: min(MOST_AIMED, max(FEWEST_AIMED, inside))]


def _next_batch(run: Context, probe: "Probe", findings: Findings, order: list[str]) -> list[str]:
    """The probe for harm protects a stack. With one trial at a time, the whole pass decides."""
    expected, lanes = findings.forecast, run.config.concurrency
    assert expected is not None
    if run.config.rounds.trials == 1 or findings.cause not in (None, "broke_more"):
        return []
    has_bounds = findings.cause is None and any(each.is_bounded for each in run.config.metrics)
    is_clear = expected.is_clear and not (has_bounds and expected.tally.others < _CASES_FOR_BOUNDS)
    if is_clear or expected.tally.gain <= 0:
        return []
    # Every lane has a call, and a long probe takes larger steps.
    size = lanes * math.ceil(max(LEAST_BATCH, expected.tally.others / 4) / lanes)
    outputs, proposals = work_of_trials(run, more=0)
    if not can_afford(run, outputs + size, proposals):
        size = 0 if expected.tally.others else LEAST_BATCH
    return list(islice((c for c in order if c in probe.at_risk and c not in probe.after), size))


def _noise(state: RunState) -> float:
    """How far a score moves by chance on average, going by the pilot."""
    assert state.calibration is not None
    return state.calibration.mean_step or 0.0


def _looked_up(trial: Trial) -> set[str]:
    return set(trial.quoted) if len(trial.quoted) > _MOST_EXAMPLES else set()


class Probe:
    """A trial's results so far, beside those of the stack without it. It only reads the log."""

    def __init__(self, view: RunView, trial: Trial) -> None:
        state, results = view.state, list(probe_results(view.state, trial))
        self._view, self._trial, self._noise = view, trial, _noise(state)
        self.before = before = case_scores(state, trial)
        self.after = {case: each for cases, each in results for case in cases}
        self._aimed = results[0][0] if results else []
        self.at_risk = before.at_risk().difference(self._aimed)
        repeats = [state.evaluations[number] for number in trial.repeats]
        again = [(each.opened.cases or [], each.passes[0]) for each in repeats]
        self._repeated = {case for cases, _ in again for case in cases}
        worst = before.worst(*(each for _, each in (*results, *again)))
        self._gains: dict[str, float] = {}
        for cases, each in (*results, *again):
            for case, gain in before.gains(each, cases, worst).items():
                if gain > self._gains.get(case, -math.inf):
                    self._gains[case], self.after[case] = gain, each
        self._fixed = [case for case, gain in self._gains.items() if GAINS.improves(gain)]
        self._broken = [case for case, gain in self._gains.items() if GAINS.improves(-gain)]

    def to_recheck(self) -> list[str]:
        """A trial is blamed or credited only for what it changed itself."""
        doubted = [case for case in self._maybe_noise() if case not in self.before.rechecked]
        return sorted({*self.before.stale([*self._fixed, *self._broken]), *doubted})

    def to_repeat(self) -> list[str]:
        return [case for case in self._maybe_noise() if case not in self._repeated]

    def _maybe_noise(self) -> list[str]:
        """In a noisy app, a case that passed has to fail twice to count as broken."""

        def fails(case: str) -> bool:
            score = self.after[case].score(case)
            return score is None or self.before.objective.fails(score)

        return [c for c in self._broken if self._noise and self.before.passes(c) and fails(c)]

    def findings(self) -> Findings:
        """An audit derives them again with this."""
        view, trial, before = self._view, self._trial, self.before
        earlier = (each.findings.forecast for each in view.state.trials[: trial.number - 1])
        expected = forecast(self._tally(), [each for each in earlier if each])
        new_crashes = sum(
            case in each.app_errors and case not in before.pass_of(case).app_errors
            for case, each in self.after.items()
        )
        probes = (view.state.evaluations[number] for number in trial.probes)
        failed = next((each for each in probes if each.passes[0].errors), None)
        detail = f"It had errors: {describe_errors(failed.passes[0], failed)}" if failed else ""
        cause: DropCause | None = None
        if new_crashes > len(self._fixed):
            cause = "errors"
        elif not self._fixed:
            cause = "only_quoted" if _looked_up(trial) else "fixed_none"
        elif not GAINS.improves(expected.net):
            cause = "broke_more"
        elif breach := next(_breaches(view, trial, before), None):
            cause, detail = "breach", breach
        return Findings(
            cause=cause,
            probed=len(self.after),
            fixed=self._fixed,
            broken=self._broken,
            forecast=expected,
            detail=detail,
        )

    def _tally(self) -> ProbeCounts:
        trial, moved = self._trial, [*self._fixed, *self._broken]
        step = fmean(abs(self._gains[case]) for case in moved) if moved else 1.0
        gains = {case: gain / step for case, gain in self._gains.items()}
        aimed = {case: gains.pop(case) for case in self._aimed if case in gains}
        # The target's cases stand for all of it, except those that the change quotes.
        inside = set(trial.target_cases or aimed).intersection(aimed)
        drawn = [aimed[case] for case in inside.difference(trial.quoted)]
        failing = self.before.failing().union(aimed)
        size = min(trial.target_size, len(failing))
        if trial.target_cases:  # the stack may have fixed some since the trial began
            size *= fmean(case in failing for case in trial.target_cases)
        unseen = max(0.0, size - len(inside))
        gain = math.fsum(aimed.values()) + (unseen * fmean(drawn) if drawn else 0.0)
        # A case that turned out not to be at risk says nothing of those that are.
        others = [each for case, each in gains.items() if case in self.at_risk]
        unrun = len(self.at_risk.difference(self.after))
        net = math.fsum(others)
        if net > 0:  # graded scores can also rise there
            gain = max(gain, math.fsum(aimed.values()) + net * (1 + unrun / len(others)))
        # Up to a quarter of what noise moves looks broken even twice, and is forgiven.
        lost = max(0.0, -net - len(others) * self._noise / step / 4)
        return ProbeCounts(
            gain=gain,
            failures=len(aimed),
            lost=lost,
            others=len(others),
            at_risk=len(others) + unrun,
        )


def _breaches(view: RunView, trial: Trial, before: CaseScores) -> Iterator[str]:
    """Bounds that the best holds, and that this trial would clearly break for its whole stack."""
    bounded = [each for each in view.state.settings.metrics if each.is_bounded]
    # The first probe is left out: a change is meant to move those cases, so they are not typical.
    _, *results = probe_results(view.state, trial)
    for metric, mean in zip(bounded, metric_means(bounded, [before.best]), strict=True):
        shifts = [
            now - was
            for cases, each in results
            for case in cases
            if (now := view.attempt(each, case).metric(metric)) is not None
            and (was := view.attempt(before.best, case).metric(metric)) is not None
        ]
        if mean.value is None or metric.excess(mean.value) or len(shifts) < 2:
            continue
        margin = 2 * pstdev(shifts) / math.sqrt(len(shifts) - 1)
        if metric.excess(mean.value + fmean(shifts)) > margin:
            yield (
                f"On {len(shifts)} cases it moved {metric.name} by {fmean(shifts):+.4g} on "
                f"average, from the best version's {mean.value:.4g}."
            )
