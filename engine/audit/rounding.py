"""Stated numbers against derived ones. Models round what they write; our own files never do."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal

from llmobs_tui.engine.audit.findings import Finding, error

_FLOAT_NOISE = 1e-9


@dataclass(frozen=True)
class Rounding:
    is_exact: bool

    def slack(self, stated: float, fewest_decimals: int = 2) -> float:
        """How far rounding can have moved a number. 0.5 is taken for 0.50, not for 0.45 to 0.55."""
        noise = _FLOAT_NOISE * max(1.0, abs(stated))
        if self.is_exact:
            return noise
        decimals = -int(Decimal(repr(stated)).as_tuple().exponent)
        return noise + 0.5 * math.pow(10, -max(decimals, fewest_decimals))

    def agrees(self, stated: float, derived: float, inputs: Iterable[float] = ()) -> bool:
        """`inputs` are the stated numbers whose rounding adds up in `derived`."""
        return abs(stated - derived) <= self.slack(stated) + sum(map(self.slack, inputs))

    def roughest(self, numbers: Iterable[float]) -> list[float]:
        """As `inputs` for a mean or a spread, which moves no further than its roughest input."""
        return [max(set(numbers), key=self.slack)]

    def compare(
        self,
        what: str,
        stated: float | None,
        derived: float | None,
        source: str,
        inputs: Iterable[float] = (),
    ) -> Iterator[Finding]:
        if stated is not None and derived is not None and not self.agrees(stated, derived, inputs):
            yield error(f"{what} is {stated:.10g}, but {source} {derived:.6g}.")
