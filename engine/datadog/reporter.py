"""Reporting a run to its Datadog experiment as it goes on, and afterwards on request."""

import json
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.clock import epoch_ms
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.values import Fields, counted, shorten
from llmobs_tui.engine.datadog.backend import Backend, holds
from llmobs_tui.engine.datadog.calls import CallFailed, CallLog, explain
from llmobs_tui.engine.datadog.client import Datadog
from llmobs_tui.engine.datadog.outbox import (
    Fate,
    QueuedReport,
    Receipt,
    ReportQueue,
    append_receipt,
    open_reports,
)
from llmobs_tui.engine.store.events import BackendRecorded, Event, Noticed
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.published import publish
from llmobs_tui.engine.store.settings import current_experiment
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_REASONING_CHARS = 4000
_ERROR_CHARS = 300
# Beyond this, four decimals say nothing and the digits could pass a tag's 200 characters.
_LARGEST_PLAIN = 1e15


def reports_due(state: RunState) -> list[QueuedReport]:
    """In the order that they go out."""
    reports = [_update("start", "Metadata at the start", state, None)]
    best_sha = state.created.start_sha
    for count, row in enumerate(state.rows, 1):
        # A promotion rewrites the row's basis, and only a change kept within noise gets one.
        first = row.replace(basis="within_noise") if row.basis == "promoted" else row
        title = f"Score of iteration {row.iteration}"
        reports += _score(str(row.iteration), title, first, row.sha or best_sha, row.time_end)
        title = f"Metadata after iteration {row.iteration}"
        reports.append(_update(str(row.iteration), title, state, _eta(state, state.rows[:count])))
        if row.decision in ("baseline", "kept"):
            best_sha = row.sha
    if state.status == "completed":
        reports.append(_update("completed", "Status completed", state, 0, status="completed"))
    elif state.status == "failed":
        error = shorten(state.status_reason, _ERROR_CHARS) or "The run failed."
        reports.append(_update("failed", "Status failed", state, 0, status="failed", error=error))
    return reports


def _score(
    name: str, title: str, row: IterationRow, sha: str | None, time: str | None
) -> list[QueuedReport]:
    """No report for a row without a score: a stand-in would be an invention."""
    if row.after_score is None or time is None:
        return []
    metric = {
        "label": "auto_experiment_score",
        "metric_type": "score",
        "score_value": row.after_score,
        "timestamp_ms": epoch_ms(time),
        "reasoning": shorten(_reasoning(row), _REASONING_CHARS),
        "tags": tags_of(row, sha),
    }
    return [QueuedReport(key=f"experiment-score-{name}", kind="score", title=title, body=metric)]


def _reasoning(row: IterationRow) -> str:
    """A comparison opens with the verdict that its tags carry. The row's own words follow."""
    if row.delta is None:
        return row.reasoning
    verdict = f"{row.decision.upper()}, {(row.basis or '').replace('_', ' ')}"
    t_stat = "" if row.t_stat is None else f", t={row.t_stat:.1f}"
    return f"{verdict} ({row.delta:+.4f} vs best{t_stat}). {row.reasoning}"


def _update(
    name: str, title: str, state: RunState, eta_s: int | None, **fields: str
) -> QueuedReport:
    created = state.created
    # Datadog replaces the metadata whole, so every update holds all of it.
    metadata = {
        "repo": Path(created.repo_root).name if created.repo_root else created.name,
        "branch": created.branch,
        "model": created.models.get("judge") or next(iter(created.models.values()), None),
        "estimated_duration_time": eta_s,
    }
    body = {"metadata": metadata, **fields}
    return QueuedReport(key=f"experiment-update-{name}", kind="experiment", title=title, body=body)


def _eta(state: RunState, finished: list[IterationRow]) -> int | None:
    durations = [
        (epoch_ms(row.time_end) - epoch_ms(row.time_start)) / 1000
        for row in finished
        if row.time_start and row.time_end
    ]
    if not durations or state.max_iterations is None:
        return None
    return round(fmean(durations) * max(0, state.max_iterations - finished[-1].iteration))


def tags_of(row: IterationRow, sha: str | None) -> list[str]:
    """Spelled so that Datadog's normalisation leaves them alone."""
    tags: dict[str, object] = {
        "iteration": row.iteration,
        "git.commit.sha": sha,
        "decision": row.decision,
        "basis": row.basis,
        "split": "val",  # Datadog's newer skills report the test score under the same label
    }
    if row.decision in ("kept", "discarded") and row.delta is not None:
        # A leading plus would become an underscore, so the sign travels apart.
        tags["delta_vs_best"] = _decimal(abs(row.delta))
        tags["delta_sign"] = "pos" if row.delta > 0 else "neg" if row.delta < 0 else "zero"
        tags["t_stat"] = "null" if row.t_stat is None else _decimal(row.t_stat)
        tags["significant"] = "true" if row.significant else "false"
    # An ISO time would lose its capitals.
    tags["time_start_ms"] = epoch_ms(row.time_start) if row.time_start else None
    tags["time_end_ms"] = epoch_ms(row.time_end) if row.time_end else None
    if row.decision != "no_change" and row.score_distribution is not None:
        for name, value in row.score_distribution.model_dump().items():
            tags[f"dist_{name}"] = value if name in ("n", "zero", "perfect") else _decimal(value)
    if row.basis == "promoted":
        tags["promoted"] = "higher_power_confirmation"
    return [f"{key}:{value}" for key, value in tags.items() if value is not None]


def _decimal(number: float) -> str:
    return f"{number:.4f}" if abs(number) < _LARGEST_PLAIN else f"{number:.4e}".replace("+", "")


_NOTICE = "datadog_reports"
_REST_AFTER_FAILURE_S = 30.0
_OLDEST_SCORE_S = 24 * 3600
_EXPIRED = "Expired: Datadog takes no score that is more than 24 hours old."
_CUT_OFF = "It is not known whether this reached Datadog: the process ended while sending it."


class ExperimentReporter:
    def __init__(self, experiment: Experiment, folder: RunFolder) -> None:
        self._experiment = experiment
        self._folder = folder
        self._cancelled = threading.Event()
        self._backend: BackendRecorded | None = None  # ahead of the state until it is recorded
        self._last_failure = ""
        self._resting_until = 0.0

    def catch_up(self, view: RunView) -> list[Event]:
        state = view.state
        if state.backend is None or state.backend.experiment_id is None:
            return []
        log = CallLog(cancelled=self._cancelled)
        try:
            standing = self._deliver(state, log)
        except (ExpectedError, OSError) as error:
            standing = Noticed(key=_NOTICE, message=f"Reports to Datadog are held up: {error}")
        return _news(state, self._backend or state.backend, log, standing)

    def cancel(self) -> None:
        self._cancelled.set()

    def close(self) -> None:
        """Nothing stays open between two calls of `catch_up`."""

    def _deliver(self, state: RunState, log: CallLog) -> Noticed:
        datadog = Datadog.of(self._experiment, log, self._backend or state.backend)
        # While Datadog is down, every step would otherwise wait for it. The run's end tries again.
        resting = state.status == "running" and time.monotonic() < self._resting_until
        with open_reports(self._folder.outbox, self._cancelled) as queue:
            sending = _Round(queue, datadog, log, self._folder.outbox)
            held_back = f"an earlier report failed. {self._last_failure}" if resting else None
            sending.run(reports_due(state), asked=False, held_back=held_back)
        self._backend = datadog.provenance
        if sending.last_failure:
            self._last_failure = sending.last_failure
            self._resting_until = time.monotonic() + _REST_AFTER_FAILURE_S
        return _standing(queue, self._last_failure)


def retry_reports(folder: RunFolder, cancel: threading.Event | None = None) -> list[Receipt]:
    """Sends what is undelivered, scores of unknown fate included. Gives each report's outcome."""
    state = RunView.load(folder).state
    if state.backend is None or state.backend.experiment_id is None:
        return []
    log = CallLog(cancelled=cancel or threading.Event())
    datadog = Datadog.of(current_experiment(state), log, state.backend)
    with open_reports(folder.outbox, log.cancelled) as queue:
        sending = _Round(queue, datadog, log, folder.outbox)
        sending.run(reports_due(state), asked=True)
    standing = _standing(queue, sending.last_failure)
    record_if_idle(folder, _news(state, datadog.provenance, log, standing))
    latest = {receipt.key: receipt for receipt in log.receipts}
    return [latest[report.key] for report in queue.reports if report.key in latest]


def _news(
    state: RunState, backend: BackendRecorded, log: CallLog, standing: Noticed
) -> list[Event]:
    """What the run does not know yet. That all is well is news only after something was not."""
    worth_saying = standing.level == "warning" or _NOTICE in state.notices
    notices = [*log.notices, standing] if worth_saying else log.notices
    events: list[Event] = [] if backend == state.backend else [backend]
    return events + [each for each in notices if state.notices.get(each.key) != each]


def _standing(queue: ReportQueue, last_failure: str) -> Noticed:
    counts = {
        "waiting in the outbox": len(queue.having("waiting")),
        "of unknown fate": len(queue.having("unknown")),
        "refused": len(queue.having("refused")),
        "expired": len(queue.having("expired")),
    }
    parts = [f"{counted(count, 'report')} {what}" for what, count in counts.items() if count]
    if not parts:
        return Noticed(key=_NOTICE, level="info", message="Every report has reached Datadog.")
    message = f"Datadog experiment: {', '.join(parts)}."
    if queue.having("waiting", "unknown", "refused"):
        message += " Send again with `llmobs-tui export retry`."
        message += f" Last error: {last_failure}." if last_failure else ""
    return Noticed(key=_NOTICE, message=message)


class _Round:
    """One round of sending the reports that wait, in order, and none of them twice."""

    def __init__(
        self, queue: ReportQueue, datadog: Datadog, log: CallLog, receipts_folder: Path
    ) -> None:
        self.last_failure = ""
        self._queue = queue
        self._datadog = datadog
        self._log = log
        self._receipts_folder = receipts_folder
        self._receipts_stored = len(log.receipts)
        self._experiment_id = datadog.provenance.experiment_id or ""
        self._project_id = datadog.provenance.project_id

    def run(self, due: list[QueuedReport], *, asked: bool, held_back: str | None = None) -> None:
        """Only when a person `asked` does a refused report, or a score of unknown fate, go again.

        With `held_back`, the reason not to call Datadog now, reports are only queued.
        """
        self._queue.add(due)
        due_keys = {report.key for report in due}
        for report in self._queue.having("sending"):
            self._settle(report, "unknown", _CUT_OFF)
        for report in self._queue.having("queued", "waiting", "unknown", "refused"):
            fate = self._queue.fate(report)
            if report.kind == "score" and _is_too_old(report):
                doubt = " It may have arrived earlier." if fate == "unknown" else ""
                self._settle(report, "expired", _EXPIRED + doubt)
            elif report.kind == "experiment" and self._is_outdated(report, due_keys):
                self._settle(report, "replaced", "Not sent: a later update has replaced it.")
            elif not asked and (fate == "refused" or (fate, report.kind) == ("unknown", "score")):
                continue
            elif held_back is None and not self._log.cancelled.is_set():
                held_back = self._send(report)
            elif fate == "queued" or asked:
                reason = f"Waiting: {held_back or 'the run was stopped'}"
                self._settle(report, "waiting" if fate == "queued" else fate, reason)

    def _is_outdated(self, update: QueuedReport, due_keys: set[str]) -> bool:
        """Sending it now would put an old estimate, or the failure of a resumed run, back."""
        later = self._queue.reports[self._queue.reports.index(update) + 1 :]
        return update.key not in due_keys or any(
            each.kind == "experiment" and self._queue.fate(each) == "delivered" for each in later
        )

    def _send(self, report: QueuedReport) -> str | None:
        """Returns why the reports behind this one should wait, if they should."""
        was_unknown = self._queue.fate(report) == "unknown"
        if was_unknown and report.kind == "experiment":
            try:
                stored = self._datadog.do(self._read_back)
            except CallFailed as failure:
                self._settle(report, "unknown", f"It cannot be read back: {failure.message}")
                return self._failed(failure)
            if holds(stored, report.body):
                self._settle(report, "delivered", "Confirmed by reading the experiment back.")
                return None
            was_unknown = stored is None
        self._queue.set_fate(report, "sending")
        self._log.report_key = report.key
        try:
            self._datadog.do(lambda backend: self._write(backend, report))
        except CallFailed as failure:
            if "timestamp_within_24hr" in failure.message:
                self._settle(report, "expired", _EXPIRED)
                return None
            self._store_receipts()
            # A second try that fails leaves the first one's fate as unknown as it was.
            doubt = was_unknown or failure.may_have_landed
            fate: Fate = "unknown" if doubt else "refused" if failure.is_refusal else "waiting"
            self._queue.set_fate(report, fate)
            return self._failed(failure)
        self._store_receipts()
        self._queue.set_fate(report, "delivered")
        return None

    def _failed(self, failure: CallFailed) -> str | None:
        self.last_failure = explain(failure)
        self._store_receipts()
        return None if failure.is_refusal else f"an earlier report failed. {self.last_failure}"

    def _read_back(self, backend: Backend) -> Fields | None:
        return backend.read_experiment(self._experiment_id, self._project_id)

    def _write(self, backend: Backend, report: QueuedReport) -> None:
        if report.kind == "score":
            backend.submit_score(self._experiment_id, report.body)
        else:
            backend.update_experiment(self._experiment_id, self._project_id, report.body)

    def _settle(self, report: QueuedReport, fate: Fate, reason: str) -> None:
        """A fate that no call decided gets a receipt too, so that the Exports panel shows it."""
        done = fate in ("delivered", "replaced")
        self._log.receipts.append(
            Receipt(
                key=report.key,
                time=clock.now(),
                kind=report.kind,
                destination=self._datadog.backend.name,
                rows=1,
                bytes=len(json.dumps(report.body)),
                status_code=None,
                attempts=0,
                seconds=0.0,
                ok=done,
                retriable=fate in ("waiting", "unknown"),
                expired=fate == "expired",
                replaced=fate == "replaced",
                error=None if done else reason,
                reply=reason if done else "",
                row_summaries=[report.title],
            )
        )
        self._store_receipts()
        self._queue.set_fate(report, fate)

    def _store_receipts(self) -> None:
        for receipt in self._log.receipts[self._receipts_stored :]:
            append_receipt(self._receipts_folder, receipt)
        self._receipts_stored = len(self._log.receipts)


def _is_too_old(score: QueuedReport) -> bool:
    return bool(time.time() - score.body["timestamp_ms"] / 1000 > _OLDEST_SCORE_S)


def record_if_idle(folder: RunFolder, events: Sequence[Event]) -> None:
    """A live run holds the log, and brings its own notices up to date at its next step."""
    if events and not folder.is_driven():
        with suppress(InputError), Journal.open(folder) as journal:
            for event in events:
                journal.record(event)
            publish(journal.view, results=False)
