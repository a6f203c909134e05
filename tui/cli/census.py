"""`llmobs-tui census`."""

import math
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.jobs.census import create_census, plan_census
from llmobs_tui.tui.cli.follow import fetch_for_roles, run_and_show
from llmobs_tui.tui.cli.logs import (
    config_path,
    log_flags,
    log_options,
    logs_argument,
    model_flags,
    model_options,
)
from llmobs_tui.tui.cli.output import Exit, output_options


def _finite(_: click.Context, __: click.Parameter, number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise click.BadParameter("it must be a finite number.")
    return number


@click.command(epilog="Example: llmobs-tui census results.jsonl --score grade --provider local")
@logs_argument
@log_flags
@click.option(
    "--labels",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="People's labels. Default: NAME.labels.jsonl beside the first log.",
)
@click.option(
    "--rubric",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="What passes and what fails, in words. A judge then scores what has no label.",
)
@click.option(
    "--pass-at", type=float, callback=_finite, help="A worse score is a failure. Default: 1."
)
@click.option(
    "--direction",
    type=click.Choice(["maximize", "minimize"], case_sensitive=False),
    default="maximize",
    help="Whether a higher or a lower score is better. Default: maximize.",
)
@click.option("--goal", default="", help="What the app is for. Default: the config's goal.")
@click.option("--evaluators", default="", help="How a case was scored, for rows with no reference.")
@click.option("--note", "notes", multiple=True, help="A domain note. May be given several times.")
@click.option(
    "--max-described", type=click.IntRange(min=0), help="Most failures to describe. Default: 200."
)
@model_options
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A new folder for the census. Default: one in .auto_experiment/censuses.",
)
@output_options
def census(
    logs: tuple[Path, ...], out: Path | None, headless: bool, as_json: bool, **options: Any
) -> Exit:
    """Describe and group the failures in logs or results from any tool. Changes no code.

    LOGS are files or a folder, in any format that `import` reads. A person's label beats a score.
    Columns with usual names are found without flags, and a COLUMN may be a dotted path.
    """
    plan = plan_census(
        logs,
        log_options(options),
        config_path=config_path(options),
        model_flags=model_flags(options),
        rubric_path=options["rubric"],
        maximize=options["direction"] == "maximize",
        pass_at=options["pass_at"],
        goal=options["goal"],
        evaluators=options["evaluators"],
        notes=options["notes"],
        max_described=options["max_described"],
    )
    fetch_for_roles(plan.settings.model, plan.model_roles)
    folder = create_census(plan, Path.cwd(), out)
    del plan  # the rows are in the folder now
    return run_and_show(folder, headless=headless, as_json=as_json)
