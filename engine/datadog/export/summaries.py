"""A line of text for each row of a request, for receipts. It names the row and holds no content."""

from typing import Any

import msgspec

from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import shorten
from llmobs_tui.engine.datadog.export.batches import SPANS, Kind, Request
from llmobs_tui.engine.datadog.export.rows import Concerns

_LONGEST = 200


class _Span(msgspec.Struct):
    trace_id: str
    span_id: str
    name: str
    start_ns: int


class _Envelope(msgspec.Struct):
    spans: tuple[_Span]


class _Metric(msgspec.Struct):
    label: str
    timestamp_ms: int
    join_on: dict[str, dict[str, str]]
    score_value: Any = None
    categorical_value: Any = None
    boolean_value: Any = None


def summarize(kind: Kind, request: Request, concerns: Concerns) -> list[str]:
    """Rows age in the outbox, so `concerns` is told of their times again."""
    rows = b"[%b]" % request.body[len(kind.opening) : -len(kind.closing)]
    try:
        found = _spans(rows) if kind is SPANS else _metrics(rows)
    except msgspec.DecodeError:
        return []
    summaries = []
    for line, (text, epoch_ms) in zip(request.lines, found, strict=False):
        concerns.line = line
        concerns.check_age(epoch_ms)
        note = " (input and output dropped)" if request.dropped_io else ""
        summaries.append(f"{line}: {shorten(redact(text), _LONGEST)}{note}")
    return summaries


def _spans(rows: bytes) -> list[tuple[str, int]]:
    spans = (envelope.spans[0] for envelope in msgspec.json.decode(rows, type=list[_Envelope]))
    return [
        (f"span {span.span_id} of trace {span.trace_id}, {span.name}", span.start_ns // 1_000_000)
        for span in spans
    ]


def _metrics(rows: bytes) -> list[tuple[str, int]]:
    metrics = msgspec.json.decode(rows, type=list[_Metric])
    return [(_metric_in_words(metric), metric.timestamp_ms) for metric in metrics]


def _metric_in_words(metric: _Metric) -> str:
    values = (metric.score_value, metric.categorical_value, metric.boolean_value)
    value = next((each for each in values if each is not None), "{…}")
    if span := metric.join_on.get("span"):
        return f"{metric.label} = {value} on span {span['span_id']}"
    return f"{metric.label} = {value} on tag {':'.join(metric.join_on['tag'].values())}"
