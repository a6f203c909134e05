"""What the attributes and events of an OpenTelemetry span mean.

The conventions are GenAI's, and those of OpenInference, OpenLLMetry, MLflow, the AI SDK, Google's
ADK, Langfuse and LangSmith.
"""

import ast
import re
from contextlib import suppress
from typing import TypeAlias

from llmobs_tui.engine.core.conversation import unread_message, unread_part
from llmobs_tui.engine.core.json_input import as_json
from llmobs_tui.engine.core.messages import (
    at,
    first_of,
    mapping,
    payload,
    reply_messages,
    to_str,
    tokens_in,
    without_nulls,
)
from llmobs_tui.engine.core.messages.fields import is_blank, items_of, named
from llmobs_tui.engine.core.messages.parts import is_part
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.logs.spans import Kind, SourceScore, Span, kind_of, usage_of
from llmobs_tui.engine.data.logs.trace import AN_OBJECT, is_empty_reply

Event: TypeAlias = tuple[str, Fields]

EVALUATION = "gen_ai.evaluation.result"
_DETAILS = ("gen_ai.client.inference.operation.details", "gen_ai.content.")
_KINDS = (
    *("openinference.span.kind", "gen_ai.operation.name", "llm.request.type", "mlflow.spanType"),
    *("traceloop.span.kind", "langfuse.observation.type", "langsmith.span.kind"),
)
_SESSIONS = (
    *("gen_ai.conversation.id", "session.id", "langfuse.session.id", "gcp.vertex.agent.session_id"),
    "mlflow.trace.session",
)
_THREADS = ("session_id", "sessionId", "thread_id", "threadId", "conversation_id", "conversationId")
_METADATA = (
    *("traceloop.association.properties.", "langsmith.metadata.", "ai.telemetry.metadata."),
    "langfuse.trace.metadata.",
)
_TOOL_NAMES = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
_CALL_IDS = (
    *("gen_ai.tool.call.id", "tool.id", "tool_call.id", "ai.toolCall.id", "tool_call_id"),
    "langfuse.observation.metadata.tool_call_id",
)
_ARGUMENTS = (
    *("gen_ai.tool.call.arguments", "tool_arguments", "ai.toolCall.args", "ai.toolCall.input"),
    "gcp.vertex.agent.tool_call_args",
)
_RESULTS = (
    *("gen_ai.tool.call.result", "tool_response", "ai.toolCall.result", "ai.toolCall.output"),
    "gcp.vertex.agent.tool_response",
)
_MESSAGES = ("gen_ai.input.messages", "ai.prompt.messages")
_INPUTS = (
    *("input.value", "traceloop.entity.input", "langfuse.observation.input", "mlflow.spanInputs"),
    *("gcp.vertex.agent.llm_request", "gen_ai.prompt", "ai.prompt", "gen_ai.task.input"),
    *("langfuse.trace.input", "llm.prompts", "request_data"),
)
_OUTPUTS = (
    *("output.value", "traceloop.entity.output", "langfuse.observation.output"),
    *("mlflow.spanOutputs", "gcp.vertex.agent.llm_response", "gen_ai.completion", "final_result"),
    *("gen_ai.task.output", "langfuse.trace.output", "response_data"),
)
_DEFINITIONS = (
    *("gen_ai.tool.definitions", "ai.prompt.tools", "mlflow.chat.tools"),
    *("model_request_parameters", "llm.invocation_parameters"),
)
_MODELS = (
    *("gen_ai.response.model", "llm.model_name", "gen_ai.request.model", "ai.model.id"),
    *("langfuse.observation.model.name", "mlflow.llm.model"),
)
_INPUT_TOKENS = (
    *("llm.token_count.prompt", "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
    *("ai.usage.inputTokens", "ai.usage.promptTokens"),
)
_OUTPUT_TOKENS = (
    *("llm.token_count.completion", "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
    *("ai.usage.outputTokens", "ai.usage.completionTokens"),
)
_TOTALS = (
    *("gen_ai.usage.total_tokens", "llm.usage.total_tokens", "llm.token_count.total"),
    "ai.usage.totalTokens",
)
_CACHE_READ = (
    *("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens"),
    *("llm.token_count.prompt_details.cache_read", "ai.usage.cachedInputTokens"),
)
_CACHE_WRITTEN = (
    *("gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_creation_input_tokens"),
    *("gen_ai.usage.cache_write_input_tokens", "llm.token_count.prompt_details.cache_write"),
)
_REASONING = (
    *("gen_ai.usage.reasoning.output_tokens", "gen_ai.usage.reasoning_tokens"),
    *("llm.token_count.completion_details.reasoning", "ai.usage.reasoningTokens"),
)
_ENDS = (
    *("ai.response.finishReason", "llm.finish_reason", "gen_ai.response.finish_reasons"),
    "gen_ai.completion.0.finish_reason",
)
_COSTS = ("operation.cost", "gen_ai.usage.cost", "llm.cost.total")
_KEPT = ("user.id", "gen_ai.agent.name", "tag.tags")
_WRAPPING = ("message", "message_content", "tool_call", "tool")  # in a flat name, they say nothing
_MOST_STEPS = 12
_FLAT = ("llm.input_messages", "llm.output_messages", "gen_ai.prompt.", "gen_ai.completion.")
_READ = {
    *(*_MESSAGES, *_INPUTS, *_OUTPUTS, "gen_ai.output.messages", "pydantic_ai.all_messages"),
    *("ai.response.text", "ai.result.text", "langfuse.observation.status_message"),
}
_PRINTED = re.compile(r'"(Response[A-Z]\w+\(\w+=|\{\'annotations\': \[)')
# An attribute that no convention explains may hold what was said, unless it is of the plumbing.
_SAID = re.compile(
    r"(?!(http|url|db|rpc|messaging|exception|error|code|otel|logfire|graphql)\.)(.*[._])?"
    r"(prompt|completion|message|input|output|content|response|reply|query|question|answer|text)s?"
    r"([._](value|text|body|json|\d+))?",
    re.IGNORECASE,
)


def read_attributes(span: Span, values: Fields, events: list[Event]) -> Span:
    """Fills in a span of which only the ids, name, times and status are known."""
    for name, given in events:
        if name.startswith(_DETAILS):
            values = given | values
    if "mlflow.spanType" in values:  # it writes every value as JSON
        values = {k: None if v == "null" else unquoted(v) for k, v in values.items()}
    span.model = to_str(first_of(values, *_MODELS))
    span.kind = _kind(values, span.model, events)
    span.metadata |= _metadata(values)
    span.session = to_str(first_of(values, *_SESSIONS) or first_of(span.metadata, *_THREADS))
    span.scores = [score_of(given) for name, given in events if name == EVALUATION]
    sent, received = messages_in(events + _logged_events(values))
    span.raw_input, span.raw_output = _given(values, _INPUTS), _given(values, _OUTPUTS)
    if span.kind == "tool":
        span.name = to_str(first_of(values, *_TOOL_NAMES)) or span.name
        span.call_id = to_str(first_of(values, *_CALL_IDS) or span.metadata.get("lc_tool_call_id"))
        span.input = _given(values, _ARGUMENTS) or (sent and sent[0].get("content"))
        span.output = _given(values, (*_RESULTS, "gen_ai.output.messages"))
        span.output = span.output or (received and received[0].get("content"))
    else:
        _read_call(span, values, sent, received)
    if not span.input:
        span.input, span.raw_input = span.raw_input, None
    if not span.output:
        span.output, span.raw_output = span.raw_output, None
    if span.kind == "tool" and not span.output:
        results = {name: value for name, value in values.items() if "input" not in name.lower()}
        span.unread |= unknown_content(results, is_sure=True)
    if span.kind in ("llm", "wrapper", "") and not (span.input and span.output):
        span.unread |= unknown_content(values, is_sure=span.kind == "llm")
        for name, given in events:
            if name not in (EVALUATION, "exception") and not name.startswith("gen_ai."):
                span.unread |= unknown_content(given)
    if not span.kind and (span.input or span.output):
        span.kind = "wrapper"
    return span


def messages_in(events: list[Event]) -> tuple[list[Fields], list[Fields]]:
    """What was sent and received, where each message is an event or a log record of its own."""
    sent, received = [], []
    for name, given in events:
        if "gen_ai.event.content" in given:
            given = mapping(payload(given["gen_ai.event.content"]))
        fields = {k: v for k, v in given.items() if "." not in k and v is not None}
        if name == "gen_ai.choice":
            message = payload(given.get("message"))
            if not (isinstance(message, dict) and not is_part(message)):
                message = without_nulls(content=_parts(first_of(given, "message", "content")))
            received.append({"role": "assistant"} | message | _only(fields, "tool_calls"))
        elif name.startswith("gen_ai.") and name.endswith(".message"):
            role = name.split(".")[1]
            fields |= without_nulls(content=_parts(given.get("content")))
            if role == "tool" and "id" in fields:
                fields["tool_call_id"] = fields.pop("id")
            sent.append({"role": role} | fields)
    # With the capture of content off, the events still come, and are empty.
    has_content = any(each.get("content") for each in sent + received)
    return (sent, received) if has_content or len(events) == 1 else ([], [])


def unknown_content(values: Fields, *, is_sure: bool = False) -> Fields:
    """By the name under which each is counted as unread.

    One plain word is likelier a setting, unless the span `is_sure` to have had content.
    """
    return {
        named("attribute", name): value
        for name, value in values.items()
        if name not in _READ and not name.startswith(_FLAT) and _SAID.fullmatch(name)
        if isinstance(value, str | list | dict) and (text := to_str(value).strip())
        if text not in ("{}", "[]") and (is_sure or " " in text or not text.isascii())
        if not AN_OBJECT.fullmatch(to_str(value))
    }


def score_of(given: Fields) -> SourceScore:
    value = first_of(given, "gen_ai.evaluation.score.value", "gen_ai.evaluation.score.label")
    reason = to_str(given.get("gen_ai.evaluation.explanation"))
    return SourceScore(to_str(given.get("gen_ai.evaluation.name")), value, reason)


def langfuse_tokens(details: Json) -> dict[str, float]:
    """Langfuse counts cached and reasoning tokens apart from `input` and `output`."""
    details = mapping(payload(details))
    if "input" not in details and "output" not in details:
        return dict(tokens_in(details))
    counts = {name: _count(given) for name, given in details.items()}
    usage = usage_of(details.get("input"), details.get("output"))
    if counts.get("total") != sum(usage.values()) or counts.get("input", 0) < max(
        (n for name, n in counts.items() if "cache" in name), default=0
    ):
        for name in counts.keys() - {"input", "output"}:
            if found := re.search("input|prompt|cache|(output|completion|reason|thought)", name):
                side = "output_tokens" if found[1] else "input_tokens"
                usage[side] = usage.get(side, 0) + counts[name]
    return usage


def _read_call(span: Span, values: Fields, sent: list[Fields], received: list[Fields]) -> None:
    """Messages are one JSON text, or else are spread over many attributes, or over events."""
    sent = _messages(values, "llm.input_messages") or _messages(values, "gen_ai.prompt.") or sent
    received = (
        _messages(values, "llm.output_messages")
        or _messages(values, "gen_ai.completion.")
        or received
        or _ai_sdk_reply(values)
    )
    if received and '"thought": "' in to_str(span.raw_output):  # AutoGen's words beside its calls
        received[0].setdefault("content", at(payload(span.raw_output), "thought"))
    if span.metadata.get("dropped_attributes"):
        # The SDK drops the oldest attributes, and so may take a message's role and leave the rest.
        sent = [message for message in sent if "role" in message]
        if span.kind == "llm" and not span.raw_input:
            span.unread["attributes that the SDK dropped"] = span.metadata["dropped_attributes"]
    span.input = _repaired(first_of(values, *_MESSAGES)) or sent
    span.output = _repaired(values.get("gen_ai.output.messages")) or [
        each if "role" in each else each | {"role": "assistant"} for each in received
    ]
    if not (span.input or span.raw_input):
        span.input = values.get("pydantic_ai.all_messages")
    end = to_str(next(iter(items_of(payload(first_of(values, *_ENDS)))), "")).lower()
    if end == "error":
        span.error = span.error or "The model's reply ended in an error."
    elif end in ("content_filter", "content-filter") and not _says_anything(span):
        span.error = span.error or "The model gave no answer: content_filter."
    span.instructions = values.get("gen_ai.system_instructions")
    span.call_id = to_str(first_of(values, "gen_ai.response.id", "ai.response.id"))
    span.follows = to_str(values.get("gen_ai.request.previous_response.id"))
    settings = payload(values.get("llm.invocation_parameters"))
    span.has_choices = _count(values.get("gen_ai.request.choice.count") or at(settings, "n")) > 1
    span.usage = _usage(values)
    defined = [at(each, "json_schema") or each for each in _listed(values, "llm.tools")]
    span.tools = defined or _listed(values, "llm.request.functions") or _given(values, _DEFINITIONS)


def _says_anything(span: Span) -> bool:
    messages = reply_messages(span.output or span.raw_output) or []
    return not all(map(is_empty_reply, messages))


def _kind(values: Fields, model: str, events: list[Event]) -> Kind:
    if operation := to_str(values.get("ai.operationId")):
        if operation == "ai.toolCall" or "mbed" in operation:
            return "tool" if operation == "ai.toolCall" else "step"
        return "llm" if operation.endswith(("doGenerate", "doStream")) else "wrapper"
    kinds = [kind_of(to_str(values[name])) for name in _KINDS if values.get(name)]
    if kinds:
        # Langfuse's processor calls every span a "span", whatever its own library says.
        return next((kind for kind in kinds if kind != "wrapper"), "wrapper")
    if first_of(values, "gen_ai.tool.name", "tool.name"):
        return "tool"
    has_reply = any(name == "gen_ai.choice" for name, _ in events)
    return "llm" if model or has_reply or "llm.output_messages.0.message.role" in values else ""


def _metadata(values: Fields) -> Fields:
    found = {name: values[name] for name in _KEPT if name in values}
    found |= mapping(payload(values.get("metadata")))
    for name, value in values.items():
        if name.startswith(_METADATA):
            found[name.removeprefix(next(filter(name.startswith, _METADATA)))] = value
    return own_metadata(found)


def own_metadata(metadata: Fields) -> Fields:
    """Less what LangChain and LangSmith note about each step."""
    noted = ("ls_", "lc_versions", "langgraph_", "LANGSMITH_", "checkpoint_ns", "usage_metadata")
    return {name: value for name, value in metadata.items() if not name.startswith(noted)}


def _usage(values: Fields) -> dict[str, float]:
    """Cached and reasoning tokens should be inside the two counts. The total shows if they are."""
    given, made = first_of(values, *_INPUT_TOKENS), first_of(values, *_OUTPUT_TOKENS)
    usage = usage_of(given, made, first_of(values, *_COSTS))
    if given is None and made is None:
        counted = tokens_in(values.get("mlflow.chat.tokenUsage"))
        return usage | counted | langfuse_tokens(values.get("langfuse.observation.usage_details"))
    cached = _count(first_of(values, *_CACHE_READ)) + _count(first_of(values, *_CACHE_WRITTEN))
    thought = _count(first_of(values, *_REASONING))
    missing = _count(first_of(values, *_TOTALS)) - _count(given) - _count(made)
    for name, apart in (("input_tokens", cached), ("output_tokens", thought)):
        if apart and (apart > usage.get(name, 0) or missing in (apart, cached + thought)):
            usage[name] = usage.get(name, 0) + apart
    return usage


def _count(value: Json) -> int:
    return int(usage_of(value, None).get("input_tokens", 0)) if value is not None else 0


def _given(values: Fields, names: tuple[str, ...]) -> Json:
    """ADK writes "{}" for what a span does not have."""
    return next((values[name] for name in names if values.get(name) not in (None, "", "{}")), None)


def _only(fields: Fields, name: str) -> Fields:
    return {name: fields[name]} if fields.get(name) else {}


def unquoted(value: Json) -> Json:
    return payload(value) if isinstance(value, str) and value.startswith('"') else value


def _parts(content: Json) -> Json:
    """A list of parts may be written as JSON text."""
    parts = payload(content) if isinstance(content, str) and content.startswith("[") else None
    return parts if isinstance(parts, list) and any(map(is_part, parts)) else content


def _repaired(messages: Json) -> Json:
    """OpenTelemetry's instrumentation of OpenAI's agents prints items into text as Python does."""
    if not (isinstance(messages, str) and _PRINTED.search(messages)):
        return messages
    messages = payload(messages)
    for parts in (items_of(at(message, "parts")) for message in items_of(messages)):
        for place, part in enumerate(parts):
            if _PRINTED.match(text := '"' + to_str(at(part, "content"))):
                parts[place] = _printed(text[1:])
    return messages


def _printed(text: str) -> Json:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(item := ast.parse(text, mode="eval").body, ast.Call):
            fields = {each.arg: each.value for each in item.keywords}
            return {k: v.value for k, v in fields.items() if isinstance(v, ast.Constant)}
        return as_json(ast.literal_eval(item))
    return unread_part("item that is printed as text", text)


def _logged_events(values: Fields) -> list[Event]:
    """Older pydantic-ai lists them in one attribute."""
    listed = items_of(payload(values.get("events"))) if "gen_ai.system" in values else []
    return [(to_str(each.get("event.name")), each) for each in listed if isinstance(each, dict)]


def _ai_sdk_reply(values: Fields) -> list[Fields]:
    reply = without_nulls(
        content=first_of(values, "ai.response.text", "ai.response.object", "ai.result.text"),
        tool_calls=payload(first_of(values, "ai.response.toolCalls", "ai.result.toolCalls")),
        reasoning=values.get("ai.response.reasoning"),
    )
    return [reply] if reply else []


def _messages(values: Fields, prefix: str) -> list[Fields]:
    messages = []
    for message in _listed(values, prefix):
        if not isinstance(message, dict):
            messages.append(unread_message("item that is no message", message))
            continue
        if "tool_calls" in message and isinstance(parts := message.get("contents"), list):
            message["contents"] = [each for each in parts if at(each, "type") != "tool_use"]
        if "function_call_name" in message:
            name, arguments = (
                message.pop(f"function_call_{e}", None) for e in ("name", "arguments_json")
            )
            message["function_call"] = {"name": name, "arguments": arguments}
        if (
            message.get("role") in ("tool-call", "tool-response")
            and "llm.tools.0.tool.json_schema" in values
        ):
            # smolagents retells calls and results, and sends them in these roles.
            message["role"] = "assistant" if message["role"] == "tool-call" else "user"
        if isinstance(message.get("function"), list):  # AutoGen's results
            message = {"role": "tool", "tool_results": list(map(payload, message["function"]))}
        if "user" in message and "role" not in message:  # OpenLLMetry's prompt of a completion
            message = {"role": "user", "content": message["user"]}
        if message.get("role") != "tool" and "content" in message:
            message["content"] = _parts(message["content"])
        messages.append(message)
    return messages


def _listed(values: Fields, prefix: str) -> list[Json]:
    """`PREFIX.0.tool_calls.1.name` and its like, as the list that they spell.

    Phoenix's exports have the list itself, with such names inside it.
    """
    if not is_blank(whole := payload(values.get(prefix))):
        values = flattened(prefix, whole)
    tree: Fields = {}
    prefix = prefix.removesuffix(".") + "."
    for name, value in values.items():
        if name.startswith(prefix):
            path = name.removeprefix(prefix).split(".", _MOST_STEPS)
            *steps, last = [step for step in path if step not in _WRAPPING] or [""]
            branch = tree
            for step in steps:
                if not isinstance(branch.get(step), dict):
                    branch[step] = {}
                branch = branch[step]
            branch[last] = value
    return list(_as_lists({step: each for step, each in tree.items() if step.isdecimal()}))


def flattened(prefix: str, value: Json) -> Fields:
    is_whole = prefix.endswith(("arguments", "json_schema", "parameters", ".content", ".value"))
    if is_whole or not isinstance(value, dict | list):
        return {} if value is None else {prefix: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for name, each in pairs for k, v in flattened(f"{prefix}.{name}", each).items()}


def _as_lists(tree: Json) -> Json:
    if not isinstance(tree, dict):
        return tree
    if tree and all(step.isdecimal() for step in tree):
        return [_as_lists(tree[step]) for step in sorted(tree, key=int)]
    return {step: _as_lists(branch) for step, branch in tree.items()}
