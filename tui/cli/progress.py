"""Progress on standard error: bars on a terminal, and plain lines in a log."""

import sys
import time
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from llmobs_tui.engine.domain.wording import decision_in_words, number_in_words
from llmobs_tui.engine.results.trials import trial_rows
from llmobs_tui.engine.results.wording import is_remark
from llmobs_tui.engine.store.events import Noticed, PhaseEntered
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.output import say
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
            score = "" if row.evaluation is None else f", {number_in_words(row.after_score)}"
            self._say(f"Iteration {row.iteration}: {decision_in_words(row)}{score}")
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
