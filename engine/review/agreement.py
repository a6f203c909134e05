"""How far two raters agree, and a rate that a judge's verdicts sharpen without biasing it."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from llmobs_tui.engine.core.label import PassRate
from llmobs_tui.engine.core.stats import Z_95, wilson_interval

WIDEST_USEFUL = 0.3  # of a rate's 95% interval, which is 15 points either way


@dataclass(frozen=True)
class Confusion:
    """The ids in each cell. A pass is the positive, and the first rater is taken to be right."""

    both_pass: list[str]
    false_fails: list[str]
    false_passes: list[str]
    both_fail: list[str]

    @classmethod
    def of(cls, truth: Mapping[str, bool], said: Mapping[str, bool]) -> "Confusion":
        """Over the ids that both have rated. True is a pass."""
        pairs = {case: (passes, said[case]) for case, passes in truth.items() if case in said}
        cells = ((True, True), (True, False), (False, True), (False, False))
        return cls(*([case for case, pair in pairs.items() if pair == cell] for cell in cells))

    @property
    def agreements(self) -> list[str]:
        return [*self.both_pass, *self.both_fail]

    @property
    def disagreements(self) -> list[str]:
        return [*self.false_passes, *self.false_fails]

    @property
    def n(self) -> int:
        return len(self.agreements) + len(self.disagreements)

    @property
    def tpr(self) -> PassRate | None:
        return share_of(len(self.both_pass), len(self.both_pass) + len(self.false_fails))

    @property
    def tnr(self) -> PassRate | None:
        return share_of(len(self.both_fail), len(self.both_fail) + len(self.false_passes))

    @property
    def kappa(self) -> float | None:
        """Cohen's. None where both always say one and the same, so that chance explains all."""
        first = len(self.both_pass) + len(self.false_fails)
        second = len(self.both_pass) + len(self.false_passes)
        by_chance = first * second + (self.n - first) * (self.n - second)
        if by_chance == self.n**2:
            return None
        return (self.n * len(self.agreements) - by_chance) / (self.n**2 - by_chance)


def share_of(count: int, n: int) -> PassRate | None:
    return PassRate(count, n, wilson_interval(count, n)) if n else None


def more_needed(rate: PassRate | None) -> int:
    """How many more labels would make the interval useful, if the rate stays about as it is."""
    if rate and rate.ci95[1] - rate.ci95[0] <= WIDEST_USEFUL:
        return 0
    right, n = (rate.passed, rate.n) if rate else (0, 0)
    likely = (right + 1) / (n + 2)  # three right of three is no promise of a perfect judge
    total = n + 1
    while _wilson_width(likely, total) > WIDEST_USEFUL:
        total += 1
    return total - n


def _wilson_width(rate: float, n: int) -> float:
    return 2 * Z_95 * math.sqrt(n * rate * (1 - rate) + Z_95**2 / 4) / (n + Z_95**2)


@dataclass(frozen=True)
class Corrected:
    rate: float
    ci95: tuple[float, float]
    weight: float  # of the judge: 0 is the labels alone
    labels: int


def corrected_rate(
    labelled: Sequence[tuple[bool, float]], unlabelled: Sequence[float]
) -> Corrected | None:
    """The share that is true, by prediction-powered inference with a tuned weight (PPI++).

    `labelled` is a random sample of (truth, prediction), and `unlabelled` holds the predictions
    for other cases. A prediction is from 0 to 1, and may be as poor as it likes.
    """
    if not (n := len(labelled)):
        return None
    true = sum(truth for truth, _ in labelled)
    if not unlabelled or n == 1:
        return Corrected(true / n, wilson_interval(true, n), 0.0, n)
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
    worth = (n - 1) / variance_left
    centre = (rate * worth + Z_95**2 / 2) / (worth + Z_95**2)
    margin = Z_95 * math.sqrt(centre * (1 - centre) / (worth + Z_95**2))
    return Corrected(rate, (max(centre - margin, 0.0), min(centre + margin, 1.0)), weight, n)
