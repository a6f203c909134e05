"""One round of sending the reports that wait, in order, and none of them twice."""

import json
import time
from pathlib import Path

from llmobs_tui.engine.base import clock
from llmobs_tui.engine.datadog.backend import Backend, Fields, holds
from llmobs_tui.engine.datadog.calls import CallFailed, CallLog, explain
from llmobs_tui.engine.datadog.client import Datadog
from llmobs_tui.engine.datadog.export.receipts import Receipt, append_receipt
from llmobs_tui.engine.datadog.outbox import Fate, ReportOutbox
from llmobs_tui.engine.datadog.reports import Report

_OLDEST_SCORE_S = 24 * 3600
_EXPIRED = "Expired: Datadog takes no score that is more than 24 hours old."
_CUT_OFF = "It is not known whether this reached Datadog: the process ended while sending it."


class Delivery:
    def __init__(
        self, outbox: ReportOutbox, datadog: Datadog, log: CallLog, receipts_folder: Path
    ) -> None:
        self.last_failure = ""
        self._outbox = outbox
        self._datadog = datadog
        self._log = log
        self._receipts_folder = receipts_folder
        self._receipts_stored = len(log.receipts)
        self._experiment_id = datadog.provenance.experiment_id or ""
        self._project_id = datadog.provenance.project_id

    def run(self, due: list[Report], *, asked: bool, held_back: str | None = None) -> None:
        """Only when a person `asked` does a refused report, or a score of unknown fate, go again.

        With `held_back`, the reason not to call Datadog now, reports are only queued.
        """
        self._outbox.add(due)
        due_keys = {report.key for report in due}
        for report in self._outbox.having("sending"):
            self._settle(report, "unknown", _CUT_OFF)
        for report in self._outbox.having("queued", "waiting", "unknown", "refused"):
            fate = self._outbox.fate(report)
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

    def _is_outdated(self, update: Report, due_keys: set[str]) -> bool:
        """Sending it now would put an old estimate, or the failure of a resumed run, back."""
        later = self._outbox.reports[self._outbox.reports.index(update) + 1 :]
        return update.key not in due_keys or any(
            each.kind == "experiment" and self._outbox.fate(each) == "delivered" for each in later
        )

    def _send(self, report: Report) -> str | None:
        """Returns why the reports behind this one should wait, if they should."""
        was_unknown = self._outbox.fate(report) == "unknown"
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
        self._outbox.set_fate(report, "sending")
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
            self._outbox.set_fate(report, fate)
            return self._failed(failure)
        self._store_receipts()
        self._outbox.set_fate(report, "delivered")
        return None

    def _failed(self, failure: CallFailed) -> str | None:
        self.last_failure = explain(failure)
        self._store_receipts()
        return None if failure.is_refusal else f"an earlier report failed. {self.last_failure}"

    def _read_back(self, backend: Backend) -> Fields | None:
        return backend.read_experiment(self._experiment_id, self._project_id)

    def _write(self, backend: Backend, report: Report) -> None:
        if report.kind == "score":
            backend.submit_score(self._experiment_id, report.body)
        else:
            backend.update_experiment(self._experiment_id, self._project_id, report.body)

    def _settle(self, report: Report, fate: Fate, reason: str) -> None:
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
                error=None if done else reason,
                reply=reason if done else "",
                row_summaries=[report.title],
            )
        )
        self._store_receipts()
        self._outbox.set_fate(report, fate)

    def _store_receipts(self) -> None:
        for receipt in self._log.receipts[self._receipts_stored :]:
            append_receipt(self._receipts_folder, receipt)
        self._receipts_stored = len(self._log.receipts)


def _is_too_old(score: Report) -> bool:
    return bool(time.time() - score.body["timestamp_ms"] / 1000 > _OLDEST_SCORE_S)
