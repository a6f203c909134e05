"""Each bucket's share from period to period, and the conversations behind any point."""

import asyncio

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget

from llmobs_tui.engine.core.buckets import Description
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import percent
from llmobs_tui.engine.core.tally import Tally
from llmobs_tui.engine.core.trend import Period
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.document import sparkline
from llmobs_tui.engine.reports.trend import applied_in, coverage_of, share_with_interval
from llmobs_tui.engine.review.trend import Trend
from llmobs_tui.tui.dialogs.common import Pager
from llmobs_tui.tui.text.chart import Chart
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    KEY,
    MUTED,
    TALL,
    WARN,
    failure,
    fit,
    joined,
    keys,
    line,
    plain,
    stacked,
)
from llmobs_tui.tui.text.panel import KeyBar, Text, key, load, set_title
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.conversation import ConversationView
from llmobs_tui.tui.widgets.frame import Page, trend_headline

_WIDEST_STEP, _NAMED_STEP, _ROOMY_STEP = 32, 12, 4  # columns a period
_SHARE_WIDTH, _CHANGE_WIDTH = 22, 10
_CHANGES = {"new": "✦", "returned": "↻", "grew": "▲", "shrank": "▼"}


def _window(count: int, place: int, most: int) -> slice:
    """Of more periods than fit, those up to the cursor."""
    last = min(max(place + 1, most), count)
    return slice(max(last - most, 0), last)


class TrendChart(Widget):
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__(classes="panel")
        self._shown: tuple[Trend, str, int] | None = None

    def show(self, trend: Trend, bucket: str, place: int) -> None:
        self._shown, period = (trend, bucket, place), trend.periods[place]
        share = trend.share(period, bucket)
        title = map(line, (trend.tag(bucket), f"◂ {period.name} ▸", share_with_interval(share)))
        about = line(applied_in(trend, period), WARN) or coverage_of(period)
        set_title(self, joined(title), joined([f"{share.count:,} in this bucket", about]))
        self.refresh()

    def render(self) -> Content:
        if self._shown is None or self.size.height < 4:
            return Content()
        trend, bucket, place = self._shown
        step = max(2, min(_WIDEST_STEP, (self.size.width - 8) // len(trend.periods)))
        periods = trend.periods[_window(len(trend.periods), place, (self.size.width - 8) // step)]
        shares = [trend.share(each, bucket) for each in periods]
        top = max((each.ci95[1] for each in shares if each.ci95), default=0.01)
        chart = Chart(
            [0, top], percent, self.size.width, self.size.height - 1 - (step < _NAMED_STEP)
        )
        before, axis = None, []
        for number, (period, found) in enumerate(zip(periods, shares, strict=True)):
            share, ci95 = found.share, found.ci95
            x, is_current = 1 + number * step, period is trend.periods[place]
            if period.name in trend.applied:
                chart.divide(max(x - step // 2, 0))
            if share is not None and ci95:
                if before:
                    chart.step(*before, x, share)
                if is_current or step >= _ROOMY_STEP:
                    chart.span(x, *ci95)
                chart.mark(x, share, ("●", KEY if is_current else "$primary"))
            before = None if share is None else (x, share)
            name = line(period.name if step >= _NAMED_STEP else "")
            sign = Content.assemble(" ", "▲" if is_current else "?" if share is None else "", name)
            axis.append(fit(sign, step).stylize(KEY if is_current else MUTED))
        ends = line(f" {periods[0].name} to {periods[-1].name}", MUTED)
        return stacked(
            [
                chart.above(Content().join(axis)),
                ends.pad_left(chart.margin) if step < _NAMED_STEP else None,
            ]
        )


class TrendTable(RowList[str]):
    HELP = """Each bucket's share of all conversations, with its 95% interval. The left and right
    keys choose the period, and Enter lists the failures behind that point. A change is that of the
    last period against the one before. A bucket has grown or shrunk only where chance does not
    explain it, given how many buckets there are. ┊ in the chart marks a run's change."""
    heading_height = 1
    trend: Trend
    place = 0

    def heading(self, width: int) -> Content:
        name = line(self.trend.periods[self.place].name)
        return self._columns(
            width, Content("bucket"), Content("over time"), name, Content("change")
        )

    def draw(self, row: str, width: int) -> Content:
        trend = self.trend
        window = _window(len(trend.periods), self.place, self._spark_width(width))
        spark = Content.styled(
            sparkline([trend.share(p, row).share for p in trend.periods[window]]), MUTED
        )
        at = self.place - window.start
        kind = trend.changed.get(row)
        change = (
            Content.styled(f"{_CHANGES[kind]} {kind}", GOOD if kind == "shrank" else BAD)
            if kind
            else Content()
        )
        share = Content(share_with_interval(trend.share(trend.periods[self.place], row)))
        return self._columns(
            width, line(trend.tag(row)), spark.stylize(KEY, at, at + 1), share, change
        )

    def _spark_width(self, width: int) -> int:
        return max(len("over time"), min(len(self.trend.periods), (width - 32) // 2 - 6))

    def _columns(self, width: int, *cells: Content) -> Content:
        widths = [self._spark_width(width), _SHARE_WIDTH, _CHANGE_WIDTH]
        longest = max(len("bucket"), *(len(self.trend.tag(each)) for each in self.rows))
        name = min(longest, width - sum(widths) - 6)
        return Content("  ").join(map(fit, cells, [name, *widths]))


class TrendPage(Page):
    BINDINGS = [
        key("left,h", "turn(-1)", "earlier", "Go to the period before."),
        key("right,l", "turn(1)", "later", "Go to the next period."),
        key("exclamation_mark", "about", "about", "Read what the numbers rest on.", show=False),
    ]

    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._headline, self._table, self._chart = Text(id="headline"), TrendTable(), TrendChart()
        self._trend: Trend | None = None
        self._steps_back = 0

    def compose(self) -> ComposeResult:
        yield self._headline
        yield self._table
        yield self._chart

    def take_focus(self) -> None:
        self._table.focus()

    def on_mount(self) -> None:
        self._table.show([], "The trend shows once the failures are known.")
        self._chart.display = False

    def on_resize(self) -> None:
        self._draw()

    def sync(self) -> None:
        if (trend := self.session.trend) is not self._trend:
            self._trend = trend
            self._draw()

    def _draw(self) -> None:
        if (trend := self._trend) is None:
            return
        caveats, width = [*trend.caveats()], self.app.size.width - 2
        if self.app.size.height < TALL and caveats:
            more = keys(("!", "more")).pad_left(2)
            about = [fit(line(caveats[0], MUTED), width - more.cell_length) + more]
        else:
            about = [plain(each, MUTED) for each in caveats]
        self._headline.show(stacked([trend_headline(trend), *about]))
        table = self._table
        table.trend, table.place = trend, max(len(trend.periods) - 1 - self._steps_back, 0)
        table.show(trend.keys, "No failure is in a bucket.")
        table.redraw()
        set_title(table, "Share of all conversations")
        self.on_row_list_highlighted()

    def on_row_list_highlighted(self) -> None:
        self._chart.display = self._table.current is not None
        if self._trend and self._table.current is not None:
            self._chart.show(self._trend, self._table.current, self._table.place)

    def on_row_list_chosen(self) -> None:
        if (trend := self._trend) and (bucket := self._table.current) is not None:
            self.app.push_screen(PointScreen(trend, trend.periods[self._table.place], bucket))

    def action_turn(self, step: int) -> None:
        count = len(self._trend.periods) if self._trend else 0
        self._steps_back = max(min(self._steps_back - step, count - 1), 0)
        self._draw()

    def action_about(self) -> None:
        if trend := self._trend:
            method = " ".join(TrendTable.HELP.split())
            self.app.push_screen(Pager("About the trend", "\n\n".join([*trend.caveats(), method])))


class _Members(RowList[tuple[Tally, Description]]):
    def identity(self, row: tuple[Tally, Description]) -> tuple[str, str]:
        return row[0].census, row[1].id

    def draw(self, row: tuple[Tally, Description], width: int) -> Content:
        name = line(row[1].id, "$primary").truncate(width // 4, ellipsis=True)
        return Content.assemble(name, "  ", line(f"{row[1].text} {row[1].blame}"))


class PointScreen(ModalScreen[None]):
    """One bucket in one period: its descriptions, and the conversation of each."""

    AUTO_FOCUS = "_Members"
    BINDINGS = [key("escape,q", "dismiss", "back", "Go back to the trend.")]

    def __init__(self, trend: Trend, period: Period, bucket: str) -> None:
        super().__init__()
        self._trend, self._period, self._bucket = trend, period, bucket
        self._list, self._view = _Members(), ConversationView()

    def compose(self) -> ComposeResult:
        yield self._list
        yield self._view
        yield KeyBar()

    def on_mount(self) -> None:
        trend, period = self._trend, self._period
        share = trend.share(period, self._bucket)
        title = map(line, (trend.tag(self._bucket), period.name, share_with_interval(share)))
        set_title(self._list, joined(title), f"{share.count:,} of {period.described:,} inspected")
        try:
            self._list.show(trend.members(period, self._bucket), "No inspected failure is in it.")
        except InputError as error:
            self._list.show([], failure(error.message))
        self._view.display = bool(self._list.rows)

    def on_row_list_highlighted(self) -> None:
        load(self, self._read)

    def on_row_list_chosen(self) -> None:
        self._view.transcript.focus()

    async def _read(self) -> None:
        if (row := self._list.current) is None:
            return
        tally, description = row
        try:
            conversation = await asyncio.to_thread(self._trend.conversation, tally, description.id)
        except InputError as error:
            self._view.show_nothing(
                stacked([plain(description.text), plain(error.message, MUTED)], 1)
            )
            return
        self._view.show(conversation, message=description.message)
        self._view.transcript.mark_wrong(description.message)
        self._view.annotate([line(description.text, "italic")])
