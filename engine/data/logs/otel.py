"""OpenTelemetry's spans, in the conventions of GenAI, OpenInference and OpenLLMetry."""

from collections.abc import Iterator

from llmobs_tui.engine.core.messages import at, first_of, objects, payload, request_messages, to_str
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.logs.format import Context, LogFormat
from llmobs_tui.engine.data.logs.spans import SourceScore, Span, nanoseconds, usage_of

_KINDS = (
    *("openinference.span.kind", "gen_ai.operation.name", "llm.request.type"),
    *("traceloop.span.kind", "langfuse.observation.type"),
)
_MODEL_CALLS = ("llm", "chat", "completion", "text_completion", "generate_content", "generation")
_STEPS = ("embedding", "embeddings", "retriever", "retrieval", "rerank", "reranker", "evaluator")
_SESSIONS = (
    *("gen_ai.conversation.id", "session.id", "langfuse.session.id"),
    *(f"traceloop.association.properties.{name}" for name in ("session_id", "thread_id")),
)
_INPUTS = (
    *("gen_ai.input.messages", "gen_ai.tool.call.arguments", "tool_arguments", "input.value"),
    *("traceloop.entity.input", "langfuse.observation.input", "gen_ai.prompt"),
)
_OUTPUTS = (
    *("gen_ai.output.messages", "gen_ai.tool.call.result", "tool_response", "output.value"),
    *(
        "traceloop.entity.output",
        "langfuse.observation.output",
        "gen_ai.completion",
        "final_result",
    ),
)
_MODELS = ("gen_ai.response.model", "llm.model_name", "gen_ai.request.model")
_USAGE = (
    ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    ("operation.cost", "gen_ai.usage.cost", "llm.cost.total"),
)
_KEPT = ("user.id", "gen_ai.agent.name", "tag.tags")
_WRAPPING = ("message", "message_content", "tool_call")  # steps of a flat name that say nothing
_MOST_STEPS = 12


def _recognises(record: Fields) -> bool:
    if "resourceSpans" in record or "resource_spans" in record:
        return True
    return "attributes" in record and bool(
        record.get("traceId") or at(record, "context", "trace_id")
    )


def _read(record: Fields, context: Context) -> Iterator[Span]:
    if "attributes" in record:
        yield _span(record, {})  # as the SDK's console exporter writes it
    for resource in objects(first_of(record, "resourceSpans", "resource_spans"), "resourceSpans"):
        about = _attributes(at(resource, "resource", "attributes"))
        service = {"service": about["service.name"]} if "service.name" in about else {}
        for scope in objects(first_of(resource, "scopeSpans", "scope_spans"), "scopeSpans"):
            yield from (_span(span, service) for span in objects(scope.get("spans"), "spans"))


def _span(raw: Fields, service: Fields) -> Span:
    values = _attributes(raw.get("attributes"))
    events = [
        (to_str(event.get("name")), _attributes(event.get("attributes")))
        for event in objects(raw.get("events"), "events")
    ]
    for name, given in events:
        if name == "gen_ai.client.inference.operation.details":
            values = given | values
    span = Span(
        to_str(first_of(raw, "traceId", "trace_id") or at(raw, "context", "trace_id")),
        to_str(first_of(raw, "spanId", "span_id") or at(raw, "context", "span_id")),
        to_str(first_of(raw, "parentSpanId", "parent_span_id", "parent_id")),
        name=to_str(
            first_of(values, "gen_ai.tool.name", "tool.name", "traceloop.entity.name")
            or raw.get("name")
        ),
        start=nanoseconds(first_of(raw, "startTimeUnixNano", "start_time_unix_nano", "start_time")),
        end=nanoseconds(first_of(raw, "endTimeUnixNano", "end_time_unix_nano", "end_time")),
        input=first_of(values, *_INPUTS),
        output=first_of(values, *_OUTPUTS),
        instructions=values.get("gen_ai.system_instructions"),
        error=_error(raw.get("status"), events, values),
        session=to_str(first_of(values, *_SESSIONS)),
        call_id=to_str(first_of(values, "gen_ai.tool.call.id", "tool.id")),
        model=to_str(first_of(values, *_MODELS)),
        usage=usage_of(*(first_of(values, *names) for names in _USAGE)),
        metadata=service | {name: values[name] for name in _KEPT if name in values},
        scores=[_score(given) for name, given in events if name == "gen_ai.evaluation.result"],
    )
    if isinstance(metadata := payload(values.get("metadata")), dict):
        span.metadata |= metadata
    if dropped := raw.get("droppedAttributesCount"):
        span.metadata["dropped_attributes"] = dropped
    kind = to_str(first_of(values, *_KINDS)).lower()
    if kind in ("tool", "execute_tool"):
        span.kind = "tool"
    elif kind in _STEPS:
        span.kind = "step"
    elif (
        kind in _MODEL_CALLS
        or (span.model and not kind)
        or "llm.output_messages.0.message.role" in values
    ):
        span.kind = "llm"
        _read_messages(span, values, events, is_cut=bool(dropped))
    else:
        span.kind = "wrapper"
        span.input = span.input or values.get("pydantic_ai.all_messages")
    return span


def _read_messages(
    span: Span, values: Fields, events: list[tuple[str, Fields]], *, is_cut: bool
) -> None:
    """Where they are not one JSON text, they are spread over many attributes, or over events."""
    sent = _listed(values, "llm.input_messages.") or _listed(values, "gen_ai.prompt.")
    received = _listed(values, "llm.output_messages.") or _listed(values, "gen_ai.completion.")
    if is_cut:
        # The SDK drops the oldest attributes, and so may take a message's role and leave the rest.
        sent = [message for message in sent if "role" in message]
        sent = max(sent, request_messages(span.input) or [], key=len)
    logged = objects(payload(values.get("events")), "events") if "gen_ai.system" in values else []
    for name, given in events + [(to_str(each.get("event.name")), each) for each in logged]:
        if name == "gen_ai.choice":
            message = payload(given.get("message"))
            received.append(message if isinstance(message, dict) else {"content": message})
        elif name.startswith("gen_ai.") and name.endswith(".message"):
            content = payload(given.get("content"))
            content = content if isinstance(content, list) else given.get("content")
            role = name.split(".")[1]
            sent.append(given | {"role": role, "content": content, "tool_call_id": given.get("id")})
    if sent and "gen_ai.input.messages" not in values:
        span.input = [{"role": "user"} | message for message in sent]
    if received and "gen_ai.output.messages" not in values:
        span.output = [{"role": "assistant"} | message for message in received]


def _listed(values: Fields, prefix: str) -> list[Fields]:
    """`PREFIX.0.tool_calls.1.name` and its like, as the list that they spell."""
    tree: Fields = {}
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
    messages = _as_lists({step: each for step, each in tree.items() if step.isdecimal()}) or []
    for message in objects(messages, prefix):
        # OpenLLMetry writes a list of parts as JSON text.
        parts = payload(message.get("content")) if message.get("role") != "tool" else None
        if isinstance(parts, list) and parts and all(at(part, "type") for part in parts):
            message["content"] = parts
    return messages


def _as_lists(tree: Json) -> Json:
    if not isinstance(tree, dict):
        return tree
    if tree and all(step.isdecimal() for step in tree):
        return [_as_lists(tree[step]) for step in sorted(tree, key=int)]
    return {step: _as_lists(branch) for step, branch in tree.items()}


def _attributes(attributes: Json) -> Fields:
    if isinstance(attributes, dict):
        return attributes
    pairs = objects(attributes, "attributes")
    return {to_str(pair.get("key")): _value(pair.get("value")) for pair in pairs}


def _value(boxed: Json) -> Json:
    if not isinstance(boxed, dict):
        return boxed
    for kind, value in boxed.items():
        if kind in ("arrayValue", "array_value"):
            return [_value(item) for item in objects(at(value, "values"), kind)]
        return _attributes(at(value, "values")) if kind.startswith("kvlist") else value
    return None


def _error(status: Json, events: list[tuple[str, Fields]], values: Fields) -> str | None:
    if first_of(status, "code", "status_code") not in (2, "2", "STATUS_CODE_ERROR", "ERROR"):
        return None
    raised = next((given for name, given in events if name == "exception"), {})
    cause = first_of(status, "message", "description") or raised.get("exception.message")
    return to_str(cause or values.get("error.type") or "The span failed.")


def _score(given: Fields) -> SourceScore:
    value = first_of(given, "gen_ai.evaluation.score.value", "gen_ai.evaluation.score.label")
    reason = to_str(given.get("gen_ai.evaluation.explanation"))
    return SourceScore(to_str(given.get("gen_ai.evaluation.name")), value, reason)


FORMAT = LogFormat("opentelemetry", "OpenTelemetry", _recognises, _read)
