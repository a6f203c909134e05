"""Pure statistics: the paired test, a pass's spread, noise, and power."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import NormalDist, fmean, pstdev
from typing import NamedTuple

from llmobs_tui.engine.core.values import Record

ALPHA = 0.05
MIN_DELTA = 0.02
_FEW_VALUES = 12
POWER = 0.8
# Two versions of one app agree on most cases. At this correlation, a change to a 0/1 metric
# with a mean near one half flips a fifth of them.
_CORRELATION = 0.6
Z_95 = NormalDist().inv_cdf(1 - ALPHA / 2)
_Z_WITH_POWER = Z_95 + NormalDist().inv_cdf(POWER)


class Pair(NamedTuple):
    """One case's mean score under each version. Cases that share a `unit` count as one."""

    unit: Hashable
    before: float
    after: float


class Paired(Record):
    n: int
    units: int
    baseline: float
    best: float
    delta: float
    ci95: tuple[float, float]
    p_value: float


def paired_test(pairs: Sequence[Pair]) -> Paired:
    """A two-sided t test on the differences, padded with one largest step up and one down.

    Without the padding, a few fixed cases and no broken one give an interval far too narrow.
    The interval is cut at the width of the scale, which no difference can pass.
    """
    delta = fmean(pair.after - pair.before for pair in pairs)
    differences = _unit_differences(pairs, delta)
    step = max(map(abs, differences)) or _score_range(pairs)
    centre, margin, p_value = _t_test([*differences, step, -step])
    low, high = _scale([0.0, *(score for pair in pairs for score in (pair.before, pair.after))])
    return Paired(
        n=len(pairs),
        units=len(differences),
        baseline=fmean(pair.before for pair in pairs),
        best=fmean(pair.after for pair in pairs),
        delta=delta,
        ci95=(max(centre - margin, low - high), min(centre + margin, high - low)),
        p_value=p_value,
    )


def beyond_noise(test: Paired | None) -> bool:
    return test is not None and test.p_value < ALPHA


def _t_test(values: Sequence[float]) -> tuple[float, float, float]:
    """Their mean, the margin of its interval, and the p-value against a mean of 0."""
    # SciPy takes a while to import, and nothing needs it before the first comparison.
    from scipy.special import stdtr, stdtrit

    centre, freedom = fmean(values), len(values) - 1
    error = math.hypot(*(value - centre for value in values)) / math.sqrt(freedom * len(values))
    p_value = float(2 * stdtr(freedom, -abs(centre) / error)) if error else 0.0
    return centre, float(stdtrit(freedom, 1 - ALPHA / 2)) * error, p_value


def _unit_differences(pairs: Sequence[Pair], delta: float) -> list[float]:
    """One value a unit. Their mean is the per-case mean; their spread is cluster-robust."""
    if len({pair.unit for pair in pairs}) == len(pairs):
        return [pair.after - pair.before for pair in pairs]
    residuals: dict[Hashable, float] = {}
    for unit, before, after in pairs:
        residuals[unit] = residuals.get(unit, 0.0) + (after - before - delta)
    mean_size = len(pairs) / len(residuals)
    return [delta + residual / mean_size for residual in residuals.values()]


def _score_range(pairs: Sequence[Pair]) -> float:
    """How far a case could have moved, for when none did."""
    scores = [pair.before for pair in pairs]
    return (max(scores) - min(scores)) or abs(scores[0]) or 1.0


def _scale(scores: Sequence[float]) -> tuple[float, float]:
    """The ends of the scale: 0 and 1 where the scores look like shares, and else those seen."""
    low, high = min(scores), max(scores)
    # A cost may lie within 0 to 1 too, but is nowhere near 1.
    return (0.0, 1.0) if low >= 0 and (high == 0 or 0.5 <= high <= 1) else (low, high)


class Distribution(Record):
    n: int
    zero: int
    perfect: int
    min: float
    q1: float
    median: float
    q3: float
    max: float


def distribution_of(scores: Iterable[float]) -> Distribution | None:
    """Quartiles are by nearest rank, so each is a score that some case really got."""
    ranked = sorted(scores)
    if not ranked:
        return None
    q1, median, q3 = (ranked[math.ceil(share * len(ranked)) - 1] for share in (0.25, 0.5, 0.75))
    return Distribution(
        n=len(ranked),
        zero=ranked.count(0.0),
        perfect=ranked.count(1.0),
        min=ranked[0],
        q1=q1,
        median=median,
        q3=q3,
        max=ranked[-1],
    )


class Calibration(Record):
    """How noisy the scores are, and how many passes the final test gets for that."""

    # Upstream's figures, for the one pass that each version gets on the validation cases.
    runs: int = 1
    runs_wanted: int = 1
    min_delta: float = MIN_DELTA
    pilot_stdev: float = 0.0
    pilot_means: list[float]

    repeated: int | None = None  # cases that the pilot scored a second time
    differed: int | None = None  # those of them that got another score
    mean_step: float | None = None  # how far a repeated score moved, on average
    test_runs: int | None = None
    test_runs_wanted: int | None = None  # above `test_runs` when the budget allows no more

    @property
    def final_runs(self) -> int:
        return self.test_runs or self.runs


def calibrate_on_repeats(
    scores: Mapping[str, float], repeats: Mapping[str, float], max_runs: int
) -> Calibration:
    """From one pass, and a second score for a few of its cases.

    The final test gets as many passes as bring the noise down to a quarter of the variance that
    the differences between two versions have anyway.
    """
    steps = [again - scores[case] for case, again in sorted(repeats.items()) if case in scores]
    noise = fmean(step**2 for step in steps) if steps else 0.0
    wanted = math.ceil(4 * noise / expected_spread(list(scores.values())) ** 2)
    runs = min(max(1, wanted), max_runs)
    return Calibration(
        pilot_means=[fmean(scores.values())],
        repeated=len(steps),
        differed=sum(step != 0 for step in steps),
        mean_step=fmean(map(abs, steps)) if steps else 0.0,
        test_runs=runs,
        test_runs_wanted=runs,
    )


def expected_spread(baseline_scores: Sequence[float]) -> float:
    """The standard deviation to expect of per-case differences."""
    # Equal scores say nothing of the spread, so assume the widest that a 0/1 metric has.
    return (pstdev(baseline_scores) or 0.5) * math.sqrt(2 * (1 - _CORRELATION))


def confirmable_gain(spread: float, units: int) -> float:
    return _Z_WITH_POWER * spread / math.sqrt(units)


def units_needed(spread: float, gain: float) -> int:
    return math.ceil((_Z_WITH_POWER * spread / gain) ** 2)


def needs_more_cases(gains: Sequence[float]) -> int | None:
    """How many units these differences would need for a t test, if they are too few.

    Many small gains beside rare large losses look like a gain until the losses are drawn. The
    bound is Cochran's, 25 times the skewness squared. Pass or fail scores need none.
    """
    if len(set(gains)) < _FEW_VALUES:
        return None
    mean, spread = fmean(gains), pstdev(gains)
    skew = fmean(((gain - mean) / spread) ** 3 for gain in gains) if spread else 0.0
    needed = math.ceil(25 * skew**2)
    return needed if skew < 0 and needed > len(gains) else None


def mean_interval(scores: Sequence[tuple[Hashable, float]]) -> tuple[float, float]:
    """The 95% interval of a mean. Each score comes after its unit.

    Wilson's for independent passes and failures; else a t interval on the units, padded with the
    two ends of the scale.
    """
    values = [score for _, score in scores]
    mean = fmean(values)
    units = _unit_differences([Pair(unit, 0.0, score) for unit, score in scores], mean)
    if len(units) == len(values) and set(values) <= {0.0, 1.0}:
        return wilson_interval(int(sum(values)), len(values))
    low, high = _scale(values)
    _, margin, _ = _t_test([*units, low, high])
    return max(low, mean - margin), min(high, mean + margin)


def holm(p_values: Sequence[float]) -> list[float]:
    """Each one adjusted, so that any false finding among them all stays as unlikely as one."""
    adjusted, floor = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = adjusted[index] = min(1.0, max(floor, (len(p_values) - rank) * p_values[index]))
    return adjusted


def wilson_interval(successes: float, n: float) -> tuple[float, float]:
    centre = (successes + Z_95**2 / 2) / (n + Z_95**2)
    margin = Z_95 * math.sqrt(successes * (n - successes) / n + Z_95**2 / 4) / (n + Z_95**2)
    return (centre - margin if successes else 0.0, centre + margin if successes < n else 1.0)
