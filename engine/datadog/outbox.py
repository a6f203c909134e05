"""The outbox: everything for Datadog is stored here before it is sent.

    receipts.jsonl        the result of each request, as far back as its size allows
    jobs/NAME/            one export, or one report to an experiment
        job.json          what it is and where it goes; `rows` is set once all is queued
        requests.jsonl    a line for each request: a header, a tab, the body
        sent.N            a line for each request that destination N has accepted

An export's request is recorded after it is sent, so a kill may send it twice. A report's status
is recorded before, so a kill leaves it unknown, and a score then waits for `export retry`.
"""

import json
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, TypeAlias

from filelock import FileLock, Timeout
from pydantic import Field

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.experiment import Destination
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import LineAppender, read_lines, write_atomically
from llmobs_tui.engine.core.values import Fields, Json, Record
from llmobs_tui.engine.store.upgrade import upgrade_outbox

FORMAT_VERSION = 1
RECEIPTS_FILE = "receipts.jsonl"
TRIMMED = b'{"trimmed":true}\n'  # the first line of receipts that no longer go back to the start

_MOST_RECEIPT_BYTES = 4_000_000
_REPORTS_LOCK_TIMEOUT_S = 30.0
_WRITES = ("spans", "evals", "score", "experiment")  # a failed read leaves nothing to deliver

# "sending" is written before a call goes out. One that is found later was cut off by a kill.
ReportStatus: TypeAlias = Literal[
    "queued", "waiting", "sending", "unknown", "refused", "expired", "replaced", "delivered"
]


class Receipt(Record):
    key: str  # names the payload: a later receipt with the same key is a retry of it
    time: str = Field(default_factory=clock.now)
    kind: str  # spans, evals, score, experiment, check, dataset or traces
    destination: str
    rows: int
    bytes: int
    status_code: int | None = None
    attempts: int = 0
    seconds: float = 0.0
    ok: bool
    retriable: bool = False
    expired: bool = False
    replaced: bool = False  # an update that was not sent, since a later one took its place
    error: str | None = None
    reply: str = ""
    row_summaries: list[str] = []

    @property
    def is_undelivered(self) -> bool:
        return not self.ok and not self.expired and self.kind in _WRITES


def append_receipt(outbox: Path, receipt: Receipt) -> None:
    path = outbox / RECEIPTS_FILE
    with FileLock(outbox / "receipts.lock"):
        with closing(LineAppender(path)) as log:
            log.append(receipt.model_dump_json())
        if log.size > _MOST_RECEIPT_BYTES:
            _trim(path)


def _trim(path: Path) -> None:
    """To half of the limit: the undelivered first, and then the newest."""
    latest: dict[str, tuple[bool, int, bytes]] = {}
    for offset, line in read_lines(path):
        with suppress(ValueError):
            receipt = Receipt.model_validate_json(line)
            latest[receipt.key] = receipt.is_undelivered, offset, line
    kept, room = {-1: TRIMMED}, _MOST_RECEIPT_BYTES // 2
    for _, offset, line in sorted(latest.values(), reverse=True):
        kept[offset] = line
        if (room := room - len(line)) < 0:
            break
    write_atomically(path, (kept[offset].decode() for offset in sorted(kept)))


@dataclass(frozen=True)
class Stamp:
    """What is added to every row that lacks it."""

    ml_app: str = ""
    service: str | None = None
    env: str | None = None
    version: str | None = None


@dataclass(frozen=True, slots=True)
class QueuedRequest:
    number: int  # from 0, within its export
    lines: Sequence[int]
    body: bytes
    dropped_io: bool = False
    is_part: bool = False  # it holds only some of the rows that were queued under its number

    @property
    def ledger_line(self) -> str:
        positions = self.lines if self.is_part else ()
        return " ".join(map(str, (self.number, len(self.lines), *positions)))


def compact(lines: Sequence[int]) -> Sequence[int]:
    """Sorted positions as a range where possible, so that results take no memory for each row."""
    if lines[-1] - lines[0] + 1 == len(lines):
        return range(lines[0], lines[-1] + 1)
    return tuple(lines)


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    time: str = Field(default_factory=clock.now)
    kind: Literal["spans", "evals", "score", "experiment"]
    rows: int | None = None
    # Of an export.
    destinations: list[Destination] = []  # each names the variable of its key, never the key
    stamp: Stamp = Stamp()
    source: str | None = None  # the file that the rows come from; None in a run
    # Of a report, which goes to the run's experiment.
    title: str = ""
    order: int = 0
    status: ReportStatus | None = None


@dataclass
class OutboxJob:
    path: Path
    manifest: Manifest

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """None if there is no such job. Raises `InputError` for one that cannot be read."""
        file, advice = path / "job.json", ""
        try:
            document = json.loads(file.read_bytes())
            if (found := document["format_version"]) <= FORMAT_VERSION:
                return cls(path, Manifest.model_validate(document))
            advice = f" Upgrade: its format is {found}, and this version reads {FORMAT_VERSION}."
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, LookupError, TypeError):
            pass
        raise InputError(
            f"{file} is damaged or comes from a newer llmobs-tui. Nothing of it is sent, because "
            f"it is not known what was sent before.{advice}"
        )

    @property
    def outbox(self) -> Path:
        return self.path.parent.parent

    @property
    def is_queued(self) -> bool:
        return self.manifest.rows is not None

    @property
    def is_done(self) -> bool:
        """Nothing of it will be sent any more."""
        is_final = self.manifest.status in ("delivered", "replaced", "expired")
        return is_final or (self.is_queued and not self._requests_file.exists())

    def save(self, **changes: Json) -> None:
        self.manifest = self.manifest.replace(**changes)
        self.path.mkdir(parents=True, exist_ok=True)
        # Unlike pydantic, `json` can write the name of a file that is not valid UTF-8.
        write_atomically(self.path / "job.json", json.dumps(self.manifest.model_dump(), indent=2))

    def queue(self, requests: Iterable[QueuedRequest]) -> None:
        """All or nothing: until this returns, nothing of the job can be sent."""
        rows = 0

        def lines() -> Iterator[str]:
            nonlocal rows
            for request in requests:
                rows += len(request.lines)
                header = json.dumps({"lines": [*request.lines], "dropped_io": request.dropped_io})
                yield f"{header}\t{request.body.decode()}\n"

        self.path.mkdir(parents=True, exist_ok=True)
        for leftover in (*self.path.glob(".requests*"), *self.path.glob("sent.*")):
            leftover.unlink()
        write_atomically(self._requests_file, lines())
        self.save(rows=rows)

    def report_body(self) -> Fields:
        try:
            ((request, _),) = self.unsent(0)
            return dict(json.loads(request.body))
        except (ValueError, TypeError):
            raise InputError(f"{self._requests_file} is damaged.") from None

    def unsent(self, destination: int) -> Iterator[tuple[QueuedRequest, Sequence[int]]]:
        """Each request that the destination lacks rows of, with the positions of those rows."""
        ledger = self._read_ledger(destination)
        for number, (_, line) in enumerate(read_lines(self._requests_file)):
            taken = ledger.get(number, set())
            if isinstance(taken, set):
                request = self._request(number, line)
                if lacking := [each for each in request.lines if each not in taken]:
                    yield request, lacking

    def waiting(self) -> int:
        """The rows that some destination still lacks."""
        if self.manifest.rows is None or self.is_done:
            return 0
        ledgers = [
            self._read_ledger(index) for index in range(len(self.manifest.destinations) or 1)
        ]
        waiting = self.manifest.rows
        for number in set(ledgers[0]).intersection(*ledgers):
            taken = [ledger[number] for ledger in ledgers]
            if parts := [each for each in taken if isinstance(each, set)]:
                waiting -= len(set.intersection(*parts))
            else:
                waiting -= next(each for each in taken if isinstance(each, int))
        # Another process may have finished the job, and removed the ledgers, meanwhile.
        return waiting if self._requests_file.exists() else 0

    @contextmanager
    def ledger(self, destination: int, cancel: threading.Event) -> Iterator[LineAppender | None]:
        """Locks the sending to one destination. None if that was cancelled, or the job is done."""
        with locked(self.path / f"send.{destination}.lock", cancel) as is_ours:
            if not is_ours or self.is_done:
                yield None
                return
            with closing(LineAppender(self.path / f"sent.{destination}")) as ledger:
                yield ledger
                ledger.sync()

    def close_if_delivered(self) -> None:
        """A run's job keeps its manifest, so that it is never queued again."""
        if self.is_queued and not self.waiting():
            self._requests_file.unlink(missing_ok=True)
            if self.manifest.source is not None:
                self.remove()

    def remove(self) -> None:
        # The requests go first: without their ledgers they would look unsent.
        self._requests_file.unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)

    @property
    def _requests_file(self) -> Path:
        return self.path / "requests.jsonl"

    def _read_ledger(self, destination: int) -> dict[int, int | set[int]]:
        """By request: its count of rows if it went whole, or else the positions of those taken."""
        path, whole = self.path / f"sent.{destination}", {}
        parts: dict[int, set[int]] = {}
        try:
            for _, line in read_lines(path):
                number, rows, *positions = map(int, line.split())
                if positions:
                    parts.setdefault(number, set()).update(positions)
                else:
                    whole[number] = rows
        except ValueError:
            raise InputError(f"{path} is damaged.") from None
        return {**parts, **whole}

    def _request(self, number: int, line: bytes) -> QueuedRequest:
        header, _, body = line.partition(b"\t")
        try:
            fields = json.loads(header)
            return QueuedRequest(number, compact(fields["lines"]), body[:-1], fields["dropped_io"])
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{self._requests_file} is damaged at line {number + 1}.") from None


def load_jobs(outbox: Path, *names: str) -> tuple[list[OutboxJob], list[str]]:
    """The jobs that start with each name in turn, oldest first, and an error for each bad one."""
    jobs, errors = [], []
    for name in names:
        found = []
        for path in (outbox / "jobs").glob(f"{name}-*"):
            try:
                if job := OutboxJob.load(path):
                    job.waiting()  # reads the ledgers, which may be damaged too
                    found.append(job)
            except InputError as error:
                errors.append(error.message)
        jobs += sorted(found, key=lambda job: (job.manifest.order, job.manifest.time))
    return jobs, errors


def open_exports(outbox: Path) -> tuple[list[OutboxJob], list[str]]:
    """As `load_jobs`, for those still to send. Spans go before the evaluations that join them."""
    jobs, errors = load_jobs(outbox, "spans", "evals")
    return [job for job in jobs if not job.is_done], errors


@contextmanager
def open_reports(outbox: Path, cancel: threading.Event) -> Iterator[list[OutboxJob]]:
    """Locked while they are sent, so that the run and `export retry` never both send one."""
    with locked(outbox / "reports.lock", cancel, _REPORTS_LOCK_TIMEOUT_S) as is_ours:
        if not is_ours:
            raise InputError("Another process is sending this run's reports. Try again later.")
        upgrade_outbox(outbox)
        reports, errors = load_jobs(outbox, "experiment")
        if errors:
            raise InputError(errors[0])
        yield reports


def waiting_rows(outbox: Path) -> int:
    return sum(job.waiting() for job in load_jobs(outbox, "*")[0])


def discard_file_exports(outbox: Path) -> int:
    """Returns how many rows they had left."""
    jobs = [job for job in open_exports(outbox)[0] if job.manifest.source is not None]
    rows = sum(job.waiting() for job in jobs)
    for job in jobs:
        job.remove()
    return rows


@contextmanager
def locked(path: Path, cancel: threading.Event, timeout_s: float = -1) -> Iterator[bool]:
    """Waits for other processes. False if that is cancelled or times out."""
    lock = FileLock(path)
    with suppress(Timeout):
        lock.acquire(timeout_s, cancel_check=cancel.is_set)
    try:
        yield lock.is_locked
    finally:
        lock.release()
