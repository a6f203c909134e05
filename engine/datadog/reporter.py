"""Reporting a run to its Datadog experiment as it goes on, and afterwards on request."""

import json
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from llmobs_tui.engine.core.clock import epoch_ms
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.core.values import Fields, counted, shorten
from llmobs_tui.engine.datadog.backend import Backend, shows_update
from llmobs_tui.engine.datadog.calls import Call, CallFailed, CallLog, Success, explain
from llmobs_tui.engine.datadog.client import Datadog
from llmobs_tui.engine.datadog.outbox import (
    Manifest,
    OutboxJob,
    QueuedRequest,
    Receipt,
    ReportStatus,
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
_NOTICE = "datadog_reports"
_PAUSE_AFTER_FAILURE_S = 30.0
_MAX_SCORE_AGE_S = 24 * 3600
_EXPIRED = "Expired: Datadog takes no score that is more than 24 hours old."
_CUT_OFF = "It is not known whether this reached Datadog: the process ended while sending it."
_UNDELIVERED = {
    "waiting": "waiting in the outbox",
    "unknown": "unconfirmed",
    "refused": "refused",
    "expired": "expired",
}


class _Report(NamedTuple):
    name: str  # of its job. It follows from the run, so no report is queued twice
    kind: Literal["score", "experiment"]
    title: str
    body: Fields  # a metric, or the fields of an update


def _reports_due(state: RunState) -> Iterator[_Report]:
    """In the order that they are sent."""
    yield _update("start", "Metadata at the start", state, None)
    best_sha = state.created.start_sha
    for count, row in enumerate(state.rows, 1):
        if row.after_score is not None and row.time_end is not None:
            metric = {
                "label": "auto_experiment_score",
                "metric_type": "score",
                "score_value": row.after_score,
                "timestamp_ms": epoch_ms(row.time_end),
                "reasoning": shorten(_reasoning(row), _REASONING_CHARS),
                "tags": tags_of(row, row.sha or best_sha),
            }
            title = f"Score of iteration {row.iteration}"
            yield _Report(f"experiment-score-{row.iteration}", "score", title, metric)
        title = f"Metadata after iteration {row.iteration}"
        yield _update(str(row.iteration), title, state, _eta(state, state.rows[:count]))
        if row.decision in ("baseline", "kept"):
            best_sha = row.sha
    if state.status == "completed":
        yield _update("completed", "Status completed", state, 0, status="completed")
    elif state.status == "failed":
        error = shorten(state.status_reason, _ERROR_CHARS) or "The run failed."
        yield _update("failed", "Status failed", state, 0, status="failed", error=error)


def _reasoning(row: IterationRow) -> str:
    """A comparison opens with the verdict that its tags carry. The row's own words follow."""
    if row.delta is None:
        return row.reasoning
    verdict = f"{row.decision.upper()}, {(row.basis or '').replace('_', ' ')}"
    t_stat = "" if row.t_stat is None else f", t={row.t_stat:.1f}"
    return f"{verdict} ({row.delta:+.4f} vs best{t_stat}). {row.reasoning}"


def _update(name: str, title: str, state: RunState, eta_s: int | None, **fields: str) -> _Report:
    created = state.created
    # Datadog replaces the metadata whole, so every update holds all of it.
    metadata = {
        "repo": Path(created.repo_root).name if created.repo_root else created.name,
        "branch": created.branch,
        "model": created.models.get("judge") or next(iter(created.models.values()), None),
        "estimated_duration_time": eta_s,
    }
    return _Report(
        f"experiment-update-{name}", "experiment", title, {"metadata": metadata, **fields}
    )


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
        # A leading plus would become an underscore, so the sign has a tag of its own.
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
    return [f"{key}:{value}" for key, value in tags.items() if value is not None]


def _decimal(number: float) -> str:
    return f"{number:.4f}" if abs(number) < _LARGEST_PLAIN else f"{number:.4e}".replace("+", "")


class ExperimentReporter:
    """Sends a run's reports in order, and none of them twice.

    Only a manual retry sends a refused report or an unconfirmed score again.
    """

    def __init__(
        self, experiment: Experiment, folder: RunFolder, log: CallLog | None = None
    ) -> None:
        self._experiment = experiment
        self._outbox = folder.outbox
        self._log = log or CallLog(folder.outbox)
        self._backend: BackendRecorded | None = None  # ahead of the state until it is recorded
        self._last_error = ""
        self._paused_until = 0.0

    def catch_up(self, view: RunView) -> list[Event]:
        try:
            with open_reports(self._outbox, self._log.cancelled) as reports:
                return self.send(reports, view.state, is_manual=False)
        except (ExpectedError, OSError) as error:
            notice = Noticed(key=_NOTICE, message=f"Reports to Datadog are held up: {error}")
            return [*new_notices(view.state, [notice])]

    def cancel(self) -> None:
        self._log.cancelled.set()

    def send(self, reports: list[OutboxJob], state: RunState, *, is_manual: bool) -> list[Event]:
        """Adds what is due to `reports`, and sends. Returns the events for the run to record."""
        self._datadog = Datadog.of(self._experiment, self._log, self._backend or state.backend)
        due = {report.name: report for report in _reports_due(state)}
        queued = {job.path.name for job in reports}
        for name, kind, title, body in due.values():
            if name not in queued:
                manifest = Manifest(kind=kind, title=title, order=len(reports), status="queued")
                reports.append(job := OutboxJob(self._outbox / "jobs" / name, manifest))
                job.queue([QueuedRequest(0, [1], json.dumps(body).encode())])
        # While Datadog is down, every step would otherwise wait for it. The run's end tries again.
        if state.status != "running":
            self._paused_until = 0.0
        for index, job in enumerate(reports):
            if not job.is_done:
                # An old update would put back an old estimate, or the failure of a resumed run.
                is_stale = job.path.name not in due or any(
                    (later.manifest.kind, later.manifest.status) == ("experiment", "delivered")
                    for later in reports[index + 1 :]
                )
                self._advance(job, is_stale, is_manual)
        backend = self._backend = self._datadog.provenance
        notices = new_notices(state, [*self._log.notices, self._backlog_notice(reports)])
        return [*([] if backend == state.backend else [backend]), *notices]

    def _advance(self, job: OutboxJob, is_stale: bool, is_manual: bool) -> None:
        if job.manifest.status == "sending":
            self._settle(job, "unknown", _CUT_OFF)
        status, body = job.manifest.status, job.report_body()
        is_score = job.manifest.kind == "score"
        if is_score and time.time() - body["timestamp_ms"] / 1000 > _MAX_SCORE_AGE_S:
            doubt = " It may have arrived earlier." if status == "unknown" else ""
            self._settle(job, "expired", _EXPIRED + doubt)
        elif is_stale and not is_score:
            self._settle(job, "replaced", "Not sent: a later update has replaced it.")
        elif not is_manual and (status == "refused" or (status == "unknown" and is_score)):
            return
        elif (hold := self._reason_to_wait()) is None:
            self._deliver(job, body)
        elif status and (status == "queued" or is_manual):
            self._settle(job, "waiting" if status == "queued" else status, f"Waiting: {hold}")

    def _reason_to_wait(self) -> str | None:
        if time.monotonic() < self._paused_until:
            return f"an earlier report failed. {self._last_error}"
        return "the run was stopped" if self._log.cancelled.is_set() else None

    def _deliver(self, job: OutboxJob, body: Fields) -> None:
        recorded = self._datadog.provenance
        experiment, project = recorded.experiment_id or "", recorded.project_id
        is_score, in_doubt = job.manifest.kind == "score", job.manifest.status == "unknown"
        summary = " ".join(body["tags"]) if is_score else json.dumps(body)

        def attempt(backend: Backend) -> Success[None]:
            if is_score:
                return backend.submit_score(experiment, body)
            return backend.update_experiment(experiment, project, body)

        try:
            if in_doubt and not is_score:
                stored = self._datadog.do(lambda each: each.read_experiment(experiment, project))
                if shows_update(stored, body):
                    self._settle(job, "delivered", "Confirmed by reading the experiment back.")
                    return
                in_doubt = stored is None
            job.save(status="sending")
            self._datadog.write(Call(job.manifest.kind, summary, body, job.path.name), attempt)
            job.save(status="delivered")
        except CallFailed as failure:
            self._record_failure(job, failure, in_doubt)

    def _record_failure(self, job: OutboxJob, failure: CallFailed, in_doubt: bool) -> None:
        if "timestamp_within_24hr" in failure.message:
            self._settle(job, "expired", _EXPIRED)
            return
        if job.manifest.status != "sending":
            self._settle(job, "unknown", f"It cannot be read back: {failure.message}")
        elif in_doubt or failure.may_have_landed:  # an earlier attempt may have arrived
            job.save(status="unknown")
        else:
            job.save(status="refused" if failure.is_refusal else "waiting")
        self._last_error = explain(failure)
        if not failure.is_refusal:
            self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE_S

    def _settle(self, job: OutboxJob, status: ReportStatus, reason: str) -> None:
        """A status that no call decided gets a receipt too, so that the Exports panel shows it."""
        ok = status in ("delivered", "replaced")
        self._log.record(
            self._datadog.backend.name,
            Call(job.manifest.kind, job.manifest.title, job.report_body(), job.path.name),
            ok=ok,
            retriable=status in ("waiting", "unknown"),
            expired=status == "expired",
            replaced=status == "replaced",
            reply=reason if ok else "",
            error=None if ok else reason,
        )
        job.save(status=status)

    def _backlog_notice(self, reports: list[OutboxJob]) -> Noticed:
        statuses = [job.manifest.status or "" for job in reports]
        parts = [
            f"{counted(statuses.count(status), 'report')} {words}"
            for status, words in _UNDELIVERED.items()
            if status in statuses
        ]
        if not parts:
            return Noticed(key=_NOTICE, level="info", message="Every report has reached Datadog.")
        message = f"Datadog experiment: {', '.join(parts)}."
        if not all(job.is_done for job in reports):
            message += " Send again with `llmobs-tui export retry`."
            message += f" Last error: {self._last_error}." if self._last_error else ""
        return Noticed(key=_NOTICE, message=message)


def retry_reports(folder: RunFolder, cancel: threading.Event | None = None) -> list[Receipt]:
    """Sends what is undelivered, unconfirmed scores included. Gives each report's last receipt."""
    log = CallLog(folder.outbox, cancel or threading.Event())
    with open_reports(folder.outbox, log.cancelled) as reports:
        if not reports:
            return []
        state = RunView.load(folder).state
        reporter = ExperimentReporter(current_experiment(state), folder, log)
        events = reporter.send(reports, state, is_manual=True)
    record_if_idle(folder, events)
    latest = {receipt.key: receipt for receipt in log.receipts}
    return [latest[job.path.name] for job in reports if job.path.name in latest]


def new_notices(state: RunState, notices: Iterable[Noticed]) -> list[Noticed]:
    """Those that the run does not hold yet. An "info" counts only where it clears a warning."""
    return [
        each
        for each in notices
        if state.notices.get(each.key) != each
        and (each.level == "warning" or each.key in state.notices)
    ]


def record_if_idle(folder: RunFolder, events: Sequence[Event]) -> None:
    """A live run holds the log, and brings its own notices up to date at its next step."""
    if events and not folder.is_driven():
        with suppress(InputError), Journal.open(folder) as journal:
            for event in events:
                journal.record(event)
            publish(journal.view, results=False)
