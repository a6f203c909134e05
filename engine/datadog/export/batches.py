"""Rows, packed into requests that keep to the intake's limits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.datadog.export.evaluations import EvaluationEncoder
from llmobs_tui.engine.datadog.export.results import InvalidRow
from llmobs_tui.engine.datadog.export.rows import BadRow, Concerns
from llmobs_tui.engine.datadog.export.spans import SpanEncoder, without_io
from llmobs_tui.engine.datadog.export.stamp import Stamp

MAX_REQUEST_BYTES = 5_000_000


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


@dataclass(frozen=True, slots=True)
class Request:
    number: int  # from 0, within its export
    lines: Sequence[int]
    body: bytes
    dropped_io: bool = False


def compact(lines: Sequence[int]) -> Sequence[int]:
    """Rising positions. A range takes no memory for each row, and results outlive their rows."""
    if lines[-1] - lines[0] + 1 == len(lines):
        return range(lines[0], lines[-1] + 1)
    return tuple(lines)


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
        body = b"".join((self._kind.opening, b",".join(parts), self._kind.closing))
        self._requests += 1
        self.rows += len(lines)
        return Request(self._requests - 1, compact(lines), body, dropped_io)
