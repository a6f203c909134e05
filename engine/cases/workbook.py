"""Records from an .xlsx workbook. Cells become the text that a CSV of it would hold."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from pathlib import Path
from typing import Any

from openpyxl import load_workbook

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.limits import MAX_DOCUMENT_BYTES
from llmobs_tui.engine.cases.columns import Cells
from llmobs_tui.engine.cases.tables import HEAD_ROWS, NumberedRow, find_header, table_records

_PERCENT = re.compile(r"(?:\.([0#]+))?\s*%")
_LITERAL = re.compile(r'"[^"]*"|[\\_].')  # a % in quotes is only a sign, and multiplies nothing


class _Percent(str):
    """The stored number of a cell in a percent format."""

    shown: str


def workbook_records(
    path: Path, wanted: Sequence[str], sheet: str | None, setting: str
) -> Iterator[tuple[str, Cells]]:
    """`setting` is how the user names a sheet, for messages."""
    # Given a file rather than a name, openpyxl does not insist on the extension.
    with path.open("rb") as file:
        try:
            _check_size(path)
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
                book = load_workbook(file, read_only=True, data_only=True)
            sheets = _sheets_named(path, book.worksheets, sheet)
            yield from _records(path, sheets, wanted, setting)
        except InputError:
            raise
        except Exception as error:  # a damaged workbook raises errors of many kinds
            raise InputError(f"{path} is not a readable .xlsx workbook: {error}.") from None


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_DOCUMENT_BYTES:
            raise InputError(
                f"{path} unpacks to more than the limit of {MAX_DOCUMENT_BYTES // 1_000_000} MB "
                "for a workbook. Save it as CSV."
            )


def _sheets_named(path: Path, sheets: list[Any], name: str | None) -> list[Any]:
    if name is None:
        return [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    if named := [each for each in sheets if each.title.strip().lower() == name.strip().lower()]:
        return named
    titles = ", ".join(sheet.title for sheet in sheets)
    raise InputError(f'{path} has no sheet "{name}". Its sheets are: {titles}.')


def _records(
    path: Path, sheets: list[Any], wanted: Sequence[str], setting: str
) -> Iterator[tuple[str, Cells]]:
    tables = [
        (sheet, header)
        for sheet in sheets
        if (header := find_header(list(islice(_rows(sheet), HEAD_ROWS)), wanted))
    ]
    if not tables:
        return
    sheet, header = max(tables, key=lambda table: (table[1].matches, table[1].rows_alike))
    rivals = [other.title for other, its in tables if its.matches == header.matches]
    if header.matches and len(rivals) > 1:
        raise InputError(
            f"{path}: several sheets have these columns ({', '.join(rivals)}). "
            f"Name one with {setting}."
        )
    # A sheet leaves out the empty cells at the end of a row.
    width = len(header.cells)
    rows = ((number, (row + [""] * width)[:width]) for number, row in _rows(sheet))
    for where, cells in table_records(rows, header, wanted, f"{path}, sheet {sheet.title}, row"):
        cells.shown = {name: c.shown for name, c in cells.items() if isinstance(c, _Percent)}
        cells.update({name: str(cells[name]) for name in cells.shown})
        yield where, cells


def _rows(sheet: Any) -> Iterator[NumberedRow]:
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
