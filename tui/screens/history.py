"""A config's evaluations over time, as a chart above a table."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from textual.app import ComposeResult
from textual.content import Content
from textual.message import Message
from textual.widget import Widget

from llmobs_tui.engine.core.wording import dollars, format_number
from llmobs_tui.engine.jobs.history import MOST_SHOWN, TOTAL_COST, Point, history_of
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.tui.text.content import KEY, MUTED, RULE, WARN, fit, line
from llmobs_tui.tui.text.panel import key, load, set_title
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.frame import Page

_WIDEST_STEP, _WIDEST_BRANCH = 8, 18


def _figure(point: Point, name: str) -> str:
    if (value := point.values.get(name)) is None:
        return "–"
    is_dollars = name == TOTAL_COST and f"metric:{name}" not in point.created.fingerprints
    return dollars(value) if is_dollars else format_number(value)


def _is_drawn(point: Point, name: str) -> bool:
    """The mean of cases that were picked for failing says nothing of the app."""
    return point.values.get(name) is not None and point.created.part != "failed"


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
        values = {id(p): p.values[name] or 0.0 for p in points if _is_drawn(p, name)}
        if not values or height < 2:
            return Content.styled("\nNothing to draw yet.", MUTED).center(self.size.width)
        low, high = min(values.values()), max(values.values())
        levels = {
            point: round((high - value) / (high - low) * (height - 1))
            if high > low
            else height // 2
            for point, value in values.items()
        }
        ends = sorted((p for p in points if id(p) in values), key=lambda p: values[id(p)])
        labels = {levels[id(p)]: _figure(p, name) for p in (*ends, ends[0])}
        margin = max(map(len, labels.values())) + 1
        width = self.size.width - margin - 2
        step = max(2, min(_WIDEST_STEP, width // len(points)))
        # Of more than fit, those around the cursor.
        last = max(points.index(current) + 1 if current in points else 0, width // step)
        points = points[:last][-(width // step) :]
        cells = _plot(points, name, levels, step, height)
        rows = [
            Content.assemble(
                (f"{labels.get(y, ''):>{margin}}", MUTED),
                (" ┤" if y in labels else " │", RULE),
                *(cells.get((x, y), " ") for x in range(width)),
            )
            for y in range(height)
        ]
        marks = (
            Content.styled(f" {'▲' if each is current else '' if id(each) in levels else '·'}", KEY)
            for each in points
        )
        axis = Content().join(fit(mark, step) for mark in marks).pad_left(margin + 2)
        return Content("\n").join([*rows, axis])


def _plot(
    points: list[Point], name: str, levels: dict[int, int], step: int, height: int
) -> dict[tuple[int, int], tuple[str, str]]:
    """A line joins whole evaluations only, and breaks where they no longer compare."""
    cells: dict[tuple[int, int], tuple[str, str]] = {}
    marks, series, before = {}, None, None
    for place, point in enumerate(points):
        if (y := levels.get(id(point))) is None:
            continue
        x = 1 + place * step
        if series not in (None, point.series(name)):
            cells |= {(x - step // 2, row): ("┊", WARN) for row in range(height)}
            before = None
        series = point.series(name)
        marks[x, y] = ("●", "$primary") if point.is_whole else ("○", MUTED)
        if point.is_whole and before:
            (x0, y0), turn = before, x - step // 2
            stroke = {(i, y0 if i < turn else y): "─" for i in range(x0, x)}
            stroke |= {(turn, row): "│" for row in range(min(y, y0), max(y, y0))}
            if y != y0:
                stroke[turn, y0], stroke[turn, y] = ("╯", "╭") if y < y0 else ("╮", "╰")
            cells |= {spot: (sign, "$primary") for spot, sign in stroke.items()}
        before = (x, y) if point.is_whole else before
    return cells | marks


class HistoryTable(RowList[Point]):
    HELP = """The evaluations of this config, newest first, each by its default variant. ◆ is the
    one on show, and * marks uncommitted changes. A row in grey did not score every case: it spared
    the held-out ones, took only failures, or is unfinished. The chart's line passes it by. The
    total cost is that of one pass."""
    heading_height = 1
    own = ""
    names: list[str] = []

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """The left and right keys are the page's."""
        return action not in ("scroll_left", "scroll_right")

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
        branch = max(len(row.created.base_branch or "branch") for row in self.rows)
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
