"""The process that `launch_driver` starts."""

import asyncio
import sys
from pathlib import Path

from llmobs_tui.engine.base.errors import ExpectedError
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.jobs.assembly import open_census
from llmobs_tui.engine.jobs.census import serve_requests
from llmobs_tui.engine.jobs.driver import drive, serve_census_requests
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.published import publish
from llmobs_tui.engine.store.settings import current_experiment
from llmobs_tui.engine.store.view import RunView


def main(folder: RunFolder, mode: str) -> None:
    if RunView.attach(folder).state.created.kind == "census":
        serve_requests(folder)
    elif mode == "census":
        asyncio.run(_serve_idle_run(folder))
    else:
        drive(folder, finish=mode == "finish")


async def _serve_idle_run(folder: RunFolder) -> None:
    with Journal.open(folder) as journal:
        experiment = current_experiment(journal.state)
        meter = Meter(journal, experiment.config.budget)
        async with open_census(experiment, journal, meter) as (census, _):
            await serve_census_requests(journal, census)
        publish(journal.view, results=False)


if __name__ == "__main__":
    try:
        main(RunFolder(Path(sys.argv[1])), sys.argv[2])
    except ExpectedError as error:
        sys.exit(redact(error.message))
