"""The split into validation and test cases.

It depends on content alone: reordering rows or correcting a reference moves no case, and nor does
appending rows, unless they join two groups.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import as_text, counted
from llmobs_tui.engine.data.ids import content_of

_LONG_OPENING = 100
_LONGEST_TEMPLATE = 100_000


def split_cases(
    cases: Sequence[Case], test_fraction: float, seed: int
) -> tuple[list[Case], list[Case]]:
    """Validation cases, then test cases, in their given order. Neither side is empty.

    Cases that are linked by a group or an identical input come back with one `group`.
    """
    cases, draws = _linked(cases, seed)
    lowest, highest = min(draws, default=0), max(draws, default=0)
    if lowest == highest:
        linked = ", all with one input or group" if len(cases) > 1 else ""
        raise InputError(
            f"The data has {counted(len(cases), 'case')}{linked}. At least two independent cases "
            "are needed: one to improve on, and one to test on."
        )
    # Where every draw falls on one side, the one nearest to the other side crosses over.
    bound = min(max(int(test_fraction * 2**64), lowest + 1), highest)
    val = [case for case, draw in zip(cases, draws, strict=True) if draw >= bound]
    test = [case for case, draw in zip(cases, draws, strict=True) if draw < bound]
    return val, test


def _linked(cases: Sequence[Case], seed: int) -> tuple[list[Case], list[int]]:
    """The cases with their final groups, and for each the draw that decides its side."""
    draws = [_draw(seed, "input", content_of(case.input)) for case in cases]
    groups = _Groups()
    seen: set[int] = set()
    repeated: set[int] = set()
    group_of_input: dict[int, str] = {}
    for case, draw in zip(cases, draws, strict=True):
        (repeated if draw in seen else seen).add(draw)
        if case.group is not None:
            groups.join(case.group, group_of_input.setdefault(draw, case.group))
    linked = list(cases)
    for index, (case, draw) in enumerate(zip(cases, draws, strict=True)):
        if draw in group_of_input:
            name = groups.name_of(group_of_input[draw])
            draws[index] = _draw(seed, "group", name)
        elif draw in repeated:
            name = f"same-input-{draw:016x}"
        else:
            continue
        if name != case.group:
            linked[index] = replace(case, group=name)
    return linked, draws


def _draw(seed: int, kind: str, content: str) -> int:
    return int.from_bytes(sha256(f"{seed}:{kind}:{content}".encode(errors="replace")).digest()[:8])


class _Groups:
    """Groups that share an input become one, under the name that sorts first."""

    def __init__(self) -> None:
        self._joined_to: dict[str, str] = {}

    def join(self, one: str, other: str) -> None:
        first, last = sorted((self.name_of(one), self.name_of(other)))
        if first != last:
            self._joined_to[last] = first

    def name_of(self, group: str) -> str:
        passed = []
        while group in self._joined_to:
            passed.append(group)
            group = self._joined_to[group]
        self._joined_to.update(dict.fromkeys(passed, group))
        return group


def shared_opening_warning(val: Sequence[Case], test: Sequence[Case]) -> str | None:
    """Questions on one document are no independent cases, and a change can learn the document."""
    texts = {case.id: as_text(case.input)[:_LONGEST_TEMPLATE] for case in (*val, *test)}
    template = _common_to_most(sorted(texts.values()))

    def opening(case: Case) -> str | None:
        own = texts[case.id].removeprefix(template)
        return own[:_LONG_OPENING] if len(own) > _LONG_OPENING else None

    seen = set(map(opening, val)) - {None}
    shared = sum(opening(case) in seen for case in test)
    if 4 * shared < len(test):
        return None
    return (
        f"{shared:,} of {counted(len(test), 'test case')} begin with the same long text as a "
        "validation case, so they may be no fair test. If that text is a document or a "
        "conversation, name its column as `group` under [data], which keeps it on one side."
    )


def _common_to_most(ranked: list[str]) -> str:
    """The longest opening that over half of the sorted texts have: a system prompt or template."""
    ends = list(zip(ranked, ranked[len(ranked) // 2 :], strict=False))
    tried = ends[:: 1 + len(ends) // 20]
    return max(map(os.path.commonprefix, tried), key=len)
