"""Reporting a run to its Datadog experiment as it goes on, and afterwards on request."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from llmobs_tui.engine.base.errors import ExpectedError, InputError
from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.datadog.calls import CallLog
from llmobs_tui.engine.datadog.client import Datadog
from llmobs_tui.engine.datadog.delivery import Delivery
from llmobs_tui.engine.datadog.export.idle_run import record_if_idle
from llmobs_tui.engine.datadog.export.receipts import Receipt
from llmobs_tui.engine.datadog.outbox import ReportOutbox
from llmobs_tui.engine.datadog.reports import reports_due
from llmobs_tui.engine.store.events import BackendRecorded, Event, Noticed
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.settings import current_experiment
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_NOTICE = "datadog_reports"
_REST_AFTER_FAILURE_S = 30.0
_LOCK_PATIENCE_S = 30.0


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
        datadog = Datadog(self._experiment, log, self._backend or state.backend)
        # While Datadog is down, every step would otherwise wait for it. The run's end tries again.
        resting = state.status == "running" and time.monotonic() < self._resting_until
        with _locked_outbox(self._folder, self._cancelled) as outbox:
            delivery = Delivery(outbox, datadog, log, self._folder.outbox)
            held_back = f"an earlier report failed. {self._last_failure}" if resting else None
            delivery.run(reports_due(state), asked=False, held_back=held_back)
        self._backend = datadog.provenance
        if delivery.last_failure:
            self._last_failure = delivery.last_failure
            self._resting_until = time.monotonic() + _REST_AFTER_FAILURE_S
        return _standing(outbox, self._last_failure)


def retry_reports(folder: RunFolder, cancel: threading.Event | None = None) -> list[Receipt]:
    """Sends what is undelivered, scores of unknown fate included. Gives each report's outcome."""
    state = RunView.load(folder).state
    if state.backend is None or state.backend.experiment_id is None:
        return []
    log = CallLog(cancelled=cancel or threading.Event())
    datadog = Datadog(current_experiment(state), log, state.backend)
    with _locked_outbox(folder, log.cancelled) as outbox:
        delivery = Delivery(outbox, datadog, log, folder.outbox)
        delivery.run(reports_due(state), asked=True)
    standing = _standing(outbox, delivery.last_failure)
    record_if_idle(folder, _news(state, datadog.provenance, log, standing))
    latest = {receipt.key: receipt for receipt in log.receipts}
    return [latest[report.key] for report in outbox.reports if report.key in latest]


def _news(
    state: RunState, backend: BackendRecorded, log: CallLog, standing: Noticed
) -> list[Event]:
    """What the run does not know yet. That all is well is news only after something was not."""
    worth_saying = standing.level == "warning" or _NOTICE in state.notices
    notices = [*log.notices, standing] if worth_saying else log.notices
    events: list[Event] = [] if backend == state.backend else [backend]
    return events + [each for each in notices if state.notices.get(each.key) != each]


@contextmanager
def _locked_outbox(folder: RunFolder, cancelled: threading.Event) -> Iterator[ReportOutbox]:
    """Held while sending, so that the run and `export retry` never both send one report."""
    path = folder.outbox / "experiment"
    path.mkdir(parents=True, exist_ok=True)
    lock, give_up = FileLock(path / "reports.lock"), time.monotonic() + _LOCK_PATIENCE_S
    while not lock.is_locked:
        with suppress(Timeout):
            lock.acquire(timeout=0.1)
        if not lock.is_locked and (cancelled.is_set() or time.monotonic() > give_up):
            raise InputError("Another process is sending this run's reports. Try again later.")
    try:
        yield ReportOutbox(path)
    finally:
        lock.release()


def _standing(outbox: ReportOutbox, last_failure: str) -> Noticed:
    counts = {
        "waiting in the outbox": len(outbox.having("waiting")),
        "of unknown fate": len(outbox.having("unknown")),
        "refused": len(outbox.having("refused")),
        "expired": len(outbox.having("expired")),
    }
    parts = [f"{counted(count, 'report')} {what}" for what, count in counts.items() if count]
    if not parts:
        return Noticed(key=_NOTICE, level="info", message="Every report has reached Datadog.")
    message = f"Datadog experiment: {', '.join(parts)}."
    if outbox.having("waiting", "unknown", "refused"):
        message += " Send again with `llmobs-tui export retry`."
        message += f" Last error: {last_failure}." if last_failure else ""
    return Noticed(key=_NOTICE, message=message)
