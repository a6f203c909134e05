"""Rates from random labels: each is of the conversations that those were drawn from."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from llmobs_tui.engine.core.label import percent, percent_interval
from llmobs_tui.engine.core.stats import Z_95, wilson_interval
from llmobs_tui.engine.core.tally import ErrorRates, joined_interval, true_rate
from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.data.pools import Sample, Stratum


@dataclass(frozen=True)
class Rate:
    rate: float
    ci95: tuple[float, float]
    n: int  # of random labels
    covers: int  # how many conversations it is an estimate for
    total: int
    weight: float = 0.0  # of the judge: 0 is the labels alone
    skipped: int = 0  # drawn and given no label, for which the interval allows

    @property
    def scope(self) -> str:
        if self.covers == self.total:
            return "all conversations"
        return f"only {self.covers:,} of the {self.total:,} conversations"

    @property
    def gap(self) -> str:
        """What it leaves out, if anything."""
        if self.covers == self.total:
            return ""
        return (
            f"The rate covers {self.scope}: those that the labels were drawn from. Label some of "
            f"the other {self.total - self.covers:,} in `review`, and it covers all."
        )

    def __str__(self) -> str:
        return (
            f"{percent(self.rate)} of {self.scope} ({percent_interval(self.ci95)}), "
            f"by {counted(self.n, 'random label')}"
        )

    def to_json(self) -> dict[str, Json]:
        return {"rate": self.rate, "n": self.n, "ci95": self.ci95, "covers": self.covers}


def pass_rate(sample: Sample, predictions: Mapping[str, float] | None = None) -> Rate | None:
    return estimate(sample, lambda case: sample.labels[case].label == "pass", predictions)


def estimate(
    sample: Sample, is_true: Callable[[str], bool], predictions: Mapping[str, float] | None = None
) -> Rate | None:
    """The share that is true, with each stratum weighted by its size. None with no random label.

    `predictions` must hold every drawn conversation, and all of the others or a fair sample.
    """

    def within(stratum: Stratum) -> Rate | None:
        said, drawn = predictions or {}, set(stratum.drawn)
        labelled = [(is_true(case), said.get(case, 0.0)) for case in stratum.drawn]
        others = [said[c] for c in stratum.ids if c in said and c not in drawn] if said else []
        found = corrected_rate(labelled, others)
        skipped = [c for c in stratum.ids if c in sample.skipped] if sample.skipped else []
        if not (found and skipped):
            return found
        # People skip the hard ones, so these may all be of one kind.
        low, high = (
            corrected_rate([*labelled, *((truth, said.get(c, 0.5)) for c in skipped)], others)
            for truth in (False, True)
        )
        assert low and high
        ci95 = min(low.ci95[0], found.ci95[0]), max(high.ci95[1], found.ci95[1])
        return replace(found, ci95=ci95, skipped=len(skipped))

    covers = sum(len(each.ids) for each in sample.strata)
    parts = [(len(each.ids) / covers, found) for each in sample.strata if (found := within(each))]
    if not parts:
        return None
    rate = min(math.fsum(share * each.rate for share, each in parts), 1.0)
    # Zou and Donner's way to join intervals, which keeps the skew that each has near 0 and 1.
    below = math.hypot(*(share * (each.rate - each.ci95[0]) for share, each in parts))
    above = math.hypot(*(share * (each.ci95[1] - each.rate) for share, each in parts))
    ci95 = parts[0][1].ci95 if len(parts) == 1 else (max(rate - below, 0), min(rate + above, 1))
    weight = sum(share * each.weight for share, each in parts)
    n, skipped = sum(each.n for _, each in parts), sum(each.skipped for _, each in parts)
    return Rate(rate, ci95, n, covers, sample.total, weight, skipped)


def rate_by_errors(
    verdicts: Collection[bool], unsure: int, errors: ErrorRates, total: int
) -> Rate | None:
    """The pass rate from a fair sample of a judge's verdicts, and its errors on other logs.

    It gave no verdict on `unsure` more of that sample, and those may be of either kind.
    """
    if not (verdicts and errors.can_correct):
        return None
    failed = len(verdicts) - sum(verdicts)
    given = [(failed / len(verdicts), *wilson_interval(failed, len(verdicts)))]
    given += [errors.catches, errors.accuses]
    likely = [each[0] for each in given]

    def passing(place: int, value: float) -> float:
        """With one of the three moved. Not cut at 0 and 1, or one beyond them would seem sure."""
        fails, catches, accuses = (value if n == place else v for n, v in enumerate(likely))
        return (catches - fails) / (catches - accuses)

    ends = []
    for place, values in enumerate(given):
        centre, *moved = (passing(place, value) for value in values)
        ends.append((centre - min(moved), max(moved) - centre))
    rate = 1 - true_rate(*likely)
    (low, high), sure = joined_interval(rate, rate, ends), len(verdicts) / (len(verdicts) + unsure)
    return Rate(rate, (low * sure, high * sure + 1 - sure), 0, total, total, 1.0, unsure)


def corrected_rate(
    labelled: Sequence[tuple[bool, float]], unlabelled: Sequence[float]
) -> Rate | None:
    """The share that is true, by prediction-powered inference with a tuned weight (PPI++).

    `labelled` is a random sample of (truth, prediction), and `unlabelled` holds the predictions
    for other cases. A prediction is from 0 to 1, and may be as poor as it likes.
    """
    if not (n := len(labelled)):
        return None
    true, size = sum(truth for truth, _ in labelled), n + len(unlabelled)
    if not unlabelled or n == 1:
        return Rate(true / n, wilson_interval(true, n), n, size, size)
    # Half a case more in each cell, or a judge that has not yet been seen to err counts as perfect.
    rows = [
        (float(truth), said, float(count)) for (truth, said), count in Counter(labelled).items()
    ]
    rows += [(truth, said, 0.5) for truth in (0.0, 1.0) for said in (0.0, 1.0)]
    truths, predictions, weights = zip(*rows, strict=True)

    def covariance(one: Sequence[float], other: Sequence[float]) -> float:
        products = [a * b for a, b in zip(one, other, strict=True)]
        return fmean(products, weights) - fmean(one, weights) * fmean(other, weights)

    shared = covariance(truths, predictions)
    noise = covariance(predictions, predictions) * (1 + n / len(unlabelled))
    weight = min(max(shared / noise, 0.0), 1.0)
    shift = fmean(unlabelled) - fmean([said for _, said in labelled])
    rate = min(max(true / n + weight * shift, 0.0), 1.0)
    variance_left = 1 - (2 * weight * shared - weight**2 * noise) / covariance(truths, truths)
    # The paper's normal interval is too narrow for few labels or a rate near an end. This is
    # Agresti and Coull's, for as many labels as would give that variance, less one for the weight.
    effective_n = (n - 1) / variance_left
    centre = (rate * effective_n + Z_95**2 / 2) / (effective_n + Z_95**2)
    margin = Z_95 * math.sqrt(centre * (1 - centre) / (effective_n + Z_95**2))
    ci95 = max(centre - margin, 0.0), min(centre + margin, 1.0)
    return Rate(rate, ci95, n, size, size, weight)
