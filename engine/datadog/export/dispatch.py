"""Sending many requests to one destination: a few at a time, with retries, until cancelled."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue

from llmobs_tui.engine.base.retries import requested_wait
from llmobs_tui.engine.datadog.export import replies
from llmobs_tui.engine.datadog.export.batches import Request
from llmobs_tui.engine.datadog.export.results import RequestResult
from llmobs_tui.engine.datadog.export.transport import Line, Reply, Route

LANES = 4  # requests in flight, and so the most that a kill can cause to go twice
FAILURES_BEFORE_HALT = 12
CANCELLED = "cancelled"

_QUEUED = 2 * LANES
_CANCEL_POLL_S = 0.05
_GRACE_S = 0.5  # how long a cancelled export still waits for replies

Settled = Callable[[Request, RequestResult], None]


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


def unsent(destination: str, request: Request, cause: str) -> RequestResult:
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
    """Calls `settled` exactly once for each request, and never from two threads at once."""

    def __init__(
        self, route: Route, health: Health, cancel: threading.Event, settled: Settled
    ) -> None:
        self._route, self._health, self._cancel, self._settled = route, health, cancel, settled
        self._queue: SimpleQueue[Request | None] = SimpleQueue()
        self._changed = threading.Condition()
        self._open: dict[int, Request] = {}
        self._attempts: dict[int, int] = {}
        self._lanes = 0
        self._is_over = False
        self._crash: Exception | None = None

    def send(self, requests: Iterable[Request]) -> None:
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

    def _start(self, request: Request) -> None:
        with self._changed:
            if cause := self._why_not():
                self._settled(request, unsent(self._route.name, request, cause))
                return
            self._open[request.number] = request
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
                if attempts := self._attempts.get(request.number):
                    error = f"{CANCELLED} before the reply came, so it may have arrived"
                    result = replace(result, attempts=attempts, error=error)
                self._settle(request, result)

    def _lane(self) -> None:
        with closing(Line(self._route)) as line:
            while request := self._queue.get():
                try:
                    self._settle(request, self._deliver(line, request))
                except Exception as error:  # such as a full disk; raised on the caller's thread
                    self._crash = error
                    return

    def _settle(self, request: Request, result: RequestResult) -> None:
        with self._changed:
            self._attempts.pop(request.number, None)
            if not self._is_over and request.number in self._open:
                self._health.note(result)
                self._settled(request, result)
                del self._open[request.number]
                self._changed.notify()

    def _deliver(self, line: Line, request: Request) -> RequestResult:
        started, attempts, reply = time.monotonic(), 0, None
        while attempts < replies.ATTEMPTS:
            wait = self._health.quiet_until - time.monotonic()
            wait = max(wait, replies.backoff(attempts)) if attempts else wait
            if wait > 0 and not self._why_not():
                self._cancel.wait(wait)
            if self._why_not():
                break
            attempts = self._attempts[request.number] = attempts + 1
            reply = line.post(request.body)
            if not replies.is_retriable(reply.status):
                break
            self._heed(reply)
        if reply is None:
            return unsent(self._route.name, request, self._why_not() or CANCELLED)
        return self._result(request, reply, attempts, time.monotonic() - started)

    def _heed(self, reply: Reply) -> None:
        """A request to wait is about the whole destination, so it holds every lane."""
        wait = _asked_wait(reply)
        if wait > replies.LONGEST_WAIT_S:
            self._health.halted = f"the destination asked for a wait of {wait:,.0f} s"
        else:
            self._health.quiet_until = max(self._health.quiet_until, time.monotonic() + wait)

    def _result(
        self, request: Request, reply: Reply, attempts: int, seconds: float
    ) -> RequestResult:
        ok = reply.status is not None and 200 <= reply.status < 300
        return RequestResult(
            self._route.name,
            request.lines,
            len(request.body),
            ok=ok,
            status_code=reply.status,
            attempts=attempts,
            seconds=round(seconds, 4),
            retriable=replies.is_retriable(reply.status),
            error=None if ok else _error_of(reply),
            reply="" if reply.status is None else replies.snippet(reply.text),
            dropped_io=request.dropped_io,
        )


def _asked_wait(reply: Reply) -> float:
    # Datadog sends its rate-limit headers with every reply; they ask for a wait only in a 429.
    if reply.status == 429 or "retry-after" in reply.headers:
        return requested_wait(reply.headers) or 0.0
    return 0.0


def _error_of(reply: Reply) -> str:
    if reply.status is None:
        return replies.snippet(reply.text)
    error = replies.error_text(reply.status, reply.text)
    if (wait := _asked_wait(reply)) > replies.LONGEST_WAIT_S:
        return f"{error} (it asks for a wait of {wait:,.0f} s)"
    return error
