"""Lines of conversations wait on disk until all files are read, since any may hold one more."""

import pickle
from collections.abc import Iterator

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import MAX_DOCUMENT_BYTES, MAX_ROW_BYTES
from llmobs_tui.engine.core.json_input import ROW_TOO_LONG, Place
from llmobs_tui.engine.core.scratch import scratch_database
from llmobs_tui.engine.core.values import shorten
from llmobs_tui.engine.data.logs.format import ODD_SHAPE, Join, Line, LogOptions, fault_of
from llmobs_tui.engine.data.records import Skip, is_too_long

_CONVERSATIONS = """
    SELECT joiner, name, scope, sum(size) FROM lines GROUP BY 1, 2, 3 ORDER BY min(rowid)
"""
_BODIES = "SELECT body FROM lines WHERE joiner = ? AND name = ? AND scope = ? ORDER BY rowid"


class LineSpool:
    def __init__(self) -> None:
        self._db = scratch_database("CREATE TABLE lines (joiner, name, scope, size, body BLOB);")
        self._joins: dict[Join, int] = {}

    def close(self) -> None:
        self._db.close()

    def add(self, place: Place, line: Line) -> None:
        body = pickle.dumps((place, line.fields))
        number = self._joins.setdefault(line.join, len(self._joins))
        row = (number, line.conversation, line.scope, len(body), body)
        self._db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?)", row)

    def conversations(self, options: LogOptions) -> Iterator[tuple[Place, Conversation] | Skip]:
        """In the order of their first lines, each with the place of that line."""
        self._db.execute("CREATE INDEX conversations ON lines (joiner, name, scope, size)")
        joins = list(self._joins)
        for number, name, scope, size in self._db.execute(_CONVERSATIONS):
            lines = (
                pickle.loads(body) for (body,) in self._db.execute(_BODIES, (number, name, scope))
            )
            place, first = next(lines)
            try:
                if size > MAX_DOCUMENT_BYTES:
                    raise ValueError(f"its rows pass the limit of {MAX_DOCUMENT_BYTES / 1e6:g} MB")
                conversation = joins[number](name, [first, *(each for _, each in lines)], options)
                if size > MAX_ROW_BYTES // 8 and is_too_long(conversation.to_row()):
                    raise ValueError(ROW_TOO_LONG)
            except ODD_SHAPE as error:
                yield Skip(place, f"{shorten(name, 60)}: {fault_of(error)}")
            else:
                yield place, conversation
