"""`llmobs-tui review`."""

import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.core.errors import InputError, RunFailed
from llmobs_tui.engine.core.label import disputed
from llmobs_tui.engine.core.redaction import protect_named
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.review import Grouping
from llmobs_tui.engine.review.review import Review, remember_review, save_as_log
from llmobs_tui.tui.cli.logs import (
    log_flags,
    log_options,
    model_flags,
    model_options,
    say_skips,
)
from llmobs_tui.tui.cli.output import opens_screen, output_options, print_json, print_text, say

_PATH = click.Path(path_type=Path)
_PROBLEMS_SHOWN = 10


@click.command(epilog="Example: llmobs-tui review examples/support-logs/logs.jsonl")
@click.argument("logs", nargs=-1, type=_PATH)
@click.option(
    "--labels",
    type=_PATH,
    metavar="FILE",
    help="The labels, which may be a table. Default: NAME.labels.jsonl beside the first log.",
)
@click.option("--author", metavar="NAME", help="Default: git's user.name, or else your login.")
@click.option("--seed", type=int, default=0, help="Sets the random order. Default: 0.")
@click.option(
    "--cases",
    type=_PATH,
    metavar="FILE",
    help="The JSONL file that w adds cases to. With no screen, every failure is written there.",
)
@click.option(
    "--ml-app", metavar="NAME", help="Save this app's recent traces from Datadog as LOGS."
)
@click.option("--window", default="7d", help="How far back --ml-app looks. Default: 7d.")
@click.option(
    "--count", type=click.IntRange(min=1), default=100, help="Most traces to pull. Default: 100."
)
@click.option(
    "--backend",
    type=click.Choice(["rest", "mcp", "pup"]),
    default="rest",
    help="How to reach Datadog. Default: rest.",
)
@log_flags
@model_options
@output_options
def review(logs: tuple[Path, ...], headless: bool, as_json: bool, **options: Any) -> None:
    """Read conversations and label them as pass or fail. Needs no config, git or model.

    LOGS is one or more files, or a folder, from any tool that `import` reads. With no screen, it
    prints how many are labelled, and the pass rate.
    """
    if bool(logs) == bool(options["ml_app"]):
        raise click.UsageError("Give either LOGS or --ml-app NAME.")
    protect_named(os.environ)
    opened = Review.of_logs(
        logs or [_pull(options)],
        log_options(options),
        author=options["author"],
        seed=options["seed"],
    )
    opened.cases_path = options["cases"] or opened.cases_path
    if opens_screen(headless, as_json):
        flags = model_flags(options)
        _show(opened, Grouping(opened, Path.cwd(), config=options["config"], model_flags=flags))
    else:
        opened.read()
        _print(opened, as_json, writes_cases=options["cases"] is not None)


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
    if opened.order is not None:
        _print(opened, as_json=False, writes_cases=False)
    elif opened.labels.path.exists():
        print_text(f"The labels are in {opened.labels.path}")


def _print(opened: Review, as_json: bool, *, writes_cases: bool) -> None:
    tally, labels = opened.tally(), opened.labels
    differing = [case for case in disputed(labels.rows) if case in opened.spool]
    say_skips(opened.logs.skipped)
    problems = labels.problems[:_PROBLEMS_SHOWN]
    if more := len(labels.problems) - len(problems):
        problems.append(f"And {counted(more, 'more line')} of labels, which --json lists.")
    for each in filter(None, [*opened.logs.notes, *problems, tally.unknown_in_words]):
        say(each)
    written = opened.write_cases(opened.failures(opened.spool.ids)) if writes_cases else None
    if written:
        say(str(written))
    if as_json:
        skips = [{"file": s.file, "line": s.line, "reason": s.reason} for s in opened.logs.skipped]
        about = {"disputed": differing, "skipped": skips, "label_problems": labels.problems}
        cases = {"cases": len(written.written)} if written else {}
        print_json(tally.to_json() | about | {"labels_file": str(labels.path)} | cases)
        return
    print_text(f"{tally.progress}\n{tally.rate_in_words}")
    if differing:
        print_text(f"Authors differ on {counted(len(differing), 'conversation')}.")
    if labels.path.exists():
        print_text(f"The labels are in {labels.path}")


def _pull(options: dict[str, Any]) -> Path:
    # Datadog's clients take long to import, and a review of files needs none of them.
    from llmobs_tui.engine.datadog.source import recent_conversations

    ml_app = options["ml_app"]
    asked = {name: options[name] for name in ("window", "count", "backend")}
    recent = recent_conversations(ml_app, os.environ, **asked)
    for notice in recent.notices:
        say(notice)
    if not recent.conversations:
        raise InputError(f"{ml_app} has no conversations in the last {options['window']}.")
    name = re.sub(r"[^\w-]+", "-", ml_app).strip("-")[:80] or "traces"
    path = Path(f"{name}-{datetime.now():%Y%m%d-%H%M%S}.jsonl")
    save_as_log(recent.conversations, path)
    say(f"Saved {counted(len(recent.conversations), 'conversation')} in {path}")
    return path
