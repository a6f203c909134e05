"""A run that exports itself. Whatever goes wrong here becomes a notice, and never stops the run."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.datadog import Destination, ExportConfig
from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import Json, as_text, counted
from llmobs_tui.engine.datadog.export.batches import EVALS, SPANS, ExportKind, Packer
from llmobs_tui.engine.datadog.export.delivery import Sending, deliver
from llmobs_tui.engine.datadog.export.destination import resolve_destinations
from llmobs_tui.engine.datadog.export.dispatch import RequestResult
from llmobs_tui.engine.datadog.export.rows import resolve_stamp
from llmobs_tui.engine.datadog.outbox import Job, Manifest, Stamp, job_path, open_jobs
from llmobs_tui.engine.store.evaluation import Evaluation, Pass
from llmobs_tui.engine.store.events import Event, Noticed, OutputRecorded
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
        self, config: ExportConfig, kind: ExportKind, name: str, rows: Callable[[], Iterator[Json]]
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


@dataclass
class FinishedPass:
    """What a run exports of a pass: for each case, a span and an evaluation joined to it."""

    view: RunView
    evaluation: Evaluation
    rep: int
    rubric: int
    include_content: bool

    @property
    def results(self) -> Pass:
        return self.evaluation.by_revision[self.rubric][self.rep]

    def spans(self) -> Iterator[dict[str, Json]]:
        for case in self.view.state.slots:
            if output := self.view.output(self.results, case):
                yield self._span(output)

    def evaluations(self) -> Iterator[dict[str, Json]]:
        """The score, and each named metric that was measured. An unscored case has none."""
        state = self.view.state
        metrics = _labelled(state.settings.metrics)
        for case, score in self.results.scores().items():
            attempt = self.view.attempt(self.results, case)
            assert attempt.output and attempt.score
            common = self._ids(case) | {
                # A score under a later rubric must also be the later one in Datadog.
                "timestamp_ms": attempt.output.ended_ms + self.rubric,
                "tags": [*self._tags(case), f"rubric:{self.rubric}"],
            }
            yield common | {
                "label": "score",
                "score_value": score,
                "assessment": "fail" if state.objective.fails(score) else "pass",
                "reasoning": attempt.score.justification if self.include_content else "",
            }
            reasons = (attempt.score.reasons or {}) if self.include_content else {}
            for label, metric in metrics.items():
                # Its bounds are on the mean, so one case neither passes nor fails them.
                if (value := attempt.metric(metric)) is not None:
                    reason = reasons.get(metric.name, "")
                    yield common | {"label": label, "score_value": value, "reasoning": reason}

    def _span(self, output: OutputRecorded) -> dict[str, Json]:
        duration_ns = round(output.seconds * 1e9)
        metadata: dict[str, Json] = {"case_id": output.case}
        span = self._ids(output.case) | {
            "kind": "workflow",
            "name": "case",
            "start_ns": output.ended_ms * 1_000_000 - duration_ns,
            "duration_ns": duration_ns,
            "status": "ok" if output.error is None else "error",
            "metadata": metadata,
            "metrics": _usage_of(output),
            "tags": self._tags(output.case),
        }
        if not self.include_content:
            return span
        case = self.view.cases(self.evaluation.opened.split)[output.case]
        content = {"expected_output": case.expected, "trace": output.trace}
        metadata |= {key: value for key, value in content.items() if value is not None}
        span["input"] = as_text(case.input)
        if output.error is None:
            return span | {"output": as_text(output.output)}
        return span | {"error_message": output.error}

    def _ids(self, case: str) -> dict[str, Json]:
        """The same on every retry, in the forms that Datadog's own tracers use."""
        name = f"{self.view.state.created.id}/{self.evaluation.number}/{self.rep}/{case}"
        digest = hashlib.sha256(name.encode()).digest()
        span_id = int.from_bytes(digest[16:24]) >> 1 or 1
        return {"trace_id": digest[:16].hex(), "span_id": str(span_id)}

    def _tags(self, case: str) -> list[str]:
        opened = self.evaluation.opened
        tags = [
            f"run:{self.view.state.created.id}",
            f"iteration:{opened.iteration}",
            f"split:{opened.split}",
            f"pass:{self.rep}",
            f"git.commit.sha:{opened.sha}",
        ]
        score = self.results.score(case)
        if case in self._buckets and (score is None or self.view.state.objective.fails(score)):
            tags.append(f"bucket:{self._buckets[case]}")
        return tags

    @cached_property
    def _buckets(self) -> dict[str, str]:
        index = _census_index(self.view.state, self.evaluation)
        census = None if index is None else self.view.census(index)
        buckets = census.buckets if census else []
        return {case: bucket.tag for bucket in buckets for case in bucket.members}


def _usage_of(output: OutputRecorded) -> dict[str, float]:
    """In Datadog's keys. A cost that the sender gives is `total_cost`, in dollars."""
    usage = {
        "input_tokens": output.input_tokens,
        "output_tokens": output.output_tokens,
        "total_tokens": output.usage("tokens"),
        "total_cost": output.cost_usd,
    }
    return {key: value for key, value in usage.items() if value is not None}


def _labelled(metrics: Sequence[NamedMetric]) -> dict[str, NamedMetric]:
    """A label may hold no dot, and one that came twice would replace its twin's values."""
    labelled: dict[str, NamedMetric] = {}
    for metric in metrics:
        label = metric.name.strip().replace(".", "_") or "metric"
        while label == "score" or label in labelled:
            label += "_metric"
        labelled[label] = metric
    return labelled


def finished_passes(view: RunView, *, include_content: bool) -> Iterator[FinishedPass]:
    """Each pass whose results and buckets will not change any more, under each rubric."""
    state = view.state
    for evaluation in state.evaluations.values():
        if _is_ready(state, evaluation):
            for rubric, passes in evaluation.by_revision.items():
                for rep, each in enumerate(passes):
                    complete = each.scored + each.errors >= evaluation.opened.case_count
                    if complete and not (
                        each.errors and _may_retry(state, evaluation, rubric, rep)
                    ):
                        yield FinishedPass(view, evaluation, rep, rubric, include_content)


def _is_ready(state: RunState, evaluation: Evaluation) -> bool:
    if evaluation.opened.purpose != "score":
        return False
    if evaluation.opened.split == "test":
        return state.final is not None
    if state.status != "running" or state.stop_reason is not None:
        return True
    row = next((row for row in state.rows if row.evaluation == evaluation.number), None)
    if row is None:
        return False
    if row is not state.best_row:  # only the best version is still to get a census
        return True
    index = _census_index(state, evaluation)
    return index is not None and state.censuses[index].is_finished


def _may_retry(state: RunState, evaluation: Evaluation, rubric: int, rep: int) -> bool:
    """A resumed run tries unscored cases again, unless a decision already rests on them."""
    return state.final is None and not any(
        (row.evaluation, row.scoring_revision) == (evaluation.number, rubric)
        and rep < (row.runs or 0)
        for row in state.rows
    )


def _census_index(state: RunState, evaluation: Evaluation) -> int | None:
    of_version = [
        index
        for index, census in enumerate(state.censuses)
        if census.opened.evaluation == evaluation.number
    ]
    return of_version[-1] if of_version else None
