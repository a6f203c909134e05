"""What the focused panel is, and every key that works on it."""

import inspect
from typing import Any

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import ModalScreen, Screen

from llmobs_tui.tui.text.content import KEY, fit, hang, keys, section, stacked
from llmobs_tui.tui.text.panel import Document, entitle
from llmobs_tui.tui.text.shortcuts import Shortcut, key, shortcuts

_EVERYWHERE = {
    "tab": "Go to the next panel.",
    "^p": "Open the command palette, which also has the themes.",
    "mouse": "Click rows, tabs, keys and underlined numbers. Select text, and ^c copies it.",
}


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
        document = Document(classes="dialog -large")
        entitle(document, "Help", keys(("esc", "close")))
        document.show(self._text)
        yield document


def _described(shortcut: Shortcut) -> Content:
    return _row(" ".join(shortcut.keys), shortcut.tooltip)


def _row(name: str, does: str) -> Content:
    return hang(fit(Content.styled(name, KEY), 9), does)
