"""Something that sends a run's progress elsewhere as the run goes on."""

from typing import Protocol

from llmobs_tui.engine.runs.events import Event
from llmobs_tui.engine.runs.view import RunView


class Reporter(Protocol):
    def catch_up(self, view: RunView) -> list[Event]:
        """Queue and send whatever the run holds that was not queued before.

        Called on a thread, with a view of its own, after each step and after the last status.
        It blocks, may be called again after a kill, and returns events for the run to record.
        """

    def cancel(self) -> None:
        """From another thread: make `catch_up` return soon, leaving the rest in the outbox."""

    def close(self) -> None: ...
