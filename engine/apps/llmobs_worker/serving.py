"""Reads calls, and runs many at once: on threads, or on an event loop."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from _queue import SimpleQueue  # not through `queue`, a name that apps use for their own modules
from collections import deque
from collections.abc import Awaitable

from . import failures, loading, replies

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Callable, Iterable
    from typing import Any

_COROUTINE_FLAG = 0x80  # inspect.CO_COROUTINE, without the slow import


class Server:
    def __init__(
        self, function: Callable[..., Any], settings: dict[str, Any], send: Callable[[bytes], None]
    ) -> None:
        self._function = function
        self._settings = settings
        self._send = send
        self._calls: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._idle_threads: list[None] = []
        self._loop: AbstractEventLoop | None = None
        self._loop_lock = threading.Lock()
        self._is_loop_woken = False
        self._to_await: deque[tuple[str, Awaitable[Any]]] = deque()
        self._tasks: dict[str, Any] = {}  # the loop itself holds its tasks only weakly

    def serve(self, requests: Iterable[bytes]) -> None:
        code = getattr(self._function, "__code__", None)
        if code is not None and code.co_flags & _COROUTINE_FLAG:
            self._event_loop()
            take = self._call  # only makes the coroutine, and so returns at once
        else:
            # An app that is not thread-safe stays on the thread that imported it.
            take = self._call_on_a_thread if self._settings["thread_safe"] else self._call
        self._send(replies.encode({"ready": True}))
        for line in requests:
            take(json.loads(line))

    def _call_on_a_thread(self, call: dict[str, Any]) -> None:
        if self._idle_threads:
            self._idle_threads.pop()
        else:
            threading.Thread(target=self._take_calls, daemon=True).start()
        self._calls.put(call)

    def _take_calls(self) -> None:
        while True:
            self._call(self._calls.get())
            self._idle_threads.append(None)

    def _call(self, call: dict[str, Any]) -> None:
        arguments = call["input"] if self._settings["spread"] else [call["input"]]
        started = time.perf_counter()
        try:
            result = self._function(*arguments)
        except BaseException as error:
            self._fail(call["id"], error, started)
            return
        if isinstance(result, Awaitable):
            self._to_await.append((call["id"], result))
            if not self._is_loop_woken:
                self._is_loop_woken = True
                self._event_loop().call_soon_threadsafe(self._begin_tasks)
        else:
            self._answer(call["id"], result, started)

    def _begin_tasks(self) -> None:
        self._is_loop_woken, loop = False, self._event_loop()
        while self._to_await:
            call_id, awaited = self._to_await.popleft()
            self._tasks[call_id] = loop.create_task(self._await(call_id, awaited))

    async def _await(self, call_id: str, awaited: Awaitable[Any]) -> None:
        started = time.perf_counter()
        try:
            result = await awaited
        except BaseException as error:
            self._fail(call_id, error, started)
        else:
            self._answer(call_id, result, started)
        self._tasks.pop(call_id, None)

    def _answer(self, call_id: str, result: Any, started: float) -> None:
        self._send(replies.answer(call_id, result, time.perf_counter() - started, self._settings))

    def _fail(self, call_id: str, error: BaseException, started: float) -> None:
        seconds = time.perf_counter() - started
        cause = failures.describe(error, self._settings)
        self._send(replies.encode({"id": call_id, "error": cause, "seconds": seconds}))

    def _event_loop(self) -> AbstractEventLoop:
        """One for all calls, since an app's clients and locks belong to the loop that made them."""
        with self._loop_lock:
            if self._loop is None:
                import asyncio
                from concurrent.futures import ThreadPoolExecutor

                self._loop = asyncio.new_event_loop()
                threads = max(32, self._settings["concurrency"])
                self._loop.set_default_executor(ThreadPoolExecutor(threads))
                threading.Thread(target=self._loop.run_forever, daemon=True).start()
            return self._loop


def main() -> None:
    requests, send = _take_over_standard_streams()
    settings = json.loads(next(iter(requests)))

    def give_up(cause: str) -> None:
        send(replies.encode({"fatal": cause}))
        os._exit(1)

    try:
        function = loading.load(settings, give_up)
    except BaseException as error:
        give_up(failures.describe(error, settings))
    else:
        Server(function, settings, send).serve(requests)


def _take_over_standard_streams() -> tuple[Iterable[bytes], Callable[[bytes], None]]:
    """From here on, whatever the app, its C code or its children print goes to standard error."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    lock = threading.Lock()

    def send(line: bytes) -> None:
        with lock:
            while line:
                line = line[os.write(answers, line) :]

    return requests, send
