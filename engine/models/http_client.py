"""One attempt at a chat request over HTTP, in either dialect."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from ssl import SSLContext

import httpx

from llmobs_tui.engine.base.json_input import parse_json
from llmobs_tui.engine.base.limits import MAX_ROW_BYTES
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.config.models import ModelSettings
from llmobs_tui.engine.models.chat import ChatReply, ChatRequest, ModelError, Usage
from llmobs_tui.engine.models.dialects import DIALECTS
from llmobs_tui.engine.models.endpoint import Endpoint, find_pricer
from llmobs_tui.engine.models.refusals import Unreachable, refusal, servers_words

_CONNECT_TIMEOUT_S = 10
_OTHER_SHAPE = (LookupError, TypeError, AttributeError)


class HttpClient:
    def __init__(self, settings: ModelSettings, endpoint: Endpoint) -> None:
        self._settings = settings
        self._endpoint = endpoint
        self._dialect = DIALECTS[settings.provider]
        self._pricer = find_pricer(settings, endpoint)
        self._idle: list[httpx.AsyncClient] = []

    @property
    def label(self) -> str:
        return self._settings.label

    async def send(self, request: ChatRequest) -> ChatReply:
        name = {"model": self._settings.name} if self._settings.name else {}
        response, body = await self._post(
            name | self._dialect.body(request) | self._settings.params
        )
        if not response.is_success:
            raise refusal(self._endpoint, response.status_code, response.headers, body)
        return self._read(body)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def _post(self, payload: Json) -> tuple[httpx.Response, str]:
        address, timeout_s = self._endpoint.address, self._settings.timeout_s
        try:
            # httpx times each read, so a reply that trickles in would never time out.
            async with asyncio.timeout(timeout_s):
                with self._borrow() as client:
                    return await self._exchange(client, json.dumps(payload))
        except TimeoutError:
            message = (
                f"{address} did not answer within `timeout_s` = {timeout_s:g} seconds. "
                "For a slow server, raise that or lower `concurrency`."
            )
            raise ModelError(message, "transient") from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            message = f"Cannot connect to {address}: {_cause(error)}. Check `base_url`."
            raise Unreachable(message, "transient") from None
        except (httpx.InvalidURL, UnicodeError) as error:
            raise ModelError(f"`base_url` is unusable: {_cause(error)}.", "access") from None
        except (httpx.HTTPError, OSError) as error:
            message = f"The connection to {address} broke: {_cause(error)}."
            raise ModelError(message, "transient") from None

    async def _exchange(self, client: httpx.AsyncClient, text: str) -> tuple[httpx.Response, str]:
        body = bytearray()
        async with client.stream("POST", self._endpoint.url, content=text) as response:
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > MAX_ROW_BYTES:
                    raise ModelError(f"The reply is over the limit of {MAX_ROW_BYTES / 1e6:g} MB.")
        return response, body.decode("utf-8-sig", "replace")

    @contextmanager
    def _borrow(self) -> Iterator[httpx.AsyncClient]:
        """A client for each call in flight: httpx's own pool slows down badly when shared."""
        client = self._idle.pop() if self._idle else self._new_client()
        try:
            yield client
        finally:
            self._idle.append(client)

    def _new_client(self) -> httpx.AsyncClient:
        try:
            return httpx.AsyncClient(
                headers={"content-type": "application/json"} | self._endpoint.headers,
                timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
                verify=self._tls,
                trust_env=not self._endpoint.is_loopback,  # a proxy cannot reach our loopback
            )
        except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
            message = (
                f"The environment's proxy or certificate setting is unusable: {_cause(error)}."
            )
            raise ModelError(message, "access") from None

    @cached_property
    def _tls(self) -> SSLContext:
        """Shared, and left empty for plain HTTP, because loading certificates is slow."""
        return httpx.create_ssl_context(verify=self._endpoint.url.startswith("https"))

    def _read(self, body: str) -> ChatReply:
        reply = None
        try:
            reply = parse_json(body)
            completion = self._dialect.completion(reply)
        except (ValueError, *_OTHER_SHAPE):
            raise self._no_completion(reply, body) from None
        usage = self._usage(reply)
        if completion.fault:
            message = f"The reply of {self.label} {completion.fault}."
            raise ModelError(message, usage=usage, raw_reply=completion.text)
        return ChatReply(completion.text, usage)

    def _no_completion(self, reply: Json, body: str) -> ModelError:
        # Gateways that send their status line early put a later error in the body.
        match reply:
            case {"error": {"code": int(status)}} if status >= 400:
                return refusal(self._endpoint, status, {}, body)
        message = (
            f"{self._endpoint.address} sent no chat reply in the format of "
            f'provider = "{self._settings.provider}", but: {servers_words(body)}'
        )
        return ModelError(message, "transient", usage=self._usage(reply))

    def _usage(self, reply: Json) -> Usage:
        try:
            tokens = self._dialect.tokens(reply["usage"])
        except _OTHER_SHAPE:
            return Usage()
        return Usage(tokens.input, tokens.output, self._pricer(tokens) if self._pricer else None)


def _cause(error: Exception) -> str:
    return redact(str(error)).rstrip(".") or type(error).__name__
