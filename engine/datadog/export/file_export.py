"""Exporting a file: all of it goes into the outbox first, and from there to each destination."""

import hashlib
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from llmobs_tui.engine.base import clock
from llmobs_tui.engine.base.errors import InputError, RunStopped
from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.config.datadog import Destination
from llmobs_tui.engine.datadog.export.batches import Kind, Packer, Request
from llmobs_tui.engine.datadog.export.delivery import Outcome, Sending, deliver
from llmobs_tui.engine.datadog.export.outbox import Job, Manifest, job_path, locked
from llmobs_tui.engine.datadog.export.results import InvalidRow
from llmobs_tui.engine.datadog.export.row_file import read_rows
from llmobs_tui.engine.datadog.export.stamp import Stamp


def file_job(
    outbox: Path, source: Path, kind: Kind, stamp: Stamp, destinations: Sequence[Destination]
) -> Job:
    """Named after its content, so that the same export, started again, goes on where it stopped."""
    try:
        with source.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror}.") from None
    digest.update(repr((stamp, [each.model_dump() for each in destinations])).encode())
    manifest = Manifest(
        time=clock.now(),
        kind=kind.name,
        destinations=list(destinations),
        stamp=stamp,
        source=str(source.resolve()),
    )
    return Job(job_path(outbox, f"{kind.name}-{digest.hexdigest()[:16]}"), manifest)


def export_file(job: Job, sending: Sending) -> Outcome:
    job.path.mkdir(parents=True, exist_ok=True)
    with _queue_lock(job, sending.cancel):
        stored = Job.load(job.path)
        if stored and stored.is_queued and not stored.is_delivered:
            job.manifest = stored.manifest
        packer = _queue(job, sending.cancel)
        earlier = packer.rows - job.waiting()
    outcome = deliver([job], sending)
    outcome.sent += earlier
    outcome.invalid = packer.invalid
    outcome.warnings = packer.warnings()
    if earlier:
        outcome.warnings.append(
            f"{counted(earlier, 'row')} had arrived in an unfinished export of the same file, "
            "and did not go again."
        )
    return outcome


def finish_queueing(job: Job, cancel: threading.Event) -> list[InvalidRow]:
    """For an export that was killed while its file was being checked, before anything was sent."""
    with _queue_lock(job, cancel):
        stored = Job.load(job.path)
        if stored is None or stored.is_queued:  # it was alive after all, and sends its own rows
            return []
        manifest, source = job.manifest, Path(job.manifest.source or "")
        settings = (job.kind, manifest.stamp, manifest.destinations)
        if not source.is_file() or file_job(job.outbox, source, *settings).path != job.path:
            job.remove()
            raise InputError(
                f"An export of {source} was cut off before it sent anything, and the file has "
                "changed or gone since. Export it again."
            )
        return _queue(job, cancel).invalid


@contextmanager
def _queue_lock(job: Job, cancel: threading.Event) -> Iterator[None]:
    with locked(job.path / "queue.lock", cancel):
        _stop_if(cancel)
        yield


def _queue(job: Job, cancel: threading.Event) -> Packer:
    """Checks every row, and queues the good ones unless an earlier process has."""
    packer = Packer(job.kind, job.manifest.stamp)

    def requests() -> Iterator[Request]:
        for request in packer.pack(read_rows(Path(job.manifest.source or ""), job.kind)):
            _stop_if(cancel)
            yield request

    if job.is_queued:
        deque(requests(), maxlen=0)
        return packer
    job.save()  # first, so that after a kill a retry knows which file to read
    try:
        job.queue(requests())
    except InputError:
        job.remove()
        raise
    return packer


def preview_file(source: Path, kind: Kind, stamp: Stamp) -> tuple[Iterator[Request], Packer]:
    """The requests that an export would make. The packer is complete once they are read."""
    packer = Packer(kind, stamp)
    return packer.pack(read_rows(source, kind)), packer


def _stop_if(cancel: threading.Event) -> None:
    if cancel.is_set():
        raise RunStopped(
            "Cancelled while the file was being checked, so none of it was sent. "
            "`llmobs-tui export retry` sends it."
        )
