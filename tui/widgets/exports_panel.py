"""The Exports panel: every request to Datadog, as its receipt is written."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from textual.content import Content
from textual.message import Message

from llmobs_tui.engine.base.errors import ExpectedError
from llmobs_tui.engine.base.files import read_lines
from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.datadog.export.receipts import RECEIPTS_FILE, Receipt
from llmobs_tui.tui.text.content import BAD, GOOD, MUTED, WARN, fit, joined, line
from llmobs_tui.tui.text.panel import entitle, toast
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.text.shortcuts import key

_POLL_S = 0.25
_RECEIPTS_PER_POLL = 500
_WRITES = ("spans", "evals", "score", "experiment")  # a failed read leaves nothing to deliver
_WIDE = 76


@dataclass(frozen=True, slots=True)
class _Entry:
    receipt: Receipt  # without its rows, which are read from `offset` when they are asked for
    outbox: Path
    offset: int

    @property
    def is_undelivered(self) -> bool:
        return not self.receipt.ok and not self.receipt.expired and self.receipt.kind in _WRITES


class ExportsPanel(RowList[_Entry]):
    HELP = """Each row is one request to Datadog and what became of it. Undelivered requests come
    first, then the newest. They stay in the outbox, on disk, until a retry delivers them."""
    BINDINGS = [key("r", "retry", "retry", "Send what is undelivered again.")]

    @dataclass
    class Retried(Message, bubble=False):
        error: str | None

    def __init__(self, outbox: Path, retry: Callable[[], object] | None) -> None:
        """`retry` may block: it is called on a thread."""
        super().__init__()
        self._retry = retry
        self._read_up_to = {outbox: 0}
        self._entries: dict[tuple[Path, str], _Entry] = {}
        self._waiting = 0
        self._undelivered = 0
        self._is_retrying = False
        self._shown: tuple[object, ...] | None = None

    def follow(self, starts: dict[Path, int]) -> None:
        """Show these outboxes, each from a byte of its receipts on."""
        self._read_up_to = dict(starts)

    def on_mount(self) -> None:
        self.poll()
        self.set_interval(_POLL_S, self.poll)

    def poll(self) -> None:
        with suppress(OSError):
            for outbox in self._read_up_to:
                self._read(outbox)
            now = (*self._read_up_to.values(), self._is_retrying, *self._job_times())
            if now != self._shown:
                self._shown = now
                self._show()

    def _job_times(self) -> list[int]:
        folders = (outbox / "jobs" for outbox in self._read_up_to)
        return [each.stat().st_mtime_ns for folder in folders for each in folder.glob("*")]

    def _read(self, outbox: Path) -> None:
        lines = read_lines(outbox / RECEIPTS_FILE, self._read_up_to[outbox])
        for offset, text in islice(lines, _RECEIPTS_PER_POLL):
            self._read_up_to[outbox] = offset + len(text)
            with suppress(ValueError):  # a damaged line costs its own row only
                receipt = Receipt.model_validate_json(text).model_copy(update={"row_summaries": []})
                self._entries.pop((outbox, receipt.key), None)
                self._entries[outbox, receipt.key] = _Entry(receipt, outbox, offset)

    def _show(self) -> None:
        entries = list(reversed(self._entries.values()))
        entries.sort(key=lambda each: not each.is_undelivered)
        self._undelivered = sum(each.is_undelivered for each in entries)
        self._waiting = self._count_waiting()
        stays_on_top = self.cursor == 0
        self.show(entries, "Nothing has been sent to Datadog.")
        if stays_on_top:
            self.move_to(0)
        entitle(self, "Exports", self._standing())
        self.refresh_bindings()

    def _count_waiting(self) -> int:
        """Rows that a kill or a halt left behind have no receipt, so the outbox is asked."""
        outboxes = [outbox for outbox in self._read_up_to if (outbox / "jobs").is_dir()]
        if not outboxes:
            return 0
        from llmobs_tui.engine.datadog.export.outbox import waiting_rows

        return sum(map(waiting_rows, outboxes))

    def _standing(self) -> Content:
        return joined(
            [
                "retrying…" if self._is_retrying else None,
                counted(len(self._entries), "request") if self._entries else None,
                line(f"{self._undelivered:,} failed", BAD) if self._undelivered else None,
                line(f"{counted(self._waiting, 'row')} waiting", WARN) if self._waiting else None,
            ]
        )

    def identity(self, row: _Entry) -> tuple[Path, str]:
        return row.outbox, row.receipt.key

    def draw(self, row: _Entry, width: int) -> Content:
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
        return Content(" ").join([*cells, " " + line(_fate_of(receipt), style)])

    def action_choose(self) -> None:
        from llmobs_tui.tui.dialogs.pager import Pager

        if (entry := self.current) is not None:
            receipt = entry.receipt
            with suppress(OSError, StopIteration, ValueError):
                _, text = next(read_lines(entry.outbox / RECEIPTS_FILE, entry.offset))
                receipt = Receipt.model_validate_json(text)
            self.app.push_screen(Pager("Request", _details_of(receipt)))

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
            error = "\n".join(getattr(self._retry(), "errors", ())) or None
        except (ExpectedError, OSError) as failure:
            error = str(failure)
        finally:
            self.post_message(self.Retried(error))

    def on_exports_panel_retried(self, message: Retried) -> None:
        self._is_retrying = False
        self.poll()
        if message.error:
            toast(self, message.error, is_error=True)


def _fate_of(receipt: Receipt) -> str:
    tries = f" ({counted(receipt.attempts, 'attempt')})" if receipt.attempts > 1 else ""
    if receipt.ok:
        return f"{receipt.status_code or 'done'} in {receipt.seconds * 1000:,.0f} ms{tries}"
    return f"{'expired: ' if receipt.expired else ''}{receipt.error or 'failed'}{tries}"


def _details_of(receipt: Receipt) -> str:
    facts = {
        "Result": _fate_of(receipt),
        "Destination": receipt.destination,
        "Time": f"{receipt.time}, for {receipt.seconds:.3f} s",
        "Payload": f"{receipt.kind}, {counted(receipt.rows, 'row')}, {receipt.bytes:,} bytes",
    }
    if not receipt.ok and not receipt.expired:
        facts["Retry"] = "may succeed" if receipt.retriable else "fails until the cause is mended"
    return "\n".join(
        [
            *(f"{label:<13}{value}" for label, value in facts.items()),
            *("", "Reply", receipt.reply or "(empty)"),
            *("", "Rows", *(receipt.row_summaries or ["(not recorded)"])),
        ]
    )
