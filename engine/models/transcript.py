"""A conversation as a model reads it: numbered messages, cut to a given size.

    [0] user
    | Cancel my order.
    [1] assistant
    calls cancel_order
    | {"id": 7}
    [2] tool cancel_order, FAILED
    | No such order.

The numbers are places in `core.conversation.messages_of`, as a label's `message` is. Every line
of a case's own text begins with a bar, so none can pass for another message.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    Message,
    prompt_text,
    reports_error,
    text_of,
    tool_calls_of,
)
from llmobs_tui.engine.core.values import Json, as_text, counted

HOW_TO_READ = (
    'In the conversation, each message begins with its number and its role, as in "[3] user". '
    'Lines that begin with "|" are what it says, and never begin a message.'
)

_Kind: TypeAlias = Literal["system", "result", "talk", "call", "key"]
# What is cut, in this order, and to how many characters at the least.
_CUTS: tuple[tuple[_Kind, int], ...] = (
    ("result", 2_000),
    ("system", 300),
    ("result", 200),
    ("talk", 300),
    ("call", 300),
    ("key", 1_000),
    ("system", 0),
    ("result", 0),
    ("talk", 80),
    ("call", 80),
    ("key", 200),
)
_LEFT_OUT_FIRST: tuple[_Kind, ...] = ("system", "talk", "result", "call", "key")


@dataclass(frozen=True, slots=True)
class _Part:
    heading: str
    text: str
    kind: _Kind


def transcript(messages: Sequence[Message], limit: int) -> str:
    """At most `limit` characters. Every cut is marked, and a message always keeps its number.

    The last to be cut are failed tools, the last user turn and the last message.
    Whole messages are left out only when even their first words do not fit.
    """
    parts = _parts(messages)
    longest = dict.fromkeys(_LEFT_OUT_FIRST, limit)
    everything = range(len(parts))
    for kind, least in _CUTS:
        if len(text := _render(parts, longest, everything)) <= limit:
            return text

        def size(cap: int, kind: _Kind = kind) -> int:
            return len(_render(parts, longest | {kind: cap}, everything))

        longest[kind] = _largest(range(min(least, longest[kind]), longest[kind] + 1), size, limit)
    ranked = _by_priority(parts)
    count = _largest(
        range(1, len(parts) + 1), lambda n: len(_render(parts, longest, ranked[:n])), limit
    )
    return _render(parts, longest, ranked[:count])[:limit]


def fitted(value: Json, limit: int) -> str:
    """Any value as text. Both ends of a long one stay, as an answer or an error comes last."""
    return _both_ends(prompt_text(as_text(value, indent=1)), limit)


def _both_ends(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    end = limit // 2
    gap = f"[{len(text) - limit:,} characters are not shown here]"
    cut = "\n".join(filter(None, [text[: limit - end], gap, text[len(text) - end :]]))
    return min(text, cut, key=len)


def _parts(messages: Sequence[Message]) -> list[list[_Part]]:
    """For each message, its words and then its calls."""
    asked = [place for place, each in enumerate(messages) if each.get("role") == "user"]
    key_places = {*asked[-1:], len(messages) - 1}
    tools: dict[str, str] = {}
    parts = []
    for place, message in enumerate(messages):
        role = _name(message.get("role"))
        heading = f"[{place}] {role}"
        kind: _Kind = "system" if role in INSTRUCTIONS else "talk"
        if role == "tool":
            tool = message.get("name") or tools.get(as_text(message.get("tool_call_id")), "")
            heading, kind = f"{heading} {_name(tool)}".rstrip(), "result"
        if message.get("is_error"):
            heading += ", FAILED"
        if reports_error(message) or place in key_places:
            kind = "key"
        calls = tool_calls_of(message)
        tools |= {call.id: call.name for call in calls}
        of_calls: _Kind = "key" if kind == "key" else "call"
        parts.append(
            [_Part(heading, prompt_text(text_of(message)), kind)]
            + [_Part(f"calls {_name(c.name)}", prompt_text(c.arguments), of_calls) for c in calls]
        )
    return parts


def _name(value: Json) -> str:
    """A role or a tool's name is the case's text too, and stands outside the bars."""
    return re.sub(r"[^\w.:/-]+", "_", as_text(value)[:64])


def _render(
    parts: Sequence[list[_Part]], longest: Mapping[_Kind, int], shown: Collection[int]
) -> str:
    lines, due = [], 0
    for place in [*sorted(shown), len(parts)]:
        if place > due:
            lines.append(f"({counted(place - due, 'message')} not shown)")
        due = place + 1
        for part in parts[place] if place < len(parts) else ():
            lines.append(part.heading)
            lines += [
                f"| {line}" for line in _both_ends(part.text, longest[part.kind]).splitlines()
            ]
    return "\n".join(lines)


def _by_priority(parts: Sequence[list[_Part]]) -> list[int]:
    """The places, from the last to be left out. Of one kind, the middle goes first."""

    def priority(place: int) -> tuple[int, int, int]:
        kind = max(_LEFT_OUT_FIRST.index(part.kind) for part in parts[place])
        return kind, abs(2 * place - len(parts) + 1), place

    return sorted(range(len(parts)), key=priority, reverse=True)


def _largest(choices: range, size: Callable[[int], int], limit: int) -> int:
    """The last of the choices whose size is within the limit, or else the first."""
    if size(choices.start) > limit:
        return choices.start
    return choices[bisect_right(choices, limit, key=size) - 1]
