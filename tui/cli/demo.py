"""`llmobs-tui demo`."""

import shlex
from pathlib import Path

import click

from llmobs_tui.tui.cli.output import Exit, output_options, say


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
    from llmobs_tui.engine.jobs.demo.project import (
        is_written,
        open_project,
        own_tickets,
        shipped_tickets,
        write_project,
    )
    from llmobs_tui.engine.jobs.prepare import create_run, plan_run
    from llmobs_tui.engine.models.local.files import EMBEDDER, check_installed
    from llmobs_tui.tui.cli.download import fetch_embedded_models, fetch_with_progress
    from llmobs_tui.tui.cli.follow import run_and_show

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
    fetch_embedded_models(experiment.config)
    run = create_run(plan)
    status = run_and_show(run, headless=headless, as_json=as_json, experiment=experiment)
    say(f"To look through the evidence: cd {shlex.quote(str(folder))} && llmobs-tui")
    return status
