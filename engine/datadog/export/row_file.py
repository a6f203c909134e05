"""The rows of a file, with their positions. JSON Lines streams, and a bad line spoils no other."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from zipfile import is_zipfile

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.json_input import ROW_TOO_LONG, parse_json, text_lines
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.cases.json_records import Located
from llmobs_tui.engine.cases.rows import read_records
from llmobs_tui.engine.datadog.export.batches import SPANS, Kind
from llmobs_tui.engine.datadog.export.rows import BadRow

_SPAN_COLUMNS = ("trace_id", "span_id", "kind", "start_ns", "duration_ns")
_EVALUATION_COLUMNS = ("label", "trace_id", "span_id", "tag_key", "tag_value")
_HEAD_LINES = 20
_PADDING = ", \t\r\n\x1a"
_OPENS_DOCUMENT = re.compile(r"\s*(?:\[|\{\s*$|\{.*\[\s*$)")


def read_rows(path: Path, kind: Kind) -> Iterator[tuple[int, Json]]:
    """A line that cannot be read comes as a `BadRow`. Raises `InputError` for the whole file."""
    if is_zipfile(path):
        return _numbered(_records(path, kind))
    head = _head_of(path)
    has_row_lines = any(line.startswith("{") and line.rstrip().endswith("}") for line in head)
    if path.suffix.lower() in (".csv", ".tsv") and not has_row_lines:
        return _numbered(_records(path, kind))
    if not head or (len(head) > 1 and not _OPENS_DOCUMENT.match(head[0])):
        return _json_lines(path)
    try:
        # A document is parsed whole, so its first record shows whether it is one.
        records = _records(path, kind)
        first = list(islice(records, 1))
    except InputError:
        if len(head) > 1 and not has_row_lines:
            raise
        return _json_lines(path)
    is_lone_row = len(head) == 1 and has_row_lines and first and first[0][0] == str(path)
    return _json_lines(path) if is_lone_row else _numbered(chain(first, records))


def _head_of(path: Path) -> list[str]:
    """How the first lines that are not blank start and end."""
    filled = (line or "{}" for _, line in text_lines(path) if line is None or line.strip())
    return [
        line if len(line) < 400 else line[:200] + line[-200:]
        for line in islice(filled, _HEAD_LINES)
    ]


def _records(path: Path, kind: Kind) -> Iterator[Located]:
    """From a table or one JSON document."""
    wanted = _SPAN_COLUMNS if kind is SPANS else _EVALUATION_COLUMNS
    return read_records(path, wanted, setting="a file that holds only that {}")


def _numbered(records: Iterator[Located]) -> Iterator[tuple[int, Json]]:
    """The position is a table's row, or a list's item."""
    for count, (where, record) in enumerate(records, 1):
        place = re.search(r"(?:line|row) (\d+)$", where)
        yield int(place[1]) if place else count, record


def _json_lines(path: Path) -> Iterator[tuple[int, Json]]:
    for number, line in text_lines(path):
        if line is None:
            yield number, BadRow("too_large", ROW_TOO_LONG)
        elif line := line.strip(_PADDING):
            yield number, _parsed(line)


def _parsed(line: str) -> Json:
    try:
        # Masked before its size is measured, since the outbox will hold it masked.
        return parse_json(redact(line))
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        return BadRow("invalid_json", f"not valid JSON at column {error.colno} ({cause})")
    except ValueError as error:
        return BadRow("invalid_json", str(error))
