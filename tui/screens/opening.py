"""The first frame of `audit`, painted before the code that reads runs is imported."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import Screen

from llmobs_tui.engine.base.errors import ExpectedError
from llmobs_tui.tui.text.bars import KeyBar, TitleBar
from llmobs_tui.tui.text.content import MUTED, line
from llmobs_tui.tui.text.panel import Text
from llmobs_tui.tui.text.shortcuts import key

if TYPE_CHECKING:
    from llmobs_tui.engine.store.view import RunView


class OpeningScreen(Screen[None]):
    BINDINGS = [key("q", "app.quit", "quit", "Quit.")]

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.failure: ExpectedError | OSError | None = None

    def compose(self) -> ComposeResult:
        waiting = Text(id="waiting")
        waiting.show(Content.styled("Reading the run…", MUTED))
        yield TitleBar(line(self._path.name))
        yield waiting
        yield KeyBar()

    def on_mount(self) -> None:
        self.call_after_refresh(self.run_worker, self._open)

    async def _open(self) -> None:
        try:
            view = await asyncio.to_thread(self._read)
        except (ExpectedError, OSError) as error:
            self.failure = error
            self.app.exit()
            return
        from llmobs_tui.tui.screens.run import RunScreen

        await self.app.push_screen(RunScreen(view))

    def _read(self) -> "RunView":
        from llmobs_tui.engine.importers.opening import open_run

        return open_run(self._path)
