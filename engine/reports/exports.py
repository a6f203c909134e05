"""What has gone to Datadog and what still waits, for the terminal and the screen alike."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from llmobs_tui.engine.core.files import read_lines
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.datadog.export.delivery import DeliveryResult
from llmobs_tui.engine.datadog.outbox import RECEIPTS_FILE, Receipt, waiting_rows

# Screens take the type of a delivery's result from here too.
__all__ = ["DeliveryResult", "LoggedRequest", "RequestLog", "problems_in_words", "totals_in_words"]

_MOST_LISTED = 20
_RECEIPTS_PER_READ = 500
_WRITES = ("spans", "evals", "score", "experiment")  # a failed read leaves nothing to deliver


@dataclass(frozen=True, slots=True)
class LoggedRequest:
    receipt: Receipt  # without its rows, which are read from `offset` when they are asked for
    outbox: Path
    offset: int

    @property
    def is_undelivered(self) -> bool:
        return not self.receipt.ok and not self.receipt.expired and self.receipt.kind in _WRITES

    def fate(self) -> str:
        receipt = self.receipt
        tries = f" ({counted(receipt.attempts, 'attempt')})" if receipt.attempts > 1 else ""
        if receipt.replaced:
            return "not sent: a later update replaced it"
        if receipt.ok:
            return f"{receipt.status_code or 'done'} in {receipt.seconds * 1000:,.0f} ms{tries}"
        return f"{'expired: ' if receipt.expired else ''}{receipt.error or 'failed'}{tries}"

    def details(self) -> str:
        receipt = self.receipt
        with suppress(OSError, StopIteration, ValueError):
            _, text = next(read_lines(self.outbox / RECEIPTS_FILE, self.offset))
            receipt = Receipt.model_validate_json(text)
        facts = {
            "Result": self.fate(),
            "Destination": receipt.destination,
            "Time": f"{receipt.time}, for {receipt.seconds:.3f} s",
            "Payload": f"{receipt.kind}, {counted(receipt.rows, 'row')}, {receipt.bytes:,} bytes",
        }
        if not receipt.ok and not receipt.expired:
            facts["Retry"] = (
                "may succeed" if receipt.retriable else "fails until the cause is fixed"
            )
        return "\n".join(
            [
                *(f"{label:<13}{value}" for label, value in facts.items()),
                *("", "Reply", receipt.reply or "(empty)"),
                *("", "Rows", *(receipt.row_summaries or ["(not recorded)"])),
            ]
        )


class RequestLog:
    """Follows the receipts of some outboxes as they are written."""

    def __init__(self, outboxes: Sequence[Path], *, only_new: bool = False) -> None:
        self._read_up_to = dict.fromkeys(outboxes, 0)
        for outbox in outboxes:
            if only_new and (outbox / RECEIPTS_FILE).exists():
                self._read_up_to[outbox] = (outbox / RECEIPTS_FILE).stat().st_size
        self._latest: dict[tuple[Path, str], LoggedRequest] = {}

    def refresh(self) -> tuple[int, ...]:
        """Reads on, and gives a value that differs whenever there is something new to show."""
        for outbox in self._read_up_to:
            self._read(outbox)
        jobs = (job for outbox in self._read_up_to for job in (outbox / "jobs").glob("*"))
        return *self._read_up_to.values(), *(job.stat().st_mtime_ns for job in jobs)

    def requests(self) -> list[LoggedRequest]:
        """The undelivered first, and then the newest."""
        newest_first = reversed(self._latest.values())
        return sorted(newest_first, key=lambda each: not each.is_undelivered)

    def waiting_rows(self) -> int:
        """Rows that a kill or a halt left behind have no receipt, so the outbox is asked."""
        return sum(map(waiting_rows, self._read_up_to))

    def _read(self, outbox: Path) -> None:
        lines = read_lines(outbox / RECEIPTS_FILE, self._read_up_to[outbox])
        for offset, text in islice(lines, _RECEIPTS_PER_READ):
            self._read_up_to[outbox] = offset + len(text)
            with suppress(ValueError):  # a damaged line costs its own row only
                receipt = Receipt.model_validate_json(text).replace(row_summaries=[])
                self._latest.pop((outbox, receipt.key), None)
                self._latest[outbox, receipt.key] = LoggedRequest(receipt, outbox, offset)


def totals_in_words(result: DeliveryResult) -> str:
    return (
        f"{counted(result.sent, 'row')} sent, {result.failed:,} failed, "
        f"{len(result.invalid):,} invalid."
    )


def problems_in_words(result: DeliveryResult) -> list[str]:
    causes: Counter[str] = Counter()
    for request in result.requests:
        if not request.ok:
            causes[f"{request.destination}: {request.error}"] += request.rows
    invalid = [f"Line {row.line}: {row.reason}." for row in result.invalid[:_MOST_LISTED]]
    if (more := len(result.invalid) - _MOST_LISTED) > 0:
        invalid.append(f"{counted(more, 'more row')} invalid; --json lists them all.")
    failed = causes.most_common(_MOST_LISTED) if result.failed else []
    return [
        *result.errors,
        *(f"{counted(rows, 'row')} did not reach {cause}" for cause, rows in failed),
        *invalid,
        *(f"Warning: {warning}" for warning in result.warnings),
    ]
