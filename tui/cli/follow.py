"""Showing a run for a command: on a screen, or headless with a summary at its end."""

import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import RunFailed
from llmobs_tui.engine.core.wording import decision_label, format_number
from llmobs_tui.engine.jobs.job import Job
from llmobs_tui.engine.jobs.run import drive, known_job
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.census import largest_buckets
from llmobs_tui.engine.reports.iterations import (
    Iteration,
    has_winner,
    held_out_metrics,
    iterations_of,
    judge_agreement,
    round_in_lines,
    trial_counts,
    trial_rows,
)
from llmobs_tui.engine.reports.wording import (
    is_remark,
    iteration_name,
    remarks_of,
    spending_of,
    warnings_of,
)
from llmobs_tui.engine.store.events import Noticed, PhaseEntered
from llmobs_tui.engine.store.folder import HOME, RunFolder
from llmobs_tui.engine.store.published import result_document
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.output import Exit, opens_screen, print_document, print_json, say
from llmobs_tui.tui.text.content import safe_text

_SECONDS_BETWEEN_LINES = 10
_BAR_WIDTH = 20


class HeadlessProgress:
    def __init__(self) -> None:
        self._notices: set[Noticed] = set()
        self._rows: int | None = None
        self._trials: dict[int, str] | None = None  # by number, the outcome last said
        self._phase: PhaseEntered | None = None
        self._last_line_at = 0.0
        self._bar = _start_bar() if sys.stderr.isatty() else None

    def __enter__(self) -> "HeadlessProgress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()

    def update(self, view: RunView) -> None:
        # A closed terminal or pipe must not fail the run.
        with suppress(OSError):
            self._say_news(view.state)
            if view.state.phase and view.state.status == "running":
                self._show_phase(view.state, view.state.phase)

    def _say_news(self, state: RunState) -> None:
        for notice in state.notices.values():
            if notice not in self._notices:
                self._notices.add(notice)
                kind = "Warning" if notice.level == "warning" else "Note"
                self._say(notice.message if is_remark(notice) else f"{kind}: {notice.message}")
        self._say_trials(state)
        for row in state.rows[len(state.rows) if self._rows is None else self._rows :]:
            score = "" if row.evaluation is None else f", {format_number(row.after_score)}"
            self._say(f"Iteration {row.iteration}: {decision_label(row)}{score}")
        self._rows = len(state.rows)

    def _say_trials(self, state: RunState) -> None:
        """An accepted trial is said again if its stack's harm is traced to it."""
        outcomes: dict[int, str] = {trial.number: trial.outcome for trial in state.trials}
        said, self._trials = self._trials, outcomes
        if said is None or said == outcomes:
            return
        for row in trial_rows(state):
            if row.trial.outcome not in ("open", said.get(row.trial.number)):
                self._say(str(row))

    def _show_phase(self, state: RunState, phase: PhaseEntered) -> None:
        is_new, self._phase = phase is not self._phase, phase
        in_loop = state.iteration > 0 and state.stop_reason is None
        label = f"iteration {state.iteration} · {phase.phase}" if in_loop else phase.phase
        if state.trials and state.trials[-1].outcome == "open":
            label = f"iteration {state.iteration} · trial {state.trials[-1].number} · {phase.phase}"
        done = min(state.phase_done, phase.total)
        count = f"{done:,}/{phase.total:,}" if phase.total else ""
        if self._bar:
            if is_new:
                for task in self._bar.task_ids:
                    self._bar.remove_task(task)
                self._bar.add_task(label, total=phase.total or None, completed=done, count=count)
            self._bar.update(self._bar.task_ids[0], completed=done, count=count, refresh=True)
        elif is_new or (count and time.monotonic() - self._last_line_at > _SECONDS_BETWEEN_LINES):
            self._last_line_at = time.monotonic()
            bar = f"[{'#' * (_BAR_WIDTH * done // phase.total):-<{_BAR_WIDTH}}]" if count else ""
            say(f"  {label} {bar} {count}".rstrip())

    def _say(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(safe_text(text))
        else:
            say(text)


def _start_bar() -> Progress:
    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TextColumn("{task.fields[count]}"),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
    )
    bar.start()
    return bar


_VERDICT_STYLES = {"improved": "bold green", "inconclusive": "bold yellow", "no_gain": "bold"}


def run_and_show(
    folder: RunFolder,
    job: Job | None = None,
    *,
    headless: bool,
    as_json: bool,
    finish: bool = False,
    author: str | None = None,
    experiment: Experiment | None = None,
) -> Exit:
    on_screen = opens_screen(headless, as_json)
    view = follow(
        folder, job, on_screen=on_screen, finish=finish, author=author, experiment=experiment
    )
    return show_outcome(view, as_json=as_json)


def follow(
    folder: RunFolder,
    job: Job | None = None,
    *,
    on_screen: bool,
    finish: bool = False,
    author: str | None = None,
    experiment: Experiment | None = None,
) -> RunView:
    """Run a job, on its screen or with progress lines. `author` signs labels given there."""
    if not on_screen:
        with HeadlessProgress() as progress:
            return drive(folder, job, finish=finish, watcher=progress.update, experiment=experiment)
    # A headless command never loads Textual's app.
    from llmobs_tui.tui.screens.app import LlmobsApp
    from llmobs_tui.tui.screens.run import screen_for

    session = RunSession(RunView.attach(folder))
    app = LlmobsApp(lambda: screen_for(session, drive=True, finish=finish, author=author))
    app.run()
    if app.return_code:
        raise RunFailed("The screen failed. Every result and label so far is stored.")
    return RunView.load(folder)


def show_outcome(view: RunView, *, as_json: bool) -> Exit:
    """Print a job's result, and how to resume one that is unfinished."""
    state, job = view.state, known_job(view.own_folder)
    if as_json:
        print_json(job.to_json(view) if job else result_document(view))
        for line in job.conclusion(view) if job else [state.final.reasoning] if state.final else []:
            say(line)
    elif job:
        print_document(job.summary(view))
    else:
        print_summary(view)
    if state.status != "completed":
        _say_unfinished(view)
    passed = job.passed(view) if job else state.status == "completed"
    return Exit.DONE if passed else Exit.FELL_SHORT


def _say_unfinished(view: RunView) -> None:
    state = view.state
    reason = state.status_reason or "It has not reached its end."
    word = "Failed" if state.status == "failed" else "Stopped"
    say(reason if reason.startswith(word) else f"{word}: {reason}")
    # Fixing an app that failed changes its code, and that takes a new job.
    if not (state.status == "failed" and state.calls_app):
        is_at_home = view.path.parent.parent.name == HOME
        name = state.created.id if is_at_home else str(view.path)
        say(f"Go on with: llmobs-tui resume {shlex.quote(name)}")


def print_summary(view: RunView) -> None:
    """The iterations, the buckets and the verdict."""
    state = view.state
    console = Console(width=None if sys.stdout.isatty() else 140)

    def line(text: str, style: str = "") -> None:
        console.print(safe_text(text, style), soft_wrap=True)

    if iterations := iterations_of(state):
        console.print(_table(iterations))
    for each in iterations:
        for said in _beyond_the_table(each):
            line(said)
    for number in dict.fromkeys(trial.iteration for trial in state.trials):
        trials = trial_rows(state, number)
        line(f"Iteration {number}, {trial_counts(trials)}")
        for said in round_in_lines(trials):
            line(f"  {said}")
    if failures := largest_buckets(view):
        line(failures)
    if spending := spending_of(state):
        line(f"Spent: {'; '.join(f'{role} {spent}' for role, spent in spending)}")
    line(f"Run: {view.path}")
    for remark in remarks_of(state):
        line(remark, "magenta")
    if final := state.final:
        line(f"Ended by: {final.stop_reason}\n")
        line(final.reasoning, _VERDICT_STYLES[final.verdict or "no_gain"])
        if judge := judge_agreement(view):
            line(judge)
        if metrics := held_out_metrics(final):
            line(f"Held-out means: {'; '.join(map(str, metrics))}")
        for warning in warnings_of(state):
            line(f"Warning: {warning}", "yellow")
        if has_winner(state) and state.kind.has_rubric_as_app:
            line(f"Put it in place of {state.created.name} with: llmobs-tui apply {view.path.name}")
        elif has_winner(state):
            line(f"The change is on {state.created.branch}. Take it with: llmobs-tui apply")


def _beyond_the_table(iteration: Iteration) -> Iterator[str]:
    name = iteration_name(iteration.number).capitalize()
    if iteration.new_judge:
        yield iteration.new_judge
    if iteration.metrics:
        yield f"{name}, means: {'; '.join(map(str, iteration.metrics))}"
    if iteration.crashes:
        yield f"{name}: {iteration.crashes}"


def _table(iterations: list[Iteration]) -> Table:
    table = Table(
        title="Validation (gains here are provisional)", title_justify="left", box=box.SIMPLE_HEAD
    )
    for heading in ("#", "Score", "By case (95% interval)", "Fixed", "Broke"):
        table.add_column(heading, justify="right")
    table.add_column("Decision")
    table.add_column("Aimed at", overflow="fold")
    for each in iterations:
        row, score = each.row, "" if each.score is None else format_number(each.score)
        if each.coverage:
            score += f" ({each.coverage})"
        evidence = ["", "", ""]
        if paired := row.paired:
            delta, low, high = (f"{n:+.{each.places}f}" for n in (paired.delta, *paired.ci95))
            interval = f"{delta} ({low}, {high})"
            evidence = [interval, f"{len(row.fixed):,}", f"{len(row.broken):,}"]
        cells = [str(row.iteration), score, *evidence, each.decision, row.target or ""]
        table.add_row(*(safe_text(cell, one_line=True) for cell in cells))
    return table
