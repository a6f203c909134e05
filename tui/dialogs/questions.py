"""Small questions. Escape always declines."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Static, TextArea

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.tui.text.content import failure, keys, line
from llmobs_tui.tui.text.panel import Text, key, set_title
from llmobs_tui.tui.text.row_list import RowList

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
