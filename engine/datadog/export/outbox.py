"""Requests on disk, from before they are first sent until every destination has them.

A job is one export. Its folder holds:

    job.json         what it is and where it goes; `rows` is set once all of it is queued
    requests.jsonl   a line for each request: a header, a tab, the body. Removed once delivered
    sent.N           a line for each request that destination N has taken: its number, its rows
"""

import fcntl
import json
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.files import LineAppender, read_lines, write_atomically
from llmobs_tui.engine.base.values import Record
from llmobs_tui.engine.config.datadog import Destination
from llmobs_tui.engine.datadog.export.batches import KINDS, Kind, Request, compact
from llmobs_tui.engine.datadog.export.stamp import Stamp

FORMAT_VERSION = 1

_LOCK_POLL_S = 0.05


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
        try:
            document = json.loads((path / "job.json").read_bytes())
            if document["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has outbox format version {document['format_version']}, and this "
                    f"llmobs-tui reads up to {FORMAT_VERSION}. Upgrade it."
                )
            return cls(path, Manifest.model_validate(document))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValidationError, ValueError, LookupError, TypeError):
            raise InputError(f"{path / 'job.json'} is damaged.") from None

    @property
    def kind(self) -> Kind:
        return KINDS[self.manifest.kind]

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

    def queue(self, requests: Iterable[Request]) -> None:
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
        self.manifest = self.manifest.model_copy(update={"rows": rows})
        self.save()

    def requests(self, *, skip: Collection[int] = ()) -> Iterator[Request]:
        for number, (_, line) in enumerate(read_lines(self._requests_file)):
            if number not in skip:
                yield self._request(number, line)

    def sent_to(self, destination: int) -> dict[int, int]:
        """The rows of each request that the destination has taken, by the request's number."""
        entries = (line.split() for _, line in read_lines(self.path / f"sent.{destination}"))
        try:
            return {int(number): int(rows) for number, rows in entries}
        except ValueError:
            raise InputError(f"{self.path / f'sent.{destination}'} is damaged.") from None

    def waiting(self) -> int:
        """The rows that some destination still lacks."""
        if self.manifest.rows is None or self.is_delivered:
            return 0
        first, *others = map(self.sent_to, range(len(self.manifest.destinations)))
        everywhere = (rows for number, rows in first.items() if all(number in o for o in others))
        waiting = self.manifest.rows - sum(everywhere)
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

    def _request(self, number: int, line: bytes) -> Request:
        header, _, body = line.partition(b"\t")
        try:
            fields = json.loads(header)
            return Request(number, compact(fields["lines"]), body[:-1], fields["dropped_io"])
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{self._requests_file} is damaged at line {number + 1}.") from None


@contextmanager
def locked(path: Path, cancel: threading.Event) -> Iterator[bool]:
    """Waits for other processes. False when cancelled, or when the file's folder is gone."""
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
            if cancel.wait(_LOCK_POLL_S):
                yield False
                return
        yield True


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
