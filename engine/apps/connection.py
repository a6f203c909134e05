"""One worker process: sends it calls, matches its answers by id, and times them."""

import asyncio
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from llmobs_tui.engine.apps.app import Loss, Reply, read_reply
from llmobs_tui.engine.apps.process import Child
from llmobs_tui.engine.base.json_input import parse_json
from llmobs_tui.engine.base.limits import MAX_ROW_BYTES
from llmobs_tui.engine.base.values import Json

# Ids say nothing of the case, and no other text looks like one.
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


@dataclass(slots=True)
class _Call:
    reply: asyncio.Future[Reply]
    sent: float
    had_company: bool


class WorkerConnection(Child):
    def __init__(self, timeout_s: float, *, is_ours: bool, on_change: Callable[[], None]) -> None:
        """`is_ours`: our own Python worker, rather than a user's command."""
        super().__init__()
        self.calls: dict[str, _Call] = {}  # oldest first
        self.ready = self._loop.create_future()
        self.fatal: str | None = None  # why our worker gave up
        self.is_retired = False  # a call hangs in it; the others may still finish
        self.is_reserved = False  # for one call, which is to run alone
        self.has_started = False  # as far as we know: a command does not say so
        self.born = time.monotonic()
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

    def send(self, case_input: bytes) -> asyncio.Future[Reply]:
        call_id = f"{_ID_PREFIX}{next(_call_numbers)}"
        if len(self.calls) == 1:
            next(iter(self.calls.values())).had_company = True
        call = _Call(self._loop.create_future(), time.monotonic(), bool(self.calls))
        self.calls[call_id] = call
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append(b'{"id":"%b","input":%b}\n' % (call_id.encode(), case_input))
        if self._timer is None:
            self._timer = self._loop.call_later(self._timeout_s, self._check_time)
        return call.reply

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
        for call_id in list(self.calls):
            cause = f"The process {self.how_it_ended()} during this call.{self.last_words()}"
            self._lose(call_id, cause, None if self.has_started else "unexplained")
        self._on_change()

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
            self._finish(call_id, read_reply(message, self._note_answer(call_id)))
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
        was_held_up = (
            self._timer is not None and self._loop.time() > self._timer.when() + _CATCH_UP_S
        )
        self._timer = None
        if was_held_up:  # by Ctrl-Z, say: answers that came in time are still in the pipe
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
                cause += self.last_words()
            self.is_retired = True
            self._lose(call_id, cause)

    def _lose(self, call_id: str, cause: str, loss: Loss | None = None) -> None:
        call = self.calls[call_id]
        loss = loss or ("in_company" if call.had_company else "alone")
        self._finish(call_id, Reply(error=cause, seconds=time.monotonic() - call.sent, loss=loss))

    def _finish(self, call_id: str, reply: Reply) -> None:
        waiting = self.calls.pop(call_id).reply
        if not waiting.done():
            waiting.set_result(reply)
        if not self.calls:
            self.is_reserved = False
            if self.is_retired:
                self.kill()
            self._on_change()


def _parse(line: bytes) -> Json:
    """Also finds an answer behind a print that had no line end of its own."""
    try:
        return parse_json(line)
    except ValueError:
        if line.startswith(b'{"') or (start := _OBJECT_START.search(line)) is None:
            raise
        return parse_json(line[start.start() :])
