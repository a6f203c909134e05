"""A run that exports itself. Whatever goes wrong here becomes a notice, and never stops the run."""

from collections.abc import Callable, Iterator

from llmobs_tui.engine import clock
from llmobs_tui.engine.config.export import Destination, ExportConfig
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.export.batches import EVALS, SPANS, Kind, Packer
from llmobs_tui.engine.export.delivery import Sending, deliver
from llmobs_tui.engine.export.destination import resolve_destinations
from llmobs_tui.engine.export.outbox import Job, Manifest, job_path, open_jobs, waiting_rows
from llmobs_tui.engine.export.run_rows import finished_passes
from llmobs_tui.engine.export.stamp import Stamp, resolve_stamp
from llmobs_tui.engine.runs.events import Event, Noticed
from llmobs_tui.engine.runs.folder import RunFolder
from llmobs_tui.engine.runs.view import RunView
from llmobs_tui.engine.values import Json, counted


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
        self._last_error = ""
        self._notices: dict[str, Noticed] = {}

    def catch_up(self, view: RunView) -> list[Event]:
        if (config := self._experiment.config.export) is None:
            return []
        try:
            self._queue_new(view, config)
            self._send()
            self._tell_of_backlog(view)
        except Exception as error:
            self._notices["export"] = Noticed(key="export", message=f"The export failed: {error}")
        notices, self._notices = self._notices.values(), {}
        return [each for each in notices if view.state.notices.get(each.key) != each]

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
            self._notices[f"export-{name}"] = Noticed(key=f"export-{name}", message=message)

    def _send(self) -> None:
        jobs = [job for job in open_jobs(self._outbox)[0] if job.path.name not in self._tried]
        self._tried.update(job.path.name for job in jobs)
        requests = deliver(jobs, self._sending).requests
        if failed := next((each for each in requests if not each.ok), None):
            self._last_error = f" ({failed.destination}: {failed.error})"
        if any(each.dropped_io for each in requests):
            message = "A span was too large for a request, and went without its input and output."
            self._notices["export-size"] = Noticed(key="export-size", message=message)

    def _tell_of_backlog(self, view: RunView) -> None:
        if waiting := waiting_rows(self._outbox):
            message = (
                f"{counted(waiting, 'row')} could not be exported{self._last_error}. "
                "`llmobs-tui export retry` sends what is still undelivered."
            )
            self._notices["export"] = Noticed(key="export", message=message)
        elif "export" in view.state.notices:
            message = "Every exported row has arrived."
            self._notices["export"] = Noticed(key="export", level="info", message=message)
