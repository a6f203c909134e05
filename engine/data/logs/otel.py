"""OpenTelemetry's spans and log records: as OTLP/JSON, from the SDK's console, or as Tempo, Jaeger,
Phoenix and MLflow export them."""

from collections.abc import Iterator

from llmobs_tui.engine.core.messages import at, first_of, mapping, payload, to_str
from llmobs_tui.engine.core.messages.fields import items_of, named
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.logs.conventions import (
    EVALUATION,
    Event,
    messages_in,
    read_attributes,
    score_of,
    unknown_content,
)
from llmobs_tui.engine.data.logs.format import Context, Found, LogFormat, each_span
from llmobs_tui.engine.data.logs.spans import SourceScore, Span, end_after, nanoseconds

_SPANS = ("resourceSpans", "resource_spans", "batches")
_LOGS = ("resourceLogs", "resource_logs")
_METRICS = ("resourceMetrics", "resource_metrics")
_SCOPES = (
    *("scopeSpans", "scope_spans", "instrumentationLibrarySpans"),
    *("scopeLogs", "scope_logs", "instrumentationLibraryLogs"),
)
_TRACE_IDS = ("traceId", "trace_id", "traceID", "context.trace_id")
_SPAN_IDS = ("spanId", "span_id", "spanID", "context.span_id", "id")
_PARENTS = ("parentSpanId", "parent_span_id", "parent_id", "parentId")
_STARTS = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime", "timestamp")
_ENDS = ("endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime")
_TIMES = (
    *("timeUnixNano", "time_unix_nano", "observedTimeUnixNano", "observed_time_unix_nano"),
    *("timestamp", "observed_timestamp"),
)
_ERRORS = (2, "2", "STATUS_CODE_ERROR", "ERROR")
_NESTED = ("llm", "input", "output", "openinference", "session", "tool", "user", "gen_ai")


def _recognises(record: Fields) -> bool:
    if first_of(record, "resourceSpans", "resource_spans", *_LOGS, *_METRICS) is not None:
        return True
    body = _body(record)
    if any(first_of(each, *_SCOPES) for each in items_of(first_of(body, *_SPANS))[:1]):
        return True
    return any(map(_is_span, (record, *_listed_spans(_whole_trace(record))[:1])))


def _body(record: Fields) -> Fields:
    """Tempo's and Jaeger's newer APIs put OTLP under a key."""
    return mapping(first_of(record, "trace", "result")) or record


def _is_span(raw: Json) -> bool:
    if not (first_of(raw, *_TRACE_IDS) or at(raw, "context", "trace_id")):
        return isinstance(raw, dict) and {"body", "attributes", "severity_number"} <= raw.keys()
    return "attributes" in raw or "operationName" in raw or "context.span_id" in raw


def _whole_trace(record: Fields) -> Fields:
    """MLflow's API has it under a key, and so has a row of its newer data frames."""
    inner = mapping(payload(record.get("trace")) if "trace_id" in record else record.get("trace"))
    return inner if inner.keys() & {"info", "trace_info"} else record


def _listed_spans(record: Fields) -> list[Json]:
    """Of Jaeger's traces, and of one of MLflow's."""
    traces = items_of(record.get("data", record))
    return [span for trace in traces for span in items_of(payload(at(trace, "spans")))]


def _listed(record: Fields) -> Iterator[Found]:
    """Those spans, with what MLflow says of their trace."""
    spans = _listed_spans(record)
    info = mapping(first_of(record, "info", "trace_info")) or record
    about = mapping(payload(first_of(info, "trace_metadata", "request_metadata")))
    shared = {name: about[name] for name in ("mlflow.trace.session",) if name in about}
    trace, expectations = next((_ids(mapping(span))[0] for span in spans), ""), {}
    for each in map(mapping, items_of(payload(info.get("assessments") or None))):
        name = to_str(first_of(each, "assessment_name", "name"))
        if each.get("valid") is False:
            continue
        if (value := at(each, "feedback", "value")) is not None:
            yield SourceScore(name, value, to_str(each.get("rationale")), trace)
        if expected := mapping(each.get("expectation")):
            serialized = payload(at(expected, "serialized_value", "value"))
            expectations[name] = expected.get("value", serialized)
    kept = {"expectations": expectations} if expectations else {}
    for found in each_span(spans, _span, kept, shared):
        if isinstance(found, Span):
            found.expected = expectations.get("expected_response")
        yield found


def _read(record: Fields, context: Context) -> Iterator[Found]:
    if _is_span(record):
        yield from _log_record(record, context) if "body" in record else _span(record, {}, {})
        return
    yield from _listed(_whole_trace(record))
    for resource in items_of(first_of(_body(record), *_SPANS, *_LOGS)):
        about = _attributes(at(resource, "resource", "attributes"))
        named = {"service": about.get("service.name"), "version": about.get("service.version")}
        service = {key: value for key, value in named.items() if value}
        for scope in items_of(first_of(resource, *_SCOPES)):
            yield from each_span(at(scope, "spans"), _span, service, {})
            yield from each_span(first_of(scope, "logRecords", "log_records"), _log_record, context)


def _span(raw: Fields, metadata: Fields, shared: Fields) -> Iterator[Span]:
    span = Span(*_ids(raw), _parent(raw), name=to_str(first_of(raw, "name", "operationName")))
    span.start = nanoseconds(first_of(raw, *_STARTS))
    span.end = nanoseconds(first_of(raw, *_ENDS)) or end_after(
        span.start, raw.get("duration"), 1000
    )
    span.metadata = dict(metadata)
    if dropped := first_of(raw, "droppedAttributesCount", "dropped_attributes_count"):
        span.metadata["dropped_attributes"] = dropped
    given = payload(first_of(raw, "attributes", "tags"))
    if given and not isinstance(given, dict | list):
        span.unread["attributes that are no list"] = given
    values = shared | _attributes(given) | _columns(raw)
    events = [_event(each) for each in items_of(payload(first_of(raw, "events", "logs") or None))]
    span.error = _error(raw, events, values)
    yield read_attributes(span, values, events)


def _ids(raw: Fields) -> tuple[str, str]:
    fields = raw | mapping(raw.get("context")) | mapping(raw.get("spanContext"))
    return _id(first_of(fields, *_TRACE_IDS)), _id(first_of(fields, *_SPAN_IDS))


def _id(given: Json) -> str:
    """An id of zeros is none."""
    return text if (text := to_str(given)).removeprefix("0x").strip("0") or len(text) < 16 else ""


def _parent(raw: Fields) -> str:
    linked = [raw.get("parentSpanContext"), *items_of(raw.get("references"))]
    parents = (first_of(each, *_SPAN_IDS) for each in linked)
    return _id(first_of(raw, *_PARENTS) or next(filter(None, parents), None))


def _columns(raw: Fields) -> Fields:
    """Phoenix's data frames have a column for each attribute."""
    prefix = "attributes."
    cells = {k.removeprefix(prefix): v for k, v in raw.items() if k.startswith(prefix) and v != ""}
    if kind := raw.get("span_kind"):
        cells["openinference.span.kind"] = kind
    return _attributes(cells)


def _event(raw: Json) -> Event:
    values = _attributes(payload(first_of(raw, "attributes", "fields")))
    return to_str(at(raw, "name") or values.pop("event", None)), values


def _log_record(raw: Fields, context: Context) -> Iterator[Span | SourceScore]:
    """A message, or a call's details, that belongs to the span with the same ids."""
    values, body = _attributes(raw.get("attributes")), payload(_value(raw.get("body")))
    name = to_str(first_of(raw, "eventName", "event_name") or values.get("event.name"))
    trace, span_id = _ids(raw)
    if name == EVALUATION:
        score = score_of(values)
        score.trace, score.span = trace, span_id
        yield score
        return
    span = Span(trace, span_id, start=nanoseconds(next(filter(None, map(raw.get, _TIMES)), None)))
    if not name.startswith("gen_ai."):
        span.id, span.unread = "", unknown_content(values) if name else {}
        if span.unread:
            span.trace = trace or to_str(values.get("session.id")) or context.file.name
            yield span
        return
    sent, received = messages_in([(name, values | (mapping(body) or {"content": body}))])
    if sent or received:
        span.input = [each for each in sent if each.get("content") or len(each) > 1]
        span.output = received
    else:
        read_attributes(span, values | mapping(body), [])
        if body and not span.has_content:
            span.unread[named("log record", name)] = body
    span.kind, span.is_piece = "llm", True
    if not trace:  # it was written outside any span, so each answer ends a call
        span.trace = f"{context.file.name}-{context.seen[context.file, 'answers'] + 1}"
        context.seen[context.file, "answers"] += bool(span.output)
    yield span


def _attributes(attributes: Json) -> Fields:
    if not isinstance(attributes, dict):
        pairs = (pair for pair in items_of(attributes) if isinstance(pair, dict))
        return {to_str(pair.get("key")): _value(pair.get("value")) for pair in pairs}
    found = dict(attributes)
    waiting = [name for name in found if name.partition(".")[0] in _NESTED]
    while waiting:  # Phoenix nests the steps of a name
        name = waiting.pop()
        if isinstance(found[name], dict) and not name.endswith(
            ("value", "parameters", "arguments")
        ):
            inner = {f"{name}.{step}": value for step, value in found.pop(name).items()}
            waiting += inner.keys() - found.keys()
            found = inner | found
    return found


def _value(boxed: Json) -> Json:
    if not isinstance(boxed, dict):
        return boxed
    for kind, value in boxed.items():
        if value is None and kind.endswith(("Value", "_value")):  # Phoenix lists every kind
            continue
        if kind in ("arrayValue", "array_value"):
            return [_value(item) for item in items_of(at(value, "values"))]
        if kind.startswith("kvlist"):
            return _attributes(at(value, "values"))
        return value if kind.endswith(("Value", "_value")) else boxed
    return None


def _error(raw: Fields, events: list[Event], values: Fields) -> str | None:
    status = mapping(raw.get("status"))
    codes = (
        *(first_of(status, "code", "status_code"), raw.get("status_code")),
        *(values.get("otel.status_code"), values.get("langfuse.observation.level")),
    )
    if not (any(code in _ERRORS for code in codes) or values.get("error") in (True, "true")):
        return None
    raised = next((given for name, given in events if name == "exception"), {})
    causes = (
        *(first_of(status, "message", "description"), raw.get("status_message")),
        first_of(values, "otel.status_description", "langfuse.observation.status_message"),
        *(raised.get("exception.message"), values.get("error.type"), "The span failed."),
    )
    return to_str(next(filter(None, causes))).split("Traceback (most")[0].strip() or causes[-1]


FORMAT = LogFormat("opentelemetry", "OpenTelemetry", _recognises, _read)
