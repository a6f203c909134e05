"""The split into validation and held-out cases.

It depends on content alone: reordering rows or correcting a reference moves no case, and nor does
appending rows, unless they are related to others.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import as_text, counted
from llmobs_tui.engine.data.ids import content_of
from llmobs_tui.engine.data.relatives import Traits, families, traits_of

FOUND_GROUP = "same-input-"  # begins the name of a group that the data does not state
_LONG_OPENING = 100
_LONGEST_TEMPLATE = 100_000


class AllSeen(InputError):
    pass


@dataclass(frozen=True, slots=True)
class _Unit:
    """Related cases, by their places."""

    places: list[int]
    name: str  # its side is drawn from this
    group: str | None


def with_groups(cases: Sequence[Case]) -> list[Case]:
    """Related cases get one `group`."""
    return _grouped(cases, _units(cases, [traits_of(case) for case in cases]))


def split_cases(
    cases: Sequence[Case], test_fraction: float, seed: int, shown: Collection[Traits] = ()
) -> tuple[list[Case], list[Case]]:
    """Validation cases, then held-out cases, in their given order. Neither side is empty.

    Related cases come back with one `group`. None that was `shown`, nor its relative, is a test.
    """
    traits = [traits_of(case) for case in cases]
    units = _units(cases, traits)
    if len(units) < 2:
        related = ", all with one input, group or conversation" if len(cases) > 1 else ""
        raise InputError(
            f"The data has {counted(len(cases), 'case')}{related}. At least two independent cases "
            "are needed: one to improve on, and one to test on."
        )
    draws = [_draw(f"{seed}:{unit.name}") for unit in units]
    # Where every draw falls on one side, the one nearest to the other side crosses over.
    size = min(max(sum(draw < int(test_fraction * 2**64) for draw in draws), 1), len(units) - 1)
    seen = _related_to(traits, shown)
    # The next in line take the places of those that were seen.
    in_line = (units[place] for place in sorted(range(len(units)), key=draws.__getitem__))
    unseen = [unit for unit in in_line if seen.isdisjoint(unit.places)]
    if not unseen:
        raise AllSeen(
            "No case is left to test on: a proposer has been shown every one, or a relative of "
            "it, in an earlier run. Add new cases."
        )
    held_out = {place for unit in unseen[:size] for place in unit.places}
    sides: tuple[list[Case], list[Case]] = ([], [])
    for place, case in enumerate(_grouped(cases, units)):
        sides[place in held_out].append(case)
    return sides


def _units(cases: Sequence[Case], traits: Sequence[Traits]) -> list[_Unit]:
    firsts, apart = families(traits)
    members: dict[int, list[int]] = defaultdict(list)
    for place, first in enumerate(firsts):
        members[first].append(place)
    units = []
    for places in members.values():
        stated = (cases[place].group for place in places if place not in apart)
        if group := min(filter(None, stated), default=None):
            units.append(_Unit(places, f"group:{group}", group))
            continue
        # The shortest is a conversation's first row, which stays as that goes on.
        _, content = min((len(text := _content(cases[place])), text) for place in places)
        found = f"{FOUND_GROUP}{_draw(content):016x}" if len(places) > 1 else None
        units.append(_Unit(places, f"input:{content}", found))
    return units


def _content(case: Case) -> str:
    is_more = case.log is not None or case.scenario is not None
    return content_of([case.log or case.input, case.scenario] if is_more else case.input)


def _grouped(cases: Sequence[Case], units: Sequence[_Unit]) -> list[Case]:
    grouped = list(cases)
    for unit in units:
        for place in unit.places:
            if cases[place].group != unit.group:
                grouped[place] = replace(cases[place], group=unit.group)
    return grouped


def _related_to(traits: Sequence[Traits], shown: Collection[Traits]) -> set[int]:
    """The places of the cases that were shown, or are related to one that was."""
    if not shown:
        return set()
    firsts, _ = families([*shown, *traits])
    return {place for place, first in enumerate(firsts[len(shown) :]) if first < len(shown)}


def _draw(text: str) -> int:
    return int.from_bytes(sha256(text.encode(errors="replace")).digest()[:8])


def shared_opening_warning(val: Sequence[Case], test: Sequence[Case]) -> str | None:
    """Questions on one document are no independent cases, and a change can learn the document."""
    texts = {case.id: as_text(case.input)[:_LONGEST_TEMPLATE] for case in (*val, *test)}
    template = _common_to_most(sorted(texts.values()))

    def opening(case: Case) -> str | None:
        own = "" if case.log or case.scenario else texts[case.id].removeprefix(template)
        return own[:_LONG_OPENING] if len(own) > _LONG_OPENING else None

    seen = set(map(opening, val)) - {None}
    shared = sum(opening(case) in seen for case in test)
    if 4 * shared < len(test):
        return None
    return (
        f"{shared:,} of {counted(len(test), 'held-out case')} begin with the same long text as a "
        "validation case, so they may be no fair test. If that text is a document or a "
        "conversation, name its column as `group` under [data], which keeps it on one side."
    )


def _common_to_most(ranked: list[str]) -> str:
    """The longest opening that over half of the sorted texts have: a system prompt or template."""
    ends = list(zip(ranked, ranked[len(ranked) // 2 :], strict=False))
    tried = ends[:: 1 + len(ends) // 20]
    return max(map(os.path.commonprefix, tried), key=len)
