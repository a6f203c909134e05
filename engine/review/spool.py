"""Conversations kept on disk while they are reviewed, with an index for lists and searches."""

import json
import re
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any, NamedTuple

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import RunFailed
from llmobs_tui.engine.core.scratch import scratch_database
from llmobs_tui.engine.core.steps import steps_of, users_words
from llmobs_tui.engine.core.values import Json, as_text, shorten, storable

# Facets are what a filter picks by. No metadata column can have these names.
ERROR, TOOL, LENGTH, PLACE = "\nerror", "\ntool", "\nlength", "\nplace in the logs"
_MOST_FACETS = 200  # of one conversation's metadata
_LONGEST_VALUE = 200
_SCANNED_AT_ONCE = 100
_SCHEMA = """
CREATE TABLE logs (number INTEGER PRIMARY KEY, words TEXT, has_error INT, score REAL, json BLOB);
CREATE TABLE facets (name TEXT, number INTEGER, value TEXT, PRIMARY KEY (name, number, value))
    WITHOUT ROWID;
"""


class Preview(NamedTuple):
    words: str
    has_error: bool
    score: float | None


class Spool:
    """Conversations on disk, with an index for filters. One thread may add while others read."""

    def __init__(self) -> None:
        self._database = scratch_database(_SCHEMA)
        self._lock = threading.Lock()
        self._numbers: dict[str, int] = {}
        self.ids: list[str] = []  # in the order of the logs
        self.facets: dict[str, None] = {}

    def __contains__(self, case: object) -> bool:
        return case in self._numbers

    def add(self, conversation: Conversation) -> None:
        steps, number = steps_of(conversation), len(self.ids)
        has_error = conversation.error is not None or any(step.is_error for step in steps)
        facets = [(TOOL, step.tool) for step in steps if step.tool]
        facets += [(LENGTH, str(len(conversation.messages))), (PLACE, str(number + 1))]
        if has_error:
            facets.append((ERROR, ""))
        if conversation.score is not None:
            facets.append(("score", f"{conversation.score:g}"))
        facets += islice(_columns(conversation.metadata), _MOST_FACETS)
        body = [getattr(conversation, field.name) for field in fields(Conversation)]
        data = json.dumps(body, ensure_ascii=False).encode("utf-8", "replace")
        row = (number, storable(users_words(steps)), has_error, conversation.score, data)
        rows = [(name, number, storable(shorten(value, _LONGEST_VALUE))) for name, value in facets]
        try:
            with self._lock:
                self._database.execute("INSERT INTO logs VALUES (?, ?, ?, ?, ?)", row)
                self._database.executemany("INSERT OR IGNORE INTO facets VALUES (?, ?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise RunFailed(
                f"The conversations cannot be kept in a temporary file: {error}. "
                "Set TMPDIR to a folder with as much room as the logs take."
            ) from None
        self.facets |= dict.fromkeys(name for name, _ in facets)
        self._numbers[conversation.id] = number
        self.ids.append(conversation.id)

    def conversation(self, case: str) -> Conversation:
        [(data,)] = self._ask("SELECT json FROM logs WHERE number = ?", self._numbers[case])
        return Conversation(*json.loads(data))

    def preview(self, case: str) -> Preview:
        query = "SELECT words, has_error, score FROM logs WHERE number = ?"
        [(words, has_error, score)] = self._ask(query, self._numbers[case])
        return Preview(words, bool(has_error), score)

    def values(self, facet: str, most: int) -> list[tuple[str, int]]:
        """The commonest first, each with how many conversations have it."""
        query = "SELECT value, count(*) FROM facets WHERE name = ? GROUP BY 1 ORDER BY 2 DESC, 1"
        return self._ask(f"{query} LIMIT ?", facet, most)

    def having(self, facet: str, value: str) -> set[str]:
        query = "SELECT number FROM facets WHERE name = ? AND value = ? AND number < ?"
        return {self.ids[number] for (number,) in self._ask(query, facet, value, len(self.ids))}

    def column(self, facet: str) -> dict[str, str]:
        """By conversation, for those that have a value. Of several, the first by name."""
        query = "SELECT number, min(value) FROM facets WHERE name = ? AND number < ? GROUP BY 1"
        return {self.ids[number]: value for number, value in self._ask(query, facet, len(self.ids))}

    def containing(self, words: str, is_wanted: Callable[[], bool] = lambda: True) -> set[str]:
        """Those with the words in a message, a tool call, the id, the outcome or the metadata.

        System prompts count only if nothing else has the words, as all conversations share them.
        """
        # Stored JSON may escape the rest, but never a run of letters and digits.
        clue = max(re.findall("[a-z0-9]+", words.lower()), key=len, default="").encode()
        found, in_prompts, count = set(), set(), len(self.ids)
        for start in range(0, count, _SCANNED_AT_ONCE):
            if not is_wanted():
                break
            query = "SELECT json FROM logs WHERE number >= ? AND number < ?"
            for (data,) in self._ask(query, start, min(start + _SCANNED_AT_ONCE, count)):
                if clue not in data.lower():
                    continue
                each = Conversation(*json.loads(data))
                kinds = {step.kind for step in steps_of(each) if step.has(words)}
                if kinds - {"system"} or _is_about(each, words):
                    found.add(each.id)
                elif kinds:
                    in_prompts.add(each.id)
        return found or in_prompts

    def _ask(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, values).fetchall()


def _is_about(conversation: Conversation, words: str) -> bool:
    about: Sequence[Json] = (
        conversation.id,
        conversation.error,
        conversation.reason,
        conversation.expected,
        *(value for _, value in _columns(conversation.metadata)),
    )
    return any(words.lower() in as_text(each).lower() for each in about if each is not None)


def _columns(metadata: dict[str, Json], above: str = "") -> Iterator[tuple[str, str]]:
    """Nested fields have dotted names, and each item of a list, such as a tag, is a value."""
    for name, value in metadata.items():
        name = above + storable(name).replace("\n", " ")
        if isinstance(value, dict):
            yield from _columns(value, f"{name}.")
        elif value is not None:
            yield from ((name, as_text(v)) for v in (value if isinstance(value, list) else [value]))
