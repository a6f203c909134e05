"""The writing end of a run: the view of the one process that drives it."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from json import dumps
from typing import Literal, TypeVar, cast

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.case import Case, Split
from llmobs_tui.engine.core.files import LineAppender, write_atomically
from llmobs_tui.engine.core.notes import active_note_texts
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.store.events import (
    Event,
    NotesUsed,
    Noticed,
    PhaseEntered,
    RunCreated,
    parse_event,
)
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.state import fold
from llmobs_tui.engine.store.view import RunView

Recorded = TypeVar("Recorded", bound=Event)


def write_cases(folder: RunFolder, split: Split, cases: Iterable[Case]) -> int:
    """Returns how many of them held a key, and so are stored and run with it masked."""
    masked = 0

    def lines() -> Iterator[str]:
        nonlocal masked
        for case in cases:
            line = dumps(case.to_row(), ensure_ascii=False) + "\n"
            masked += redact(line) != line
            yield line

    write_atomically(folder.data(split), lines())
    return masked


def begin_log(folder: RunFolder, created: RunCreated, events: Iterable[Event] = ()) -> None:
    """Makes the folder a run. Its cases are written first, so a run never lacks them."""
    write_atomically(folder.events, (_line(event) + "\n" for event in chain([created], events)))


def _line(event: Event) -> str:
    return event.model_dump_json(exclude_none=event.type in ("output", "score", "previous_result"))


class Journal:
    def __init__(self, view: RunView, log: LineAppender) -> None:
        self.view = view
        self.state = view.state
        self._log = log

    @classmethod
    @contextmanager
    def open(cls, folder: RunFolder) -> Iterator["Journal"]:
        """Takes the run's lock, and cuts off a line that a kill left half written."""
        with folder.driving(), closing(LineAppender(folder.events)) as log:
            yield cls(RunView.load(folder), log)

    def record(self, event: Recorded) -> Recorded:
        """Returns the event as it is stored, which is with any key masked."""
        line = _line(event)
        if (masked := redact(line)) != line:
            # The state must hold what the log holds, since later prompts and commits quote it.
            event = cast(Recorded, parse_event(masked.encode()))
        fold(self.state, event, self._log.append(masked))
        return event

    def sync(self) -> None:
        self._log.sync()

    def enter(self, phase: str, total: int = 0, done: int = 0) -> None:
        self.record(PhaseEntered(time=clock.now(), phase=phase, total=total, done=done))

    def notice(self, key: str, message: str, level: Literal["info", "warning"] = "warning") -> None:
        event = Noticed(key=key, level=level, message=message)
        if self.state.notices.get(key) != event:
            self.record(event)

    def notes_for(self, role: str) -> tuple[list[str], int]:
        """The active notes, read afresh, and the count of entries that they come from."""
        notes = self.view.inbox.read().notes
        seen = max((use.seen for use in self.state.notes_used if use.role == role), default=0)
        if len(notes) > seen:
            self.record(NotesUsed(seen=len(notes), role=role, iteration=self.state.iteration))
        return active_note_texts(notes), len(notes)
