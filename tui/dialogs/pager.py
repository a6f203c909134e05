"""A whole text, however long."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import ModalScreen

from llmobs_tui.engine.base.values import counted
from llmobs_tui.tui.text.bars import KeyBar
from llmobs_tui.tui.text.panel import entitle
from llmobs_tui.tui.text.printable import printable
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.text.shortcuts import key


class _Lines(RowList[int]):
    """Rows are numbers: a piece of a line is cut out only when it is drawn."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text
        self._lines = text.expandtabs(4).split("\n")
        self._starts: Sequence[int] = ()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "choose"

    def on_resize(self) -> None:
        heights = (max(1, -(-len(text) // self._step(text))) for text in self._lines)
        self._starts = [0, *accumulate(heights)]
        self.rows = range(self._starts[-1])
        self.move_to(self.cursor)

    def draw(self, row: int, width: int) -> Content:
        index = bisect_right(self._starts, row) - 1
        text = self._lines[index]
        start = (row - self._starts[index]) * self._step(text)
        return Content(text[start : start + self._step(text)])

    def copy_text(self, row: int) -> str:
        return self._text

    def _step(self, text: str) -> int:
        # One cell is kept for the scrollbar. Characters from U+1100 on may be two cells wide.
        room = max(2, self.content_size.width - 3)
        return room if text.isascii() or max(text[:5000]) < "\u1100" else room // 2


class Pager(ModalScreen[None]):
    BINDINGS = [key("escape,q", "dismiss", "back", "Close the text.")]

    def __init__(self, title: Content | str, text: str) -> None:
        super().__init__()
        self._lines = _Lines(printable(text))
        entitle(self._lines, title, counted(len(text), "character"))

    def compose(self) -> ComposeResult:
        yield self._lines
        yield KeyBar()
