"""Keys that arrive together keep their order and their target.

Textual hands each key to the focused widget as it arrives, but runs its binding only once it has
bubbled up to the app. So the keys behind it would be handed out before the dialog that it opens
exists. Here a key waits until all that the one before it set off has come to rest.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from textual.app import App
from textual.dom import DOMNode
from textual.events import Event, Key

from llmobs_tui.tui.text.panel import is_acting

# A mount or a dialog's answer passes through a few futures, which show in no queue.
_QUIET_TURNS = 8
# Slow work must not lock the keyboard.
_PATIENCE_SECONDS = 5.0
_UNPAINTED_SECONDS = 0.25


class KeyQueue:
    def __init__(self, app: App[Any], deliver: Callable[[Event], Awaitable[None]]) -> None:
        self._app, self._deliver = app, deliver
        self._waiting: deque[Event] = deque()
        self._task: asyncio.Task[None] | None = None

    def open(self) -> None:
        """Until the first screen is drawn its focus is not settled, so keys typed ahead wait."""
        self._task = asyncio.create_task(self._drain())

    async def put(self, event: Event) -> None:
        """A key that comes alone is delivered at once."""
        if self._task is None or not self._task.done():
            self._waiting.append(event)
        else:
            await self._deliver(event)
            self._task = asyncio.create_task(self._drain())

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _drain(self) -> None:
        await self._rest()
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
        await self._rest()

    def _type_ahead(self) -> bool:
        """Letters for a text field open nothing, so a run of them need not rest in between."""
        field, before = self._app.focused, len(self._waiting)
        while field and self._waiting and isinstance(event := self._waiting[0], Key):
            if not (event.is_printable and field.check_consume_key(event.key, event.character)):
                break
            field.post_message(self._waiting.popleft())
        return len(self._waiting) < before

    async def _rest(self) -> None:
        since = time.monotonic()
        while True:
            # Actions run in the app's own queue, so this waits out one that is under way.
            reached = asyncio.Event()
            self._app.call_later(reached.set)
            await reached.wait()
            if await self._stays_quiet():
                if not is_acting(self._app):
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
