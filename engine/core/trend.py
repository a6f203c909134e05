"""Pure statistics: each bucket's share of a period, and which changes chance does not explain."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Literal, NamedTuple, TypeAlias

from llmobs_tui.engine.core.buckets import ASSORTED, UNGROUPED
from llmobs_tui.engine.core.stats import ALPHA, holm, wilson_interval
from llmobs_tui.engine.core.tally import Interval, Sums, Tally, joined_interval, true_rate

Kind: TypeAlias = Literal["new", "returned", "grew", "shrank"]

# A shift has half of ALPHA in each direction. These two share the other half of the alarms.
_NEW_BY_CHANCE = 0.015
_GONE_BY_CHANCE = 0.025
# Where every failure is in a bucket, an absence is a fact, and need only be more than a flicker.
_FLICKER = 0.15
_FEWEST_TO_TEST = 5  # with fewer failures in two periods, no split of them is unlikely enough
_FEW_UNKNOWN = 0.02  # more could hide a shift, or pass for one
_VERSION = re.compile(r"(\D*)(\d{1,9}(?:[._-]\d{1,9})*)")


@dataclass(frozen=True)
class Share:
    count: int  # of the described failures
    share: float | None  # of all conversations; None where nothing speaks for them
    ci95: Interval | None


class Change(NamedTuple):
    key: str
    kind: Kind


@dataclass(frozen=True)
class Period:
    """`into` has, for each bucket that was merged away since, the key that took it in."""

    name: str
    tallies: Sequence[Tally]  # oldest first
    into: Mapping[str | None, str]

    def total(self, field: str) -> float:
        return math.fsum(getattr(each, field) for each in self.tallies)

    @cached_property
    def conversations(self) -> int:
        return round(self.total("conversations"))

    @property
    def failing(self) -> int:
        return round(self.total("failing"))

    @property
    def described(self) -> int:
        return self._all.count

    @property
    def unknown(self) -> int:
        """Conversations with no score, which no random label stands for."""
        return round(self.conversations - self._covered)

    @property
    def is_partly_known(self) -> bool:
        return bool(self.unknown) or self._per_label > 1

    @property
    def scored_by(self) -> set[str]:
        return {each.scored_by for each in self.tallies}

    @cached_property
    def buckets(self) -> dict[str, Sums]:
        buckets: dict[str, Sums] = defaultdict(Sums)
        for tally in self.tallies:
            for key, sums in tally.buckets.items():
                buckets[self.into.get(key, key)] += sums
        return dict(buckets)

    @property
    def gap(self) -> str:
        """Why it cannot be compared with another. Empty where it can."""
        if not self._has_sample or self.unknown > self._covered:
            return "most of its conversations have no score and no random label"
        if 2 * self._all.weight < self._failing:
            return "most of its failures are not described"
        if 2 * self.sums(UNGROUPED).weight > self._failing:
            return "most of its failures are in no bucket"
        return ""

    @property
    def is_whole(self) -> bool:
        """Whether a count of 0 is a fact, and not only what a sample or a fallible judge showed."""
        errors = self.tallies[-1].errors
        is_sample = self.is_partly_known or self.described < self.failing
        return not (is_sample or self.sums(UNGROUPED).count or errors)

    def knows(self, key: str) -> bool:
        """Whether all of its failures could have been sorted into that bucket."""
        return all(key in each.buckets for each in self.tallies)

    def sums(self, *keys: str) -> Sums:
        return sum((self.buckets[key] for key in keys if key in self.buckets), Sums())

    def found(self, *keys: str) -> float:
        """The share as it was scored, before the judge's errors are allowed for."""
        return self._as_share(self.sums(*keys).weight)

    def size(self, *keys: str) -> float:
        """How many conversations, all of them read, would say as much about these buckets."""
        per_description = self.total("described_squares") / (self._all.weight or 1)
        # The more of the failures a bucket surely has, the less it matters which were described.
        most = wilson_interval(self.sums(*keys).count, self.described)[0] if self.described else 0
        weight = self._per_label + max(per_description - self._per_label, 0) * (1 - most)
        return self._covered / weight / self._scale

    def share(self, *keys: str) -> Share:
        sums = self.sums(*keys)
        if not self._has_sample or (self._failing and not self.described):
            return Share(sums.count, None, None)
        found, size = self.found(*keys), self.size(*keys)
        low, high = wilson_interval(min(found, 1) * size, size)
        share, (low, high) = self._corrected(sums, found, (found - low, high - found))
        # The estimate takes what is unknown to be like the rest, and the interval does not.
        known, undescribed = self._covered / self.conversations, 1 - 1 / self._scale
        loose = self.found(UNGROUPED) if UNGROUPED not in keys else 0.0
        most = wilson_interval(sums.count, self.described)[1] if self.described else 1.0
        high += loose + undescribed * self._failing / self._covered
        ci95 = low * known / self._scale, min(high * known + (1 - known) * max(most, high), 1.0)
        return Share(sums.count, share, ci95)

    def _corrected(self, sums: Sums, found: float, reach: Interval) -> tuple[float, Interval]:
        """For the judge's errors. `reach` is how far sampling may have moved `found`."""
        errors, scored = self.tallies[-1].errors, self.total("scored")
        if not (errors and scored):
            return found, joined_interval(found, found, [reach])
        if not errors.can_correct:
            return found, (0.0, 1.0)
        flagged = self.total("flagged")
        cleared, rest = self._all.cleared, self._all.scored - self._all.cleared
        own = sums.scored - sums.cleared
        in_use = sum(each.scored > each.cleared for each in self.buckets.values())

        def share_if(catches: float, accuses: float, part: float) -> float:
            """`part` is what it gets of the false failures that the describer did not clear."""
            passing = scored * (1 - true_rate(flagged / scored, catches, accuses))
            false = min(flagged, accuses * passing) / self._scale
            left = max(own - part * max(false - cleared, 0), 0)
            left += sums.cleared * max(1 - false / cleared, 0) if cleared else 0
            return min(self._as_share(sums.weight - sums.scored + left / catches), 1.0)

        (catches, fewest, most), (accuses, least, worst) = errors.catches, errors.accuses
        # Nobody knows in which buckets they are: as the failures are, in all alike, or not in this.
        alike = own / rest if rest else 0.0
        even = max(alike, 1 / in_use if in_use else 0.0)
        bottom, top = share_if(catches, accuses, even), share_if(catches, accuses, 0)
        ends = [
            (reach[0] / catches, reach[1] / catches),
            (bottom - share_if(most, accuses, even), share_if(fewest, accuses, 0) - top),
            (bottom - share_if(catches, worst, even), share_if(catches, least, 0) - top),
        ]
        return share_if(catches, accuses, alike), joined_interval(bottom, top, ends)

    def _as_share(self, weight: float) -> float:
        return weight * self._scale / self._covered

    @cached_property
    def _all(self) -> Sums:
        return sum(self.buckets.values(), Sums())

    @cached_property
    def _covered(self) -> float:
        return self.total("covered")

    @cached_property
    def _failing(self) -> float:
        return self.total("failing_weight")

    @cached_property
    def _per_label(self) -> float:
        return self.total("covered_squares") / (self._covered or 1)

    @cached_property
    def _scale(self) -> float:
        """Above 1 where some failures have no description that stands for them."""
        return max(self._failing / self._all.weight, 1.0) if self._all.weight else 1.0

    @cached_property
    def _has_sample(self) -> bool:
        """Labels that a person picked speak only for themselves."""
        return bool(self.total("scored") or self.total("drawn")) or not self.unknown


def periods_of(tallies: Sequence[Tally], into: Mapping[str | None, str]) -> list[Period]:
    """Oldest first: by their times, or else as versions, or else in the order given."""
    by_name: dict[str, list[Tally]] = defaultdict(list)
    for tally in tallies:
        if tally.period:
            by_name[tally.period].append(tally)
    names = [*by_name]
    versions = {name: found for name in names if (found := _VERSION.fullmatch(name))}
    if all(any(each.times for each in by_name[name]) for name in names):
        names.sort(key=lambda name: min(each.times[1] for each in by_name[name] if each.times))
    elif len(versions) == len(names) and len({each[1] for each in versions.values()}) == 1:
        names.sort(key=lambda name: [*map(int, re.split(r"\D", versions[name][2]))])
    return [Period(name, by_name[name], into) for name in names]


def as_they_came(tallies: Sequence[Tally], into: Mapping[str | None, str]) -> list[Period]:
    """What each census added. The one before the last is made up to the last one's size."""
    times = sorted({each.time for each in tallies})
    parts = [[each for each in tallies if each.time == time] for time in times]
    while len(parts) > 2 and _size(parts[-2]) < _size(parts[-1]):
        parts[-3:-1] = [parts[-3] + parts[-2]]
    return [Period("what this census adds", each, into) for each in parts]


def _size(tallies: Sequence[Tally]) -> int:
    return sum(each.conversations for each in tallies)


def changes_in(
    periods: Sequence[Period], known: Collection[str], split_from: Mapping[str, str]
) -> list[Change]:
    """In the last period. The `known` keys were seen before the first, as by a run.

    A bucket in `split_from` is compared together with its source, as the one that they were.
    """
    if not periods or periods[-1].gap:
        return []
    *earlier, last = (each for each in periods if not each.gap)
    groups = {key: [key] for key in (*(earlier[-1].buckets if earlier else ()), *last.buckets)}
    for key, source in reversed([*split_from.items()]):
        if key in groups:
            groups.setdefault(source, [source]).extend(groups.pop(key))
    if not earlier:
        named = (key for key in groups if key not in (*known, UNGROUPED, ASSORTED))
        return [Change(k, "new") for k in named if known and last.sums(*groups[k]).count]
    found = dict(_shifts(earlier[-1], last, groups))
    found |= dict(_arrivals(earlier, last, groups, known, found))
    return [Change(key, kind) for key, kind in found.items()]


def _shifts(
    before: Period, now: Period, groups: Mapping[str, list[str]]
) -> Iterator[tuple[str, Kind]]:
    """As they were scored, since one judge errs alike in both."""
    tested = {
        key: keys
        for key, keys in groups.items()
        if before.sums(*keys).count + now.sums(*keys).count >= _FEWEST_TO_TEST
    }
    p_values = holm([_p_value(before, now, keys) for keys in tested.values()])
    are_alike = before.scored_by == now.scored_by and all(
        each.unknown <= _FEW_UNKNOWN * each.conversations for each in (before, now)
    )
    for (key, keys), p_value in zip(tested.items(), p_values, strict=True):
        if p_value < ALPHA and (are_alike or _are_apart(before, now, keys)):
            yield key, "grew" if now.found(*keys) > before.found(*keys) else "shrank"


def _p_value(before: Period, now: Period, keys: Sequence[str]) -> float:
    """The two-sided G test, with each count moved a quarter towards no change."""
    sizes = before.size(*keys), now.size(*keys)
    counts = [min(each.found(*keys), 1) * n for each, n in zip((before, now), sizes, strict=True)]
    pooled, deviance = sum(counts) / sum(sizes), 0.0
    for count, size in zip(counts, sizes, strict=True):
        for seen, expected in ((count, size * pooled), (size - count, size * (1 - pooled))):
            seen += max(-0.25, min(0.25, expected - seen))
            deviance += 2 * seen * math.log(seen / expected) if seen > 0 < expected else 0.0
    return 2 * NormalDist().cdf(-math.sqrt(max(deviance, 0.0)))


def _are_apart(before: Period, now: Period, keys: Sequence[str]) -> bool:
    one, other = before.share(*keys).ci95, now.share(*keys).ci95
    return bool(one and other and (one[1] < other[0] or other[1] < one[0]))


def _arrivals(
    earlier: Sequence[Period],
    last: Period,
    groups: Mapping[str, list[str]],
    known: Collection[str],
    shifts: Mapping[str, Kind],
) -> Iterator[tuple[str, Kind]]:
    """A sample can miss a rare kind of failure. The more rare ones it shows, the likelier that is.

    So the chance of an arrival is summed over all buckets, as if each were at least as common.
    """
    periods = [*earlier, last]
    counts: dict[str, list[float]] = {
        key: [sum(p.buckets[k].count for k in keys if k in p.buckets) for p in periods]
        for key, keys in groups.items()
        if key not in (UNGROUPED, ASSORTED)
    }
    sizes = [each.size() for each in periods]
    for key, (*before, now) in counts.items():
        if not now or before[-1]:
            continue
        since = max((place + 1 for place, count in enumerate(before) if count), default=0)
        if not since and key in known:
            continue
        is_whole = all(each.is_whole for each in earlier[since:])
        elsewhere = 1 - sum(sizes[since:-1]) / sum(sizes)
        if since:
            totals = [sum(each) for each in counts.values()]
            bar = _FLICKER if is_whole else _GONE_BY_CHANCE
        else:
            totals = [sum(each[:-1]) / (1 - elsewhere) for each in counts.values()]
            bar = math.inf if is_whole else _NEW_BY_CHANCE
        chance = sum(elsewhere ** max(total, sum(before) + now) for total in totals if total)
        if chance < bar or shifts.get(key) == "grew":
            yield key, "returned" if since else "new"
