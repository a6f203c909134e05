"""An app behind HTTP: each case is one POST, paced and retried as a model's calls are."""

import asyncio
import re
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from urllib.parse import urlsplit

import httpx2

from llmobs_tui.engine.apps.app import AppResult, Reply, read_reply
from llmobs_tui.engine.apps.http_replies import read_answer
from llmobs_tui.engine.apps.launch import Site, run_setup
from llmobs_tui.engine.apps.pool import Caller
from llmobs_tui.engine.apps.process import fit_to_show
from llmobs_tui.engine.apps.server import AppServer, ServerProcess
from llmobs_tui.engine.base.errors import InputError, RunStopped
from llmobs_tui.engine.base.http import (
    UnreadableReply,
    aread_body,
    cause_of,
    is_loopback,
    tls_context,
)
from llmobs_tui.engine.base.redaction import protect
from llmobs_tui.engine.base.retries import retry_after
from llmobs_tui.engine.base.values import Json, shorten
from llmobs_tui.engine.config.app import AppConfig, request_body, with_port
from llmobs_tui.engine.models.calling import Throttle, with_retries
from llmobs_tui.engine.models.chat import ModelError
from llmobs_tui.engine.models.http_client import Clients
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.refusals import Unreachable, servers_words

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


class _Broken(ModelError):
    """A call that got no whole reply."""


class _Poster:
    """One attempt. A fault that waiting may mend is raised as a `ModelError`."""

    def __init__(self, app: AppConfig, env: Mapping[str, str]) -> None:
        assert app.url is not None
        self._app = app
        self._url = app.url
        self._address = app.url.partition("?")[0]
        parts = urlsplit(with_port(app.url, 1))
        # Loading certificates is slow, and plain HTTP needs none.
        is_secure = parts.scheme == "https"
        tls = tls_context(env) if is_secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        is_near = is_loopback(parts.hostname or "")
        self._clients = Clients(request_headers(app, env), tls, is_loopback=is_near)
        self._has_answered = False
        self.capacity = None if app.thread_safe else 1

    async def attempt(self, case_input: bytes, *, alone: bool) -> Reply:
        return await self._post(self._url, case_input)

    async def explain(self) -> str:
        """What else is known of the latest failure."""
        return ""

    async def close(self) -> None:
        await self._clients.close()

    async def _post(self, url: str, body: bytes) -> Reply:
        limit = self._app.timeout_s
        try:
            with self._clients.borrow() as client:
                started = time.monotonic()
                async with (
                    asyncio.timeout(limit),
                    client.stream("POST", url, content=body) as response,
                ):
                    data = await aread_body(response)
        except TimeoutError:
            message = f"{self._address} did not answer within {limit:g} s (timeout_s)."
            raise _Broken(message, "transient") from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            message = f"Cannot connect to {self._address}: {cause_of(error)}."
            raise Unreachable(message, "transient") from None
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise ModelError(f"[app] url is unusable: {cause_of(error)}.", "access") from None
        except (httpx2.HTTPError, OSError) as error:
            message = f"The connection to {self._address} broke: {cause_of(error)}."
            raise _Broken(message, "transient") from None
        except UnreadableReply as error:
            raise ModelError(error.message) from None
        seconds = time.monotonic() - started
        if response.is_server_error:
            # uvicorn hangs up just after a crash, which would break the next case's call.
            await self._clients.close()
        text = data.decode(response.encoding or "utf-8", "replace").removeprefix("\ufeff")
        if not response.is_success:
            raise self._refusal(response, text)
        self._has_answered = True
        content_type = response.headers.get("content-type", "")
        return read_reply(read_answer(text, content_type, self._app.answer), seconds)

    def _refusal(self, response: httpx2.Response, text: str) -> ModelError:
        status, wait = response.status_code, retry_after(response.headers)
        said = f"{self._address} answered {status}: {servers_words(text)}"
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
        self._door = asyncio.Lock()  # held by a call that runs alone
        self._all_done = asyncio.Event()
        self._in_flight = self._begun = 0

    async def attempt(self, case_input: bytes, *, alone: bool) -> Reply:
        async with self._door:
            if alone:
                while self._in_flight:
                    self._all_done.clear()
                    await self._all_done.wait()
                return await self._post_to_server(case_input)
        return await self._post_to_server(case_input)

    async def explain(self) -> str:
        """A framework answers a crash with a bare 500, and then logs the cause."""
        await asyncio.sleep(0.05)
        log = fit_to_show((await self._server.running()).stderr.decode(errors="replace"))
        logged = _LOGGED_EXCEPTION.findall(log)
        return f" The server's latest exception: {shorten(logged[-1], 300)}" if logged else ""

    async def _post_to_server(self, body: bytes) -> Reply:
        self._in_flight += 1
        self._begun += 1
        had_company, begun = self._in_flight > 1, self._begun
        try:
            process = await self._server.running()
            try:
                return await self._post(process.url, body)
            except (_Broken, Unreachable) as error:
                if (fate := await self._fate_of(process)) is None:
                    raise ModelError(error.message, "transient") from None
                is_alone = not had_company and self._begun == begun
                cause = f"{self._server.name} {fate}.{process.last_words()}"
                return Reply(error=cause, loss="alone" if is_alone else "in_company")
        finally:
            self._in_flight -= 1
            self._all_done.set()

    async def _fate_of(self, process: ServerProcess) -> str | None:
        """None if it is well."""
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
        self._caller = Caller(poster, app.retries, meter)
        self._throttle = Throttle(concurrency)

    async def answer(self, case_input: Json) -> AppResult:
        try:
            body = request_body(self._app.body, case_input)
        except LookupError as error:
            return AppResult(error=f"[app] body asks for {error.args[0]}, which this case lacks.")
        try:
            attempt = partial(self._caller.answer, body)
            return await with_retries(attempt, self._throttle, 1 + self._app.retries)
        except ModelError as error:
            if error.fails_every_call:
                raise RunStopped(
                    f"The app cannot be used. {error.message} "
                    "Finished calls are kept: resume the run once that is mended."
                ) from error
            cause = await self._poster.explain() if error.kind == "transient" else ""
            return AppResult(error=error.message + cause)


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
