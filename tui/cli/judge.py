"""`llmobs-tui judge`."""

import shlex
from pathlib import Path
from typing import Any

import click

from llmobs_tui.engine.core.config.rubrics import JudgeTask, Rubric, read_rubric
from llmobs_tui.engine.core.errors import InputError, RunFailed
from llmobs_tui.engine.core.values import shorten, storable
from llmobs_tui.engine.jobs.apply import BestRubric
from llmobs_tui.engine.jobs.judge import create_check, judge_settings, plan_judge
from llmobs_tui.engine.jobs.rubric_run import create_rubric_run
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.iterations import has_winner
from llmobs_tui.engine.reports.wording import spending_of
from llmobs_tui.engine.review.judge import JudgeCheck, labels_of, rate_in_words, task_of
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.labels import labels_path
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.download import fetch_for_roles
from llmobs_tui.tui.cli.follow import follow, show_outcome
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

_PATH = click.Path(path_type=Path)
_ITERATIONS = 5
_DISAGREEMENTS_SHOWN = 5


@click.command(epilog="Example: llmobs-tui judge logs.jsonl --rubric rubric.md --model NAME")
@logs_argument
@click.option("--rubric", type=_PATH, required=True, metavar="FILE", help="The criteria, in words.")
@click.option(
    "--labels",
    type=_PATH,
    metavar="FILE",
    help="Default: NAME.labels.jsonl beside the rubric if there is one, else beside the first log.",
)
@click.option(
    "--yes-no/--graded",
    default=None,
    help="The judge says pass or fail, which is the default, or scores from 0 to 1.",
)
@click.option(
    "--pass-at", type=float, help="A lower score is a failure. Implies --graded. Default: 1."
)
@click.option(
    "--examples",
    type=click.IntRange(0, 20),
    default=0,
    help="Show the judge this many labelled conversations, which it is then not measured on.",
)
@click.option(
    "--max-unlabelled",
    type=click.IntRange(min=0),
    metavar="N",
    help="Judge only a random N of the conversations with no label. Default: all.",
)
@click.option("--author", metavar="NAME", help="Who corrects labels. Default: git's user.name.")
@click.option("--improve", is_flag=True, help="Rewrite the rubric until it agrees with the labels.")
@click.option(
    "--iterations", type=click.IntRange(1, 50), help="The most changes to try. Default: 5."
)
@click.option("-o", "--out", type=_PATH, metavar="FILE", help="A new file for the improved rubric.")
@model_options
@log_flags
@output_options
def judge(logs: tuple[Path, ...], headless: bool, as_json: bool, **options: Any) -> Exit:
    """Check a judge against your labels, or improve its rubric. Needs no git.

    It shows where the two disagree, and the pass rate corrected for the judge's errors.
    Judgements are stored, so calling it again costs nothing.
    """
    _check_flags(options)
    if options["labels"] is None and (own := labels_path(options["rubric"])).is_file():
        options["labels"] = own
        say(f"The labels are the rubric's own, in {own}")
    plan = plan_judge(
        _task(logs, options),
        log_options(options),
        config_path=config_path(options),
        model_flags=model_flags(options),
        examples=options["examples"],
    )
    if options["improve"]:
        folder = create_rubric_run(plan, Path.cwd(), options["iterations"] or _ITERATIONS)
        return show_rubric_run(folder, headless=headless, as_json=as_json, out=options["out"])
    folder = create_check(plan, Path.cwd())
    del plan  # the conversations are in the folder now
    return show_check(folder, headless=headless, as_json=as_json, author=options["author"])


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
    if out and (out.exists() or not out.parent.is_dir()):
        raise InputError(
            f"--out {out} must be a new file in a folder that exists. To replace the rubric "
            "itself, use `llmobs-tui apply` after the run."
        )


def _task(logs: tuple[Path, ...], options: dict[str, Any]) -> JudgeTask:
    rubric, labels, pass_at = options["rubric"], options["labels"], options["pass_at"]
    yes_no = pass_at is None and options["yes_no"] is not False
    return JudgeTask(
        rubric=Rubric(text=read_rubric(rubric), yes_no=yes_no, pass_at=pass_at or 1.0),
        rubric_path=storable(str(rubric.absolute())),
        logs=[storable(str(log.absolute())) for log in logs],
        labels=labels and storable(str(labels.absolute())),
        max_unlabelled=options["max_unlabelled"],
    )


def show_rubric_run(
    folder: RunFolder,
    *,
    headless: bool,
    as_json: bool,
    finish: bool = False,
    out: Path | None = None,
) -> Exit:
    settings = judge_settings(RunView.attach(folder).state)
    fetch_for_roles(settings.model, settings.model_roles)
    view = follow(folder, on_screen=opens_screen(headless, as_json), finish=finish)
    status = show_outcome(view, as_json=as_json)
    if not has_winner(view.state):
        if out:
            say(f"{out} is not written, since there is no better rubric.")
        return status
    best = BestRubric.of(view)
    if out:
        best.write(out)
    say(f"The new rubric is {out or best.path}")
    if best.warning:
        say(best.warning)
    return status


def show_check(
    folder: RunFolder, *, headless: bool, as_json: bool, author: str | None = None
) -> Exit:
    """Judges what the check in `folder` still lacks, and shows it."""
    if opens_screen(headless, as_json):
        _show(folder, author)
        view = RunView.load(folder)
    else:
        view = follow(folder, on_screen=False)
    state, check = view.state, JudgeCheck(view, labels_of(task_of(view.state)))
    if as_json:
        about = {"status": state.status, "calls": state.calls, "run_dir": str(view.path)}
        print_json(check.to_json() | about)
    else:
        _print(check)
    if state.status == "completed":
        return Exit.DONE
    say(f"The judging is unfinished. {state.status_reason}".strip())
    say(f"Go on with: llmobs-tui resume {shlex.quote(state.created.id)}")
    return Exit.FELL_SHORT


def _show(folder: RunFolder, author: str | None) -> None:
    # Textual takes long to import, and a command with no screen should not wait for it.
    from llmobs_tui.tui.screens.app import LlmobsApp
    from llmobs_tui.tui.screens.judge import JudgeScreen

    session = RunSession(RunView.attach(folder))
    app = LlmobsApp(lambda: JudgeScreen(session, drive=True, author=author))
    app.run()
    if app.return_code:
        raise RunFailed("The screen failed. Every judgement and label so far is stored.")


def _print(check: JudgeCheck) -> None:
    table, state = check.confusion, check.view.state
    lines = [
        f"{'':15}{'Judge passes':>14}{'Judge fails':>14}   Agrees on",
        f"Labelled pass  {len(table.both_pass):>14,}{len(table.false_fails):>14,}   "
        + rate_in_words(table.tpr),
        f"Labelled fail  {len(table.false_passes):>14,}{len(table.both_fail):>14,}   "
        + rate_in_words(table.tnr),
        "",
        f"Kappa          {check.kappa_in_words}",
        f"No verdict     abstentions {len(check.abstained):,}, errors {len(check.errors):,}",
        *(f"Authors        {printable(str(pair), one_line=True)}" for pair in check.author_pairs),
        "",
        "Pass rate",
        f"  corrected    {check.corrected_in_words}",
        f"  judge alone  {check.judged_in_words}",
        f"  labels alone {rate_in_words(check.labels_rate)}",
        "",
    ]
    for case in table.disagreements[:_DISAGREEMENTS_SHOWN]:
        label, (said, reason) = check.labels[case], check.judgement(case)
        parts = (case, f"label: {label.label}. {label.observation}", f"judge: {said}. {reason}")
        lines.append("\n  ".join(shorten(printable(each, one_line=True), 300) for each in parts))
    if (more := len(table.disagreements) - _DISAGREEMENTS_SHOWN) > 0:
        lines.append(f"And {more:,} more disagreements, which --json and the screen list.")
    if table.disagreements:
        lines.append("")
    lines += [f"Warning: {warning}" for warning in check.warnings()]
    lines += check.footnotes()
    lines += [f"Spent: {spent}" for _, spent in spending_of(state)]
    print_text("\n".join([*lines, f"Saved in {check.view.path}"]))
