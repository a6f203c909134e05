"""Requests, replies and errors of any model, and messages in a form that any provider accepts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal, Protocol
from uuid import uuid4

from llmobs_tui.engine.core.conversation import UNREAD, Message, is_unread
from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.values import Json, as_text

# Anthropic allows only these characters in a call's id, and OpenAI only this many.
_PORTABLE_ID = re.compile(r"[\w-]{1,40}", re.ASCII)
_RESULT_PARTS = ("text", "image_url", "file")
NO_RESULT = "(No result was recorded.)"
# A message's key for what its provider wants back in the same conversation, such as signatures.
SIGNED = "signed"
_SENT_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", "refusal"}


@dataclass(frozen=True)
class ChatRequest:
    system: str | None
    messages: Sequence[Message]
    tools: Sequence[dict[str, Json]] = ()  # definitions, in OpenAI's shape

    @classmethod
    def of(cls, prompt: str, system: str | None = None) -> "ChatRequest":
        return cls(system, [{"role": "user", "content": prompt}])

    def followed_by(self, reply: str, complaint: str) -> "ChatRequest":
        """The same conversation, with an unusable reply sent back."""
        turns = [{"role": "assistant", "content": reply}, {"role": "user", "content": complaint}]
        return replace(self, messages=[*self.messages, *turns])


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None  # None: the price is unknown
    is_estimate: bool = False  # the reply was not read, though the provider may bill it


@dataclass(frozen=True)
class Quote:
    """The dollars that a call will probably cost, and that it could."""

    likely: float = 0.0
    most: float = 0.0


@dataclass(frozen=True)
class ChatReply:
    text: str
    usage: Usage
    thoughts: str = ""
    tool_calls: Sequence[dict[str, Json]] = ()  # in OpenAI's shape
    paused_turn: Message | None = None  # to be sent back, so that the model goes on
    fault: str | None = None  # why it cannot be used. A client raises this as a `ModelError`
    signed: Json = None  # in the dialect's own form

    @property
    def message(self) -> Message:
        """For the history of the next request. `SIGNED` is not for storing."""
        ids = (each["id"] or f"call_{uuid4().hex[:24]}" for each in self.tool_calls)
        calls = [call | {"id": call_id} for call, call_id in zip(self.tool_calls, ids, strict=True)]
        more = {"tool_calls": calls, "reasoning": self.thoughts, SIGNED: self.signed}
        return {"role": "assistant", "content": self.text or None} | {
            key: value for key, value in more.items() if value
        }


@dataclass
class CallTally:
    """The time and usage of the attempts at one request."""

    seconds: float = 0.0  # of the last. Pauses and waits between attempts are no latency
    usages: list[Usage] = field(default_factory=list)


class ModelError(ExpectedError):
    """`kind` says what to do about it.

    transient: try again. rate_limit: try again, more slowly. request: this request will never work.
    access: none will, until a person fixes the key, the quota, the address or the model's name.
    """

    title = "The model failed"

    def __init__(
        self,
        message: str,
        kind: Literal["transient", "rate_limit", "request", "access"] = "request",
        *,
        retry_after: float | None = None,
        usage: Usage | None = None,
        raw_reply: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.usage = usage  # a reply that was cut off is still paid for
        self.raw_reply = raw_reply

    @property
    def fails_every_call(self) -> bool:
        """Once the retries are used up, other requests would fail too."""
        return self.kind in ("access", "rate_limit")


class SettingRefused(ModelError):
    """Every call will be refused, until a person changes what the message names."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "access")


class Unexplained(ModelError):
    """A refusal that names neither a setting nor a fault of this input."""


class CutOff(ModelError):
    """The reply reached the limit of output."""


class Unreachable(ModelError):
    """No connection. Worth another try, but when it lasts, no request can work."""


class KeyRefused(ModelError):
    """The server does not take this key."""


class KeyExpired(KeyRefused):
    """Worth one more try, since a new key can be had."""


class ChatClient(Protocol):
    label: str

    async def prepare(self) -> None:
        """Work that is no part of a call's time, such as an import or fetching a key."""

    def quote(self, request: ChatRequest) -> Quote: ...

    async def send(self, request: ChatRequest) -> ChatReply: ...

    async def close(self) -> None: ...


class Model(Protocol):
    """A client behind the meter, which is what roles are given: metered, with retries."""

    @property
    def label(self) -> str: ...

    async def ask(self, request: ChatRequest) -> str:
        """The answer, without the model's thoughts.

        Raises `ModelError` when this call has failed for good, `RunStopped` when all would.
        """

    async def complete(self, request: ChatRequest, tally: CallTally) -> ChatReply:
        """As `ask`, with thoughts and tool calls. `tally` is filled in however it ends."""

    def warn(self, key: str, message: str) -> None:
        """Adds a warning to the run, unless it has one under this key."""

    def expect_new_cost(self) -> None:
        """Says that earlier calls are no guide to what the next ones cost."""


def parts_of(content: Json) -> list[dict[str, Json]]:
    """Content as a list of typed parts."""
    if _is_parts(content):
        return list(content)
    return [] if content is None else [{"type": "text", "text": as_text(content)}]


def content_text(content: Json) -> str:
    """Images, thinking and tool calls are left out."""
    return "".join(as_text(part.get("text")) for part in parts_of(content) if is_text(part))


def is_text(part: dict[str, Json]) -> bool:
    return bool(part["type"] == "text")


def tool_call(call_id: Json, name: Json, arguments: Json) -> dict[str, Json]:
    function = {"name": name, "arguments": as_text(arguments or {})}
    return {"id": call_id, "type": "function", "function": function}


def rough_tokens(request: ChatRequest) -> int:
    """An estimate of the request's tokens, without the model's own tokeniser."""
    calls = [each["tool_calls"] for each in request.messages if each.get("tool_calls")]
    return (
        1 + (len(_all_text(request)) + sum(map(len, map(as_text, [*request.tools, *calls])))) // 4
    )


def fewest_tokens(request: ChatRequest) -> int:
    """No usual tokeniser gets more than a word, or more than eight letters, into a token."""
    words = _all_text(request).split()
    return max(len(words), sum(map(len, words)) // 8)


def _all_text(request: ChatRequest) -> bytes:
    texts = [
        request.system or "",
        *(content_text(each.get("content")) for each in request.messages),
    ]
    return "\n".join(texts).encode(errors="replace")


def replayable(messages: Sequence[Message]) -> list[Message]:
    """Without thoughts, and with one result after each tool call, as every provider demands.

    Our own keys and what was not understood are left out. `is_error` and `SIGNED` stay, for the
    dialects to put in their own words.
    """
    replay = _Replay()
    for message in messages:
        replay.add(message)
    replay.close_calls()
    return replay.messages


class _Replay:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._unanswered: list[tuple[Json, str]] = []  # each call's id as logged, and as sent
        self._used_ids: set[str] = set()
        self._spare_ids: Iterator[str] = (f"call_{number}" for number in count(1))

    def add(self, logged: Message) -> None:
        kept = _SENT_KEYS | {"is_error", SIGNED}
        message = {key: value for key, value in logged.items() if key in kept}
        content = message.get("content")
        is_result = message.get("role") == "tool"
        if isinstance(content, list) and any(map(is_unread, content)):
            message["content"] = content = [each for each in content if not is_unread(each)] or None
            if not (content or is_result or message.get("tool_calls")):
                return
        if message.get("role") == UNREAD:
            return
        if _is_known_parts(content) if is_result else _is_parts(content):
            message["content"] = list(map(_in_full, message["content"]))
        elif content is not None:
            message["content"] = as_text(content)
        if is_result:
            self._add_result(message)
            return
        self.close_calls()
        message.pop("is_error", None)
        calls = message.pop("tool_calls", None)
        if calls and isinstance(calls, list):
            message["tool_calls"] = [self._open(call) for call in calls if isinstance(call, dict)]
        elif message.get("role") == "assistant" and not (content or message.get("function_call")):
            return
        self.messages.append(message)

    def close_calls(self) -> None:
        for _, call_id in self._unanswered:
            self.messages.append({"role": "tool", "tool_call_id": call_id, "content": NO_RESULT})
        self._unanswered.clear()

    def _open(self, call: dict[str, Json]) -> dict[str, Json]:
        call_id = str(call.get("id") or "")
        while not _PORTABLE_ID.fullmatch(call_id) or call_id in self._used_ids:
            call_id = next(self._spare_ids)
        self._used_ids.add(call_id)
        self._unanswered.append((call.get("id"), call_id))
        if isinstance(function := call.get("function"), dict):
            return tool_call(call_id, function.get("name"), function.get("arguments"))
        return call | {"id": call_id}

    def _add_result(self, message: Message) -> None:
        wanted, content = message.get("tool_call_id"), message.get("content") or ""
        for place, (logged_id, call_id) in enumerate(self._unanswered):
            # Some logs keep no ids, and give results in the order of the calls.
            if logged_id == wanted or not (logged_id and wanted):
                del self._unanswered[place]
                self.messages.append(message | {"tool_call_id": call_id, "content": content})
                return
        self.close_calls()
        preface = {"type": "text", "text": "A tool's result:\n"}
        self.messages.append({"role": "user", "content": [preface, *parts_of(content or None)]})


def _in_full(part: dict[str, Json]) -> dict[str, Json]:
    """Some libraries log an image's address bare, or with the marks of their own cache."""
    part = {key: value for key, value in part.items() if key != "cache_control"}
    if part["type"] == "image_url" and isinstance(url := part.get("image_url"), str):
        return part | {"image_url": {"url": url}}
    return part


def _is_parts(content: Json) -> bool:
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, dict) and "type" in part for part in content)


def _is_known_parts(content: Json) -> bool:
    """A tool may return rows that have a `type` of their own."""
    return _is_parts(content) and all(part["type"] in _RESULT_PARTS for part in content)
