"""`llmobs-tui audit`. It loads either a screen or the check, so that neither waits for both."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from llmobs_tui.tui.cli.output import Exit, opens_screen, output_options


@click.command(epilog="Example: llmobs-tui audit .auto_experiment/census.json --check")
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--check", is_flag=True, help="Print the findings and open no screen.")
@output_options
def audit(path: Path, check: bool, headless: bool, as_json: bool) -> Exit:
    """Open a census.json or a run folder, or check its numbers.

    PATH may be ours or the upstream skill's. It is never written to, and no model, git or account
    is needed. A check exits with 1 when it finds a contradiction.
    """
    if check or not opens_screen(headless, as_json):
        from llmobs_tui.tui.cli.report import print_audit

        return print_audit(path, as_json=as_json)
    from llmobs_tui.tui.screens.app import show_when_loaded

    show_when_loaded(path.name, "Reading the run…", partial(load_run, path))
    return Exit.DONE


def load_run(path: Path) -> Callable[[], Any]:
    from llmobs_tui.tui.screens.run import screen_of

    return screen_of(path)
