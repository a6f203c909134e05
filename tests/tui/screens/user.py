"""A person at the keyboard: presses keys, and reads what is on the screen."""

import asyncio
import time
from unittest.mock import patch

from textual._compositor import Compositor
from textual._context import visible_screen_stack
from textual.events import Key, Paste
from textual.keys import _character_to_key, key_to_character

from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.tui.screens.app import LlmobsApp
from llmobs_tui.tui.screens.home import HomeScreen
from llmobs_tui.tui.screens.kinds import screen_for

SMALL, LARGE = (80, 24), (160, 48)
_PATIENCE_SECONDS = 90
_PAINT = Compositor.render_update
_LOADING_SECONDS = 0.2


def run_app(view, **options):
    return LlmobsApp(lambda: screen_for(RunSession(view), **options))


def home_app(folder):
    return LlmobsApp(lambda: HomeScreen(folder))


def key_event(key):
    """From a character, or from a key's name."""
    if len(key) == 1:
        return Key(_character_to_key(key), key)
    return Key(key, key_to_character(key))


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def lines(self):
        """What is drawn. Under a dialog, that includes the dimmed screen behind it."""
        visible_screen_stack.set(self.app._background_screens)
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def next_step(self):
        """What is lit on the bottom line."""
        bottom = self.app.screen._compositor.render_strips()[-1]
        unlit = next(iter(bottom)).style.bgcolor
        return " ".join(
            "".join(each.text for each in bottom if each.style.bgcolor != unlit).split()
        )

    async def picture(self):
        """Once the screen has stopped changing."""
        before = None
        while True:
            await self.pilot.pause(0.03)
            if before == (now := self.app.export_screenshot(simplify=True)):
                return now
            before = now

    async def press(self, *keys):
        """Each once the one before has had its effect. The pilot would sleep 40 ms a key."""
        for key in keys:
            self.app.post_message(key_event(key))
            await self.settle()

    async def settle(self):
        """Waits for the app's own queue of keys, and a moment for panels that are loading."""
        reached = asyncio.Event()
        if self.app.call_later(reached.set):
            while self._is_open and not (reached.is_set() and self.app._keys.is_idle):
                await asyncio.sleep(0.001)
        deadline = time.monotonic() + _LOADING_SECONDS
        while self._is_open and self._is_loading and time.monotonic() < deadline:
            await asyncio.sleep(0.001)
        if self._is_open:
            await self.app.animator.wait_until_complete()
            self.app.screen._on_timer_update()  # lays it out now, not at the next frame
            await self.pilot._wait_for_screen()

    @property
    def _is_open(self):
        return self.app.is_running and self.app.return_code is None

    @property
    def _is_loading(self):
        return any(each.group == "load" and not each.is_finished for each in self.app.workers)

    async def type(self, text):
        """As a terminal pastes it, which is quicker than a key at a time."""
        self.app.post_message(Paste(text))
        await self.settle()

    async def click(self, words, times=1):
        await self.pilot.pause()  # a scroll may still be on its way
        y, line = next((y, line) for y, line in enumerate(self.lines) if words in line)
        await self.pilot.click(offset=(line.index(words), y), times=times)

    async def until(self, condition, what="the condition"):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"Waited in vain for {what}:\n{self.text}"
            await asyncio.sleep(0.01)

    async def sees(self, *phrases, without=()):
        """Waits for the phrases. Runs of spaces count as one."""

        def shown():
            text = " ".join(self.text.split())
            return all(p in text for p in phrases) and not any(p in text for p in without)

        await self.until(shown, f"{phrases} without {without}")


def use(app, steps, size=SMALL):
    """Runs `async def steps(user)` against the app."""

    async def main():
        async with app.run_test(size=size, notifications=True) as pilot:
            await steps(User(pilot))

    with (
        patch.object(Compositor, "render_update", _only_for_a_picture),
        patch("llmobs_tui.engine.jobs.session.REPAINT_SECONDS", 0.05),
        patch("llmobs_tui.tui.text.panel._QUIET_AFTER_INPUT", 0),
    ):
        asyncio.run(main())


def _only_for_a_picture(compositor, full=False, screen_stack=None, simplify=False):
    """Frames that nobody sees take a third of a test's time. `User.lines` draws its own."""
    if full:
        return _PAINT(compositor, full, screen_stack, simplify)
    compositor._dirty_regions.clear()
    return None


async def improve(user):
    """From the ways in to the form of a run."""
    await user.sees("Improve the app")
    await user.press("G", "enter")
    await user.sees("New run")
