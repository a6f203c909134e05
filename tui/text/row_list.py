"""A list of any length that draws only the rows in sight."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from textual import events
from textual.content import Content
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.style import Style
from textual.visual import Visual

from llmobs_tui.engine.core.values import on_one_line
from llmobs_tui.tui.text.content import KEY, MUTED, fit
from llmobs_tui.tui.text.panel import copy, key

Row = TypeVar("Row")
_CACHED_ROWS = 400


class RowList(ScrollView, Generic[Row], can_focus=True):
    """A subclass says how to draw a row."""

    ALLOW_SELECT = False
    COMPONENT_CLASSES = {"row-list--cursor"}
    DEFAULT_CSS = """
    RowList {
        overflow-x: hidden;
        text-wrap: nowrap;
        & > .row-list--cursor { background: $block-cursor-blurred-background; }
        &:focus > .row-list--cursor { background: $block-cursor-background; }
    }
    """
    BINDINGS = [
        key("up,k", "step(-1)", "up", "Go up a row.", show=False),
        key("down,j", "step(1)", "down", "Go down a row.", show=False),
        key("pageup", "page(-1)", "page up", "Go up a page.", show=False),
        key("pagedown", "page(1)", "page down", "Go down a page.", show=False),
        key("home,g", "jump(0)", "first", "Go to the first row.", show=False),
        key("end,G", "jump(-1)", "last", "Go to the last row.", show=False),
        key("enter", "choose", "open", "Open this row."),
        key("y", "copy", "copy", "Copy this row to the clipboard.", show=False),
    ]

    @dataclass
    class Highlighted(Message):
        source: "RowList[Any]"

        def can_replace(self, message: Message) -> bool:
            return isinstance(message, RowList.Highlighted) and message.source is self.source

    @dataclass
    class Chosen(Message):
        source: "RowList[Any]"

    heading_height = 0

    def __init__(self, *, classes: str = "panel") -> None:
        super().__init__(classes=classes)
        self.rows: Sequence[Row] = ()
        self.cursor = 0
        self.row_height = 1
        self._empty = Content()
        self._drawn: dict[Hashable, list[Strip]] = {}

    def draw(self, row: Row, width: int) -> Content:
        raise NotImplementedError

    def heading(self, width: int) -> Content:
        return Content()

    def identity(self, row: Row) -> Hashable:
        """What the cursor stays on when the rows change."""
        return row

    def state_of(self, row: Row) -> Hashable:
        """What else `draw` goes by. When it changes, `refresh` draws only that row again."""
        return None

    def copy_text(self, row: Row) -> str:
        return on_one_line(self.draw(row, 400).plain)

    @property
    def current(self) -> Row | None:
        return self.rows[self.cursor] if self.cursor < len(self.rows) else None

    @property
    def row_width(self) -> int:
        return max(self.scrollable_content_region.width - 2, 1)

    def show(self, rows: Sequence[Row], empty: Content | str = "") -> None:
        """Costs nothing when nothing has changed, so it may be called at every repaint."""
        empty = Content.assemble(empty).stylize_before(MUTED)
        if (rows is self.rows or rows == self.rows) and empty == self._empty:
            return
        was = None if self.current is None else self.identity(self.current)
        self.rows, self._empty = rows, empty
        if was is not None and (self.current is None or self.identity(self.current) != was):
            nearest = max(0, min(self.cursor, len(rows) - 1))
            self.cursor = next(
                (i for i, row in enumerate(rows) if self.identity(row) == was), nearest
            )
            self.call_after_refresh(self._reveal_cursor)
        self.redraw()
        if was is None or self.current is None or self.identity(self.current) != was:
            self.refresh_bindings()
            self.post_message(self.Highlighted(self))

    def redraw(self) -> None:
        self._drawn.clear()
        self.fit_rows()

    def fit_rows(self) -> None:
        self.virtual_size = Size(0, len(self.rows) * self.row_height + self.heading_height)
        self.refresh()

    def move_to(self, index: int) -> None:
        before, self.cursor = self.cursor, max(0, min(index, len(self.rows) - 1))
        self._reveal_cursor()
        if self.cursor != before:
            for row in (before, self.cursor):
                self.refresh_lines(row * self.row_height + self.heading_height, self.row_height)
            self.post_message(self.Highlighted(self))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # Rows are cut to fit, so the left and right keys are the screen's to use.
        if action in ("scroll_left", "scroll_right"):
            return False
        return action not in ("choose", "copy") or self.current is not None

    def action_step(self, rows: int) -> None:
        self.move_to(self.cursor + rows)

    def action_page(self, pages: int) -> None:
        self.move_to(self.cursor + pages * max(1, self.size.height // self.row_height - 1))

    def action_jump(self, index: int) -> None:
        self.move_to(len(self.rows) - 1 if index < 0 else index)

    def action_choose(self) -> None:
        if self.current is not None:
            self.post_message(self.Chosen(self))

    def action_copy(self) -> None:
        if self.current is not None:
            copy(self, self.copy_text(self.current))

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is None or offset.y < self.heading_height:
            return
        index = (offset.y - self.heading_height + self.scroll_offset.y) // self.row_height
        if index < len(self.rows):
            self.move_to(index)
            if event.chain == 2:
                self.action_choose()

    def on_resize(self) -> None:
        self.redraw()
        self._reveal_cursor()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._drawn.clear()

    def render_line(self, y: int) -> Strip:
        width = self.scrollable_content_region.width
        if not self.rows:
            strips = self._strips(self._centred(self._empty, width), width, self.visual_style)
        elif y < self.heading_height:
            heading = " " + self.heading(self.row_width).stylize_before(MUTED)
            strips = self._strips(heading, width, self.visual_style)
        else:
            index, y = divmod(y - self.heading_height + self.scroll_offset.y, self.row_height)
            strips = self._row_strips(index, width) if index < len(self.rows) else []
        return strips[y] if y < len(strips) else Strip.blank(width, self.visual_style.rich_style)

    def _row_strips(self, index: int, width: int) -> list[Strip]:
        is_current = index == self.cursor
        drawn_as = (index, is_current, width, self.state_of(self.rows[index]))
        if (strips := self._drawn.get(drawn_as)) is None:
            if len(self._drawn) > _CACHED_ROWS:
                self._drawn.clear()
            first, *rest = self.draw(self.rows[index], self.row_width).split(allow_blank=True)
            rest += [Content()] * (self.row_height - 1 - len(rest))
            lines = [Content.assemble(("▸" if is_current else " ", KEY), fit(first, width - 2))]
            text = Content("\n").join([*lines, *(" " + fit(each, width - 2) for each in rest)])
            style = self.get_visual_style("row-list--cursor") if is_current else self.visual_style
            strips = self._drawn[drawn_as] = self._strips(text, width, style)
        return strips

    def _strips(self, text: Content, width: int, style: Style) -> list[Strip]:
        return Visual.to_strips(self, text, width, None, style, pad=True)

    def _centred(self, text: Content, width: int) -> Content:
        wrapped = (each.rstrip() for each in text.wrap(max(width - 4, 2)))
        lines = [each.pad_left((width - each.cell_length) // 2) for each in wrapped]
        return Content("\n" * ((self.size.height - len(lines)) // 2)) + Content("\n").join(lines)

    def _reveal_cursor(self) -> None:
        region = Region(0, self.cursor * self.row_height, 1, self.row_height + self.heading_height)
        self.scroll_to_region(region, animate=False, immediate=True, x_axis=False, force=True)
