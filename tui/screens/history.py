"""A config's evaluations over time, as a chart above a table."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from textual.app import ComposeResult
from textual.content import Content
from textual.message import Message
from textual.widget import Widget

from llmobs_tui.engine.core.wording import dollars, format_number
from llmobs_tui.engine.jobs.history import MOST_SHOWN, TOTAL_COST, Point, history_of
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.tui.text.chart import Chart
from llmobs_tui.tui.text.content import KEY, MUTED, fit, line
from llmobs_tui.tui.text.panel import key, load, set_title
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.frame import Page

_WIDEST_STEP, _WIDEST_BRANCH = 8, 18


def _format_of(point: Point, name: str) -> Callable[[float], str]:
    is_dollars = name == TOTAL_COST and f"metric:{name}" not in point.created.fingerprints
    return dollars if is_dollars else format_number


def _figure(point: Point, name: str) -> str:
    return "–" if (value := point.values.get(name)) is None else _format_of(point, name)(value)


def _drawn(point: Point, name: str) -> float | None:
    """The mean of cases that were picked for failing says nothing of the app."""
    return None if point.created.part == "failed" else point.values.get(name)


class HistoryChart(Widget):
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__(classes="panel")
        self._shown: tuple[list[Point], str, Point | None] = ([], "", None)

    def show(self, points: list[Point], name: str, current: Point | None) -> None:
        self._shown = points, name, current
        set_title(
            self,
            line(f"◂ {name} ▸"),
            "● all cases  ○ held-out spared  · partial  ┊ other cases or scorer",
        )
        self.refresh()

    def render(self) -> Content:
        (points, name, current), height = self._shown, self.size.height - 1
        values = [value for each in points if (value := _drawn(each, name)) is not None]
        if not values or height < 2:
            return Content.styled("\nNothing to draw yet.", MUTED).center(self.size.width)
        chart = Chart(values, _format_of(points[-1], name), self.size.width, height)
        step = max(2, min(_WIDEST_STEP, chart.width // len(points)))
        # Of more than fit, those around the cursor.
        last = max(points.index(current) + 1 if current in points else 0, chart.width // step)
        points = points[:last][-(chart.width // step) :]
        _plot(chart, points, name, step)
        signs = ("▲" if p is current else "·" if _drawn(p, name) is None else "" for p in points)
        return chart.above(Content().join(fit(Content.styled(f" {s}", KEY), step) for s in signs))


def _plot(chart: Chart, points: list[Point], name: str, step: int) -> None:
    """A line joins whole evaluations only, and breaks where they no longer compare."""
    series, before = None, None
    for place, point in enumerate(points):
        if (value := _drawn(point, name)) is None:
            continue
        x = 1 + place * step
        if series not in (None, point.series(name)):
            chart.divide(x - step // 2)
            before = None
        series = point.series(name)
        chart.mark(x, value, ("●", "$primary") if point.is_whole else ("○", MUTED))
        if point.is_whole:
            if before:
                chart.step(*before, x, value)
            before = x, value


class HistoryTable(RowList[Point]):
    HELP = """The evaluations of this config, newest first, each by its default variant. ◆ is the
    one on show, and * marks uncommitted changes. A row in grey did not score every case: it spared
    the held-out ones, took only failures, or is unfinished. The chart's line passes it by, and
    breaks where the cases or the scorer changed. The
    total cost is that of one pass."""
    heading_height = 1
    own = ""
    names: list[str] = []

    def identity(self, row: Point) -> str:
        return row.created.id

    def copy_text(self, row: Point) -> str:
        return row.created.id

    def heading(self, width: int) -> Content:
        return self._columns(width, "  when", "branch", "commit", "cases", *self.names)

    def draw(self, row: Point, width: int) -> Content:
        run = row.created
        when = f"{'◆' if run.id == self.own else ' '} {row.time.astimezone():%b %d %H:%M}"
        commit = (run.commit or "")[:7] + ("*" if run.uncommitted else "")
        figures = [_figure(row, name) for name in self.names]
        text = self._columns(width, when, run.base_branch or "", commit, _cases(row), *figures)
        return text if row.is_whole else text.stylize(MUTED)

    def _columns(self, width: int, *cells: str) -> Content:
        branch = max(len("branch"), *(len(row.created.base_branch or "") for row in self.rows))
        widths = [
            14,
            min(branch, _WIDEST_BRANCH, width // 8),
            8,
            max(5, *map(len, map(_cases, self.rows))),
        ]
        for name in self.names:
            widths.append(max(min(len(name), 12), *(len(_figure(row, name)) for row in self.rows)))
        return Content("  ").join(
            fit(Content(cell) if place == 0 else line(cell), each)
            for place, (cell, each) in enumerate(zip(cells, widths, strict=True))
        )


def _cases(point: Point) -> str:
    run = point.created
    if not point.is_finished:
        return "unfinished"
    return f"{run.val_count:,} of {run.out_of:,}" if run.part else f"{run.val_count:,}"


class HistoryPage(Page):
    BINDINGS = [
        key("right,l", "turn(1)", "next figure", "Draw the next figure: a metric, or the cost."),
        key("left,h", "turn(-1)", "figure before", "Draw the figure before.", show=False),
    ]

    @dataclass
    class Opened(Message):
        path: Path

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._chart, self._table = HistoryChart(), HistoryTable()
        self._points: list[Point] = []
        self._drawn = 0
        self._read_at: object = None

    def compose(self) -> ComposeResult:
        yield self._chart
        yield self._table

    def take_focus(self) -> None:
        self._table.focus()

    def sync(self) -> None:
        if self._read_at != self.session.activity:
            self._read_at = self.session.activity
            self._table.show(self._table.rows, "Reading the evaluations…")
            load(self, self._read)

    async def _read(self) -> None:
        self._points = points = await asyncio.to_thread(history_of, self.session.view)
        known = (
            name for p in points[::-1] for name, value in p.values.items() if value is not None
        )
        table, is_first = self._table, not self._table.rows
        # The cost comes second, so that a narrow terminal cuts the metrics.
        table.names = sorted(
            dict.fromkeys(["score", *known]), key=lambda n: (n != "score", n != TOTAL_COST)
        )
        table.own = self.session.state.created.id
        table.show(points[::-1], "No evaluation can be read.")
        if is_first:
            table.move_to(
                next((n for n, p in enumerate(table.rows) if p.created.id == table.own), 0)
            )
        count = f"the last {MOST_SHOWN}" if len(points) == MOST_SHOWN else f"{len(points)}"
        set_title(table, f"Evaluations · {count}")
        self.on_row_list_highlighted()

    def on_row_list_highlighted(self) -> None:
        if names := self._table.names:
            self._chart.show(self._points, names[self._drawn % len(names)], self._table.current)

    def on_row_list_chosen(self) -> None:
        if point := self._table.current:
            self.post_message(self.Opened(point.path))

    def action_turn(self, step: int) -> None:
        self._drawn += step
        self.on_row_list_highlighted()
