"""`export` in a terminal: the Exports panel, above what the export came to."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from textual.app import ComposeResult
from textual.message import Message
from textual.screen import Screen

from llmobs_tui.engine.datadog.export.delivery import Outcome
from llmobs_tui.engine.datadog.export.receipts import RECEIPTS_FILE
from llmobs_tui.engine.datadog.export.wording import problems_in_words, totals_in_words
from llmobs_tui.tui.text.bars import KeyBar
from llmobs_tui.tui.text.content import BAD, GOOD, MUTED, line, plain, stacked
from llmobs_tui.tui.text.panel import Document
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.exports_panel import ExportsPanel


class ExportScreen(Screen[None]):
    """Runs `work` on a thread. Afterwards, `wait` gives the outcome, retries included."""

    DEFAULT_CSS = "ExportScreen Document.panel { height: auto; max-height: 40%; }"
    BINDINGS = [key("q,escape", "app.quit", "quit", "Quit. What is unsent stays in the outbox.")]

    @dataclass
    class Ended(Message):
        crashed: bool

    def __init__(
        self,
        outboxes: Sequence[Path],
        work: Callable[[], Outcome],
        retry: Callable[[], Outcome],
    ) -> None:
        super().__init__()
        self._work, self._retry = work, retry
        self._outcome = Outcome()
        self._crash: Exception | None = None
        self._busy = threading.Lock()
        self._summary = Document("Result")
        self._panel = ExportsPanel(outboxes[0], self._try_again)
        logs = {outbox: outbox / RECEIPTS_FILE for outbox in outboxes}
        self._panel.follow(
            {at: log.stat().st_size if log.exists() else 0 for at, log in logs.items()}
        )

    def compose(self) -> ComposeResult:
        yield self._panel
        yield self._summary
        yield KeyBar()

    def on_mount(self) -> None:
        self._panel.focus()
        self._summary.show(line("Checking and sending…", MUTED))
        self._busy.acquire()
        threading.Thread(target=self._export, daemon=True).start()

    def wait(self) -> Outcome:
        with self._busy:
            if self._crash:
                raise self._crash
            return self._outcome

    def _export(self) -> None:
        try:
            self._outcome = self._work()
        except Exception as error:  # raised again by `wait`, once the screen is gone
            self._crash = error
        finally:
            self._busy.release()
        self.post_message(self.Ended(crashed=self._crash is not None))

    def _try_again(self) -> None:
        with self._busy:
            again = self._retry()
            delivered = [request for request in self._outcome.requests if request.ok]
            self._outcome.failed, self._outcome.errors, self._outcome.requests = 0, [], delivered
            self._outcome.add(again)
        self.post_message(self.Ended(crashed=False))

    def on_export_screen_ended(self, message: Ended) -> None:
        if message.crashed:
            self.app.exit()
            return
        outcome = self._outcome
        totals = line(totals_in_words(outcome), f"bold {GOOD if outcome.ok else BAD}")
        self._summary.show(stacked([totals, *map(plain, problems_in_words(outcome))]))
        self._panel.poll()
