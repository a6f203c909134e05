"""`export` in a terminal: the Exports panel, above the export's result."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from textual.app import ComposeResult
from textual.message import Message
from textual.screen import Screen

from llmobs_tui.engine.jobs.export import ExportResult, RequestLog, export_summary
from llmobs_tui.tui.text.content import MUTED, line
from llmobs_tui.tui.text.document import render
from llmobs_tui.tui.text.panel import KeyBar, TextPanel, key
from llmobs_tui.tui.widgets.exports_panel import ExportsPanel


class ExportScreen(Screen[None]):
    """Runs `work` on a thread. Afterwards, `wait` gives the result, retries included."""

    next_steps = ("retry", "quit")
    BINDINGS = [key("q,escape", "app.quit", "quit", "Quit. What is unsent stays in the outbox.")]

    class Ended(Message):
        pass

    def __init__(
        self,
        outboxes: Sequence[Path],
        work: Callable[[], ExportResult],
        retry: Callable[[], ExportResult],
    ) -> None:
        super().__init__()
        self._work, self._retry = work, retry
        self._result = ExportResult()
        self._crash: Exception | None = None
        self._busy = threading.Lock()
        self._summary = TextPanel("Result")
        self._panel = ExportsPanel(RequestLog(outboxes, only_new=True), self._try_again)

    def compose(self) -> ComposeResult:
        yield self._panel
        yield self._summary
        yield KeyBar()

    def on_mount(self) -> None:
        self._panel.focus()
        self._summary.show(line("Checking and sending…", MUTED))
        self._busy.acquire()
        threading.Thread(target=self._export, daemon=True).start()

    def wait(self) -> ExportResult:
        with self._busy:
            if self._crash:
                raise self._crash
            return self._result

    def _export(self) -> None:
        try:
            self._result = self._work()
        except Exception as error:  # raised again by `wait`, once the screen is gone
            self._crash = error
        finally:
            self._busy.release()
        self.post_message(self.Ended())

    def _try_again(self) -> ExportResult:
        with self._busy:
            again = self._retry()
            delivered = [request for request in self._result.requests if request.ok]
            self._result.failed, self._result.errors, self._result.requests = 0, [], delivered
            self._result.add(again)
        self.post_message(self.Ended())
        return again

    def on_export_screen_ended(self) -> None:
        if self._crash:
            self.app.exit()
            return
        self._summary.show(render(export_summary(self._result).blocks, self.size.width))
        self._panel.poll()
