"""`llmobs-tui census`."""

import math
import shlex
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.core.buckets import Census
from llmobs_tui.engine.core.config.rubrics import Rubric, read_rubric
from llmobs_tui.engine.core.score import Objective
from llmobs_tui.engine.core.values import listed, storable
from llmobs_tui.engine.data.results import read_results
from llmobs_tui.engine.evaluation.scorers.text import exact
from llmobs_tui.engine.jobs.census import (
    CensusPlan,
    Source,
    census_settings,
    check_settings,
    create_census,
    objective_for,
)
from llmobs_tui.engine.review.agreement import bucket_shares, share_in_words
from llmobs_tui.engine.review.settings import load_census_settings
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.published import census_document
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.download import fetch_for_roles
from llmobs_tui.tui.cli.follow import follow
from llmobs_tui.tui.cli.logs import (
    config_path,
    log_flags,
    log_options,
    logs_argument,
    model_flags,
    model_options,
)
from llmobs_tui.tui.cli.output import (
    Exit,
    opens_screen,
    output_options,
    print_json,
    print_text,
    say,
)
from llmobs_tui.tui.text.content import printable

_EXAMPLES = 5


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
    plan = _plan(Source(logs, options["labels"]), options)
    check_settings(plan.settings, plan.model_roles)
    fetch_for_roles(plan.settings.model, plan.model_roles)
    folder = create_census(plan, Path.cwd(), out)
    del plan  # the rows are in the folder now
    return _drive_and_print(folder, headless, as_json)


def show_census(folder: RunFolder, *, headless: bool, as_json: bool) -> Exit:
    """Does what the census in `folder` still lacks, and shows it."""
    settings = census_settings(RunView.attach(folder).state)
    fetch_for_roles(settings.model, settings.model_roles)
    return _drive_and_print(folder, headless, as_json)


def _drive_and_print(folder: RunFolder, headless: bool, as_json: bool) -> Exit:
    view = follow(folder, on_screen=opens_screen(headless, as_json))
    (_print_document if as_json else _print_buckets)(view)
    if view.state.status == "completed":
        return Exit.DONE
    say(f"The census is unfinished. {view.state.status_reason}".strip())
    say(f"Go on with: llmobs-tui resume {shlex.quote(str(folder.path))}")
    return Exit.FELL_SHORT


def _plan(source: Source, options: dict[str, Any]) -> CensusPlan:
    config = config_path(options)
    flags = model_flags(options)
    settings = load_census_settings(config, flags)
    limits = settings.census
    if options["max_described"] is not None:
        limits = limits.model_copy(update={"max_described": options["max_described"]})
    notes = [*settings.domain_notes, *map(storable, options["notes"])]
    goal = storable(options["goal"].strip()) or settings.goal
    settings = settings.model_copy(update={"census": limits, "domain_notes": notes, "goal": goal})
    rubric = Rubric(text=read_rubric(options["rubric"])) if options["rubric"] else None
    maximize, pass_at = options["direction"] == "maximize", options["pass_at"]
    if rubric and (pass_at is not None or not maximize):
        raise click.UsageError(
            "A judge passes or fails, so --rubric takes no --pass-at or --direction."
        )
    reading = log_options(options)
    file = read_results(source.logs, reading, exact)
    labels = source.read_labels()
    objective = (
        Objective(True, rubric.pass_at)
        if rubric
        else objective_for(file, labels, maximize, pass_at)
    )
    evaluators = storable(options["evaluators"]) or (rubric.text if rubric else "")
    return CensusPlan(source, file, objective, evaluators, settings, config, flags, labels, rubric)


def _counts(view: RunView) -> dict[str, int]:
    [evaluation] = view.state.evaluations.values()
    rows, census = evaluation.passes[0], view.census()
    labels = census.labels if census else {}
    known = len(rows.scores().keys() | labels.keys())
    return {"scored": rows.scored, "errors": rows.errors, "labelled": len(labels), "known": known}


def _print_document(view: RunView) -> None:
    state = view.state
    notices = [each.model_dump(include={"level", "message"}) for each in state.notices.values()]
    about = {"status": state.status, "notices": notices, "run_dir": str(view.path)}
    document, shares = census_document(view, excerpts=False), bucket_shares(view)
    for bucket in document.get("buckets", []):
        share = shares.get(bucket["key"])
        bucket["share"] = share and {"rate": share.rate, "ci95": share.ci95, "labels": share.labels}
    print_json(document | _counts(view) | about)


def _failures_in_words(view: RunView, census: Census) -> str:
    counts = _counts(view)
    kinds = " or ".join(kind for kind in ("labelled", "scored") if counts[kind])
    unknown = view.state.created.val_count - counts["known"]
    lacking = "with no label or score" if census.labels else "unscored"
    apart = f", {unknown:,} {lacking}" if unknown else ""
    return f"{census.failing_total:,} of {counts['known']:,} {kinds or 'scored'} rows fail{apart}."


def _print_buckets(view: RunView) -> None:
    if found := view.census():
        print_text(_failures_in_words(view, found))
        shares = {key: share_in_words(share) for key, share in bucket_shares(view).items()}
        sample = "; the counts cover only those" if found.is_sample and found.buckets else ""
        print_text(f"{found.coverage}{sample}.\n")
        for bucket in (each for each in found.buckets if each.count):
            more = ", …" if bucket.count > _EXAMPLES else ""
            tag = f"{bucket.tag} (not the app's fault)" if bucket.not_apps_fault else bucket.tag
            examples = ", ".join(bucket.members[:_EXAMPLES]) + more
            lines = (tag, bucket.definition, shares.get(bucket.key), examples)
            text = "\n       ".join(printable(line, one_line=True) for line in lines if line)
            print_text(f"{bucket.count:>5}  {text}\n")
        if doubted := sorted(found.doubted_references):
            ids = printable(listed(doubted), one_line=True)
            print_text(f"The describer suspects the reference of {ids}.\n")
    print_text(f"Saved in {view.path}\nOpen it with `llmobs-tui audit` and that path.")
