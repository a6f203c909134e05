"""Running and reading experiments from Python. What `__all__` lists is promised for good."""

from pathlib import Path

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.jobs.prepare import create_run, plan_run
from llmobs_tui.engine.jobs.run import drive
from llmobs_tui.engine.reports.audit import check
from llmobs_tui.engine.search.proposers.outside import refuse_without_screen
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.published import result_document
from llmobs_tui.engine.store.settings import current_experiment
from llmobs_tui.engine.store.view import RunView

__all__ = ["ExpectedError", "InputError", "check_run", "read_run", "resume_run", "run_experiment"]


def run_experiment(config: str | Path = "experiment.toml") -> dict[str, Json]:
    experiment = load_experiment(Path(config))
    refuse_without_screen(experiment.config)
    plan = plan_run(experiment)
    return result_document(drive(create_run(plan), experiment=plan.experiment))


def resume_run(run: str | Path | None = None, *, finish: bool = False) -> dict[str, Json]:
    folder = find_run(run, Path.cwd())
    if not finish:
        refuse_without_screen(current_experiment(RunView.attach(folder).state).config)
    return result_document(drive(folder, finish=finish))


def read_run(run: str | Path | None = None) -> dict[str, Json]:
    return result_document(RunView.load(find_run(run, Path.cwd())))


def check_run(path: str | Path) -> list[dict[str, str]]:
    return [{"level": each.level, "message": each.message} for each in check.check_run(Path(path))]
