"""`llmobs-tui eval` and `llmobs-tui compare`."""

import os
import sys
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Table

from llmobs_tui.engine.core.config.loading import Experiment, load_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.evaluation import (
    EvaluationPlan,
    create_evaluation,
    plan_comparison,
    plan_evaluation,
)
from llmobs_tui.engine.reports import scorecard_text as text
from llmobs_tui.engine.reports.scorecard import Scorecard
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.download import fetch_for_roles
from llmobs_tui.tui.cli.follow import follow
from llmobs_tui.tui.cli.output import Command, Exit, opens_screen, output_options, print_json, say
from llmobs_tui.tui.text.content import printable, safe_text

_FILE = click.Path(dir_okay=False, path_type=Path)
_EXCERPT_CHARS = 200


def _shared_options(command: Command) -> Command:
    options = [
        click.option("--val-only", is_flag=True, help="Leave the held-out cases unopened."),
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
@_shared_options
def evaluate(
    config_path: Path,
    variants: tuple[str, ...],
    runs: int,
    val_only: bool,
    junit: Path | None,
    markdown: Path | None,
    headless: bool,
    as_json: bool,
) -> Exit:
    """Score the app as it stands, uncommitted edits included. Exits 1 on a breach of [gate]."""
    experiment = load_experiment(config_path, searches=False)
    plan = plan_evaluation(experiment, variants, passes=runs, val_only=val_only)
    view = _score(plan, [junit, markdown], on_screen=opens_screen(headless, as_json))
    return show_scorecard(view, as_json=as_json, junit=junit, markdown=markdown)


@click.command(epilog="Example: llmobs-tui compare origin/main HEAD")
@click.argument("ref_a")
@click.argument("ref_b")
@click.option(
    "--config",
    "config_path",
    default="experiment.toml",
    show_default=True,
    type=click.Path(path_type=Path),
    help="The cases, the scorer and the gate. Each commit has its own app settings.",
)
@click.option(
    "--runs", default=3, show_default=True, type=click.IntRange(1, 20), help="Passes a commit."
)
@_shared_options
def compare(
    ref_a: str,
    ref_b: str,
    config_path: Path,
    runs: int,
    val_only: bool,
    junit: Path | None,
    markdown: Path | None,
    headless: bool,
    as_json: bool,
) -> Exit:
    """Score two commits on the same cases.

    Exits 1 if REF_B is significantly worse, or breaches [gate].
    """
    experiment = load_experiment(config_path, searches=False)
    plan = plan_comparison(experiment, (ref_a, ref_b), passes=runs, val_only=val_only)
    view = _score(plan, [junit, markdown], on_screen=False)
    return show_scorecard(view, as_json=as_json, junit=junit, markdown=markdown)


def show_scorecard(
    view: RunView, *, as_json: bool, junit: Path | None = None, markdown: Path | None = None
) -> Exit:
    card = Scorecard(view)
    if as_json:
        error = {} if card.is_whole else {"error": view.state.status_reason}
        print_json(text.as_document(card) | error)
        for line in (*(each.sentence for each in card.breaches), text.conclusion(card)):
            say(line)
    else:
        _print(card)
    if view.state.status == "stopped":
        say(f"Go on with: llmobs-tui resume {view.state.created.id}")
    # Last, so that a full disk does not cost the result that was paid for.
    for path, render in ((junit, text.as_junit), (markdown, text.as_markdown)):
        if path:
            try:
                path.write_text(render(card), encoding="utf-8")
            except OSError as error:
                say(f"Failed: {path} cannot be written: {error.strerror}.")
                return Exit.FELL_SHORT
    return Exit.DONE if card.passed else Exit.FELL_SHORT


def _score(plan: EvaluationPlan, asked: list[Path | None], *, on_screen: bool) -> RunView:
    experiment, outputs = plan.experiment, [path for path in asked if path]
    _check_outputs(outputs, experiment)
    said = [counted(len(plan.cases), "case")]
    if len(plan.versions) > 1:
        said.append(counted(len(plan.versions), "commit" if plan.repo else "variant"))
    if plan.passes > 1:
        said.append(f"{plan.passes} passes")
    say(f"{', '.join(said)}; about {counted(plan.calls, 'call')}.")
    for each in plan.settings:
        fetch_for_roles(each.config.model, ["app"] if each.config.app.prompt else [])
    return follow(create_evaluation(plan, outputs), on_screen=on_screen, experiment=experiment)


def _check_outputs(outputs: list[Path], experiment: Experiment) -> None:
    config = experiment.config
    inputs = filter(None, [config.local_dataset_path, config.app.prompt, config.env_file])
    taken = {experiment.path, *((experiment.folder / name).resolve() for name in inputs)}
    for path in outputs:
        if path.resolve() in taken:
            raise InputError(f"{path} is already read or written here. Name another file.")
        taken.add(path.resolve())
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # To find out for sure, and leave it as it was.
            is_new = not os.path.lexists(path)
            path.open("a").close()
            if is_new:
                path.unlink()
        except OSError as error:
            is_in_the_way = isinstance(error, FileExistsError)
            cause = f"{error.filename} is no folder" if is_in_the_way else error.strerror
            raise InputError(f"{path} cannot be written: {cause}.") from None


def _print(card: Scorecard) -> None:
    console = Console(width=None if sys.stdout.isatty() else 160)

    def line(words: str, style: str = "") -> None:
        console.print(safe_text(words, style), soft_wrap=True)

    for heading, *rows in (
        (text.quality_table(card), *text.slice_tables(card)) if card.columns else ()
    ):
        table = Table(box=box.SIMPLE_HEAD)
        for name in heading:
            table.add_column(safe_text(name, one_line=True), overflow="fold")
        for row in rows:
            table.add_row(*(safe_text(cell, one_line=True) for cell in row))
        console.print(table)
    heading_of_worst, failures = text.worst_cases(card)
    if failures:
        line(heading_of_worst, "bold")
        for failure in failures:
            line(f"  {printable(failure.id, one_line=True)}", "bold")
            for name, value in text.failure_facts(failure):
                line(f"    {name:10}{printable(value, limit=_EXCERPT_CHARS, one_line=True)}")
        line("")
    for sentence in text.moved_cases(card) if card.columns else ():
        line(sentence)
    line(f"Every output and score: {card.view.path}")
    for warning in card.warnings:
        line(f"Warning: {warning}", "yellow")
    for breach in card.breaches:
        line(f"Breach: {breach.sentence}", "red")
    line(text.conclusion(card), "bold green" if card.passed else "bold red")
