"""The first frame, painted while a command loads the screen that it opens."""

import asyncio
from collections.abc import Callable
from typing import TypeAlias

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import Screen

from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.tui.screens.app import LlmobsApp
from llmobs_tui.tui.text.bars import KeyBar, TitleBar
from llmobs_tui.tui.text.content import MUTED, line
from llmobs_tui.tui.text.panel import Text, key

# Does its importing and reading on a thread, and gives back what makes the screen.
Loader: TypeAlias = Callable[[], Callable[[], Screen[None]]]


class OpeningScreen(Screen[None]):
    BINDINGS = [key("q", "app.quit", "quit", "Quit.")]

    def __init__(self, place: str, doing: str, load: Loader) -> None:
        super().__init__()
        self._place, self._doing, self._load = place, doing, load
        self.failure: ExpectedError | OSError | None = None

    def compose(self) -> ComposeResult:
        waiting = Text(id="waiting")
        waiting.show(Content.styled(self._doing, MUTED))
        yield TitleBar(line(self._place))
        yield waiting
        yield KeyBar()

    def on_mount(self) -> None:
        self.call_after_refresh(self.run_worker, self._open)

    async def _open(self) -> None:
        try:
            make_screen = await asyncio.to_thread(self._load)
            screen = make_screen()
        except (ExpectedError, OSError) as error:
            self.failure = error
            self.app.exit()
        else:
            await self.app.push_screen(screen, lambda _: self.app.exit())


def show_when_loaded(place: str, doing: str, load: Loader) -> None:
    """Until the person quits. What cannot be opened ends the app, and is raised."""
    opening = OpeningScreen(place, doing, load)
    LlmobsApp(lambda: opening).run()
    if opening.failure:
        raise opening.failure
