"""`llmobs-tui resume`."""

from pathlib import Path

import click

from llmobs_tui.tui.cli.output import Exit, opens_screen, output_options


@click.command(epilog="Example: llmobs-tui resume --finish")
@click.argument("run", required=False)
@click.option("--finish", is_flag=True, help="Try no more changes: go straight to the final test.")
@output_options
def resume(run: str | None, finish: bool, headless: bool, as_json: bool) -> Exit:
    """Go on with a stopped or killed run. RUN is an id or folder, and defaults to the newest.

    Budgets, limits and connections are read from experiment.toml again.
    """
    from llmobs_tui.engine.search.proposers.outside import refuse_without_screen
    from llmobs_tui.engine.store.folder import find_run
    from llmobs_tui.engine.store.settings import current_experiment
    from llmobs_tui.engine.store.view import RunView
    from llmobs_tui.tui.cli.download import fetch_embedded_models
    from llmobs_tui.tui.cli.follow import run_and_show

    folder = find_run(run, Path.cwd())
    state = RunView.attach(folder).state
    if not state.kind.calls_app:
        from llmobs_tui.tui.cli.census import show_census

        return show_census(folder, headless=headless, as_json=as_json)
    config = current_experiment(state).config
    if not (opens_screen(headless, as_json) or finish):
        refuse_without_screen(config)
    fetch_embedded_models(config)
    return run_and_show(folder, headless=headless, as_json=as_json, finish=finish)
