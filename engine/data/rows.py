"""The records of a data or results file, whatever its format."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal, TypeAlias

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import opened_bytes, suffix_of
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.data.json_records import Located, json_records
from llmobs_tui.engine.data.other_records import parquet_rows, yaml_records
from llmobs_tui.engine.data.tables import csv_records

DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx", ".parquet")
IN_CONFIG = "`{}` under [data]"  # how a setting is spelled in a message
BEFORE_TEXT = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # byte-order marks and space, in any encoding

FileKind: TypeAlias = Literal["zip", "parquet", "yaml", "json", "csv"]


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
    match kind_of(path):
        case "zip":
            from llmobs_tui.engine.data.tables import workbook_records

            return workbook_records(path, wanted, sheet, setting.format("sheet"))
        case "parquet":
            return ((f"{path}, row {number}", row) for number, row in parquet_rows(path))
        case "yaml":
            return yaml_records(path, wanted, key, setting.format("key"))
        case "json":
            return json_records(path, wanted, key, setting.format("key"), nan_is_null)
        case "csv":
            return csv_records(path, wanted)


def kind_of(path: Path) -> FileKind:
    """By its first bytes where they tell, and else by its name."""
    start = first_bytes(path)
    if start.startswith(b"PK\x03\x04"):
        return "zip"
    if start.startswith(b"PAR1"):
        return "parquet"
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{path} is an old .xls workbook, or one with a password. "
            "Save it as CSV, JSONL or .xlsx."
        )
    if suffix_of(path) in (".yaml", ".yml"):
        return "yaml"
    opens_json = start.lstrip(BEFORE_TEXT + b"[").startswith(b"{")
    return "json" if opens_json or suffix_of(path) in (".json", ".jsonl", ".ndjson") else "csv"


def preview(path: Path, rows: int = 5) -> tuple[list[str], list[dict[str, Json]]]:
    """The columns and the first records of a file. A JSON record may lack some columns."""
    records = [record for _, record in islice(read_records(path), rows)]
    if not records:
        raise InputError(f"{path} holds no rows.")
    return list(dict.fromkeys(name for record in records for name in record)), records


def first_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    with opened_bytes(path) as file:
        return file.read(256)
