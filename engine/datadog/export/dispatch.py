"""Sending many requests to one destination: a few at a time, with retries, until cancelled."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from queue import SimpleQueue

import httpx2

from llmobs_tui.engine.datadog.calls import EXPORTS, CallFailed, Success, snippet
from llmobs_tui.engine.datadog.export.batches import InvalidRow
from llmobs_tui.engine.datadog.export.destination import Route
from llmobs_tui.engine.datadog.outbox import QueuedRequest

LANES = 4  # requests in flight, and so the most that a kill can cause to go twice
FAILURES_BEFORE_HALT = 12
CANCELLED = "cancelled"

_TOO_LARGE = 413
_QUEUED = 2 * LANES
_CANCEL_POLL_S = 0.05
_GRACE_S = 0.5  # how long a cancelled export still waits for replies


@dataclass(frozen=True, slots=True)
class RequestResult:
    destination: str
    lines: Sequence[int]  # the positions of its rows
    bytes: int
    ok: bool
    status_code: int | None  # None: no reply came
    attempts: int  # 0: it never left
    seconds: float
    retriable: bool
    error: str | None = None
    reply: str = ""
    dropped_io: bool = False  # its one span was too large, and lost its input and output

    @property
    def rows(self) -> int:
        return len(self.lines)


@dataclass(slots=True)
class ExportResult:
    """Every row is counted in exactly one of sent, failed and invalid."""

    sent: int = 0
    failed: int = 0
    invalid: list[InvalidRow] = field(default_factory=list)
    requests: list[RequestResult] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.failed and not self.invalid


Settled = Callable[[QueuedRequest, RequestResult], None]


class Health:
    """What one export has learnt about a destination. It is spared what it cannot take."""

    def __init__(self) -> None:
        self.halted: str | None = None  # why nothing more is sent
        self.quiet_until = 0.0
        self._failures = 0

    def note(self, result: RequestResult) -> None:
        # Any other refusal is about the request's own rows, and says nothing of the next.
        if result.retriable or result.status_code in (401, 403, 404):
            self._failures += 1
        else:
            self._failures = 0
        if self._failures >= FAILURES_BEFORE_HALT:
            self.halted = self.halted or f"{self._failures} requests in a row failed"

    def heed(self, failure: CallFailed) -> None:
        """A request to wait is about the whole destination, so it holds every lane."""
        if not failure.transient:
            return
        if failure.wait_s > EXPORTS.longest_wait_s:
            self.halted = f"the destination asked for a wait of {failure.wait_s:,.0f} s"
        else:
            self.quiet_until = max(self.quiet_until, time.monotonic() + failure.wait_s)


def unsent(destination: str, request: QueuedRequest, cause: str) -> RequestResult:
    return RequestResult(
        destination,
        request.lines,
        len(request.body),
        ok=False,
        status_code=None,
        attempts=0,
        seconds=0.0,
        retriable=True,
        error=f"not sent: {cause}",
        dropped_io=request.dropped_io,
    )


class Dispatch:
    """Calls `settled` once for each request or part of one, never from two threads at once."""

    def __init__(
        self, route: Route, health: Health, cancel: threading.Event, settled: Settled
    ) -> None:
        self._route, self._health, self._cancel, self._settled = route, health, cancel, settled
        self._queue: SimpleQueue[QueuedRequest | None] = SimpleQueue()
        self._changed = threading.Condition()
        self._open: dict[int, QueuedRequest] = {}  # by the position of its first row
        self._attempts: dict[int, int] = {}
        self._lanes = 0
        self._is_over = False
        self._crash: Exception | None = None

    def send(self, requests: Iterable[QueuedRequest]) -> None:
        """`requests` is read on the caller's thread, and no faster than it can be sent."""
        try:
            for request in requests:
                self._wait_for_fewer_than(_QUEUED)
                self._start(request)
            self._wait_for_fewer_than(1)
            self._abandon()
        finally:
            with self._changed:
                self._is_over = True
            for _ in range(self._lanes):
                self._queue.put(None)

    def _start(self, request: QueuedRequest) -> None:
        with self._changed:
            if cause := self._why_not():
                self._settled(request, unsent(self._route.name, request, cause))
                return
            self._open[request.lines[0]] = request
        self._queue.put(request)
        if self._lanes < LANES:
            self._lanes += 1
            # A daemon, so that a stalled connection never keeps a cancelled process alive.
            threading.Thread(target=self._lane, daemon=True).start()

    def _why_not(self) -> str | None:
        return CANCELLED if self._cancel.is_set() or self._is_over else self._health.halted

    def _wait_for_fewer_than(self, most: int) -> None:
        with self._changed:
            while len(self._open) >= most and not self._cancel.is_set() and not self._crash:
                self._changed.wait(_CANCEL_POLL_S)
            if self._crash:
                raise self._crash

    def _abandon(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._open, _GRACE_S)
            for request in list(self._open.values()):
                result = unsent(self._route.name, request, CANCELLED)
                if attempts := self._attempts.get(request.lines[0]):
                    error = f"{CANCELLED} before the reply came, so it may have arrived"
                    result = replace(result, attempts=attempts, error=error)
                self._settle(request, result)

    def _lane(self) -> None:
        try:
            with self._route.open() as client:
                while request := self._queue.get():
                    result = self._deliver(client, request)
                    if result.status_code == _TOO_LARGE and result.rows > 1:
                        self._halve(request)
                    else:
                        self._settle(request, result)
        except Exception as error:  # such as a full disk; raised on the caller's thread
            self._crash = error

    def _halve(self, request: QueuedRequest) -> None:
        middle, part_of = len(request.lines) // 2, self._route.kind.part_of
        halves = part_of(request, request.lines[:middle]), part_of(request, request.lines[middle:])
        with self._changed:
            self._attempts.pop(request.lines[0], None)
            if self._open.pop(request.lines[0], None):
                for half in halves:
                    self._open[half.lines[0]] = half
                    self._queue.put(half)

    def _settle(self, request: QueuedRequest, result: RequestResult) -> None:
        with self._changed:
            self._attempts.pop(request.lines[0], None)
            if not self._is_over and request.lines[0] in self._open:
                self._health.note(result)
                self._settled(request, result)
                del self._open[request.lines[0]]
                self._changed.notify()

    def _deliver(self, client: httpx2.Client, request: QueuedRequest) -> RequestResult:
        def attempt() -> Success[None]:
            self._attempts[request.lines[0]] = self._attempts.get(request.lines[0], 0) + 1
            try:
                return self._route.post(client, request.body)
            except CallFailed as failure:
                self._health.heed(failure)
                raise

        if not self._pause(0.0):
            return unsent(self._route.name, request, self._why_not() or CANCELLED)
        attempts = EXPORTS.run(attempt, self._pause)
        last = attempts.last
        failure = last if isinstance(last, CallFailed) else None
        return RequestResult(
            self._route.name,
            request.lines,
            len(request.body),
            ok=failure is None,
            status_code=last.status_code,
            attempts=attempts.count,
            seconds=round(attempts.seconds, 4),
            retriable=failure is not None and failure.transient,
            error=_error_of(failure) if failure else None,
            reply=snippet(last.reply),
            dropped_io=request.dropped_io,
        )

    def _pause(self, seconds: float) -> bool:
        seconds = max(seconds, self._health.quiet_until - time.monotonic())
        if seconds > 0 and not self._why_not():
            self._cancel.wait(seconds)
        return not self._why_not()


def _error_of(failure: CallFailed) -> str:
    if failure.transient and failure.wait_s > EXPORTS.longest_wait_s:
        return f"{failure.message} (it asks for a wait of {failure.wait_s:,.0f} s)"
    return failure.message
