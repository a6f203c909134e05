"""Drives a run in this process, from wherever its log ends to a verdict, a stop or a failure."""

import asyncio
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from llmobs_tui.engine.base import clock
from llmobs_tui.engine.base.errors import ExpectedError, RunStopped
from llmobs_tui.engine.census.taker import CensusTaker
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.domain.requests import CENSUS_WORK, Request
from llmobs_tui.engine.jobs.assembly import assemble
from llmobs_tui.engine.jobs.prepare import check_services
from llmobs_tui.engine.jobs.reporting import Reporting
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.search.steps import take_step
from llmobs_tui.engine.store.events import (
    PauseChanged,
    RequestHandled,
    SettingsChanged,
    Status,
    StatusChanged,
)
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.published import publish
from llmobs_tui.engine.store.settings import current_experiment, dump_config
from llmobs_tui.engine.store.view import RunView

_TICK_SECONDS = 0.1
_TICKS_BETWEEN_SYNCS = 20
# After a stop, calls in flight get this long to finish, since they are paid for.
_GRACE_SECONDS = 3
Watcher = Callable[[RunView], None]
_CONTROLS = ("pause", "continue", "stop")
_POLL_SECONDS = 0.1


def drive(
    folder: RunFolder,
    *,
    finish: bool = False,
    watcher: Watcher | None = None,
    experiment: Experiment | None = None,
) -> RunView:
    """Blocks. `experiment` saves reading and checking the settings of a run that was just made."""
    with Journal.open(folder) as journal:
        if experiment is None:
            experiment = _take_up_settings(journal)
        try:
            asyncio.run(_Driver(experiment, journal, folder, finish, watcher).run())
        except OSError as error:
            raise RunStopped(_cannot_write(error)) from error
    return journal.view


def _take_up_settings(journal: Journal) -> Experiment:
    experiment = current_experiment(journal.state)
    if journal.state.final is None:
        check_services(experiment)
        for warning in experiment.warnings:
            journal.notice(warning, warning)
        config = experiment.config
        journal.record(
            SettingsChanged(config=dump_config(config), max_iterations=config.max_iterations)
        )
    return experiment


def _cannot_write(error: OSError) -> str:
    return f"The system refused: {error}. Nothing is lost: mend that, and resume."


class _Driver:
    def __init__(
        self,
        experiment: Experiment,
        journal: Journal,
        folder: RunFolder,
        finish: bool,
        watcher: Watcher | None,
    ) -> None:
        self._experiment = experiment
        self._journal = journal
        self._folder = folder
        self._finish = finish
        self._watcher = watcher or (lambda view: None)
        self._meter = Meter(journal, experiment.config.budget)
        self._stop_reason: str | None = None
        self._published: object = None

    async def run(self) -> None:
        journal = self._journal
        was_killed = journal.state.status == "running"
        drop_stale_controls(journal)
        if journal.state.final is None:
            self._set_status("running")
        self._reporting = Reporting(self._experiment, journal, self._folder)
        self._reporting.nudge()
        self._work = asyncio.create_task(self._take_steps(retries_errors=not was_killed))
        self._listen_for_signals()
        supervisor = asyncio.create_task(self._supervise())
        try:
            status, reason = await self._outcome(supervisor)
            if journal.state.status != status:
                self._set_status(status, reason)
            journal.sync()
            publish(journal.view)
        except BaseException:
            self._reporting.cancel()
            raise
        finally:
            await self._reporting.finish()
            supervisor.cancel()
        publish(journal.view, results=False)
        self._watcher(journal.view)

    async def _outcome(self, supervisor: asyncio.Task[None]) -> tuple[Status, str]:
        await asyncio.wait([self._work, supervisor], return_when=asyncio.FIRST_COMPLETED)
        try:
            if supervisor.done():
                self._work.cancel()
                await asyncio.wait([self._work])
                supervisor.result()
            self._work.result()
        except (asyncio.CancelledError, ExpectedError, OSError) as error:
            if self._journal.state.final is not None:
                return "completed", ""
            if isinstance(error, OSError):
                return "stopped", _cannot_write(error)
            if self._stop_reason or isinstance(error, RunStopped):
                return "stopped", self._stop_reason or str(error)
            return "failed", str(error)
        return "completed", ""

    async def _take_steps(self, *, retries_errors: bool) -> None:
        journal, state = self._journal, self._journal.state
        # A run killed just after its verdict comes here too, to clear its worktree away.
        if state.status == "completed":
            return
        journal.enter("setup")
        parts = assemble(self._experiment, journal, self._meter, retries_errors=retries_errors)
        async with parts as run:
            ended = asyncio.Event()
            server = asyncio.create_task(keep_serving(journal, run.census, ended))
            try:
                while state.final is None:
                    await self._meter.wait_while_paused()
                    rows = len(state.rows)
                    await take_step(run, finish=self._finish)
                    journal.sync()
                    publish(journal.view, results=len(state.rows) > rows)
                    self._reporting.nudge()
                    self._watcher(journal.view)
                ended.set()
                await server
            finally:
                server.cancel()

    async def _supervise(self) -> None:
        journal = self._journal
        while True:
            for _ in range(_TICKS_BETWEEN_SYNCS):
                obey_controls(journal, self._meter, self._stop)
                self._publish_what_people_changed()
                self._watcher(journal.view)
                await asyncio.sleep(_TICK_SECONDS)
            journal.sync()

    def _publish_what_people_changed(self) -> None:
        view = self._journal.view
        seen = (view.inbox.read(), len(view.state.handled_requests))
        if seen != self._published:
            self._published = seen
            publish(view, results=False)

    def _stop(self, reason: str) -> None:
        """Asked a second time, it does not wait."""
        waits = self._stop_reason is None and self._meter.has_calls_in_flight
        self._stop_reason = reason
        self._meter.close(reason)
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
        self._journal.record(StatusChanged(time=clock.now(), status=status, reason=reason))


def drop_stale_controls(journal: Journal) -> None:
    """A stop meant for an earlier process must not stop this one."""
    for request in _pending(journal, _CONTROLS):
        journal.record(RequestHandled(number=request.number))


def obey_controls(journal: Journal, meter: Meter, stop: Callable[[str], None]) -> None:
    for request in _pending(journal, _CONTROLS):
        if request.action == "stop":
            stop("Stopped on request.")
        else:
            meter.set_paused(request.action == "pause")
            journal.record(PauseChanged(paused=request.action == "pause"))
        journal.record(RequestHandled(number=request.number))


async def serve_census_requests(journal: Journal, census: CensusTaker) -> None:
    """Returns when none is waiting."""
    while journal.state.censuses and (waiting := _pending(journal, CENSUS_WORK)):
        try:
            await census.handle(waiting[0])
        except ExpectedError as error:
            what = waiting[0].action.replace("_", " ")
            journal.notice("request", f"Could not {what}: {error.message}", "info")
        journal.record(RequestHandled(number=waiting[0].number))


async def keep_serving(journal: Journal, census: CensusTaker, ended: asyncio.Event) -> None:
    while not ended.is_set():
        await serve_census_requests(journal, census)
        with suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), _POLL_SECONDS)
    await serve_census_requests(journal, census)


def _pending(journal: Journal, actions: tuple[str, ...]) -> list[Request]:
    handled = journal.state.handled_requests
    requests = journal.view.inbox.read().requests
    return [each for each in requests if each.action in actions and each.number not in handled]
