"""Which version of the upstream skill wrote a folder, and how it rounds. Its keys are the clues."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import IntEnum

from llmobs_tui.engine.core.results import Finding, error
from llmobs_tui.engine.core.score import Objective
from llmobs_tui.engine.reports.upstream.documents import LenientObject

_MINIMIZE = re.compile(r"\bminimi[sz]|\blower (?:\w+ )?(?:is|are|=) better", re.IGNORECASE)
_MAXIMIZE = re.compile(r"\bmaximi[sz]|\bhigher (?:\w+ )?(?:is|are|=) better", re.IGNORECASE)
_FLOAT_NOISE = 1e-9


class Generation(IntEnum):
    """Oldest first, each named for what it brought."""

    FIRST_DRAFT = 0
    NOISE_BAND = 1
    T_TEST = 2
    SIGNIFICANCE = 3
    DISTRIBUTIONS = 4
    DOMAIN_NOTES = 5
    INTERMEDIATE = 6
    NEWEST = 7
    OURS = 8

    @property
    def label(self) -> str:
        return "llmobs-tui" if self is Generation.OURS else f"the upstream skill of {_DATES[self]}"


_DATES = {
    Generation.FIRST_DRAFT: "early July 2026",
    Generation.NOISE_BAND: "17 July 2026",
    Generation.T_TEST: "21 July 2026",
    Generation.SIGNIFICANCE: "22 July 2026",
    Generation.DISTRIBUTIONS: "23 July 2026",
    Generation.DOMAIN_NOTES: "27 July 2026",
    Generation.INTERMEDIATE: "August 2026",
    Generation.NEWEST: "September 2026 or later",
}

_CLUES = {
    Generation.OURS: ("format_version",),
    Generation.NEWEST: ("headline_split", "rep"),
    Generation.INTERMEDIATE: ("runtime", "harness_path", "dataset_mode", "val_dataset_id"),
    Generation.DOMAIN_NOTES: (
        "domain_notes",
        "datadog_backend",
        "failing_total",
        "zero",
        "perfect",
    ),
    Generation.DISTRIBUTIONS: ("score_distribution", "time_start"),
    Generation.SIGNIFICANCE: ("max_runs", "significant"),
    Generation.T_TEST: ("runs", "t_stat"),
    Generation.NOISE_BAND: ("reps", "noise_band"),
}


def generation_of(objects: Sequence[LenientObject]) -> Generation:
    """From a folder's documents, its iteration rows, their distributions and a result row."""
    found = [kind for kind, keys in _CLUES.items() if any(each.has(*keys) for each in objects)]
    if any(each.child("goal") or each.child("val").has("after") for each in objects):
        found.append(Generation.NEWEST)
    return max(found, default=Generation.FIRST_DRAFT)


def objective_of(settings: LenientObject) -> Objective:
    """Upstream sets no threshold: there, any score short of the best one is a failure."""
    maximize, pass_at = _maximizes(settings), settings.number("pass_at")
    return Objective(maximize, float(maximize) if pass_at is None else pass_at)


def _maximizes(config: LenientObject) -> bool:
    """Most generations have no key for it: a run maximises unless its words say otherwise."""
    if stated := config.text("direction") or config.child("goal").text("direction"):
        return not stated.lower().startswith(("min", "lower"))
    # The evaluators speak of the score itself; a goal may minimise what the score does not count.
    for words in (config.text("evaluators") or "", config.text("goal") or ""):
        if _MAXIMIZE.search(words):
            return True
        if _MINIMIZE.search(words):
            return False
    return True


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
