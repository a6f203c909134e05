"""Rows, packed into requests that keep to the intake's limits."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, shorten
from llmobs_tui.engine.datadog.export.rows import (
    BadRow,
    Concerns,
    encode,
    encode_evaluation,
    encode_span,
    without_io,
)
from llmobs_tui.engine.datadog.outbox import QueuedRequest, Stamp, compact

MAX_REQUEST_BYTES = 5_000_000

_SUMMARY_CHARS = 200


@dataclass(frozen=True, slots=True)
class InvalidRow:
    line: int  # the row's position, from 1
    code: str
    reason: str


@dataclass(frozen=True)
class ExportKind:
    """All that differs between sending spans and sending evaluations."""

    name: Literal["spans", "evals"]
    subdomain: str
    path: str
    max_rows: int
    opening: bytes
    closing: bytes
    encode: Callable[[Json, Stamp, Concerns], bytes]

    @property
    def room(self) -> int:
        """The bytes that a request has for its rows and the commas between them."""
        return MAX_REQUEST_BYTES - len(self.opening) - len(self.closing)

    def body_of(self, rows: Iterable[bytes]) -> bytes:
        return b"".join((self.opening, b",".join(rows), self.closing))

    def rows_in(self, request: QueuedRequest) -> list[Json]:
        """Raises `ValueError` for a damaged body."""
        return list(json.loads(b"[%b]" % request.body[len(self.opening) : -len(self.closing)]))

    def part_of(self, request: QueuedRequest, lines: Sequence[int]) -> QueuedRequest:
        """A request with only the rows at these positions."""
        if len(lines) == len(request.lines):
            return request
        try:
            rows = dict(zip(request.lines, self.rows_in(request), strict=True))
            body = self.body_of(encode(rows[line]) for line in lines)
        except (ValueError, BadRow):
            raise InputError(f"Request {request.number + 1} in the outbox is damaged.") from None
        return QueuedRequest(request.number, compact(lines), body, is_part=True)

    def halves_of(self, request: QueuedRequest) -> list[QueuedRequest]:
        lines, middle = request.lines, len(request.lines) // 2
        return [self.part_of(request, half) for half in (lines[:middle], lines[middle:])]


SPANS = ExportKind("spans", "llmobs-intake", "/api/v2/llmobs", 50, b"[", b"]", encode_span)
EVALS = ExportKind(
    "evals",
    "api",
    "/api/intake/llm-obs/v2/eval-metric",
    1000,
    b'{"data":{"type":"evaluation_metric","attributes":{"metrics":[',
    b"]}}}",
    encode_evaluation,
)
KINDS: dict[str, ExportKind] = {kind.name: kind for kind in (SPANS, EVALS)}


class Packer:
    """Packs one export's rows, and keeps what was wrong with any of them."""

    def __init__(self, kind: ExportKind, stamp: Stamp) -> None:
        self.invalid: list[InvalidRow] = []
        self.concerns = Concerns()
        self.rows = 0  # in the requests so far
        self._kind, self._stamp = kind, stamp
        self._requests = 0

    def pack(self, rows: Iterable[tuple[int, Json]]) -> Iterator[QueuedRequest]:
        """Takes (position, row) pairs. A row that could not be read comes as a `BadRow`."""
        room, max_rows = self._kind.room, self._kind.max_rows
        lines: list[int] = []
        parts: list[bytes] = []
        size = 0
        for line, row in rows:
            self.concerns.line = line
            try:
                if isinstance(row, BadRow):
                    raise row
                encoded = self._kind.encode(row, self._stamp, self.concerns)
                part = redact(encoded.decode()).encode()  # first, since masking changes its size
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
        return self.concerns.messages() if self.rows or self.invalid else ["There are no rows."]

    def _shrink(self, part: bytes) -> bytes:
        limit = f"the limit of {MAX_REQUEST_BYTES:,} bytes for a request"
        if self._kind is not SPANS:
            raise BadRow("too_large", f"the evaluation is larger than {limit}")
        if len(part := without_io(part)) > self._kind.room:
            raise BadRow("too_large", f"even without input and output, the span is over {limit}")
        self.concerns.add(f"over {limit}, so the input and output were dropped (dropped_io)")
        return part

    def _request(
        self, lines: list[int], parts: list[bytes], dropped_io: bool = False
    ) -> QueuedRequest:
        self._requests += 1
        self.rows += len(lines)
        return QueuedRequest(
            self._requests - 1, compact(lines), self._kind.body_of(parts), dropped_io
        )


def summarize(kind: ExportKind, request: QueuedRequest, concerns: Concerns) -> list[str]:
    """A line for each row, for a receipt. It names the row and holds no content.

    Rows age in the outbox, so their times are checked again.
    """
    describe = _describe_span if kind is SPANS else _describe_metric
    try:
        found = [describe(row) for row in kind.rows_in(request)]
    except (ValueError, LookupError, TypeError):
        return []
    summaries = []
    for line, (text, epoch_ms) in zip(request.lines, found, strict=False):
        concerns.line = line
        concerns.check_age(epoch_ms)
        note = " (input and output dropped)" if request.dropped_io else ""
        summaries.append(f"{line}: {shorten(redact(text), _SUMMARY_CHARS)}{note}")
    return summaries


def _describe_span(envelope: Json) -> tuple[str, int]:
    """With its time, in milliseconds."""
    span = envelope["spans"][0]
    words = f"span {span['span_id']} of trace {span['trace_id']}, {span['name']}"
    return words, span["start_ns"] // 1_000_000


def _describe_metric(metric: Json) -> tuple[str, int]:
    value = "{…}" if "json_value" in metric else metric[f"{metric['metric_type']}_value"]
    join = metric["join_on"]
    on = "tag {key}:{value}" if "tag" in join else "span {span_id}"
    on = on.format_map(join.get("tag") or join["span"])
    return f"{metric['label']} = {value} on {on}", metric["timestamp_ms"]
