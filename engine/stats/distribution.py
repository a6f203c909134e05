"""The spread of one pass's scores."""

import math
from collections.abc import Iterable

from llmobs_tui.engine.record import Record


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
