"""Small questions, which Escape always declines; the pager; and the help screen."""

import asyncio
import inspect
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import ModalScreen, Screen
from textual.widgets import Button, Input, Label, Static, TextArea

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.tui.text.content import (
    KEY,
    failure,
    hang,
    keys,
    line,
    row_spans,
    section,
    stacked,
)
from llmobs_tui.tui.text.panel import (
    KeyBar,
    Shortcut,
    Text,
    TextPanel,
    act,
    key,
    load,
    set_title,
    shortcuts,
    yield_to_input,
)
from llmobs_tui.tui.text.printable import printable
from llmobs_tui.tui.text.row_list import RowList

_EVERYWHERE = {
    "tab": "Go to the next panel. Where there are pages, a digit goes to one.",
    "^p": "Open the command palette, which also has the themes.",
    "bottom": "The bottom line has keys that work now. The lit one is the usual next step.",
    "mouse": "Click rows, tabs, keys and underlined numbers. Select text, and ^c copies it.",
}
_ROWS_A_SLICE = 2_000
Result = TypeVar("Result")


class Dialog(ModalScreen[Result | None]):
    BINDINGS = [key("escape", "dismiss", "cancel", "Close this, and change nothing.")]
    HINTS = [("enter", "ok"), ("esc", "cancel")]

    def __init__(self, title: Content | str, message: Content | str = "") -> None:
        super().__init__()
        self._title, self._message = title, Content.assemble(message)

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as box:
            set_title(box, self._title, keys(*self.HINTS))
            if self._message:
                yield Static(self._message)
            yield from self.compose_answer()

    def compose_answer(self) -> ComposeResult:
        yield from ()


class Confirm(Dialog[bool]):
    BINDINGS = [
        key("y", "dismiss(True)", "yes", "Go ahead."),
        key("n", "dismiss", "no", "Change nothing."),
        key("left,right", "app.focus_next", "other button", "Go to the other button."),
    ]
    HINTS = [("y", "yes"), ("n", "no")]

    def __init__(self, title: str, message: Content | str, yes: str, no: str = "Cancel") -> None:
        super().__init__(title, message)
        self._yes, self._no = yes, no

    def compose_answer(self) -> ComposeResult:
        with Horizontal(classes="buttons"):
            yield Button(self._yes, id="yes", compact=True)
            yield Button(self._no, compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "yes")


class Ask(Dialog[str]):
    """One line of text, which cannot be blank."""

    LONGEST = 200

    def __init__(self, title: str, message: Content | str, value: str = "") -> None:
        super().__init__(title, message)
        self._value = value

    def compose_answer(self) -> ComposeResult:
        yield Input(self._value, compact=True, max_length=self.LONGEST)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if event.value.strip():
            self.dismiss(event.value.strip())


class AskSeveral(Dialog[dict[str, str]]):
    """Stays open, with the answers, when `save` refuses them."""

    BINDINGS = [
        key("down", "app.focus_next", "down", "Go down a field.", show=False),
        key("up", "app.focus_previous", "up", "Go up a field.", show=False),
    ]
    HINTS = [("↑↓", "field"), ("enter", "save"), ("esc", "cancel")]

    def __init__(
        self,
        title: str,
        questions: Sequence[tuple[str, str, str, str]],
        save: Callable[[dict[str, str]], object],
    ) -> None:
        """A question is a key, a label, an example and the answer so far."""
        super().__init__(title)
        self._questions, self._save, self._problem = questions, save, Text()

    def compose_answer(self) -> ComposeResult:
        for name, label, example, answer in self._questions:
            with Horizontal(classes="field"):
                yield Label(label)
                yield Input(answer, example, name=name, compact=True)
        yield self._problem

    def on_input_submitted(self) -> None:
        act(self, self._submit({each.name or "": each.value.strip() for each in self.query(Input)}))

    async def _submit(self, answers: dict[str, str]) -> None:
        try:
            await asyncio.to_thread(self._save, answers)
        except (InputError, OSError) as error:
            self._problem.show(failure(str(error)))
        else:
            self.dismiss(answers)


class _Options(RowList[Content]):
    def draw(self, row: Content, width: int) -> Content:
        return row


class Choose(Dialog[int]):
    """Answers with the index of an option."""

    def __init__(
        self,
        title: Content | str,
        message: Content | str,
        options: Sequence[Content],
        first: int = 0,
    ) -> None:
        super().__init__(title, message)
        self._options = _Options(classes="")
        self._options.rows, self._options.cursor = options, first

    def compose_answer(self) -> ComposeResult:
        yield self._options

    def on_mount(self) -> None:
        self._options.redraw()

    def on_row_list_chosen(self) -> None:
        self.dismiss(self._options.cursor)


class NoteEditor(Dialog[bool]):
    """Stays open, with the text, when `save` refuses it."""

    BINDINGS = [
        key("ctrl+s", "save", "save", "Append the note."),
        key("escape", "cancel", "cancel", "Close this. Asks first if you have typed anything."),
    ]
    HINTS = [("ctrl+s", "save"), ("esc", "cancel")]

    def __init__(
        self, title: Content | str, about: Content, text: str, save: Callable[[str], object]
    ) -> None:
        super().__init__(title, about)
        self._editor = TextArea(
            text, compact=True, placeholder="A 'top-up' is a deposit, not a fee."
        )
        self._problem, self._save, self._first_text = Text(), save, text

    def compose_answer(self) -> ComposeResult:
        yield self._editor
        yield self._problem

    def on_mount(self) -> None:
        self._editor.move_cursor(self._editor.document.end)

    def action_cancel(self) -> None:
        def close(is_sure: bool | None) -> None:
            if is_sure:
                self.dismiss()

        if self._editor.text.strip() in ("", self._first_text.strip()):
            self.dismiss()
        else:
            typed = line(self._editor.text)
            question = Confirm("Drop this note?", typed, "Drop it", "Go on typing")
            self.app.push_screen(question, close)

    def action_save(self) -> None:
        try:
            self._save(self._editor.text.strip())
        except InputError as error:
            self._problem.show(failure(error.message))
        else:
            self.dismiss(True)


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
        return action != "choose" and super().check_action(action, parameters)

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
        said = [
            inspect.cleandoc(getattr(node, "HELP", "") or "").replace("\n", " ") for node in nodes
        ]
        of_panel, *of_screen = [text for text in said if text] or [""]
        found = [each for each in shortcuts(about) if not each.action.startswith("show_page")]
        moves = [each for each in found if each.is_move]
        general = [each for each in found if each.node in (about, about.app) and each not in moves]
        own = [each for each in found if each not in moves and each not in general]
        self._text = stacked(
            [
                of_panel,
                section("This panel", *map(_described, own)),
                section("This screen", *of_screen, *map(_described, general)),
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
    return hang(Content.styled(f"{name:<10} ", KEY), does)
