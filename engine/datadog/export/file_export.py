"""Exporting a file: all of it goes into the outbox first, and from there to each destination."""

import hashlib
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from llmobs_tui.engine.core.config.experiment import Destination
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.data.records import Skip, read_records
from llmobs_tui.engine.datadog.export.batches import KINDS, SPANS, ExportKind, InvalidRow, Packer
from llmobs_tui.engine.datadog.export.delivery import ExportResult, SendOptions, deliver
from llmobs_tui.engine.datadog.export.rows import BadRow
from llmobs_tui.engine.datadog.outbox import Manifest, OutboxJob, QueuedRequest, Stamp, locked

_SPAN_COLUMNS = ("trace_id", "span_id", "kind", "start_ns", "duration_ns")
_EVALUATION_COLUMNS = ("label", "trace_id", "span_id", "tag_key", "tag_value")
_SKIP_CODES = {"too_long": "too_large", "not_object": "not_an_object"}


def file_job(
    outbox: Path, source: Path, kind: ExportKind, stamp: Stamp, destinations: Sequence[Destination]
) -> OutboxJob:
    """Named after its content, so that the same export, started again, goes on where it stopped."""
    try:
        with source.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror}.") from None
    digest.update(repr((stamp, [each.model_dump() for each in destinations])).encode())
    manifest = Manifest(
        kind=kind.name, destinations=list(destinations), stamp=stamp, source=str(source.resolve())
    )
    return OutboxJob(outbox / "jobs" / f"{kind.name}-{digest.hexdigest()[:16]}", manifest)


def export_file(job: OutboxJob, options: SendOptions) -> ExportResult:
    with _queue_lock(job, options.cancel):
        stored = OutboxJob.load(job.path)
        if stored and stored.is_queued and not stored.is_done:
            job.manifest = stored.manifest
        packer = _queue(job, options.cancel)
        earlier = packer.rows - job.waiting()
    result = deliver([job], options)
    result.sent += earlier
    result.invalid = packer.invalid
    result.warnings = packer.warnings()
    if earlier:
        result.warnings.append(
            f"{counted(earlier, 'row')} had arrived in an unfinished export of the same file, "
            "and did not go again."
        )
    return result


def finish_queueing(job: OutboxJob, cancel: threading.Event) -> list[InvalidRow]:
    """For an export that was killed while its file was being checked, before anything was sent."""
    with _queue_lock(job, cancel):
        stored = OutboxJob.load(job.path)
        if stored is None or stored.is_queued:  # its process is still running, and sends it
            return []
        manifest, source = job.manifest, Path(job.manifest.source or "")
        settings = (KINDS[job.manifest.kind], manifest.stamp, manifest.destinations)
        if not source.is_file() or file_job(job.outbox, source, *settings).path != job.path:
            job.remove()
            raise InputError(
                f"An export of {source} was cut off before it sent anything, and the file has "
                "changed or gone since. Export it again."
            )
        return _queue(job, cancel).invalid


@contextmanager
def _queue_lock(job: OutboxJob, cancel: threading.Event) -> Iterator[None]:
    with locked(job.path / "queue.lock", cancel):
        _stop_if(cancel)
        yield


def _queue(job: OutboxJob, cancel: threading.Event) -> Packer:
    """Checks every row, and queues the good ones unless an earlier process has."""
    kind = KINDS[job.manifest.kind]
    packer = Packer(kind, job.manifest.stamp)

    def requests() -> Iterator[QueuedRequest]:
        for request in packer.pack(_read_rows(Path(job.manifest.source or ""), kind)):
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


def preview_file(
    source: Path, kind: ExportKind, stamp: Stamp
) -> tuple[Iterator[QueuedRequest], Packer]:
    """The requests that an export would make. The packer is complete once they are read."""
    packer = Packer(kind, stamp)
    return packer.pack(_read_rows(source, kind)), packer


def _stop_if(cancel: threading.Event) -> None:
    if cancel.is_set():
        raise RunStopped(
            "Cancelled while the file was being checked, so none of it was sent. "
            "`llmobs-tui export retry` sends it."
        )


def _read_rows(path: Path, kind: ExportKind) -> Iterator[tuple[int, Json]]:
    """With their positions. A line that cannot be read comes as a `BadRow`."""
    wanted = _SPAN_COLUMNS if kind is SPANS else _EVALUATION_COLUMNS
    for count, row in enumerate(read_records(path, wanted, setting="a file with only that {}"), 1):
        position = row.place.item or row.place.number or count
        if isinstance(row, Skip):
            yield position, BadRow(_SKIP_CODES.get(row.kind, "invalid_json"), row.reason)
        else:
            yield position, row.fields
