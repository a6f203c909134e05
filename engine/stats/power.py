"""What a test split of some size can show, said before any change is tried."""

import math
from collections.abc import Sequence
from statistics import NormalDist, pstdev

from llmobs_tui.engine.stats.paired import ALPHA

POWER = 0.8
# Two versions of one app agree on most cases. At this correlation, a change to a 0/1 metric
# with a mean near one half flips a fifth of them.
_CORRELATION = 0.6
_Z = NormalDist().inv_cdf(1 - ALPHA / 2) + NormalDist().inv_cdf(POWER)


def expected_spread(baseline_scores: Sequence[float]) -> float:
    """The standard deviation to expect of per-case differences."""
    # Equal scores say nothing of the spread, so assume the widest that a 0/1 metric has.
    return (pstdev(baseline_scores) or 0.5) * math.sqrt(2 * (1 - _CORRELATION))


def confirmable_gain(spread: float, units: int) -> float:
    return _Z * spread / math.sqrt(units)


def units_needed(spread: float, gain: float) -> int:
    return math.ceil((_Z * spread / gain) ** 2)
