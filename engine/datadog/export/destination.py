"""Where requests go: an Agent's proxy, or a site. Everything is checked before anything is sent."""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import SplitResult, unquote, urlsplit

import httpx

from llmobs_tui.engine.core.config.experiment import Destination
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.http import is_loopback
from llmobs_tui.engine.core.redaction import protect
from llmobs_tui.engine.datadog.calls import (
    CallFailed,
    Success,
    error_text,
    exchange,
    http_client,
    resolve_site,
)
from llmobs_tui.engine.datadog.export.batches import SPANS, ExportKind

TIMEOUT_S = 5.0

_LONGEST_TIMEOUT_S = 3600
_AGENT_FORMS = "http://localhost:8126, https://HOST or unix:///path/to.sock"
_HEADER_VALUE = re.compile(r"[!-~]+")


def resolve_destination(given: Destination, env: Mapping[str, str]) -> Destination:
    """A checked destination with a name and exactly one route. Raises `InputError`."""
    if given.agent_url is not None and (given.site is not None or given.base_url is not None):
        raise InputError("A destination is either an Agent's URL or a site, not both.")
    agent_url = given.agent_url
    if agent_url is None and given.site is None and given.base_url is None:
        agent_url = _agent_from(env)
    if agent_url is not None:
        url = _checked_url(agent_url, "The Agent's URL", ("http", "https", "unix"), _AGENT_FORMS)
        return Destination(name=given.name or url, agent_url=url)
    site = resolve_site(given.site, env)
    base_url = given.base_url or env.get("DD_LLMOBS_OVERRIDE_ORIGIN")
    base_url = _checked_base_url(base_url) if base_url else None
    direct = Destination(
        name=given.name or base_url or site,
        site=site,
        api_key_env=given.api_key_env,
        base_url=base_url,
    )
    _read_api_key(direct, env)
    return direct


def resolve_destinations(given: Sequence[Destination], env: Mapping[str, str]) -> list[Destination]:
    """With none given, the one that the DD_* variables describe."""
    found = [resolve_destination(each, env) for each in given or [Destination()]]
    names = [each.name for each in found]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"The destination {twice} is given twice. If both are meant, name them.")
    return found


def _read_api_key(destination: Destination, env: Mapping[str, str]) -> str:
    """The key for a site, masked from here on."""
    key = env.get(destination.api_key_env, "").strip()
    if not key:
        raise InputError(
            f"Sending to {destination.site} needs an API key: set {destination.api_key_env}."
        )
    protect(key)
    if not _HEADER_VALUE.fullmatch(key):
        raise InputError(
            f"The key in {destination.api_key_env} holds a space or a character that no key has."
        )
    return key


def _agent_from(env: Mapping[str, str]) -> str | None:
    """None stands for the direct route."""
    if env.get("DD_LLMOBS_AGENTLESS_ENABLED", "").strip().lower() in ("1", "true"):
        return None
    if url := env.get("DD_TRACE_AGENT_URL"):
        return url
    if host := env.get("DD_AGENT_HOST"):
        host = f"[{host}]" if host.count(":") > 1 and not host.startswith("[") else host
        return f"http://{host}:{env.get('DD_TRACE_AGENT_PORT') or 8126}"
    if env.get("DD_SITE"):
        return None
    raise InputError(
        "No destination is given. Name an Agent (--agent-url, agent_url or DD_TRACE_AGENT_URL) "
        "or a site (--site, site or DD_SITE)."
    )


def _checked_base_url(text: str) -> str:
    url = _checked_url(text, "The base URL", ("http", "https"), "https://HOST")
    if urlsplit(url).scheme == "http" and not is_loopback(urlsplit(url).hostname or ""):
        raise InputError(f"{url} would get the API key unencrypted. Use https.")
    return url


def _checked_url(text: str, what: str, schemes: tuple[str, ...], forms: str) -> str:
    url = text.strip().rstrip("/")
    try:
        fault = _url_problem(url, urlsplit(url), schemes)
    except ValueError:
        fault = "has a bad host or port"
    if fault:
        # The URL itself is not quoted: a password or a token may be part of it.
        raise InputError(f"{what} {fault}. Write it like {forms}.")
    return url


def _url_problem(url: str, parts: SplitResult, schemes: tuple[str, ...]) -> str | None:
    if parts.scheme not in schemes:
        return f"must start with {' or '.join(f'{scheme}://' for scheme in schemes)}"
    if "?" in url or "#" in url or "@" in parts.netloc:
        return "may not have a query, a fragment or a user name"
    if parts.scheme == "unix":
        return None if parts.path.startswith("/") and not parts.netloc else "needs an absolute path"
    if not parts.hostname or parts.port == 0:
        return "needs a host and a usable port"
    parts.hostname.encode("idna")  # raises for an empty or overlong label
    return None if _HEADER_VALUE.fullmatch(url) else "may hold only ASCII, and no spaces"


def checked_timeout(seconds: float) -> float:
    if not 0 < seconds <= _LONGEST_TIMEOUT_S:
        raise InputError(f"The timeout must be above 0 and at most {_LONGEST_TIMEOUT_S} seconds.")
    return seconds


def url_of(destination: Destination, kind: ExportKind) -> str:
    if destination.agent_url:
        return f"{destination.agent_url}/evp_proxy/v2{kind.path}"
    return (destination.base_url or f"https://{kind.subdomain}.{destination.site}") + kind.path


class Route:
    """The URL and headers of a destination, for one kind of row.

    Raises `InputError` for a missing key, and for a proxy or certificate that cannot be used.
    """

    def __init__(
        self, destination: Destination, kind: ExportKind, env: Mapping[str, str], timeout_s: float
    ) -> None:
        self.name, self.kind = destination.name or "", kind
        self._env, self._timeout_s = env, timeout_s
        self._url, self._socket_path = url_of(destination, kind), None
        if destination.agent_url:
            self._headers = {"X-Datadog-EVP-Subdomain": kind.subdomain}
            if (agent := urlsplit(destination.agent_url)).scheme == "unix":
                self._socket_path = unquote(agent.path)
                self._url = url_of(Destination(agent_url="http://localhost"), kind)
        else:
            self._headers = {"DD-API-KEY": _read_api_key(destination, env)}
        try:
            self.open().close()
        except CallFailed as failure:
            raise InputError(f"Nothing can go to {self.name}: {failure.message}.") from None

    def open(self) -> httpx.Client:
        # Plain http is for a local Agent, which a company's proxy could not reach.
        parts = urlsplit(self._url)
        return http_client(
            self._headers,
            self._env,
            self._timeout_s,
            socket_path=self._socket_path,
            use_proxy=parts.scheme == "https" and not is_loopback(parts.hostname or ""),
        )

    def post(self, client: httpx.Client, body: bytes) -> Success[None]:
        """The status decides, even if the reply's body cannot be read. Raises `CallFailed`."""
        response, reply = exchange(
            client,
            "POST",
            self._url,
            "the destination",
            content=body,
            body_within_s=self._timeout_s,
        )
        status, text = response.status_code, reply if isinstance(reply, str) else ""
        if response.is_success:
            return Success(None, status, text)
        raise CallFailed.for_status(status, error_text(status, text), response.headers, text)


def try_destination(destination: Destination, env: Mapping[str, str]) -> str | None:
    """Why it cannot be used, if so. An empty batch tries the address and the key."""
    route = Route(destination, SPANS, env, TIMEOUT_S)
    try:
        with route.open() as client:
            route.post(client, b"[]")
    except CallFailed as failure:
        # The intake may refuse an empty batch with a 400.
        return None if failure.status_code == 400 else failure.message
    return None
