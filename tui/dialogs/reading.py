"""Screens for reading: a whole text, however long, and the help for the focused panel."""

import inspect
from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice
from typing import Any

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import ModalScreen, Screen

from llmobs_tui.engine.core.values import counted
from llmobs_tui.tui.text.bars import KeyBar
from llmobs_tui.tui.text.content import KEY, fit, hang, keys, printable, row_spans, section, stacked
from llmobs_tui.tui.text.panel import (
    Shortcut,
    TextPanel,
    key,
    load,
    set_title,
    shortcuts,
    yield_to_input,
)
from llmobs_tui.tui.text.row_list import RowList

_EVERYWHERE = {
    "tab": "Go to the next panel.",
    "^p": "Open the command palette, which also has the themes.",
    "mouse": "Click rows, tabs, keys and underlined numbers. Select text, and ^c copies it.",
}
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
            await yield_to_input()


class Pager(ModalScreen[None]):
    BINDINGS = [key("escape,q", "dismiss", "back", "Close the text.")]

    def __init__(self, title: Content | str, text: str) -> None:
        super().__init__()
        self._lines = _Lines(printable(text))
        set_title(self._lines, title, counted(len(text), "character"))

    def compose(self) -> ComposeResult:
        yield self._lines
        yield KeyBar()


class HelpScreen(ModalScreen[None]):
    BINDINGS = [key("escape,q", "dismiss", "back", "Close the help.")]

    def __init__(self, about: Screen[Any]) -> None:
        super().__init__()
        nodes = (about.focused or about).ancestors_with_self
        explanation = next((text for node in nodes if (text := getattr(node, "HELP", ""))), "")
        found = shortcuts(about)
        moves = [each for each in found if each.is_move]
        general = [each for each in found if each.node in (about, about.app) and each not in moves]
        own = [each for each in found if each not in moves and each not in general]
        self._text = stacked(
            [
                inspect.cleandoc(explanation).replace("\n", " "),
                section("This panel", *map(_described, own)),
                section("This screen", *map(_described, general)),
                section(
                    "Getting around",
                    *map(_described, moves),
                    *(_row(name, does) for name, does in _EVERYWHERE.items()),
                ),
            ],
            gap=1,
        )

    def compose(self) -> ComposeResult:
        document = TextPanel(classes="dialog -large")
        set_title(document, "Help", keys(("esc", "close")))
        document.show(self._text)
        yield document


def _described(shortcut: Shortcut) -> Content:
    return _row(" ".join(shortcut.keys), shortcut.tooltip)


def _row(name: str, does: str) -> Content:
    return hang(fit(Content.styled(name, KEY), 9), does)
