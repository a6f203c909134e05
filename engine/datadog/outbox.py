"""The outbox: whatever is bound for Datadog, on disk from before it is first sent.

    receipts.jsonl            what became of each request
    experiment/reports.json   a run's experiment reports, each with its fate
    jobs/NAME/                one export
        job.json              what it is and where it goes; `rows` is set once all is queued
        requests.jsonl        a line for each request: a header, a tab, the body
        sent.N                a line for each request that destination N has taken

An export's request is noted after it has gone, so a kill may make it go twice. A report is noted
before it goes, so a kill leaves its fate unknown, and a score then waits for a person's word.
"""

import fcntl
import json
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Literal, Self, TypeAlias, TypeVar

from pydantic import model_validator

from llmobs_tui.engine.core.config.datadog import Destination
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.files import LineAppender, read_lines, write_atomically
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, Record

FORMAT_VERSION = 1
RECEIPTS_FILE = "receipts.jsonl"

_LOCK_POLL_S = 0.05
_REPORTS_PATIENCE_S = 30.0

# "sending" is written before a call goes out. One that is found later was cut off by a kill.
Fate: TypeAlias = Literal[
    "queued", "waiting", "sending", "unknown", "refused", "expired", "replaced", "delivered"
]
Stored = TypeVar("Stored", bound=Record)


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
    replaced: bool = False  # an update that needs no sending, since a later one took its place
    error: str | None = None
    reply: str = ""
    row_summaries: list[str] = []


def append_receipt(outbox: Path, receipt: Receipt) -> None:
    outbox.mkdir(parents=True, exist_ok=True)
    with locked(outbox / "receipts.lock"), closing(LineAppender(outbox / RECEIPTS_FILE)) as log:
        log.append(receipt.model_dump_json())


@dataclass(frozen=True)
class Stamp:
    """What is added to every row that lacks it."""

    ml_app: str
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
    """Rising positions. A range takes no memory for each row, and results outlive their rows."""
    if lines[-1] - lines[0] + 1 == len(lines):
        return range(lines[0], lines[-1] + 1)
    return tuple(lines)


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    time: str
    kind: Literal["spans", "evals"]
    destinations: list[Destination]  # each names the variable of its key, never the key
    stamp: Stamp
    source: str | None = None  # the file that the rows come from; None in a run
    rows: int | None = None


@dataclass
class Job:
    path: Path
    manifest: Manifest

    @classmethod
    def load(cls, path: Path) -> "Job | None":
        """Raises `InputError` for a job that this version cannot read."""
        manifest = _read_stored(path / "job.json", Manifest)
        return None if manifest is None else cls(path, manifest)

    @property
    def outbox(self) -> Path:
        return self.path.parent.parent

    @property
    def is_queued(self) -> bool:
        return self.manifest.rows is not None

    @property
    def is_delivered(self) -> bool:
        return self.is_queued and not self._requests_file.exists()

    def save(self) -> None:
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
        self.manifest = self.manifest.replace(rows=rows)
        self.save()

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
        if self.manifest.rows is None or self.is_delivered:
            return 0
        ledgers = [self._read_ledger(index) for index in range(len(self.manifest.destinations))]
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
        """The right to send to one destination, and the place to record it. None if cancelled."""
        path = self.path / f"sent.{destination}"
        with locked(path, cancel) as is_ours:
            if not is_ours or self.is_delivered:
                yield None
                return
            with closing(LineAppender(path)) as ledger:
                yield ledger
                ledger.sync()

    def close_if_delivered(self) -> None:
        """A run's job leaves its manifest behind, as the sign that it was queued."""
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


def job_path(outbox: Path, name: str) -> Path:
    return outbox / "jobs" / name


def open_jobs(outbox: Path) -> tuple[list[Job], list[str]]:
    """The jobs that are not delivered, spans first; and what is wrong with the unreadable ones."""
    jobs, faults = [], []
    for path in (outbox / "jobs").glob("*"):
        try:
            if (job := Job.load(path)) and not job.is_delivered:
                job.waiting()  # reads the ledgers, which may be damaged too
                jobs.append(job)
        except InputError as error:
            faults.append(error.message)
    return sorted(jobs, key=lambda job: (job.manifest.kind != "spans", job.manifest.time)), faults


def waiting_rows(outbox: Path) -> int:
    return sum(job.waiting() for job in open_jobs(outbox)[0])


def discard_jobs(outbox: Path) -> int:
    """Gives up on the exports of files, and says how many rows they had left."""
    jobs = [job for job in open_jobs(outbox)[0] if job.manifest.source is not None]
    rows = sum(job.waiting() for job in jobs)
    for job in jobs:
        job.remove()
    return rows


class QueuedReport(Record):
    key: str  # the same report always has the same key, which is how none goes twice
    kind: Literal["score", "experiment"]
    title: str
    body: dict[str, Json]  # a metric, or the fields of an update


class _StoredReports(Record):
    format_version: int = FORMAT_VERSION
    reports: list[QueuedReport] = []
    fates: dict[str, Fate] = {}  # by key

    @model_validator(mode="after")
    def _each_has_a_fate(self) -> Self:
        if self.fates.keys() != {report.key for report in self.reports}:
            raise ValueError("reports and fates differ")
        return self


class ReportQueue:
    """A run's experiment reports, in order, each with its fate. `open_reports` gives it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "reports.json"
        stored = _read_stored(self._path, _StoredReports) or _StoredReports()
        self.reports, self._fates = stored.reports, stored.fates

    def add(self, reports: Iterable[QueuedReport]) -> None:
        """Queues those that it does not hold yet, with any key in them masked."""
        if new := [report for report in reports if report.key not in self._fates]:
            self.reports += [
                QueuedReport.model_validate_json(redact(r.model_dump_json())) for r in new
            ]
            self._fates |= {report.key: "queued" for report in new}
            self._write()

    def fate(self, report: QueuedReport) -> Fate:
        return self._fates[report.key]

    def set_fate(self, report: QueuedReport, fate: Fate) -> None:
        self._fates[report.key] = fate
        self._write()

    def having(self, *fates: Fate) -> list[QueuedReport]:
        return [report for report in self.reports if self.fate(report) in fates]

    def _write(self) -> None:
        stored = _StoredReports(reports=self.reports, fates=self._fates)
        write_atomically(self._path, stored.model_dump_json(indent=1))


def has_reports(outbox: Path) -> bool:
    return (outbox / "experiment").is_dir()


@contextmanager
def open_reports(outbox: Path, cancel: threading.Event) -> Iterator[ReportQueue]:
    """Held while sending, so that the run and `export retry` never both send one report."""
    folder = outbox / "experiment"
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / "reports.lock", cancel, _REPORTS_PATIENCE_S) as is_ours:
        if not is_ours:
            raise InputError("Another process is sending this run's reports. Try again later.")
        yield ReportQueue(folder)


@contextmanager
def locked(
    path: Path, cancel: threading.Event | None = None, patience_s: float = inf
) -> Iterator[bool]:
    """Waits for other processes. False once cancelled or out of patience, or with no folder."""
    cancel, give_up = cancel or threading.Event(), time.monotonic() + patience_s
    try:
        file = path.open("ab")
    except FileNotFoundError:
        yield False
        return
    with file:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if cancel.wait(_LOCK_POLL_S) or time.monotonic() > give_up:
                yield False
                return
        yield True


def _read_stored(path: Path, shape: type[Stored]) -> Stored | None:
    """None when there is no such file."""
    try:
        document = json.loads(path.read_bytes())
        if (found := document["format_version"]) <= FORMAT_VERSION:
            return shape.model_validate(document)
        advice = f" Upgrade: its format is {found}, and this version reads up to {FORMAT_VERSION}."
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, LookupError, TypeError):
        advice = ""
    raise InputError(
        f"{path} is damaged or comes from a newer llmobs-tui. Nothing of it is sent, because it "
        f"is not known what was sent before.{advice}"
    )
