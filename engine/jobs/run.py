"""Taking a folder of any kind from wherever its log ends to its end, a stop or a failure.

A screen has this done in a child process, so that it stays quick and only ever reads the log.
"""

import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from llmobs_tui.engine.apps.git import Repository
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import ExpectedError, InputError, RunStopped
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.datadog.export.run_exporter import RunExporter
from llmobs_tui.engine.datadog.reporter import ExperimentReporter
from llmobs_tui.engine.jobs.assembly import ExperimentJob, assemble, open_census
from llmobs_tui.engine.jobs.census import drive_census
from llmobs_tui.engine.jobs.driver import Driver, Reporter, Watcher
from llmobs_tui.engine.jobs.evaluation import check_unchanged, score_versions
from llmobs_tui.engine.jobs.job import Job, job_of
from llmobs_tui.engine.jobs.job import drive as drive_job
from llmobs_tui.engine.jobs.judge import drive_check
from llmobs_tui.engine.jobs.prepare import check_services
from llmobs_tui.engine.jobs.rubric_run import drive_rubric_run
from llmobs_tui.engine.search.loop import take_step
from llmobs_tui.engine.store.events import SettingsChanged
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.settings import check_same_scoring, current_experiment, dump_config
from llmobs_tui.engine.store.view import RunView

_ERROR_FILE = "driver.log"


def drive(
    folder: RunFolder,
    job: Job | None = None,
    *,
    finish: bool = False,
    watcher: Watcher | None = None,
    experiment: Experiment | None = None,
) -> RunView:
    """Blocks. `experiment` saves reading and checking the settings of a run that was just made."""
    if job := job or known_job(folder, experiment):
        return drive_job(folder, job, finish=finish, watcher=watcher)
    with Journal.open(folder) as journal:
        if journal.state.kind.checks_judge:
            drive_check(journal, watcher)
        elif journal.state.kind.has_rubric_as_app:
            drive_rubric_run(journal, watcher, finish=finish)
        elif journal.state.calls_app:
            experiment = experiment or _take_up_settings(journal)
            searches = journal.state.searches
            reporters = _reporters_of(experiment, journal) if searches else []
            driver = Driver(journal, experiment.config.budget, watcher=watcher, reporters=reporters)
            driver.run(
                partial(_search, experiment, finish)
                if searches
                else partial(score_versions, experiment)
            )
        else:
            drive_census(journal, watcher)
    return journal.view


def known_job(folder: RunFolder, experiment: Experiment | None = None) -> Job | None:
    try:
        job = job_of(RunView.attach(folder))
    except InputError:
        return None
    return type(job)(experiment) if isinstance(job, ExperimentJob) else job


def launch_driver(
    folder: RunFolder, *, finish: bool = False, census_only: bool = False
) -> "subprocess.Popen[bytes]":
    """`census_only` serves the waiting describe and regroup requests, and takes no other step."""
    mode = "census" if census_only else "finish" if finish else "run"
    with (folder.path / _ERROR_FILE).open("wb") as errors:
        return subprocess.Popen(
            # -P keeps modules in the user's folder from standing in for ours.
            [sys.executable, "-P", "-m", __name__, str(folder.path), mode],
            stdin=subprocess.DEVNULL,
            stdout=errors,
            stderr=errors,
        )


def launch_failure(folder: RunFolder) -> str:
    """Why the last child exited with an error."""
    lines = (folder.path / _ERROR_FILE).read_text(errors="replace").strip().splitlines()
    return "\n".join(lines[-12:]) or "The process that drove the run was killed."


def _take_up_settings(journal: Journal) -> Experiment:
    experiment = current_experiment(journal.state)
    if not journal.state.is_done:
        check_same_scoring(journal.state, experiment.config)
        check_services(experiment)
        if journal.state.versions[0].sha:
            Repository.of_run(journal.state)
        else:
            check_unchanged(journal.view, experiment)
        for warning in experiment.warnings:
            journal.notice(warning, warning)
        config = experiment.config
        journal.record(
            SettingsChanged(config=dump_config(config), max_iterations=config.max_iterations)
        )
    return experiment


def _reporters_of(experiment: Experiment, journal: Journal) -> list[Reporter]:
    folder = journal.view.own_folder
    reporters: list[Reporter] = []
    if journal.state.backend and journal.state.backend.experiment_id:
        reporters.append(ExperimentReporter(experiment, folder))
    if experiment.config.export:
        reporters.append(RunExporter(experiment, folder))
    return reporters


async def _search(experiment: Experiment, finish: bool, driver: Driver) -> None:
    state = driver.journal.state
    # A run killed just after its verdict goes on, to clear its worktree away.
    if state.status == "completed":
        return
    driver.journal.enter("setup")
    async with assemble(experiment, driver) as run, driver.serving(run.census):
        while state.final is None:
            await driver.meter.wait_while_paused()
            await take_step(run, finish=finish)
            driver.step_done()


def _serve_idle_run(folder: RunFolder) -> None:
    async def serve(driver: Driver) -> None:
        async with open_census(experiment, driver) as (census, _):
            await driver.serve(census)

    with Journal.open(folder) as journal:
        if journal.state.kind.has_rubric_as_app:
            drive_rubric_run(journal, None, census_only=True)
            return
        experiment = current_experiment(journal.state)
        failure = Driver(journal, experiment.config.budget, sets_status=False).run(serve)
    if failure and not isinstance(failure, RunStopped):
        raise failure


def _child(folder: RunFolder, mode: str) -> None:
    if mode == "census" and known_job(folder):
        with suppress(RunStopped):
            drive_job(folder, census_only=True)
    elif mode == "census" and RunView.attach(folder).state.calls_app:
        _serve_idle_run(folder)
    else:
        drive(folder, finish=mode == "finish")


if __name__ == "__main__":
    try:
        _child(RunFolder(Path(sys.argv[1])), sys.argv[2])
    except ExpectedError as error:
        sys.exit(redact(error.message))
