"""A conversation as a person reads it, on a screen or in a report. All text is still unescaped."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.conversation import ERROR_TEXT, Conversation, Message, tool_calls_of
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Json, as_text, on_one_line, shorten

Kind: TypeAlias = Literal["system", "user", "assistant", "reasoning", "tool"]

_KINDS: dict[str, Kind] = {"system": "system", "developer": "system", "user": "user"}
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
    message: int  # its place among the messages; for a tool call, that of the caller
    text: str  # for a tool call, the result
    role: str = ""  # as it was logged
    tool: str = ""
    arguments: str = ""
    result_message: int | None = None  # None where the log has no result for the call
    is_error: bool = False

    @property
    def whole(self) -> str:
        return f"{self.tool}({self.arguments})\n\n{self.text}" if self.kind == "tool" else self.text

    def has(self, words: str) -> bool:
        return words.lower() in self.whole.lower()


def steps_of(conversation: Conversation) -> list[Step]:
    steps: list[Step] = []
    unanswered: list[tuple[str, Step]] = []
    for place, message in enumerate(conversation.messages):
        role, text = as_text(message.get("role")), content_text(message.get("content"))
        if role in ("tool", "function"):
            if (step := _take_call(unanswered, _text(message.get("tool_call_id")))) is None:
                steps.append(step := Step("tool", place, "", role, _text(message.get("name"))))
            step.text, step.result_message = _unescaped(text), place
            step.is_error = bool(message.get("is_error") or ERROR_TEXT.match(text))
            continue
        if reasoning := content_text(message.get("reasoning")):
            steps.append(Step("reasoning", place, reasoning, role))
        calls = list(_calls(message, place))
        text = text or _text(message.get("refusal"))
        if text.strip() or not calls:
            steps.append(Step(_KINDS.get(role, "assistant"), place, text, role))
        steps += (step for _, step in calls)
        unanswered += calls
    return steps


def step_at(steps: Sequence[Step], message: int) -> int | None:
    """The first step that shows the message at this place."""
    return next(
        (
            index
            for index, step in enumerate(steps)
            if step.kind != "reasoning" and message in (step.message, step.result_message)
        ),
        None,
    )


def users_words(steps: Sequence[Step]) -> str:
    """For a row of a list. The turns are joined, since the first is often only a greeting."""
    said = [step.text for step in steps if step.kind == "user"] or [s.text for s in steps[-1:]]
    return shorten(" / ".join(on_one_line(text[:_WORDS]) for text in said[:8]), _WORDS)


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
    return unanswered.pop(max(fitting, key=lambda index: unanswered[index][1].message))[1]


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


def _text(value: Json) -> str:
    return "" if value is None else as_text(value)
