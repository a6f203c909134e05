"""A run that exports itself. Whatever goes wrong here becomes a notice, and never stops the run."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from llmobs_tui.engine.core.config.experiment import ExportConfig, NamedMetric
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import SeenCall, with_repeats
from llmobs_tui.engine.core.values import Json, as_text, counted
from llmobs_tui.engine.datadog.export.batches import EVALS, SPANS, ExportKind, Packer
from llmobs_tui.engine.datadog.export.delivery import RequestResult, SendOptions, deliver
from llmobs_tui.engine.datadog.export.destination import resolve_destinations
from llmobs_tui.engine.datadog.export.rows import resolve_stamp
from llmobs_tui.engine.datadog.outbox import Manifest, OutboxJob, open_exports
from llmobs_tui.engine.datadog.reporter import new_notices
from llmobs_tui.engine.store.evaluation import Evaluation, Pass
from llmobs_tui.engine.store.events import Event, Noticed, OutputRecorded
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_BACKLOG = "export"
_FAILURE = "export-failure"


def check_export(config: ExportConfig | None, env: Mapping[str, str]) -> None:
    """Raises `InputError` for a bad [export] table or a missing key. Sends nothing."""
    if config is not None:
        try:
            resolve_stamp(config.ml_app, env)
            resolve_destinations(config.destinations, env)
        except InputError as error:
            raise InputError(f"[export]: {error.message}") from None


class Rows(NamedTuple):
    kind: ExportKind
    name: str  # follows from the folder, and a job is queued whole, so no row goes in twice
    rows: Iterable[dict[str, Json]]


def ids_of(name: str) -> dict[str, Json]:
    """The same on every retry, in the forms that Datadog's own tracers use."""
    digest = hashlib.sha256(name.encode()).digest()
    span_id = int.from_bytes(digest[16:24]) >> 1 or 1
    return {"trace_id": digest[:16].hex(), "span_id": str(span_id)}


class Exporter(ABC):
    def __init__(self, config: ExportConfig, env: Mapping[str, str], folder: RunFolder) -> None:
        self._config = config
        self._outbox = folder.outbox
        self._options = SendOptions(env)
        self._tried: set[str] = set()  # a job that failed waits for a retry or a resume
        self._last_failure = ""

    def catch_up(self, view: RunView) -> list[Event]:
        notices: list[Noticed] = []
        try:
            notices.extend(self._queue(view))
            notices.extend(self._send())
            message = "The export failed earlier, and works again."
            notices.append(Noticed(key=_FAILURE, level="info", message=message))
        except Exception as error:
            notices.append(Noticed(key=_FAILURE, message=f"The export failed: {error}"))
        return [*new_notices(view.state, notices)]

    def cancel(self) -> None:
        self._options.cancel.set()

    @abstractmethod
    def jobs(self, view: RunView) -> Iterator[Rows]:
        """All that is ready to go, whether or not it has gone."""

    def _queue(self, view: RunView) -> Iterator[Noticed]:
        for kind, name, rows in self.jobs(view):
            if name in self._tried or OutboxJob.load(path := self._outbox / "jobs" / name):
                continue
            stamp = resolve_stamp(self._config.ml_app, self._options.env)
            destinations = resolve_destinations(self._config.destinations, self._options.env)
            packer = Packer(kind, stamp)
            manifest = Manifest(kind=kind.name, destinations=destinations, stamp=stamp)
            OutboxJob(path, manifest).queue(packer.pack(enumerate(rows, 1)))
            if concerns := packer.concerns.messages():
                yield Noticed(key=f"export-{kind.name}", message=f"In the export, {concerns[0]}")
            if bad := packer.invalid:
                message = f"{counted(len(bad), 'row')} cannot be exported: {bad[0].reason}."
                yield Noticed(key=f"export-{name}", message=message)

    def _send(self) -> Iterator[Noticed]:
        jobs = [job for job in open_exports(self._outbox)[0] if job.path.name not in self._tried]
        self._tried.update(job.path.name for job in jobs)
        requests = deliver(jobs, self._options).requests
        self._last_failure = first_failure(requests) or self._last_failure
        if any(each.dropped_io for each in requests):
            message = "A span was too large for a request, and went without its input and output."
            yield Noticed(key="export-size", message=message)
        yield backlog_notice(self._outbox, self._last_failure)


class RunExporter(Exporter):
    def __init__(self, experiment: Experiment, folder: RunFolder) -> None:
        assert experiment.config.export is not None
        super().__init__(experiment.config.export, experiment.env, folder)

    def jobs(self, view: RunView) -> Iterator[Rows]:
        for each in _finished_passes(view, include_content=self._config.include_content):
            number = f"{each.evaluation.number}-{each.rep}"
            yield Rows(SPANS, f"spans-{number}", each.spans())
            yield Rows(EVALS, f"evals-{number}-{each.revision}", each.evaluations())


def backlog_notice(outbox: Path, last_failure: str) -> Noticed:
    jobs, errors = open_exports(outbox)
    if waiting := sum(job.waiting() for job in jobs):
        message = (
            f"{counted(waiting, 'row')} could not be exported{last_failure}. "
            "`llmobs-tui export retry` sends what is still undelivered."
        )
        return Noticed(key=_BACKLOG, message=message)
    if errors:
        return Noticed(key=_BACKLOG, message=f"Some rows may not have been exported. {errors[0]}")
    return Noticed(key=_BACKLOG, level="info", message="Every exported row has arrived.")


def first_failure(requests: Sequence[RequestResult]) -> str:
    """In brackets, for `backlog_notice`."""
    failed = next((each for each in requests if not each.ok), None)
    return f" ({failed.destination}: {failed.error})" if failed else ""


@dataclass
class FinishedPass:
    """What a run exports of a pass: for each case, a span and an evaluation joined to it."""

    view: RunView
    evaluation: Evaluation
    rep: int
    revision: int
    include_content: bool

    @property
    def results(self) -> Pass:
        return self.evaluation.by_revision[self.revision][self.rep]

    def spans(self) -> Iterator[dict[str, Json]]:
        for case in self.view.state.slots:
            if output := self.view.output(self.results, case):
                yield self._span(output)
                for number, call in enumerate(with_repeats(output.calls or ())):
                    yield self._child_span(case, number, call)

    def evaluations(self) -> Iterator[dict[str, Json]]:
        """The score, and each named metric that was measured. An unscored case has none."""
        state = self.view.state
        metrics = _labelled(state.settings.metrics)
        for case, score in self.results.scores().items():
            attempt = self.view.attempt(self.results, case)
            assert attempt.output and attempt.score
            common = self._ids(case) | {
                # A score under a later scoring revision must also be the later one in Datadog.
                "timestamp_ms": attempt.output.ended_ms + self.revision,
                "tags": [*self._tags(case), f"rubric:{self.revision}"],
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

    def _child_span(self, case: str, number: int, call: SeenCall) -> dict[str, Json]:
        own = self._ids(case)
        span = own | {
            "span_id": self._ids(f"{case}/call {number}")["span_id"],
            "parent_id": own["span_id"],
            "kind": call.kind,
            "name": call.model,
            "model_name": call.model,
            "model_provider": call.provider,
            "start_ns": call.start_ms * 1_000_000,
            "duration_ns": round(call.seconds * 1e9),
            "status": "ok" if call.error is None else "error",
            "metrics": {} if call.is_estimate else _usage_of(call),
            "tags": self._tags(case),
        }
        content = {"input": call.sent, "output": call.received, "error_message": call.error}
        return span | {key: each for key, each in content.items() if each and self.include_content}

    def _ids(self, case: str) -> dict[str, Json]:
        return ids_of(f"{self.view.state.created.id}/{self.evaluation.number}/{self.rep}/{case}")

    def _tags(self, case: str) -> list[str]:
        opened = self.evaluation.opened
        tags = [
            f"run:{self.view.state.created.id}",
            f"iteration:{opened.iteration}",
            f"split:{opened.split}",
            f"pass:{self.rep}",
            f"git.commit.sha:{opened.sha}"
            if opened.sha
            else f"variant:{self.evaluation.version.name}",
        ]
        if not opened.sha and (commit := self.view.state.created.commit):
            tags.append(f"git.commit.sha:{commit}")
            tags += ["uncommitted:true"] if self.view.state.created.uncommitted else []
        tags += [f"part:{part}"] if (part := self.view.state.created.part) else []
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


def _usage_of(output: OutputRecorded | SeenCall) -> dict[str, float]:
    """In Datadog's keys. A cost that the sender gives is `total_cost`, in dollars."""
    counts = [each for each in (output.input_tokens, output.output_tokens) if each is not None]
    usage = {
        "input_tokens": output.input_tokens,
        "output_tokens": output.output_tokens,
        "total_tokens": sum(counts) if counts else None,
        "total_cost": output.cost_usd,
    }
    return {key: value for key, value in usage.items() if value is not None}


def _labelled(metrics: Sequence[NamedMetric]) -> dict[str, NamedMetric]:
    """A label may hold no dot, and a repeated one would overwrite the first one's values."""
    labelled: dict[str, NamedMetric] = {}
    for metric in metrics:
        label = metric.name.strip().replace(".", "_") or "metric"
        while label == "score" or label in labelled:
            label += "_metric"
        labelled[label] = metric
    return labelled


def _finished_passes(view: RunView, *, include_content: bool) -> Iterator[FinishedPass]:
    """Each pass whose results and buckets will not change any more, under each scoring revision."""
    state = view.state
    for evaluation in state.evaluations.values():
        if _is_ready(state, evaluation):
            for revision, passes in evaluation.by_revision.items():
                for rep, each in enumerate(passes):
                    complete = each.scored + each.errors >= evaluation.opened.case_count
                    if complete and not (
                        each.errors and _may_retry(state, evaluation, revision, rep)
                    ):
                        yield FinishedPass(view, evaluation, rep, revision, include_content)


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


def _may_retry(state: RunState, evaluation: Evaluation, revision: int, rep: int) -> bool:
    """A resumed run tries unscored cases again, unless a decision already rests on them."""
    return not state.is_done and not any(
        (row.evaluation, row.scoring_revision) == (evaluation.number, revision)
        and rep < (row.runs or 0)
        for row in state.rows
    )


def _census_index(state: RunState, evaluation: Evaluation) -> int | None:
    """Of the latest census of that evaluation."""
    latest = {each.opened.evaluation: index for index, each in enumerate(state.censuses)}
    return latest.get(evaluation.number)
