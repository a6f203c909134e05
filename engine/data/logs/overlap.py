"""A conversation that several logs hold is kept once, where it is fullest.

An export may have been taken before the conversation ended, or before it was scored.
"""

import pickle
import re
from collections.abc import Iterator
from hashlib import sha256

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.json_input import Place
from llmobs_tui.engine.core.scratch import scratch_database
from llmobs_tui.engine.data.ids import content_of, is_derived, logged_id

# Columns that say when a row was exported, as warehouses and their loaders name them.
_STAMP = re.compile(r"(?i)(export|extract|ingest|sync|load|fetch|updat|modifi)ed")
_IN_SEVERAL = """
    SELECT rowid FROM rows
    WHERE id IN (SELECT id FROM rows GROUP BY 1 HAVING count(DISTINCT file) > 1) ORDER BY rowid
"""
# The limit keeps reading linear where thousands of rows share an id and their words.
_BEGINNINGS = "SELECT rowid FROM rows WHERE id = ? AND digest = ? AND file != ? LIMIT 400"


class OverlapSpool:
    def __init__(self) -> None:
        self._db = scratch_database("""
            CREATE TABLE rows (id, digest, file, body BLOB);
            CREATE INDEX copies ON rows (id, digest, file);
        """)
        self.left_out = 0

    def close(self) -> None:
        self._db.close()

    def add(self, place: Place, conversation: Conversation) -> None:
        name, digests = _name_of(conversation), _digests(conversation)
        row = (name, digests[-1], repr(place.file), pickle.dumps((place, conversation)))
        self._db.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", row)

    def conversations(self) -> Iterator[tuple[Place, Conversation]]:
        for (number,) in self._db.execute(_IN_SEVERAL).fetchall():
            for place, fuller in self._rows("WHERE rowid = ?", number):  # unless it is gone
                self._drop_copies_of(fuller, place)
        return self._rows("ORDER BY rowid")

    def _drop_copies_of(self, fuller: Conversation, place: Place) -> None:
        name = _name_of(fuller)
        for digest in _digests(fuller):
            asked = (name, digest, repr(place.file))
            for (number,) in self._db.execute(_BEGINNINGS, asked).fetchall():
                if all(
                    _adds_nothing(each, fuller) for _, each in self._rows("WHERE rowid = ?", number)
                ):
                    self._db.execute("DELETE FROM rows WHERE rowid = ?", [number])
                    self.left_out += 1

    def _rows(self, which: str, *values: int) -> Iterator[tuple[Place, Conversation]]:
        found = self._db.execute(f"SELECT body FROM rows {which}", values)
        return (pickle.loads(body) for (body,) in found)


def _name_of(conversation: Conversation) -> str | None:
    name = logged_id(conversation)
    return ascii(name) if name and not is_derived(name) else None


def _digests(conversation: Conversation) -> list[bytes]:
    """Of each of its beginnings, from the empty one to the whole."""
    digests = [b""]
    for message in conversation.messages:
        digests.append(sha256(digests[-1] + content_of(message).encode(errors="replace")).digest())
    return digests


def _adds_nothing(copy: Conversation, fuller: Conversation) -> bool:
    """Two trials of one task may share an id and their words, and differ in the rest."""
    outcomes = ("error", "score", "expected")
    if any(getattr(copy, each) not in (None, getattr(fuller, each)) for each in outcomes):
        return False
    return len(copy.messages) < len(fuller.messages) or all(
        value in (None, fuller.metadata.get(name)) or _STAMP.search(name)
        for name, value in copy.metadata.items()
    )
