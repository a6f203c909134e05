"""What all panels share, the panel that holds running text, and long work in short slices."""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from textual.app import App, ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.geometry import Size
from textual.widget import Widget
from textual.worker import Worker

from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.tui.text.content import flow, printable, unstyled
from llmobs_tui.tui.text.shortcuts import key

SLICE_SECONDS = 0.002
# A key passes through a dozen queues before it is painted, and each would wait out a slice.
_QUIET_AFTER_INPUT = 0.06
_THREAD_SLICE, _THREAD_QUIET = 0.008, 0.1
_last_input = 0.0


@dataclass
class _Act:
    depth: int  # how many screens were open
    began: float


_acts: WeakKeyDictionary[Worker[Any], _Act] = WeakKeyDictionary()


def note_input() -> None:
    global _last_input
    _last_input = time.monotonic()


async def give_way() -> None:
    """Call between slices. A key that is held down slows the work, but cannot stop it."""
    await asyncio.sleep(0)
    await asyncio.sleep(max(0.0, _last_input + _QUIET_AFTER_INPUT - time.monotonic()))


def giving_way_in_thread() -> Callable[[], None]:
    """The same for work on another thread, which would halve the screen's share of Python.

    The thread calls the result often. After each slice, that waits until the screen is idle.
    """
    loop, slice_end = asyncio.get_running_loop(), 0.0

    def wait() -> None:
        nonlocal slice_end
        if time.monotonic() > slice_end:
            time.sleep(max(0.0, _last_input + _THREAD_QUIET - time.monotonic()))
            idle = threading.Event()
            with suppress(RuntimeError):  # the app has ended
                loop.call_soon_threadsafe(idle.set)
                idle.wait(1)
            slice_end = time.monotonic() + _THREAD_SLICE

    return wait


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
    """Run steps that may ask questions. A failure that a person can fix becomes a toast.

    Keys that follow wait until the steps have ended or have opened a screen, which then gets them.
    """
    worker = widget.run_worker(_attempt(widget, lambda: steps))
    _acts[worker] = _Act(len(widget.app.screen_stack), time.monotonic())


def is_acting(app: App[Any]) -> bool:
    """Whether steps that the last key began, or gave an answer to, are still at work."""
    depth = len(app.screen_stack)
    at_work = False
    for worker in app.workers:
        if (each := _acts.get(worker)) and not worker.is_finished:
            if depth > each.depth:
                each.began = math.inf  # it waits for an answer, and goes on when that comes
            else:
                each.began = min(each.began, time.monotonic())
                at_work |= each.began >= _last_input
    return at_work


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
