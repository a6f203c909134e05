"""Rows of cells, from CSV or a workbook, as records under their header."""

import csv
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

from llmobs_tui.engine.core.errors import MAX_DOCUMENT_BYTES, MAX_ROW_BYTES
from llmobs_tui.engine.core.json_input import ROW_TOO_LONG, Place, Unreadable, text_lines
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.data.columns import Cells, plain_name, steps_of

_NumberedRow: TypeAlias = tuple[int, list[str]]
_Rows: TypeAlias = Iterator[tuple[Place, Cells | str]]  # a text says why a row cannot be read

_HEAD_ROWS = 50  # the header is looked for among these
_SEPARATORS = ",;\t|"
_JSON = re.compile(r"""\[]$|\[?\{["']""")
_PERCENT = re.compile(r"(?:\.([0#]+))?\s*%")
_LITERAL = re.compile(r'"[^"]*"|[\\_].')  # a % in quotes is only a sign, and multiplies nothing


@dataclass(frozen=True)
class _Header:
    number: int
    cells: list[str]
    matches: int  # how many of the wanted columns it has
    rows_alike: int  # how many rows below it have as many cells
    longest_row: int  # more than the header's length where rows end in a spare separator


def _find_header(head: Sequence[_NumberedRow], wanted: Sequence[str]) -> _Header | None:
    """The first row with the most wanted names; with none, the first that is no title."""
    filled = [(number, row) for number, row in head if _filled(row)]
    if not filled:
        return None
    spellings = [{plain_name(path), plain_name(steps_of(path)[0])} for path in wanted]

    def matches(row: list[str]) -> int:
        if any(map(_JSON.match, row)):  # so it is data, though a cell of it may say "Response"
            return 0
        names = {plain_name(cell) for cell in row if len(cell) < 200}
        return sum(not names.isdisjoint(each) for each in spellings)

    usual = Counter(_extent(row) for _, row in filled).most_common(1)[0][0]
    number, cells = max(filled, key=lambda each: (matches(each[1]), _extent(each[1]) >= usual))
    lengths = Counter(len(row) for at, row in filled if at > number)
    longest = max([len(cells), *(length for length, _ in lengths.most_common(1))])
    return _Header(number, cells, matches(cells), lengths[len(cells)], longest)


def _table_records(
    rows: Iterable[_NumberedRow],
    header: _Header,
    wanted: Sequence[str],
    place: Callable[[int], Place],
) -> _Rows:
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    in_use = {plain_name(each) for path in wanted for each in (path, steps_of(path)[0])}
    used = [name for name in names if plain_name(name) in in_use]
    if twice := [name for name, count in Counter(used).items() if count > 1]:
        raise Unreadable(place(header.number), f'two columns are named "{twice[0]}"')
    least = names.index(used[-1]) + 1 if used else 0
    width = len(names)
    for number, row in rows:
        # Files that were joined repeat their header.
        if number <= header.number or row == header.cells or not any(map(str.strip, row)):
            continue
        if len(row) != width:
            overflows = len(row) > len(header.cells) and _filled(row[width:])
            if overflows or not least <= len(row) <= header.longest_row:
                yield place(number), _width_fault(row, header)
                continue
            row = row + [""] * (width - len(row))
        cells = Cells(zip(names, row, strict=False))
        cells.pop("", None)
        yield place(number), cells


def csv_records(path: Path, wanted: Sequence[str]) -> _Rows:
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = _lines(path)
    head = list(islice(lines, _HEAD_ROWS))
    separators = "\t" + _SEPARATORS if path.suffix.lower() == ".tsv" else _SEPARATORS
    headers = {
        separator: header
        for separator in separators
        if (header := _find_header(_trial_rows(head, separator), wanted))
    }
    if not headers:
        return
    separator = max(headers, key=lambda each: _fit(headers[each]))
    header = headers[separator]
    # `a, "b"` is read as people mean it, but only where the header is written that way too.
    padded = head[header.number - 1].count(separator + " ") >= max(1, len(header.cells) - 1)
    body = chain(head[header.number - 1 :], lines)
    rows = _csv_rows(path, body, header.number, separator, padded)
    _, cells = next(rows)
    header = replace(header, cells=cells)
    yield from _table_records(rows, header, wanted, partial(Place, path))


def _lines(path: Path) -> Iterator[str]:
    for number, line in text_lines(path):
        if line is None:
            raise Unreadable(Place(path, number), ROW_TOO_LONG)
        yield line


def _fit(header: _Header) -> tuple[int, bool, int]:
    return header.matches, len(header.cells) > 1, header.rows_alike


def _trial_rows(lines: list[str], separator: str) -> list[_NumberedRow]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, start = [], 1
    with suppress(csv.Error):
        for row in reader:
            rows.append((start, row))
            start = reader.line_num + 1
    return rows


def _csv_rows(
    path: Path, lines: Iterable[str], first: int, separator: str, padded: bool
) -> Iterator[_NumberedRow]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
    start = first
    try:
        for row in reader:
            yield start, row
            start = first + reader.line_num
    except csv.Error as error:
        cause = (
            ROW_TOO_LONG
            if "limit" in str(error)
            else 'a quote is not closed, or text follows it. Inside quotes, write " as ""'
        )
        raise Unreadable(Place(path, start), cause) from None


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _extent(row: Sequence[str]) -> int:
    """A blank first cell counts too, since a column of row numbers often has no name."""
    return _filled(row[1:]) + 1


def _width_fault(row: list[str], header: _Header) -> str:
    advice = (
        "Put text that holds the separator in double quotes, or remove a spare separator"
        if len(row) > len(header.cells)
        else "Complete the row, or remove it if it is a comment or a total"
    )
    return f"this row has {counted(len(row), 'cell')} and the header {len(header.cells)}. {advice}"


class _Percent(str):
    """The stored number of a cell in a percent format."""

    shown: str


def workbook_records(path: Path, wanted: Sequence[str], sheet: str | None, setting: str) -> _Rows:
    """`setting` is how the user names a sheet, for messages."""
    from openpyxl import load_workbook  # slow, since it imports NumPy

    # Given a file rather than a name, openpyxl does not insist on the extension.
    with path.open("rb") as file:
        try:
            _check_size(path)
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
                book = load_workbook(file, read_only=True, data_only=True)
            sheets = _sheets_named(path, book.worksheets, sheet)
            yield from _records(path, sheets, wanted, setting)
        except Unreadable:
            raise
        except Exception as error:  # a damaged workbook raises errors of many kinds
            raise Unreadable(path, f"it is not a readable .xlsx workbook: {error}") from None


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_DOCUMENT_BYTES:
            limit = f"the limit of {MAX_DOCUMENT_BYTES // 1_000_000} MB for a workbook"
            raise Unreadable(path, f"it unpacks to more than {limit}. Save it as CSV")


def _sheets_named(path: Path, sheets: list[Any], name: str | None) -> list[Any]:
    if name is None:
        return [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    if named := [each for each in sheets if each.title.strip().lower() == name.strip().lower()]:
        return named
    titles = ", ".join(sheet.title for sheet in sheets)
    raise Unreadable(path, f'it has no sheet "{name}". Its sheets are: {titles}')


def _records(path: Path, sheets: list[Any], wanted: Sequence[str], setting: str) -> _Rows:
    tables = [
        (sheet, header)
        for sheet in sheets
        if (header := _find_header(list(islice(_rows(sheet), _HEAD_ROWS)), wanted))
    ]
    if not tables:
        return
    sheet, header = max(tables, key=lambda table: (table[1].matches, table[1].rows_alike))
    rivals = [other.title for other, its in tables if its.matches == header.matches]
    if header.matches and len(rivals) > 1:
        names = ", ".join(rivals)
        raise Unreadable(
            path, f"several sheets have these columns ({names}). Name one with {setting}"
        )
    # A sheet leaves out the empty cells at the end of a row.
    width = len(header.cells)
    rows = ((number, (row + [""] * width)[:width]) for number, row in _rows(sheet))
    records = _table_records(rows, header, wanted, lambda n: Place(path, row=n, sheet=sheet.title))
    for place, cells in records:
        if isinstance(cells, Cells):
            cells.shown = {name: c.shown for name, c in cells.items() if isinstance(c, _Percent)}
            cells.update({name: str(cells[name]) for name in cells.shown})
        yield place, cells


def _rows(sheet: Any) -> Iterator[_NumberedRow]:
    sheet.reset_dimensions()  # some programs store a size that leaves rows out
    for number, row in enumerate(sheet.iter_rows(), 1):
        yield number, [_text(cell.value, cell.number_format) for cell in row]


def _text(value: object, number_format: str | None) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float() if percent := _PERCENT.search(_LITERAL.sub("", number_format or "")):
            cell = _Percent(_text(value, None))
            with localcontext(rounding=ROUND_HALF_UP):
                cell.shown = f"{Decimal(cell):.{len(percent[1] or '')}%}"
            return cell
        case int() if number_format and set(number_format) == {"0"}:
            return str(value).zfill(len(number_format))
        case float():
            return f"{value:.15g}"
        case datetime() if value.time() == time():
            return value.date().isoformat()
    return str(value).replace("_x000D_", "").replace("\r\n", "\n")
