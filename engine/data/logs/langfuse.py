"""Langfuse's exports: a trace's download, old and new, a table's, and those to blob storage."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from llmobs_tui.engine.core.messages import at, first_of, objects, payload, to_str
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.columns import plain_name
from llmobs_tui.engine.data.logs.format import Context, LogFormat
from llmobs_tui.engine.data.logs.spans import SourceScore, Span, nanoseconds, usage_of

_WRAPPERS = ("SPAN", "AGENT", "CHAIN")
_TYPES = (*_WRAPPERS, "GENERATION", "TOOL", "EVENT", "RETRIEVER", "EMBEDDING")
_TYPES_BESIDE = ("EVALUATOR", "GUARDRAIL")
_PAYLOADS = ("input", "output", "metadata", "observations", "scores")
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
    return "traceId" in record or "trace_id" in record


def _is_observation(record: Fields) -> bool:
    return _has_trace_id(record) and record.get("type") in _TYPES + _TYPES_BESIDE


def _is_score(record: Fields) -> bool:
    is_typed = any(name in record for name in ("dataType", "data_type", "source", "comment"))
    return _has_trace_id(record) and "name" in record and "value" in record and is_typed


def _is_trace(record: Fields) -> bool:
    is_langfuse = any(name in record for name in ("bookmarked", "htmlPath", "project_id"))
    return is_langfuse and {"id", "timestamp", "name"} <= record.keys()


def _read(record: Fields, context: Context) -> Iterator[Span | SourceScore]:
    if _is_observation(record):
        yield _observation(record, "")
        return
    if _is_score(record):
        yield _score(record, "")
        return
    trace = record["trace"] if isinstance(record.get("trace"), dict) else record
    trace_id = to_str(trace.get("id"))
    if trace_id:
        yield replace(_trace(_fields(trace)), scores=_score_columns(trace))
    listed = record.get("observations") or trace.get("observations")
    # The API's list of traces gives only the ids of observations and scores.
    for each in objects(_less_ids(listed), "observations"):
        yield _observation(each, trace_id)
    for each in objects(_less_ids(record.get("scores") or trace.get("scores")), "scores"):
        yield _score(each, trace_id)


def _less_ids(items: Json) -> Json:
    return (
        [item for item in items if not isinstance(item, str)] if isinstance(items, list) else None
    )


def _fields(record: Fields) -> Fields:
    """The exports spell the same names in two ways, and a table has blank cells."""
    return {
        _plain(name): value for name, value in record.items() if value not in (None, "", "null")
    }


def _trace(fields: Fields) -> Span:
    trace_id = to_str(fields.get("id"))
    span = _span(fields, trace_id, f"trace {trace_id}")
    span.kind, span.start = "wrapper", _time(fields.get("timestamp"))
    if isinstance(metadata := payload(fields.get("metadata")), dict):
        span.metadata |= metadata
    return span


def _observation(record: Fields, trace_id: str) -> Span:
    fields = _fields(record)
    span = _span(fields, to_str(fields.get("traceid")) or trace_id, to_str(fields.get("id")))
    span.scores = _score_columns(record)
    span.parent = to_str(fields.get("parentobservationid"))
    span.start, span.end = _time(fields.get("starttime")), _time(fields.get("endtime"))
    if fields.get("level") == "ERROR":
        span.error = to_str(fields.get("statusmessage")) or "The observation failed."
    if fields.get("type") == "GENERATION":
        span.kind, span.model = "llm", to_str(first_of(fields, "model", "providedmodelname"))
        usage = payload(first_of(fields, "usagedetails", "usage"))
        span.usage = usage_of(
            first_of(usage, "input", "input_tokens", "prompt_tokens") or fields.get("inputusage"),
            first_of(usage, "output", "output_tokens", "completion_tokens")
            or fields.get("outputusage"),
            at(payload(fields.get("costdetails")), "total") or fields.get("totalcost"),
        )
    elif fields.get("type") == "TOOL":
        span.kind = "tool"
    else:
        span.kind = "wrapper" if fields.get("type") in _WRAPPERS else "step"
    return span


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


def _score(record: Fields, trace_id: str) -> SourceScore:
    fields = _fields(record)
    # A category that is mapped to no number has the value 0.
    is_text = fields.get("datatype") in ("CATEGORICAL", "TEXT", "CORRECTION")
    return SourceScore(
        to_str(fields.get("name")),
        first_of(fields, *(("stringvalue", "value") if is_text else ("value", "stringvalue"))),
        to_str(fields.get("comment")),
        to_str(fields.get("traceid")) or trace_id,
        to_str(fields.get("observationid")),
        to_str(fields.get("sessionid")),
    )


FORMAT = LogFormat("langfuse", "Langfuse", _recognises, _read)
