"""One attempt at a chat request over HTTP, in any dialect."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from ssl import SSLCertVerificationError, SSLContext

import httpx2

from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.core.http import ACCEPT_GZIP, UnreadableReply, aread_body, cause_of
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.models.chat import ChatReply, ChatRequest, ModelError, Usage
from llmobs_tui.engine.models.dialects import Tokens, dialect_of
from llmobs_tui.engine.models.endpoint import CommandKey, find_pricer, resolve_endpoint
from llmobs_tui.engine.models.messages import rough_tokens
from llmobs_tui.engine.models.refusals import (
    KeyExpired,
    KeyRefused,
    Unreachable,
    refusal,
    servers_words,
)

_CONNECT_TIMEOUT_S = 10
# The guess at an unread reply, until one has been read.
_USUAL_OUTPUT_TOKENS = 1000
_OTHER_SHAPE = (LookupError, TypeError, AttributeError)


class Clients:
    """A client for each call in flight: httpx's own pool slows down badly when shared."""

    def __init__(self, headers: dict[str, str], tls: SSLContext, *, is_loopback: bool) -> None:
        self._headers = {"content-type": "application/json"} | ACCEPT_GZIP | headers
        self._tls = tls
        self._is_loopback = is_loopback
        self._idle: list[httpx2.AsyncClient] = []

    @contextmanager
    def borrow(self) -> Iterator[httpx2.AsyncClient]:
        """Only connecting is timed. Raises `ModelError`."""
        client = self._idle.pop() if self._idle else self._new_client()
        try:
            yield client
        finally:
            self._idle.append(client)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _new_client(self) -> httpx2.AsyncClient:
        try:
            return httpx2.AsyncClient(
                headers=self._headers,
                timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_S),
                verify=self._tls,
                trust_env=not self._is_loopback,  # a proxy cannot reach our loopback
            )
        except (ImportError, ValueError, OSError, httpx2.InvalidURL) as error:
            message = f"The environment's proxy setting is unusable: {cause_of(error)}."
            raise ModelError(message, "access") from None


class HttpClient:
    def __init__(self, settings: ModelSettings, env: Mapping[str, str]) -> None:
        self._settings = settings
        self._endpoint = resolve_endpoint(settings, env)
        self._dialect = dialect_of(settings)
        self._pricer = find_pricer(settings, self._endpoint)
        self._key = CommandKey(settings.api_key_command, env) if settings.api_key_command else None
        self._clients = Clients(
            self._endpoint.headers, self._endpoint.tls, is_loopback=self._endpoint.is_loopback
        )
        self._most_output_tokens = 0

    @property
    def label(self) -> str:
        return self._settings.label

    async def prepare(self) -> None:
        if self._key is not None:
            await self._key.get()

    async def send(self, request: ChatRequest) -> ChatReply:
        if self._key is None:
            return await self._send(request, {})
        key = await self._key.get()
        try:
            return await self._send(request, self._dialect.key_header(key))
        except KeyRefused as error:
            self._key.discard(key)
            raise KeyExpired(error.message, "access") from None

    async def close(self) -> None:
        await self._clients.close()

    async def _send(self, request: ChatRequest, headers: dict[str, str]) -> ChatReply:
        name = {"model": self._settings.name} if self._settings.name else {}
        payload = name | self._dialect.body(request) | self._settings.params
        try:
            # httpx times each read, so a reply that trickles in would never time out.
            async with asyncio.timeout(self._settings.timeout_s):
                response, body = await self._post(json.dumps(payload), headers)
        except TimeoutError:
            message = (
                f"{self._endpoint.address} did not answer within `timeout_s` = "
                f"{self._settings.timeout_s:g} seconds. "
                "For a slow server, raise that or lower `concurrency`."
            )
            raise ModelError(message, "transient", usage=self._estimate(request)) from None
        except UnreadableReply as error:
            raise ModelError(error.message, usage=self._estimate(request)) from None
        if not response.is_success:
            raise refusal(self._endpoint, response.status_code, response.headers, body)
        return self._read(body)

    async def _post(self, text: str, headers: dict[str, str]) -> tuple[httpx2.Response, str]:
        url, address = self._endpoint.url, self._endpoint.address
        try:
            with self._clients.borrow() as client:
                async with client.stream("POST", url, content=text, headers=headers) as response:
                    return response, (await aread_body(response)).decode("utf-8-sig", "replace")
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise self._no_connection(error) from None
        except (httpx2.InvalidURL, UnicodeError) as error:
            message = f"{self._endpoint.address_setting} is unusable: {cause_of(error)}."
            raise ModelError(message, "access") from None
        except (httpx2.HTTPError, OSError) as error:
            message = f"The connection to {address} broke: {cause_of(error)}."
            raise ModelError(message, "transient") from None

    def _no_connection(self, error: Exception) -> ModelError:
        said = f"Cannot connect to {self._endpoint.address}: {cause_of(error)}."
        if _is_about_the_certificate(error):
            advice = (
                "If your company signs its own certificates, add its root certificate to the "
                "system's store, or name that file in SSL_CERT_FILE."
            )
            return ModelError(f"{said} {advice}", "access")
        return Unreachable(f"{said} Check {self._endpoint.address_setting}.", "transient")

    def _read(self, body: str) -> ChatReply:
        try:
            reply = parse_json(body)
        except ValueError:
            raise self._no_completion(None, body) from None
        if (status := _late_status(reply)) is not None:
            raise refusal(self._endpoint, status, {}, body)
        try:
            completion = self._dialect.completion(reply)
        except _OTHER_SHAPE:
            raise self._no_completion(reply, body) from None
        usage, fault = self._usage(reply), completion.fault
        if not (
            fault or completion.text.strip() or completion.tool_calls or completion.paused_turn
        ):
            fault = (
                "is empty. A reasoning model can spend its whole token limit on thinking: "
                f"raise `{self._dialect.token_limit}` in `params`"
            )
        if fault:
            message = f"The reply of {self.label} {fault}."
            raise ModelError(message, usage=usage, raw_reply=completion.text)
        return ChatReply(
            completion.text,
            usage,
            completion.thoughts,
            completion.tool_calls,
            completion.paused_turn,
        )

    def _no_completion(self, reply: Json, body: str) -> ModelError:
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
        self._most_output_tokens = max(self._most_output_tokens, tokens.output)
        return self._priced(tokens)

    def _estimate(self, request: ChatRequest) -> Usage:
        """A provider goes on with a call that we gave up on, and bills it."""
        output = self._most_output_tokens or _USUAL_OUTPUT_TOKENS
        return replace(self._priced(Tokens(rough_tokens(request), output)), is_estimate=True)

    def _priced(self, tokens: Tokens) -> Usage:
        return Usage(tokens.input, tokens.output, self._pricer(tokens) if self._pricer else None)


def _late_status(reply: Json) -> int | None:
    """A server that sends its status line early puts a later error in the body."""
    match reply:
        case {"error": {"code": int(status)}} if status >= 400 and not reply.get("choices"):
            return status
        case {"status": "failed", "error": {"code": "server_error"}}:
            return 500
        case {"status": "failed", "error": {"code": "rate_limit_exceeded"}}:
            return 429
    return None


def _is_about_the_certificate(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
