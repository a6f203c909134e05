"""`doctor`, `run`, `resume` and `apply`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from llmobs_tui.engine.core.config.loading import Experiment, load_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.estimates import estimate_rest
from llmobs_tui.engine.jobs.job import apply_winner, job_of
from llmobs_tui.engine.jobs.memory import Memory
from llmobs_tui.engine.jobs.planning import diagnose
from llmobs_tui.engine.jobs.prepare import create_run, plan_run
from llmobs_tui.engine.jobs.run import RunJob
from llmobs_tui.engine.reports.wording import estimated_cost
from llmobs_tui.engine.search.proposers.outside import refuse_without_screen
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.evaluate import prepare_to_resume, report_scores, result_options
from llmobs_tui.tui.cli.follow import fetch_for_roles, fetch_with_progress, follow, run_and_show
from llmobs_tui.tui.cli.output import (
    Exit,
    opens_screen,
    output_options,
    print_json,
    print_text,
    say,
)
from llmobs_tui.tui.cli.spending import approve

_config_argument = click.argument(
    "config_path", metavar="[CONFIG]", default="experiment.toml", type=click.Path(path_type=Path)
)


@click.command(epilog="Example: llmobs-tui doctor")
@_config_argument
@output_options
def doctor(config_path: Path, headless: bool, as_json: bool) -> Exit:
    """Check config, data, app, model and Datadog access, and say what a run or `eval` will cost.

    It runs one case or conversation end to end, and makes one small call to each service.
    """
    experiment, asks = _load_for_doctor(config_path), opens_screen(headless, as_json)
    fetch_for_roles(experiment.config.model, experiment.model_roles)
    found = diagnose(experiment, partial(approve, asks=asks, subject="This check"))
    estimate = found.estimate
    if as_json:
        print_json(
            {
                "ok": found.ok,
                "checks": [check.model_dump() for check in found.checks],
                "estimate": estimate
                and {
                    "calls": estimate.total,
                    "by_role": estimate.by_role,
                    "usd": estimate.usd,
                    "usd_by_role": estimate.usd_by_role,
                },
                "calls_made": found.calls_made,
            }
        )
    else:
        for check in found.checks:
            message = check.message.replace("\n", "\n" + " " * 18)
            print_text(f"{check.level:8}{check.name:10}{message}")
        if estimate:
            work = "A run of every iteration" if experiment.searches else "An evaluation"
            print_text(
                f"\n{work} will make {estimate}. Cost: {estimated_cost(estimate)}.\n"
                f"Retries add to that. This check made {counted(found.calls_made, 'call')}."
            )
    return Exit.DONE if found.ok else Exit.FELL_SHORT


def _load_for_doctor(path: Path) -> Experiment:
    """A config with no goal or no files to change is one for `eval`."""
    try:
        return load_experiment(path)
    except InputError as for_a_run:
        experiment = load_experiment(path, searches=False)
        if experiment.config.goal and experiment.config.files_to_optimize:
            raise
        say(f"This is checked for `eval` alone. For a run: {for_a_run.message}")
        return experiment


@click.command(epilog="Example: llmobs-tui run evals/experiment.toml --headless")
@_config_argument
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
        f"{counted(len(plan.files), 'file')} to optimize."
    )
    over = next((each for each in plan.notices if each.key == "estimate"), None)
    if on_screen and over:
        say(over.message)
    approve(plan.estimate, asks=on_screen, subject="A run of every iteration")
    if on_screen and over and not plan.estimate.is_paid:
        click.confirm("Start anyway?", abort=True, err=True)
    experiment = plan.experiment
    fetch_for_roles(experiment.config.model, experiment.model_roles)
    folder = create_run(plan)
    # The driver reads the cases from the run folder, and two copies of a large set add up.
    del plan
    return run_and_show(folder, RunJob(experiment), headless=headless, as_json=as_json)


@click.command(epilog="Example: llmobs-tui resume --finish")
@click.argument("run", required=False)
@click.option("--finish", is_flag=True, help="Try no more changes: go straight to the final test.")
@result_options
def resume(
    run: str | None,
    finish: bool,
    junit: Path | None,
    markdown: Path | None,
    headless: bool,
    as_json: bool,
) -> Exit:
    """Go on with a run, census or evaluation that was stopped or killed.

    RUN is an id or folder, and defaults to the newest. Budgets, limits and connections are read
    from experiment.toml again. --junit and --markdown are for an evaluation or a comparison.
    """
    view = RunView.load(find_run(run, Path.cwd(), of_any_kind=True))
    job, has_screen = job_of(view), opens_screen(headless, as_json)
    if finish and not view.state.searches:
        raise InputError(
            f"--finish ends a search, and this {job.noun} has none. Resume it without."
        )
    if outputs := [path for path in (junit, markdown) if path]:
        prepare_to_resume(view, outputs)
    for warning in job.check_resume(view.state, has_screen=has_screen, finish=finish):
        say(warning)
    approve(estimate_rest(view, finish=finish), asks=has_screen, subject="The rest")
    fetch_with_progress(job.downloads(view.state))
    view = follow(view.own_folder, job, on_screen=has_screen, finish=finish)
    return report_scores(view, junit, markdown, as_json=as_json)


@click.command(epilog="Example: llmobs-tui apply && git diff")
@click.argument("run", required=False)
@output_options
def apply(run: str | None, headless: bool, as_json: bool) -> None:
    """Bring a run's winning change into your working tree.

    RUN is a run id or folder, and defaults to this folder's newest run. Nothing is staged or
    committed, and on a conflict with your own edits no file is touched.
    """
    view = RunView.load(find_run(run, Path.cwd()))
    winner = job_of(view).winner(view, Path.cwd())
    name, files = winner.run_id, apply_winner(view, winner)
    if winner.warning:
        say(winner.warning)
    if as_json:
        commits = {"start_sha": winner.start_sha, "best_sha": winner.best_sha}
        print_json({"run_id": name, "verdict": winner.verdict, **commits, "files": files})
    else:
        print_text(f"Applied run {name} to {counted(len(files), 'file')} in {winner.root}:")
        print_text("\n".join(f"  {file}" for file in files))
        print_text("Nothing is staged or committed. Review it with `git status` and `git diff`.")
