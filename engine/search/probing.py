"""Probing a trial: on a few failing cases, and if it fixes any, on some that could get worse."""

import math
from collections.abc import Collection, Iterator
from statistics import fmean, pstdev

from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.core.score import Objective
from llmobs_tui.engine.core.trial import DropCause, Findings, Trial
from llmobs_tui.engine.evaluation.evaluate import errors_in_words
from llmobs_tui.engine.evaluation.outages import finish_sample, run_sample
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.decision import metric_means
from llmobs_tui.engine.search.estimate import AIMED_CASES, FEWEST_OTHERS
from llmobs_tui.engine.search.standing import Standing, probe_results, standing
from llmobs_tui.engine.search.targets import choose_target, failing_cases
from llmobs_tui.engine.store.view import RunView

# So many quoted cases may be examples. More are a table, which has to help some other case.
_MOST_EXAMPLES = 5
_GAINS = Objective()


async def recheck_next_target(run: Context) -> None:
    """Until the failures that lead the next briefing are known to fail on the stack as it is.

    Otherwise a proposal may go to a fault that an earlier trial has fixed, and get the credit.
    """
    await finish_sample(run, "recheck")
    while True:
        target, now = choose_target(run.journal.view), standing(run.state)
        leading = failing_cases(run, target.members if target else ())[:AIMED_CASES]
        if not (stale := now.stale(leading)):
            return
        await run_sample(run, now.version, stale, "recheck")


async def probe_trial(run: Context, others: int | None) -> Findings:
    """Of the open trial. With `others` None it is run on every case, unless it loses first."""
    state = run.state
    if state.trials[-1].probes:
        await finish_sample(run, "probe")
        await finish_sample(run, "recheck")
    elif aimed := _aimed(run, state.trials[-1], takes_all=others is None):
        await run_sample(run, state.version_of(state.trials[-1]), aimed, "probe")
    while True:
        trial = state.trials[-1]
        findings, before = findings_of(run.journal.view, trial), standing(state, trial)
        if not findings.cause and (due := _others(run, trial, others)):
            await run_sample(run, state.version_of(trial), due, "probe")
        elif stale := before.stale([*findings.fixed, *findings.broken]):
            # A trial answers only for what it changed itself.
            await run_sample(run, before.version, stale, "recheck")
        else:
            return findings


def _aimed(run: Context, trial: Trial, *, takes_all: bool) -> list[str]:
    looked_up = _looked_up(trial)
    failing = [case for case in failing_cases(run, trial.target_cases) if case not in looked_up]
    return failing if takes_all else failing[:AIMED_CASES]


def _others(run: Context, trial: Trial, most: int | None) -> list[str]:
    """Each batch is as large as all before it, so that a harmful trial is dropped cheaply."""
    before = standing(run.state, trial)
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
    """What the probes so far come to. An audit derives it again with this."""
    before, results = standing(view.state, trial), list(probe_results(view.state, trial))
    worst = before.worst(*(each for _, each in results))
    gains: dict[str, float] = {}
    new_crashes = 0
    for cases, each in results:
        gains |= before.gains(each, cases, worst)
        new_crashes += sum(case not in before.pass_of(case).app_errors for case in each.app_errors)
    fixed = [case for case, gain in gains.items() if _GAINS.improves(gain)]
    detail = next(_errors(view, trial), "")
    cause: DropCause | None = None
    if new_crashes > len(fixed):
        cause = "errors"
    elif not fixed:
        cause = "only_quoted" if _looked_up(trial) else "fixed_none"
    elif not _GAINS.improves(math.fsum(gains.values()) + _noise_allowance(view, before, gains)):
        cause = "broke_more"
    elif breach := next(_breaches(view, trial, before), None):
        cause, detail = "breach", breach
    return Findings(
        cause=cause,
        probed=sum(len(cases) for cases, _ in results),
        fixed=fixed,
        broken=[case for case, gain in gains.items() if _GAINS.improves(-gain)],
        detail=detail,
    )


def _noise_allowance(view: RunView, before: Standing, probed: Collection[str]) -> float:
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


def _errors(view: RunView, trial: Trial) -> Iterator[str]:
    for probe in (view.state.evaluations[number] for number in trial.probes):
        if probe.passes[0].errors:
            yield f"It had errors: {errors_in_words(probe.passes[0], probe)}"


def _breaches(view: RunView, trial: Trial, before: Standing) -> Iterator[str]:
    """Bounds that the best holds, and that this trial would clearly break for its whole stack."""
    bounded = [each for each in view.state.settings.metrics if each.is_bounded]
    # The failing cases are left out: a change is meant to move those, and they are not typical.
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
