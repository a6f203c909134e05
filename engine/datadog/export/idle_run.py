"""Telling a run what a retry came to."""

from collections.abc import Sequence
from contextlib import suppress

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.store.events import Event
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.published import publish


def record_if_idle(folder: RunFolder, events: Sequence[Event]) -> None:
    """A live run holds the log, and brings its own notices up to date at its next step."""
    if events and not folder.is_driven():
        with suppress(InputError), Journal.open(folder) as journal:
            for event in events:
                journal.record(event)
            publish(journal.view, results=False)
