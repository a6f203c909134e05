"""The one reader of users' data sets, results, logs, labels and rows to export."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, pairwise, starmap
from pathlib import Path
from typing import Literal, NamedTuple, TextIO, TypeAlias

import yaml

from llmobs_tui.engine.core.errors import (
    MAX_DOCUMENT_BYTES,
    MAX_JSON_DEPTH,
    MAX_ROW_BYTES,
    InputError,
    most_unpacked,
)
from llmobs_tui.engine.core.json_input import (
    INFLATES,
    ROW_TOO_LONG,
    TOO_DEEP,
    DamagedArchive,
    Place,
    Unreadable,
    as_json,
    is_longer,
    opened_bytes,
    opened_text,
    parse_json,
    read_text,
    suffix_of,
    syntax_fault,
    text_lines,
)
from llmobs_tui.engine.core.messages import looks_like_chat
from llmobs_tui.engine.core.values import Fields, Json, as_text, on_one_line, shorten
from llmobs_tui.engine.data.columns import MISSING, lookup, no_such_column
from llmobs_tui.engine.data.tables import csv_records, workbook_records

DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx", ".parquet")
# How a setting is spelled in a message.
IN_CONFIG, FLAG = "`{}` under [data]", "--{}"

_BEFORE_TEXT = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # byte-order marks and space, in any encoding
_AFTER_RECORD = ", \t\n\x1a"  # the last is how old Windows programs end a file
_JSON_LINE = re.compile(rb'^\{"[^"].*(?:\}\r?$|\Z)', re.MULTILINE)
_NEXT_OBJECT = re.compile(rb"\n\}\s*\{\r?\n")  # indented ones, as a console exporter prints them
_HEAD_BYTES = 1_000_000
_HEAD_LINES = 6
_SAVE_AS_LINES = " for one document. Save it as JSONL, with one object a line"
_IS_A_TABLE = (
    "it seems to be a whole table in one object. Save it with an object for each row, as pandas "
    'does with orient="records". If it is one row, put it in [ ]'
)


class FileRecord(NamedTuple):
    place: Place
    fields: Fields  # `Cells`, for a row of a table


@dataclass(frozen=True, slots=True)
class Skip:
    """A part of a file that cannot be read."""

    place: Place
    reason: str
    kind: Literal["syntax", "too_long", "not_object", "other"] = "other"

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"

    def to_row(self) -> Fields:
        return {"file": str(self.place.file), "line": self.place.number, "reason": self.reason}


class _Value(NamedTuple):
    """What may become a record."""

    place: Place
    value: Json
    is_document: bool = False  # the file's only value, which may hold the records under a key


_Values: TypeAlias = Iterator[_Value | Skip]


def read_records(
    path: Path,
    wanted: Sequence[str] = (),
    *,
    sheet: str | None = None,
    key: str | None = None,
    setting: str = IN_CONFIG,
    nan_is_null: bool = False,
    is_log: bool = False,
    is_record: Callable[[Fields], bool] | None = None,
) -> Iterator[FileRecord | Skip]:
    """Streams the records. Raises `Unreadable` where the rest of the file cannot be read.

    The `wanted` columns identify the header, the sheet, or the list in a file that is one object,
    unless `is_record` says that this object is itself a record. A log may hold NaN, be cut off
    anywhere, and have a list of records or of messages on a line.
    """
    values: Iterable[_Value | Skip]
    match kind_of(path):
        case "zip":
            values = starmap(_row, workbook_records(path, wanted, sheet, setting.format("sheet")))
        case "csv":
            values = starmap(_row, csv_records(path, wanted))
        case "parquet":
            values = _parquet_values(path)
        case "yaml":
            values = _yaml_values(path)
        case "json":
            values = _json_values(path, nan_is_null or is_log, is_log)
    for found in values:
        if isinstance(found, Skip):
            yield found
        elif found.is_document and not key and _is_a_table(found.value):
            raise Unreadable(path, _IS_A_TABLE)
        elif found.is_document and (key or not (is_record and is_record(found.value))):
            yield from _document_records(found, wanted, key, setting.format("key"))
        elif is_log:
            yield from log_records(found.place, found.value)
        else:
            yield _record(found.place, found.value)


def strict(found: Iterable[FileRecord | Skip]) -> Iterator[FileRecord]:
    """For a file of which no record may be lost: the first skip raises `Unreadable`."""
    for each in found:
        if isinstance(each, Skip):
            raise Unreadable(each.place, each.reason)
        yield each


@contextmanager
def located(where: Place | str) -> Iterator[None]:
    """Turns a ValueError into an `InputError` that says where."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{where}: {error}.") from None


def json_lines(path: Path, *, nan_is_null: bool = False) -> Iterator[FileRecord | Skip]:
    """As `read_records`, for a file that must have one object a line."""
    for found in _line_values(path, nan_is_null, is_log=False):
        yield found if isinstance(found, Skip) else _record(found.place, found.value)


def read_document(path: Path) -> Json:
    """A YAML or JSON file as one value."""
    if kind_of(path) != "yaml":
        return parse_json(read_text(path, MAX_DOCUMENT_BYTES, _SAVE_AS_LINES))
    found = _yaml_values(path)
    return found[0].value if found and found[0].is_document else [each.value for each in found]


def kind_of(path: Path) -> Literal["zip", "parquet", "yaml", "json", "csv"]:
    """By its first bytes where they tell, and else by its name."""
    start, suffix = first_bytes(path), suffix_of(path)
    if start.startswith(b"PK\x03\x04"):
        return "zip"
    if start.startswith(b"PAR1"):
        return "parquet"
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        advice = "Save it as CSV, JSONL or .xlsx"
        raise Unreadable(path, f"it is an old .xls workbook, or one with a password. {advice}")
    if suffix in (".yaml", ".yml"):
        return "yaml"
    opens_object = start.lstrip(b"[" + _BEFORE_TEXT).startswith(b"{")
    if opens_object or suffix in (".json", ".jsonl", ".ndjson"):
        return "json"
    # A log that was rotated, or that a program printed, may start with something else.
    is_table = suffix in (".csv", ".tsv", ".xlsx") or not _head_has(_JSON_LINE, path)
    return "csv" if is_table else "json"


def first_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise Unreadable(path, "it is not a file" if path.exists() else "it does not exist")
    with opened_bytes(path) as file:
        return file.read(256)


def _head_has(pattern: re.Pattern[bytes], path: Path) -> bool:
    with opened_bytes(path) as file, suppress(DamagedArchive):
        return pattern.search(file.read(_HEAD_BYTES)) is not None
    return False


def _row(place: Place, cells: Fields | str) -> _Value | Skip:
    return Skip(place, cells, "syntax") if isinstance(cells, str) else _Value(place, cells)


def _record(place: Place, value: Json) -> FileRecord | Skip:
    if isinstance(value, dict):
        return FileRecord(place, value)
    reason = f"expected a JSON object, and found {shorten(as_text(value), 40)}"
    return Skip(place, reason, "not_object")


def log_records(place: Place, value: Json) -> Iterator[FileRecord | Skip]:
    """One value of a log may be a list of records, or a bare list of messages."""
    if looks_like_chat(value):
        yield FileRecord(place, {"messages": value})
    elif isinstance(value, list):
        for item in value:
            yield from log_records(place, item)
    else:
        yield _record(place, value)


def is_too_long(value: Json) -> bool:
    return is_longer(as_text(value), MAX_ROW_BYTES)


def _is_a_table(document: Fields) -> bool:
    """Saved by column or by index, as pandas does unasked. It would pass for one row."""
    if document.keys() - {"index"} == {"columns", "data"}:
        return not any(_lists_of_objects(document))
    parts = list(document.values())
    if len(parts) < 2:
        return False
    if all(isinstance(each, list) and len(each) == len(parts[0]) > 1 for each in parts):
        return not any(_lists_of_objects(document))
    if not all(isinstance(each, dict) and each.keys() == parts[0].keys() for each in parts):
        return False
    is_flat = not any(isinstance(cell, dict | list) for each in parts for cell in each.values())
    return "".join(parts[0]).isdigit() or (is_flat and len(parts[0]) > 1)


def _document_records(
    document: _Value, wanted: Sequence[str], key: str | None, setting: str
) -> Iterator[FileRecord | Skip]:
    """The records that one object holds under a key, or else that object."""
    file = document.place.file
    try:
        name, items = _records_in(document.value, wanted, key, setting)
    except ValueError as error:
        raise Unreadable(file, str(error)) from None
    for number, item in enumerate(items, 1):
        place = Place(file, item=number, key=name) if name else document.place
        yield Skip(place, ROW_TOO_LONG, "too_long") if is_too_long(item) else _record(place, item)


def _records_in(
    document: Fields, wanted: Sequence[str], key: str | None, setting: str
) -> tuple[str, list[Json]]:
    """The list of records, and the path to it."""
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


def _lists_of_objects(parent: Fields, above: str = "") -> Iterator[tuple[str, list[Json]]]:
    for name, value in parent.items():
        if isinstance(value, dict):
            yield from _lists_of_objects(value, f"{above}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield above + name, value


def _matches(record: Fields, wanted: Sequence[str]) -> int:
    return sum(lookup(record, path) is not MISSING for path in wanted)


def _json_values(path: Path, nan_is_null: bool, is_log: bool) -> _Values:
    """The content decides between JSONL, a stream of items and one document."""
    opens_array = first_bytes(path).lstrip(_BEFORE_TEXT).startswith(b"[")
    if _has_a_value_a_line(path, opens_array, is_log):
        return _line_values(path, nan_is_null, is_log)
    if opens_array or _head_has(_NEXT_OBJECT, path):
        return _streamed_values(path, nan_is_null, is_log)
    return _document_value(path, nan_is_null, is_log)


def _has_a_value_a_line(path: Path, opens_array: bool, is_log: bool) -> bool:
    numbered = text_lines(path, is_log=is_log)
    lines = (
        line and line.rstrip() for _, line in numbered if line is None or line.strip(_AFTER_RECORD)
    )
    try:
        first = next(lines, "")
        if first is None and opens_array:
            return False  # one long array is read piece by piece
        others = [line or "" for line in islice(lines, _HEAD_LINES)]
    except DamagedArchive:
        return True  # reading it by lines gives what came before the damage
    if not others:
        return first == ""  # one line alone may as well hold its records under a key
    if first is None or (_is_value(first.rstrip(_AFTER_RECORD)) and (is_log or not opens_array)):
        return True
    # Either the first line is damaged, or one value is spread over many. In that value, no object
    # could stand on a line without a comma or a closing bracket after it.
    if len(others) < _HEAD_LINES:
        others.append("")
    has_lone_object = any(
        line.startswith("{") and _is_value(line) and not after.lstrip().startswith(("]", "}", ","))
        for line, after in pairwise(others)
    )
    if suffix_of(path) == ".json":
        return has_lone_object and not first.endswith(("{", "["))
    return has_lone_object or not (opens_array or first.endswith(("{", "[", ",", ":")))


def _is_value(text: str) -> bool:
    try:
        parse_json(text, nan_is_null=True)
    except ValueError:
        return False
    return True


def _parsed(place: Place, text: str | None, nan_is_null: bool, context: str = "") -> _Value | Skip:
    if text is None or is_longer(text, MAX_ROW_BYTES):
        return Skip(place, ROW_TOO_LONG, "too_long")
    try:
        return _Value(place, parse_json(text, nan_is_null=nan_is_null))
    except ValueError as error:
        return Skip(place, context + json_fault(error), "syntax")


def _line_values(path: Path, nan_is_null: bool, is_log: bool) -> _Values:
    for number, line in text_lines(path, is_log=is_log):
        if (text := line and line.rstrip(_AFTER_RECORD)) != "":
            is_cut = is_log and line and not line.endswith("\n")
            context = "the log is cut off here: " if is_cut else ""
            yield _parsed(Place(path, number), text, nan_is_null, context)


def _streamed_values(path: Path, nan_is_null: bool, is_log: bool) -> _Values:
    with opened_text(path, is_log=is_log) as file:
        reader = ArrayReader(file)
        try:
            for number, text in enumerate(reader.items(), 1):
                yield _parsed(Place(path, reader.line, item=number), text, nan_is_null)
        except UnicodeError:
            raise
        except ValueError as error:
            raise Unreadable(Place(path, reader.line), json_fault(error)) from None


def _document_value(path: Path, nan_is_null: bool, is_log: bool) -> _Values:
    text = read_text(path, MAX_DOCUMENT_BYTES, _SAVE_AS_LINES, is_log=is_log)
    start = len(text) - len(text.lstrip())
    place = Place(path, text.count("\n", 0, start) + 1)
    text = text.rstrip(_AFTER_RECORD)
    try:
        value = parse_json(text, nan_is_null=nan_is_null)
    except ValueError as error:
        if text.find("\n", start) >= 0:
            line = error.lineno if isinstance(error, json.JSONDecodeError) else None
            raise Unreadable(Place(path, line), json_fault(error)) from None
        yield Skip(place, json_fault(error), "syntax")  # it may as well be JSONL of one line
    else:
        yield _Value(place, value, isinstance(value, dict))


def json_fault(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    if error.msg == "Extra data":
        return "more follows a whole JSON value. Give one array, or one object on each line"
    return f"not valid JSON ({syntax_fault(error)})"


_BLOCK = 65_536
_LONGEST_TOKEN = 16  # a fault this near the end of a block may be a word that the block cut
_SPACE = re.compile(r"\s*")
_SKIMMER = json.JSONDecoder(strict=False)


class ArrayReader:
    """Cuts a stream of JSON into items. After a ValueError, `line` is where the fault lies.

    ijson gives no line numbers, cannot limit an item's size, and refuses NaN.
    """

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._position = 0

    def items(self) -> Iterator[str]:
        """The text of each item of an array, or of each value where no array is around them.

        While one is handed out, `line` is where it starts.
        """
        is_array = self._take("[")
        while not self._take("]") if is_array else self._peek():
            end = self._end_of_item()
            yield self._text[self._position : end]
            self._advance(end)
            if is_array and not self._take(",") and self._peek() != "]":
                raise self._fault("Expecting ',' delimiter")
        if self._peek():
            raise self._fault("Extra data")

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


_NODE_BYTES = 16  # what a value counts for besides its text, so that empty ones add up too
_YAML_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9][0-9]{0,99})",
    "float": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _YamlLoader(yaml.CSafeLoader):
    """Knows only JSON's scalars, so that `no`, `007`, `12:30` and a date stay the text they are."""

    yaml_implicit_resolvers = {
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$"))
            for tag, pattern in _YAML_SCALARS.items()
        ]
    }


def _yaml_values(path: Path) -> list[_Value]:
    """Each document, or each item of a list."""
    text = read_text(path, MAX_DOCUMENT_BYTES, _SAVE_AS_LINES)
    values, place = [], Place(path, 1)
    try:
        _check_yaml_size(text, path)
        roots = list(yaml.compose_all(text, _YamlLoader))
        is_document = len(roots) == 1 and isinstance(roots[0], yaml.MappingNode)
        for root in roots:
            for node in root.value if isinstance(root, yaml.SequenceNode) else [root]:
                place = Place(path, node.start_mark.line + 1)
                value = as_json(_YamlLoader("").construct_document(node))
                if not is_document and is_too_long(value):
                    raise ValueError(ROW_TOO_LONG)
                if value is not None:
                    values.append(_Value(place, value, is_document and isinstance(value, dict)))
    except yaml.MarkedYAMLError as error:
        place = Place(path, error.problem_mark.line + 1) if error.problem_mark else place
        raise Unreadable(place, f"not valid YAML ({error.problem})") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # The last three are what PyYAML raises for a value that does not fit its tag.
        raise Unreadable(place, on_one_line(str(error))) from None
    return values


def _check_yaml_size(text: str, path: Path) -> None:
    """Refuses deep nesting and aliases that inflate, before anything is built."""
    limit = max(MAX_ROW_BYTES, _NODE_BYTES * len(text))
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _YamlLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = limit  # an alias inside its own anchor has no end
            total += _NODE_BYTES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _NODE_BYTES + len(event.value)
            total += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 0)
        if len(opened) > MAX_JSON_DEPTH + 1:
            raise Unreadable(path, TOO_DEEP)
        if total > limit:
            size = f"the limit of {limit / 1e6:.0f} MB"
            raise Unreadable(path, f"it has aliases that unpack to more than {size}")


def _parquet_values(path: Path) -> _Values:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        extra = "pip install 'llmobs-tui[parquet]'"
        raise Unreadable(path, f"it is a Parquet file, which needs an extra: {extra}") from None
    limit = most_unpacked(path.stat().st_size)
    number = unpacked = 0
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
            if sum(group.total_byte_size for group in groups) > limit:
                raise Unreadable(path, INFLATES)
            # Few rows at once, since each may be as long as the limit.
            for batch in file.iter_batches(16, use_threads=False):
                # A value that repeats is stored once, so the sizes above can be far too low.
                if (unpacked := unpacked + batch.nbytes) > limit:
                    raise Unreadable(path, INFLATES)
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    record = as_json(row)
                    if batch.nbytes > MAX_ROW_BYTES and is_too_long(record):
                        raise ValueError(ROW_TOO_LONG)
                    yield _Value(Place(path, row=number), record)
    except (ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        place = Place(path, row=number or None)
        raise Unreadable(place, f"it cannot be read as Parquet: {error}") from None
