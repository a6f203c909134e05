"""What `export` and its screens need: retrying outboxes, their receipts, and a result's summary."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from llmobs_tui.engine.core.config.experiment import ExportConfig
from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.files import read_lines
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.datadog.export.delivery import ExportResult as ExportResult  # for screens
from llmobs_tui.engine.datadog.export.delivery import RequestResult, SendOptions, deliver
from llmobs_tui.engine.datadog.export.file_export import finish_queueing
from llmobs_tui.engine.datadog.export.run_exporter import (
    RunExporter,
    backlog_notice,
    check_export,
    first_failure,
)
from llmobs_tui.engine.datadog.outbox import (
    RECEIPTS_FILE,
    TRIMMED,
    Receipt,
    open_exports,
    waiting_rows,
)
from llmobs_tui.engine.datadog.reporter import new_notices, record_if_idle, retry_reports
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.review.settings import current_settings, environment
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.settings import current_experiment
from llmobs_tui.engine.store.view import RunView

_MAX_LISTED = 20
_RECEIPTS_PER_READ = 500
_FAILURES_KEPT = 5


def retry_outbox(outbox: Path, options: SendOptions) -> ExportResult:
    jobs, errors = open_exports(outbox)
    result = ExportResult(errors=errors)
    for job in jobs:
        if not job.is_queued:
            try:
                result.invalid += finish_queueing(job, options.cancel)
            except ExpectedError as error:
                result.errors.append(error.message)
    result.add(deliver([job for job in jobs if job.is_queued], options))
    return result


def retry_run(folder: RunFolder, options: SendOptions | None = None) -> ExportResult:
    """Spans, evaluations and experiment reports. Blocks. Keys come from the run's environment."""
    options, result = options or SendOptions(os.environ), ExportResult()
    try:
        if any(open_exports(folder.outbox)):
            state = RunView.attach(folder).state
            env = (
                environment(current_settings(state))
                if state.is_census
                else current_experiment(state).env
            )
            result.add(retry_outbox(folder.outbox, replace(options, env=env)))
            notice = backlog_notice(folder.outbox, first_failure(result.requests))
            record_if_idle(folder, new_notices(RunView.load(folder).state, [notice]))
        if not options.cancel.is_set():
            result.add(_result_of(retry_reports(folder, options.cancel)))
    except ExpectedError as error:
        result.errors.append(f"Run {folder.path.name}: {error.message}")
    return result


def export_name(view: RunView) -> str | None:
    """The app's name in Datadog, where the config or the environment has one."""
    experiment = current_experiment(view.state)
    given = experiment.config.export
    return given.ml_app if given else experiment.env.get("DD_LLMOBS_ML_APP") or None


def export_run(folder: RunFolder, ml_app: str) -> list[str]:
    """Sends what the run has not sent yet, and returns warnings. Blocks. Raises `InputError`.

    Without [export], the DD_* variables say where, and no content goes along.
    """
    view = RunView.load(folder)
    experiment = current_experiment(view.state)
    export = experiment.config.export or ExportConfig(ml_app=ml_app)
    check_export(export, experiment.env)
    experiment = replace(experiment, config=experiment.config.model_copy(update={"export": export}))
    events = RunExporter(experiment, folder).catch_up(view)
    record_if_idle(folder, events)
    return [each.message for each in events if each.type == "notice" and each.level == "warning"]


def _result_of(receipts: list[Receipt]) -> ExportResult:
    replaced = sum(each.replaced for each in receipts)
    receipts = [each for each in receipts if not each.replaced]
    warning = f"{counted(replaced, 'experiment update')} did not go, since a later one replaces it."
    sent = sum(each.ok for each in receipts)
    shared = set(RequestResult.__dataclass_fields__)
    requests = [RequestResult(lines=[1], **each.model_dump(include=shared)) for each in receipts]
    return ExportResult(sent, len(receipts) - sent, [], requests, [warning] if replaced else [])


@dataclass(frozen=True, slots=True)
class LoggedRequest:
    receipt: Receipt  # without its rows, which are read from `offset` when they are asked for
    outbox: Path
    offset: int
    failures: tuple[Receipt, ...] = ()  # the last few before it, of the same rows

    @property
    def is_undelivered(self) -> bool:
        return self.receipt.is_undelivered

    def outcome(self) -> str:
        receipt = self.receipt
        tries = f" ({counted(receipt.attempts, 'attempt')})" if receipt.attempts > 1 else ""
        if receipt.replaced:
            return "not sent: a later update replaced it"
        if receipt.ok:
            took = f"{receipt.status_code or 'done'} in {receipt.seconds * 1000:,.0f} ms{tries}"
            return (
                f"{took}, after {self.failures[-1].error or 'a failure'}" if self.failures else took
            )
        return f"{'expired: ' if receipt.expired else ''}{receipt.error or 'failed'}{tries}"

    def details(self) -> str:
        receipt = self.receipt
        with suppress(OSError, StopIteration, ValueError):
            _, text = next(read_lines(self.outbox / RECEIPTS_FILE, self.offset))
            # The file may have been trimmed since.
            if (stored := Receipt.model_validate_json(text)).key == receipt.key:
                receipt = stored
        facts = {
            "Result": self.outcome(),
            "Destination": receipt.destination,
            "Time": f"{receipt.time}, for {receipt.seconds:.3f} s",
            "Payload": f"{receipt.kind}, {counted(receipt.rows, 'row')}, {receipt.bytes:,} bytes",
        }
        if not receipt.ok and not receipt.expired:
            facts["Retry"] = (
                "may succeed" if receipt.retriable else "fails until the cause is fixed"
            )
        earlier = [("Failed", f"{each.time}: {each.error}") for each in self.failures]
        return "\n".join(
            [
                *(f"{label:<13}{value}" for label, value in (*facts.items(), *earlier)),
                *("", "Reply", receipt.reply or "(empty)"),
                *("", "Rows", *(receipt.row_summaries or ["(not recorded)"])),
            ]
        )


class RequestLog:
    """Follows the receipts of some outboxes as they are written."""

    def __init__(self, outboxes: Sequence[Path], *, only_new: bool = False) -> None:
        self._read_up_to = dict.fromkeys(outboxes, 0)
        self._last_lines: dict[Path, bytes] = {}  # of each outbox, the last that was read
        self._latest: dict[tuple[Path, str], LoggedRequest] = {}
        self._earlier: set[int] = set()  # the hashes of lines to pass over
        self._only_new, self.is_trimmed = only_new, False
        for outbox in outboxes if only_new else ():
            self._earlier |= {hash(line) for _, line in read_lines(outbox / RECEIPTS_FILE)}

    def refresh(self) -> tuple[int, ...]:
        """Reads new receipts. The value changes whenever there is something new to show."""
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
        path, start = outbox / RECEIPTS_FILE, self._read_up_to[outbox]
        last = self._last_lines.get(outbox, b"")
        # Where the last line has moved, the file was trimmed.
        if last and next(read_lines(path, start - len(last)), (0, b""))[1] != last:
            start = 0
        lines = read_lines(path, start)
        unseen = ((offset, text) for offset, text in lines if hash(text) not in self._earlier)
        for offset, text in islice(unseen, _RECEIPTS_PER_READ):
            self._read_up_to[outbox], self._last_lines[outbox] = offset + len(text), text
            self.is_trimmed |= text == TRIMMED and not self._only_new
            with suppress(ValueError):  # a damaged line is skipped
                receipt = Receipt.model_validate_json(text).replace(row_summaries=[])
                before = self._latest.pop((outbox, receipt.key), None)
                tries = (*before.failures, before.receipt) if before else ()
                # After a trim, the same receipts are read again.
                failures = [
                    each
                    for each in tries
                    if not each.ok and each.time <= receipt.time and each != receipt
                ]
                self._latest[outbox, receipt.key] = LoggedRequest(
                    receipt, outbox, offset, tuple(failures[-_FAILURES_KEPT:])
                )


def export_summary(result: ExportResult) -> doc.Document:
    sent, invalid = counted(result.sent, "row"), len(result.invalid)
    totals = f"{sent} sent, {result.failed:,} failed, {invalid:,} invalid."
    if result == ExportResult():
        totals = "Nothing is waiting to be sent."
    headline = doc.Paragraph(doc.Span(totals, "strong"), "good" if result.ok else "bad")
    return doc.Document([headline, *map(doc.Paragraph, export_problems(result))])


def export_problems(result: ExportResult) -> list[str]:
    causes: Counter[str] = Counter()
    for request in result.requests:
        if not request.ok:
            causes[f"{request.destination}: {request.error}"] += request.rows
    invalid = [f"Line {row.line}: {row.reason}." for row in result.invalid[:_MAX_LISTED]]
    if (more := len(result.invalid) - _MAX_LISTED) > 0:
        invalid.append(f"{counted(more, 'more row')} invalid; --json lists them all.")
    failed = causes.most_common(_MAX_LISTED) if result.failed else []
    return [
        *result.errors,
        *(f"{counted(rows, 'row')} did not reach {cause}" for cause, rows in failed),
        *invalid,
        *(f"Warning: {warning}" for warning in result.warnings),
    ]
