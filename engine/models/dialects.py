"""The two wire formats: OpenAI's chat completions, and Anthropic's messages."""

from dataclasses import dataclass
from typing import Protocol

from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.models.chat import ChatRequest

# Anthropic demands a limit. OpenAI-style servers get none unless it is configured.
ANTHROPIC_MAX_TOKENS = 8192


@dataclass(frozen=True)
class Tokens:
    input: int  # cached ones included
    output: int
    cache_read: int = 0
    cache_write: int = 0


@dataclass(frozen=True)
class Completion:
    text: str
    fault: str | None  # why the text cannot be used


class Dialect(Protocol):
    """The readers raise LookupError, TypeError or AttributeError for a reply of another shape."""

    base_url: str
    version_path: str  # put before the route, unless `base_url` ends in it
    route: str
    key_variable: str
    headers: dict[str, str]

    def key_header(self, key: str) -> dict[str, str]: ...

    def body(self, request: ChatRequest) -> dict[str, Json]: ...

    def completion(self, reply: Json) -> Completion: ...

    def tokens(self, usage: Json) -> Tokens: ...


class OpenAIDialect:
    base_url = "https://api.openai.com/v1"
    version_path = ""
    route = "/chat/completions"
    key_variable = "OPENAI_API_KEY"
    headers: dict[str, str] = {}

    def key_header(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key.removeprefix('Bearer ')}"}

    def body(self, request: ChatRequest) -> dict[str, Json]:
        system = [{"role": "system", "content": request.system}] if request.system else []
        return {"messages": [*system, *request.messages]}

    def completion(self, reply: Json) -> Completion:
        choice = reply["choices"][0]
        message, ending = choice["message"], choice.get("finish_reason")
        text, fault = _text_of(message.get("content")), None
        if ending == "length":
            fault = (
                'was cut off at the token limit (finish_reason "length"). Raise '
                "`max_completion_tokens` or `max_tokens` in `params`, or the server's context size"
            )
        elif ending in ("content_filter", "error"):
            fault = f'was ended by the provider (finish_reason "{ending}")'
        elif not text.strip() and message.get("refusal"):
            text, fault = str(message["refusal"]), "is a refusal"
        elif not text.strip():
            fault = _why_empty(bool(message.get("tool_calls")), "max_completion_tokens")
        return Completion(text, fault)

    def tokens(self, usage: Json) -> Tokens:
        prompt, completion = _count(usage["prompt_tokens"]), _count(usage["completion_tokens"])
        cached = _count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
        # Some servers count reasoning tokens in the total alone, and bill them as output.
        output = max(completion, _count(usage.get("total_tokens")) - prompt)
        return Tokens(prompt, output, cache_read=min(cached, prompt))


class AnthropicDialect:
    base_url = "https://api.anthropic.com"
    version_path = "/v1"
    route = "/messages"
    key_variable = "ANTHROPIC_API_KEY"
    headers = {"anthropic-version": "2023-06-01"}

    def key_header(self, key: str) -> dict[str, str]:
        return {"x-api-key": key}

    def body(self, request: ChatRequest) -> dict[str, Json]:
        """A case's own system messages join the system prompt, as they cannot be turns here."""
        system, turns = [request.system] if request.system else [], []
        for message in request.messages:
            if message.get("role") in ("system", "developer"):
                system.append(_text_of(message.get("content")))
            else:
                turns.append(message)
        body = {"max_tokens": ANTHROPIC_MAX_TOKENS, "messages": turns}
        return body | {"system": "\n\n".join(system)} if system else body

    def completion(self, reply: Json) -> Completion:
        text, ending, fault = _text_of(reply["content"]), reply.get("stop_reason"), None
        if ending == "max_tokens":
            fault = (
                'was cut off at the token limit (stop_reason "max_tokens"). '
                "Raise `max_tokens` in `params`"
            )
        elif ending in ("refusal", "model_context_window_exceeded"):
            fault = f'was ended by the provider (stop_reason "{ending}")'
        elif not text.strip():
            fault = _why_empty(ending == "tool_use", "max_tokens")
        return Completion(text, fault)

    def tokens(self, usage: Json) -> Tokens:
        read = _count(usage.get("cache_read_input_tokens"))
        written = _count(usage.get("cache_creation_input_tokens"))
        fresh, output = _count(usage["input_tokens"]), _count(usage["output_tokens"])
        return Tokens(fresh + read + written, output, read, written)


DIALECTS: dict[str, Dialect] = {"openai": OpenAIDialect(), "anthropic": AnthropicDialect()}


def _text_of(content: Json) -> str:
    """Content is text, or a list of parts among which thinking and tool calls are left out."""
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part["text"] for part in content if part.get("type") == "text")


def _why_empty(calls_a_tool: bool, limit: str) -> str:
    if calls_a_tool:
        return "is a tool call with no text. Take `tools` out of `params`"
    return (
        "is empty. A reasoning model can spend its whole token limit on thinking: "
        f"raise `{limit}` in `params`"
    )


def _count(value: Json) -> int:
    if value is None:
        return 0
    if not isinstance(value, int | float) or not 0 <= value < 2**40:
        raise TypeError(f"{value!r} is no count of tokens")
    return int(value)
