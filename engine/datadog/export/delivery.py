"""Sending what an outbox holds. Each destination has a thread, so none holds up another."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.config.datadog import Destination
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.datadog.export.batches import KINDS, ExportKind, summarize
from llmobs_tui.engine.datadog.export.destination import TIMEOUT_S, Route, checked_timeout
from llmobs_tui.engine.datadog.export.dispatch import (
    Dispatch,
    ExportResult,
    Health,
    RequestResult,
    unsent,
)
from llmobs_tui.engine.datadog.export.rows import Concerns
from llmobs_tui.engine.datadog.outbox import Job, QueuedRequest, Receipt, append_receipt


@dataclass(frozen=True)
class Sending:
    """The conditions that a delivery runs under."""

    env: Mapping[str, str]
    cancel: threading.Event = field(default_factory=threading.Event)
    timeout_s: float = TIMEOUT_S

    def __post_init__(self) -> None:
        checked_timeout(self.timeout_s)


@dataclass
class DeliveryResult(ExportResult):
    """A result that can also hold what kept a whole job from going."""

    errors: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return super().ok and not self.errors

    def add(self, other: "DeliveryResult") -> None:
        self.sent += other.sent
        self.failed += other.failed
        self.invalid += other.invalid
        self.requests += other.requests
        self.warnings += [each for each in other.warnings if each not in self.warnings]
        self.errors += [each for each in other.errors if each not in self.errors]


def deliver(jobs: Sequence[Job], sending: Sending) -> DeliveryResult:
    """Sends what is still missing. A row counts as sent once every destination has it."""
    before = sum(job.waiting() for job in jobs)
    destinations = dict.fromkeys(each for job in jobs for each in job.manifest.destinations)
    couriers = [_Courier(destination, sending) for destination in destinations]
    with ThreadPoolExecutor(max_workers=len(couriers) or 1) as threads:
        for delivered in [threads.submit(courier.deliver, jobs) for courier in couriers]:
            delivered.result()
    failed = sum(job.waiting() for job in jobs)
    for job in jobs:
        job.close_if_delivered()
    result = DeliveryResult(sent=before - failed, failed=failed)
    for courier in couriers:
        result.add(courier.result)
    return result


class _Courier:
    """Takes jobs to one destination, one after another."""

    def __init__(self, destination: Destination, sending: Sending) -> None:
        self.result = DeliveryResult()
        self._destination, self._sending = destination, sending
        self._health = Health()
        self._concerns = Concerns()

    def deliver(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if self._destination in job.manifest.destinations:
                results: list[RequestResult] = []
                try:
                    self._deliver(job, results)
                except InputError as error:  # a damaged job must not hold up the others
                    self.result.errors.append(error.message)
                self.result.requests += sorted(results, key=lambda each: each.lines[0])
        self.result.warnings = self._concerns.in_words()

    def _deliver(self, job: Job, results: list[RequestResult]) -> None:
        index, sending = job.manifest.destinations.index(self._destination), self._sending
        kind = KINDS[job.manifest.kind]
        with job.ledger(index, sending.cancel) as ledger:
            if ledger is None:
                return

            lacking: dict[int, int] = {}  # the rows still to go, by the request's number

            def pending() -> Iterator[QueuedRequest]:
                for request, lines in job.unsent(index):
                    lacking[request.number] = len(lines)
                    yield kind.part_of(request, lines)

            def settled(request: QueuedRequest, result: RequestResult) -> None:
                key = f"{job.path.name}@{job.manifest.time}/{index}/{request.number}"
                if result.ok:
                    ledger.append(request.ledger_line)
                    lacking[request.number] -= result.rows
                    if lacking[request.number]:  # or it would hide the failure of another part
                        key += f"/{request.lines[0]}"
                    else:
                        del lacking[request.number]
                results.append(result)
                if result.attempts:
                    summaries = summarize(kind, request, self._concerns)
                    append_receipt(job.outbox, _receipt(key, kind, result, summaries))

            try:
                route = Route(self._destination, kind, sending.env, sending.timeout_s)
            except InputError as error:
                name = self._destination.name or ""
                results += (unsent(name, request, error.message) for request in pending())
                raise
            Dispatch(route, self._health, sending.cancel, settled).send(pending())


def _receipt(key: str, kind: ExportKind, result: RequestResult, summaries: list[str]) -> Receipt:
    return Receipt(
        key=key,
        time=clock.now(),
        kind=kind.name,
        destination=result.destination,
        rows=result.rows,
        bytes=result.bytes,
        status_code=result.status_code,
        attempts=result.attempts,
        seconds=result.seconds,
        ok=result.ok,
        retriable=result.retriable,
        error=result.error,
        reply=result.reply,
        row_summaries=summaries,
    )
