"""The file of labels. It only grows, so people can commit it, merge it and share it."""

import codecs
import json
import os
from collections.abc import Sequence
from pathlib import Path

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.label import Label, by_author, settle
from llmobs_tui.engine.core.limits import MAX_DOCUMENT_BYTES
from llmobs_tui.engine.core.redaction import redact

SUFFIX = ".labels.jsonl"
CONFLICT_MARKERS = (b"<<<<<<<", b"|||||||", b"=======", b">>>>>>>")


def labels_path(log: Path) -> Path:
    """Beside the log, which may be a folder, under its whole name."""
    if log.name in ("", ".."):
        log = log.resolve()
    return log.parent / (log.name + SUFFIX)


class LabelFile:
    """What the file held at the last `refresh`. It need not exist before the first label.

    The `earlier` rows, such as those of a table, count as if they stood before its first line.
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
        """Takes in what anyone has written since, and says whether there was anything."""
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

    def append(self, label: Label) -> None:
        """On disk when this returns. One write in append mode keeps two writers' lines apart."""
        line = redact(json.dumps(label.to_row(), ensure_ascii=False)) + "\n"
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

    def authors(self, case: str) -> dict[str, Label]:
        """Each author's present label for one id."""
        return by_author(self._rows_of.get(case, ())).get(case, {})

    def fingerprints(self) -> dict[str, str]:
        """For each id with a label, the conversation that was last seen under it."""
        return {row.id: row.seen for row in self.rows if row.seen and row.id in self.current_labels}

    def _start_again(self) -> None:
        self.rows: list[Label] = []
        self.current_labels: dict[str, Label] = {}
        self.problems = list(self._earlier_problems)  # each names a line that gave no label
        self._rows_of: dict[str, list[Label]] = {}
        self._data, self._lines = b"", 0
        for label in self._earlier:
            self._take(label)

    def _read(self, line: bytes) -> None:
        self._lines += 1
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if not line:
            return
        if line.startswith(CONFLICT_MARKERS):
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
