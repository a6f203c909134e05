"""`llmobs-tui resume`."""

from pathlib import Path

import click

from llmobs_tui.engine.jobs.run import known_job
from llmobs_tui.engine.search.proposers.outside import refuse_without_screen
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.settings import current_experiment
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.census import show_census
from llmobs_tui.tui.cli.download import fetch_embedded_models, fetch_for_roles, fetch_with_progress
from llmobs_tui.tui.cli.evaluate import show_scorecard
from llmobs_tui.tui.cli.follow import follow, run_and_show
from llmobs_tui.tui.cli.judge import show_check, show_rubric_run
from llmobs_tui.tui.cli.output import Exit, opens_screen, output_options, say


@click.command(epilog="Example: llmobs-tui resume --finish")
@click.argument("run", required=False)
@click.option("--finish", is_flag=True, help="Try no more changes: go straight to the final test.")
@output_options
def resume(run: str | None, finish: bool, headless: bool, as_json: bool) -> Exit:
    """Go on with a run, census or evaluation that was stopped or killed.

    RUN is an id or folder, and defaults to the newest. Budgets, limits and connections are read
    from experiment.toml again.
    """
    folder = find_run(run, Path.cwd(), of_any_kind=True)
    state = RunView.load(folder).state
    if job := known_job(folder):
        has_screen = opens_screen(headless, as_json)
        for warning in job.check_resume(state, has_screen=has_screen, finish=finish):
            say(warning)
        fetch_with_progress(job.downloads(state))
        return run_and_show(folder, headless=headless, as_json=as_json, finish=finish)
    if state.kind.checks_judge:
        return show_check(folder, headless=headless, as_json=as_json)
    if state.kind.has_rubric_as_app:
        return show_rubric_run(folder, headless=headless, as_json=as_json, finish=finish)
    if not state.calls_app:
        return show_census(folder, headless=headless, as_json=as_json)
    experiment = current_experiment(state)
    config = experiment.config
    if state.has_scorecard:
        fetch_for_roles(config.model, experiment.model_roles)
        on_screen = opens_screen(headless, as_json)
        return show_scorecard(follow(folder, on_screen=on_screen), as_json=as_json)
    if state.final and config.max_iterations > (state.max_iterations or 0):
        say(
            "This run has its verdict, so a higher max_iterations does not reopen it. To go on "
            f"from what it learned: llmobs-tui run --from {state.created.id}"
        )
    if not (opens_screen(headless, as_json) or finish):
        refuse_without_screen(config)
    fetch_embedded_models(config)
    return run_and_show(folder, headless=headless, as_json=as_json, finish=finish)
