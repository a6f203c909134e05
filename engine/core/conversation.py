"""A conversation, whatever tool logged it. Its messages have OpenAI's chat shape.

Two keys are added to that shape, and are taken out again before a message goes to a provider:
`is_error` on the result of a tool that failed, and `reasoning` on an assistant's message.

What no reader understood stays in its place as a part of the type `unread`, and is nobody's words.
Where even the speaker is not known, the message's role is `unread` too.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import TypeAlias, TypeGuard

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.values import Fields, Json, as_text

Message: TypeAlias = Fields

INSTRUCTIONS = ("system", "developer")  # the roles of a system prompt
UNREAD = "unread"  # a role, a type of part, and a key of the metadata
DOUBTS = "doubts"  # in the metadata, a sentence for each place where the log can be read two ways
# Most logs have no flag for a tool that failed. Its result only says so.
ERROR_TEXT = re.compile(
    r"""\s*(?: (?:\w*error|\w*exception)\s*[:\-] | error\b | traceback\ \(
    | \{\s*"error"\s*:\s*(?:"[^"]|\{\s*"|true) | \{\s*"status"\s*:\s*"error" )""",
    re.IGNORECASE | re.VERBOSE,
)

# Attachments: images, sound and files as base64, which a prompt would pay for as text.
_BASE64 = r"(?:[A-Za-z0-9+/_-]++|\\/)++={0,2}"
_LEAST_CHARS = 200
_DATA_URL = re.compile(rf"data:([\w.+-]++/[\w.+-]++)(?:;[\w.=-]+?){{0,3}};base64,({_BASE64})")
# Anthropic's, Gemini's and Ollama's parts hold the bare encoding.
_BARE = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{2000,}+={0,2}")
_DATA_KEYS = ('"data": "', '"b64_json": "', '"file_data": "', '"bytes": "', '"images": ["')


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str  # the `tool_call_id` of its result; blank where the source gives none
    name: str
    arguments: str  # JSON text, as a rule


@dataclass(frozen=True, slots=True)
class Conversation:
    id: str
    messages: list[Message]
    error: str | None = None  # why it ended in an error
    score: float | None = None  # the source's own
    reason: str = ""  # the source's reason for that score
    expected: Json = None
    metadata: Fields = field(default_factory=dict)
    tools: list[Fields] = field(default_factory=list)  # the definitions, in OpenAI's shape
    # Its messages before any key was masked, if one was. Only for the digests of labels.
    unmasked: list[Message] | None = field(default=None, compare=False, repr=False)

    @property
    def input(self) -> list[Message]:
        """Up to and including the last user turn; with none, up to the model's first message."""
        roles = [message.get("role") for message in self.messages]
        if "user" in roles:
            return self.messages[: len(roles) - roles[::-1].index("user")]
        return self.messages[: roles.index("assistant")] if "assistant" in roles else self.messages

    @property
    def output(self) -> str | None:
        """The final answer's text."""
        return words_of(self.messages[-1]) if ends_in_answer(self.messages) else None

    @property
    def trace(self) -> list[Message]:
        """What lies between the input and the final answer."""
        return self.messages[len(self.input) : -1 if ends_in_answer(self.messages) else None]

    @property
    def first_user_text(self) -> str:
        return next((text_of(each) for each in self.messages if each.get("role") == "user"), "")

    @property
    def unread(self) -> Counter[str]:
        """How much of each kind held content and was not understood."""
        listed = self.metadata.get(UNREAD)
        counts = {
            as_text(each["what"]): each["count"]
            for each in (listed if isinstance(listed, list) else ())
            if isinstance(each, dict) and "what" in each and isinstance(each.get("count"), int)
        }
        return Counter(unread_in(self.messages)) | Counter(counts)

    def with_unread(self, more: Iterable[str] = ()) -> "Conversation":
        """With all that is unread listed in its metadata. `more` has no place in the messages."""
        listed = [{"what": k, "count": n} for k, n in (self.unread + Counter(more)).items()]
        return replace(self, metadata=self.metadata | {UNREAD: listed}) if listed else self

    def to_case(self) -> Case:
        """It carries what the messages do not show: the error, and how sure their reading is."""
        about = {"error": self.error} | {key: self.metadata.get(key) for key in (UNREAD, DOUBTS)}
        metadata = {key: value for key, value in about.items() if value} or None
        tools = self.tools or None
        return Case(self.id, self.input, self.expected, metadata=metadata, tools=tools)

    def to_row(self) -> Fields:
        """At once a case of a data set and a row of a results file."""
        output = self.output
        row: Fields = {"id": self.id, "input": self.input, "trace": self.trace}
        row |= {"output": output, "error": self.error, "score": self.score}
        if self.reason:
            row["reason"] = self.reason
        if self.expected is not None:
            row["expected_output"] = self.expected
        if output is not None and self.messages[-1] != {"role": "assistant", "content": output}:
            row["output_message"] = self.messages[-1]  # it holds more than text, such as reasoning
        if self.tools:
            row["tools"] = self.tools
        if self.metadata:
            row["metadata"] = self.metadata
        return row

    @classmethod
    def from_row(cls, row: Fields) -> "Conversation":
        """For a row that `to_row` made."""
        answer = row.get("output_message", row.get("output"))
        return cls(
            row["id"],
            messages_of(row["input"], row.get("trace"), answer) or [],
            row.get("error"),
            row.get("score"),
            row.get("reason", ""),
            row.get("expected_output"),
            row.get("metadata", {}),
            row.get("tools", []),
        )


def text_of(message: Message) -> str:
    """A part that is not text is shown as its type, such as "[image_url]"."""
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(map(_text_of_part, content))
    return "" if content is None else as_text(content)


def _text_of_part(part: Json) -> str:
    if not isinstance(part, dict) or "type" not in part:
        return as_text(part)
    if is_unread(part):
        return f"[unread: {part.get('what')}]"
    return as_text(part["text"]) if "text" in part else f"[{part['type']}]"


def words_of(message: Message) -> str:
    """`text_of`, without a mark for what is unread."""
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(_text_of_part(part) for part in content if not is_unread(part))
    return text_of(message)


def unread_part(what: str, value: Json) -> Fields:
    """`what` names the kind, such as 'part "hologram"'. `value` is as the log has it."""
    return {"type": UNREAD, "what": what, "value": value}


def unread_message(what: str, value: Json) -> Message:
    return {"role": UNREAD, "content": [unread_part(what, value)]}


def is_unread(part: Json) -> bool:
    return isinstance(part, dict) and part.get("type") == UNREAD


def unread_in(messages: Iterable[Message]) -> list[str]:
    """The kind of each unread part."""
    contents = (each["content"] for each in messages if isinstance(each.get("content"), list))
    return [as_text(part.get("what")) for parts in contents for part in parts if is_unread(part)]


def reports_error(message: Message) -> bool:
    says_so = message.get("role") == "tool" and ERROR_TEXT.match(text_of(message))
    return bool(message.get("is_error") or says_so)


def tool_calls_of(message: Message) -> list[ToolCall]:
    """Takes any message, since a data set's own are not checked."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return []
    return [_tool_call(call) for call in calls if isinstance(call, dict)]


def _tool_call(call: Fields) -> ToolCall:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    return ToolCall(
        as_text(call.get("id") or ""),
        as_text(function.get("name") or ""),
        as_text(function.get("arguments", "")),
    )


def ends_in_answer(messages: list[Message]) -> bool:
    """Whether the model has the last word, and asks for no tool with it."""
    if not messages:
        return False
    last = messages[-1]
    content = last.get("content")
    if content and isinstance(content, list) and all(map(is_unread, content)):
        return False
    return last.get("role") == "assistant" and content is not None and not last.get("tool_calls")


def is_chat(value: Json) -> TypeGuard[list[Message]]:
    is_list = isinstance(value, list) and len(value) > 0
    return is_list and all(isinstance(item, dict) and "role" in item for item in value)


def messages_of(case_input: Json, trace: Json, output: Json) -> list[Message] | None:
    """A case's parts as one conversation, or None where neither its input nor its trace is a chat.

    A label's `message` is a place in this list, counted from 0.
    """
    steps = trace if is_chat(trace) else []
    if not is_chat(case_input):
        if not any(text_of(each) or tool_calls_of(each) for each in steps):
            return None  # thoughts alone make no chat
        asked = as_text(case_input)
        own = (each for each in steps[:2] if each["role"] == "user" and "origin" not in each)
        is_in_trace = any(text_of(each) == asked for each in own)
        case_input = [] if is_in_trace or case_input == [] else [{"role": "user", "content": asked}]
    messages = [*case_input, *steps]
    if is_chat([output]):
        return [*messages, output]
    return messages if output is None else [*messages, {"role": "assistant", "content": output}]


def prompt_text(value: Json) -> str:
    """`as_text`, with a short placeholder for each attachment. Its hash tells two apart."""
    return _BARE.sub(_for_bare, _DATA_URL.sub(_for_url, as_text(value)))


def has_attachment(value: Json) -> bool:
    text = as_text(value)
    return len(text) > _LEAST_CHARS and prompt_text(text) != text


def _for_url(found: re.Match[str]) -> str:
    return _placeholder(found[1], found[2]) if len(found[2]) >= _LEAST_CHARS else found[0]


def _for_bare(found: re.Match[str]) -> str:
    """A gene sequence or a very long number has fewer kinds of character, and stays."""
    is_mixed = all(re.search(kind, found[0]) for kind in ("[a-z]", "[A-Z]", "[0-9]"))
    if is_mixed or found.string.endswith(_DATA_KEYS, 0, found.start()):
        return _placeholder("base64 data", found[0])
    return found[0]


def _placeholder(kind: str, encoded: str) -> str:
    kilobytes = max(1, round(len(encoded) * 3 / 4000))
    return f"[{kind}, {kilobytes:,} KB, not shown, #{sha256(encoded.encode()).hexdigest()[:6]}]"
