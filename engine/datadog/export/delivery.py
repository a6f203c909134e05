"""Sending requests: a few at a time to each destination, with retries, until cancelled."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace

import httpx

from llmobs_tui.engine.core.config.experiment import Destination
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.datadog.calls import AT_LEAST_ONCE, CallFailed, Success, snippet
from llmobs_tui.engine.datadog.export.batches import KINDS, InvalidRow, summarize
from llmobs_tui.engine.datadog.export.destination import TIMEOUT_S, Route, checked_timeout
from llmobs_tui.engine.datadog.export.rows import Concerns
from llmobs_tui.engine.datadog.outbox import OutboxJob, QueuedRequest, Receipt, append_receipt

MAX_IN_FLIGHT = 4  # and so the most requests that a kill can cause to go twice
FAILURES_BEFORE_HALT = 12
CANCELLED = "cancelled"

_TOO_LARGE = 413
_CANCEL_POLL_S = 0.05
_GRACE_S = 0.5  # how long a cancelled export still waits for replies


@dataclass(frozen=True, slots=True)
class RequestResult:
    destination: str
    lines: Sequence[int]  # the positions of its rows
    bytes: int
    ok: bool = False
    status_code: int | None = None  # None: no reply came
    attempts: int = 0  # 0: it was never sent
    seconds: float = 0.0
    retriable: bool = True
    error: str | None = None
    reply: str = ""
    dropped_io: bool = False  # its one span was too large, and lost its input and output

    @property
    def rows(self) -> int:
        return len(self.lines)


@dataclass
class ExportResult:
    """Every row is counted in exactly one of sent, failed and invalid."""

    sent: int = 0
    failed: int = 0
    invalid: list[InvalidRow] = field(default_factory=list)
    requests: list[RequestResult] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # why a whole job could not be sent

    @property
    def ok(self) -> bool:
        return not (self.failed or self.invalid or self.errors)

    def add(self, other: "ExportResult") -> None:
        self.sent += other.sent
        self.failed += other.failed
        self.invalid += other.invalid
        self.requests += other.requests
        self.warnings += [each for each in other.warnings if each not in self.warnings]
        self.errors += [each for each in other.errors if each not in self.errors]


def not_sent(destination: str, request: QueuedRequest, cause: str) -> RequestResult:
    size, error = len(request.body), f"not sent: {cause}"
    return RequestResult(
        destination, request.lines, size, error=error, dropped_io=request.dropped_io
    )


@dataclass
class _InFlight:
    request: QueuedRequest
    client: httpx.Client
    attempts: int = 0


class Sender:
    """Sends one export to one destination, and stops trying if that keeps failing."""

    def __init__(self, cancel: threading.Event) -> None:
        self._cancel = cancel
        self._halted: str | None = None  # why nothing more is sent
        self._paused_until = 0.0
        self._failures = 0  # in a row

    def send(
        self, route: Route, requests: Iterable[QueuedRequest]
    ) -> Iterator[tuple[QueuedRequest, RequestResult]]:
        """Each request, or part of one, as it ends. `requests` is read as fast as it is sent."""
        unread, halves = iter(requests), deque[QueuedRequest]()
        in_flight: dict[Future[RequestResult], _InFlight] = {}
        idle: list[httpx.Client] = []  # one for each request in flight, so threads share none
        with ExitStack() as clients:
            while True:
                while len(in_flight) < MAX_IN_FLIGHT and (
                    request := halves.popleft() if halves else next(unread, None)
                ):
                    if cause := self._reason_to_stop():
                        yield request, not_sent(route.name, request, cause)
                    else:
                        client = idle.pop() if idle else clients.enter_context(route.open())
                        flight = _InFlight(request, client)
                        in_flight[self._start(route, flight)] = flight
                if not in_flight:
                    return
                for flight, result in self._collect(route, in_flight):
                    idle.append(flight.client)
                    if result.status_code == _TOO_LARGE and result.rows > 1:
                        halves += route.kind.halves_of(flight.request)
                    else:
                        self._count_failures(result)
                        yield flight.request, result

    def _reason_to_stop(self) -> str | None:
        return CANCELLED if self._cancel.is_set() else self._halted

    def _start(self, route: Route, flight: _InFlight) -> Future[RequestResult]:
        future: Future[RequestResult] = Future()

        def run() -> None:
            try:
                future.set_result(self._post(route, flight))
            except Exception as error:
                future.set_exception(error)

        # Unlike an executor's thread, a daemon on a stalled connection lets the process exit.
        threading.Thread(target=run, daemon=True).start()
        return future

    def _collect(
        self, route: Route, in_flight: dict[Future[RequestResult], _InFlight]
    ) -> Iterator[tuple[_InFlight, RequestResult]]:
        """Takes the finished requests out of `in_flight`, and after a cancel all of them."""
        if is_cancelled := self._cancel.is_set():
            done, stalled = wait(in_flight, _GRACE_S)
        else:
            done, stalled = wait(in_flight, _CANCEL_POLL_S, FIRST_COMPLETED)
        for future in done:
            yield in_flight.pop(future), future.result()
        for flight in map(in_flight.pop, stalled if is_cancelled else ()):
            result = not_sent(route.name, flight.request, CANCELLED)
            error = f"{CANCELLED} before the reply came, so it may have arrived"
            yield flight, replace(result, attempts=flight.attempts, error=error)

    def _post(self, route: Route, flight: _InFlight) -> RequestResult:
        request, longest_wait_s = flight.request, AT_LEAST_ONCE.longest_wait_s

        def attempt() -> Success[None]:
            flight.attempts += 1
            try:
                return route.post(flight.client, request.body)
            except CallFailed as failure:
                # A request to wait is about the whole destination, so it pauses every request.
                if failure.transient and failure.wait_s > longest_wait_s:
                    self._halted = f"the destination asked for a wait of {failure.wait_s:,.0f} s"
                    failure.args = (f"{failure.message} ({self._halted})",)
                elif failure.transient:
                    self._paused_until = max(self._paused_until, time.monotonic() + failure.wait_s)
                raise

        if not self._pause(0.0):
            return not_sent(route.name, request, self._reason_to_stop() or CANCELLED)
        started = time.monotonic()
        outcome, attempts = AT_LEAST_ONCE.run(attempt, self._pause)
        failure = outcome if isinstance(outcome, CallFailed) else None
        return RequestResult(
            route.name,
            request.lines,
            len(request.body),
            ok=failure is None,
            status_code=outcome.status_code,
            attempts=attempts,
            seconds=round(time.monotonic() - started, 4),
            retriable=failure is not None and failure.transient,
            error=failure.message if failure else None,
            reply=snippet(outcome.reply),
            dropped_io=request.dropped_io,
        )

    def _pause(self, seconds: float) -> bool:
        seconds = max(seconds, self._paused_until - time.monotonic())
        if seconds > 0 and not self._reason_to_stop():
            self._cancel.wait(seconds)
        return not self._reason_to_stop()

    def _count_failures(self, result: RequestResult) -> None:
        # Any other refusal is about the request's own rows, and says nothing of the next.
        is_down = result.retriable or result.status_code in (401, 403, 404)
        self._failures = self._failures + 1 if is_down else 0
        if self._failures >= FAILURES_BEFORE_HALT:
            self._halted = self._halted or f"{self._failures} requests in a row failed"


@dataclass(frozen=True)
class SendOptions:
    env: Mapping[str, str]
    cancel: threading.Event = field(default_factory=threading.Event)
    timeout_s: float = TIMEOUT_S

    def __post_init__(self) -> None:
        checked_timeout(self.timeout_s)


def deliver(jobs: Sequence[OutboxJob], options: SendOptions) -> ExportResult:
    """Sends what is still missing. A row counts as sent once every destination has it."""
    result, before = ExportResult(), sum(job.waiting() for job in jobs)
    destinations = dict.fromkeys(each for job in jobs for each in job.manifest.destinations)
    # A thread for each destination, so that none holds up another.
    with ThreadPoolExecutor(max_workers=len(destinations) or 1) as threads:
        for part in threads.map(lambda each: _deliver_to(each, jobs, options), destinations):
            result.add(part)
    result.failed = sum(job.waiting() for job in jobs)
    result.sent = before - result.failed
    for job in jobs:
        job.close_if_delivered()
    return result


def _deliver_to(
    destination: Destination, jobs: Sequence[OutboxJob], options: SendOptions
) -> ExportResult:
    result, sender, concerns = ExportResult(), Sender(options.cancel), Concerns()
    for job in jobs:
        if destination in job.manifest.destinations and not job.is_done:
            requests: list[RequestResult] = []
            try:
                requests.extend(_deliver_job(job, destination, sender, options, concerns))
            except InputError as error:  # a damaged job must not hold up the others
                result.errors.append(error.message)
            result.requests += sorted(requests, key=lambda each: each.lines[0])
    result.warnings = concerns.messages()
    return result


def _deliver_job(
    job: OutboxJob, to: Destination, sender: Sender, options: SendOptions, concerns: Concerns
) -> Iterator[RequestResult]:
    index, kind = job.manifest.destinations.index(to), KINDS[job.manifest.kind]
    rows_left: dict[int, int] = {}  # by the request's number

    def unsent() -> Iterator[QueuedRequest]:
        for request, lines in job.unsent(index):
            rows_left[request.number] = len(lines)
            yield kind.part_of(request, lines)

    with job.ledger(index, options.cancel) as ledger:
        if ledger is None:
            return
        try:
            route = Route(to, kind, options.env, options.timeout_s)
        except InputError as error:
            yield from (not_sent(to.name or "", request, error.message) for request in unsent())
            raise
        for request, result in sender.send(route, unsent()):
            key = f"{job.path.name}@{job.manifest.time}/{index}/{request.number}"
            if result.ok:
                ledger.append(request.ledger_line)
                if left := rows_left.pop(request.number) - result.rows:
                    rows_left[request.number] = left
                    key += f"/{request.lines[0]}"  # or it would hide the failure of another part
            yield result
            if result.attempts:
                facts = {"key": key, "kind": kind.name, "rows": result.rows}
                facts["row_summaries"] = summarize(kind, request, concerns)
                append_receipt(job.outbox, Receipt.model_validate(asdict(result) | facts))
