"""What a trend is made of: each conversation's outcome, and the sums of one period of a census."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from llmobs_tui.engine.core.buckets import Description
from llmobs_tui.engine.core.stats import wilson_interval
from llmobs_tui.engine.core.values import Record, counted

Interval: TypeAlias = tuple[float, float]


class ErrorRates(Record):
    """How a judge did on labelled conversations, and where that was measured."""

    passes: int
    false_fails: int  # of those passes
    failures: int
    false_passes: int  # of those failures
    time: str = ""
    logs: str = ""
    check: str = ""  # the id of its folder
    notes: list[str] = []  # that the judge had

    @property
    def labels(self) -> int:
        return self.passes + self.failures

    @property
    def catches(self) -> tuple[float, float, float]:
        """The share of failures that it fails, and the ends of its interval."""
        caught = self.failures - self.false_passes
        return caught / self.failures, *wilson_interval(caught, self.failures)

    @property
    def accuses(self) -> tuple[float, float, float]:
        """The share of passes that it fails, and the ends of its interval."""
        return self.false_fails / self.passes, *wilson_interval(self.false_fails, self.passes)

    @property
    def can_correct(self) -> bool:
        """Only a judge that surely fails more failures than passes says anything of a rate."""
        return bool(self.passes and self.failures) and self.catches[1] > self.accuses[2]

    def __str__(self) -> str:
        return (
            f"measured on {self.time[:10]}, on {counted(self.labels, 'label')} of {self.logs}: it "
            f"agreed on {self.passes - self.false_fails:,} of {self.passes:,} passes and "
            f"{self.failures - self.false_passes:,} of {self.failures:,} failures"
        )


def true_rate(failed: float, catches: float, accuses: float) -> float:
    """Rogan and Gladen's: the rate of failures at which a judge fails this share."""
    return min(max((failed - accuses) / (catches - accuses), 0.0), 1.0)


def joined_interval(bottom: float, top: float, ends: Iterable[tuple[float, float]]) -> Interval:
    """Zou and Donner's way. `ends` has how far each independent cause moves it down, and up."""
    down, up = zip(*ends, strict=True)
    return max(bottom - math.hypot(*down), 0.0), min(top + math.hypot(*up), 1.0)


class Outcome(NamedTuple):
    """One conversation of a census. Later censuses keep these, to count none twice."""

    id: str
    time: int  # when it began, in seconds since 1970; 0 where the logs do not say
    batch: str  # the census and the period that first had it, since each has a sample of its own
    fails: bool | None
    # A "drawn" label stands for the unscored ones of its pool, and any other for itself.
    by: Literal["score", "label", "drawn", ""]
    pool: int | None = None
    logged_id: str = ""
    seen: str = ""  # its fingerprint
    reference: str = ""  # a digest
    reason: str = ""  # of a score that fails
    bucket: str | None = None
    description: Description | None = None


@dataclass(frozen=True, slots=True)
class Sums:
    """Of some described failures. A weight is how many conversations they stand for."""

    count: int = 0
    weight: float = 0.0
    scored: float = 0.0  # of that weight, what no label backs
    cleared: float = 0.0  # and of that, where the describer found no mistake

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(
            self.count + other.count,
            self.weight + other.weight,
            self.scored + other.scored,
            self.cleared + other.cleared,
        )


class Tally(Record):
    """Conversations of one period that one census has, and that came in together."""

    period: str
    by: str  # what the logs were cut by
    census: str  # its id
    path: str  # and its folder, which has the conversations
    time: str  # when the census was taken that first had them
    scored_by: str  # counts compare only where this is the same
    errors: ErrorRates | None = None
    file: str = ""  # of its outcomes, in a later census's folder

    conversations: int = 0
    times: tuple[int, int, int] | None = None  # of the first, the middle and the last
    failing: int = 0
    scored: int = 0  # known by a score alone
    flagged: int = 0  # of those, the ones that fail
    drawn: int = 0  # random labels that stand for others
    covered: float = 0.0  # how many the scores and labels stand for
    covered_squares: float = 0.0  # these two: sums of squared weights, for the size of the sample
    described_squares: float = 0.0
    failing_weight: float = 0.0
    buckets: dict[str, Sums] = {}  # each that there was to sort into

    def of(self, outcomes: Sequence[Outcome], keys: Iterable[str]) -> "Tally":
        """This one's period and source, with the sums of these outcomes."""
        known = _stands_for(outcomes)
        failing = [each for each in outcomes if each.fails]
        weights = _described_weights(failing, known)
        buckets = defaultdict(Sums, dict.fromkeys(keys, Sums()))
        for each in failing:
            if each.bucket is not None and each.description:
                weight = weights[each.id]
                scored = weight if each.by == "score" else 0.0
                cleared = scored if each.description.cause == "none" else 0.0
                buckets[each.bucket] += Sums(1, weight, scored, cleared)
        times = sorted(each.time for each in outcomes if each.time)
        sources = Counter(each.by for each in outcomes)
        return self.replace(
            conversations=len(outcomes),
            times=(times[0], times[len(times) // 2], times[-1]) if times else None,
            failing=len(failing),
            scored=sources["score"],
            flagged=sum(each.by == "score" for each in failing),
            drawn=sources["drawn"],
            covered=math.fsum(known.values()),
            covered_squares=math.fsum(weight**2 for weight in known.values()),
            described_squares=math.fsum(weight**2 for weight in weights.values()),
            failing_weight=math.fsum(known[each.id] for each in failing),
            buckets=dict(buckets),
        )


def _stands_for(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """By id, for each that is known to pass or to fail."""
    drawn = Counter(each.pool for each in outcomes if each.by == "drawn")
    unknown = Counter(each.pool for each in outcomes if each.fails is None)
    return {
        each.id: 1 + unknown[each.pool] / drawn[each.pool] if each.by == "drawn" else 1.0
        for each in outcomes
        if each.fails is not None
    }


def _described_weights(failing: Sequence[Outcome], known: dict[str, float]) -> dict[str, float]:
    """A model describes a random sample of each batch's failures that have no observation."""
    weights: dict[str, float] = {}
    batches: dict[str, list[Outcome]] = defaultdict(list)
    for each in failing:
        if each.description and each.description.is_observation:
            weights[each.id] = known[each.id]
        else:
            batches[each.batch].append(each)
    for batch in batches.values():
        if sampled := {each.id: known[each.id] for each in batch if each.description}:
            scale = math.fsum(known[each.id] for each in batch) / math.fsum(sampled.values())
            weights |= {case: weight * scale for case, weight in sampled.items()}
    return weights
