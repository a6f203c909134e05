"""A run that exports itself. Whatever goes wrong here becomes a notice, and never stops the run."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from llmobs_tui.engine.base import clock
from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import Json, counted
from llmobs_tui.engine.config.datadog import Destination, ExportConfig
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.datadog.export.batches import EVALS, SPANS, Kind, Packer
from llmobs_tui.engine.datadog.export.delivery import Sending, deliver
from llmobs_tui.engine.datadog.export.destination import resolve_destinations
from llmobs_tui.engine.datadog.export.outbox import Job, Manifest, job_path, open_jobs
from llmobs_tui.engine.datadog.export.results import RequestResult
from llmobs_tui.engine.datadog.export.run_rows import finished_passes
from llmobs_tui.engine.datadog.export.stamp import Stamp, resolve_stamp
from llmobs_tui.engine.store.events import Event, Noticed
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_BACKLOG = "export"
_FAILURE = "export-failure"


def check_export(experiment: Experiment) -> None:
    """Raises `InputError` for a bad [export] table or a missing key. Sends nothing."""
    if experiment.config.export is not None:
        try:
            _settings(experiment.config.export, experiment)
        except InputError as error:
            raise InputError(f"[export]: {error.message}") from None


def _settings(config: ExportConfig, experiment: Experiment) -> tuple[Stamp, list[Destination]]:
    env = experiment.env
    return resolve_stamp(config.ml_app, env), resolve_destinations(config.destinations, env)


class RunExporter:
    def __init__(self, experiment: Experiment, folder: RunFolder) -> None:
        self._experiment = experiment
        self._outbox = folder.outbox
        self._sending = Sending(experiment.env)
        self._tried: set[str] = set()  # what failed waits for a retry or a resume
        self._last_failure = ""
        self._notices: dict[str, Noticed] = {}

    def catch_up(self, view: RunView) -> list[Event]:
        if (config := self._experiment.config.export) is None:
            return []
        try:
            self._queue_new(view, config)
            self._send()
            backlog = backlog_news(self._outbox, view.state, self._last_failure)
        except Exception as error:
            backlog = []
            self._notice(_FAILURE, f"The export failed: {error}")
        else:
            if _FAILURE in view.state.notices:
                self._notice(_FAILURE, "The export failed earlier, and works again.", "info")
        notices, self._notices = self._notices.values(), {}
        return [*(each for each in notices if view.state.notices.get(each.key) != each), *backlog]

    def cancel(self) -> None:
        self._sending.cancel.set()

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _queue_new(self, view: RunView, config: ExportConfig) -> None:
        """A job's name follows from the run, and a job is queued whole, so no row goes in twice."""
        for each in finished_passes(view, include_content=config.include_content):
            name = f"{each.evaluation.number}-{each.rep}"
            self._queue(config, SPANS, f"spans-{name}", each.spans)
            self._queue(config, EVALS, f"evals-{name}-{each.rubric}", each.evaluations)

    def _queue(
        self, config: ExportConfig, kind: Kind, name: str, rows: Callable[[], Iterator[Json]]
    ) -> None:
        path = job_path(self._outbox, name)
        if name in self._tried or Job.load(path):
            return
        stamp, destinations = _settings(config, self._experiment)
        packer = Packer(kind, stamp)
        manifest = Manifest(
            time=clock.now(), kind=kind.name, destinations=destinations, stamp=stamp
        )
        Job(path, manifest).queue(packer.pack(enumerate(rows(), 1)))
        if packer.invalid:
            first = packer.invalid[0].reason
            message = f"{counted(len(packer.invalid), 'row')} cannot be exported: {first}."
            self._notice(f"export-{name}", message)

    def _send(self) -> None:
        jobs = [job for job in open_jobs(self._outbox)[0] if job.path.name not in self._tried]
        self._tried.update(job.path.name for job in jobs)
        requests = deliver(jobs, self._sending).requests
        self._last_failure = failure_among(requests) or self._last_failure
        if any(each.dropped_io for each in requests):
            message = "A span was too large for a request, and went without its input and output."
            self._notice("export-size", message)

    def _notice(
        self, key: str, message: str, level: Literal["info", "warning"] = "warning"
    ) -> None:
        self._notices[key] = Noticed(key=key, level=level, message=message)


def backlog_news(outbox: Path, state: RunState, last_failure: str) -> list[Noticed]:
    """How many rows wait, unless the run knows. That none does is news only after some did."""
    jobs, faults = open_jobs(outbox)
    if waiting := sum(job.waiting() for job in jobs):
        message = (
            f"{counted(waiting, 'row')} could not be exported{last_failure}. "
            "`llmobs-tui export retry` sends what is still undelivered."
        )
        notice = Noticed(key=_BACKLOG, message=message)
    elif faults:
        notice = Noticed(key=_BACKLOG, message=f"Some rows may not have been exported. {faults[0]}")
    elif _BACKLOG in state.notices:
        notice = Noticed(key=_BACKLOG, level="info", message="Every exported row has arrived.")
    else:
        return []
    return [] if state.notices.get(_BACKLOG) == notice else [notice]


def failure_among(requests: Sequence[RequestResult]) -> str:
    """The first one, as it stands in a notice."""
    failed = next((each for each in requests if not each.ok), None)
    return f" ({failed.destination}: {failed.error})" if failed else ""
