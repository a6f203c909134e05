"""Sending again what is still undelivered: in the outbox of the commands, and in each run's."""

import os
from dataclasses import replace
from pathlib import Path

from llmobs_tui.engine.base.errors import ExpectedError
from llmobs_tui.engine.datadog.export.delivery import Outcome, Sending, deliver
from llmobs_tui.engine.datadog.export.file_export import finish_queueing
from llmobs_tui.engine.datadog.export.idle_run import record_if_idle
from llmobs_tui.engine.datadog.export.outbox import open_jobs
from llmobs_tui.engine.datadog.export.receipts import Receipt
from llmobs_tui.engine.datadog.export.results import RequestResult
from llmobs_tui.engine.datadog.export.run_exporter import backlog_news, failure_among
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.settings import current_experiment
from llmobs_tui.engine.store.view import RunView


def retry_outbox(outbox: Path, sending: Sending) -> Outcome:
    jobs, errors = open_jobs(outbox)
    outcome = Outcome(errors=errors)
    for job in jobs:
        if not job.is_queued:
            try:
                outcome.invalid += finish_queueing(job, sending.cancel)
            except ExpectedError as error:
                outcome.errors.append(error.message)
    outcome.add(deliver([job for job in jobs if job.is_queued], sending))
    return outcome


def retry_run(folder: RunFolder, sending: Sending | None = None) -> Outcome:
    """Spans, evaluations and experiment reports. Blocks. Keys come from the run's environment."""
    sending, outcome = sending or Sending(os.environ), Outcome()
    try:
        if any(open_jobs(folder.outbox)):
            env = current_experiment(RunView.attach(folder).state).env
            outcome.add(retry_outbox(folder.outbox, replace(sending, env=env)))
            state, failure = RunView.load(folder).state, failure_among(outcome.requests)
            record_if_idle(folder, backlog_news(folder.outbox, state, failure))
        if (folder.outbox / "experiment").is_dir() and not sending.cancel.is_set():
            from llmobs_tui.engine.datadog.reporter import retry_reports

            outcome.add(_outcome_of(retry_reports(folder, sending.cancel)))
    except ExpectedError as error:
        outcome.errors.append(f"Run {folder.path.name}: {error.message}")
    return outcome


def _outcome_of(receipts: list[Receipt]) -> Outcome:
    return Outcome(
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
