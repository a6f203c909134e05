"""Finding the labels of some logs, in the labels file or in a table that a person made."""

import codecs
from collections.abc import Sequence
from pathlib import Path

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.data.columns import MISSING, lookup, lookup_optional, no_such_column
from llmobs_tui.engine.data.records import Skip, read_records
from llmobs_tui.engine.store.labels import CONFLICT_MARKERS, LabelFile, labels_path

_REQUIRED = ("id", "label")
_COLUMNS = (*_REQUIRED, "observation", "message", "author", "time", "random", "seen")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


def open_labels(logs: Sequence[Path], named: Path | None = None) -> LabelFile:
    """The labels beside the first log, or those in `named`.

    A table is only ever read, and so is a log that holds its own labels. New labels go to
    TABLE.labels.jsonl beside it, and the two are read together.
    """
    path = named or labels_path(logs[0])
    if path.is_dir():
        raise InputError(f"{path} is a folder. Labels are kept in a file.")
    if _is_table(path) or path.resolve() in [log.resolve() for log in logs]:
        return LabelFile(labels_path(path), *_read_table(path))
    return LabelFile(path)


def _is_table(path: Path) -> bool:
    """Whether a line of JSON at its end would damage it."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
    if not start or start.startswith(CONFLICT_MARKERS):
        return False
    first = start.splitlines()[0].strip()
    if path.suffix.lower() == ".json":
        return not (first.startswith(b"{") and b'"id"' in first and b"[{" not in first)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return b"\0" in start or first.startswith(b"[") or first == b"{"
    return not first.startswith(b'{"')


def _read_table(path: Path) -> tuple[list[Label], list[str]]:
    labels, problems = [], []
    names: dict[str, None] = {}
    for found in read_records(path, _REQUIRED):
        if isinstance(found, Skip):
            problems.append(f"{found}.")
            continue
        where, record = found
        names |= dict.fromkeys(record)
        try:
            row = {name: lookup_optional(record, name) for name in _COLUMNS}
            # A blank label is one that nobody has got to yet or, with a time, one that was undone.
            if row["label"] is not None or row["time"] is not None:
                labels.append(Label.from_row(row))
        except ValueError as error:
            problems.append(f"{where}: {error}.")
    for column in _REQUIRED:
        if names and lookup(names, column) is MISSING:
            raise InputError(f"{path}: {no_such_column(column, names, 'that heading')}.")
    return labels, problems
