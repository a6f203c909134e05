"""A whole text, however long."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import ModalScreen

from llmobs_tui.engine.core.values import counted
from llmobs_tui.tui.text.bars import KeyBar
from llmobs_tui.tui.text.content import printable, row_spans
from llmobs_tui.tui.text.panel import entitle, give_way, load
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.text.shortcuts import key

_ROWS_A_SLICE = 2_000


class _Lines(RowList[int]):
    """Rows are numbers. The first are wrapped at once, and the rest between keys."""

    HELP = "The whole text, exactly as it is stored. y copies all of it."
    BINDINGS = [key("space", "page(1)", "page down", "Go down a page.", show=False)]

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text, self._shown = text, text.expandtabs(4)
        self._width = 0
        self._spans: list[tuple[int, int]] = []
        self._unwrapped: Iterator[tuple[int, int]] = iter(())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "choose"

    def on_resize(self) -> None:
        # Two cells are the cursor's and the margin's, and one is kept for the scrollbar.
        if (width := self.content_size.width - 3) == self._width:
            return
        place = self._spans[self.cursor][0] if self._spans else 0
        self._width, self._spans, self._unwrapped = width, [], row_spans(self._shown, width)
        while self._wrap(_ROWS_A_SLICE) and self._spans[-1][0] < place:
            pass
        self.move_to(bisect_right(self._spans, place, key=lambda span: span[0]) - 1)
        load(self, self._wrap_the_rest)

    def action_jump(self, index: int) -> None:
        if index < 0:
            self._wrap(None)
        super().action_jump(index)

    def draw(self, row: int, width: int) -> Content:
        start, end = self._spans[row]
        return Content(self._shown[start:end])

    def copy_text(self, row: int) -> str:
        return self._text

    def _wrap(self, rows: int | None) -> bool:
        before = len(self._spans)
        self._spans += islice(self._unwrapped, rows)
        self.rows = range(len(self._spans))
        self.redraw()
        return len(self._spans) > before

    async def _wrap_the_rest(self) -> None:
        while self._wrap(_ROWS_A_SLICE):
            await give_way()


class Pager(ModalScreen[None]):
    BINDINGS = [key("escape,q", "dismiss", "back", "Close the text.")]

    def __init__(self, title: Content | str, text: str) -> None:
        super().__init__()
        self._lines = _Lines(printable(text))
        entitle(self._lines, title, counted(len(text), "character"))

    def compose(self) -> ComposeResult:
        yield self._lines
        yield KeyBar()
