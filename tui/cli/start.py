"""The ways to begin: bare `llmobs-tui`, `init` and `demo`."""

import shlex
from pathlib import Path

import click

from llmobs_tui.engine.core.config.loading import CONFIG_NAME
from llmobs_tui.engine.core.config.template import render_config, toml_value
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import listed
from llmobs_tui.engine.jobs.demo.project import (
    is_written,
    open_project,
    own_tickets,
    shipped_tickets,
    write_logs,
    write_project,
)
from llmobs_tui.engine.jobs.prepare import create_run, plan_run
from llmobs_tui.engine.jobs.run import RunJob
from llmobs_tui.engine.jobs.stored import summarize_runs, with_result
from llmobs_tui.engine.jobs.suggest import scan_folder, suggest_settings
from llmobs_tui.engine.models.local.files import EMBEDDER, check_installed
from llmobs_tui.tui.cli.follow import fetch_for_roles, fetch_with_progress, run_and_show
from llmobs_tui.tui.cli.output import Exit, output_options, print_text, say
from llmobs_tui.tui.text.printable import printable


def print_runs() -> None:
    """Bare `llmobs-tui`, where there is no terminal."""
    runs = summarize_runs(Path.cwd())
    for run in map(with_result, runs):
        about = f"{run.verdict or '-':<12}  {printable(run.name, one_line=True)}"
        if not run.searches:
            about += f"  ({', '.join(filter(None, [run.noun, run.brief.text, run.outcome]))})"
        print_text(f"{run.id}  {run.status:<11}  {about}".rstrip())
    if not runs:
        say(
            "No runs here yet. Try `llmobs-tui demo`, or read your logs with `llmobs-tui review`. "
            "To score or improve your app, begin with `llmobs-tui init`."
        )


@click.command(epilog="Example: llmobs-tui init")
def init() -> None:
    """Write a commented experiment.toml here.

    The data file, its columns, the function, the interpreter, .env and ignored folders come from
    what this folder holds, as in the form. The rest is left blank. An existing file is never
    replaced.
    """
    folder = Path.cwd()
    found = scan_folder(folder)
    values = suggest_settings(folder, found)
    try:
        with (folder / CONFIG_NAME).open("x", encoding="utf-8", errors="replace") as file:
            file.write(render_config(values))
    except FileExistsError:
        raise InputError(f"{CONFIG_NAME} already exists. Edit it, or move it away.") from None
    say(f"Wrote {CONFIG_NAME}.")
    for name, value in values.items():
        is_table = isinstance(value, dict)
        for key, each in (value if is_table else {name: value}).items():
            say(f"  Suggested: {f'[{name}] ' if is_table else ''}{key} = {toml_value(each)}")
    blank = []
    if "local_dataset_path" not in values:
        blank.append("local_dataset_path")
        if found.data_files:
            say(f"  Any of these could hold the cases: {', '.join(found.data_files)}")
    if "callable" not in values["app"]:
        blank.append("[app]")
    if others := [each for each in found.functions if each != found.the_function]:
        also = "also " if found.the_function else ""
        say(f"  The app's callable could {also}be: {listed(others)}")
    if found.logs:
        say(f"  Logs, for `llmobs-tui review`: {listed(found.logs)}")
    first = f"Fill in {' and '.join(blank)}. Then" if blank else "Check [scorer]. Then"
    say(f"{first} `llmobs-tui eval` scores the app as it stands.")
    say("For `llmobs-tui run`, also fill in goal, evaluators, files_to_optimize and [model].")


@click.command(epilog="Example: llmobs-tui demo my-router --data tickets.csv")
@click.argument("folder", metavar="[DIR]", default="llmobs-demo", type=click.Path(path_type=Path))
@click.option(
    "--data",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Your own tickets: a CSV file with the columns text and category.",
)
@output_options
def demo(folder: Path, data: Path | None, headless: bool, as_json: bool) -> Exit:
    """Improve a small ticket router, with no key and no account.

    Writes a real git project into DIR (default: llmobs-demo) and runs its experiment. If the
    demo is there already, runs it again as it stands. The first use downloads two small models.
    """
    check_installed()
    tickets = own_tickets(data) if data else shipped_tickets()
    if is_written(folder, tickets):
        say(f"The demo is in {folder} already, and runs again as it stands.")
    else:
        write_project(folder, tickets)
        say(f"Wrote a ticket router into {folder}. {tickets.origin}")
    experiment = open_project(folder)
    plan = plan_run(experiment)
    say(
        f"{len(plan.val):,} tickets to improve on, and {len(plan.test):,} held out for the verdict."
    )
    # The router needs this one, whatever [model] has been changed to.
    fetch_with_progress([EMBEDDER])
    fetch_for_roles(experiment.config.model, experiment.model_roles)
    run = create_run(plan)
    status = run_and_show(run, RunJob(experiment), headless=headless, as_json=as_json)
    say(f"To look through the evidence: cd {shlex.quote(str(folder))} && llmobs-tui")
    logs = shlex.quote(str(write_logs(folder).absolute()))
    say("Most teams begin a step earlier, with logs. To read and label a model-written example:")
    say(f"  llmobs-tui review {logs}")
    return status
