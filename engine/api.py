"""Running and reading experiments from Python. `__all__` is the public API."""

from pathlib import Path

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.jobs.job import drive, job_of
from llmobs_tui.engine.jobs.prepare import create_run, plan_run
from llmobs_tui.engine.jobs.run import RunJob
from llmobs_tui.engine.reports.audit import check
from llmobs_tui.engine.search.proposers.outside import refuse_without_screen
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.view import RunView

__all__ = ["ExpectedError", "InputError", "check_run", "read_run", "resume_run", "run_experiment"]


def run_experiment(config: str | Path = "experiment.toml") -> dict[str, Json]:
    experiment = load_experiment(Path(config))
    refuse_without_screen(experiment.config)
    plan = plan_run(experiment)
    job = RunJob(plan.experiment)
    return job.to_json(drive(create_run(plan), job))


def resume_run(run: str | Path | None = None, *, finish: bool = False) -> dict[str, Json]:
    view = RunView.attach(find_run(run, Path.cwd()))
    job = job_of(view)
    job.check_resume(view.state, has_screen=False, finish=finish)
    return job.to_json(drive(view.own_folder, job, finish=finish))


def read_run(run: str | Path | None = None) -> dict[str, Json]:
    view = RunView.load(find_run(run, Path.cwd()))
    return job_of(view).to_json(view)


def check_run(path: str | Path) -> list[dict[str, str]]:
    return [{"level": each.level, "message": each.message} for each in check.check_run(Path(path))]
