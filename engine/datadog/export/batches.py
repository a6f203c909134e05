"""Rows, packed into requests that keep to the intake's limits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import msgspec

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import Json, shorten
from llmobs_tui.engine.datadog.export.evaluations import EvaluationEncoder
from llmobs_tui.engine.datadog.export.rows import BadRow, Concerns
from llmobs_tui.engine.datadog.export.spans import SpanEncoder, without_io
from llmobs_tui.engine.datadog.outbox import Request, Stamp, compact

MAX_REQUEST_BYTES = 5_000_000

_SUMMARY_CHARS = 200


@dataclass(frozen=True, slots=True)
class InvalidRow:
    line: int  # the row's position, from 1
    code: str
    reason: str


class Encoder(Protocol):
    def encode(self, row: Json) -> bytes: ...


@dataclass(frozen=True)
class Kind:
    """All that differs between sending spans and sending evaluations."""

    name: Literal["spans", "evals"]
    subdomain: str
    path: str
    max_rows: int
    opening: bytes
    closing: bytes
    encoder: Callable[[Stamp, Concerns], Encoder]

    @property
    def room(self) -> int:
        """The bytes that a request has for its rows and the commas between them."""
        return MAX_REQUEST_BYTES - len(self.opening) - len(self.closing)

    def body_of(self, rows: Iterable[bytes | msgspec.Raw]) -> bytes:
        return b"".join((self.opening, b",".join(rows), self.closing))

    def rows_in(self, request: Request) -> bytes:
        """As one JSON array."""
        return b"[%b]" % request.body[len(self.opening) : -len(self.closing)]

    def part_of(self, request: Request, lines: Sequence[int]) -> Request:
        """A request with only the rows at these positions."""
        if len(lines) == len(request.lines):
            return request
        try:
            encoded = msgspec.json.decode(self.rows_in(request), type=list[msgspec.Raw])
            rows = dict(zip(request.lines, encoded, strict=True))
        except ValueError:
            raise InputError(f"Request {request.number + 1} in the outbox is damaged.") from None
        body = self.body_of(rows[line] for line in lines)
        return Request(request.number, compact(lines), body, is_part=True)


SPANS = Kind("spans", "llmobs-intake", "/api/v2/llmobs", 50, b"[", b"]", SpanEncoder)
EVALS = Kind(
    "evals",
    "api",
    "/api/intake/llm-obs/v2/eval-metric",
    1000,
    b'{"data":{"type":"evaluation_metric","attributes":{"metrics":[',
    b"]}}}",
    EvaluationEncoder,
)
KINDS: dict[str, Kind] = {kind.name: kind for kind in (SPANS, EVALS)}


class Packer:
    """Packs one export's rows, and keeps what was wrong with any of them."""

    def __init__(self, kind: Kind, stamp: Stamp) -> None:
        self.invalid: list[InvalidRow] = []
        self.concerns = Concerns()
        self.rows = 0  # in the requests so far
        self._kind = kind
        self._encoder = kind.encoder(stamp, self.concerns)
        self._requests = 0

    def pack(self, rows: Iterable[tuple[int, Json]]) -> Iterator[Request]:
        """Takes rows after their positions. A row that could not be read comes as a `BadRow`."""
        room, max_rows = self._kind.room, self._kind.max_rows
        lines: list[int] = []
        parts: list[bytes] = []
        size = 0
        for line, row in rows:
            self.concerns.line = line
            try:
                if type(row) is BadRow:
                    raise row
                part = self._encoder.encode(row)
                if oversized := len(part) > room:
                    part = self._shrink(part)
            except BadRow as bad:
                self.invalid.append(InvalidRow(line, bad.code, bad.reason))
                continue
            if parts and (oversized or size + len(part) > room):
                yield self._request(lines, parts)
                lines, parts, size = [], [], 0
            lines.append(line)
            parts.append(part)
            size += len(part) + 1
            if oversized or len(parts) == max_rows:
                yield self._request(lines, parts, oversized)
                lines, parts, size = [], [], 0
        if parts:
            yield self._request(lines, parts)

    def warnings(self) -> list[str]:
        return self.concerns.in_words() if self.rows or self.invalid else ["There are no rows."]

    def _shrink(self, part: bytes) -> bytes:
        limit = f"the limit of {MAX_REQUEST_BYTES:,} bytes for a request"
        if self._kind is not SPANS:
            raise BadRow("too_large", f"the evaluation is larger than {limit}")
        if len(part := without_io(part)) > self._kind.room:
            raise BadRow("too_large", f"even without input and output, the span is over {limit}")
        self.concerns.add(f"over {limit}, so the input and output were dropped (dropped_io)")
        return part

    def _request(self, lines: list[int], parts: list[bytes], dropped_io: bool = False) -> Request:
        self._requests += 1
        self.rows += len(lines)
        return Request(self._requests - 1, compact(lines), self._kind.body_of(parts), dropped_io)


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
    """A line for each row, for a receipt. It names the row and holds no content.

    Rows age in the outbox, so `concerns` is told of their times again.
    """
    rows = kind.rows_in(request)
    try:
        found = _spans(rows) if kind is SPANS else _metrics(rows)
    except msgspec.DecodeError:
        return []
    summaries = []
    for line, (text, epoch_ms) in zip(request.lines, found, strict=False):
        concerns.line = line
        concerns.check_age(epoch_ms)
        note = " (input and output dropped)" if request.dropped_io else ""
        summaries.append(f"{line}: {shorten(redact(text), _SUMMARY_CHARS)}{note}")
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
