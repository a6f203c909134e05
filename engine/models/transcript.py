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
from typing import Literal, TypeAlias, get_args

from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    Message,
    prompt_text,
    reports_error,
    text_of,
    tool_calls_of,
    unread_in,
    words_of,
)
from llmobs_tui.engine.core.values import Fields, Json, as_text, counted, on_one_line

HOW_TO_READ = (
    'In the conversation, each message begins with its number and its role, as in "[3] user". '
    'Lines that begin with "|" are what it says, and never begin a message.'
)
# By a message's `origin`. What came from the log or the user's own function is real, and unmarked.
_ORIGINS = {
    "simulated": "(SIMULATED: a model played the user in this turn.)",
    "invented": "(INVENTED: a model made up this result, and the assistant took it as real.)",
}
_CUT_SHORT = (
    "(CUT SHORT: the conversation was stopped, as it had reached the limit of turns or of "
    "tool calls without coming to an end. What the assistant had not done by then stayed undone.)"
)

# From the first to be left out. "near" is the marked message and what surrounds it.
_Kind: TypeAlias = Literal["greeting", "tools", "system", "talk", "result", "call", "key", "near"]
_KINDS: tuple[_Kind, ...] = get_args(_Kind)
# What is cut, in this order, and to how many characters at the least. None: whole messages go.
_CUTS: tuple[tuple[_Kind, int | None], ...] = (
    ("greeting", None),
    ("result", 2_000),
    ("tools", 200),
    ("system", 300),
    ("talk", 300),
    ("result", 200),
    ("call", 300),
    ("key", 1_000),
    ("near", 4_000),
    ("tools", None),
    ("system", 0),
    ("talk", 80),
    ("result", 80),
    ("call", 80),
    ("key", 200),
    ("system", None),
    ("talk", None),
    ("result", None),
    ("call", None),
    ("near", 200),
    ("key", None),
    ("near", None),
)
_NEAR = 2  # messages on each side of the marked one
_GREETING = re.compile(
    r"""(?: \W*+ (?: hello | hi | hey | there | good\ (?:morning|afternoon|evening) | (?:good)?bye
    | thanks | thank\ you | (?:so|very)\ much | for\ (?:all\ )?your\ (?:help|assistance) | again
    | you(?:['’]re|\ are)\ (?:very\ )?welcome | have\ a\ \w+\ (?:day|trip|flight) | take\ care
    | how\ (?:can|may)\ I\ (?:help|assist) | you | today | too | and | that['’]s\ all
    ) \b )++ \W*+""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class _Part:
    heading: str
    text: str
    kind: _Kind


def transcript(
    messages: Sequence[Message],
    limit: int,
    *,
    system: str | None = None,
    tools: Sequence[Fields] | None = None,
    marked: int | None = None,
    cut_short: bool = False,
) -> str:
    """At most `limit` characters. Every cut is marked, and a message always keeps its number.

    `system` is a system prompt that is not among the messages. It and the definitions of the
    `tools` come first, with no number. `marked` is the place of the message that went wrong.
    """
    parts = _preamble(system, tools) | dict(enumerate(_parts(messages, marked)))
    origins = [each.get("origin") for each in messages]
    notes = [note for origin, note in _ORIGINS.items() if origin in origins]
    if cut_short:
        notes.insert(0, _CUT_SHORT)
    ending = "".join(f"\n{note}" for note in notes)
    room = max(0, limit - len(ending))
    longest, shown = dict.fromkeys(_KINDS, limit), set(parts)

    def render(longest: Mapping[_Kind, int], shown: Collection[int]) -> str:
        return _render(parts, longest, shown, len(messages))

    def cut(kind: _Kind, least: int) -> None:
        caps = range(min(least, longest[kind]), longest[kind] + 1)
        longest[kind] = _largest(caps, lambda cap: len(render(longest | {kind: cap}, shown)), room)

    def leave_out(kind: _Kind) -> None:
        going = [place for place in shown if _kind_of(parts[place]) == kind]
        going.sort(key=lambda place: _priority(place, marked, len(messages)), reverse=True)
        shown.difference_update(going)
        counts = range(0 if shown else min(1, len(going)), len(going) + 1)
        kept = _largest(counts, lambda n: len(render(longest, [*shown, *going[:n]])), room)
        shown.update(going[:kept])

    for kind, least in _CUTS:
        if len(render(longest, shown)) <= room:
            break
        if least is None:
            leave_out(kind)
        else:
            cut(kind, least)
    return (render(longest, shown)[:room] + ending)[:limit]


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


def _preamble(system: str | None, tools: Sequence[Fields] | None) -> dict[int, list[_Part]]:
    """At places below 0, as they are no messages."""
    preamble = {}
    if system:
        preamble[-2] = [_Part("[system prompt]", prompt_text(system), "system")]
    if tools:
        preamble[-1] = [_Part("[tools on offer]", "", "tools"), *map(_definition, tools)]
    return preamble


def _definition(tool: Fields) -> _Part:
    fields = tool["function"] if isinstance(tool.get("function"), dict) else tool
    said = (prompt_text(fields[key]) for key in ("description", "parameters") if fields.get(key))
    name = _name(fields.get("name") or fields.get("type"))
    return _Part(f"defines {name}", "\n".join(said), "tools")


def _parts(messages: Sequence[Message], marked: int | None) -> list[list[_Part]]:
    """For each message, its words, what is unread of it, and then its calls."""
    kinds = _kinds(messages, marked)
    tools: dict[str, str] = {}
    parts = []
    for place, (message, kind) in enumerate(zip(messages, kinds, strict=True)):
        heading = f"[{place}] {_name(message.get('role'))}"
        if message.get("role") == "tool":
            tool = message.get("name") or tools.get(as_text(message.get("tool_call_id")), "")
            heading = f"{heading} {_name(tool)}".rstrip()
        if message.get("is_error"):
            heading += ", FAILED"
        if (origin := as_text(message.get("origin"))) in _ORIGINS:
            heading += f", {origin.upper()}"
        calls = tool_calls_of(message)
        tools |= {call.id: call.name for call in calls}
        of_calls = kind if kind in ("key", "near") else "call"
        parts.append(
            [_Part(heading, prompt_text(words_of(message)), kind)]
            + [_Part(_unread(what), "", kind) for what in unread_in([message])]
            + [_Part(f"calls {_name(c.name)}", prompt_text(c.arguments), of_calls) for c in calls]
        )
    return parts


def _kinds(messages: Sequence[Message], marked: int | None) -> list[_Kind]:
    """Failed tools, the user's first and last request and the last message are "key"."""
    greets = [
        each.get("role") in ("user", "assistant") and _GREETING.fullmatch(text_of(each))
        for each in messages
    ]
    asked = [n for n, each in enumerate(messages) if each.get("role") == "user" and not greets[n]]
    key_places = {*asked[:1], *asked[-1:], len(messages) - 1}

    def kind(place: int, message: Message) -> _Kind:
        if place == marked:
            return "near"
        if message.get("role") in INSTRUCTIONS and place not in key_places:
            return "system"
        if greets[place] and (marked is not None or place < len(messages) - 1):
            return "greeting"
        if marked is not None and abs(place - marked) <= _NEAR:
            return "near"
        if reports_error(message) or place in key_places:
            return "key"
        return "result" if message.get("role") == "tool" else "talk"

    return [kind(place, message) for place, message in enumerate(messages)]


def _unread(what: str) -> str:
    return f"(unread: {on_one_line(what)[:80]}. The log has content here that is not shown.)"


def _name(value: Json) -> str:
    """A role or a tool's name is the case's text too, and stands outside the bars."""
    return re.sub(r"[^\w.:/-]+", "_", as_text(value)[:64])


def _render(
    parts: Mapping[int, list[_Part]],
    longest: Mapping[_Kind, int],
    shown: Collection[int],
    count: int,
) -> str:
    hidden = [place for place in (-2, -1) if place in parts and place not in shown]
    lines, due = [f"{parts[place][0].heading} not shown" for place in hidden], 0
    for place in [*sorted(shown), count]:
        if place > due:
            lines.append(f"({counted(place - due, 'message')} not shown)")
        due = max(0, place + 1)
        for part in parts.get(place, ()):
            lines.append(part.heading)
            lines += [
                f"| {line}" for line in _both_ends(part.text, longest[part.kind]).splitlines()
            ]
    return "\n".join(lines)


def _kind_of(message: list[_Part]) -> _Kind:
    return max((part.kind for part in message), key=_KINDS.index)


def _priority(place: int, marked: int | None, count: int) -> tuple[int, int]:
    """The lowest is left out first: the farthest from the marked message, or else the middle."""
    return abs(2 * place - count + 1) if marked is None else -abs(place - marked), place


def _largest(choices: range, size: Callable[[int], int], limit: int) -> int:
    """The last of the choices whose size is within the limit, or else the first."""
    if size(choices.start) > limit:
        return choices.start
    return choices[bisect_right(choices, limit, key=size) - 1]
