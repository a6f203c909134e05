"""A conversation as a person reads it, on a screen or in a report. All text is still unescaped."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.conversation import (
    DOUBTS,
    ERROR_TEXT,
    UNREAD,
    Conversation,
    Message,
    is_unread,
    tool_calls_of,
)
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Fields, Json, as_text, counted, on_one_line, shorten

Kind: TypeAlias = Literal[
    "system",
    "user",
    "assistant",
    "reasoning",
    "tool",
    "unread",
    # These are no messages.
    "scenario",
    "tools",  # their definitions
    "shared",  # stands for the folded beginning of conversations that are side by side
    "stopped",  # why a re-run did not come to its end
    "end",  # of one side
]

_KINDS: dict[str, Kind] = {"system": "system", "developer": "system", "user": "user"}
_ORIGINS = {"user": ("simulated",), "tool": ("function", "recorded", "invented")}
_GREETING = re.compile(
    r"\s*(?:hello|hi|hey|good (?:morning|afternoon|evening))(?: there)?\s*(?:[!,.]+\s*|$)",
    re.IGNORECASE,
)
_LARGEST_JSON = 200_000  # characters; a longer text is shown as it is
_WORDS = 300
_IMAGE_STARTS = ("iVBORw0KGgo", "/9j/4", "R0lGOD", "UklGR")  # PNG, JPEG, GIF and WebP in base64
_ENCODED = re.compile(
    rf"(?:data:([\w.+-]+)/[\w.+-]+;base64,|{'|'.join(_IMAGE_STARTS)})[A-Za-z0-9+/=]{{40,}}"
)


@dataclass(slots=True)
class Step:
    """What one party said, or one tool call together with its result."""

    kind: Kind
    message: int | None  # its place among the messages; for a tool call, that of the caller
    text: str  # for a tool call, the result
    role: str = ""  # as it was logged
    tool: str = ""
    arguments: str = ""
    result_message: int | None = None  # None where the log has no result for the call
    is_error: bool = False
    origin: str = ""  # in a re-run, of a simulated turn or a tool's result
    title: str = ""  # what its text is, where that is folded and the kind does not say
    mark: str = ""  # in a report, who says that it is the first that went wrong

    @property
    def whole(self) -> str:
        return f"{self.tool}({self.arguments})\n\n{self.text}" if self.kind == "tool" else self.text

    @property
    def is_message(self) -> bool:
        return self.message is not None and self.kind != "stopped"

    @property
    def is_prompt(self) -> bool:
        """All conversations of an app have it, and with it most of the domain's words."""
        return self.kind in ("system", "tools")

    @property
    def is_folded(self) -> bool:
        """To one line, until it is opened."""
        return self.is_prompt or self.kind in ("reasoning", "tool", "unread", "shared")

    @property
    def is_made_up(self) -> bool:
        return self.origin in ("simulated", "invented")

    def has(self, words: str) -> bool:
        return self.kind != "shared" and words.lower() in self.whole.lower()

    def is_like(self, other: "Step") -> bool:
        """Whatever their origins, and however their JSON is spaced or ordered."""
        if (self.kind, self.tool, self.is_error) != (other.kind, other.tool, other.is_error):
            return False
        texts = ((self.arguments, other.arguments), (self.text, other.text))
        return all(own == theirs or _canonical(own) == _canonical(theirs) for own, theirs in texts)


def preamble(
    tools: Sequence[Fields] | None, system: str | None = None, scenario: str | None = None
) -> list[Step]:
    """What goes with a conversation, and is none of its messages."""
    steps = []
    if system:
        steps.append(Step("system", None, system, title="as logged; the app's prompt replaced it"))
    if tools:
        defined = [_definition(each) for each in tools]
        names = ", ".join(name for name, _ in defined)
        text = "\n\n".join(f"{name}{rest}" for name, rest in defined)
        title = f"{counted(len(tools), 'logged definition')}: {names}"
        steps.append(Step("tools", None, text, title=title))
    return [*steps, Step("scenario", None, scenario)] if scenario else steps


def _definition(tool: Json) -> tuple[str, str]:
    """Its name, and all else that it says."""
    function = tool.get("function", tool) if isinstance(tool, dict) else tool
    rest = dict(function) if isinstance(function, dict) else {"definition": function}
    name, about = _text(rest.pop("name", None) or rest.get("type")), rest.pop("description", None)
    lines = [f": {_text(about)}" if about else ""]
    match rest.get("parameters"):
        case {"properties": dict(properties), **schema}:
            lines += [f"{key}: {in_brief(as_text(each))}" for key, each in properties.items()]
            del rest["parameters"]
            rest |= {str(key): each for key, each in schema.items() if key != "type"}
    return name, "\n  ".join(lines + [f"({key}: {_brief(each)})" for key, each in rest.items()])


def steps_of(conversation: Conversation) -> list[Step]:
    steps: list[Step] = []
    unanswered: list[tuple[str, Step]] = []
    messages = conversation.messages
    for place, message in enumerate(messages):
        role, (text, unread) = as_text(message.get("role")), _read(message, place)
        if role == UNREAD:
            steps += unread or [Step("unread", place, text, role)]
            continue
        origin = message["origin"] if message.get("origin") in _ORIGINS.get(role, ()) else ""
        if role in ("tool", "function"):
            if (step := _take_call(unanswered, _text(message.get("tool_call_id")))) is None:
                steps.append(step := Step("tool", place, "", role, _text(message.get("name"))))
            step.text = _unescaped(text) or ("(unread)" if unread else "")
            step.result_message, step.origin = place, origin
            step.is_error = bool(message.get("is_error") or ERROR_TEXT.match(text))
            steps += unread
            continue
        if reasoning := content_text(message.get("reasoning")):
            steps.append(Step("reasoning", place, reasoning, role))
        calls = list(_calls(message, place))
        text = text or _text(message.get("refusal"))
        goes_on = reasoning and any(e.get("role") == role for e in messages[place + 1 : place + 2])
        if text.strip() or not (calls or unread or goes_on):
            steps.append(Step(_KINDS.get(role, "assistant"), place, text, role, origin=origin))
        steps += [*unread, *(step for _, step in calls)]
        unanswered += calls
    return steps


def _read(message: Message, place: int) -> tuple[str, list[Step]]:
    """Its text, and a step for each part that is nobody's words."""
    content, role = message.get("content"), as_text(message.get("role"))
    if not (isinstance(content, list) and any(map(is_unread, content))):
        return content_text(content), []
    within = "" if role == UNREAD else f", in a message of the {role}"
    unread = [
        Step("unread", place, as_text(part.get("value")), role, title=f"{part.get('what')}{within}")
        for part in filter(is_unread, content)
    ]
    return content_text([part for part in content if not is_unread(part)] or None), unread


def step_at(steps: Sequence[Step], message: int) -> int | None:
    """The first step that shows the message at this place, and its thoughts only if none does."""
    found = (i for i, step in enumerate(steps) if message in (step.message, step.result_message))
    return min(found, key=lambda index: steps[index].kind == "reasoning", default=None)


def tool_errors(steps: Sequence[Step]) -> int:
    return sum(step.is_error and step.kind == "tool" for step in steps)


def users_words(steps: Sequence[Step]) -> str:
    """For a row of a list. The turns are joined, and a greeting tells no two rows apart."""
    said = [step.text[:_WORDS] for step in steps if step.kind == "user"][:8]
    said = said or [step.text[:_WORDS] for step in steps if step.kind != "unread"][-1:]
    rest = [text[found.end() :] if (found := _GREETING.match(text)) else text for text in said]
    return shorten(" / ".join(map(on_one_line, [*filter(None, rest)] or said)), _WORDS)


def doubts_about(conversation: Conversation) -> list[str]:
    """Where its log may not have been read as it happened."""
    doubts = conversation.metadata.get(DOUBTS)
    notes = (
        [f"Unsure of this reading: {as_text(each)}" for each in doubts]
        if isinstance(doubts, list)
        else []
    )
    if unread := conversation.unread:
        kinds = (what if count == 1 else f"{what} ×{count:,}" for what, count in unread.items())
        notes.append(f"Unread in its log: {', '.join(kinds)}")
    return notes


def content_text(content: Json) -> str:
    """A message's text. Pictures, sound and files are named, and their data is left out."""
    if isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content):
        return "\n".join(map(_part_text, content)) if content else "[]"
    text = _text(content)
    if ";base64," in text or any(start in text for start in _IMAGE_STARTS):
        return _ENCODED.sub(_placeholder, text)
    return text


def in_brief(text: str, arguments: str = "") -> str:
    """JSON without its quotes, as `id=7, items=[{sku=A1}]`, and any other text as it is.

    Fields that only echo the call's `arguments` go last, where a line is cut.
    """
    value, given = _parsed(text), _parsed(arguments)
    if not isinstance(value, dict):
        return _brief(value) if isinstance(value, list) else text
    echoes = given.items() if isinstance(given, dict) else ()
    return _brief(dict(sorted(value.items(), key=lambda field: field in echoes)))[1:-1]


def _brief(value: Json) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}={_brief(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_brief, value)) + "]"
    return as_text(value) or '""'


def laid_out(text: str) -> str:
    """JSON with a line for each field or item, which reads better than one for each bracket."""
    value = _parsed(text)
    if isinstance(value, list) and value:
        return "\n".join(f"- {as_text(item)}" for item in value)
    if not (isinstance(value, dict) and value):
        return text
    lines = []
    for name, each in value.items():
        if isinstance(each, list) and each and isinstance(each[0], dict):
            lines += [f"{name}:", *(f"  - {as_text(item)}" for item in each)]
        else:
            lines.append(f"{name}: {as_text(each)}")
    return "\n".join(lines)


def _calls(message: Message, place: int) -> Iterator[tuple[str, Step]]:
    for call in tool_calls_of(message):
        arguments = _unescaped(content_text(call.arguments))
        yield call.id, Step("tool", place, "", "tool", call.name, arguments)


def _take_call(unanswered: list[tuple[str, Step]], call_id: str) -> Step | None:
    """Logs reuse ids or leave them out, so of those that fit it is the last caller's first."""
    fitting = [
        i for i, (own, _) in enumerate(unanswered) if own == call_id or not (own and call_id)
    ]
    if not fitting:
        return None
    return unanswered.pop(max(fitting, key=lambda at: unanswered[at][1].message or 0))[1]


def _part_text(part: dict[str, Json]) -> str:
    kind = as_text(part["type"])
    if isinstance(text := part.get("text", part.get("refusal")), str) and len(part) <= 4:
        return content_text(text)
    if medium := next((name for name in ("image", "audio", "file") if name in kind), None):
        source = part.get(kind, part.get("source"))
        fields = source if isinstance(source, dict) else {"url": source}
        name = _text(fields.get("filename") or fields.get("url"))
        if name and not name.startswith("data:"):
            return f"[{medium}: {shorten(name, 200)}]"
        return f"[{medium}, {_size(as_text(part))}]"
    return content_text(as_text(part))


def _placeholder(match: re.Match[str]) -> str:
    return f"[{match[1] if match[1] in ('audio', 'application') else 'image'}, {_size(match[0])}]"


def _size(encoded: str) -> str:
    return f"{max(1, len(encoded) * 3 // 4000):,} kB"


def _unescaped(text: str) -> str:
    """JSON writers turn "é" into "\\u00e9", which nobody would search for."""
    if "\\u" in text and isinstance(value := _parsed(text), dict | list):
        return as_text(value)
    return text


def _parsed(text: str) -> Json:
    try:
        return parse_json(text) if len(text) <= _LARGEST_JSON else None
    except ValueError:
        return None


def _canonical(text: str) -> str:
    return text.strip() if (value := _parsed(text)) is None else json.dumps(value, sort_keys=True)


def _text(value: Json) -> str:
    return "" if value is None else as_text(value)
