"""One file of labels: an append-only one that people can commit and merge, or a table."""

import codecs
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llmobs_tui.engine.core.errors import MAX_DOCUMENT_BYTES, InputError
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.label import Label, by_author, settle
from llmobs_tui.engine.core.outputs import LABELS_SUFFIX
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.data.columns import MISSING, lookup, lookup_optional, no_such_column
from llmobs_tui.engine.data.records import Skip, read_records

SUFFIX, CASES_SUFFIX = LABELS_SUFFIX, ".cases.jsonl"
_LONGEST_FIRST_ROW = 1_000_000
_CONFLICT_MARKERS = (b"<<<<<<<", b"|||||||", b"=======", b">>>>>>>")
_REQUIRED = ("id", "label")
_COLUMNS: tuple[str, ...] = (
    *_REQUIRED,
    "observation",
    "message",
    "author",
    "time",
    "random",
    "seen",
    "named",
)
_COLUMNS += ("pool", "earlier_pool", "pools", "skipped")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


def labels_path(log: Path) -> Path:
    """Beside the log, which may be a folder, under its whole name."""
    if log.name in ("", ".."):
        log = log.resolve()
    return log.parent / (log.name + SUFFIX)


def is_labels(path: Path) -> bool:
    """By its name, or by a first row that holds a label and nothing else."""
    if path.name.endswith((SUFFIX, f"{SUFFIX}.lock")):
        return True
    if path.suffix.lower() not in (".jsonl", ".ndjson") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            row = parse_json(file.readline(_LONGEST_FIRST_ROW).removeprefix(codecs.BOM_UTF8))
    except (OSError, ValueError):
        return False
    return isinstance(row, dict) and set(_REQUIRED) <= row.keys() <= set(_COLUMNS)


def without_labels(paths: Sequence[Path]) -> list[Path]:
    """The logs among what a glob has caught, which may be their labels and cases too."""
    logs = [path for path in paths if not is_labels(path)]
    if paths and not logs:
        raise InputError(f"{paths[0]} holds labels. Give the logs that they are of.")
    return [path for path in logs if not path.name.endswith(CASES_SUFFIX)] or logs


class Labels(ABC):
    """What was stored at the last `refresh`."""

    path: Path  # where labels go
    rows: list[Label]
    current_labels: dict[str, Label]
    problems: list[str]  # each names a line that gave no label
    _rows_of: dict[str, list[Label]]

    @abstractmethod
    def refresh(self) -> bool:
        """Takes in what anyone has written since, and says whether there was anything."""

    @abstractmethod
    def append(self, label: Label) -> None:
        """On disk when this returns."""

    def draw(self) -> str:
        """The `pool` of a label whose conversation is drawn at random now."""
        return ""

    def authors(self, case: str) -> dict[str, Label]:
        """Each author's present label for one id."""
        return by_author(self._rows_of.get(case, ())).get(case, {})


class LabelFile(Labels):
    """It need not exist before the first label.

    The `earlier` rows, such as those of a table, count as if they came before its first line.
    """

    def __init__(
        self, path: Path, earlier: Sequence[Label] = (), earlier_problems: Sequence[str] = ()
    ) -> None:
        self.path = path
        self._earlier, self._earlier_problems = earlier, earlier_problems
        self._data = b""
        self._stamp: tuple[int, int, int] | None = None
        self._start_again()
        self.refresh()

    def refresh(self) -> bool:
        try:
            status = self.path.stat()
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
            if stamp == self._stamp:
                return False
            if status.st_size > MAX_DOCUMENT_BYTES:
                limit = f"{MAX_DOCUMENT_BYTES // 1_000_000} MB"
                raise InputError(f"{self.path} is larger than the limit of {limit} for labels.")
            data = self.path.read_bytes()
        except FileNotFoundError:
            if self._stamp is None:
                return False
            stamp, data = None, b""
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}.") from None
        # A checkout or an editor may have rewritten it, and an open last line may have gone on.
        if not (self._data.endswith(b"\n") and data.startswith(self._data)):
            self._start_again()
        for line in data[len(self._data) :].splitlines():
            self._read(line)
        self._data, self._stamp = data, stamp
        return True

    def append(self, *labels: Label) -> None:
        """One write in append mode keeps two writers' lines apart."""
        if not labels:
            return
        rows = (replace(each, observation=redact(each.observation)).to_row() for each in labels)
        line = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        try:
            # Opened for each label, since a merge replaces the file.
            with self.path.open("a+b") as file:
                if size := file.seek(0, os.SEEK_END):
                    file.seek(size - 1)
                    if file.read(1) != b"\n":
                        line = "\n" + line  # a torn line stays, for its writer to fix
                file.write(line.encode("utf-8", "replace"))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise InputError(
                f"The label is not saved: {self.path} cannot be written ({error.strerror}). "
                "Name another file with --labels."
            ) from None
        self.refresh()

    def _start_again(self) -> None:
        self.rows, self.current_labels, self._rows_of = [], {}, {}
        self.problems = list(self._earlier_problems)
        self._data, self._lines = b"", 0
        for label in self._earlier:
            self._take(label)

    def _read(self, line: bytes) -> None:
        self._lines += 1
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if not line:
            return
        if line.startswith(_CONFLICT_MARKERS):
            reason = "a merge-conflict marker. The labels on both sides of it are read"
        else:
            try:
                self._take(Label.from_row(parse_json(line)))
                return
            except json.JSONDecodeError:
                reason = "it is cut off, or is not JSON"
            except UnicodeDecodeError:
                reason = "it is cut off, or is not UTF-8"
            except ValueError as error:
                reason = str(error)
        self.problems.append(f"{self.path}, line {self._lines}: {reason}.")

    def _take(self, label: Label) -> None:
        self.rows.append(label)
        self._rows_of.setdefault(label.id, []).append(label)
        if authors := self.authors(label.id):
            self.current_labels[label.id] = settle(authors.values())
        else:
            self.current_labels.pop(label.id, None)


def open_labels(logs: Sequence[Path], named: Path | None = None) -> LabelFile:
    """The file beside the first log, or `named`.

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
    if not start or start.startswith(_CONFLICT_MARKERS):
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
