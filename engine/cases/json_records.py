"""Records from JSON: one a line, in an array, or in an array under a key."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmobs_tui.engine.cases.columns import MISSING, lookup, no_such_column
from llmobs_tui.engine.cases.json_array import ArrayReader
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.json_input import (
    ROW_TOO_LONG,
    bounded_lines,
    is_longer,
    opened_text,
    parse_json,
    syntax_fault,
    text_lines,
)
from llmobs_tui.engine.limits import MAX_DOCUMENT_BYTES, MAX_ROW_BYTES
from llmobs_tui.engine.values import Json

Located = tuple[str, dict[str, Json]]

_AFTER_RECORD = ", \t\n\x1a"  # the last is how old Windows programs end a file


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
    document = _document(path, nan_is_null)
    try:
        name, items = _records_in(document, wanted, key, setting)
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None
    may_pass_limit = path.stat().st_size > MAX_ROW_BYTES
    for number, item in enumerate(items, 1):
        where = f'{path}, item {number} of "{name}"' if name else str(path)
        if may_pass_limit and is_longer(json.dumps(item, ensure_ascii=False), MAX_ROW_BYTES):
            raise InputError(f"{where}: {ROW_TOO_LONG}.")
        yield where, _as_record(item, where)


def _array_records(path: Path, array: ArrayReader, nan_is_null: bool) -> Iterator[Located]:
    try:
        for number, text in enumerate(array.items(), 1):
            if is_longer(text, MAX_ROW_BYTES):
                raise ValueError(ROW_TOO_LONG)
            where = f"{path}, line {array.line} (item {number})"
            yield where, _as_record(parse_json(text, nan_is_null=nan_is_null), where)
    except UnicodeError:
        raise
    except ValueError as error:
        raise InputError(f"{path}, line {array.line}: {_cause(error)}.") from None


def _has_one_record_a_line(path: Path) -> bool:
    lines = (line for _, line in text_lines(path) if line is None or not line.isspace())
    first = next(lines, "")
    if next(lines, "") == "":
        return first == ""  # one line alone may as well hold its records under a key
    if first is None:
        return True
    try:
        parse_json(first.rstrip(_AFTER_RECORD), nan_is_null=True)
    except ValueError:
        return path.suffix.lower() != ".json" and not first.rstrip().endswith(("{", "["))
    return True


def _line_records(path: Path, nan_is_null: bool) -> Iterator[Located]:
    place = f"{path}, line"
    for number, line in text_lines(path):
        where = f"{place} {number}"
        if line is None:
            raise InputError(f"{where}: {ROW_TOO_LONG}.")
        if not (text := line.rstrip(_AFTER_RECORD)):
            continue
        try:
            value = parse_json(text, nan_is_null=nan_is_null)
        except ValueError as error:
            raise InputError(f"{where}: {_cause(error)}.") from None
        yield where, _as_record(value, where)


def _document(path: Path, nan_is_null: bool) -> Json:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {MAX_DOCUMENT_BYTES // 1_000_000} MB for one "
            "JSON document. Save it as JSONL, with one object a line."
        )
    try:
        return parse_json("".join(bounded_lines(path, MAX_DOCUMENT_BYTES)), nan_is_null=nan_is_null)
    except ValueError as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{path}{line}: {_cause(error)}.") from None


def _cause(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    if error.msg == "Extra data":
        return "more follows a whole JSON value. Give one array, or one object on each line"
    return f"not valid JSON ({syntax_fault(error)})"


def _records_in(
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


def _as_record(value: Json, where: str) -> dict[str, Json]:
    if not isinstance(value, dict):
        raise InputError(f'{where}: expected a JSON object, such as {{"input": "…"}}.')
    return value
