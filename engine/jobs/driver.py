"""The driver gives every job the same budget, pause, stop, signals and reporting."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.experiment import BudgetConfig, Config
from llmobs_tui.engine.core.errors import ExpectedError, RunStopped
from llmobs_tui.engine.core.notes import CENSUS_WORK, Request
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.review.census import CensusTaker
from llmobs_tui.engine.review.settings import CensusSettings
from llmobs_tui.engine.store.events import (
    Event,
    Noticed,
    PauseChanged,
    RequestHandled,
    Status,
    StatusChanged,
)
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.published import publish
from llmobs_tui.engine.store.view import RunView

_TICK_SECONDS = 0.1
_TICKS_BETWEEN_SYNCS = 20
# After a stop, calls in flight get this long to finish, since they are paid for.
_GRACE_SECONDS = 3
_CONTROLS = ("pause", "continue", "stop")

Watcher = Callable[[RunView], None]


class Reporter(Protocol):
    def catch_up(self, view: RunView) -> list[Event]:
        """Queue and send whatever the run holds that was not queued before.

        Called on a thread, with a view of its own, after each step and after the last status.
        It blocks, may be called again after a kill, and returns events for the run to record.
        """

    def cancel(self) -> None:
        """From another thread: make `catch_up` return soon, leaving the rest in the outbox."""


class _Reporting:
    """Runs each reporter beside the work, so that a slow one delays nothing."""

    def __init__(self, reporters: Sequence[Reporter], journal: Journal) -> None:
        self._reporters = reporters
        self._journal = journal
        self._due = [asyncio.Event() for _ in reporters]
        self._is_last = False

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


class Driver:
    def __init__(
        self,
        journal: Journal,
        budget: BudgetConfig,
        *,
        finish: bool = False,
        watcher: Watcher | None = None,
        reporters: Sequence[Reporter] = (),
        sets_status: bool = True,
    ) -> None:
        """`sets_status` is off for work on the side, which leaves a stopped run stopped."""
        self.journal = journal
        self.meter = Meter(journal, budget)
        self.finish = finish  # a search tries no more changes, and goes to its final test
        # After a stop, but not after a kill, a person may have fixed what caused the errors.
        self.retries_errors = journal.state.status != "running"
        self._watcher = watcher or (lambda view: None)
        self._reporting = _Reporting(reporters, journal)
        self._sets_status = sets_status
        self._stop_reason: str | None = None
        self._published: object = None
        self._published_rows = len(journal.state.rows)

    def run(self, work: Callable[["Driver"], Awaitable[None]]) -> ExpectedError | None:
        """Blocks, and returns why the work fell short, if it did."""
        try:
            return asyncio.run(self._run(work))
        except OSError as error:
            raise _os_stop(error) from error

    def step_done(self) -> None:
        """Lets the disk, Datadog and the watcher catch up."""
        journal, rows = self.journal, len(self.journal.state.rows)
        journal.sync()
        publish(journal.view, results=rows > self._published_rows)
        self._published_rows = rows
        self._reporting.nudge()
        self._watcher(journal.view)

    def census_taker(self, models: Models, settings: Config | CensusSettings) -> CensusTaker:
        return CensusTaker(
            self.journal,
            models,
            self.meter,
            settings.census,
            concurrency=settings.concurrency,
            seed=settings.seed,
        )

    async def serve(self, census: CensusTaker) -> None:
        """Carries out people's requests about the census, until none is waiting."""
        journal = self.journal
        while journal.state.censuses and (waiting := self._pending(CENSUS_WORK)):
            try:
                await census.handle(waiting[0])
            except ExpectedError as error:
                what = waiting[0].action.replace("_", " ")
                journal.notice("request", f"Could not {what}: {error.message}", "info")
            journal.record(RequestHandled(number=waiting[0].number))

    @asynccontextmanager
    async def serving(self, census: CensusTaker) -> AsyncIterator[None]:
        """`serve`, beside other work."""
        ended = asyncio.Event()

        async def keep_serving() -> None:
            while not ended.is_set():
                await self.serve(census)
                with suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), _TICK_SECONDS)
            await self.serve(census)

        server = asyncio.create_task(keep_serving())
        try:
            yield
            ended.set()
            await server
        finally:
            server.cancel()

    async def _run(self, work: Callable[["Driver"], Awaitable[None]]) -> ExpectedError | None:
        journal, state = self.journal, self.journal.state
        # A stop meant for an earlier process must not stop this one.
        for request in self._pending(_CONTROLS):
            journal.record(RequestHandled(number=request.number))
        if self._sets_status and state.status == "running":
            settings = state.settings
            proposers = settings.search.proposers if settings.search else 1
            self.meter.ledger.charge_lost_calls(max(settings.concurrency, proposers))
        if self._sets_status and not state.is_done:
            self._set_status("running")
        self._reporting.start()
        self._work = asyncio.ensure_future(work(self))
        self._listen_for_signals()
        supervisor = asyncio.create_task(self._supervise())
        try:
            failure = await self._failure(supervisor)
            if self._sets_status:
                self._end(failure)
            journal.sync()
            publish(journal.view, results=self._sets_status)
        except BaseException:
            self._reporting.cancel()
            raise
        finally:
            await self._reporting.finish()
            supervisor.cancel()
        publish(journal.view, results=False)
        self._watcher(journal.view)
        return failure

    async def _failure(self, supervisor: asyncio.Task[None]) -> ExpectedError | None:
        await asyncio.wait([self._work, supervisor], return_when=asyncio.FIRST_COMPLETED)
        try:
            if supervisor.done():
                self._work.cancel()
                await asyncio.wait([self._work])
                supervisor.result()
            self._work.result()
        except OSError as error:
            return _os_stop(error)
        except asyncio.CancelledError:
            return RunStopped(self._stop_reason or "Interrupted.")
        except ExpectedError as error:
            # A signal that also ended a child of ours is the cause, and may not be handled yet.
            await asyncio.sleep(0.01)
            return RunStopped(self._stop_reason) if self._stop_reason else error
        return None

    def _end(self, failure: ExpectedError | None) -> None:
        state = self.journal.state
        if failure is not None and not state.is_done:
            is_stop = isinstance(failure, RunStopped)
            self._set_status("stopped" if is_stop else "failed", failure.message)
        elif state.status != "completed":
            self._set_status("completed")

    async def _supervise(self) -> None:
        while True:
            for _ in range(_TICKS_BETWEEN_SYNCS):
                self._obey_controls()
                self._publish_edits()
                self._watcher(self.journal.view)
                await asyncio.sleep(_TICK_SECONDS)
            self.journal.sync()

    def _obey_controls(self) -> None:
        for request in self._pending(_CONTROLS):
            if request.action == "stop":
                self._stop("Stopped on request.")
            else:
                self.meter.set_paused(request.action == "pause")
                self.journal.record(PauseChanged(paused=request.action == "pause"))
            self.journal.record(RequestHandled(number=request.number))

    def _pending(self, actions: Sequence[str]) -> list[Request]:
        handled = self.journal.state.handled_requests
        requests = self.journal.view.inbox.read().requests
        return [each for each in requests if each.action in actions and each.number not in handled]

    def _publish_edits(self) -> None:
        view = self.journal.view
        seen = (view.inbox.read(), len(view.state.handled_requests))
        if seen != self._published:
            self._published = seen
            publish(view, results=False)

    def _stop(self, reason: str) -> None:
        """A second stop does not wait for the calls in flight."""
        waits = self._stop_reason is None and self.meter.has_calls_in_flight
        self._stop_reason = reason
        self.meter.close(reason)
        self._reporting.cancel()
        asyncio.get_running_loop().call_later(_GRACE_SECONDS if waits else 0, self._work.cancel)

    def _listen_for_signals(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup, a closed terminal is meant to change nothing.
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                reason = f"Interrupted by {number.name}."
                asyncio.get_running_loop().add_signal_handler(number, self._stop, reason)

    def _set_status(self, status: Status, reason: str = "") -> None:
        self.journal.record(StatusChanged(time=clock.now(), status=status, reason=reason))


def _os_stop(error: OSError) -> RunStopped:
    return RunStopped(f"The system refused: {error}. Nothing is lost: fix that, and resume.")
