"""Reading events back: in order as they arrive, or one by its offset."""

import os
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.runs.events import FORMAT_VERSION, Event, parse_event
from llmobs_tui.engine.storage import read_lines


class EventSource(Protocol):
    def unread(self) -> Iterator[tuple[int, Event]]:
        """The events that no earlier call gave, each with its offset."""

    def at(self, offset: int) -> Event: ...


class EventLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0

    def unread(self) -> Iterator[tuple[int, Event]]:
        for offset, line in read_lines(self._path, self._position):
            event = self._parse(offset, line)
            if event.type == "created" and event.format_version > FORMAT_VERSION:
                raise InputError(
                    f"{self._path.parent} has format version {event.format_version}, and this "
                    f"llmobs-tui reads up to {FORMAT_VERSION}. Upgrade it."
                )
            self._position = offset + len(line)
            yield offset, event

    def at(self, offset: int) -> Event:
        # Unbuffered, because a buffer could hold a half-written line that a resume replaces.
        size = 2048
        while b"\n" not in (data := os.pread(self._descriptor, size, offset)) and len(data) == size:
            size *= 8
        return self._parse(offset, data.partition(b"\n")[0])

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _parse(self, offset: int, line: bytes) -> Event:
        try:
            return parse_event(line)
        except ValueError as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise InputError(
                f"{self._path} is damaged at byte {offset}, or comes from a newer llmobs-tui: "
                f"{cause}"
            ) from error


class EventList:
    """Events made in memory, as when a foreign run is read."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self._unread = enumerate(events)

    def unread(self) -> Iterator[tuple[int, Event]]:
        return self._unread

    def at(self, offset: int) -> Event:
        return self._events[offset]
