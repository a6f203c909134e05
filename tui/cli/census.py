"""`census` and `judge`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.outputs import check_output
from llmobs_tui.engine.jobs.census import create_census, plan_census
from llmobs_tui.engine.jobs.earlier import LAST
from llmobs_tui.engine.jobs.judge import create_check, plan_judge, read_task
from llmobs_tui.engine.jobs.reporting import check_report_path, save_report
from llmobs_tui.engine.jobs.rubric_run import RubricJob, create_rubric_run
from llmobs_tui.engine.reports.iterations import has_winner
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.flags import (
    Section,
    Sectioned,
    config_path,
    datadog_options,
    log_flags,
    log_options,
    logs_argument,
    logs_or_traces,
    model_flags,
    model_options,
)
from llmobs_tui.tui.cli.follow import fetch_for_roles, follow, run_and_show, show_outcome
from llmobs_tui.tui.cli.output import Exit, opens_screen, output_options, say
from llmobs_tui.tui.cli.spending import approve_new


def _finite(_: click.Context, __: click.Parameter, number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise click.BadParameter("it must be a finite number.")
    return number


_PATH = click.Path(path_type=Path)
_ITERATIONS = 5


@click.command(cls=Sectioned, epilog="Example: llmobs-tui census logs.jsonl --model NAME")
@click.argument("logs", nargs=-1, type=_PATH)
@click.option(
    "--rubric",
    type=_PATH,
    metavar="FILE",
    help="What passes and what fails, in words. A judge then scores what has no label.",
)
@click.option(
    "--from",
    "after",
    metavar="CENSUS",
    help="Go on with the buckets, notes, judge and periods of this census or run. "
    f'"{LAST}" is the newest census here.',
)
@click.option("--by", metavar="day|week|COLUMN", help="Cut the logs into periods, for a trend.")
@output_options
@model_options
@Section("For a nightly job")
@click.option(
    "--fail-if-worse", is_flag=True, help="Exit with 1 if a bucket is new, returned or grew."
)
@click.option("--markdown", type=_PATH, metavar="FILE", help="Write a summary there.")
@click.option("-o", "--out", type=_PATH, metavar="DIR", help="A new folder for the census.")
@Section("What counts as a failure")
@click.option(
    "--labels", type=_PATH, metavar="FILE", help="Default: NAME.labels.jsonl beside each log."
)
@click.option(
    "--pass-at", type=float, callback=_finite, help="A worse score is a failure. Default: 1."
)
@click.option(
    "--direction",
    type=click.Choice(["maximize", "minimize"], case_sensitive=False),
    metavar="WAY",
    help="minimize, where a lower score is better. Default: maximize.",
)
@Section("Describing")
@click.option("--goal", default="", help="What the app is for. Default: the config's goal.")
@click.option("--evaluators", default="", help="How a case was scored, for rows with no reference.")
@click.option("--note", "notes", multiple=True, help="A domain note. May be given several times.")
@click.option(
    "--max-described",
    type=click.IntRange(min=0),
    metavar="N",
    help="Most failures to describe in each period. Default: 200.",
)
@datadog_options(count=1_000)
@log_flags
def census(
    logs: Sequence[Path], out: Path | None, headless: bool, as_json: bool, **options: Any
) -> Exit:
    """Sort the failures in logs into buckets, and follow those over time.

    LOGS are files or folders, in any format that `import` reads. Failures are known by the logs'
    own scores, by your labels, which beat those, or by a judge.
    """
    markdown, direction = options["markdown"], options["direction"]
    if options["fail_if_worse"] and not (options["after"] or options["by"]):
        raise click.UsageError("--fail-if-worse needs periods to compare. Add --from or --by.")
    if markdown:
        named = (options["rubric"], options["labels"], config_path(options))
        check_report_path(markdown, [*logs, *filter(None, named)])
    logs, notices = logs_or_traces(logs, options)
    plan = plan_census(
        logs,
        log_options(options),
        config_path=config_path(options),
        model_flags=model_flags(options),
        rubric_path=options["rubric"],
        maximize=direction and direction == "maximize",
        pass_at=options["pass_at"],
        goal=options["goal"],
        evaluators=options["evaluators"],
        notes=options["notes"],
        max_described=options["max_described"],
        after=options["after"],
        by=options["by"],
        fail_if_worse=options["fail_if_worse"],
        output=out,
    )
    plan = replace(plan, notices=[*notices, *plan.notices])
    fetch_for_roles(plan.settings.model, plan.model_roles)
    folder = create_census(plan, Path.cwd(), out)
    del plan  # the rows are in the folder now
    approve_new(folder, asks=opens_screen(headless, as_json))
    status = run_and_show(folder, headless=headless, as_json=as_json)
    if markdown:
        save_report(folder.path, markdown, "md")
    return status


@click.command(
    cls=Sectioned, epilog="Example: llmobs-tui judge logs.jsonl --rubric rubric.md --model NAME"
)
@logs_argument
@click.option("--rubric", type=_PATH, required=True, metavar="FILE", help="The criteria, in words.")
@click.option(
    "--max-unlabelled",
    type=click.IntRange(min=0),
    metavar="N",
    help="Judge only a random N of the conversations with no label. Default: all.",
)
@output_options
@model_options
@Section("Improving the rubric")
@click.option("--improve", is_flag=True, help="Rewrite the rubric until it agrees with the labels.")
@click.option(
    "--iterations", type=click.IntRange(1, 50), metavar="N", help="The most rewrites. Default: 5."
)
@click.option("-o", "--out", type=_PATH, metavar="FILE", help="A new file for the improved rubric.")
@Section("Labels and verdicts")
@click.option(
    "--labels",
    type=_PATH,
    metavar="FILE",
    help="Default: NAME.labels.jsonl beside the rubric if there is one, else beside each log.",
)
@click.option("--author", metavar="NAME", help="Who corrects labels. Default: git's user.name.")
@click.option(
    "--examples",
    type=click.IntRange(0, 20),
    default=0,
    metavar="N",
    help="Show the judge this many labelled conversations, which it is then not measured on.",
)
@click.option(
    "--yes-no/--graded",
    default=None,
    help="The judge says pass or fail, which is the default, or scores from 0 to 1.",
)
@click.option(
    "--pass-at", type=float, help="A lower score is a failure. Implies --graded. Default: 1."
)
@log_flags
def judge(logs: tuple[Path, ...], headless: bool, as_json: bool, **options: Any) -> Exit:
    """Check a judge against your labels, or improve its rubric. Needs no git.

    It shows where the two disagree, and the pass rate corrected for the judge's errors.
    Judgements are stored, so calling it again costs nothing. On new logs it keeps the error rates
    of its last check. With --score, the logs' own scores serve as labels.
    """
    _check_flags(options)
    task = read_task(
        logs,
        options["rubric"],
        options["labels"],
        is_graded=options["yes_no"] is False,
        pass_at=options["pass_at"],
        max_unlabelled=options["max_unlabelled"],
    )
    if task.labels and not options["labels"]:
        say(f"The labels are the rubric's own, in {task.labels}")
    plan = plan_judge(
        task,
        log_options(options),
        config_path=config_path(options),
        model_flags=model_flags(options),
        examples=options["examples"],
    )
    if options["improve"]:
        folder = create_rubric_run(plan, Path.cwd(), options["iterations"] or _ITERATIONS)
        approve_new(folder, asks=opens_screen(headless, as_json))
        fetch_for_roles(plan.settings.model, plan.settings.model_roles)
        view = follow(folder, on_screen=opens_screen(headless, as_json))
        status = show_outcome(view, as_json=as_json)
        _write_winner(view, options["out"])
        return status
    folder = create_check(plan, Path.cwd())
    del plan  # the conversations are in the folder now
    approve_new(folder, asks=opens_screen(headless, as_json))
    return run_and_show(folder, headless=headless, as_json=as_json, author=options["author"])


def _check_flags(options: dict[str, Any]) -> None:
    pass_at, out = options["pass_at"], options["out"]
    if pass_at is not None and options["yes_no"]:
        raise click.UsageError("--pass-at has no effect with --yes-no.")
    if pass_at is not None and not 0 < pass_at <= 1:
        raise click.UsageError("--pass-at must be above 0 and at most 1, as a judge's scores are.")
    for name in ("max_unlabelled",) if options["improve"] else ("out", "iterations"):
        if options[name] is not None:
            way = "with" if options["improve"] else "without"
            raise click.UsageError(f"--{name.replace('_', '-')} has no effect {way} --improve.")
    if out and out.exists():
        raise InputError(
            f"--out {out} must be a new file. To replace the rubric itself, use "
            "`llmobs-tui apply` after the run."
        )
    if out:
        check_output(out)


def _write_winner(view: RunView, out: Path | None) -> None:
    if has_winner(view.state):
        best = RubricJob().winner(view, Path.cwd())
        if out:
            best.write(out)
            say(f"Wrote the new rubric to {out}")
        if best.warning:
            say(best.warning)
    elif out:
        say(f"{out} is not written, since there is no better rubric.")
