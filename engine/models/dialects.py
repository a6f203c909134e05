"""The three wire formats: OpenAI's chat completions and responses, and Anthropic's messages."""

import re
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
    ChatReply,
    ChatRequest,
    Usage,
    content_text,
    is_text,
    parts_of,
    replayable,
    tool_call,
)

# Anthropic demands a limit. OpenAI-style servers get none unless it is configured.
ANTHROPIC_MAX_TOKENS = 8192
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

    def body(self, request: ChatRequest) -> dict[str, Json]:
        messages = [{"role": "system", "content": request.system}] if request.system else []
        for are_results, group in groupby(replayable(request.messages), _is_result):
            turns = list(group)
            messages += self._results(turns) if are_results else turns
        return {"messages": messages}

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
        return ChatReply(text, Usage(), thoughts or _thinking_in(content), calls, fault=fault)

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
        return body | {"instructions": request.system} if request.system else body

    def _items(self, message: Message) -> list[dict[str, Json]]:
        role, content = message.get("role"), message.get("content")
        if role == "assistant":
            text = content_text(content)
            calls = [
                {"type": "function_call", "call_id": call["id"], **call.get("function", {})}
                for call in message.get("tool_calls", [])
            ]
            return [{"role": role, "content": text}, *calls] if text else calls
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
        return ChatReply("".join(answer), Usage(), "\n\n".join(thoughts), calls, fault=fault)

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
        body = {"max_tokens": ANTHROPIC_MAX_TOKENS, "messages": turns}
        return body | {"system": "\n\n".join(system)} if system else body

    def _turn(self, message: Message) -> Message:
        content, calls = message.get("content"), message.get("tool_calls", [])
        if calls or not isinstance(content, str):
            content = [*self._blocks(content), *map(self._tool_use, calls)]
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
        return ChatReply(_reply_text(content), Usage(), _thinking_in(content), calls, paused, fault)

    def tokens(self, usage: Json) -> Tokens:
        read = _count(usage.get("cache_read_input_tokens"))
        written = _count(usage.get("cache_creation_input_tokens"))
        fresh, output = _count(usage["input_tokens"]), _count(usage["output_tokens"])
        return Tokens(fresh + read + written, output, read, written)


def dialect_of(settings: ModelSettings) -> Dialect:
    if settings.sdk == "anthropic":
        return AnthropicDialect()
    names_the_route = urlsplit(settings.base_url or "").path.rstrip("/").endswith("/responses")
    return ResponsesDialect() if settings.api == "responses" or names_the_route else ChatDialect()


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
