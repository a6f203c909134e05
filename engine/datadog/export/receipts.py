"""What became of each request to Datadog. The Exports panel lists these."""

from pathlib import Path

from filelock import FileLock

from llmobs_tui.engine.base.files import LineAppender
from llmobs_tui.engine.base.values import Record

RECEIPTS_FILE = "receipts.jsonl"


class Receipt(Record):
    key: str  # names the payload: a later receipt with the same key is a retry of it
    time: str
    kind: str  # spans, evals, score, experiment, dataset, traces
    destination: str
    rows: int
    bytes: int
    status_code: int | None
    attempts: int
    seconds: float
    ok: bool
    retriable: bool
    expired: bool = False
    error: str | None = None
    reply: str = ""
    row_summaries: list[str] = []


def append_receipt(outbox: Path, receipt: Receipt) -> None:
    outbox.mkdir(parents=True, exist_ok=True)
    with FileLock(outbox / "receipts.lock"):
        log = LineAppender(outbox / RECEIPTS_FILE)
        try:
            log.append(receipt.model_dump_json())
        finally:
            log.close()
