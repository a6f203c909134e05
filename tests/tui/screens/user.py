"""A person at the keyboard: presses keys, and reads what is on the screen."""

import asyncio
import time

from textual.events import Paste

from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.tui.screens.app import LlmobsApp
from llmobs_tui.tui.screens.home import HomeScreen
from llmobs_tui.tui.screens.run import RunScreen

SMALL, LARGE = (80, 24), (160, 48)
_PATIENCE_SECONDS = 90


def run_app(view, **options):
    return LlmobsApp(lambda: RunScreen(RunSession(view), **options))


def home_app(folder):
    return LlmobsApp(lambda: HomeScreen(folder))


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def lines(self):
        """What is drawn. Under a dialog, that includes the dimmed screen behind it."""
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    @property
    def text(self):
        return "\n".join(self.lines)

    async def picture(self):
        """Once the screen has stopped changing."""
        before = None
        while True:
            await self.pilot.pause(0.05)
            if before == (now := self.app.export_screenshot(simplify=True)):
                return now
            before = now

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def type(self, text):
        """As a terminal pastes it, which is quicker than a key at a time."""
        self.app.post_message(Paste(text))
        await self.pilot.pause()

    async def click(self, words, times=1):
        y, line = next((y, line) for y, line in enumerate(self.lines) if words in line)
        await self.pilot.click(offset=(line.index(words), y), times=times)

    async def until(self, condition, what="the condition"):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"Waited in vain for {what}:\n{self.text}"
            await asyncio.sleep(0.02)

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

    asyncio.run(main())


async def improve(user):
    """From the ways in to the form of a run."""
    await user.sees("Improve the app")
    await user.press("G", "enter")
    await user.sees("New run")
