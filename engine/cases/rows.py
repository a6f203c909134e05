"""The records of a data or results file, whatever its format."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.cases.json_records import Located, json_records
from llmobs_tui.engine.cases.tables import csv_records

DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx")
IN_CONFIG = "`{}` under [data]"  # how a setting is spelled in a message

_ZIP = b"PK\x03\x04"
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed with gzip",
}


def read_records(
    path: Path,
    wanted: Sequence[str] = (),
    *,
    sheet: str | None = None,
    key: str | None = None,
    setting: str = IN_CONFIG,
    nan_is_null: bool = False,
) -> Iterator[Located]:
    """Each record, after where it is. The `wanted` columns show the header, sheet or list."""
    start = _first_bytes(path)
    if start.startswith(_ZIP):
        from llmobs_tui.engine.cases.workbook import workbook_records

        return workbook_records(path, wanted, sheet, setting.format("sheet"))
    for signature, kind in _UNREADABLE.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {kind}. Save it as CSV, JSONL or .xlsx.")
    opens_json = start.lstrip(b"\xef\xbb\xbf\xff\xfe\0[ \t\r\n").startswith(b"{")
    if opens_json or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return json_records(path, wanted, key, setting.format("key"), nan_is_null)
    return csv_records(path, wanted)


def preview(path: Path, rows: int = 5) -> tuple[list[str], list[dict[str, Json]]]:
    """The columns and the first records of a file. A JSON record may lack some columns."""
    records = [record for _, record in islice(read_records(path), rows)]
    if not records:
        raise InputError(f"{path} holds no rows.")
    return list(dict.fromkeys(name for record in records for name in record)), records


def _first_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    try:
        with path.open("rb") as file:
            return file.read(256)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
