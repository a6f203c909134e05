"""What all screens share: keys and their order, bars, text panels, and work in slices."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.content import Content
from textual.dom import DOMNode
from textual.events import Event, Key
from textual.geometry import Size
from textual.screen import Screen
from textual.widget import Widget
from textual.worker import Worker

from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.tui.text.content import KEY, MUTED, fit, flow, joined, keys, link, unstyled
from llmobs_tui.tui.text.printable import printable

SLICE_SECONDS = 0.002
# A key passes through a dozen queues before it is painted, and each would wait out a slice.
_QUIET_AFTER_INPUT = 0.06
_THREAD_SLICE, _THREAD_QUIET = 0.008, 0.1
_last_input = 0.0
# A mount or a dialog's answer passes through a few futures, which show in no queue.
_QUIET_TURNS = 8
_PATIENCE_SECONDS = 5.0  # slow work must not lock the keyboard
_UNPAINTED_SECONDS = 0.25
_FIRST_OF_A_PANEL = 3  # keys
_CHOSEN = "bold $background on $primary"


def key(keys: str, action: str, label: str, tooltip: str, *, show: bool = True) -> Binding:
    """With `show` off, the key is left to the help screen and the command palette."""
    return Binding(keys, action, label, id=label.replace(" ", "-"), tooltip=tooltip, show=show)


@dataclass
class Shortcut:
    node: DOMNode
    action: str
    label: str
    tooltip: str
    shown: bool
    key: str  # as Textual names it
    keys: list[str]  # as a person reads them

    @property
    def is_move(self) -> bool:
        return self.action.startswith(("step(", "page(", "jump(", "scroll_", "cursor_"))


def shortcuts(screen: Screen[Any]) -> list[Shortcut]:
    """Ours that would work now, those of the focused widget first."""
    found: dict[tuple[int, str], Shortcut] = {}
    for node, binding, enabled, tooltip in screen.active_bindings.values():
        if enabled and binding.id and tooltip:
            new = Shortcut(
                node, binding.action, binding.description, tooltip, binding.show, binding.key, []
            )
            each = found.setdefault((id(node), binding.action), new)
            each.keys.append(screen.app.get_key_display(binding))
    if screen.is_modal:
        # It hides the app's keys from that list, but help works there too.
        help_key = Shortcut(screen.app, "help", "help", "List the keys.", False, "f1", ["?", "f1"])
        found[id(screen.app), "help"] = help_key
    return list(found.values())


@dataclass
class _Act:
    depth: int  # how many screens were open
    began: float


_acts: WeakKeyDictionary[Worker[Any], _Act] = WeakKeyDictionary()


def note_input() -> None:
    global _last_input
    _last_input = time.monotonic()


async def yield_to_input() -> None:
    """Call between slices. A key that is held down slows the work, but cannot stop it."""
    await asyncio.sleep(0)
    await asyncio.sleep(max(0.0, _last_input + _QUIET_AFTER_INPUT - time.monotonic()))


def thread_yielder() -> Callable[[], None]:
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


def set_title(panel: Widget, title: Content | str, subtitle: Content | str = "") -> None:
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
    worker = widget.run_worker(attempt(widget, lambda: steps))
    _acts[worker] = _Act(len(widget.app.screen_stack), time.monotonic())


def _is_acting(app: App[Any]) -> bool:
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
    work: Callable[[], object] = partial(attempt, widget, start)
    widget.run_worker(work, group="load", exclusive=True)


async def attempt(widget: Widget, start: Callable[[], Awaitable[object]]) -> None:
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


class TextPanel(VerticalScroll):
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
        set_title(self, title)

    def compose(self) -> ComposeResult:
        yield self.text

    def show(self, text: Content) -> None:
        self.text.show(text)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # Text wraps, so the left and right keys are the screen's to use.
        return action not in ("scroll_left", "scroll_right")

    def action_copy(self) -> None:
        copy(self, unstyled(self.text.shown))


class KeyQueue:
    """Keys that arrive together keep their order and their target.

    Textual hands each key to the focused widget as it arrives, but runs its binding only once it
    has bubbled up to the app. So the keys behind it would be handed out before the dialog that it
    opens exists. Here a key waits until the one before it has had all its effects.
    """

    def __init__(self, app: App[Any], deliver: Callable[[Event], Awaitable[None]]) -> None:
        self._app, self._deliver = app, deliver
        self._waiting: deque[Event] = deque()
        self._task: asyncio.Task[None] | None = None

    def open(self) -> None:
        """Until the first screen is drawn its focus is not settled, so keys typed ahead wait."""
        self._task = asyncio.create_task(self._drain())

    @property
    def is_idle(self) -> bool:
        return self._task is not None and self._task.done()

    async def put(self, event: Event) -> None:
        """A key that comes alone is delivered at once."""
        if not self.is_idle:
            self._waiting.append(event)
        else:
            await self._deliver(event)
            self._task = asyncio.create_task(self._drain())

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _drain(self) -> None:
        await self._wait_until_idle()
        while self._waiting:
            # Painting costs more than a key does, and nobody could read every frame of a burst.
            until = time.monotonic() + _UNPAINTED_SECONDS
            if len(self._waiting) > 1:
                with self._app.batch_update():
                    while len(self._waiting) > 1 and time.monotonic() < until:
                        await self._release()
            if self._waiting:
                await self._release()

    async def _release(self) -> None:
        if not self._type_ahead():
            self._app.call_later(self._deliver, self._waiting.popleft())
        await self._wait_until_idle()

    def _type_ahead(self) -> bool:
        """Letters for a text field open nothing, so a run of them need not rest in between."""
        field, before = self._app.focused, len(self._waiting)
        while field and self._waiting and isinstance(event := self._waiting[0], Key):
            if not (event.is_printable and field.check_consume_key(event.key, event.character)):
                break
            field.post_message(self._waiting.popleft())
        return len(self._waiting) < before

    async def _wait_until_idle(self) -> None:
        since = time.monotonic()
        while True:
            # Actions run in the app's own queue, so this waits out one that is under way.
            reached = asyncio.Event()
            self._app.call_later(reached.set)
            await reached.wait()
            if await self._stays_quiet():
                if not _is_acting(self._app):
                    return
                await asyncio.sleep(0.002)
            if time.monotonic() > since + _PATIENCE_SECONDS:
                return

    async def _stays_quiet(self) -> bool:
        nodes: list[DOMNode] = []
        for screen in self._app.screen_stack[-2:]:
            nodes += screen.walk_children(DOMNode, with_self=True)
        for _ in range(_QUIET_TURNS):
            await asyncio.sleep(0)
            if self._app.message_queue_size or any(map(_is_busy, nodes)):
                return False
        return True


def _is_busy(node: DOMNode) -> bool:
    return node.is_running and node.message_queue_size > 0


class Bar(Widget):
    """Text at each end. The left gives way when they do not both fit."""

    ALLOW_SELECT = False
    _ends = (Content(), Content())

    def on_mount(self) -> None:
        self.auto_links = False

    def show(self, left: Content, right: Content | None = None) -> None:
        ends = (left, right or Content())
        if not all(new.is_same(old) for new, old in zip(ends, self._ends, strict=True)):
            self._ends = ends
            self.refresh()

    def render(self) -> Content:
        left, right = self._ends
        return Content.assemble(" ", fit(left, self.size.width - right.cell_length - 3), " ", right)


class TitleBar(Bar):
    def __init__(self, place: Content) -> None:
        super().__init__()
        self._ends = (joined([Content.styled("llmobs-tui", "bold $accent"), place]), Content())


class TabBar(Bar):
    def show_tabs(self, labels: Sequence[Content], current: int, right: Content) -> None:
        tabs = []
        for index, label in enumerate(labels):
            if index == current:
                tab = Content.styled(f" {index + 1} {label.plain} ", _CHOSEN)
            else:
                tab = Content.assemble((f" {index + 1} ", KEY), label.stylize_before(MUTED), " ")
            tabs.append(link(tab, f"screen.show_page({index})"))
        left = Content().join(tabs)
        self.show(
            left, right if left.cell_length + right.cell_length + 3 < self.size.width else None
        )


class KeyBar(Bar):
    """The next step, then as many of the keys that work now as fit. Each can be clicked.

    A screen's `next_steps` are labels of keys, with a slash between those that go together. The
    first that works now is the next step.
    """

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self._update())

    def on_resize(self) -> None:
        self._update()

    def _update(self) -> None:
        found: dict[str, Shortcut] = {}
        for each in shortcuts(self.screen):
            found.setdefault(each.label, each)  # a panel's key, before a page of the same name
        steps = getattr(self.screen, "next_steps", ("open", "back"))
        offered = ([label for label in step.split("/") if label in found] for step in steps)
        first = next(filter(None, offered), [])

        def hints(labels: Sequence[str]) -> Content:
            return joined((_hint(found[label], label in first) for label in labels), "  ")

        last = [label for label in ("help", "quit", "back") if label in found]
        shown = [label for label, each in found.items() if each.shown]
        labels = [label for label in dict.fromkeys([*first, *shown]) if label not in last]
        # The screen's own keys, such as pause, matter more than the last of a panel's.
        of_panel = [label for label in shown if found[label].node is not self.screen]
        spare = [label for label in of_panel[_FIRST_OF_A_PANEL:] if label not in first]
        room = self.size.width - hints(last).cell_length - 4
        while labels and hints(labels).cell_length > room:
            labels.remove(spare.pop() if spare else labels[-1])
        self.show(hints(labels), hints(last))


def _hint(shortcut: Shortcut, is_next: bool) -> Content:
    name, label = shortcut.keys[0], shortcut.label
    text = Content.styled(f" {name} {label} ", _CHOSEN) if is_next else keys((name, label))
    return link(text, f"app.simulate_key('{shortcut.key}')")
