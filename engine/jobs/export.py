"""Sending again what is still undelivered: in the outbox of the commands, and in each run's."""

import os
from dataclasses import replace
from pathlib import Path

from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.datadog.export.delivery import DeliveryResult, Sending, deliver
from llmobs_tui.engine.datadog.export.dispatch import RequestResult
from llmobs_tui.engine.datadog.export.file_export import finish_queueing
from llmobs_tui.engine.datadog.export.run_exporter import backlog_news, failure_among
from llmobs_tui.engine.datadog.outbox import Receipt, has_reports, open_jobs
from llmobs_tui.engine.datadog.reporter import record_if_idle, retry_reports
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.settings import current_experiment
from llmobs_tui.engine.store.view import RunView


def retry_outbox(outbox: Path, sending: Sending) -> DeliveryResult:
    jobs, errors = open_jobs(outbox)
    result = DeliveryResult(errors=errors)
    for job in jobs:
        if not job.is_queued:
            try:
                result.invalid += finish_queueing(job, sending.cancel)
            except ExpectedError as error:
                result.errors.append(error.message)
    result.add(deliver([job for job in jobs if job.is_queued], sending))
    return result


def retry_run(folder: RunFolder, sending: Sending | None = None) -> DeliveryResult:
    """Spans, evaluations and experiment reports. Blocks. Keys come from the run's environment."""
    sending, result = sending or Sending(os.environ), DeliveryResult()
    try:
        if any(open_jobs(folder.outbox)):
            env = current_experiment(RunView.attach(folder).state).env
            result.add(retry_outbox(folder.outbox, replace(sending, env=env)))
            state, failure = RunView.load(folder).state, failure_among(result.requests)
            record_if_idle(folder, backlog_news(folder.outbox, state, failure))
        if has_reports(folder.outbox) and not sending.cancel.is_set():
            result.add(_result_of(retry_reports(folder, sending.cancel)))
    except ExpectedError as error:
        result.errors.append(f"Run {folder.path.name}: {error.message}")
    return result


def _result_of(receipts: list[Receipt]) -> DeliveryResult:
    replaced = sum(each.replaced for each in receipts)
    receipts = [each for each in receipts if not each.replaced]
    warning = f"{counted(replaced, 'experiment update')} did not go, since a later one replaces it."
    return DeliveryResult(
        warnings=[warning] if replaced else [],
        sent=sum(each.rows for each in receipts if each.ok),
        failed=sum(each.rows for each in receipts if not each.ok),
        requests=[
            RequestResult(
                each.destination,
                range(1, each.rows + 1),
                each.bytes,
                ok=each.ok,
                status_code=each.status_code,
                attempts=each.attempts,
                seconds=each.seconds,
                retriable=each.retriable,
                error=each.error,
                reply=each.reply,
            )
            for each in receipts
        ],
    )
