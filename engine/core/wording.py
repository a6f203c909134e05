"""Results in plain words, so that screens, reports and the terminal say the same thing."""

import math
from collections.abc import Sequence

from llmobs_tui.engine.core.results import BoundResult, FinalResult, IterationRow, MetricMean
from llmobs_tui.engine.core.stats import ALPHA, Paired
from llmobs_tui.engine.core.trial import DropCause, Findings, Trial
from llmobs_tui.engine.core.values import counted

_IDS_NAMED = 5
_DECISIONS = {
    ("kept", "significant"): "Kept: better on validation",
    ("kept", "within_noise"): "Kept: better on validation, though it may be noise",
    ("kept", "promoted"): "Kept: better on validation, also over more passes",
    ("discarded", "within_noise"): "Discarded: no better",
    ("discarded", "regression"): "Discarded: worse",
    ("discarded", "audit_failed"): "Discarded: vetoed",
}
_DROPS: dict[DropCause, str] = {
    "no_proposal": "no change came of it",
    "declined": "the proposer chose to edit nothing",
    "unusable": "it could not be run",
    "repeat": "it repeats a change that was dropped twice",
    "budget": "the budget ran out",
    "outdated": "another proposer's change got there first",
    "fixed_none": "it fixed no case that it was probed on",
    "only_quoted": "it quotes validation cases, and fixed no other",
    "errors": "it crashed on more cases than it fixed",
    "broke_more": "its harm outweighs its gain",
    "breach": "it would break a metric's bound",
    "traced": "its stack's harm was traced to it",
    "conflict": "merge conflict with a dropped trial",
}


def trial_outcome(trial: Trial, row: IterationRow | None = None) -> str:
    """`row` is that of its iteration, once that is decided."""
    if trial.cause:
        return f"Dropped: {_DROPS[trial.cause]}"
    if trial.outcome == "open":
        return "Not finished"
    if row is None:
        return "Accepted into the stack"
    return "Kept" if row.decision == "kept" else "Accepted, but its stack was not kept"


def describe_trial(trial: Trial, row: IterationRow | None = None) -> str:
    """Its outcome, and the evidence for that."""
    found, parts = trial.findings, [f"{trial_outcome(trial, row)}."]
    if trial.target:
        parts.append(f"Aimed at {trial.target}.")
    if found.probed:
        parts.append(
            f"Probed on {counted(found.probed, 'case')}, it fixed {count_with_ids(found.fixed)} "
            f"and broke {count_with_ids(found.broken)}."
        )
    parts.append(describe_forecast(found))
    if trial.traced:
        parts.append(
            f"In a sample of the cases that its stack changed, it fixed "
            f"{count_with_ids(trial.traced.fixed)} and broke {count_with_ids(trial.traced.broken)}."
        )
    return " ".join(filter(None, [*parts, found.detail, trial.error]))


def describe_forecast(found: Findings) -> str:
    """Empty where it did not decide."""
    if (forecast := found.forecast) is None or found.cause not in (None, "broke_more"):
        return ""
    tally = forecast.tally
    failures = counted(tally.failures, "failure")
    words = f"Expected to fix about {_cases(tally.gain)}, going by {failures}"
    if not tally.others:
        return f"{words}. It was not probed for harm."
    words += (
        f", and to break about {_cases(forecast.harm)}, going by {tally.others:,} of the "
        f"{tally.at_risk:,} that could get worse."
    )
    if (tally.gain > forecast.harm) != (forecast.net > 0):
        words += (
            f" {'Few' if forecast.weight > 1 else 'Many'} trials of this run do much harm, so its "
            f"gain counts {forecast.weight:.2g} times."
        )
    return words if forecast.is_clear else f"{words} The budget cut its probe short."


def _cases(expected: float) -> str:
    figure = f"{max(0.0, expected):,.{0 if expected >= 10 else 1}f}".removesuffix(".0")
    return f"{figure} case{'' if figure == '1' else 's'}"


def describe_round(trials: Sequence[Trial]) -> str:
    stacked = sum(each.outcome == "accepted" for each in trials)
    words = f"Its stack holds {stacked} of {counted(len(trials), 'trial')}."
    if traced := [str(each.number) for each in trials if each.cause == "traced"]:
        words += f" Harm was traced to trial {' and '.join(traced)}."
    return words if stacked else f"It tried {counted(len(trials), 'trial')}."


def decision_label(row: IterationRow) -> str:
    """By the paired evidence where there is any, since a stored `basis` may not rest on it."""
    if row.decision == "baseline":
        return "Baseline"
    if row.decision == "no_change":
        return "No change: nothing could be tried" if row.error else "No change"
    if row.upstream_decision:
        return row.upstream_decision
    basis: str = row.basis or ""
    if row.deciding_test and basis not in ("promoted", "audit_failed"):
        clear = "significant" if row.decision == "kept" else "regression"
        basis = clear if row.deciding_test.p_value < ALPHA else "within_noise"
    fallback = row.decision.capitalize() + (f": {basis}" if basis else "")
    return _DECISIONS.get((row.decision, basis), fallback)


def count_with_ids(cases: Sequence[str]) -> str:
    """The count, and the first few ids."""
    if not cases:
        return "none"
    more = ", …" if len(cases) > _IDS_NAMED else ""
    return f"{len(cases):,} ({', '.join(cases[:_IDS_NAMED])}{more})"


def places_for(*scores: float) -> int:
    """Three decimals, or as many more as a small cost needs to show two digits."""
    largest = max(map(abs, scores))
    return min(9, max(3, 1 - math.floor(math.log10(largest)))) if largest else 3


def describe_fixed_crashes(fixed: Sequence[str], with_crashes: Paired | None) -> str:
    words = f"It no longer crashes on {counted(len(fixed), 'case')}"
    if with_crashes is None:
        return f"{words}, which earns nothing on this metric."
    return (
        f"{words}. With the worst score assumed for each such crash, the difference is "
        f"{format_difference(with_crashes)}."
    )


def format_p(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def signed_difference(paired: Paired) -> str:
    return f"{paired.delta:+.{places_for(paired.baseline, paired.best)}f}"


def signed_interval(paired: Paired) -> str:
    places = places_for(paired.baseline, paired.best)
    return " to ".join(f"{edge:+.{places}f}" for edge in paired.ci95)


def format_difference(paired: Paired) -> str:
    cases = counted(paired.n, "case")
    if paired.units != paired.n:
        cases += f" in {counted(paired.units, 'group')}"
    return (
        f"{signed_difference(paired)} (95% interval {signed_interval(paired)}, "
        f"{format_p(paired.p_value)}, {cases})"
    )


def format_movement(paired: Paired) -> str:
    places = places_for(paired.baseline, paired.best)
    return f"from {paired.baseline:.{places}f} to {paired.best:.{places}f}"


def describe_verdict(final: FinalResult) -> str:
    return f"{_verdict(final)} {final.simulation}".strip()


def _verdict(final: FinalResult) -> str:
    held_out = final.held_out
    if final.verdict is None:
        return "This run records no held-out verdict."
    if final.deciding_test is None and final.held_out_evaluations:
        return "No gain. The changed app got no score on the held-out cases."
    if final.deciding_test is None and final.baseline_score is None:
        return "No gain. The run was finished before its baseline was measured."
    if final.deciding_test is None:
        return "No gain. No change was kept, so the held-out cases were not opened."
    scores = "The baseline got no score on the held-out cases."
    if held_out is not None:
        which = " that both versions scored" if final.held_out_crashes_fixed else ""
        scores = (
            f"On the held-out cases{which} the score went {format_movement(held_out)}: "
            f"{format_difference(held_out)}."
        )
    if final.held_out_crashes_fixed:
        scores += (
            f" {describe_fixed_crashes(final.held_out_crashes_fixed, final.held_out_with_crashes)}"
        )
    if final.verdict == "no_gain" and len(final.held_out_fixed) > len(final.held_out_broken):
        scores += " Cases that got worse, or that the change leaves unscored, outweigh those fixed."
    doubt = "That may be chance."
    if final.deciding_test.p_value < ALPHA:
        doubt = "The gain does not hold once unscored and cut-short cases count at their worst."
    if final.held_out_guardrails:
        doubt = f"But there {' and '.join(map(describe_breach, final.held_out_guardrails))}."
    return {
        "improved": f"Improved. {scores}",
        "inconclusive": f"Inconclusive. {scores} {doubt}",
        "no_gain": f"No gain. {scores} The baseline stays best.",
    }[final.verdict]


def describe_breach(result: BoundResult) -> str:
    subject = f"the metric {result.name}"
    if result.value is None:
        return f"{subject} could not be measured"
    too_low = result.min is not None and result.value < result.min
    too_high = result.max is not None and result.value > result.max
    if result.unmeasured and not (too_low or too_high):
        unknown = counted(result.unmeasured, "call")
        return f"{subject} is unknown for {unknown}, so its bound may not hold"
    side, bound = ("below its min", result.min) if too_low else ("above its max", result.max)
    return f"{subject} is {format_near_bound(result.value, bound)}, {side} of {bound:g}"


def format_near_bound(value: float, bound: float | None) -> str:
    """Four digits, or as many more as show that it is not the bound."""
    shown = (f"{value:.{digits}g}" for digits in range(4, 17))
    return next((each for each in shown if float(each) != bound), repr(value))


def format_number(value: float | None) -> str:
    return "–" if value is None else f"{value:,.{0 if abs(value) >= 1000 else places_for(value)}f}"


def short_score(score: float | None) -> str:
    """One case's score, without trailing zeros."""
    if score is None:
        return "unscored"
    digits = format_number(score)
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def format_mean(mean: MetricMean) -> str:
    if mean.value is None:
        return "not measured"
    part = f" over {mean.measured:,} of {mean.outputs:,}" if mean.measured < mean.outputs else ""
    return format_number(mean.value) + part


def describe_bound(result: BoundResult) -> str:
    bounds = [
        f"{words} {bound:g}"
        for words, bound in (("at least", result.min), ("at most", result.max))
        if bound is not None
    ]
    now = format_number(result.value)
    return f"The mean of {result.name} must be {' and '.join(bounds)}; it is now {now}."


def dollars(usd: float) -> str:
    return f"${usd:.{max(4, places_for(usd))}f}" if 0 < usd < 0.01 else f"${usd:,.2f}"
