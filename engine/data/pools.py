"""Pools: the conversations that random labels were drawn from, and the samples that they make.

Logs grow, so labels of one file have different pools. A conversation is known there by a short key.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.stats import wilson_interval

KEY_LENGTH = 10
_NAME_LENGTH = 12
_DEFINITION = re.compile(r"(-?\d{1,30}):([0-9a-f]*):([0-9a-f]*)")
_BY_CHANCE = 0.001


class _Pool(NamedTuple):
    definition: str  # SEED:BASE:KEYS, whose digest is its name
    seed: int  # of the random order
    base: str  # the name of a pool that it adds to, so that a growing log is not listed again
    keys: frozenset[str]


class Pools:
    def __init__(self) -> None:
        self._pools: dict[str, _Pool] = {}

    def __contains__(self, name: str) -> bool:
        """A pool that lacks a part, or was cut off in a spreadsheet, is not known."""
        chain = self._chain(name)
        return bool(chain) and not self._pools[chain[-1]].base

    def read(self, definitions: str) -> None:
        for text in definitions.split():
            if (name := _name_of(text)) not in self._pools and (
                found := _DEFINITION.fullmatch(text)
            ):
                keys = frozenset(re.findall(f".{{{KEY_LENGTH}}}", found[3]))
                self._pools[name] = _Pool(text, int(found[1]), found[2], keys)

    def define(self, keys: Collection[str], seed: int) -> str:
        """The name of a pool of just these."""
        wanted, base, rest = set(keys), "", set(keys)
        inside = {name for name, pool in self._pools.items() if pool.keys <= wanted}
        usable = [name for name in inside if name in self and inside.issuperset(self._chain(name))]
        if usable:
            base = max(usable, key=lambda n: (self._size(n), self._pools[n].seed == seed, n))
            rest = wanted.difference(*(self._pools[each].keys for each in self._chain(base)))
            if not rest and self._pools[base].seed == seed:
                return base
        self.read(text := f"{seed}:{base}:{''.join(sorted(rest))}")
        return _name_of(text)

    def definitions(self, name: str) -> list[str]:
        return [self._pools[each].definition for each in self._chain(name)]

    def holds(self, name: str, key: str) -> bool:
        return any(key in self._pools[each].keys for each in self._chain(name))

    def strata(self, names: Sequence[str], keys: Mapping[str, str]) -> "Strata":
        """Parts the ids in `keys` by which of these pools hold them. The last is the newest."""
        users: dict[str, set[str]] = defaultdict(set)
        for name in names:
            for link in self._chain(name):
                users[link].add(name)
        links: dict[str, tuple[str, ...]] = {}
        for link in users:
            for key in self._pools[link].keys:
                links[key] = (*links.get(key, ()), link)
        pools = {
            held: frozenset[str]().union(*(users[link] for link in held))
            for held in set(links.values())
        }
        parts: dict[frozenset[str], list[str]] = defaultdict(list)
        for case, key in keys.items():
            if key in links:
                parts[pools[links[key]]].append(case)
        return Strata([*parts.values()], len(keys), self._pools[names[-1]].seed if names else 0)

    def _chain(self, name: str) -> list[str]:
        chain = []
        while pool := self._pools.get(name):
            chain.append(name)
            name = pool.base
        return chain

    def _size(self, name: str) -> int:
        return sum(len(self._pools[each].keys) for each in self._chain(name))


def _name_of(definition: str) -> str:
    return sha256(definition.encode(errors="replace")).hexdigest()[:_NAME_LENGTH]


def likely_stretch(ids: Sequence[str], labelled: Collection[str]) -> Sequence[str]:
    """Of ids in the order of their logs, less an end that a random draw would not have missed."""
    places = [place for place, case in enumerate(ids) if case in labelled]
    start, end = places[0], places[-1] + 1

    def is_unlikely(span: int) -> bool:
        return (span / len(ids)) ** len(places) < _BY_CHANCE

    return ids[start if is_unlikely(len(ids) - start) else 0 : end if is_unlikely(end) else None]


def is_like_the_rest(stretch: Sequence[str], verdicts: Mapping[str, bool]) -> bool:
    """Whether a judge that tells some of the stretch apart passes the others about as often."""
    ids = set(stretch)
    inside = [passes for case, passes in verdicts.items() if case in ids]
    outside = [passes for case, passes in verdicts.items() if case not in ids]
    if len(set(inside)) < 2 or not outside:
        return False
    one, other = (wilson_interval(sum(each), len(each)) for each in (inside, outside))
    return max(one[0], other[0]) <= min(one[1], other[1])


class Stratum(NamedTuple):
    ids: Sequence[str]
    drawn: list[str]  # a simple random sample of them, never empty


@dataclass(frozen=True)
class Sample:
    strata: list[Stratum]
    labels: Mapping[str, Label]  # those that were drawn
    total: int  # of all conversations, also those that no label can speak for
    skipped: Collection[str] = ()  # drawn too, and given no label


class Strata:
    """Within each part, every conversation has had the same chance of a label."""

    def __init__(self, parts: list[list[str]], total: int, seed: int) -> None:
        self._parts, self._total = parts, total
        self._part_of = {case: number for number, part in enumerate(parts) for case in part}
        self._ranks: dict[str, int] = {}
        if len(parts) > 1:
            order = sample(self._part_of, len(self._part_of), seed)
            self._ranks = {case: rank for rank, case in enumerate(order)}
            for part in parts:
                part.sort(key=self._ranks.__getitem__)

    def sample(self, drawn: Mapping[str, Label]) -> Sample:
        of_part: list[list[str]] = [[] for _ in self._parts]
        for case in drawn:
            of_part[self._part_of[case]].append(case)
        parts = [*map(Stratum, self._parts, of_part)]
        joined = self._joined(parts) if self._ranks else parts
        return Sample([each for each in joined if each.drawn], drawn, self._total)

    def _joined(self, parts: list[Stratum]) -> Iterator[Stratum]:
        """Parts in which the random order has got equally far are one sample.

        So a few new conversations, none of which happened to come up, are covered too.
        """

        def reach(part: Stratum) -> int:
            return max((self._ranks[case] for case in part.drawn), default=-1)

        def first_gap(part: Stratum) -> int:
            drawn = set(part.drawn)
            return next((self._ranks[c] for c in part.ids if c not in drawn), len(self._ranks))

        groups: list[tuple[int, list[Stratum]]] = []
        for part in sorted(parts, key=reach, reverse=True):
            gap = first_gap(part)
            fitting = (group for furthest, group in groups if furthest < gap)
            if (group := next(fitting, None)) is None:
                groups.append((reach(part), [part]))
            else:
                group.append(part)
        for _, (first, *others) in groups:
            ids, drawn = first
            if others:
                ids = [*ids, *(case for each in others for case in each.ids)]
                drawn = [*drawn, *(case for each in others for case in each.drawn)]
            yield Stratum(ids, drawn)
