"""One attempt at a chat request, through the provider's SDK, and what a failure of it means.

The SDKs take about a second to import, so each is imported when a role first needs it.
"""

import asyncio
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from ssl import SSLCertVerificationError, SSLError
from typing import Any

import httpx2

from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.core.http import (
    ACCEPT_GZIP,
    CONNECT_TIMEOUT_S,
    UnreadableReply,
    aread_body,
    cause_of,
    error_text,
)
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.redaction import protect
from llmobs_tui.engine.core.values import Json, storable
from llmobs_tui.engine.models.chat import (
    ChatReply,
    ChatRequest,
    CutOff,
    KeyExpired,
    KeyRefused,
    ModelError,
    Quote,
    Unreachable,
    Usage,
    rough_tokens,
)
from llmobs_tui.engine.models.dialects import Tokens, dialect_of
from llmobs_tui.engine.models.endpoint import CommandKey, Endpoint, resolve_endpoint
from llmobs_tui.engine.models.pricing import find_pricer, tier_asked_for
from llmobs_tui.engine.models.refusals import late_status, refusal

# The estimate for an unread reply, until one has been read.
_USUAL_OUTPUT_TOKENS = 1000
_OTHER_SHAPE = (LookupError, TypeError, AttributeError)
_AZURE_VERSIONS = {"/chat/completions": "2024-10-21", "/responses": "2025-04-01-preview"}
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# A reply with no limit is taken to be this long at most, thinking included.
_MOST_OUTPUT_TOKENS = 32_000
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class SdkClient:
    """Bodies go both ways as plain JSON: `params` and compatible servers fit no SDK's types."""

    def __init__(self, settings: ModelSettings, env: Mapping[str, str]) -> None:
        self.label = settings.label
        self._settings = settings
        self._env = env
        self._endpoint = resolve_endpoint(settings, env)
        self._dialect = dialect_of(settings)
        self._pricer = find_pricer(settings, self._endpoint.address)
        self._key = CommandKey(settings.api_key_command, env) if settings.api_key_command else None
        self._sdk: Any = None
        self._omitted: dict[str, object] = {}
        self._opening = asyncio.Lock()
        self._most_output_tokens = 0
        self._tier = tier_asked_for(settings)  # and then that of the last reply
        self._tokens_guessed = self._tokens_read = 0  # over the prompts so far

    async def prepare(self) -> None:
        async with self._opening:
            if self._sdk is None:
                try:
                    self._sdk = await asyncio.to_thread(self._open_sdk)
                except (httpx2.InvalidURL, UnicodeError) as error:
                    raise _bad_address(self._endpoint, error) from None
        if self._key is not None:
            await self._key.get()

    def quote(self, request: ChatRequest) -> Quote:
        if self._pricer is None:
            return Quote()
        guess, longest = rough_tokens(request), self._most_output_tokens
        likely = guess * self._tokens_read // self._tokens_guessed if self._tokens_read else guess
        limits = filter(None, map(self._settings.params.get, _TOKEN_LIMITS))
        limit = next((n for n in limits if isinstance(n, int)), _MOST_OUTPUT_TOKENS)
        # No token is shorter than a byte.
        most = Tokens(4 * max(guess, likely), max(limit, longest), tier=self._tier)
        return Quote(self._pricer(Tokens(likely, longest, tier=self._tier)), self._pricer(most))

    async def send(self, request: ChatRequest) -> ChatReply:
        if self._key is None:
            return await self._send(request, self._endpoint.key)
        key = await self._key.get()
        try:
            return await self._send(request, key)
        except KeyRefused as error:
            self._key.discard(key)
            raise KeyExpired(error.message, "access") from None

    async def close(self) -> None:
        if self._sdk is not None:
            await self._sdk.close()

    def _open_sdk(self) -> Any:
        """A client that holds no key: each request brings its own.

        Whatever an SDK is not given it takes from the environment, and sends to any address.
        An empty key and an omitted header tell it that there is none. The endpoint has those of
        the environment's headers that are meant for its server.
        """
        settings, endpoint, env = self._settings, self._endpoint, self._env
        sdk = import_module(settings.sdk)
        # Each line of this variable is a header.
        lines = os.environ.get(f"{settings.sdk.upper()}_CUSTOM_HEADERS", "").split("\n")
        names = {line.partition(":")[0].strip().lower() for line in lines if ":" in line}
        names |= {"authorization", "openai-organization", "openai-project"}
        self._omitted = dict.fromkeys(names - {"content-type", "anthropic-version"}, sdk.omit)
        options = {
            "base_url": endpoint.base_url,
            "default_query": settings.query,
            "http_client": _http_client(endpoint),
            "timeout": httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S),
            "max_retries": 0,  # the meter must see each attempt
        }
        if settings.sdk == "openai":
            options |= {"api_key": "", "admin_api_key": ""}
            if settings.provider == "openai":
                return sdk.AsyncOpenAI(**options)
            usual = _AZURE_VERSIONS[self._dialect.route]
            version = settings.query.get("api-version") or env.get("OPENAI_API_VERSION") or usual
            return sdk.AsyncAzureOpenAI(api_version=version, **options)
        options["open_telemetry"] = False
        if settings.provider == "anthropic":
            return sdk.AsyncAnthropic(api_key="", **options)
        if settings.provider == "vertex":
            credentials = _google_login(endpoint, env) if endpoint.uses_cloud_credentials else None
            return sdk.AsyncAnthropicVertex(
                region=endpoint.region,
                project_id=endpoint.project,
                credentials=credentials,
                **options,
            )
        # Its constructor refuses these beside a key, even one that it found in the environment.
        client = sdk.AsyncAnthropicBedrock(aws_region=endpoint.region, api_key="", **options)
        client.aws_access_key = env.get("AWS_ACCESS_KEY_ID") or None
        client.aws_secret_key = env.get("AWS_SECRET_ACCESS_KEY") or None
        client.aws_session_token = env.get("AWS_SESSION_TOKEN") or None
        client.aws_profile = None if client.aws_access_key else env.get("AWS_PROFILE") or None
        return client

    async def _send(self, request: ChatRequest, key: str) -> ChatReply:
        name = {"model": self._settings.name} if self._settings.name else {}
        payload = name | _with_params(self._dialect.body(request), self._settings.params)
        if self._settings.provider == "bedrock":
            self._sdk.api_key = (
                key.removeprefix("Bearer ") or None
            )  # with None, it signs the request
        try:
            # httpx times each read, so a reply that trickles in would never time out.
            async with asyncio.timeout(self._settings.timeout_s):
                response = await self._sdk.post(
                    self._dialect.route,
                    cast_to=httpx2.Response,
                    # The SDKs cannot encode half of a surrogate pair.
                    body=json.loads(storable(json.dumps(payload, ensure_ascii=False))),
                    options={
                        "headers": self._omitted | ACCEPT_GZIP | self._endpoint.headers_with(key)
                    },
                )
        except TimeoutError:
            message = (
                f"{self._endpoint.address} did not answer within `timeout_s` = "
                f"{self._settings.timeout_s:g} seconds. "
                "For a slow server, raise that or lower `concurrency`."
            )
            raise ModelError(message, "transient", usage=self._estimate(request)) from None
        except Exception as error:  # the SDKs and the clouds' libraries share no base class
            if (failure := self._failure(error, request)) is None:
                raise
            raise failure from None
        return self._read(_text_of(response), request)

    def _failure(self, error: Exception, request: ChatRequest) -> ModelError | None:
        endpoint = self._endpoint
        if isinstance(response := getattr(error, "response", None), httpx2.Response):
            if response.status_code in (401, 403):  # these may echo a token that the SDK fetched
                for name in ("authorization", "x-amz-security-token"):
                    protect(response.request.headers.get(name, ""))
            return self._refusal(response.status_code, response.headers, _text_of(response))
        if cause := _cause(error, UnreadableReply):
            return ModelError(str(cause), usage=self._estimate(request))
        if cause := _cause(error, httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError):
            said = f"Cannot connect to {endpoint.address}: {cause_of(cause)}."
            if _cause(error, SSLCertVerificationError):
                advice = (
                    "If your company signs its own certificates, add its root certificate to the "
                    "system's store, or name that file in SSL_CERT_FILE."
                )
                return ModelError(f"{said} {advice}", "access")
            return Unreachable(f"{said} Check {endpoint.address_setting}.", "transient")
        if cause := _cause(error, httpx2.InvalidURL, UnicodeError):
            return _bad_address(endpoint, cause)
        if endpoint.uses_cloud_credentials and not _cause(error, httpx2.HTTPError, SSLError):
            return _no_credentials(endpoint, error)
        if cause := _cause(error, httpx2.HTTPError, OSError):
            message = f"The connection to {endpoint.address} broke: {cause_of(cause)}."
            return ModelError(message, "transient")
        return None

    def _refusal(self, status: int, headers: Mapping[str, str], body: str) -> ModelError:
        untried = () if self._tokens_guessed else self._settings.params
        return refusal(self._endpoint, untried, status, headers, body)

    def _read(self, body: str, request: ChatRequest) -> ChatReply:
        document = None
        try:
            document = parse_json(body)
            if (status := late_status(document)) is not None:
                raise self._refusal(status, {}, body)
            reply = self._dialect.read(document)
        except (ValueError, *_OTHER_SHAPE):
            message = (
                f"{self._endpoint.address} sent no chat reply in the format of "
                f'provider = "{self._settings.provider}", but: {error_text(body)}'
            )
            raise ModelError(message, "transient", usage=self._usage(document, request)) from None
        usage, fault = self._usage(document, request), reply.fault
        if not (fault or reply.text.strip() or reply.tool_calls or reply.paused_turn):
            fault = (
                "is empty. A reasoning model can spend its whole token limit on thinking: "
                f"raise `{self._dialect.token_limit}` in `params`"
            )
        if fault:
            message = f"The reply of {self.label} {fault}."
            kind = CutOff if fault.startswith("was cut off") else ModelError
            raise kind(message, usage=usage, raw_reply=reply.text)
        return replace(reply, usage=usage)

    def _usage(self, document: Json, request: ChatRequest) -> Usage:
        try:
            tokens = self._dialect.tokens(document["usage"])
        except _OTHER_SHAPE:
            return Usage()
        self._most_output_tokens = max(self._most_output_tokens, tokens.output)
        self._tokens_guessed += rough_tokens(request)
        self._tokens_read += tokens.input
        # A project's own settings may choose the tier, and a busy provider may lower it.
        self._tier = str(document.get("service_tier") or tokens.tier or self._tier)
        return self._priced(tokens)

    def _estimate(self, request: ChatRequest) -> Usage:
        """A provider finishes a call that we gave up on, and bills it."""
        output = self._most_output_tokens or _USUAL_OUTPUT_TOKENS
        return replace(self._priced(Tokens(rough_tokens(request), output)), is_estimate=True)

    def _priced(self, tokens: Tokens) -> Usage:
        usd = self._pricer(replace(tokens, tier=self._tier)) if self._pricer else None
        return Usage(tokens.input, tokens.output, usd)


def _with_params(body: dict[str, Json], params: dict[str, Json]) -> dict[str, Json]:
    """Tools in `params` join the request's, and replace those of the same name."""

    def name(tool: Json) -> Json:
        return tool.get("function", tool).get("name") if isinstance(tool, dict) else None

    if not (body.get("tools") and isinstance(given := params.get("tools"), list)):
        return body | params
    others = [tool for tool in body["tools"] if name(tool) not in map(name, given)]
    return body | params | {"tools": [*others, *given]}


def _http_client(endpoint: Endpoint) -> httpx2.AsyncClient:
    try:
        return httpx2.AsyncClient(
            verify=endpoint.tls,
            trust_env=not endpoint.is_loopback,  # a proxy cannot reach our loopback
            follow_redirects=False,  # the key would go along
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            event_hooks={"response": [_read_within_limit]},
        )
    except (ImportError, ValueError, OSError, httpx2.InvalidURL) as error:
        message = f"The environment's proxy setting is unusable: {cause_of(error)}."
        raise ModelError(message, "access") from None


async def _read_within_limit(response: httpx2.Response) -> None:
    """Before the SDK reads the body, which it would do whatever its size."""
    packed = httpx2.Response(200, headers=response.headers, stream=response.stream)
    response.stream = httpx2.ByteStream(await aread_body(packed))
    response.headers.pop("content-encoding", None)


def _google_login(endpoint: Endpoint, env: Mapping[str, str]) -> Any:
    """Done here so that the `env_file` counts, and the first calls share one token."""
    auth = import_module("google.auth")
    try:
        if file := env.get("GOOGLE_APPLICATION_CREDENTIALS"):
            credentials, _ = auth.load_credentials_from_file(file, scopes=_GOOGLE_SCOPES)
        else:
            credentials, _ = auth.default(scopes=_GOOGLE_SCOPES)
        credentials.refresh(import_module("google.auth.transport.requests").Request())
    except (auth.exceptions.GoogleAuthError, ValueError, OSError) as error:
        raise _no_credentials(endpoint, error) from None
    protect(credentials.token)
    return credentials


def _bad_address(endpoint: Endpoint, error: Exception) -> ModelError:
    return ModelError(f"{endpoint.address_setting} is unusable: {cause_of(error)}.", "access")


def _no_credentials(endpoint: Endpoint, error: Exception) -> ModelError:
    message = f"No credentials for {endpoint.address}: {cause_of(error)}. {endpoint.key_advice}"
    return KeyRefused(message, "access")


def _cause(error: BaseException | None, *kinds: type[Exception]) -> Exception | None:
    """The first error of one of these kinds in the chain that led to this one."""
    while error is not None:
        if isinstance(error, kinds):
            return error
        error = error.__cause__ or error.__context__
    return None


def _text_of(response: httpx2.Response) -> str:
    return response.content.decode("utf-8-sig", "replace")
