"""`llmobs-tui review`."""

from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.core.errors import RunFailed
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.grouping import Grouping
from llmobs_tui.engine.reports.labels import review_json, review_summary
from llmobs_tui.engine.review.review import Review, remember_review
from llmobs_tui.tui.cli.flags import (
    Section,
    Sectioned,
    datadog_options,
    log_flags,
    log_options,
    logs_or_traces,
    model_flags,
    model_options,
)
from llmobs_tui.tui.cli.logs import say_skips
from llmobs_tui.tui.cli.output import opens_screen, output_options, print_document, print_json, say

_PATH = click.Path(path_type=Path)
_PROBLEMS_SHOWN = 10


@click.command(cls=Sectioned, epilog="Example: llmobs-tui review logs.jsonl")
@click.argument("logs", nargs=-1, type=_PATH)
@click.option(
    "--cases",
    type=_PATH,
    metavar="FILE",
    help="The JSONL file that w adds cases to. With no screen, every failure is written there.",
)
@click.option("--passes", is_flag=True, help="With no screen, --cases gets the passes too.")
@output_options
@Section("Labels")
@click.option(
    "--labels",
    type=_PATH,
    metavar="FILE",
    help="May be a table. Default: NAME.labels.jsonl beside each log.",
)
@click.option("--author", metavar="NAME", help="Default: git's user.name, or else your login.")
@click.option("--seed", type=int, default=0, metavar="N", help="Sets the random order. Default: 0.")
@model_options
@datadog_options(count=100)
@log_flags
def review(logs: tuple[Path, ...], headless: bool, as_json: bool, **options: Any) -> None:
    """Read conversations and label them as pass or fail. Needs no config, git or model.

    LOGS is one or more files, or a folder, from any tool that `import` reads. With no screen, it
    prints how many are labelled, and the pass rate. A model is called only to group failures.
    """
    if options["passes"] and (not options["cases"] or opens_screen(headless, as_json)):
        raise click.UsageError("--passes needs --cases and --headless. On the screen, press W.")
    paths, _ = logs_or_traces(logs, options)
    opened = Review(paths, log_options(options), author=options["author"], seed=options["seed"])
    if options["cases"]:
        opened.cases_path = options["cases"]
        opened.check_cases_path()
    if opens_screen(headless, as_json):
        flags = model_flags(options)
        _show(opened, Grouping(opened, Path.cwd(), config=options["config"], model_flags=flags))
    else:
        opened.read()
    if opened.order is not None:
        _say_problems(opened)
    cases = {}
    if options["cases"] and not opens_screen(headless, as_json):
        written = opened.write_cases(opened.labelled(opened.spool.ids, passes=options["passes"]))
        say(str(written))
        cases = {"cases": len(written.written)}
    if as_json:
        print_json(review_json(opened) | cases)
    else:
        print_document(review_summary(opened))


def _show(opened: Review, grouping: Grouping) -> None:
    # Textual takes long to import, and a command with no screen should not wait for it.
    from llmobs_tui.tui.screens.app import LlmobsApp
    from llmobs_tui.tui.screens.review import ReviewScreen

    opened.start()
    app = LlmobsApp(lambda: ReviewScreen(opened, grouping))
    app.run()
    remember_review(opened, Path.cwd())
    if app.return_code:
        raise RunFailed(f"The screen failed. Every label so far is in {opened.labels.path}")
    if opened.failure:
        raise opened.failure


def _say_problems(opened: Review) -> None:
    say_skips(opened.logs.skipped)
    problems = opened.labels.problems[:_PROBLEMS_SHOWN]
    if more := len(opened.labels.problems) - len(problems):
        problems.append(f"And {counted(more, 'more line')} of labels, which --json lists.")
    for each in [*opened.logs.notes, *problems, *opened.labels.warnings()]:
        say(each)
