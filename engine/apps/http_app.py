"""An app behind HTTP, and the server that `[app] serve` starts for each version.

Each case, or each turn of one, is a POST, throttled and retried like a call to a model.
"""

import asyncio
import re
import shlex
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlsplit

import httpx

from llmobs_tui.engine.apps.app import (
    AppResult,
    AppUnusable,
    Reply,
    Send,
    Session,
    clean_for_display,
    in_session,
    read_reply,
)
from llmobs_tui.engine.apps.caller import Caller
from llmobs_tui.engine.apps.http_replies import read_answer
from llmobs_tui.engine.apps.observing import Observer
from llmobs_tui.engine.apps.process import Child, Site, run_setup
from llmobs_tui.engine.core.config.app import AppConfig, request_body, with_port, with_session
from llmobs_tui.engine.core.conversation import is_chat
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.core.http import (
    ACCEPT_GZIP,
    CONNECT_TIMEOUT_S,
    UnreadableReply,
    aread_body,
    cause_of,
    error_text,
    is_loopback,
    retry_after,
    tls_context,
)
from llmobs_tui.engine.core.redaction import protect
from llmobs_tui.engine.core.values import Json, shorten
from llmobs_tui.engine.models.calling import LONGEST_WAIT_S, Throttle, wait_after, with_retries
from llmobs_tui.engine.models.chat import ModelError, Unreachable
from llmobs_tui.engine.models.meter import Meter

_POLL_S = 0.02
_EXIT_GRACE_S = 2.0  # for its own clean-up, such as flushing its traces
_HEALTH_CHECK_S = 2.0
_LAST_OUTPUT_S = 0.5  # how long a process that has died may take to be seen as ended
_LOGGED_EXCEPTION = re.compile(r"^[ |]*([\w.]*(?:Error|Exception)\b.*)", re.MULTILINE)


def request_headers(app: AppConfig, env: Mapping[str, str]) -> dict[str, str]:
    """Raises `InputError`. What comes from the environment is masked from here on."""

    def value_of(variable: str) -> str:
        protect(value := env.get(variable, "").strip())
        if not value:
            raise InputError(f"[app] needs {variable}. Export it, or put it in the `env_file`.")
        if not (value.isascii() and value.isprintable()):
            raise InputError(f"[app] sends {variable} in a header, which takes one line of ASCII.")
        return value

    headers = {}
    if app.api_key_env:
        headers["authorization"] = f"Bearer {value_of(app.api_key_env).removeprefix('Bearer ')}"
    written = app.headers | {name: value_of(each) for name, each in app.headers_env.items()}
    return headers | {name.lower(): value.strip() for name, value in written.items()}


class ServerProcess(Child):
    def __init__(self, url: str) -> None:
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self.port: int = placeholder.getsockname()[1]
        self.url = with_port(url, self.port)
        self._parts = urlsplit(self.url)

    async def is_listening(self) -> bool:
        """No request is sent: an unexpected one crashes some apps."""
        try:
            _, writer = await asyncio.open_connection(self._parts.hostname, self.port)
        except OSError:
            return False
        writer.close()
        return True

    async def is_responsive(self) -> bool:
        """Any reply counts, also a refusal."""
        with suppress(OSError):  # a time-out is one
            async with asyncio.timeout(_HEALTH_CHECK_S):
                reader, writer = await asyncio.open_connection(self._parts.hostname, self.port)
                try:
                    writer.write(b"OPTIONS / HTTP/1.0\r\nHost: localhost\r\n\r\n")
                    return bool(await reader.read(1))
                finally:
                    writer.close()
        return False


class AppServer:
    """Starts the process again whenever it has ended."""

    def __init__(self, app: AppConfig, site: Site) -> None:
        assert app.serve is not None and app.url is not None
        self.name = f"`{shlex.join(app.serve)}`"
        self._command, self._url = app.serve, app.url
        self._app = app
        self._site = site
        self._process: ServerProcess | None = None
        self._starting = asyncio.Lock()
        self._start_failure: str | None = None

    async def running(self) -> ServerProcess:
        """Raises `AppUnusable`."""
        async with self._starting:
            if self._start_failure is not None:
                raise AppUnusable(self._start_failure)
            if self._process is None or self._process.ended.done():
                process = ServerProcess(self._url)
                if fault := await self._start(process):
                    self._start_failure = f"{self.name} {fault}{self._site.hint}"
                    raise AppUnusable(self._start_failure)
            assert self._process is not None
            return self._process

    async def close(self) -> None:
        if self._process is not None:
            self._process.terminate()
            await self._process.stop(_EXIT_GRACE_S)

    async def _start(self, process: ServerProcess) -> str | None:
        """Why it does not serve, if it does not."""
        site, limit = self._site, self._app.setup_timeout_s
        command = site.command([with_port(each, process.port) for each in self._command])
        env = site.environment(self._app) | {"PORT": str(process.port)}
        try:
            self._process = await process.start(command, site.folder, env)
        except OSError as error:
            return f"cannot be run: {error.strerror}."
        # One that ignores its port would otherwise be awaited for as long as a build may take.
        if "setup_timeout_s" not in self._app.model_fields_set:
            limit = self._app.timeout_s
        deadline = time.monotonic() + limit
        while not await process.is_listening():
            if process.ended.done():
                return f"{process.how_it_ended()} before it listened.{process.last_output()}"
            if time.monotonic() > deadline:
                await process.stop()
                return (
                    f"did not listen on its port within {limit:g} s. Pass it $PORT, or read the "
                    f"variable PORT. For a slow start, set setup_timeout_s.{process.last_output()}"
                )
            await asyncio.wait([process.ended], timeout=_POLL_S)
        return None


class _NoReply(ModelError):
    """A call that got no whole reply."""


@dataclass(frozen=True)
class _Visit:
    """A session, as a server sees it. A load balancer keeps it to one process by a cookie."""

    name: str
    cookies: httpx.Cookies = field(default_factory=httpx.Cookies)


class _Poster:
    """One attempt. A fault that waiting may fix is raised as a `ModelError`."""

    can_refuse_calls = False

    def __init__(self, app: AppConfig, env: Mapping[str, str]) -> None:
        assert app.url is not None
        self._app = app
        self._url = app.url
        self._address = app.url.partition("?")[0]
        parts = urlsplit(with_port(app.url, 1))
        # Loading certificates is slow, and plain HTTP needs none.
        is_secure = parts.scheme == "https"
        self._headers = request_headers(app, env)
        self._new_client = partial(
            httpx.AsyncClient,
            headers={"content-type": "application/json"} | ACCEPT_GZIP | self._headers,
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_S),
            verify=tls_context(env) if is_secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=not is_loopback(parts.hostname or ""),  # a proxy cannot reach our loopback
        )
        # A client for each call in flight: httpx's own pool slows down badly when shared.
        self._idle: list[httpx.AsyncClient] = []
        self._has_answered = False
        self.capacity = None if app.thread_safe else 1

    async def attempt(self, case_input: bytes, *, alone: bool) -> Reply:
        return await self._post(self._url, None, case_input)

    @asynccontextmanager
    async def session(self, name: str, *, alone: bool) -> AsyncIterator[Send]:
        yield partial(self._post, self._url, _Visit(name))

    async def explain(self) -> str:
        """What else is known of the latest failure."""
        return ""

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def _post(self, url: str, visit: _Visit | None, body: bytes) -> Reply:
        limit = self._app.timeout_s
        try:
            client = self._idle.pop() if self._idle else self._new_client()
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
            message = f"The environment's proxy setting is unusable: {cause_of(error)}."
            raise ModelError(message, "access") from None
        headers = None
        if visit is not None:
            url, client.cookies = with_session(url, visit.name), visit.cookies.jar
            headers = {key: with_session(each, visit.name) for key, each in self._headers.items()}
        started = time.monotonic()
        try:
            posting = client.stream("POST", url, content=body, headers=headers)
            async with asyncio.timeout(limit), posting as response:
                data = await aread_body(response)
        except TimeoutError:
            message = f"{self._address} did not answer within {limit:g} s (timeout_s)."
            raise _NoReply(message, "transient") from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            message = f"Cannot connect to {self._address}: {cause_of(error)}."
            raise Unreachable(message, "transient") from None
        except (httpx.InvalidURL, UnicodeError) as error:
            raise ModelError(f"[app] url is unusable: {cause_of(error)}.", "access") from None
        except (httpx.HTTPError, OSError) as error:
            message = f"The connection to {self._address} broke: {cause_of(error)}."
            raise _NoReply(message, "transient") from None
        except UnreadableReply as error:
            raise ModelError(error.message) from None
        finally:
            self._idle.append(client)
        seconds = time.monotonic() - started
        if response.is_server_error:
            # uvicorn hangs up just after a crash, which would break the next case's call.
            await self.close()
        text = data.decode(response.encoding or "utf-8", "replace").removeprefix("\ufeff")
        if not response.is_success:
            raise self._refusal(response, text)
        self._has_answered = True
        content_type = response.headers.get("content-type", "")
        return read_reply(read_answer(text, content_type, self._app.answer), seconds)

    def _refusal(self, response: httpx.Response, text: str) -> ModelError:
        status, wait = response.status_code, retry_after(response.headers)
        said = f"{self._address} answered {status}: {error_text(text)}"
        if status in (429, 529):
            return ModelError(said, "rate_limit", retry_after=wait)
        if status in (408, 409) or (status >= 500 and status != 501):
            return ModelError(said, "transient", retry_after=wait)
        if status in (401, 402, 403):
            said += " Check `api_key_env` and `headers_env` under [app]."
        elif status in (404, 405, 501) or status < 400:
            said += " Check `url` under [app]: it must take a POST, with no redirect."
        else:
            return ModelError(f"{said} Check `body` under [app].")
        # A version that we started may be at fault itself, and a 403 or 404 may be about one case.
        is_for_all = status in (401, 402) or not self._has_answered
        return ModelError(said, "access" if is_for_all and not self._app.serve else "request")


class _ServedPoster(_Poster):
    """When the server dies or hangs, its calls are lost as a worker's are, and run again alone."""

    def __init__(self, app: AppConfig, env: Mapping[str, str], server: AppServer) -> None:
        super().__init__(app, env)
        self._server = server
        self._exclusive = asyncio.Lock()  # held by a call that runs alone
        self._all_done = asyncio.Event()
        self._in_flight = self._begun = 0

    async def attempt(self, case_input: bytes, *, alone: bool) -> Reply:
        async with self._admitted(alone) as (process, is_alone):
            return await self._post_to(process, is_alone, None, case_input)

    @asynccontextmanager
    async def session(self, name: str, *, alone: bool) -> AsyncIterator[Send]:
        async with self._admitted(alone) as (process, is_alone):
            yield partial(self._post_to, process, is_alone, _Visit(name))

    async def explain(self) -> str:
        """A framework answers a crash with a bare 500, and then logs the cause."""
        await asyncio.sleep(0.05)
        log = clean_for_display((await self._server.running()).stderr.decode(errors="replace"))
        logged = _LOGGED_EXCEPTION.findall(log)
        return f" The server's latest exception: {shorten(logged[-1], 300)}" if logged else ""

    @asynccontextmanager
    async def _admitted(
        self, alone: bool
    ) -> AsyncIterator[tuple[ServerProcess, Callable[[], bool]]]:
        """For a call or a session: the server, and whether it has had that to itself so far."""
        async with AsyncExitStack() as exclusive:
            await exclusive.enter_async_context(self._exclusive)
            while alone and self._in_flight:
                self._all_done.clear()
                await self._all_done.wait()
            self._in_flight += 1
            self._begun += 1
            was_shared, begun = self._in_flight > 1, self._begun
            try:
                if not alone:
                    await exclusive.aclose()
                yield await self._server.running(), lambda: not was_shared and self._begun == begun
            finally:
                self._in_flight -= 1
                self._all_done.set()

    async def _post_to(
        self,
        process: ServerProcess,
        is_alone: Callable[[], bool],
        visit: _Visit | None,
        body: bytes,
    ) -> Reply:
        try:
            if process.ended.done():  # its port may be another program's by now
                raise _NoReply("")
            return await self._post(process.url, visit, body)
        except (_NoReply, Unreachable) as error:
            if (failure := await self._failure_of(process)) is None:
                raise ModelError(error.message, "transient") from None
            cause = f"{self._server.name} {failure}.{process.last_output()}"
            return Reply(error=cause, loss="alone" if is_alone() else "shared")

    async def _failure_of(self, process: ServerProcess) -> str | None:
        """None if it is healthy."""
        if not process.ended.done() and await process.is_responsive():
            return None
        await asyncio.wait([process.ended], timeout=_LAST_OUTPUT_S)
        if process.ended.done():
            return process.how_it_ended()
        await process.stop()
        return "stopped answering, and was ended"


class HttpApp:
    def __init__(self, app: AppConfig, poster: _Poster, meter: Meter, concurrency: int) -> None:
        self._app = app
        self._poster = poster
        self._caller = Caller(poster, app.retries, Observer(None, meter, stated_usd=app.cost_usd))
        self._throttle = Throttle(concurrency)
        self._sends_session, self._keeps_history = app.sends_session, app.keeps_history

    async def answer(self, case_input: Json, session: Session | None = None) -> AppResult:
        if not self._sends_session:
            return await self._request(case_input, None)
        if session is None:
            return await in_session(partial(self.answer, case_input), self._app.retries)
        await self._caller.open(session)  # which may wait, and so must hold no slot of the throttle
        result = AppResult()
        for each in self._inputs(case_input, session):
            earlier, result = result, await self._request(each, session)
            result.add_spending(earlier)
            if result.error is not None:
                break
        return result

    def _inputs(self, case_input: Json, session: Session) -> list[Json]:
        """A server that keeps its own history is sent each user's message that it has not had."""
        if not (self._keeps_history and is_chat(case_input)):
            return [case_input]
        ends = [place + 1 for place, each in enumerate(case_input) if each["role"] == "user"]
        if session.answered:
            had = max(place + 1 for place, each in enumerate(case_input) if each["role"] != "user")
            ends = [end for end in ends if end > had]
        return [case_input[:end] for end in ends] or [case_input]

    async def _request(self, case_input: Json, session: Session | None) -> AppResult:
        try:
            body = request_body(self._app.body, case_input, session.id if session else "")
        except LookupError as error:
            return AppResult(error=f"[app] body asks for {error.args[0]}, which this case lacks.")
        failed = AppResult()

        async def attempt() -> Reply:
            began = time.monotonic()
            try:
                return await (self._turn(body, session) if session else self._caller.answer(body))
            except ModelError as error:
                if error.kind == "transient":  # a user would have waited for it too
                    failed.seconds += time.monotonic() - began
                raise

        try:
            result = await with_retries(attempt, self._throttle, 1 + self._app.retries)
        except ModelError as error:
            if error.fails_every_call:
                raise RunStopped(
                    f"The app cannot be used. {error.message} "
                    "Finished calls are kept: resume the run once that is fixed."
                ) from error
            cause = await self._poster.explain() if error.kind == "transient" else ""
            return AppResult(error=error.message + cause)
        result.add_spending(failed)
        return result

    async def _turn(self, body: Json, session: Session) -> Reply:
        """Only a turn that the server cannot have taken is sent again in the same session."""
        try:
            reply = await self._caller.answer(body, session)
        except Unreachable as error:
            if session.answered:  # if it comes back, it may have forgotten them
                session.failure = Reply(error=error.message, loss="unexplained")
            raise
        except ModelError as error:
            if error.kind != "transient":
                raise
            session.failure = reply = Reply(error=error.message + await self._poster.explain())
            await asyncio.sleep(min(wait_after(error, 1), LONGEST_WAIT_S))
        return session.failure or reply


@asynccontextmanager
async def open_http_app(
    app: AppConfig, site: Site, meter: Meter, concurrency: int
) -> AsyncIterator[HttpApp]:
    await run_setup(app, site)
    async with AsyncExitStack() as stack:
        if app.serve is None:
            poster = _Poster(app, site.env)
        else:
            server = AppServer(app, site)
            stack.push_async_callback(server.close)
            await server.running()
            poster = _ServedPoster(app, site.env, server)
        stack.push_async_callback(poster.close)
        yield HttpApp(app, poster, meter, concurrency)
