"""What all panels share, and the panel that holds running text."""

from collections.abc import Awaitable, Callable
from functools import partial

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.geometry import Size
from textual.widget import Widget

from llmobs_tui.engine.errors import ExpectedError
from llmobs_tui.engine.values import counted
from llmobs_tui.tui.content import flow, unstyled
from llmobs_tui.tui.printable import printable
from llmobs_tui.tui.shortcuts import key


def entitle(panel: Widget, title: Content | str, subtitle: Content | str = "") -> None:
    """Titles are plain text, and setting the same ones again repaints nothing."""
    title, subtitle = Content.assemble(title), Content.assemble(subtitle)
    if (panel.border_title or "") != title.markup:
        panel.border_title = title
    if (panel.border_subtitle or "") != subtitle.markup:
        panel.border_subtitle = subtitle


def toast(widget: Widget, message: str, *, is_error: bool = False) -> None:
    text = printable(message, limit=600)
    widget.notify(text, severity="error" if is_error else "information", markup=False)


def act(widget: Widget, steps: Awaitable[object]) -> None:
    """Run steps that may ask questions. A failure that a person can mend becomes a toast."""
    widget.run_worker(_attempt(widget, lambda: steps))


def load(widget: Widget, start: Callable[[], Awaitable[object]]) -> None:
    """Like `act`, for filling a panel: it cancels the widget's last load."""
    work: Callable[[], object] = partial(_attempt, widget, start)
    widget.run_worker(work, group="load", exclusive=True)


async def _attempt(widget: Widget, start: Callable[[], Awaitable[object]]) -> None:
    try:
        await start()
    except ExpectedError as error:
        toast(widget, error.message, is_error=True)


def copy(widget: Widget, text: str) -> None:
    widget.app.copy_to_clipboard(printable(text))
    toast(widget, f"Copied {counted(len(text), 'character')}.")


class Text(Widget):
    """Running text. Lays itself out again only when the text has changed."""

    DEFAULT_CSS = "Text { height: auto; }"
    shown = Content()

    def show(self, text: Content) -> None:
        if not text.is_same(self.shown):
            self.shown = text
            self.refresh(layout=True)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return flow(self.shown, width).get_height({}, width) if self.shown and width else 0

    def render(self) -> Content:
        return flow(self.shown, self.size.width)


class Document(VerticalScroll):
    ALLOW_MAXIMIZE = True
    BINDINGS = [
        key("up,k", "scroll_up", "up", "Scroll up.", show=False),
        key("down,j", "scroll_down", "down", "Scroll down.", show=False),
        key("home,g", "scroll_home", "first", "Scroll to the top.", show=False),
        key("end,G", "scroll_end", "last", "Scroll to the end.", show=False),
        key("y", "copy", "copy", "Copy this text to the clipboard.", show=False),
    ]

    def __init__(self, title: str = "", *, id: str | None = None, classes: str = "panel") -> None:
        super().__init__(id=id, classes=classes)
        self.text = Text()
        entitle(self, title)

    def compose(self) -> ComposeResult:
        yield self.text

    def show(self, text: Content) -> None:
        self.text.show(text)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # Text wraps, so the left and right keys are the screen's to use.
        return action not in ("scroll_left", "scroll_right")

    def action_copy(self) -> None:
        copy(self, unstyled(self.text.shown))
