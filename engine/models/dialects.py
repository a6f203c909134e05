"""The three wire formats: OpenAI's chat completions and responses, and Anthropic's messages."""

import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol
from urllib.parse import urlsplit

from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.core.conversation import Message
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.models.chat import (
    SIGNED,
    ChatReply,
    ChatRequest,
    Usage,
    content_text,
    is_text,
    parts_of,
    replayable,
    rough_tokens,
    tool_call,
)

# Anthropic demands a limit, and thinking counts against it. Others get one only from `params`.
ANTHROPIC_MAX_TOKENS = 32_000
# No model caches fewer than 512 tokens.
_SHORTEST_CACHED_CHARS = 2000
_NO_PARAMETERS = {"type": "object", "properties": {}}
_CACHED = {"cache_control": {"type": "ephemeral"}}
_NEEDS_SIGNATURES = re.compile(r"gemini-(?![12][.-])")
# Google's documented stand-in, for a call that the model did not make in this conversation.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")
# After these, what text there is may be a part of an answer. Other makers add to OpenAI's list.
_CHAT_BROKEN_OFF = ("content_filter", "error", "abort", "insufficient_system_resource")
_ANTHROPIC_BROKEN_OFF = ("refusal", "model_context_window_exceeded", "schema_enforcement_failed")


@dataclass(frozen=True)
class Tokens:
    input: int  # cached ones included
    output: int
    cache_read: int = 0
    cache_write: int = 0
    tier: str = ""  # of service


class Dialect(Protocol):
    """The readers raise LookupError, TypeError or AttributeError for a reply of another shape."""

    route: str
    token_limit: str  # the name of that parameter

    def body(self, request: ChatRequest) -> dict[str, Json]: ...

    def read(self, reply: Json) -> ChatReply: ...

    def tokens(self, usage: Json) -> Tokens: ...


class ChatDialect:
    route = "/chat/completions"
    token_limit = "max_completion_tokens"

    def __init__(self, *, needs_signatures: bool = False) -> None:
        self._needs_signatures = needs_signatures

    def body(self, request: ChatRequest) -> dict[str, Json]:
        messages = [{"role": "system", "content": request.system}] if request.system else []
        for are_results, group in groupby(replayable(request.messages), _is_result):
            turns = list(group)
            messages += self._results(turns) if are_results else map(self._turn, turns)
        return _given(messages=messages, tools=list(request.tools))

    def _turn(self, message: Message) -> Message:
        signed = message.pop(SIGNED, None) or {}
        calls = message.get("tool_calls", [])
        for call, extra in zip(calls, signed.get("calls", ()), strict=False):
            call |= _given(extra_content=extra)
        # Of calls that were made together, only the first is signed.
        if calls and self._needs_signatures and not signed:
            calls[0]["extra_content"] = _NO_SIGNATURE
        return message | dict(signed.get("message", {}))

    def _results(self, results: list[Message]) -> list[Message]:
        """A tool's message holds only text here, so its images follow as the user's."""
        images = []
        for result in results:
            result.pop("is_error", None)
            parts = parts_of(result["content"])
            if shown := [part for part in parts if part["type"] == "image_url"]:
                result["content"] = content_text(parts)
                images += shown
        return [*results, {"role": "user", "content": images}] if images else results

    def read(self, reply: Json) -> ChatReply:
        choice = reply["choices"][0]
        message, ending = choice["message"], choice.get("finish_reason")
        content = message.get("content")
        text, fault = _reply_text(content), None
        if ending in ("length", "model_length"):
            fault = (
                f'was cut off at the token limit (finish_reason "{ending}"). Raise '
                "`max_completion_tokens` or `max_tokens` in `params`, or the server's context size"
            )
        elif ending in _CHAT_BROKEN_OFF:
            fault = f'was ended by the provider (finish_reason "{ending}")'
        elif not text.strip() and message.get("refusal"):
            text, fault = str(message["refusal"]), "is a refusal"
        thoughts = content_text(message.get("reasoning_content") or message.get("reasoning"))
        calls = [self._call(call) for call in message.get("tool_calls") or []]
        thoughts, signed = thoughts or _thinking_in(content), self._signed(message)
        return ChatReply(text, Usage(), thoughts, calls, fault=fault, signed=signed)

    def _signed(self, message: Json) -> Json:
        """Gemini, DeepSeek and OpenRouter each want their own field back with a tool's result."""
        extras = [call.get("extra_content") for call in message.get("tool_calls") or []]
        own = _given(
            **{key: message.get(key) for key in ("reasoning_content", "reasoning_details")}
        )
        return {"calls": extras, "message": own} if extras and (own or any(extras)) else None

    def _call(self, call: Json) -> dict[str, Json]:
        function = call.get("function") or call.get("custom") or {}
        arguments = function.get("arguments", function.get("input"))
        return tool_call(call.get("id"), function.get("name"), arguments)

    def tokens(self, usage: Json) -> Tokens:
        prompt, completion = _count(usage["prompt_tokens"]), _count(usage["completion_tokens"])
        # Some servers count reasoning tokens in the total alone, and bill them as output.
        output = max(completion, _count(usage.get("total_tokens")) - prompt)
        return _openai_tokens(prompt, output, usage.get("prompt_tokens_details"))


class ResponsesDialect:
    route = "/responses"
    token_limit = "max_output_tokens"

    def body(self, request: ChatRequest) -> dict[str, Json]:
        items = [item for message in replayable(request.messages) for item in self._items(message)]
        # Left to itself, this API would keep every case on the provider's side.
        body = {"input": items, "store": False}
        # Unless it is told not to, it also makes every parameter of a tool required.
        tools = [
            {"type": "function", "parameters": _NO_PARAMETERS, "strict": False} | each["function"]
            if "function" in each
            else each
            for each in request.tools
        ]
        return body | _given(instructions=request.system, tools=tools)

    def _items(self, message: Message) -> list[dict[str, Json]]:
        role, content = message.get("role"), message.get("content")
        if role == "assistant":
            text = content_text(content)
            calls = [
                {"type": "function_call", "call_id": call["id"], **call.get("function", {})}
                for call in message.get("tool_calls", [])
            ]
            said = [{"role": role, "content": text}] if text else []
            return [*message.get(SIGNED, ()), *said, *calls]
        if isinstance(content, list):
            content = [self._part(part) for part in content]
        if role == "tool":
            call_id = message["tool_call_id"]
            return [{"type": "function_call_output", "call_id": call_id, "output": content}]
        return [{"role": role, "content": content or ""}]

    def _part(self, part: dict[str, Json]) -> dict[str, Json]:
        match part:
            case {"type": "text", "text": text}:
                return {"type": "input_text", "text": text}
            case {"type": "image_url", "image_url": {"url": url} as image}:
                detail = image.get("detail", "auto")
                return {"type": "input_image", "image_url": url, "detail": detail}
            case {"type": "file", "file": dict(file)}:
                return {"type": "input_file", **file}
        return part

    def read(self, reply: Json) -> ChatReply:
        answer: list[str] = []
        commentary: list[str] = []
        thoughts, calls, fault = [], [], None
        for item in reply["output"]:
            if item["type"] == "message":
                said = commentary if item.get("phase") == "commentary" else answer
                said += [part.get("text") or part.get("refusal", "") for part in item["content"]]
                if any(part["type"] == "refusal" for part in item["content"]):
                    fault = "is a refusal"
            elif item["type"] == "reasoning":
                thoughts += [part["text"] for part in item.get("content") or item["summary"]]
            elif item["type"] in ("function_call", "custom_tool_call"):
                arguments = item.get("arguments", item.get("input"))
                calls.append(tool_call(item["call_id"], item["name"], arguments))
        if answer or not calls:
            thoughts += commentary
        else:
            answer = commentary
        fault = self._fault(reply) or fault
        signed = [item for item in reply["output"] if calls and item.get("encrypted_content")]
        text, thought = "".join(answer), "\n\n".join(thoughts)
        return ChatReply(text, Usage(), thought, calls, fault=fault, signed=signed)

    def _fault(self, reply: Json) -> str | None:
        if (status := reply.get("status") or "completed") == "completed":
            return None
        reason = (reply.get("incomplete_details") or {}).get("reason")
        if reason == "max_output_tokens":
            return "was cut off at the token limit. Raise `max_output_tokens` in `params`"
        reason = reason or (reply.get("error") or {}).get("code") or "no reason given"
        return f'was ended by the provider (status "{status}": {reason})'

    def tokens(self, usage: Json) -> Tokens:
        read, written = _count(usage["input_tokens"]), _count(usage["output_tokens"])
        return _openai_tokens(read, written, usage.get("input_tokens_details"))


class AnthropicDialect:
    route = "/v1/messages"
    token_limit = "max_tokens"

    def __init__(self, params: dict[str, Json] | None = None) -> None:
        params = params or {}
        thinking = params.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        room_to_answer = budget + 8192 if isinstance(budget, int) else 0
        self._max_tokens = max(ANTHROPIC_MAX_TOKENS, room_to_answer)
        self._marks_cache = "cache_control" not in params
        self._systems: deque[str] = deque(maxlen=8)
        self._openings = _Openings()

    def body(self, request: ChatRequest) -> dict[str, Json]:
        """A case's own system messages join the system prompt, as they cannot be turns here."""
        system = [request.system] if request.system else []
        turns: list[Message] = []
        for are_results, group in groupby(replayable(request.messages), _is_result):
            if are_results:
                turns.append({"role": "user", "content": list(map(self._result, group))})
                continue
            for message in group:
                if message.get("role") in ("system", "developer"):
                    system.append(content_text(message.get("content")))
                else:
                    turns.append(self._turn(message))
        tools = list(map(self._tool, request.tools))
        body = {"max_tokens": self._max_tokens, "messages": turns}
        body |= _given(system="\n\n".join(system), tools=tools)
        if self._marks_cache and 4 * rough_tokens(request) >= _SHORTEST_CACHED_CHARS:
            self._mark_cache(body, request)
        return body

    def _mark_cache(self, body: dict[str, Json], request: ChatRequest) -> None:
        """Writing to the cache costs a quarter more, so only what will come again is marked."""
        system, turns = body.get("system", ""), body["messages"]
        # A prompt that is filled in from each case never comes again.
        comes_again = not self._systems or system in self._systems
        self._systems.append(system)
        if system and comes_again and (request.tools or len(system) >= _SHORTEST_CACHED_CHARS):
            body["system"] = [{"type": "text", "text": system} | _CACHED]
        if not turns:
            return
        if request.tools or any("origin" in each for each in request.messages):
            # The next request of this conversation begins with all of this one.
            blocks = self._blocks(turns[-1]["content"])
            if blocks and turns[-1]["role"] == "user":
                turns[-1]["content"] = [*blocks[:-1], blocks[-1] | _CACHED]
        elif isinstance(text := turns[0]["content"], str) and (shared := self._openings.of(text)):
            turns[0]["content"] = [*parts_of(shared), *self._blocks(text[len(shared) :])]
            turns[0]["content"][0] |= _CACHED

    def _tool(self, tool: dict[str, Json]) -> dict[str, Json]:
        if not isinstance(function := tool.get("function"), dict):
            return tool
        schema = {"type": "object"} | (function.get("parameters") or _NO_PARAMETERS)
        described = _given(description=function.get("description"))
        return {"name": function.get("name"), "input_schema": schema} | described

    def _turn(self, message: Message) -> Message:
        content, calls = message.get("content"), message.get("tool_calls", [])
        if calls or SIGNED in message or not isinstance(content, str):
            content = [
                *message.get(SIGNED, ()),
                *self._blocks(content),
                *map(self._tool_use, calls),
            ]
        return {"role": message.get("role"), "content": content}

    def _result(self, message: Message) -> dict[str, Json]:
        block = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
        content, is_error = message["content"], bool(message.get("is_error"))
        content = content if isinstance(content, str) else self._blocks(content)
        if is_error:
            return block | {"content": content or "Failed.", "is_error": True}
        return block | {"content": content}

    def _tool_use(self, call: dict[str, Json]) -> dict[str, Json]:
        function = call.get("function", {})
        arguments = function.get("arguments", "{}")
        with suppress(ValueError):
            arguments = parse_json(arguments)
        # Models write broken JSON at times, and this API takes nothing but an object.
        given = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        return {"type": "tool_use", "id": call["id"], "name": function.get("name"), "input": given}

    def _blocks(self, content: Json) -> list[dict[str, Json]]:
        """A blank text block would be refused."""
        parts = parts_of(content)
        return [
            self._block(part) for part in parts if not is_text(part) or content_text([part]).strip()
        ]

    def _block(self, part: dict[str, Json]) -> dict[str, Json]:
        match part:
            case {"type": "image_url", "image_url": {"url": str(url)}}:
                return {"type": "image", "source": self._source(url)}
            case {"type": "file", "file": {"file_data": str(url)}}:
                return {"type": "document", "source": self._source(url)}
        return part

    def _source(self, url: str) -> dict[str, Json]:
        if inline := _DATA_URL.match(url):
            media_type = inline[1].replace("image/jpg", "image/jpeg")
            return {"type": "base64", "media_type": media_type, "data": url[inline.end() :]}
        return {"type": "url", "url": url}

    def read(self, reply: Json) -> ChatReply:
        content, ending, fault = reply["content"], reply.get("stop_reason"), None
        if ending == "max_tokens":
            fault = (
                'was cut off at the token limit (stop_reason "max_tokens"). '
                "Raise `max_tokens` in `params`"
            )
        elif ending in _ANTHROPIC_BROKEN_OFF:
            fault = f'was ended by the provider (stop_reason "{ending}")'
        uses = [part for part in parts_of(content) if part["type"] == "tool_use"]
        calls = [tool_call(use["id"], use["name"], use["input"]) for use in uses]
        paused = {"role": "assistant", "content": content} if ending == "pause_turn" else None
        signed = [part for part in parts_of(content) if part.get("signature") or part.get("data")]
        text, thoughts = _reply_text(content), _thinking_in(content)
        return ChatReply(text, Usage(), thoughts, calls, paused, fault, signed)

    def tokens(self, usage: Json) -> Tokens:
        read = _count(usage.get("cache_read_input_tokens"))
        written = _count(usage.get("cache_creation_input_tokens"))
        fresh, output = _count(usage["input_tokens"]), _count(usage["output_tokens"])
        return Tokens(fresh + read + written, output, read, written, usage.get("speed") or "")


class _Openings:
    """Finds the text that one role's prompts begin with, such as a judge's task and a policy."""

    def __init__(self) -> None:
        self._prompts: deque[str] = deque(maxlen=8)
        self._known: deque[str] = deque(maxlen=32)

    def of(self, prompt: str) -> str:
        """The cache is hit only by the very same opening, so the shortest one is kept to."""
        if known := [each for each in self._known if prompt.startswith(each)]:
            return min(known, key=len)
        common = (os.path.commonprefix([prompt, each]) for each in self._prompts)  # noqa: RUF071
        whole_lines = [each[: each.rfind("\n") + 1] for each in common]
        self._prompts.append(prompt)
        shared = [each for each in whole_lines if len(each.strip()) >= _SHORTEST_CACHED_CHARS]
        if not shared:
            return ""
        self._known.append(min(shared, key=len))
        return self._known[-1]


def dialect_of(settings: ModelSettings) -> Dialect:
    if settings.sdk == "anthropic":
        return AnthropicDialect(settings.params)
    names_the_route = urlsplit(settings.base_url or "").path.rstrip("/").endswith("/responses")
    if settings.api == "responses" or names_the_route:
        return ResponsesDialect()
    return ChatDialect(needs_signatures=bool(_NEEDS_SIGNATURES.search(settings.name or "")))


def _given(**fields: Json) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value}


def _is_result(message: Message) -> bool:
    return message.get("role") == "tool"


def _reply_text(content: Json) -> str:
    """Unlike a log's content, a server's must be text or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part["text"] for part in content if part.get("type") == "text")


def _thinking_in(content: Json) -> str:
    blocks = [part for part in parts_of(content) if part["type"] == "thinking"]
    return "\n\n".join(content_text(block.get("thinking")) for block in blocks)


def _openai_tokens(read: int, written: int, details: Json) -> Tokens:
    cache_read = min(_count((details or {}).get("cached_tokens")), read)
    cache_write = min(_count((details or {}).get("cache_write_tokens")), read - cache_read)
    return Tokens(read, written, cache_read, cache_write)


def _count(value: Json) -> int:
    if value is None:
        return 0
    if not isinstance(value, int | float) or not 0 <= value < 2**40:
        raise TypeError(f"{value!r} is no count of tokens")
    return int(value)
