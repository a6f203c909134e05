"""Aiming and probing a trial.

A trial runs on a few failing cases and, if it fixes any, on some that could get worse. It is
compared with each case's latest score: the best version's, updated by the round's probes.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from statistics import fmean, pstdev

from llmobs_tui.engine.core.buckets import Bucket, in_force
from llmobs_tui.engine.core.case import Objective, sample
from llmobs_tui.engine.core.results import Version
from llmobs_tui.engine.core.trial import DropCause, Findings, Trial
from llmobs_tui.engine.evaluation.comparison import worst_score
from llmobs_tui.engine.evaluation.evaluate import describe_errors, evaluate, resume_sample
from llmobs_tui.engine.evaluation.results import metric_means
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.search.budget import AIMED_CASES, FEWEST_OTHERS
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.store.evaluation import Evaluation, Pass
from llmobs_tui.engine.store.events import Purpose
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

# Up to this many quoted cases may be examples. More are a look-up table, which has to fix
# some case that it does not quote.
_MOST_EXAMPLES = 5
GAINS = Objective()  # for differences where more is better


class CaseScores:
    """Each validation case's latest score. They mix versions, so their mean is no score."""

    def __init__(
        self, version: Version, objective: Objective, best: Pass, since: Iterable[Evaluation] = ()
    ) -> None:
        """`since` are samples of the stack, oldest version first."""
        self.version = version  # that the next change starts from
        self.objective = objective
        self.best = best
        self._scores = dict(_results(best))
        self._newest: dict[str, Pass] = {}
        self._stale: set[str] = set()
        for evaluation in since:
            one = evaluation.passes[0]
            results = _results(one)
            if not self._newest:
                self._stale = set(self._scores)
            self._scores |= results
            self._newest |= dict.fromkeys(results, one)
            if evaluation.version.number == version.number:
                self._stale.difference_update(results)

    def stale(self, cases: Iterable[str]) -> list[str]:
        """Those that a trial of the stack may have changed unseen."""
        return [case for case in cases if case in self._stale]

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
    stack = [each for each in trials if each.outcome != "open" and each.findings.cause is None]
    if not stack:
        return CaseScores(best.version, state.objective, last_pass)
    versions = {trial.version for trial in stack}
    until = before.evaluations_seen if before else None
    since = [
        each
        for each in islice(state.evaluations.values(), stack[0].probes[0], until)
        if each.version.number in versions and each.opened.purpose in ("probe", "recheck")
    ]
    # A version's recheck may be logged after the next version's probes, which are still newer.
    since.sort(key=lambda each: each.version.number)
    return CaseScores(state.version_of(stack[-1]), state.objective, last_pass, since)


def _results(one: Pass) -> Mapping[str, float | None]:
    return _cached_results(one, one.scored, one.errors)


@lru_cache(maxsize=128)
def _cached_results(one: Pass, scored: int, errors: int) -> Mapping[str, float | None]:
    """Each trial reads a round's passes many times. The counts tell when one has changed."""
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

    Its members are those that still fail.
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
    # The proposer's choice counts for the attempt after the one in which it was made.
    suggested = {each.better_target for each in state.remarks if each.proposal == len(state.trials)}
    if better := [each for each in buckets.values() if each.tag in suggested]:
        return better[0]
    not_kept = {row.iteration for row in state.rows[1:] if row.decision != "kept"}
    missed = (t for t in state.trials if t.outcome == "dropped" or t.iteration in not_kept)
    misses = Counter(census.key_now(trial.target_key) for trial in missed)
    # Of equals, the largest, as they are in that order.
    return min(buckets.values(), key=lambda each: misses[each.key], default=None)


def failing_cases(run: Context, target_cases: Sequence[str] = ()) -> list[str]:
    """All of them, the target's first. A briefing and a probe both take theirs from the front."""
    view, now = run.journal.view, case_scores(run.state)
    labels, failing = OutputLabels(view).on(now.best), now.failing()
    failing -= {case for case, each in labels.items() if each.label == "pass"}
    if census := view.census():
        failing -= census.wrong_references | census.not_the_apps
        failing -= {case for each in census.buckets if each.not_apps_fault for case in each.members}
    # Each trial gets another order, or a case that nothing fixes would lead every briefing.
    seed = run.config.seed + sum(trial.outcome != "open" for trial in run.state.trials)
    first = failing.intersection(target_cases)
    return sample(first, len(first), seed) + sample(failing - first, len(failing), seed)


async def recheck_next_target(run: Context) -> None:
    """Run the stack on the failures that lead the next briefing, until they are known to fail.

    Otherwise a proposal may go to a fault that an earlier trial has fixed, and get the credit.
    """
    await resume_sample(run, "recheck", "probing")
    while True:
        target, now = choose_target(run.journal.view), case_scores(run.state)
        leading = failing_cases(run, target.members if target else ())[:AIMED_CASES]
        if not (stale := now.stale(leading)):
            return
        await evaluate_sample(run, now.version, stale, "recheck")


async def probe_trial(run: Context, others: int | None) -> Findings:
    """Probe the open trial. With `others` None it runs on every case, unless it loses first."""
    state = run.state
    if state.trials[-1].probes:
        await resume_sample(run, "probe", "probing")
        await resume_sample(run, "recheck", "probing")
    elif aimed := _aimed(run, state.trials[-1], takes_all=others is None):
        await evaluate_sample(run, state.version_of(state.trials[-1]), aimed, "probe")
    while True:
        trial = state.trials[-1]
        findings, before = findings_of(run.journal.view, trial), case_scores(state, trial)
        if not findings.cause and (due := _others(run, trial, others)):
            await evaluate_sample(run, state.version_of(trial), due, "probe")
        elif stale := before.stale([*findings.fixed, *findings.broken]):
            # A trial is blamed or credited only for what it changed itself.
            await evaluate_sample(run, before.version, stale, "recheck")
        else:
            return findings


async def evaluate_sample(
    run: Context, version: Version, ids: list[str], purpose: Purpose, phase: str = "probing"
) -> None:
    cases = run.journal.view.cases()
    await evaluate(run, version, [cases[case] for case in ids], purpose=purpose, phase=phase)


def _aimed(run: Context, trial: Trial, *, takes_all: bool) -> list[str]:
    looked_up = _looked_up(trial)
    failing = [case for case in failing_cases(run, trial.target_cases) if case not in looked_up]
    return failing if takes_all else failing[:AIMED_CASES]


def _others(run: Context, trial: Trial, most: int | None) -> list[str]:
    """Each batch is as large as all before it, so that a harmful trial is dropped cheaply."""
    before = case_scores(run.state, trial)
    aimed, *batches = (cases for cases, _ in probe_results(run.state, trial))
    seen = sum(map(len, batches))
    size = max(FEWEST_OTHERS, seen)
    return sample(
        before.at_risk().difference(aimed, *batches),
        size if most is None else min(size, most - seen),
        run.config.seed - trial.number,
    )


def _looked_up(trial: Trial) -> set[str]:
    return set(trial.quoted) if len(trial.quoted) > _MOST_EXAMPLES else set()


def findings_of(view: RunView, trial: Trial) -> Findings:
    """The result of the trial's probes so far. An audit derives it again with this."""
    before, results = case_scores(view.state, trial), list(probe_results(view.state, trial))
    worst = before.worst(*(each for _, each in results))
    gains: dict[str, float] = {}
    new_crashes = 0
    for cases, each in results:
        gains |= before.gains(each, cases, worst)
        new_crashes += sum(case not in before.pass_of(case).app_errors for case in each.app_errors)
    fixed = [case for case, gain in gains.items() if GAINS.improves(gain)]
    probes = (view.state.evaluations[number] for number in trial.probes)
    failed = next((each for each in probes if each.passes[0].errors), None)
    detail = f"It had errors: {describe_errors(failed.passes[0], failed)}" if failed else ""
    cause: DropCause | None = None
    if new_crashes > len(fixed):
        cause = "errors"
    elif not fixed:
        cause = "only_quoted" if _looked_up(trial) else "fixed_none"
    elif not GAINS.improves(math.fsum(gains.values()) + _noise_allowance(view, before, gains)):
        cause = "broke_more"
    elif breach := next(_breaches(view, trial, before), None):
        cause, detail = "breach", breach
    return Findings(
        cause=cause,
        probed=sum(len(cases) for cases, _ in results),
        fixed=fixed,
        broken=[case for case, gain in gains.items() if GAINS.improves(-gain)],
        detail=detail,
    )


def _noise_allowance(view: RunView, before: CaseScores, probed: Collection[str]) -> float:
    """How much the probed cases would lose by noise alone, going by the pilot.

    Half of all noise is losses, on cases that can get worse, and half is gains, on failing ones.
    """
    assert view.state.calibration is not None
    if not (step := view.state.calibration.mean_step):
        return 0.0
    losing, gaining = (
        len(cases.intersection(probed)) / max(1, len(cases))
        for cases in (before.at_risk(), before.failing())
    )
    return step * len(view.cases()) / 2 * max(0.0, losing - gaining)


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
