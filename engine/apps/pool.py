"""One version's worker processes, called so that a crash or a hang costs at most its own case."""

import asyncio
import json
import os
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

from llmobs_tui.engine.apps.app import AppUnusable, Loss, Reply, Send, read_reply
from llmobs_tui.engine.apps.observing import Observer, SeenForCase, WorkerCalls
from llmobs_tui.engine.apps.process import Child, Launch, Site, launch_of_app, run_setup
from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.errors import MAX_ROW_BYTES, RunStopped
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Fields, Json

# Ids reveal nothing about the case, and no other output looks like one.
_ID_PREFIX = f"{os.urandom(4).hex()}-"
_ID = re.compile(rb'"id"\s*:\s*"(%b\d+)"' % _ID_PREFIX.encode())
_ANSWER_KEY = re.compile(rb'"(?:output|error)"\s*:')
_OBJECT_START = re.compile(rb'\{\s*"(?:id|output|error|trace|cost_usd|seconds)"')
_LONGEST_LINE = MAX_ROW_BYTES + 200  # the output, and the keys around it
_EDGE = 4_096  # of a line past the limit, this much of each end is kept, to find its id
_SAME_MOMENT_S = 0.005
_CATCH_UP_S = 0.25
_PROTOCOL_HINT = (
    ' The command must answer each line with {"id": its id, "output": …} on one line, and flush.'
)

_call_numbers = count()


_MOST_SHARED = 4
_MOST_UNSHARED = 8
_EXIT_GRACE_S = 2.0  # for an app's own clean-up, such as flushing its traces


@dataclass(slots=True)
class _Call:
    reply: asyncio.Future[Reply]
    sent: float
    was_shared: bool


class WorkerConnection(Child):
    def __init__(
        self, timeout_s: float, observer: Observer, *, is_ours: bool, on_change: Callable[[], None]
    ) -> None:
        """`is_ours`: our own Python worker, rather than a user's command."""
        super().__init__()
        self._seen = WorkerCalls(observer, self.tell, self._abandon)
        self.calls: dict[str, _Call] = {}  # oldest first
        self.sessions = 0  # whose state it holds
        self.ready = self._loop.create_future()
        self.fatal: str | None = None  # why our worker gave up
        self.is_retired = False  # a call hangs in it; the others may still finish
        self.is_reserved = False  # for one call, which is to run alone
        self.has_started = False  # as far as we know: a command does not say so
        self.started = time.monotonic()
        self._timeout_s = timeout_s
        self._is_ours = is_ours
        self._on_change = on_change
        self._outgoing: list[bytes] = []
        self._partial = bytearray()
        self._is_overlong = False
        self._timer: asyncio.TimerHandle | None = None
        # A command may serve one line at a time. Until it shows otherwise, a call's clock starts
        # when the one before it is answered.
        self._may_queue = not is_ours
        self._answered = 0
        self._last_answer = 0.0

    @property
    def load(self) -> int:
        return self.sessions or len(self.calls)

    @property
    def is_calling_a_model(self) -> bool:
        return self._seen.has_open_call

    def send(self, case_input: bytes, session: str | None = None) -> asyncio.Future[Reply]:
        call_id = f"{_ID_PREFIX}{next(_call_numbers)}"
        if len(self.calls) == 1:
            next(iter(self.calls.values())).was_shared = True
        is_shared = bool(self.calls) or self.sessions > 1 or self.is_retired
        call = _Call(self._loop.create_future(), time.monotonic(), is_shared)
        self.calls[call_id], self._seen.cases[call_id] = call, SeenForCase()
        named = b',"session":"%b"' % session.encode() if session else b""
        self._write(b'{"id":"%b","input":%b%b}\n' % (call_id.encode(), case_input, named))
        if self._timer is None:
            self._timer = self._loop.call_later(self._timeout_s, self._check_time)
        return call.reply

    def tell(self, message: Fields) -> None:
        self._write(json.dumps(message).encode() + b"\n")

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != 1:
            super().pipe_data_received(fd, data)
            return
        *lines, rest = data.split(b"\n")
        for line in lines:
            if self._partial:
                line, self._partial = bytes(self._partial) + line, bytearray()
            self._read(line)
            self._is_overlong = False
        self._partial += rest
        if len(self._partial) > _LONGEST_LINE:
            del self._partial[_EDGE:-_EDGE]
            self._is_overlong = True

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.is_retired = True
        if self._timer is not None:
            self._timer.cancel()
        self._seen.end_all()
        for call_id in list(self.calls):
            cause = f"The process {self.how_it_ended()} during this call.{self.last_output()}"
            self._lose(call_id, cause, None if self.has_started else "unexplained")
        self._on_change()

    def _write(self, line: bytes) -> None:
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(line)

    def _flush(self) -> None:
        """One write for all the calls of this turn of the event loop."""
        if not self.stdin.is_closing():
            self.stdin.write(b"".join(self._outgoing))
        self._outgoing.clear()

    def _read(self, line: bytes) -> None:
        if self._is_overlong or len(line) > _LONGEST_LINE:
            limit = f"{MAX_ROW_BYTES // 1_000_000} MB"
            self._refuse(line, f"The output is larger than the limit of {limit}.")
            return
        try:
            message = _parse(line)
        except ValueError as error:
            self._refuse(line, f"The output is not JSON that can be stored: {error}.")
            return
        if not (isinstance(message, dict) and self._take(message)):
            super().pipe_data_received(1, line + b"\n")

    def _take(self, message: dict[str, Json]) -> bool:
        """False for a line that is no part of the protocol, such as a log entry."""
        call_id = message.get("id")
        if isinstance(call_id, str) and call_id in self.calls:
            if "output" not in message and message.get("error") is None:
                return False
            reply = read_reply(message, self._note_answer(call_id))
            self._finish(call_id, reply, message.get("strays", ()) if self._is_ours else ())
        elif self._is_ours and "call" in message:
            self._seen.begin(message)
        elif self._is_ours and "ended" in message:
            self._seen.end(message)
        elif self._is_ours and "fatal" in message:
            self.fatal = message["fatal"]
        elif self._is_ours and "ready" in message:
            self.has_started = True
            self.ready.set_result(None)
        return self._is_ours

    def _refuse(self, line: bytes, cause: str) -> None:
        """An unreadable answer is an error for its call. Any other line is only a print."""
        found = _ID.search(line) if _ANSWER_KEY.search(line) else None
        if found and (call_id := found[1].decode()) in self.calls:
            self._finish(call_id, Reply(error=cause, seconds=self._note_answer(call_id)))
        else:
            super().pipe_data_received(1, line + b"\n")

    def _note_answer(self, call_id: str) -> float:
        """The seconds that the call took, less any that it spent in the command's queue."""
        now = time.monotonic()
        if self._may_queue:
            self._answered += 1
            came_together = self._answered == 2 and now - self._last_answer < _SAME_MOMENT_S
            self._may_queue = call_id == next(iter(self.calls)) and not came_together
        seconds = now - self._clock_start(self.calls[call_id])
        self._last_answer, self.has_started = now, True
        return seconds

    def _clock_start(self, call: _Call) -> float:
        return max(call.sent, self._last_answer) if self._may_queue else call.sent

    def _check_time(self) -> None:
        """One timer serves all calls, since the oldest is always the first to run out."""
        was_suspended = (
            self._timer is not None and self._loop.time() > self._timer.when() + _CATCH_UP_S
        )
        self._timer = None
        if was_suspended:  # by Ctrl-Z, say: answers that came in time are still in the pipe
            self._timer = self._loop.call_later(_CATCH_UP_S, self._check_time)
            return
        for call_id, call in list(self.calls.items()):
            left = self._clock_start(call) + self._timeout_s - time.monotonic()
            if left > 0:
                self._timer = self._loop.call_later(left, self._check_time)
                return
            cause = f"No answer within {self._timeout_s:g} s (timeout_s)."
            if not self._is_ours:
                cause += "" if self.has_started else _PROTOCOL_HINT
                cause += self.last_output()
            self.is_retired = True
            self._lose(call_id, cause)

    def _lose(self, call_id: str, cause: str, loss: Loss | None = None) -> None:
        call = self.calls[call_id]
        loss = loss or ("shared" if call.was_shared else "alone")
        self._finish(call_id, Reply(error=cause, seconds=time.monotonic() - call.sent, loss=loss))

    def _abandon(self, call_id: str, stop: RunStopped) -> None:
        """Whatever it answers without the model call that was refused is no answer."""
        if call_id in self.calls and not (waiting := self.calls[call_id].reply).done():
            waiting.set_exception(stop)

    def _finish(self, call_id: str, reply: Reply, strays: Iterable[int] = ()) -> None:
        if self._seen.cases[call_id].is_postponed:
            reply = Reply(error="It was put off for the budget.", loss="postponed", is_watched=True)
        reply.calls, reply.untied = self._seen.close_case(call_id, strays)
        waiting = self.calls.pop(call_id).reply
        if not waiting.done():
            waiting.set_result(reply)
        self.settle()

    def settle(self) -> None:
        """After a call or a session has ended."""
        # Behind a call that hangs in a queue, no session would be answered again.
        if self.is_retired and not self.calls and (self._may_queue or not self.sessions):
            self.kill()
        if not self.load:
            self.is_reserved = False
            self._on_change()


def _parse(line: bytes) -> Json:
    """Also finds an answer behind a print that had no line end of its own."""
    try:
        return parse_json(line)
    except ValueError:
        if line.startswith(b'{"') or (start := _OBJECT_START.search(line)) is None:
            raise
        return parse_json(line[start.start() :])


class Pool:
    can_refuse_calls = True

    def __init__(self, launch: Launch, concurrency: int, observer: Observer) -> None:
        self._launch, self._observer = launch, observer
        self._env = launch.site.environment(launch.app)
        self._is_ours = launch.settings is not None
        if not launch.app.thread_safe:
            most = _MOST_UNSHARED
        else:
            most = min(_MOST_SHARED, os.cpu_count() or 1) if self._is_ours else _MOST_SHARED
        self._size = min(most, concurrency)
        self.capacity = None if launch.app.thread_safe else self._size
        self._workers: list[WorkerConnection] = []
        self._spawned: list[WorkerConnection] = []
        self._starting: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._start_failure: str | None = None
        self._is_full = False
        self._is_known_to_start = False
        self._probation_s = 0.0  # how long a new command must stay up before it is given a call

    @classmethod
    @asynccontextmanager
    async def open(
        cls, launch: Launch, concurrency: int, observer: Observer
    ) -> AsyncIterator["Pool"]:
        pool = cls(launch, concurrency, observer)
        try:
            await pool._worker_for(alone=False)
            # A command does not say when it is ready, so there is nothing to wait for in between.
            for _ in range(0 if pool._is_ours or pool.capacity else pool._size - 1):
                await pool._add_worker()
            yield pool
        finally:
            await pool._close()

    async def attempt(self, case_input: bytes, *, alone: bool) -> Reply:
        worker = await self._worker_for(alone=alone)
        worker.is_reserved = alone
        return await self._send(worker, None, case_input)

    @asynccontextmanager
    async def session(self, name: str, *, alone: bool) -> AsyncIterator[Send]:
        worker = await self._worker_for(alone=alone)
        worker.is_reserved = alone
        worker.sessions += 1
        try:
            yield partial(self._send, worker, name)
        finally:
            worker.sessions -= 1
            worker.settle()

    async def _send(
        self, worker: WorkerConnection, session: str | None, case_input: bytes
    ) -> Reply:
        if worker.ended.done():
            cause = f"The process {worker.how_it_ended()} between two turns.{worker.last_output()}"
            reply = Reply(error=cause, loss="shared" if worker.has_started else "unexplained")
        else:
            reply = await worker.send(case_input, session)
        reply.unmetered = self._observer.take_unmetered()
        if worker.fatal is not None:
            raise AppUnusable(f"{self._launch.name} cannot be used. {worker.fatal}")
        if reply.loss == "unexplained" and not self._is_known_to_start:
            # Did this call kill the command, or does it die anyway? The next is left idle, to see.
            self._probation_s = 1 + 2 * (time.monotonic() - worker.started)
        return reply

    async def _worker_for(self, *, alone: bool) -> WorkerConnection:
        needs_idle = alone or not self._launch.app.thread_safe
        while True:
            self._workers[:] = [worker for worker in self._workers if not worker.is_retired]
            free = [worker for worker in self._workers if not worker.is_reserved]
            choices = free[::-1] if alone else free[: self._size]
            best = min(choices, key=lambda worker: worker.load, default=None)
            if best is not None and not best.load:
                return best
            if alone or len(free) < self._size:
                self._grow()
            if best is not None and not needs_idle:
                return best
            self._changed.clear()
            await self._changed.wait()

    def _grow(self) -> None:
        if self._start_failure is not None:
            # Its import may have called a model.
            raise self._observer.refusal or AppUnusable(self._start_failure)
        if self._is_full and self._alive():
            return
        if self._starting is None or self._starting.done():
            self._starting = asyncio.create_task(self._add_worker())

    async def _add_worker(self) -> None:
        has_others, self._is_full = bool(self._alive()), False
        try:
            self._workers.append(await self._start_worker())
        except AppUnusable as failure:
            # An app that holds a port or a lock starts only once. That one worker then does it all.
            self._is_full = has_others
            if not has_others:
                self._start_failure = f"{self._launch.name} {failure}{self._launch.site.hint}"
        self._changed.set()

    def _alive(self) -> list[WorkerConnection]:
        return [worker for worker in self._spawned if not worker.ended.done()]

    async def _start_worker(self) -> WorkerConnection:
        launch = self._launch
        worker = WorkerConnection(
            launch.app.timeout_s, self._observer, is_ours=self._is_ours, on_change=self._changed.set
        )
        try:
            await worker.start(launch.command, launch.site.folder, self._env)
        except OSError as error:
            raise AppUnusable(f"cannot be run: {error.strerror}.") from None
        self._spawned = [*self._alive(), worker]
        if launch.settings is not None:
            await self._await_ready(worker, launch.settings)
        elif self._probation_s and not self._is_known_to_start:
            await asyncio.wait([worker.ended], timeout=self._probation_s)
            self._is_known_to_start = not worker.ended.done()
        if worker.fatal is not None:
            raise AppUnusable(f"cannot be loaded. {worker.fatal}")
        if worker.ended.done():
            raise AppUnusable(f"{worker.how_it_ended()} as it started.{worker.last_output()}")
        worker.has_started |= self._is_known_to_start
        return worker

    async def _await_ready(self, worker: WorkerConnection, settings: Fields) -> None:
        worker.tell(settings | {"gated": self._observer.is_gated})
        limit = self._launch.app.setup_timeout_s
        done, _ = await asyncio.wait(
            [worker.ready, worker.ended], timeout=limit, return_when=asyncio.FIRST_COMPLETED
        )
        if not done:
            worker.kill()
            raise AppUnusable(
                f"was not imported within {limit:g} s (setup_timeout_s).{worker.last_output()}"
            )

    async def _close(self) -> None:
        if self._starting is not None:
            # Killed, not cancelled, so that no spawn is left half done. A model call of its import
            # is paid for, and only the reply says how much.
            deadline = time.monotonic() + _EXIT_GRACE_S
            while not self._starting.done():
                for worker in self._alive():
                    may_go_on = worker.is_calling_a_model and time.monotonic() < deadline
                    if not (worker in self._workers or worker.has_started or may_go_on):
                        worker.kill()
                await asyncio.wait([self._starting], timeout=0.01)
        await asyncio.gather(
            *(
                worker.stop(_EXIT_GRACE_S if worker.has_started and not worker.calls else 0)
                for worker in self._spawned
            )
        )


@asynccontextmanager
async def open_app_pool(
    app: AppConfig, site: Site, concurrency: int, observer: Observer
) -> AsyncIterator[Pool]:
    await run_setup(app, site)
    async with Pool.open(launch_of_app(app, site, concurrency), concurrency, observer) as pool:
        yield pool
