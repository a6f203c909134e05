"""Where Datadog is, the keys that open it, and one HTTP request to it."""

import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from math import inf

import httpx2

from llmobs_tui.engine.core.config.datadog import DatadogConfig
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.http import ACCEPT_GZIP, UnreadableReply, read_body, tls_context
from llmobs_tui.engine.core.redaction import protect
from llmobs_tui.engine.core.values import shorten
from llmobs_tui.engine.datadog.calls import CallFailed

_DEFAULT_SITE = "datadoghq.com"
_MCP_PATH = "/v1/mcp?toolsets=llmobs"
_KEY_NAMES = ("DD_API_KEY", "DD_APP_KEY")
# People also paste the address that their browser shows.
_SITE = re.compile(
    r"(?:https?://)?(?:app\.|api\.)?"
    r"(?P<site>(?:[a-z]{2}\d\.)?(?:datadoghq\.com|ddog-gov\.com)|datadoghq\.eu)(?:/.*)?"
)


def resolve_site(configured: str | None, env: Mapping[str, str]) -> str:
    """The configured site, else DD_SITE, else Datadog's default."""
    site = (env.get("DD_SITE") or _DEFAULT_SITE) if configured is None else configured
    if match := _SITE.fullmatch(site.strip().lower()):
        return match["site"]
    raise InputError(
        f"{shorten(site, 80)!r} is no Datadog site. Sites look like datadoghq.com, "
        "us5.datadoghq.com and datadoghq.eu."
    )


@dataclass(frozen=True)
class Connection:
    api_url: str
    mcp_url: str
    window: str
    env: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, settings: DatadogConfig, env: Mapping[str, str]) -> "Connection":
        env = dict(env)
        site = resolve_site(settings.site, env)
        if settings.site or env.get("DD_SITE"):
            env["DD_SITE"] = site  # so that pup talks to the same site
        for name in _KEY_NAMES:
            protect(env.get(name, ""))
        return cls(
            api_url=(settings.api_url or f"https://api.{site}").rstrip("/"),
            mcp_url=settings.mcp_url or f"https://mcp.{site}{_MCP_PATH}",
            window=settings.window,
            env=env,
        )

    @property
    def has_keys(self) -> bool:
        return all(self.env.get(name, "").strip() for name in _KEY_NAMES)

    def keys(self) -> tuple[str, str]:
        """The API key and the application key."""
        api_key, app_key = (self.env.get(name, "").strip() for name in _KEY_NAMES)
        if missing := [name for name in _KEY_NAMES if not self.env.get(name, "").strip()]:
            raise CallFailed(f"set {' and '.join(missing)}, in the environment or in env_file")
        if not re.fullmatch(r"[!-~]+", api_key + app_key):
            raise CallFailed("DD_API_KEY or DD_APP_KEY holds a character that no key has")
        return api_key, app_key


@cache
def exporter_version() -> str:
    return version("llmobs-tui")


@dataclass(frozen=True)
class HttpReply:
    status: int
    headers: Mapping[str, str]
    text: str
    fault: CallFailed | None  # why the body could not be read

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


def http_client(
    headers: Mapping[str, str],
    env: Mapping[str, str],
    timeout_s: float,
    *,
    socket_path: str | None = None,
    use_proxy: bool = True,
) -> httpx2.Client:
    """It follows no redirect, which would get the keys. Raises `CallFailed`."""
    usual = {"Content-Type": "application/json", "User-Agent": f"llmobs-tui/{exporter_version()}"}
    try:
        tls = tls_context(env)
        return httpx2.Client(
            headers={**usual, **ACCEPT_GZIP, **headers},
            timeout=timeout_s,
            verify=tls,
            trust_env=use_proxy,
            transport=httpx2.HTTPTransport(tls, uds=socket_path) if socket_path else None,
        )
    except (InputError, httpx2.InvalidURL, ImportError, ValueError) as error:
        cause = str(error).rstrip(".")
        raise CallFailed(f"the proxy or certificate settings are unusable ({cause})") from None


def exchange(
    client: httpx2.Client,
    method: str,
    url: str,
    *,
    server: str,
    query: Mapping[str, str] | None = None,
    content: bytes | None = None,
    body_within_s: float = inf,
) -> HttpReply:
    """Raises `CallFailed` when no status came. `server` names the other side in messages."""
    try:
        with client.stream(method, url, params=query, content=content) as response:
            assert isinstance(response.stream, httpx2.SyncByteStream)
            response.stream = _TimedStream(response.stream, body_within_s)
            try:
                text, fault = read_body(response).decode(errors="replace"), None
            except (httpx2.HTTPError, UnreadableReply) as error:
                text, fault = "", no_whole_answer(server, error)
            return HttpReply(response.status_code, response.headers, text, fault)
    except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
        message = f"{server} cannot be reached ({error}){certificate_advice(error)}"
        raise CallFailed(message, transient=True) from None
    except httpx2.HTTPError as error:
        raise no_whole_answer(server, error) from None
    except (httpx2.InvalidURL, ValueError) as error:
        raise CallFailed(f"the address of {server} is unusable ({error})") from None


def no_whole_answer(server: str, error: Exception) -> CallFailed:
    cause = str(error).rstrip(".") or type(error).__name__
    return CallFailed(
        f"{server} gave no whole answer ({cause})",
        transient=not isinstance(error, UnreadableReply),
        may_have_landed=True,
    )


def certificate_advice(error: BaseException) -> str:
    if "certificate" not in str(error).lower():
        return ""
    return ". Add your company's certificate to the system's store, or name it in SSL_CERT_FILE"


class _TimedStream(httpx2.SyncByteStream):
    """httpx times each read alone, so a reply that trickles would never end."""

    def __init__(self, stream: httpx2.SyncByteStream, seconds: float) -> None:
        self._stream, self._deadline = stream, time.monotonic() + seconds

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            yield chunk
            if time.monotonic() > self._deadline:
                raise httpx2.ReadTimeout("timed out")

    def close(self) -> None:
        self._stream.close()
