"""`llmobs-tui census`."""

import math
import shlex
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.base.values import storable
from llmobs_tui.engine.config.census_settings import load_census_settings
from llmobs_tui.engine.config.loading import CONFIG_NAME
from llmobs_tui.engine.importers.results_file import read_results
from llmobs_tui.engine.jobs.census import (
    CensusPlan,
    check_plan,
    create_census,
    current_settings,
    objective_for,
)
from llmobs_tui.engine.store.census_file import census_document
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.download import fetch_for_roles
from llmobs_tui.tui.cli.follow import follow
from llmobs_tui.tui.cli.output import (
    Command,
    Exit,
    opens_screen,
    output_options,
    print_json,
    print_text,
    say,
)
from llmobs_tui.tui.text.printable import printable

_COLUMNS = {
    "id": "the case's id",
    "input": "the input",
    "expected": "the reference",
    "output": "the app's output",
    "score": "the score; without one, output and reference are compared exactly",
    "justification": "the reason for the score",
    "trace": "the app's trace",
}
_MODEL_KEYS = ("provider", "name", "base_url", "api_key_env")
_EXAMPLES = 5


def _column_options(command: Command) -> Command:
    for part, holds in reversed(_COLUMNS.items()):
        command = click.option(f"--{part}", metavar="COLUMN", help=f"Holds {holds}.")(command)
    return command


def _finite(_: click.Context, __: click.Parameter, number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise click.BadParameter("it must be a finite number.")
    return number


@click.command(epilog="Example: llmobs-tui census results.jsonl --score grade --provider local")
@click.argument("file", type=click.Path(path_type=Path))
@_column_options
@click.option("--sheet", metavar="NAME", help="The workbook's sheet, where several fit.")
@click.option("--key", metavar="PATH", help="The JSON key that holds the rows, where several fit.")
@click.option(
    "--pass-at", type=float, callback=_finite, help="A worse score is a failure. Default: 1."
)
@click.option(
    "--direction",
    type=click.Choice(["maximize", "minimize"], case_sensitive=False),
    default="maximize",
    help="Whether a higher or a lower score is better. Default: maximize.",
)
@click.option("--evaluators", default="", help="How a case was scored, for rows with no reference.")
@click.option("--note", "notes", multiple=True, help="A domain note. May be given several times.")
@click.option(
    "--max-described", type=click.IntRange(min=0), help="Most failures to describe. Default: 200."
)
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Gives [model], [census] and domain_notes. Default: ./experiment.toml, if there is one.",
)
@click.option(
    "--provider",
    type=click.Choice(["openai", "anthropic", "local"], case_sensitive=False),
    help="openai is any compatible server, and local the embedded model.",
)
@click.option("--model", "name", metavar="NAME", help="The model that describes and groups.")
@click.option("--base-url", metavar="URL", help="Its server, where that is not the provider's.")
@click.option("--api-key-env", metavar="NAME", help="The variable that holds its key.")
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A new folder for the census. Default: one in .auto_experiment/censuses.",
)
@output_options
def census(file: Path, out: Path | None, headless: bool, as_json: bool, **options: Any) -> Exit:
    """Describe and group the failures in a results file from any tool. Changes no code.

    FILE is JSONL, JSON, CSV, TSV or .xlsx. Columns with usual names are found without flags, and
    a COLUMN may be a dotted path.
    """
    plan = _plan(file, options)
    check_plan(plan)
    fetch_for_roles(plan.settings.model, plan.settings.model_roles)
    folder = create_census(plan, Path.cwd(), out)
    del plan  # the rows are in the folder now
    return show_census(folder, headless=headless, as_json=as_json)


def show_census(folder: RunFolder, *, headless: bool, as_json: bool) -> Exit:
    """Does what the census in `folder` still lacks, and shows it."""
    settings = current_settings(RunView.attach(folder).state)
    fetch_for_roles(settings.model, settings.model_roles)
    view = follow(folder, on_screen=opens_screen(headless, as_json))
    (_print_document if as_json else _print_buckets)(view)
    if view.state.status == "completed":
        return Exit.DONE
    say(f"The census is unfinished. {view.state.status_reason}".strip())
    say(f"Go on with: llmobs-tui resume {shlex.quote(str(folder.path))}")
    return Exit.FELL_SHORT


def _plan(path: Path, options: dict[str, Any]) -> CensusPlan:
    config = options["config"] or (Path(CONFIG_NAME) if Path(CONFIG_NAME).is_file() else None)
    model_flags = {key: options[key] for key in _MODEL_KEYS if options[key] is not None}
    settings = load_census_settings(config, model_flags)
    limits = settings.census
    if options["max_described"] is not None:
        limits = limits.model_copy(update={"max_described": options["max_described"]})
    notes = [*settings.domain_notes, *map(storable, options["notes"])]
    settings = settings.model_copy(update={"census": limits, "domain_notes": notes})
    named = {part: options[part] for part in _COLUMNS if options[part]}
    file = read_results(path, named, sheet=options["sheet"], key=options["key"])
    objective = objective_for(file, options["direction"] == "maximize", options["pass_at"])
    return CensusPlan(
        file, objective, storable(options["evaluators"]), settings, config, model_flags
    )


def _counts(view: RunView) -> dict[str, int]:
    [evaluation] = view.state.evaluations.values()
    return {"scored": evaluation.passes[0].scored, "errors": evaluation.passes[0].errors}


def _print_document(view: RunView) -> None:
    state = view.state
    notices = [each.model_dump(include={"level", "message"}) for each in state.notices.values()]
    about = {"status": state.status, "notices": notices, "run_dir": str(view.path)}
    print_json(census_document(view, excerpts=False) | _counts(view) | about)


def _print_buckets(view: RunView) -> None:
    if found := view.census():
        counts = _counts(view)
        apart = f", {counts['errors']:,} unscored" if counts["errors"] else ""
        print_text(f"{found.failing_total:,} of {counts['scored']:,} scored rows fail{apart}.")
        sample = "; the counts cover only those" if found.is_sample and found.buckets else ""
        print_text(f"{found.coverage}{sample}.\n")
        for bucket in (each for each in found.buckets if each.count):
            more = ", …" if bucket.count > _EXAMPLES else ""
            lines = (bucket.tag, bucket.definition, ", ".join(bucket.members[:_EXAMPLES]) + more)
            text = "\n       ".join(printable(line, one_line=True) for line in lines if line)
            print_text(f"{bucket.count:>5}  {text}\n")
    print_text(f"Saved in {view.path}\nOpen it with `llmobs-tui audit` and that path.")
