"""Drives the census of a results file, which has no step but the census itself."""

import asyncio
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from llmobs_tui.engine import clock
from llmobs_tui.engine.census.from_file import EVALUATION, environment_of
from llmobs_tui.engine.census.taker import CensusTaker
from llmobs_tui.engine.config.census_settings import (
    CensusSettings,
    load_census_settings,
)
from llmobs_tui.engine.config.experiment import BudgetConfig
from llmobs_tui.engine.errors import RunStopped
from llmobs_tui.engine.loop.requests import (
    drop_stale_controls,
    obey_controls,
    serve_census_requests,
)
from llmobs_tui.engine.models.gate import Gate
from llmobs_tui.engine.models.roles import Models
from llmobs_tui.engine.runs import events as ev
from llmobs_tui.engine.runs.folder import RunFolder
from llmobs_tui.engine.runs.journal import Journal
from llmobs_tui.engine.runs.state import RunState
from llmobs_tui.engine.runs.upstream_files import publish
from llmobs_tui.engine.runs.view import RunView

_TICK_SECONDS = 0.1


def serve_requests(
    folder: RunFolder, watcher: Callable[[RunView], None] = lambda view: None
) -> RunView:
    """Finishes the census if it is unfinished, then serves the requests that wait. Blocks."""
    with Journal.open(folder) as journal:
        try:
            asyncio.run(_supervised(journal, watcher))
        finally:
            journal.sync()
            publish(journal.view)
    watcher(journal.view)
    return journal.view


def current_settings(state: RunState) -> CensusSettings:
    """The connection is read afresh: it may have been mended, and a stored one has keys masked."""
    stored = dict(state.config)
    model_flags = stored.pop("model_flags", {})
    settings = CensusSettings.model_validate(stored)
    if (path := state.created.config_path) is None or not Path(path).is_file():
        return settings
    fresh = load_census_settings(Path(path), model_flags)
    return settings.model_copy(update={"model": fresh.model, "env_file": fresh.env_file})


async def _supervised(journal: Journal, watcher: Callable[[RunView], None]) -> None:
    gate = Gate(journal, BudgetConfig())
    drop_stale_controls(journal)
    work = asyncio.create_task(_take_and_serve(journal, gate))
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, work.cancel)
    while not work.done():
        obey_controls(journal, gate, gate.close)
        watcher(journal.view)
        await asyncio.wait([work], timeout=_TICK_SECONDS)
    try:
        work.result()
    except (asyncio.CancelledError, RunStopped) as stop:
        if journal.state.status == "running":
            _set_status(journal, "stopped", str(stop) or "Interrupted.")


async def _take_and_serve(journal: Journal, gate: Gate) -> None:
    state, settings = journal.state, current_settings(journal.state)
    models = Models(settings.model, environment_of(settings), gate, journal, settings.concurrency)
    taker = CensusTaker(
        journal, models, gate, settings.census, concurrency=settings.concurrency, seed=settings.seed
    )
    try:
        if state.status != "completed":
            _set_status(journal, "running")
            await taker.take(0, state.evaluations[EVALUATION], 0)
            census = state.censuses[-1]
            if census.failing_total and settings.census.max_described and not census.descriptions:
                _set_status(journal, "failed", "No failure could be described.")
            else:
                _set_status(journal, "completed")
        await serve_census_requests(journal, taker)
    finally:
        await models.close()


def _set_status(journal: Journal, status: ev.Status, reason: str = "") -> None:
    journal.record(ev.StatusChanged(time=clock.now(), status=status, reason=reason))
