"""What people add to a run: notes, bucket edits, and requests.

A run folder has one, and the review file beside a foreign run is the same thing.
Any process may append. Reading takes no lock and writes nothing.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from tinydb import TinyDB
from tinydb.storages import Storage

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.buckets import Edit
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.notes import Note, Request, active_notes, check_note_text
from llmobs_tui.engine.core.values import Record
from llmobs_tui.engine.store.upgrade import OldLabels

Entry = TypeVar("Entry", Note, Edit, Request)
_TABLES: dict[type[Record], str] = {
    Note: "notes",
    Edit: "edits",
    Request: "requests",
}


@dataclass(frozen=True)
class Entries:
    notes: list[Note] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    old_labels: OldLabels = field(default_factory=OldLabels)


class _AtomicStorage(Storage):
    """TinyDB's own storage rewrites its file in place, which a kill would corrupt."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> dict[str, dict[str, Any]] | None:
        return json.loads(self._path.read_bytes()) if self._path.exists() else None

    def write(self, data: dict[str, dict[str, Any]]) -> None:
        write_atomically(self._path, json.dumps(data, indent=1, ensure_ascii=False))


class Inbox:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._version: tuple[int, int, int] | None = None
        self._entries = Entries()

    def read(self) -> Entries:
        """Everything so far. The same object comes back until the file changes."""
        try:
            stat = self.path.stat()
        except FileNotFoundError:
            return self._entries
        version = (stat.st_ino, stat.st_mtime_ns, stat.st_size)
        if version != self._version:
            self._entries, self._version = self._load(), version
        return self._entries

    def add(self, entry: Entry) -> Entry:
        """Append an entry, and return it with its number and time."""
        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            self._check(entry, self.read())
            table = self._database().table(_TABLES[type(entry)])
            entry = entry.model_copy(
                update={"number": len(table) + 1, "time": entry.time or clock.now()}
            )
            table.insert(entry.model_dump(exclude_defaults=True))
        return entry

    @staticmethod
    def _check(entry: Record, entries: Entries) -> None:
        if not isinstance(entry, Note):
            return
        if entry.action != "retract":
            check_note_text(entry.text)
        numbers = [note.number for note in active_notes(entries.notes)]
        if entry.action != "add" and entry.replaces not in numbers:
            raise InputError(f"Note {entry.replaces} does not exist, or was already replaced.")

    def _database(self) -> TinyDB:
        return TinyDB(self.path, storage=_AtomicStorage)

    def _load(self) -> Entries:
        database = self._database()
        try:
            tables: dict[str, Any] = {
                name: [kind.model_validate(dict(row)) for row in database.table(name)]
                for kind, name in _TABLES.items()
            }
            old_labels = OldLabels.among(database.storage.read() or {})
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{self.path} is not a readable review file: {error}") from error
        return Entries(**tables, old_labels=old_labels)
