"""Carries out what people ask of a run through its inbox."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from llmobs_tui.engine.census.taker import CensusTaker
from llmobs_tui.engine.errors import ExpectedError
from llmobs_tui.engine.models.gate import Gate
from llmobs_tui.engine.runs.events import PauseChanged, RequestHandled
from llmobs_tui.engine.runs.inbox import CENSUS_WORK, Request
from llmobs_tui.engine.runs.journal import Journal

_CONTROLS = ("pause", "continue", "stop")
_POLL_SECONDS = 0.1


def drop_stale_controls(journal: Journal) -> None:
    """A stop meant for an earlier process must not stop this one."""
    for request in _pending(journal, _CONTROLS):
        journal.record(RequestHandled(number=request.number))


def obey_controls(journal: Journal, gate: Gate, stop: Callable[[str], None]) -> None:
    for request in _pending(journal, _CONTROLS):
        if request.action == "stop":
            stop("Stopped on request.")
        else:
            gate.set_paused(request.action == "pause")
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
