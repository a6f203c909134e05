"""Two versions on the same cases: the mean difference, its interval and its p-value."""

import math
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from llmobs_tui.engine.record import Record

ALPHA = 0.05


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
    """
    # SciPy takes a while to import, and nothing needs it before the first comparison.
    from scipy.special import stdtr, stdtrit

    delta = fmean(pair.after - pair.before for pair in pairs)
    differences = _unit_differences(pairs, delta)
    step = max(map(abs, differences)) or _score_range(pairs)
    padded = [*differences, step, -step]
    centre = fmean(padded)
    freedom = len(padded) - 1
    error = math.hypot(*(value - centre for value in padded)) / math.sqrt(freedom * len(padded))
    margin = float(stdtrit(freedom, 1 - ALPHA / 2)) * error
    return Paired(
        n=len(pairs),
        units=len(differences),
        baseline=fmean(pair.before for pair in pairs),
        best=fmean(pair.after for pair in pairs),
        delta=delta,
        ci95=(centre - margin, centre + margin),
        p_value=float(2 * stdtr(freedom, -abs(centre) / error)),
    )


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
    return (max(scores) - min(scores)) or 1.0
