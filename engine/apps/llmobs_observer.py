"""Sees the model calls that a function makes through httpx or httpx2, inside its worker.

Like the worker, it imports only the standard library, and stays valid for Python 3.9. It hands the
bodies to the engine, which reads them. No header leaves it, and no request or reply is changed.
"""

from __future__ import annotations

import os
import re
import sys
import threading
import time
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from itertools import count

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import AsyncIterator, Callable, Iterator, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

# Other services have such routes too, so their requests must also name a model.
_ROUTE = re.compile(r"/(completions|responses|messages|embeddings|api/chat)/?$")
_ROUTE_WITH_MODEL = re.compile(
    r"/deployments/[^/]+/(chat/completions|completions|embeddings)$"
    r"|/model/.+/(invoke|converse)[\w-]*$"
    r"|/models/[^/]+:(stream)?(rawPredict|generateContent)$",
    re.IGNORECASE,
)
_PAID = re.compile(
    r"/(chat/completions|v1/(messages|responses|embeddings)|v\d/rerank"
    r"|audio/(speech|transcriptions|translations)|images/(generations|edits))/?$"
)
_ASKED_BY_SDKS = ("uname", "file")  # through `platform`, for a header
_POSTED = re.compile(rb"POST ([^ ?]+)")
_USAGE = re.compile(rb'"usage"\s*:\s*\{[^{}]*\}')
_LONGEST_BODY = 12_000_000
_THREAD_ENDS_S, _LAST_CALLS_S = 0.05, 1.5


class BudgetReached(BaseException):
    """No `Exception`, which an SDK would retry and an app would answer around."""


class Case:
    def __init__(self, name: str) -> None:
        self.name = name
        self.calls: list[_Call] = []
        self.has_unseen_call = False
        self.waited = 0.0  # for the budget, which is no latency of the app's
        self.waited_until = 0.0


# The case, the thread that was started for it, and whether a model call is being sent.
_origin: ContextVar[tuple[Case | None, threading.Thread | None, bool]] = ContextVar(
    "origin", default=(None, None, False)
)


class Observer:
    def __init__(self, send: Callable[[dict[str, Any]], None], *, is_gated: bool) -> None:
        """With `is_gated`, each call waits until the engine lets it out."""
        self.send, self.is_gated = send, is_gated
        self.cases: set[Case] = set()
        self.open_calls: dict[int, _Call] = {}
        self._numbers = count()
        self._process = os.getpid()
        self._has_client = self._is_online = self._has_children = False
        self._patches = {
            "httpx": self._patch_clients,
            "httpx2": self._patch_clients,
            "aiohttp": _patch_aiohttp,
            "concurrent.futures.thread": _patch_pools,
        }
        for name, patch in self._patches.items():
            if name in sys.modules:
                patch(sys.modules[name])
        _patch_threads()
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        """Patches a library once the app has imported it, so that we load nothing for it."""
        if name not in self._patches or self not in sys.meta_path:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (f.find_spec(name, path, target) for f in finders if hasattr(f, "find_spec"))
        if (spec := next(filter(None, specs), None)) and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    self._patches[name](module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec

    def begin(self, name: str) -> Case:
        """What this thread or task does from here on is for that case."""
        self.cases.add(case := Case(name))
        _origin.set((case, None, False))
        return case

    def end(self, case: Case) -> dict[str, Any]:
        """What the engine is to know with the case's answer."""
        strays = [call.number for call in case.calls if call.may_serve_others()]
        for call in case.calls:
            if call.is_streaming and not call.is_carried():  # the app left it unread
                call.end()
        self.cases.discard(case)
        can_hide = self._is_online or self._has_children or "grpc" in sys.modules
        facts = {
            "strays": strays,
            "unseen": case.has_unseen_call,
            "online": self._is_online,
            "children": self._has_children,
            "watched": self._has_client and not can_hide,
        }
        return {name: value for name, value in facts.items() if value}

    def answer(self, message: dict[str, Any]) -> None:
        """The engine's, to a call that waits."""
        if call := self.open_calls.get(message["call"]):
            call.wake(message["allowed"])

    def finish(self) -> None:
        """Calls in the background are paid for, so they get a moment to end."""
        deadline = time.monotonic() + _LAST_CALLS_S
        while self.open_calls and time.monotonic() < deadline:
            time.sleep(0.01)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Signs of spending that cannot be seen."""
        if event == "socket.getaddrinfo" or (
            event == "socket.connect" and isinstance(arguments[1], tuple)
        ):
            self._is_online = self._is_online or not _origin.get()[2]
        elif event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"):
            self._has_children |= not (arguments and arguments[0] in _ASKED_BY_SDKS)
        elif event == "http.client.send" and isinstance(arguments[1], bytes):
            posted = _POSTED.match(arguments[1])
            _note_unread(posted[1].decode(errors="replace") if posted else "")

    def _call_of(self, request: Any, httpx: Any) -> _Call | None:
        if request.method != "POST" or os.getpid() != self._process or _origin.get()[2]:
            return None
        path = request.url.path
        names_model = _ROUTE_WITH_MODEL.search(path)
        if not (names_model or _ROUTE.search(path)):
            _note_unread(path)
            return None
        try:
            body = request.content
        except httpx.RequestNotRead:  # an upload, which reading would use up
            body = b""
        if not (names_model or b'"model"' in body or path.endswith("/chat/completions")):
            return None
        return _Call(self, next(self._numbers), request.url, body)

    def _patch_clients(self, httpx: Any) -> None:
        if not hasattr(httpx, "AsyncClient") or hasattr(httpx.Client.send, "is_observed"):
            return
        send, send_async, copying = httpx.Client.send, httpx.AsyncClient.send, _stream_class(httpx)

        @wraps(send)
        def observed(client: Any, request: Any, *arguments: Any, **options: Any) -> Any:
            if (call := self._call_of(request, httpx)) is None:
                return send(client, request, *arguments, **options)
            with call:
                call.ask()
                return call.take(send(client, request, *arguments, **options), copying)

        @wraps(send_async)
        async def observed_async(client: Any, request: Any, *arguments: Any, **options: Any) -> Any:
            if (call := self._call_of(request, httpx)) is None:
                return await send_async(client, request, *arguments, **options)
            with call:
                await call.ask_async()
                return call.take(await send_async(client, request, *arguments, **options), copying)

        observed.is_observed = self._has_client = True  # type: ignore[attr-defined]
        httpx.Client.send, httpx.AsyncClient.send = observed, observed_async


class _Call:
    def __init__(self, observer: Observer, number: int, url: Any, request: bytes) -> None:
        self._observer, self.number, self._url, self._request = observer, number, url, request
        self._case, thread, _ = _origin.get()
        self._thread = thread if thread is threading.current_thread() else None
        self._task = _current_task()
        self._is_among_others = len(observer.cases) > 1
        self.wake: Callable[[bool], None] = lambda allowed: None
        self.is_streaming = False
        self.reply: Callable[[], bytes] = bytes
        self._status: int | None = None
        self._began = 0.0  # until it goes out

    def __enter__(self) -> None:
        self._observer.open_calls[self.number] = self
        if self._case:
            self._case.calls.append(self)
        self._outside = _origin.set((self._case, None, True))

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        _origin.reset(self._outside)
        if error or not self.is_streaming:
            self.end(error)

    def ask(self) -> None:
        if not self._observer.is_gated:
            return self._announce()
        answers, answered, since = [], threading.Event(), time.perf_counter()

        def wake(allowed: bool) -> None:
            answers.append(allowed)
            answered.set()

        self.wake = wake
        self._announce()
        answered.wait()
        return self._go(answers[0], since)

    async def ask_async(self) -> None:
        if not (self._observer.is_gated and self._task):
            return self.ask()
        answer, since = self._task.get_loop().create_future(), time.perf_counter()

        def wake(allowed: bool) -> None:
            with suppress(RuntimeError):  # its loop has closed
                answer.get_loop().call_soon_threadsafe(
                    lambda: answer.done() or answer.set_result(allowed)
                )

        self.wake = wake
        self._announce()
        return self._go(await answer, since)

    def take(self, response: Any, copying: Callable[[Any, _Call], Any]) -> Any:
        self._status = response.status_code
        if response.is_closed:
            self.reply = lambda: bytes(response.content)
        else:
            self.is_streaming, response.stream = True, copying(response, self)
        return response

    def end(self, error: BaseException | None = None) -> None:
        if self._observer.open_calls.pop(self.number, None) is None:
            return
        body = b""
        with suppress(Exception):  # what cannot be decoded is a reply that we did not read
            body = self.reply()
        if self._url.path.endswith("/embeddings") and self._status == 200:
            body = b"{%b}" % b"".join(_USAGE.findall(body)[:1])  # without the vectors
        self.reply, self.is_streaming = bytes, False
        self._observer.send(
            {
                "ended": self.number,
                "status": self._status,
                "reply": _text(body),
                "error": error and type(error).__name__,
                "seconds": time.perf_counter() - self._began if self._began else None,
            }
        )

    def is_carried(self) -> bool:
        """Whether a task or a thread that the case started for it is still at work."""
        if self._task is not None:
            return not self._task.done() and self._task is not _current_task()
        if self._thread is not None:
            self._thread.join(_THREAD_ENDS_S)
        return self._thread is not None and self._thread.is_alive()

    def may_serve_others(self) -> bool:
        """A queue's worker is started by one case, and then makes the calls of any."""
        return self._is_among_others and self.is_carried()

    def _announce(self) -> None:
        url, self._began = self._url, 0.0 if self._observer.is_gated else time.perf_counter()
        self._observer.send(
            {
                "call": self.number,
                "case": self._case and self._case.name,
                "address": f"{url.scheme}://{url.host}{url.path}",
                "request": _text(self._request),
            }
        )
        self._request = b""

    def _go(self, allowed: bool, since: float) -> None:
        if not allowed:
            raise BudgetReached
        self._began = now = time.perf_counter()
        if case := self._case:  # calls that wait side by side delay it once
            case.waited += now - max(since, case.waited_until)
            case.waited_until = now


def _stream_class(httpx: Any) -> Callable[[Any, _Call], Any]:
    class Copying(httpx.SyncByteStream, httpx.AsyncByteStream):  # type: ignore[misc]
        """Passes each piece on as it comes, and keeps a copy."""

        def __init__(self, response: Any, call: _Call) -> None:
            self._inner, self._call, self._pieces = response.stream, call, list[bytes]()
            pieces, coding = self._pieces, response.headers.get("content-encoding", "identity")
            decoding = partial(httpx.Response, 200, headers={"content-encoding": coding})
            call.reply = lambda: bytes(decoding(content=b"".join(pieces)).content)

        def __getattr__(self, name: str) -> Any:
            return getattr(object.__getattribute__(self, "_inner"), name)

        def __iter__(self) -> Iterator[bytes]:
            for piece in self._inner:
                self._pieces.append(piece)
                yield piece

        async def __aiter__(self) -> AsyncIterator[bytes]:
            async for piece in self._inner:
                self._pieces.append(piece)
                yield piece

        def close(self) -> None:
            self._call.end()
            self._inner.close()

        async def aclose(self) -> None:
            self._call.end()
            await self._inner.aclose()

    return Copying


def _text(body: bytes) -> str:
    return body.decode(errors="replace") if len(body) <= _LONGEST_BODY else ""


def _current_task() -> Any:
    with suppress(KeyError, AttributeError, RuntimeError):  # there is no loop here
        return sys.modules["asyncio"].current_task()
    return None


def _note_unread(path: str) -> None:
    """Of a POST that is not read. One to a model leaves its case's cost unknown."""
    case, _, is_seen = _origin.get()
    if case and not is_seen and (_PAID.search(path) or _ROUTE_WITH_MODEL.search(path)):
        case.has_unseen_call = True


def _patch_aiohttp(aiohttp: Any) -> None:
    if (request := getattr(aiohttp.ClientSession, "_request", None)) is None:
        return

    @wraps(request)
    def noted(session: Any, method: str, *arguments: Any, **options: Any) -> Any:
        if arguments and method.upper() == "POST":
            _note_unread("/" + str(arguments[0]).partition("?")[0])
        return request(session, method, *arguments, **options)

    aiohttp.ClientSession._request = noted


def _patch_threads() -> None:
    """Unlike a task, a thread does not take its starter's context along."""
    start = threading.Thread.start

    @wraps(start)
    def start_for_the_case(thread: threading.Thread) -> None:
        case, _, is_seen = _origin.get()
        if case is not None:
            run = thread.run

            def run_for_the_case() -> None:
                del thread.run  # or it would hold the thread in a cycle
                _origin.set((case, thread, is_seen))
                run()

            thread.run = run_for_the_case  # type: ignore[method-assign]
        start(thread)

    threading.Thread.start = start_for_the_case  # type: ignore[method-assign,assignment]


def _patch_pools(module: Any) -> None:
    """A pool's threads serve every case, so each piece of work says whose it is."""
    submit = module.ThreadPoolExecutor.submit

    @wraps(submit)
    def submit_for_the_case(pool: Any, work: Any, /, *arguments: Any, **options: Any) -> Any:
        case, _, is_seen = _origin.get()

        def work_for_the_case(*arguments: Any, **options: Any) -> Any:
            _origin.set((case, None, is_seen))
            return work(*arguments, **options)

        return submit(pool, work_for_the_case, *arguments, **options)

    module.ThreadPoolExecutor.submit = submit_for_the_case
