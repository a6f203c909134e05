"""What ddtrace sends to Datadog, saved as a file, and what Datadog's span search gives back."""

from collections.abc import Iterator

from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.datadog.traces import span_of
from llmobs_tui.engine.domain.messages import at, first_of, objects, words
from llmobs_tui.engine.domain.spans import SourceScore, Span

_VALUES = ("score_value", "boolean_value", "categorical_value", "json_value")


def recognises(record: dict[str, Json]) -> bool:
    if record.get("event_type") == "span" or isinstance(_body(record).get("spans"), list):
        return "event_type" in record or "data" in record
    if "data" in record:
        return isinstance(_body(record).get("metrics"), list)
    span = _body(record)
    is_apm = {"start", "duration", "name"} <= span.keys()
    return "span_id" in span and ("start_ns" in span or "span_kind" in span or is_apm)


def read(record: dict[str, Json]) -> Iterator[Span | SourceScore]:
    body = _body(record)
    if "span_id" in body:
        yield span_of(body) if "start" not in body else _inside_apm(body)
        return
    shared = {name: body[name] for name in ("session_id", "tags") if name in body}
    yield from (span_of(shared | span) for span in objects(body.get("spans"), "spans"))
    yield from map(_score, objects(body.get("metrics"), "metrics"))


def _body(record: dict[str, Json]) -> dict[str, Json]:
    body = at(record, "data", "attributes") or record.get("attributes")
    return body if isinstance(body, dict) else record


def _inside_apm(outer: dict[str, Json]) -> Span:
    inner = at(outer, "meta_struct", "_llmobs")
    if not isinstance(inner, dict):
        return Span("", "", kind="step")  # a query or a request, which APM traces too
    status = "error" if outer.get("error") else "ok"
    event = {name: outer.get(name) for name in ("trace_id", "span_id", "name", "duration")}
    span = span_of(event | {"start_ns": outer["start"], "status": status, "meta": {}} | inner)
    if span.error and not at(inner, "meta", "error"):
        span.error = words(at(outer, "meta", "error.message")) or span.error
    return span


def _score(metric: dict[str, Json]) -> SourceScore:
    target, tag = at(metric, "join_on", "span") or metric, at(metric, "join_on", "tag")
    session = at(tag, "value") if at(tag, "key") == "session_id" else metric.get("session_id")
    return SourceScore(
        words(metric.get("label")),
        first_of(metric, *_VALUES),
        words(metric.get("reasoning")),
        words(at(target, "trace_id")),
        words(at(target, "span_id")),
        words(session),
    )
