"""`llmobs-tui eval` and `llmobs-tui compare`."""

import re
from contextlib import suppress
from pathlib import Path

import click

from llmobs_tui.engine.core.config.loading import Experiment, load_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.outputs import check_output, files_named_in
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.app_files import add_outputs
from llmobs_tui.engine.jobs.estimates import estimate_evaluation
from llmobs_tui.engine.jobs.evaluation import (
    EvaluationPlan,
    NothingFailed,
    create_evaluation,
    plan_comparison,
    plan_evaluation,
)
from llmobs_tui.engine.jobs.side_by_side import compare_stored
from llmobs_tui.engine.reports.evaluation import ScorecardSummary
from llmobs_tui.engine.reports.junit import as_junit
from llmobs_tui.engine.reports.markdown import as_markdown
from llmobs_tui.engine.store.folder import RunFolder, find_run
from llmobs_tui.engine.store.settings import current_experiment, dump_config
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.follow import fetch_for_roles, follow, show_outcome
from llmobs_tui.tui.cli.output import Command, Exit, opens_screen, output_options, print_json, say
from llmobs_tui.tui.cli.spending import approve

_FILE = click.Path(dir_okay=False, path_type=Path)
_OUR_OUTPUT = re.compile(rb"<\?xml.*\n<testsuites|## (Passed|Not passed|Scored|Unfinished)\n")


_val_only = click.option("--val-only", is_flag=True, help="Leave the held-out cases unopened.")


def result_options(command: Command) -> Command:
    options = [
        click.option("--junit", type=_FILE, help="Write each case's result there, as JUnit XML."),
        click.option("--markdown", type=_FILE, help="Write a summary there, for a pull request."),
        output_options,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command(name="eval", epilog="Example: llmobs-tui eval --variant all")
@click.argument(
    "config_path", metavar="[CONFIG]", default="experiment.toml", type=click.Path(path_type=Path)
)
@click.option(
    "--variant", "variants", metavar="NAME", multiple=True, help="Score it too; `all` adds each."
)
@click.option(
    "--runs", default=1, show_default=True, type=click.IntRange(1, 20), help="Passes a variant."
)
@click.option("--failed", is_flag=True, help="Only what failed in the last evaluation.")
@_val_only
@result_options
def evaluate(
    config_path: Path,
    variants: tuple[str, ...],
    runs: int,
    failed: bool,
    val_only: bool,
    junit: Path | None,
    markdown: Path | None,
    headless: bool,
    as_json: bool,
) -> Exit:
    """Score the app as it stands, uncommitted edits included, beside the last evaluation.

    Exits 1 on a breach of [gate].
    """
    experiment = load_experiment(config_path, searches=False)
    try:
        plan = plan_evaluation(experiment, variants, passes=runs, val_only=val_only, failed=failed)
    except NothingFailed as nothing:
        if experiment.config.gate or junit or markdown:
            raise  # nothing has passed, and there is nothing to write
        say(nothing.message)
        if as_json:
            lists = dict.fromkeys(("breaches", "warnings", "variants"), ())
            print_json({"passed": True, "cases": 0, "previous": None} | lists)
        return Exit.DONE
    return _score(plan, junit, markdown, headless=headless, as_json=as_json)


@click.command(epilog="Example: llmobs-tui compare origin/main HEAD")
@click.argument("ref_a")
@click.argument("ref_b")
@click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    help="The cases, the scorer and the gate. Each commit has its own app settings. "
    "Default: experiment.toml, or that of the second evaluation.",
)
@click.option(
    "--runs", type=click.IntRange(1, 20), help="Passes a commit: 3, or 1 with `single_pass`."
)
@_val_only
@result_options
def compare(
    ref_a: str,
    ref_b: str,
    config_path: Path | None,
    runs: int | None,
    val_only: bool,
    junit: Path | None,
    markdown: Path | None,
    headless: bool,
    as_json: bool,
) -> Exit:
    """Score two commits on the same cases. With the ids of two evaluations, no call is made.

    Exits 1 if REF_B is significantly worse, or breaches [gate].
    """
    if stored := _stored_runs(ref_a, ref_b):
        if runs or val_only:
            raise InputError("--runs and --val-only have no effect on results that are stored.")
        state = RunView.attach(stored[1]).state
        named = [*files_named_in(state.config, Path.cwd())]
        _check_outputs([path for path in (junit, markdown) if path], named)
        path = config_path or Path(state.created.config_path or "")
        gated_by = load_experiment(path, searches=False) if config_path or path.is_file() else None
        folder = compare_stored(stored[0], stored[1], Path.cwd(), gated_by)
        return report_scores(RunView.load(folder), junit, markdown, as_json=as_json)
    experiment = load_experiment(config_path or Path("experiment.toml"), searches=False)
    passes = runs or (1 if experiment.config.single_pass else 3)
    plan = plan_comparison(experiment, (ref_a, ref_b), passes=passes, val_only=val_only)
    return _score(plan, junit, markdown, headless=headless, as_json=as_json)


def _stored_runs(*names: str) -> list[RunFolder]:
    """Empty where neither is one, and so both are commits."""
    found = {}
    for name in names:
        with suppress(InputError):
            found[name] = find_run(name, Path.cwd())
    if found and (others := [name for name in names if name not in found]):
        raise InputError(f"{others[0]} is no evaluation here. Name two of those, or two commits.")
    return [found[name] for name in names if found]


def _score(
    plan: EvaluationPlan,
    junit: Path | None,
    markdown: Path | None,
    *,
    headless: bool,
    as_json: bool,
) -> Exit:
    experiment, outputs = plan.experiment, [path for path in (junit, markdown) if path]
    _check_outputs(outputs, _inputs_of(experiment))
    said = [counted(len(plan.cases), "case")]
    if len(plan.versions) > 1:
        said.append(counted(len(plan.versions), "commit" if plan.repo else "variant"))
    if plan.passes > 1:
        said.append(f"{plan.passes} passes")
    say(f"{', '.join(said)}.")
    has_screen = opens_screen(headless, as_json)
    approve(estimate_evaluation(plan), asks=has_screen)
    for each in plan.settings:
        fetch_for_roles(each.config.model, ["app"] if each.config.app.prompt else [])
    view = follow(
        create_evaluation(plan, outputs), plan.job, on_screen=has_screen and not plan.repo
    )
    return report_scores(view, junit, markdown, as_json=as_json)


def report_scores(
    view: RunView, junit: Path | None, markdown: Path | None, *, as_json: bool
) -> Exit:
    status = show_outcome(view, as_json=as_json)
    # Last, so that a full disk does not cost the result that was paid for.
    for path, render in ((junit, as_junit), (markdown, _as_markdown)):
        try:
            if path:
                path.write_text(render(view), encoding="utf-8")
        except OSError as error:
            say(f"Failed: {path} cannot be written: {error.strerror}.")
            return Exit.FELL_SHORT
    return status


def _as_markdown(view: RunView) -> str:
    return as_markdown(ScorecardSummary(view).document)


def prepare_to_resume(view: RunView, outputs: list[Path]) -> None:
    """Checks the files that a resumed evaluation is to write."""
    if not view.state.has_scorecard:
        raise InputError(
            "--junit and --markdown are for an evaluation or a comparison. "
            "`llmobs-tui report` writes the result of any other."
        )
    experiment = current_experiment(view.state)
    _check_outputs(outputs, _inputs_of(experiment))
    add_outputs(view.own_folder, experiment.folder, outputs)


def _inputs_of(experiment: Experiment) -> list[Path]:
    named = files_named_in(dump_config(experiment.config), experiment.folder)
    return [experiment.path, *named, *(experiment.folder / name for name in experiment.data_files)]


def _check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InputError(f"--junit and --markdown both name {outputs[0]}. Name another file.")
    for path in outputs:
        with suppress(OSError):  # the check says what is in the way
            path.parent.mkdir(parents=True, exist_ok=True)
        check_output(path, inputs, _is_earlier_output)


def _is_earlier_output(path: Path) -> bool:
    with path.open("rb") as file:
        return _OUR_OUTPUT.match(file.read(200)) is not None
