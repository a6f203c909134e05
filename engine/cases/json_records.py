"""Records from JSON: one a line, in an array, or in an array under a key."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from llmobs_tui.engine.cases.columns import MISSING, lookup, no_such_column
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.json_input import ROW_TOO_LONG, bounded_lines, parse_json, text_lines
from llmobs_tui.engine.limits import MAX_DOCUMENT_BYTES, MAX_ROW_BYTES
from llmobs_tui.engine.values import Json

Located = tuple[str, dict[str, Json]]


def json_records(
    path: Path, wanted: Sequence[str], key: str | None, setting: str, nan_is_null: bool
) -> Iterator[Located]:
    """The content decides between JSON and JSONL. `setting` is how the user names a key."""
    lines = (each for each in text_lines(path) if each[1] is None or not each[1].isspace())
    first, second = next(lines, None), next(lines, None)
    if first is None:
        return
    if second is not None and (_is_whole_object(first[1]) or _is_whole_object(second[1], first[1])):
        yield from _line_records(path, chain([first, second], lines), nan_is_null)
        return
    del first, second, lines
    document = _document(path, nan_is_null)
    try:
        name, items = _records_in(document, wanted, key, setting)
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None
    may_pass_limit = path.stat().st_size > MAX_ROW_BYTES
    for number, item in enumerate(items, 1):
        where = f"{path}, item {number}{name and ' of ' + name}"
        if may_pass_limit and len(json.dumps(item, ensure_ascii=False).encode()) > MAX_ROW_BYTES:
            raise InputError(f"{where}: {ROW_TOO_LONG}.")
        yield where, _as_record(item, where)


def _is_whole_object(line: str | None, before: str | None = "") -> bool:
    """Whether this looks like a line of JSONL, and not like an item of a list opened `before`."""
    if line is None or before is None:
        return True
    opens_list = before.lstrip().startswith("[") or before.rstrip().endswith(("[", ":"))
    return line.lstrip().startswith("{") and line.rstrip(", \t\n").endswith("}") and not opens_list


def _line_records(
    path: Path, lines: Iterable[tuple[int, str | None]], nan_is_null: bool
) -> Iterator[Located]:
    place = f"{path}, line"
    for number, line in lines:
        where = f"{place} {number}"
        if line is None:
            raise InputError(f"{where}: {ROW_TOO_LONG}.")
        try:
            value = parse_json(line.rstrip(", \t\n\x1a"), nan_is_null=nan_is_null)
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
    return f"not valid JSON at column {error.colno}: {_syntax_fault(error)}"


def _syntax_fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 5]
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one"
    if after.startswith("```"):
        return "remove the ``` lines around it"
    if after.startswith(("'", "“", "”")):
        return 'texts need straight double quotes (")'
    if after.startswith(("True", "False", "None")):
        return "write true, false and null as JSON does"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "remove the comma before the closing bracket"
    return error.msg.removesuffix(" at") if after else "it ends too early"


def _records_in(
    document: Json, wanted: Sequence[str], key: str | None, setting: str
) -> tuple[str, list[Json]]:
    """The list of records, and the path to it."""
    if not isinstance(document, dict):
        return "", document if isinstance(document, list) else [document]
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
