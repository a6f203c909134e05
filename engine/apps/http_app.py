"""An app behind HTTP: each case is one POST, paced and retried as a model's calls are."""

import asyncio
import re
import ssl
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlsplit

import httpx2

from llmobs_tui.engine.apps.app import AppResult, Reply, fit_to_show, read_reply
from llmobs_tui.engine.apps.pool import Caller
from llmobs_tui.engine.apps.process import Site, run_setup
from llmobs_tui.engine.apps.server import AppServer, ServerProcess
from llmobs_tui.engine.core.config.app import AppConfig, follow, request_body, with_port
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.core.http import (
    UnreadableReply,
    aread_body,
    cause_of,
    is_loopback,
    retry_after,
    tls_context,
)
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.redaction import protect, redact
from llmobs_tui.engine.core.values import Json, as_text, listed, on_one_line, shorten
from llmobs_tui.engine.models.calling import Throttle, with_retries
from llmobs_tui.engine.models.chat import ModelError
from llmobs_tui.engine.models.http_client import Clients
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.refusals import Unreachable, servers_words

_DEFAULT_ANSWER = "output"
_LINE_END = re.compile(r"\r\n|\n|\r")  # `splitlines` would also cut at characters inside a text
_JSON_LINES = re.compile(r"nd-?json|jsonl|json-?lines")
_BESIDE_THE_ANSWER = ("trace", "cost_usd", "input_tokens", "output_tokens")
_USAGE = {
    "input_tokens": "input_tokens",
    "prompt_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "completion_tokens": "output_tokens",
}
_EVENT_FIELDS = ("data:", "event:", "id:", "retry:", ":")
_END = "[DONE]"
_MISSING = object()

Message = dict[str, Json]  # as a command app prints it: `output` or `error`, and what is beside it


def read_answer(body: str, content_type: str, answer: str | None) -> Message:
    """`answer` is the path to the output, if the config gives one."""
    kind = content_type.partition(";")[0].strip().lower()
    if kind == "text/event-stream":
        return _from_events(body, answer)
    is_lines = _JSON_LINES.search(kind) is not None
    if not is_lines and (whole := _json(body)) is not _MISSING:
        is_ours = isinstance(whole, dict) and _DEFAULT_ANSWER in whole
        if "json" in kind or answer is not None or is_ours:
            return _from_document(whole, answer)
    lines = [line for line in _LINE_END.split(body) if line.strip()]
    # Frameworks send a stream as text, or with no type, unless they are told otherwise.
    has_only_fields = all(line.startswith(_EVENT_FIELDS) for line in lines)
    if has_only_fields and "data:" in body and body.endswith(("\n\n", "\r\n\r\n")):
        return _from_events(body, answer)
    objects = [_json(line) for line in lines]
    if objects and all(isinstance(each, dict) for each in objects):
        found = _from_stream(objects, answer, has_ended=False)
        if "json" in kind or answer is not None or "output" in found or len(objects) > 1:
            return found
    if "json" in kind:
        return {"error": f"The reply is not valid JSON: {_shown(body)}"}
    if kind == "text/html":
        return {"error": f"The reply is a web page, not an answer: {_shown(body)}"}
    if answer is not None:
        return {"error": f'The reply is no JSON, and so has no "{answer}": {_shown(body)}'}
    return {"output": body} if body else {"error": "The reply is empty."}


def _from_document(document: Json, answer: str | None) -> Message:
    if answer is None and not isinstance(document, dict):
        return {"output": document}
    beside = _beside(document)
    output = _at(document, answer or _DEFAULT_ANSWER)
    # As from a command, an error wins over an output, which may be a placeholder beside it.
    if answer != "." and (error := _error_in(document)):
        return beside | {"error": error}
    if output is _MISSING:
        return beside | _no_answer([document], answer)
    return beside | {"output": output}


def _from_events(body: str, answer: str | None) -> Message:
    by_name: dict[str, list[str]] = defaultdict(list)
    objects = []
    has_ended = False
    for name, data in _events(body):
        value = _json(data)
        if name == "error":
            return {"error": _error_in(value) or data or "The stream ended in an error."}
        if data.strip() == _END:
            has_ended = True
        elif name != "ping":
            by_name[name].append(data)
            objects += [value] if isinstance(value, dict) else []
    if not by_name:
        return {"error": "The stream ended with nothing in it."}
    # Other names carry other things, such as the sources or the word that the stream is over.
    texts = by_name.get("message") or max(by_name.values(), key=len)
    values = [_json(text) for text in texts]
    found = _from_stream(objects, answer, has_ended=has_ended)
    is_text = answer is None and not all(isinstance(value, dict) for value in values)
    if not is_text or "output" in found or any(map(_error_in, objects)):
        return found
    return {"output": "".join(values if all(isinstance(v, str) for v in values) else texts)}


def _events(body: str) -> Iterator[tuple[str, str]]:
    """The name and the data of each server-sent event."""
    name, data = "", []
    for line in (*_LINE_END.split(body), ""):
        key, _, value = line.partition(":")
        if key == "data":
            data.append(value.removeprefix(" "))
        elif key == "event":
            name = value.strip()
        elif not line:
            if data or name == "error":
                yield name or "message", "\n".join(data)
            name, data = "", []


def _from_stream(objects: list[Message], answer: str | None, *, has_ended: bool) -> Message:
    beside = {key: value for each in objects for key, value in _beside(each).items()}
    if error := next(filter(None, map(_error_in, objects)), None):
        return beside | {"error": error}
    chat = _ChatStream()
    for each in objects:
        chat.take(each)
    if chat.awaits_its_end and not (chat.has_ended or has_ended):
        return beside | {"error": "The stream broke off before its end."}
    pieces = [_at(each, answer or _DEFAULT_ANSWER) for each in objects]
    pieces = [piece for piece in pieces if piece is not _MISSING and piece is not None]
    if len(pieces) == 1:
        return beside | {"output": pieces[0]}
    if pieces and all(isinstance(piece, str) for piece in pieces):
        return beside | {"output": "".join(pieces)}
    if pieces:
        return beside | {"error": "The stream has several answers that are no text to join."}
    if chat.texts or chat.calls:
        return chat.message() | beside
    return beside | _no_answer(objects, answer)


@dataclass
class _ChatStream:
    """A model's reply in pieces, as OpenAI, Anthropic or Ollama stream it, less its thoughts."""

    texts: list[str] = field(default_factory=list)
    calls: list[Message] = field(default_factory=list)
    awaits_its_end: bool = False
    has_ended: bool = False
    _calls_by_index: dict[int, Message] = field(default_factory=dict)

    def take(self, event: Message) -> None:
        match event:
            case {"choices": [dict(choice), *_]} if not choice.get("index"):
                self._take_choice(choice)
            case {"type": "message_start" | "response.created"}:
                self.awaits_its_end, self.has_ended = True, False
            case {"type": "message_stop" | "response.completed"}:
                self.has_ended = True
            case {"type": "content_block_delta", "delta": {"text": str(text)}} | {
                "type": "response.output_text.delta",
                "delta": str(text),
            }:
                self.texts.append(text)
            case {"index": int(index), "content_block": {"type": "tool_use"} as block}:
                self._add_to_call(index, block.get("id"), block.get("name"), "")
            case {"index": int(index), "delta": {"partial_json": str(piece)}}:
                if index in self._calls_by_index:
                    self._add_to_call(index, None, None, piece)
            case {"type": "response.output_item.done", "item": {"type": "function_call"} as item}:
                self._add_to_call(0, item.get("call_id"), item.get("name"), item.get("arguments"))
            case {"done": bool(done), "message": {"content": str(text)}} | {
                "done": bool(done),
                "response": str(text),
            }:
                self.texts.append(text)
                self.awaits_its_end, self.has_ended = True, done

    def message(self) -> Message:
        """An agent's calls on the way to its answer are its trace. With no text they are all."""
        text = "".join(self.texts)
        calling = {"role": "assistant", "content": None, "tool_calls": self.calls}
        if not self.calls:
            return {"output": text}
        return {"output": text, "trace": [calling]} if text.strip() else {"output": calling}

    def _take_choice(self, choice: Message) -> None:
        self.awaits_its_end |= "finish_reason" in choice
        self.has_ended |= bool(choice.get("finish_reason"))
        match choice:
            case {"delta": {"content": str(text)}} | {"text": str(text)}:
                self.texts.append(text)
        match choice:
            case {"delta": {"tool_calls": list(calls)}}:
                for call in calls:
                    match call:
                        case {"index": int(index), "function": dict(function)}:
                            name, piece = function.get("name"), function.get("arguments")
                            self._add_to_call(index, call.get("id"), name, piece)

    def _add_to_call(self, index: int, call_id: Json, name: Json, arguments: Json) -> None:
        call = self._calls_by_index.get(index)
        if call is None or (call_id and call_id != call["id"]):
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
            self.calls.append(call)
            self._calls_by_index[index] = call
        call["function"]["arguments"] += as_text(arguments or "")


def _beside(document: Json) -> Message:
    if not isinstance(document, dict):
        return {}
    usages = [_at(document, path) for path in ("message.usage", "response.usage", "usage")]
    tokens = {
        ours: usage[theirs]
        for usage in usages
        if isinstance(usage, dict)
        for theirs, ours in _USAGE.items()
        if usage.get(theirs) is not None
    }
    return tokens | {key: document[key] for key in _BESIDE_THE_ANSWER if key in document}


def _error_in(document: Json) -> Json:
    match document:
        case {"error": {"message": str(message)}} | {"type": "error", "message": str(message)}:
            return message or document
        case {"type": "response.failed" | "response.incomplete" as outcome}:
            return f"The stream ended with {outcome}."
        case {"error": error}:
            return error
    return None


def _no_answer(documents: list[Json], answer: str | None) -> Message:
    keys = dict.fromkeys(key for each in documents if isinstance(each, dict) for key in each)
    has = (
        f"Its keys are {listed([shorten(key, 40) for key in keys], 10)}."
        if keys
        else "It has no keys."
    )
    return {
        "error": f'The reply has no "{answer or _DEFAULT_ANSWER}". {has} '
        "Give the path to the output as `answer` under [app]."
    }


def _at(document: Json, path: str) -> Json:
    try:
        return follow(document, path)
    except LookupError:
        return _MISSING


def _json(text: str) -> Json:
    try:
        return parse_json(text)
    except ValueError:
        return _MISSING


def _shown(body: str) -> str:
    return shorten(on_one_line(redact(body)[:2000]), 200) or "it is empty."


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
    """One attempt. A fault that waiting may fix is raised as a `ModelError`."""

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
                    "Finished calls are kept: resume the run once that is fixed."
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
