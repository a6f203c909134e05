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
from llmobs_tui.tui.dialogs.common import Pager
from llmobs_tui.tui.text.content import BAD, GOOD, MUTED, WARN, fit, joined, line
from llmobs_tui.tui.text.panel import key, set_title, toast
from llmobs_tui.tui.text.row_list import RowList

_POLL_S = 0.25
_ROOM_FOR_SIZE = 100


class ExportsPanel(RowList[LoggedRequest]):
    HELP = """Each row is one request to Datadog and what became of it. Undelivered requests come
    first, then the newest. They stay in the outbox, on disk, until a retry delivers them. Enter
    shows the reply, the rows and the failures before it."""
    BINDINGS = [key("r", "retry", "retry", "Send what is undelivered again.")]

    @dataclass
    class Retried(Message, bubble=False):
        error: str | None

    def __init__(self, source: Path | RequestLog, retry: Callable[[], ExportResult]) -> None:
        """`source` is an outbox, or a log of several. `retry` may block: it runs on a thread."""
        super().__init__()
        self._retry = retry
        self._request_log = RequestLog([source]) if isinstance(source, Path) else source
        self._destinations: set[str] = set()
        self._has_work = False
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
        failed = sum(each.is_undelivered for each in requests)
        waiting = self._request_log.waiting_rows()
        self._has_work = bool(failed or waiting)
        self._destinations = {each.receipt.destination for each in requests}
        stays_on_top = self.cursor == 0
        self.show(requests, "Nothing has been sent to Datadog.")
        if stays_on_top:
            self.move_to(0)
        counts = [
            "retrying…" if self._is_retrying else None,
            counted(len(requests), "request") if requests else None,
            "older ones not kept" if self._request_log.is_trimmed else None,
            line(f"{failed:,} failed", BAD) if failed else None,
            line(f"{counted(waiting, 'row')} waiting", WARN) if waiting else None,
        ]
        only = line(min(self._destinations), MUTED) if len(self._destinations) == 1 else None
        set_title(self, joined(["Exports", only]), joined(counts))
        self.refresh_bindings()

    def identity(self, row: LoggedRequest) -> tuple[Path, str]:
        return row.outbox, row.receipt.key

    def draw(self, row: LoggedRequest, width: int) -> Content:
        receipt = row.receipt
        style = GOOD if receipt.ok else BAD if row.is_undelivered else WARN
        cells = [
            line("✓" if receipt.ok else "✗", style),
            line(receipt.time[11:19], MUTED),
            fit(line(receipt.kind), 10),
            fit(f"{receipt.rows:>5,} {'row' if receipt.rows == 1 else 'rows'}", 10),
        ]
        if width >= _ROOM_FOR_SIZE:
            cells.append(Content(f"{receipt.bytes / 1000:>7,.1f} kB"))
        # The address comes last, so that it is cut before the outcome is.
        where = line(receipt.destination, MUTED) if len(self._destinations) > 1 else None
        return Content(" ").join([*cells, " " + joined([line(row.outcome(), style), where])])

    def action_choose(self) -> None:
        if (request := self.current) is not None:
            self.app.push_screen(Pager("Request", request.details()))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "retry":
            return self._has_work and not self._is_retrying
        return super().check_action(action, parameters)

    def action_retry(self) -> None:
        self._is_retrying = True
        self.poll()
        threading.Thread(target=self._run_retry, daemon=True).start()

    def _run_retry(self) -> None:
        error = None
        try:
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
