"""A model call that an app made by itself: read from its two bodies, and priced."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from urllib.parse import unquote

from llmobs_tui.engine.core.config.models import ROLES, ModelConfig, ModelSettings
from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    Message,
    ends_in_answer,
    is_chat,
    prompt_text,
    text_of,
    tool_calls_of,
    unread_message,
)
from llmobs_tui.engine.core.messages import (
    at,
    failure_in,
    first_of,
    items_of,
    mapping,
    payload,
    reply_messages,
    request_messages,
    to_str,
    tokens_in,
)
from llmobs_tui.engine.core.messages.bodies import decoded_reply
from llmobs_tui.engine.core.messages.streams import Stream
from llmobs_tui.engine.core.redaction import mask_keys, redact_error
from llmobs_tui.engine.core.results import SeenCall
from llmobs_tui.engine.core.values import Fields, Json, as_text, shorten
from llmobs_tui.engine.data.logs.history import spelled
from llmobs_tui.engine.models.chat import Quote
from llmobs_tui.engine.models.dialects import ANTHROPIC_MAX_TOKENS, Tokens
from llmobs_tui.engine.models.estimate import USUAL_REPLY_TOKENS
from llmobs_tui.engine.models.pricing import Pricer, find_pricer

_IN_PATH = re.compile(r"/(?:deployments|models)/([^/:]+)|/model/(.+)/")
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# After these, nothing has reached the provider.
_NEVER_SENT = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol")
_SHORTEST_ATTACHMENT = 2_000
_QUOTED_IN = 16  # tokens, so that most quotes are known already


@dataclass(frozen=True)
class Request:
    address: str  # with no port, query or password
    text: str

    @cached_property
    def body(self) -> Fields:
        """An image is neither stored nor priced by the length of its encoding."""
        has_file = len(self.text) > _SHORTEST_ATTACHMENT and re.search('base64|"data"', self.text)
        return mapping(payload(mask_keys(prompt_text(self.text) if has_file else self.text)))

    @cached_property
    def model(self) -> str:
        found = _IN_PATH.search(self.address)
        return to_str(self.body.get("model") or (found and unquote(found[1] or found[2])) or "")

    @property
    def embeds(self) -> bool:
        return self.address.endswith("/embeddings")

    @property
    def provider(self) -> str:
        """Whose format it has."""
        if self.address.endswith("/messages") or "anthropic_version" in self.body:
            return "anthropic"
        return "google" if "contents" in self.body else "openai"

    @cached_property
    def rough_tokens(self) -> int:
        return 1 + len(as_text(self.body).encode(errors="replace")) // 4

    @property
    def messages(self) -> list[Message]:
        if self.embeds:
            return []  # they may be a whole corpus
        return request_messages(self.body) or [unread_message("request to a model", self.body)]


class Prices:
    """A model costs what the config states under its name, or else what is listed."""

    def __init__(self, config: ModelConfig | None) -> None:
        stated = (config.for_role(role) for role in ROLES[::-1]) if config else ()
        self._stated = {each.name: each.price for each in stated if each.price}
        if config and config.app and config.app.price:
            self._stated[config.app.name] = config.app.price  # under None, for any that has none
        self._found: dict[tuple[str, str], Pricer | None] = {}
        self._most_output: dict[str, int] = {}
        self._unforeseen: dict[str, int] = {}  # tokens of input beyond our count, as for an image
        self._served_as: dict[str, str] = {}  # the name of a deployment says nothing of its price

    def quote(self, request: Request) -> Quote | None:
        """None where the price is not known."""
        if (pricer := self._pricer(request)) is None:
            return None
        limit = first_of(request.body, *_LIMITS)
        most = 0 if request.embeds else limit if isinstance(limit, int) else ANTHROPIC_MAX_TOKENS
        choices = request.body.get("n") if isinstance(request.body.get("n"), int) else 1
        guess = self._guess(request)
        given = _QUOTED_IN * math.ceil(guess.input / _QUOTED_IN)
        likely = Tokens(given, min(guess.output, most), tier=guess.tier)
        # Some scripts take a token for each byte or two.
        at_most = Tokens(3 * given, most * (choices or 1), tier=guess.tier)
        return Quote(_quoted(pricer, likely), _quoted(pricer, at_most))

    def read(self, request: Request, ending: Fields, start_ms: int) -> SeenCall:
        """`ending` is the worker's word of how the call ended."""
        text, status, broke = ending.get("reply") or "", ending.get("status"), ending.get("error")
        reply = decoded_reply(mask_keys(text))
        if isinstance(reply, str) and reply.startswith("{"):  # Ollama streams lines of JSON
            reply = [payload(line) for line in reply.splitlines()]
        facts = _facts_in(reply)
        if name := to_str(first_of(facts, "model", "modelVersion") or ""):
            self._served_as[request.model] = name
        error = (status or 0) >= 400 and f"Status {status}: {failure_in(reply) or text}"
        error = error or broke or failure_in(reply)
        call = SeenCall(
            kind="embedding" if request.embeds else "llm",
            provider=request.provider,
            model=name or request.model,
            start_ms=start_ms,
            seconds=round(ending.get("seconds") or 0.0, 6),
            sent=request.messages,
            received=[] if (status or 0) != 200 or request.embeds else _received(reply),
            error=shorten(redact_error(error), 500) if error else None,
        )
        if (status or 0) >= 300 or broke in _NEVER_SENT:
            return call.replace(input_tokens=0, output_tokens=0, cost_usd=0.0)
        tokens = _tokens_in(facts)
        is_stream = request.body.get("stream") or isinstance(reply, list)
        has_end = "[DONE]" in text[-20:] or (tokens and not Stream(items_of(reply)).awaits_end)
        # A provider bills what it had made by then.
        is_estimate = bool(broke) or (bool(is_stream) and not has_end)
        if is_estimate:
            guess = self._guess(request)
            tokens = replace(tokens, output=max(tokens.output, guess.output)) if tokens else guess
        elif tokens:
            most = max(self._most_output.get(request.model, 0), tokens.output)
            self._most_output[request.model] = most
            self._unforeseen[request.model] = max(0, tokens.input - request.rough_tokens)
        if tokens is None:
            return call
        pricer = self._pricer(request)
        return call.replace(
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cost_usd=pricer(tokens) if pricer else None,
            is_estimate=is_estimate,
        )

    def _guess(self, request: Request) -> Tokens:
        output = 0 if request.embeds else self._most_output.get(request.model, USUAL_REPLY_TOKENS)
        tier = to_str(first_of(request.body, "service_tier", "speed") or "")
        return Tokens(
            request.rough_tokens + self._unforeseen.get(request.model, 0), output, tier=tier
        )

    def _pricer(self, request: Request) -> Pricer | None:
        names = [self._served_as.get(request.model, request.model), request.model]
        if (key := (request.address, " ".join(names))) not in self._found:
            provider = "anthropic" if request.provider == "anthropic" else "openai"
            own = next(filter(None, map(self._stated.get, names)), None)
            settings = (
                ModelSettings.model_validate({"provider": provider, "name": name, "price": price})
                for price in (own, None if request.embeds else self._stated.get(None))
                for name in names
            )
            pricers = (find_pricer(each, request.address) for each in settings)
            self._found[key] = next(filter(None, pricers), None)
        return self._found[key]


@lru_cache(maxsize=4096)
def _quoted(pricer: Pricer, tokens: Tokens) -> float:
    """The app waits for its quote, and looking up a price is the slow part."""
    return pricer(tokens)


def _facts_in(reply: Json) -> Fields:
    """A reply's model, tier and usage. A stream has them in its first and its last events."""
    facts: Fields = {}
    usage: Fields = {}
    for event in map(mapping, items_of(reply)):
        for holder in (event, mapping(event.get("message")), mapping(event.get("response"))):
            facts |= {name: value for name, value in holder.items() if value}
            counts = mapping(first_of(holder, "usage", "usageMetadata"))
            usage |= {name: value for name, value in counts.items() if value or name not in usage}
    return facts | {"usage": usage}


def _tokens_in(facts: Fields) -> Tokens | None:
    usage = facts["usage"]
    if "input_tokens" not in (counts := tokens_in(usage or facts)):
        return None
    details = first_of(usage, "prompt_tokens_details", "input_tokens_details")
    read = first_of(usage, "cache_read_input_tokens", "cacheReadInputTokens")
    read = read or at(details, "cached_tokens") or usage.get("cachedContentTokenCount")
    written = first_of(usage, "cache_creation_input_tokens", "cacheWriteInputTokens")
    written = written or at(details, "cache_write_tokens")
    given = counts["input_tokens"]
    read, written = (min(n, given) if isinstance(n, int) and n > 0 else 0 for n in (read, written))
    tier = to_str(facts.get("service_tier") or usage.get("speed") or "")
    return Tokens(given, counts.get("output_tokens", 0), read, min(written, given - read), tier)


def _received(reply: Json) -> list[Message]:
    return reply_messages(reply) or ([unread_message("reply of a model", reply)] if reply else [])


def trace_of(calls: Sequence[SeenCall], given: Json, output: Json) -> list[Message]:
    """What the app told its models and what they said, each once, between input and output."""
    known = {_gist(each) for each in given} if is_chat(given) else set()
    trace: list[Message] = []
    for call in calls:
        for message in call.sent:
            if (gist := _gist(message)) not in known:
                known.add(gist)
                trace.append(message)
        known.update(map(_gist, call.received))
        # Some servers number each reply's calls afresh, so the same result may come again.
        ids = {each.id for message in call.received for each in tool_calls_of(message)}
        known -= {gist for gist in known if ids and gist[0] == "tool" and gist[1] in ids}
        trace += call.received
    if ends_in_answer(trace) and payload(text_of(trace[-1]).strip()) == payload(_stripped(output)):
        thoughts = trace.pop().get("reasoning")
        trace += [{"role": "assistant", "content": "", "reasoning": thoughts}] if thoughts else []
    return trace


def new_tool_steps(
    calls: Sequence[SeenCall], earlier: Sequence[SeenCall], given: list[Message]
) -> list[Message]:
    """Of one turn. An app that keeps its own history sends the `earlier` steps again."""
    trace = trace_of(calls, [*given, *trace_of(earlier, [], None)], None)
    return [each for each in trace if each["role"] == "tool" or tool_calls_of(each)]


def _stripped(output: Json) -> Json:
    return output.strip() if isinstance(output, str) else output


def _gist(message: Message) -> tuple[object, ...]:
    """The same for a message as it was received, and as it is sent again."""
    if calls := tool_calls_of(message):
        return tuple((call.id, call.name, spelled(call.arguments)) for call in calls)
    role = "system" if message["role"] in INSTRUCTIONS else message["role"]
    return role, message.get("tool_call_id"), text_of(message).strip()
