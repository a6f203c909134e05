"""Records from JSON: one a line, in an array that is read piece by piece, or under a key."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import (
    ROW_TOO_LONG,
    TOO_DEEP,
    is_longer,
    opened_text,
    parse_json,
    suffix_of,
    syntax_fault,
    text_lines,
)
from llmobs_tui.engine.core.limits import MAX_DOCUMENT_BYTES, MAX_ROW_BYTES
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.data.columns import MISSING, lookup, no_such_column

_BLOCK = 65_536
_LONGEST_TOKEN = 16  # a fault this near the end of a block may be a word that the block cut
_SPACE = re.compile(r"\s*")
_SKIMMER = json.JSONDecoder(strict=False)
Located = tuple[str, dict[str, Json]]
AFTER_RECORD = ", \t\n\x1a"  # the last is how old Windows programs end a file


class ArrayReader:
    """After a ValueError, `line` is where the fault lies."""

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._position = 0

    def opens_array(self) -> bool:
        return self._take("[")

    def items(self) -> Iterator[str]:
        """The text of each item. While one is handed out, `line` is where it starts."""
        while not self._take("]"):
            end = self._end_of_item()
            yield self._text[self._position : end]
            self._advance(end)
            if not self._take(",") and self._peek() != "]":
                raise self._fault("Expecting ',' delimiter")
        if self._peek():
            raise self._fault("Extra data")

    def values(self) -> Iterator[str]:
        """As `items`, for values that follow one another with no array around them."""
        while self._peek():
            end = self._end_of_item()
            yield self._text[self._position : end]
            self._advance(end)

    def _end_of_item(self) -> int:
        while True:
            try:
                end = _SKIMMER.raw_decode(self._text, self._position)[1]
            except RecursionError:
                raise ValueError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._text) - _LONGEST_TOKEN
                if not (near_end or "Unterminated" in error.msg) or not self._read_on():
                    self._advance(error.pos)
                    raise
            else:
                return end

    def _read_on(self) -> bool:
        rest = self._text[self._position :]
        if len(rest) > MAX_ROW_BYTES:
            raise ValueError(ROW_TOO_LONG)
        if block := self._file.read(max(_BLOCK, len(rest))):
            self._text, self._position = rest + block, 0
        return bool(block)

    def _peek(self) -> str:
        """The next character that is no space, or "" at the end of the file."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._advance(space.end())
            if self._position < len(self._text) or not self._read_on():
                return self._text[self._position : self._position + 1]

    def _take(self, sign: str) -> bool:
        found = self._peek() == sign
        self._position += found
        return found

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _fault(self, message: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(message, self._text, self._position)


def json_records(
    path: Path, wanted: Sequence[str], key: str | None, setting: str, nan_is_null: bool
) -> Iterator[Located]:
    """The content decides between JSON and JSONL. `setting` is how the user names a key."""
    with opened_text(path) as file:
        if (array := ArrayReader(file)).opens_array():
            yield from _array_records(path, array, nan_is_null)
            return
    if _has_one_record_a_line(path):
        yield from _line_records(path, nan_is_null)
        return
    yield from document_records(path, json_document(path, nan_is_null), wanted, key, setting)


def document_records(
    path: Path, document: Json, wanted: Sequence[str], key: str | None, setting: str
) -> Iterator[Located]:
    """The records that one object holds under a key, or else that object."""
    try:
        name, items = records_in(document, wanted, key, setting)
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None
    for number, item in enumerate(items, 1):
        where = f'{path}, item {number} of "{name}"' if name else str(path)
        if is_longer(json.dumps(item, ensure_ascii=False), MAX_ROW_BYTES):
            raise InputError(f"{where}: {ROW_TOO_LONG}.")
        yield where, as_record(item, where)


def _array_records(path: Path, array: ArrayReader, nan_is_null: bool) -> Iterator[Located]:
    try:
        for number, text in enumerate(array.items(), 1):
            if is_longer(text, MAX_ROW_BYTES):
                raise ValueError(ROW_TOO_LONG)
            where = f"{path}, line {array.line} (item {number})"
            yield where, as_record(parse_json(text, nan_is_null=nan_is_null), where)
    except UnicodeError:
        raise
    except ValueError as error:
        raise InputError(f"{path}, line {array.line}: {json_fault(error)}.") from None


def _has_one_record_a_line(path: Path) -> bool:
    lines = (line for _, line in text_lines(path) if line is None or not line.isspace())
    first = next(lines, "")
    if next(lines, "") == "":
        return first == ""  # one line alone may as well hold its records under a key
    if first is None:
        return True
    try:
        parse_json(first.rstrip(AFTER_RECORD), nan_is_null=True)
    except ValueError:
        return suffix_of(path) != ".json" and not first.rstrip().endswith(("{", "["))
    return True


def _line_records(path: Path, nan_is_null: bool) -> Iterator[Located]:
    place = f"{path}, line"
    for number, line in text_lines(path):
        where = f"{place} {number}"
        if line is None:
            raise InputError(f"{where}: {ROW_TOO_LONG}.")
        if not (text := line.rstrip(AFTER_RECORD)):
            continue
        try:
            value = parse_json(text, nan_is_null=nan_is_null)
        except ValueError as error:
            raise InputError(f"{where}: {json_fault(error)}.") from None
        yield where, as_record(value, where)


def whole_text(path: Path, kind: str) -> str:
    """The text of a file that cannot be read piece by piece, such as one JSON document."""
    if path.stat().st_size <= MAX_DOCUMENT_BYTES:
        with opened_text(path) as file:
            text = file.read(MAX_DOCUMENT_BYTES + 1)
        if len(text) <= MAX_DOCUMENT_BYTES:
            return text
    raise InputError(
        f"{path} is larger than the limit of {MAX_DOCUMENT_BYTES // 1_000_000} MB for one "
        f"{kind} document. Save it as JSONL, with one object a line."
    )


def json_document(path: Path, nan_is_null: bool) -> Json:
    try:
        return parse_json(whole_text(path, "JSON"), nan_is_null=nan_is_null)
    except ValueError as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{path}{line}: {json_fault(error)}.") from None


def json_fault(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    if error.msg == "Extra data":
        return "more follows a whole JSON value. Give one array, or one object on each line"
    return f"not valid JSON ({syntax_fault(error)})"


def records_in(
    document: Json, wanted: Sequence[str], key: str | None, setting: str
) -> tuple[str, list[Json]]:
    """The list of records, and the path to it."""
    if not isinstance(document, dict):
        return "", [document]
    lists = dict(_lists_of_objects(document))
    if key is not None:
        if not isinstance(items := lookup(document, key), list):
            raise ValueError(no_such_column(key, lists, setting, noun="list"))
        return key, items
    matches = {name: _matches(items[0], wanted) for name, items in lists.items()}
    most = max(matches.values(), default=0)
    if not lists or _matches(document, wanted) > most:
        return "", [document]
    best = [name for name in lists if matches[name] == most]
    if most and len(best) > 1:
        raise ValueError(
            f"several lists have these fields ({', '.join(best)}). Name one with {setting}"
        )
    name = max(best, key=lambda each: len(lists[each]))
    return name, lists[name]


def _lists_of_objects(parent: dict[str, Json], above: str = "") -> Iterator[tuple[str, list[Json]]]:
    for name, value in parent.items():
        if isinstance(value, dict):
            yield from _lists_of_objects(value, f"{above}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield above + name, value


def _matches(record: dict[str, Json], wanted: Sequence[str]) -> int:
    return sum(lookup(record, path) is not MISSING for path in wanted)


def as_record(value: Json, where: str) -> dict[str, Json]:
    if not isinstance(value, dict):
        raise InputError(f'{where}: expected a JSON object, such as {{"input": "…"}}.')
    return value
