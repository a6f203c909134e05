"""`llmobs-tui run`."""

from dataclasses import replace
from pathlib import Path

import click

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.memory import Memory
from llmobs_tui.engine.jobs.prepare import create_run, plan_run
from llmobs_tui.engine.search.proposers.outside import refuse_without_screen
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.tui.cli.download import fetch_embedded_models
from llmobs_tui.tui.cli.follow import run_and_show
from llmobs_tui.tui.cli.output import Exit, opens_screen, output_options, say


@click.command(epilog="Example: llmobs-tui run evals/experiment.toml --headless")
@click.argument(
    "config_path", metavar="[CONFIG]", default="experiment.toml", type=click.Path(path_type=Path)
)
@click.option(
    "--reuse", is_flag=True, help="Take over an earlier run's baseline where nothing has changed."
)
@click.option(
    "--from",
    "earlier",
    metavar="RUN",
    help="Start with what that run learned, and from its winner.",
)
@output_options
def run(config_path: Path, reuse: bool, earlier: str | None, headless: bool, as_json: bool) -> Exit:
    """Start a run. CONFIG defaults to experiment.toml."""
    experiment = load_experiment(config_path)
    if reuse:
        experiment = replace(
            experiment, config=experiment.config.model_copy(update={"reuse": True})
        )
    on_screen = opens_screen(headless, as_json)
    if not on_screen:
        refuse_without_screen(experiment.config)
    plan = plan_run(experiment, Memory.of(find_run(earlier, Path.cwd())) if earlier else None)
    say(
        f"{counted(len(plan.val), 'validation case')}, {len(plan.test):,} held out, "
        f"{counted(len(plan.files), 'file')} to optimize; {plan.estimate}."
    )
    if on_screen and (over := next((n for n in plan.notices if n.key == "estimate"), None)):
        say(over.message)
        click.confirm("Start anyway?", abort=True, err=True)
    experiment = plan.experiment
    fetch_embedded_models(experiment.config)
    folder = create_run(plan)
    # The driver reads the cases from the run folder, and two copies of a large set add up.
    del plan
    return run_and_show(folder, headless=headless, as_json=as_json, experiment=experiment)
