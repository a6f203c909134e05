"""The Exports panel: every request to Datadog, as its receipt is written."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from textual.content import Content
from textual.message import Message

from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.export import ExportResult, LoggedRequest, RequestLog
from llmobs_tui.tui.dialogs.reading import Pager
from llmobs_tui.tui.text.content import BAD, GOOD, MUTED, WARN, fit, joined, line
from llmobs_tui.tui.text.panel import key, set_title, toast
from llmobs_tui.tui.text.row_list import RowList

_POLL_S = 0.25
_WIDE = 76


class ExportsPanel(RowList[LoggedRequest]):
    HELP = """Each row is one request to Datadog and what became of it. Undelivered requests come
    first, then the newest. They stay in the outbox, on disk, until a retry delivers them."""
    BINDINGS = [key("r", "retry", "retry", "Send what is undelivered again.")]

    @dataclass
    class Retried(Message, bubble=False):
        error: str | None

    def __init__(self, source: Path | RequestLog, retry: Callable[[], ExportResult] | None) -> None:
        """`source` is an outbox, or a log of several. `retry` may block: it runs on a thread."""
        super().__init__()
        self._retry = retry
        self._request_log = RequestLog([source]) if isinstance(source, Path) else source
        self._requests = 0
        self._waiting = 0
        self._undelivered = 0
        self._is_retrying = False
        self._shown: tuple[object, ...] | None = None

    def on_mount(self) -> None:
        self.poll()
        self.set_interval(_POLL_S, self.poll)

    def poll(self) -> None:
        with suppress(OSError):
            now = (self._request_log.refresh(), self._is_retrying)
            if now != self._shown:
                self._shown = now
                self._show()

    def _show(self) -> None:
        requests = self._request_log.requests()
        self._requests = len(requests)
        self._undelivered = sum(each.is_undelivered for each in requests)
        self._waiting = self._request_log.waiting_rows()
        stays_on_top = self.cursor == 0
        self.show(requests, "Nothing has been sent to Datadog.")
        if stays_on_top:
            self.move_to(0)
        set_title(self, "Exports", self._counts())
        self.refresh_bindings()

    def _counts(self) -> Content:
        return joined(
            [
                "retrying…" if self._is_retrying else None,
                counted(self._requests, "request") if self._requests else None,
                line(f"{self._undelivered:,} failed", BAD) if self._undelivered else None,
                line(f"{counted(self._waiting, 'row')} waiting", WARN) if self._waiting else None,
            ]
        )

    def identity(self, row: LoggedRequest) -> tuple[Path, str]:
        return row.outbox, row.receipt.key

    def draw(self, row: LoggedRequest, width: int) -> Content:
        receipt = row.receipt
        style = GOOD if receipt.ok else BAD if row.is_undelivered else WARN
        cells = [
            line("✓" if receipt.ok else "✗", style),
            line(receipt.time[11:19], MUTED),
            fit(line(receipt.kind), 10 if width >= _WIDE else 5),
            fit(f"{receipt.rows:>5,} {'row' if receipt.rows == 1 else 'rows'}", 10),
        ]
        if width >= _WIDE:
            cells += [
                Content(f"{receipt.bytes / 1000:>7,.1f} kB "),
                fit(line(receipt.destination, MUTED), min(24, width // 5)),
            ]
        return Content(" ").join([*cells, " " + line(row.outcome(), style)])

    def action_choose(self) -> None:
        if (request := self.current) is not None:
            self.app.push_screen(Pager("Request", request.details()))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "retry":
            has_work = bool(self._undelivered or self._waiting)
            return self._retry is not None and has_work and not self._is_retrying
        return action != "choose" or self.current is not None

    def action_retry(self) -> None:
        self._is_retrying = True
        self.poll()
        threading.Thread(target=self._run_retry, daemon=True).start()

    def _run_retry(self) -> None:
        error = None
        try:
            assert self._retry is not None
            error = "\n".join(self._retry().errors) or None
        except (ExpectedError, OSError) as failure:
            error = str(failure)
        finally:
            self.post_message(self.Retried(error))

    def on_exports_panel_retried(self, message: Retried) -> None:
        self._is_retrying = False
        self.poll()
        if message.error:
            toast(self, message.error, is_error=True)
