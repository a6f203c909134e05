"""Exporting a file: all of it goes into the outbox first, and from there to each destination."""

import hashlib
import json
import re
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from zipfile import is_zipfile

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.datadog import Destination
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.core.json_input import ROW_TOO_LONG, parse_json, text_lines
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.data.json_records import Located
from llmobs_tui.engine.data.rows import read_records
from llmobs_tui.engine.datadog.export.batches import KINDS, SPANS, ExportKind, InvalidRow, Packer
from llmobs_tui.engine.datadog.export.delivery import DeliveryResult, Sending, deliver
from llmobs_tui.engine.datadog.export.rows import BadRow
from llmobs_tui.engine.datadog.outbox import Job, Manifest, QueuedRequest, Stamp, job_path, locked

_SPAN_COLUMNS = ("trace_id", "span_id", "kind", "start_ns", "duration_ns")
_EVALUATION_COLUMNS = ("label", "trace_id", "span_id", "tag_key", "tag_value")
_HEAD_LINES = 20
_PADDING = ", \t\r\n\x1a"
_OPENS_DOCUMENT = re.compile(r"\s*(?:\[|\{\s*$|\{.*\[\s*$)")


def file_job(
    outbox: Path, source: Path, kind: ExportKind, stamp: Stamp, destinations: Sequence[Destination]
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


def export_file(job: Job, sending: Sending) -> DeliveryResult:
    job.path.mkdir(parents=True, exist_ok=True)
    with _queue_lock(job, sending.cancel):
        stored = Job.load(job.path)
        if stored and stored.is_queued and not stored.is_delivered:
            job.manifest = stored.manifest
        packer = _queue(job, sending.cancel)
        earlier = packer.rows - job.waiting()
    result = deliver([job], sending)
    result.sent += earlier
    result.invalid = packer.invalid
    result.warnings = packer.warnings()
    if earlier:
        result.warnings.append(
            f"{counted(earlier, 'row')} had arrived in an unfinished export of the same file, "
            "and did not go again."
        )
    return result


def finish_queueing(job: Job, cancel: threading.Event) -> list[InvalidRow]:
    """For an export that was killed while its file was being checked, before anything was sent."""
    with _queue_lock(job, cancel):
        stored = Job.load(job.path)
        if stored is None or stored.is_queued:  # it was alive after all, and sends its own rows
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
def _queue_lock(job: Job, cancel: threading.Event) -> Iterator[None]:
    with locked(job.path / "queue.lock", cancel):
        _stop_if(cancel)
        yield


def _queue(job: Job, cancel: threading.Event) -> Packer:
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
    """With their positions. A line that cannot be read comes as a `BadRow`, and spoils no other."""
    if is_zipfile(path):
        return _numbered(_records(path, kind))
    head = _head_of(path)
    has_row_lines = any(line.startswith("{") and line.rstrip().endswith("}") for line in head)
    if path.suffix.lower() in (".csv", ".tsv") and not has_row_lines:
        return _numbered(_records(path, kind))
    if not head or (len(head) > 1 and not _OPENS_DOCUMENT.match(head[0])):
        return _json_lines(path)
    try:
        # A document is parsed whole, so its first record shows whether it is one.
        records = _records(path, kind)
        first = list(islice(records, 1))
    except InputError:
        if len(head) > 1 and not has_row_lines:
            raise
        return _json_lines(path)
    is_lone_row = len(head) == 1 and has_row_lines and first and first[0][0] == str(path)
    return _json_lines(path) if is_lone_row else _numbered(chain(first, records))


def _head_of(path: Path) -> list[str]:
    """How the first lines that are not blank start and end."""
    filled = (line or "{}" for _, line in text_lines(path) if line is None or line.strip())
    return [
        line if len(line) < 400 else line[:200] + line[-200:]
        for line in islice(filled, _HEAD_LINES)
    ]


def _records(path: Path, kind: ExportKind) -> Iterator[Located]:
    """From a table or one JSON document."""
    wanted = _SPAN_COLUMNS if kind is SPANS else _EVALUATION_COLUMNS
    return read_records(path, wanted, setting="a file that holds only that {}")


def _numbered(records: Iterator[Located]) -> Iterator[tuple[int, Json]]:
    """The position is a table's row, or a list's item."""
    for count, (where, record) in enumerate(records, 1):
        place = re.search(r"(?:line|row) (\d+)$", where)
        yield int(place[1]) if place else count, record


def _json_lines(path: Path) -> Iterator[tuple[int, Json]]:
    for number, line in text_lines(path):
        if line is None:
            yield number, BadRow("too_large", ROW_TOO_LONG)
        elif line := line.strip(_PADDING):
            yield number, _parsed(line)


def _parsed(line: str) -> Json:
    try:
        # Masked before its size is measured, since the outbox will hold it masked.
        return parse_json(redact(line))
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        return BadRow("invalid_json", f"not valid JSON at column {error.colno} ({cause})")
    except ValueError as error:
        return BadRow("invalid_json", str(error))
