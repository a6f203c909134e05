"""This repository's runs."""

import asyncio
from pathlib import Path

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Input

from llmobs_tui.engine.core.wording import format_number
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.jobs.side_by_side import compare_stored
from llmobs_tui.engine.jobs.stored import (
    RunSummary,
    delete_run,
    summarize_runs,
    what_deleting_loses,
    with_result,
)
from llmobs_tui.engine.reports.wording import NEW_JUDGE
from llmobs_tui.engine.review.review import reopen_review
from llmobs_tui.tui.dialogs.common import Confirm
from llmobs_tui.tui.screens.intake import StartScreen, show_review
from llmobs_tui.tui.screens.kinds import screen_for, screen_of
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    KEY,
    MUTED,
    VERDICT_MARKS,
    WARN,
    Fact,
    activity_label,
    facts,
    fit,
    line,
    plain,
    stacked,
)
from llmobs_tui.tui.text.panel import KeyBar, TextPanel, TitleBar, act, key, set_title, toast
from llmobs_tui.tui.text.row_list import RowList

_POLL_SECONDS = 1
_SCORES_WIDTH, _ROOM_FOR_PROJECT = 17, 90
_TWO_JUDGES = f"↻ {NEW_JUDGE}, so the baseline does not compare."


class RunList(RowList[RunSummary]):
    HELP = """Every run, review, census, judge check, evaluation and comparison of this
    repository, newest first. Opening one that goes on in another terminal attaches to it: you can
    watch it, add notes, pause or stop it, and leave without ending it. A run's scores are on
    validation cases, and its verdict on held-out ones. † means that fixed crashes counted too, at
    an assumed score that the figure leaves out. ◆ marks the first of two to compare."""
    heading_height = 1
    marked: RunSummary | None = None

    def identity(self, row: RunSummary) -> str:
        return row.id

    def copy_text(self, row: RunSummary) -> str:
        return row.id

    def heading(self, width: int) -> Content:
        project = "project" if width >= _ROOM_FOR_PROJECT else ""
        result = fit("result", _SCORES_WIDTH) + "verdict"
        return _columns(*map(Content, ("run", "status")), result, Content(project))

    def draw(self, row: RunSummary, width: int) -> Content:
        has_project = width >= _ROOM_FOR_PROJECT
        result = _result_of_search(row) if row.searches else _result_of_other(row, has_project)
        project = (
            line(row.name) + "  " + line(row.source or row.goal, MUTED)
            if has_project
            else Content()
        )
        name = line(row.id, "$primary")
        if self.marked and self.marked.folder == row.folder:
            name = Content.styled("◆ ", KEY) + name
        status = Content.styled("✎ review", MUTED) if row.review else activity_label(row.status)
        return _columns(name, status, result, project)


def _result_of_search(run: RunSummary) -> Content:
    scores = Content("" if run.baseline is None else format_number(run.baseline))
    if run.has_two_judges:
        scores = Content.assemble(("    ↻   ", WARN), format_number(run.best))
    elif run.best != run.baseline:
        scores += Content.assemble((" → ", MUTED), format_number(run.best))
    if run.verdict not in VERDICT_MARKS:
        return scores
    mark, style = VERDICT_MARKS[run.verdict]
    return _padded(scores) + Content.styled(f"{mark} {run.outcome} {run.held_out}", style)


def _result_of_other(run: RunSummary, has_project: bool) -> Content:
    if run.review:
        return line(run.brief.text)
    result = Content.assemble((run.noun, MUTED), " ", line(run.brief.text))
    if run.brief.passed is not None:
        mark, style = ("✓", GOOD) if run.brief.passed else ("✗", BAD)
        return _padded(result) + Content.styled(f"{mark} {run.outcome}", style)
    return result if has_project or run.brief.text else _padded(result) + line(run.name, MUTED)


def _padded(text: Content) -> Content:
    """Small scores need more digits, and are never cut."""
    return fit(text, max(_SCORES_WIDTH, text.cell_length + 1))


def _columns(*cells: Content) -> Content:
    return Content("  ").join([*map(fit, cells, (20, 13, 39)), cells[-1]]).rstrip()


class HomeScreen(Screen[None]):
    AUTO_FOCUS = "RunList"
    next_steps = ("open", "new")
    BINDINGS = [
        key("plus", "new", "new", "Review logs, score the app, or improve it."),
        key("slash", "filter", "search", "List only the runs that have some words."),
        key(
            "c", "compare", "compare", "Mark this run, then another, to compare them with no call."
        ),
        key(
            "D,delete",
            "delete",
            "delete",
            "Delete this run's folder, but no label or commit. Asks first.",
        ),
        key("escape", "clear", "clear", "Clear the search and the mark."),
        key("q", "app.quit", "quit", "Quit."),
    ]

    def __init__(self, start: Path) -> None:
        super().__init__()
        self._start = start
        self._all: list[RunSummary] = []
        self._read: dict[Path, tuple[RunSummary, RunSummary]] = {}  # as listed, and with its result
        self._is_reading = False
        self._runs, self._about = RunList(), TextPanel("About", id="about")
        self._filter = Input(placeholder="id, kind, status, verdict, project or goal", compact=True)

    def compose(self) -> ComposeResult:
        self._filter.display = False
        yield TitleBar(line(self._start.name))
        yield self._filter
        yield self._runs
        yield self._about
        yield KeyBar()

    def on_mount(self) -> None:
        self._list()
        self.set_interval(_POLL_SECONDS, self._poll)
        live = [run for run in self._all if run.status == "running"]
        if len(live) == 1:
            self._open(live[0])
        elif not self._all:
            self.action_new()

    def on_screen_resume(self) -> None:
        self._list()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        run = self._runs.current
        return {
            "filter": bool(self._all),
            "compare": run is not None and run.review is None and len(self._all) > 1,
            "delete": run is not None,
            "clear": self._filter.display or self._runs.marked is not None,
        }.get(action, True)

    def on_input_changed(self) -> None:
        self._show()

    def on_input_submitted(self) -> None:
        self._runs.focus()

    def on_row_list_highlighted(self) -> None:
        self._about.display = (run := self._runs.current) is not None
        if run:
            set_title(self._about, line(run.name or run.id))
            about: list[Fact] = [
                ("Goal", plain(run.goal)),
                ("Iterations", f"{run.iterations}") if run.searches else ("Kind", run.noun),
                ("Scored", line(run.source)),
                ("Outcome", plain(run.reason)),
                ("Validation", _TWO_JUDGES if run.has_two_judges else ""),
            ]
            self._about.show(facts(about))

    def on_row_list_chosen(self) -> None:
        if run := self._runs.current:
            self._open(run)

    def action_new(self) -> None:
        def start(session: RunSession | None) -> None:
            if session:
                self.app.push_screen(screen_for(session, drive=True, from_list=True))

        self.app.push_screen(StartScreen(self._start), start)

    def action_filter(self) -> None:
        self._filter.display = True
        self._filter.focus()

    def action_clear(self) -> None:
        self._filter.value, self._filter.display = "", False
        self._runs.focus()
        self._mark(None)

    def action_compare(self) -> None:
        run, marked = self._runs.current, self._runs.marked
        self._mark(None if marked else run)
        if run and marked and run.folder != marked.folder:
            act(self, self._compare(*sorted((marked, run), key=lambda each: (each.time, each.id))))

    async def _compare(self, older: RunSummary, newer: RunSummary) -> None:
        folder = await asyncio.to_thread(compare_stored, older.folder, newer.folder, self._start)
        self.app.push_screen(screen_of(folder.path, from_list=True)())

    def action_delete(self) -> None:
        if run := self._runs.current:
            act(self, self._delete(run))

    async def _delete(self, run: RunSummary) -> None:
        question = stacked([line(run.id, KEY), *map(plain, what_deleting_loses(run))], gap=1)
        confirm = Confirm(f"Delete this {run.noun}?", question, "Delete")
        if await self.app.push_screen_wait(confirm):
            await asyncio.to_thread(delete_run, run)
            self._mark(None)
            self._list()
            toast(self, f"Deleted {run.id}.")

    def _mark(self, run: RunSummary | None) -> None:
        self._runs.marked = run
        self._runs.redraw()
        self._show()

    def _poll(self) -> None:
        if self.is_active:
            self._list()

    def _list(self) -> None:
        self._all = list(map(self._as_read, summarize_runs(self._start)))
        self._show()
        if not self._is_reading and any(run.needs_reading for run in self._all):
            self._is_reading = True
            self.run_worker(self._read_results())

    def _as_read(self, run: RunSummary) -> RunSummary:
        listed, read = self._read.get(run.folder.path, (None, run))
        return read if listed == run else run

    async def _read_results(self) -> None:
        """Off the screen's thread, newest first, and only while the list is in sight."""
        while self.is_active and (run := next((r for r in self._all if r.needs_reading), None)):
            self._read[run.folder.path] = run, await asyncio.to_thread(with_result, run)
            self._all = list(map(self._as_read, self._all))
            self._show()
        self._is_reading = False

    def _show(self) -> None:
        runs = [run for run in self._all if run.matches(self._filter.value)]
        nothing = "No runs here yet. Press + to start, or try `llmobs-tui demo`."
        self._runs.show(runs, "No run matches. Escape clears." if self._all else nothing)
        count = f"{len(runs):,}" if runs == self._all else f"{len(runs):,} of {len(self._all):,}"
        marked = "c on another run compares the two" if self._runs.marked else ""
        set_title(self._runs, f"Runs · {count}", marked)
        self.on_row_list_highlighted()
        self.refresh_bindings()

    def _open(self, run: RunSummary) -> None:
        async def show() -> None:
            if run.review:
                review = await asyncio.to_thread(reopen_review, run.review)
                await show_review(self, review, self._start)
            else:
                self.app.push_screen(screen_of(run.folder.path, from_list=True)())

        act(self, show())
