"""Keeps Datadog up to date from the side, so that a slow or failing one never holds up a run."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from typing import Protocol

from llmobs_tui.engine.store.events import Event, Noticed
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.view import RunView


class Reporter(Protocol):
    def catch_up(self, view: RunView) -> list[Event]:
        """Queue and send whatever the run holds that was not queued before.

        Called on a thread, with a view of its own, after each step and after the last status.
        It blocks, may be called again after a kill, and returns events for the run to record.
        """

    def cancel(self) -> None:
        """From another thread: make `catch_up` return soon, leaving the rest in the outbox."""

    def close(self) -> None: ...


class Reporting:
    def __init__(self, reporters: Sequence[Reporter], journal: Journal) -> None:
        self._reporters = reporters
        self._journal = journal
        self._due = [asyncio.Event() for _ in reporters]
        self._is_last = False
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = list(map(asyncio.create_task, map(self._serve, self._reporters, self._due)))
        self.nudge()

    def nudge(self) -> None:
        for due in self._due:
            due.set()

    async def finish(self) -> None:
        """Report what is left. What cannot be delivered waits in the outbox."""
        self._is_last = True
        self.nudge()
        await asyncio.gather(*self._tasks)

    def cancel(self) -> None:
        for reporter in self._reporters:
            reporter.cancel()

    async def _serve(self, reporter: Reporter, due: asyncio.Event) -> None:
        view, was_last = RunView.attach(self._journal.view.own_folder), False
        with closing(reporter):
            while not was_last:
                await due.wait()
                due.clear()
                was_last = self._is_last
                for event in await asyncio.to_thread(_catch_up, reporter, view):
                    self._journal.record(event)


def _catch_up(reporter: Reporter, view: RunView) -> list[Event]:
    try:
        view.refresh()
        return reporter.catch_up(view)
    except Exception as error:
        return [Noticed(key="reporting", message=f"Reporting to Datadog failed: {error}")]
