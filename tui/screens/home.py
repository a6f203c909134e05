"""This repository's runs."""

from pathlib import Path
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import Screen

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.tui.text.bars import KeyBar, TitleBar
from llmobs_tui.tui.text.content import (
    MUTED,
    VERDICT_MARKS,
    WARN,
    Fact,
    activity_label,
    facts,
    fit,
    line,
    number,
    plain,
)
from llmobs_tui.tui.text.panel import Document, entitle, toast
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.text.shortcuts import key

if TYPE_CHECKING:
    from llmobs_tui.engine.results.index import RunSummary
    from llmobs_tui.engine.store.folder import RunFolder

_POLL_SECONDS = 1
_TWO_JUDGES = "↻ Notes changed the judge, so the baseline does not compare."


class RunList(RowList["RunSummary"]):
    HELP = """Every experiment and census of this repository, newest first. Opening a run that goes
    on in another terminal attaches to it: you can watch it, add notes, pause or stop it, and
    leave without ending it."""
    heading_height = 1

    def identity(self, row: "RunSummary") -> str:
        return row.id

    def copy_text(self, row: "RunSummary") -> str:
        return row.id

    def heading(self, width: int) -> Content:
        return _columns(
            *map(Content, ("run", "status", "validation", "held-out", "project" * (width >= 90)))
        )

    def draw(self, row: "RunSummary", width: int) -> Content:
        scores = Content("" if row.baseline is None else number(row.baseline))
        if row.has_two_judges:
            scores = Content.assemble(("    ↻   ", WARN), number(row.best))
        elif row.best != row.baseline:
            scores += Content.assemble((" → ", MUTED), number(row.best))
        verdict = Content()
        if row.verdict in VERDICT_MARKS:
            mark, style = VERDICT_MARKS[row.verdict]
            delta = "" if row.held_out_delta is None else f" {row.held_out_delta:+.3f}"
            verdict = Content.styled(f"{mark} {row.verdict.replace('_', ' ')}{delta}", style)
        project = line(row.name) + "  " + line(row.goal, MUTED) if width >= 90 else Content()
        return _columns(
            line(row.id, "$primary"), activity_label(row.status), scores, verdict, project
        )


def _columns(*cells: Content) -> Content:
    return Content("  ").join([*map(fit, cells, (20, 13, 13, 21)), cells[-1]]).rstrip()


class HomeScreen(Screen[None]):
    BINDINGS = [
        key("n", "new_run", "new run", "Set up and start a run."),
        key("q", "app.quit", "quit", "Quit."),
    ]

    def __init__(self, start: Path) -> None:
        super().__init__()
        self._start = start
        self._runs, self._about = RunList(), Document("About", id="about")

    def compose(self) -> ComposeResult:
        yield TitleBar(line(self._start.name))
        yield self._runs
        yield self._about
        yield KeyBar()

    def on_mount(self) -> None:
        entitle(self._runs, "Runs")
        self._runs.show([], "Looking for runs…")
        self.call_after_refresh(self._begin)

    def _begin(self) -> None:
        self._list()
        self.set_interval(_POLL_SECONDS, self._list)
        live = [run for run in self._runs.rows if run.status == "running"]
        if len(live) == 1:
            self._open(live[0].folder)
        elif not self._runs.rows:
            self.action_new_run()

    def _list(self) -> None:
        from llmobs_tui.engine.results.index import summarize_runs

        if self.is_active:
            runs = summarize_runs(self._start)
            self._runs.show(
                runs, "No runs here yet. Press n to set one up, or try `llmobs-tui demo`."
            )
            entitle(self._runs, f"Runs · {len(runs):,}")
            self.on_row_list_highlighted()

    def on_screen_resume(self) -> None:
        if self._runs.rows:
            self._list()

    def on_row_list_highlighted(self) -> None:
        self._about.display = (run := self._runs.current) is not None
        if run:
            entitle(self._about, line(run.name or run.id))
            about: list[Fact] = [
                ("Goal", plain(run.goal)),
                ("Iterations", f"{run.iterations}"),
                ("Outcome", plain(run.reason)),
                ("Validation", _TWO_JUDGES * run.has_two_judges),
            ]
            self._about.show(facts(about))

    def on_row_list_chosen(self) -> None:
        if run := self._runs.current:
            self._open(run.folder)

    def action_new_run(self) -> None:
        from llmobs_tui.tui.screens.intake import IntakeScreen

        def start(folder: "RunFolder | None") -> None:
            if folder:
                self._open(folder, drive=True)

        self.app.push_screen(IntakeScreen(self._start), start)

    def _open(self, folder: "RunFolder", *, drive: bool = False) -> None:
        from llmobs_tui.engine.store.view import RunView
        from llmobs_tui.tui.screens.run import RunScreen

        try:
            self.app.push_screen(RunScreen(RunView.attach(folder), drive=drive, from_list=True))
        except InputError as error:
            toast(self, error.message, is_error=True)
