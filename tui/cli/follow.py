"""Running a job for a command: its downloads, its screen or progress lines, and its result."""

import shlex
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from llmobs_tui.engine.core.config.models import ModelConfig, Role
from llmobs_tui.engine.core.errors import RunFailed
from llmobs_tui.engine.core.wording import decision_label, format_number
from llmobs_tui.engine.jobs.job import Job, drive, job_of
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.models.local.files import HubModel, check_installed, embedded_models, fetch
from llmobs_tui.engine.reports.iterations import trial_rows
from llmobs_tui.engine.reports.wording import is_remark
from llmobs_tui.engine.store.events import Noticed, PhaseEntered
from llmobs_tui.engine.store.folder import HOME, RunFolder
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.output import Exit, opens_screen, print_document, print_json, say
from llmobs_tui.tui.text.printable import safe_text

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
        if in_loop and (waiting := state.open_trials):
            label = f"iteration {state.iteration} · trial {waiting[0].number} · {phase.phase}"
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


def run_and_show(
    folder: RunFolder,
    job: Job | None = None,
    *,
    headless: bool,
    as_json: bool,
    finish: bool = False,
    author: str | None = None,
) -> Exit:
    on_screen = opens_screen(headless, as_json)
    view = follow(folder, job, on_screen=on_screen, finish=finish, author=author)
    return show_outcome(view, as_json=as_json)


def follow(
    folder: RunFolder,
    job: Job | None = None,
    *,
    on_screen: bool,
    finish: bool = False,
    author: str | None = None,
) -> RunView:
    """Run a job, on its screen or with progress lines. `author` signs labels given there."""
    if not on_screen:
        with HeadlessProgress() as progress:
            return drive(folder, job, finish=finish, watcher=progress.update)
    # A headless command never loads Textual's app.
    from llmobs_tui.tui.screens.app import LlmobsApp
    from llmobs_tui.tui.screens.kinds import screen_for

    session = RunSession(RunView.attach(folder))
    first = cache(lambda: screen_for(session, drive=True, finish=finish, author=author))
    (app := LlmobsApp(first)).run()
    if app.return_code:
        raise RunFailed("The screen failed. Every result and label so far is stored.")
    # From an evaluation's screen a person may have begun others, and the last is the result.
    return RunView.load(getattr(first(), "latest", session).view.own_folder)


def show_outcome(view: RunView, *, as_json: bool) -> Exit:
    """Print a job's result, and how to resume one that is unfinished."""
    job = job_of(view)
    if as_json:
        print_json(job.to_json(view))
        for line in job.conclusion(view):
            say(line)
    else:
        print_document(job.summary(view))
    if view.state.status != "completed":
        _say_unfinished(view)
    return Exit.DONE if job.passed(view) else Exit.FELL_SHORT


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


def fetch_for_roles(model: ModelConfig | None, roles: Iterable[Role]) -> None:
    fetch_with_progress(embedded_models(model, roles))


def fetch_with_progress(models: Iterable[HubModel]) -> None:
    for model in models:
        check_installed()
        if not model.folder.is_dir():
            say(f"Downloading {model.repository} into {model.folder.parent}. This happens once.")
            _fetch_with_bar(model)


def _fetch_with_bar(model: HubModel) -> None:
    columns = (TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        tasks = {}

        def show(step: str, done: int, total: int | None) -> None:
            if step not in tasks:
                tasks[step] = bar.add_task(step, total=total)
            bar.update(tasks[step], completed=done)

        fetch(model, show)
