"""An evaluation or a comparison on one page: its breaches, its figures and its worst cases."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, repeat, zip_longest

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.geometry import Region
from textual.message import Message

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.evaluation import Figure, FigureTable, ScorecardSummary
from llmobs_tui.engine.reports.iterations import CaseSelection, versions
from llmobs_tui.tui.dialogs.common import Pager
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    KEY,
    MUTED,
    WARN,
    fit,
    joined,
    line,
    link,
    plain,
    wrapped,
)
from llmobs_tui.tui.text.markup import diff_text
from llmobs_tui.tui.text.panel import TextPanel, act, key, load, set_title, toast
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.case_pane import input_line, mean_mark
from llmobs_tui.tui.widgets.cases import CaseList, EvidencePanel
from llmobs_tui.tui.widgets.frame import Banner, Page

_WIDEST_LABEL, _NARROWEST_CELL = 26, 18
# A large scorecard is slow to compute, so a live one gets at most this share of the time.
_SHARE_OF_TIME = 0.1


class Figures(TextPanel):
    HELP = """Each version is a column, and Enter on any figure or breach lists the cases behind it.
    A difference from the first version is paired case by case, and its p-value allows for how many
    versions are compared. A version marked ▽ is beaten: another is no worse in quality, cost and
    latency, and better in one. A version has no score until all its cases are in."""
    BINDINGS = [
        key("up,k", "step(-1)", "up", "Go up a row.", show=False),
        key("down,j", "step(1)", "down", "Go down a row.", show=False),
        key("left,h", "shift(-1)", "left", "Go to the version before.", show=False),
        key("right,l", "shift(1)", "next version", "Go to the next version."),
        key("enter", "choose", "its cases", "List the cases behind this figure."),
    ]

    @dataclass
    class Chosen(Message):
        figure: Figure

    def __init__(self) -> None:
        super().__init__("Scorecard")
        self.text.auto_links = False
        self._names: list[Content] = []
        self._fidelity: list[Figure] = []
        self._breaches: list[Figure] = []
        self._tables: list[FigureTable] = []
        self._change: FigureTable | None = None
        self._app_change = ""
        self._differences: list[str] = []
        self._row = self._column = 0
        self._lines: list[Content] = []
        self._places: list[Region] = []  # of each row

    @property
    def _rows(self) -> list[list[Figure]]:
        rows = (figures for table in self._tables for _, figures in table.rows)
        change = [figures for _, figures in self._change.rows] if self._change else []
        return [*change, *([each] for each in (*self._fidelity, *self._breaches)), *rows]

    def show_summary(self, summary: ScorecardSummary) -> None:
        self._names = [
            line(column.name, "bold") + Content.styled(" ▽ beaten", WARN)
            if summary.is_beaten(column)
            else line(column.name, "bold")
            for column in summary.card.columns
        ]
        self._breaches, self._tables = summary.breaches, summary.tables
        self._fidelity, self._differences = summary.fidelity, list(summary.differences)
        self._change, self._app_change = summary.change, summary.diff_in_brief
        self._draw()

    def on_resize(self) -> None:
        self._draw()

    def watch_has_focus(self, has_focus: bool) -> None:
        super().watch_has_focus(has_focus)
        self._draw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "shift":
            return len(self._names) > 1
        return bool(self._rows) if action == "choose" else super().check_action(action, parameters)

    def action_step(self, rows: int) -> None:
        was, self._row = self._row, max(0, min(self._row + rows, len(self._rows) - 1))
        self._draw()
        if self._row == was:
            self.scroll_relative(y=rows, animate=False)  # to the text beyond the last row
        else:
            self.scroll_to_region(self._places[self._row], animate=False, immediate=True)

    def action_shift(self, columns: int) -> None:
        self._column = max(0, min(self._column + columns, len(self._names) - 1))
        self._draw()

    def action_choose(self) -> None:
        figures = self._rows[self._row]
        self.post_message(self.Chosen(figures[min(self._column, len(figures) - 1)]))

    def pick(self, row: int, column: int) -> None:
        self._row, self._column = row, column
        self._draw()
        self.action_choose()

    def _draw(self) -> None:
        width = self.size.width - 1  # less the scroll bar, whether it shows or not
        if not self._tables or width < _NARROWEST_CELL:
            self.show(Content.styled("No case has been scored yet.", MUTED))
            return
        self._row = min(self._row, len(self._rows) - 1)
        self._lines, self._places = [], []
        if self._change:
            self._draw_change(self._change, width)
        for figure in self._fidelity:
            self._add(self._cell(line(figure.text), 0, width, spans_all=True))
        for figure in self._breaches:
            # Its end names cases, which Enter lists.
            text = line(f"✗ {figure.text}", BAD).truncate(max(width - 2, 110), ellipsis=True)
            self._add(self._cell(text, 0, width, spans_all=True))
        labels = (line(label).cell_length for table in self._tables for label, _ in table.rows)
        label_width = min(max(labels), _WIDEST_LABEL, width // 4 + 2) + 1
        room = width - label_width
        count = max(1, min(len(self._names), room // _NARROWEST_CELL))
        first = max(0, self._column - count + 1)
        widths = {index: self._width_of(index) for index in range(first, first + count)}
        if sum(widths.values()) > room:
            widths = dict.fromkeys(widths, room // count)
        for table in self._tables:
            self._draw_table(table, label_width, widths)
        if self._differences:
            self._lines += [Content(), *map(plain, self._differences), *self._app_line()]
        part = f"versions {first + 1} to {first + count} of {len(self._names)}: ← →"
        set_title(self, "Scorecard", part if count < len(self._names) else "")
        self.show(Content("\n").join(self._lines))

    def _draw_change(self, change: FigureTable, width: int) -> None:
        self._lines.append(joined([line(change.heading, "bold $accent"), *self._app_line()]))
        label_width = min(max(len(label) for label, _ in change.rows), _WIDEST_LABEL) + 1
        for label, (figure,) in change.rows:
            rows = self._cell(line(figure.text), 0, width - label_width, spans_all=True)
            labels = chain([line(label, MUTED)], repeat(Content()))
            self._add(
                [fit(name, label_width) + row for name, row in zip(labels, rows, strict=False)]
            )

    def _app_line(self) -> list[Content]:
        return [link(line(self._app_change), "screen.show_diff")] if self._app_change else []

    def _width_of(self, column: int) -> int:
        texts = (line(row[column].text) for table in self._tables for _, row in table.rows)
        return max(each.cell_length for each in (self._names[column], *texts)) + 3

    def _draw_table(self, table: FigureTable, label_width: int, widths: dict[int, int]) -> None:
        if self._lines:
            self._lines.append(Content())
        names = (" " + fit(self._names[index], width - 1) for index, width in widths.items())
        heading = fit(line(table.heading, "bold $accent"), label_width)
        self._lines.append(heading + Content().join(names))
        for name, figures in table.rows:
            label = wrapped(line(name, MUTED), label_width - 1)
            cells = [
                self._cell(_on_two_lines(figures[index].text, width), index, width)
                for index, width in widths.items()
            ]
            self._add(
                [
                    fit(first, label_width) + Content().join(map(fit, rest, widths.values()))
                    for first, *rest in zip_longest(label, *cells, fillvalue=Content())
                ]
            )

    def _cell(
        self, text: Content, column: int, width: int, *, spans_all: bool = False
    ) -> list[Content]:
        """Of the row that is added next."""
        row = len(self._places)
        is_current = row == self._row and (spans_all or column == self._column)
        if is_current:
            blurred = "" if self.has_focus else "blurred-"
            text = (text or Content(" ")).stylize(f"on $block-cursor-{blurred}background")
        text = link(text, f"screen.pick_figure({row}, {column})")
        return wrapped(text, width - 1, Content.styled("▸" if is_current else " ", KEY))

    def _add(self, lines: list[Content]) -> None:
        # With the line above, which may be its heading.
        self._places.append(Region(0, max(len(self._lines) - 1, 0), 1, len(lines) + 1))
        self._lines += lines


def _on_two_lines(figure: str, width: int) -> Content:
    """A figure that needs two lines has its interval or its test on the second."""
    return plain(figure if len(figure) < width else figure.replace(" (", "\n(", 1))


class WorstCases(CaseList):
    HELP = """The cases that do not pass every time, the unscored ones first. Of two commits, those
    that passed before come ahead. Where an earlier evaluation compares, ↓ marks the cases that
    have got worse since, and ↑ those that have got better. Enter shows both outputs."""
    _cases: Mapping[str, Case] = {}
    _moved: Mapping[str, Content] = {}

    def show_summary(self, summary: ScorecardSummary, cases: Mapping[str, Case]) -> None:
        card = summary.card
        if not card.columns:
            self.show([], "No case has been scored yet.")
            set_title(self, "Worst cases")
            return
        column, worst, self._cases = card.main, summary.worst_cases, cases
        self.version = next(v for v in versions(card.state) if v.key == column.version.number)
        since, had_moved = card.since_last, bool(self._moved)
        if since:
            self._moved = dict.fromkeys(since.worse, Content.styled("↓ ", BAD))
            better = (case for case in since.comparison.fixed if case not in self._moved)
            self._moved |= dict.fromkeys(better, Content.styled("↑ ", GOOD))
        rows = [*dict.fromkeys([*self._moved, *worst])]
        self.show(rows, "Every case passes." if column.is_complete else "None so far.")
        if self._moved and not had_moved:
            self.move_to(0)
        self.redraw()
        count = (
            f"{len(worst):,} of {len(column.outcomes):,}{'' if column.is_complete else ' so far'}"
        )
        whose = line(column.name) if len(card.columns) > 1 else None
        name = "Moved, then worst cases" if self._moved else "Worst cases"
        set_title(self, joined([name, whose, f"{count} fail" if self._moved else count]))

    def draw(self, row: str, width: int) -> Content:
        assert self.version is not None
        score = " " + mean_mark(self.version, row, self.session.state.objective)
        name = line(row, "$primary").truncate(16, ellipsis=True)
        if mark := self._moved.get(row):
            was = mean_mark(self.version.compared_with, row, self.session.state.objective)
            name, score = mark + name, Content.assemble(" ", was, (" →", MUTED), score)
        return fit(name + " " + input_line(self._cases.get(row)), width - score.cell_length) + score


class ScorecardPage(Page):
    BINDINGS = [key("v", "diff", "diff", "Show how the app has changed.")]

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._banner, self.figures, self._worst = Banner(), Figures(), WorstCases(session)
        self._evidence = EvidencePanel(self._worst)
        self._diff = TextPanel("The app's changes", id="diff")
        self._summary: ScorecardSummary | None = None
        self._computed_at, self._next_time = -1, 0.0

    def compose(self) -> ComposeResult:
        yield self._banner
        top = Horizontal(self.figures, self._diff, id="top")
        yield Vertical(top, Horizontal(self._worst, self._evidence, id="worst"))

    def on_mount(self) -> None:
        if diff := self.session.state.app_diff:
            self.add_class("-changed")
            self._diff.show(diff_text(diff, "v"))

    def take_focus(self) -> None:
        """After an edit, the first thing to see is what it broke."""
        (self._worst if self.session.state.previous else self.figures).focus()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "diff" or bool(self.session.state.app_diff)

    def action_diff(self) -> None:
        if diff := self.session.state.app_diff:
            self.app.push_screen(Pager("The app's changes", diff))

    def sync(self) -> None:
        session = self.session
        self._banner.sync(session, self._summary)
        is_due = time.monotonic() >= self._next_time or not session.is_live
        if is_due and self._computed_at != session.events_read:
            self._computed_at = session.events_read
            load(self, self._compute)

    async def _compute(self) -> None:
        cases = await self.session.cases()
        began = time.monotonic()
        self._summary = summary = ScorecardSummary(self.session.view)
        self._banner.sync(self.session, summary)
        self.figures.show_summary(summary)
        self._worst.show_summary(summary, cases)
        self._evidence.sync()
        self.refresh_bindings()
        self._next_time = began + (time.monotonic() - began) / _SHARE_OF_TIME

    def on_row_list_highlighted(self, event: RowList.Highlighted) -> None:
        self._evidence.sync()

    def on_figures_chosen(self, event: Figures.Chosen) -> None:
        act(self, self._list_cases(event.figure))

    async def _list_cases(self, figure: Figure) -> None:
        if figure.text and (cases := await asyncio.to_thread(figure.cases)):
            self.list_cases(CaseSelection(figure.title, cases, figure.results.version.number))
        else:
            toast(self, "This figure has no cases.")
