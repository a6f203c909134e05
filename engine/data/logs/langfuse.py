"""Langfuse's API and exports: a trace's download, a table's, and those to blob storage."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from llmobs_tui.engine.core.messages import at, first_of, mapping, payload, to_str
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.columns import plain_name
from llmobs_tui.engine.data.logs.conventions import langfuse_tokens, read_attributes, unquoted
from llmobs_tui.engine.data.logs.format import Context, Found, LogFormat, each_span
from llmobs_tui.engine.data.logs.spans import (
    SourceScore,
    Span,
    kind_of,
    nanoseconds,
    usage_of,
)

_TYPES = (
    *("SPAN", "AGENT", "CHAIN", "GENERATION", "TOOL", "EVENT"),
    *("RETRIEVER", "EMBEDDING", "EVALUATOR", "GUARDRAIL"),
)
_PAYLOADS = ("input", "output", "metadata", "observations", "scores")
_OF_OTEL = ("attributes", "resourceAttributes", "scope")
_KEPT = {"userid": "user_id", "environment": "environment", "release": "release", "tags": "tags"}

_plain = lru_cache(maxsize=1024)(plain_name)


def _recognises(record: Fields) -> bool:
    if isinstance(record.get("observations"), list):
        return any(name in record for name in ("trace", "scores", "timestamp")) or any(
            _is_observation(each) for each in record["observations"][:1] if isinstance(each, dict)
        )
    if isinstance(at(record, "trace", "observations"), list):
        return True
    return _is_observation(record) or _is_score(record) or _is_trace(record)


def _has_trace_id(record: Fields) -> bool:
    return "traceid" in map(_plain, record)


def _is_observation(record: Fields) -> bool:
    has_parent = "parentobservationid" in map(_plain, record)
    return _has_trace_id(record) and (has_parent or record.get("type") in _TYPES)


def _is_score(record: Fields) -> bool:
    is_typed = any(name in record for name in ("dataType", "data_type", "source", "comment"))
    has_target = _has_trace_id(record) or at(record, "subject", "kind")
    return bool(has_target) and "name" in record and "value" in record and is_typed


def _is_trace(record: Fields) -> bool:
    is_langfuse = any(name in record for name in ("bookmarked", "htmlPath", "project_id"))
    is_langfuse = is_langfuse or {"userId", "sessionId", "input", "output"} <= record.keys()
    return is_langfuse and {"id", "timestamp", "name"} <= record.keys()


def _read(record: Fields, context: Context) -> Iterator[Found]:
    if _is_observation(record):
        yield from _observation(record, "")
        return
    if _is_score(record):
        yield from _score(record, "")
        return
    trace = record["trace"] if isinstance(record.get("trace"), dict) else record
    trace_id = to_str(unquoted(trace.get("id")))
    if trace_id:
        yield replace(_trace(_fields(trace)), scores=_score_columns(trace))
    listed = record.get("observations") or trace.get("observations")
    # The API's list of traces gives only the ids of observations and scores.
    yield from each_span(_less_ids(listed), _observation, trace_id)
    yield from each_span(_less_ids(record.get("scores") or trace.get("scores")), _score, trace_id)


def _less_ids(items: Json) -> Json:
    return (
        [item for item in items if not isinstance(item, str)] if isinstance(items, list) else None
    )


def _fields(record: Fields) -> Fields:
    """The exports spell the same names in two ways, and a table has blank cells."""
    if to_str(record.get("id")).startswith('"'):  # older tables have JSON in every cell
        record = {name: unquoted(cell) for name, cell in record.items()}
    return {
        _plain(name): value for name, value in record.items() if value not in (None, "", "null")
    }


def _trace(fields: Fields) -> Span:
    trace_id = to_str(fields.get("id"))
    span = _span(fields, trace_id, f"trace {trace_id}")
    span.kind, span.start = "wrapper", _time(fields.get("timestamp"))
    if isinstance(metadata := payload(fields.get("metadata")), dict):
        span.metadata |= {k: v for k, v in metadata.items() if k not in _OF_OTEL}
    return span


def _observation(record: Fields, trace_id: str) -> Iterator[Span]:
    fields = _fields(record)
    span = _span(fields, to_str(fields.get("traceid")) or trace_id, to_str(fields.get("id")))
    span.scores = _score_columns(record)
    span.parent = to_str(fields.get("parentobservationid")) or f"trace {span.trace}"
    span.start, span.end = _time(fields.get("starttime")), _time(fields.get("endtime"))
    span.kind = kind_of(to_str(fields.get("type")))
    if fields.get("level") == "ERROR":
        span.error = to_str(fields.get("statusmessage")) or "The observation failed."
    if span.kind == "llm":
        span.model = to_str(first_of(fields, "model", "providedmodelname"))
        cost = at(payload(fields.get("costdetails")), "total") or fields.get("totalcost")
        span.usage = usage_of(fields.get("inputusage"), fields.get("outputusage"), cost)
        span.usage |= langfuse_tokens(fields.get("usagedetails") or fields.get("usage"))
    metadata = mapping(payload(fields.get("metadata")))
    span.call_id, span.tools = to_str(metadata.get("tool_call_id")), metadata.get("tools")
    if attributes := mapping(payload(metadata.get("attributes"))):
        _complete(span, original := read_attributes(Span("", ""), attributes, []))
        # Langfuse may add reasoning tokens to a count that has them.
        if span.kind == "llm" and "ai.usage.totalTokens" in attributes:
            span.usage |= original.usage
    yield span


def _complete(span: Span, original: Span) -> None:
    """Of a span that came by OpenTelemetry, Langfuse keeps the attributes that it did not read."""
    if span.kind == "wrapper" and original.kind in ("llm", "tool", "step"):
        span.kind = original.kind
    span.name = original.name or span.name
    for name in ("input", "output", "instructions", "tools", "call_id", "session", "model"):
        if getattr(span, name) in (None, "", {}, "{}"):
            setattr(span, name, getattr(original, name))
    if span.kind == "llm":
        span.raw_input, span.raw_output = original.input, original.output
        span.usage = original.usage | span.usage


def _score_columns(record: Fields) -> list[SourceScore]:
    """A table's export has a column for each score, which holds the list of its values."""
    cells = {name: cell for name, cell in record.items() if name not in _PAYLOADS}
    lists = {name: payload(cell) for name, cell in cells.items() if to_str(cell).startswith("[")}
    return [
        SourceScore(name, values[-1])
        for name, values in lists.items()
        if isinstance(values, list) and values and isinstance(values[-1], int | float)
    ]


def _span(fields: Fields, trace_id: str, span_id: str) -> Span:
    return Span(
        trace_id,
        span_id,
        name=to_str(fields.get("name")),
        input=fields.get("input"),
        output=fields.get("output"),
        session=to_str(fields.get("sessionid")),
        metadata={kept: payload(fields[name]) for name, kept in _KEPT.items() if fields.get(name)},
    )


def _time(time: Json) -> int:
    return nanoseconds(payload(time))  # a CSV export puts a time in quotes twice


def _score(record: Fields, trace_id: str) -> Iterator[SourceScore]:
    fields = _fields(record)
    subject = _fields(mapping(fields.get("subject")))
    fields |= subject | {f"{subject.get('kind')}id": subject.get("id")}
    # A category that is mapped to no number has the value 0.
    is_text = fields.get("datatype") in ("CATEGORICAL", "TEXT", "CORRECTION")
    yield SourceScore(
        to_str(fields.get("name")),
        first_of(fields, *(("stringvalue", "value") if is_text else ("value", "stringvalue"))),
        to_str(fields.get("comment")),
        to_str(fields.get("traceid")) or trace_id,
        to_str(fields.get("observationid")),
        to_str(fields.get("sessionid")),
    )


FORMAT = LogFormat("langfuse", "Langfuse", _recognises, _read)
