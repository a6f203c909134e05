"""One POST to one destination, on a connection that is kept for the next.

This uses `http.client`: a request holds only 50 spans, and httpx spends more time on a request
than checking and encoding its spans takes.
"""

import base64
import select
import socket
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import unquote, urlsplit

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.http import is_loopback
from llmobs_tui.engine.base.limits import MAX_ROW_BYTES
from llmobs_tui.engine.base.redaction import protect
from llmobs_tui.engine.config.datadog import Destination
from llmobs_tui.engine.datadog.export.batches import Kind
from llmobs_tui.engine.datadog.export.destination import read_api_key
from llmobs_tui.engine.datadog.export.stamp import exporter_version

TIMEOUT_S = 5.0
LONGEST_TIMEOUT_S = 3600

_KEPT_BYTES = 65_536


@dataclass(frozen=True, slots=True)
class Reply:
    status: int | None  # None: a network error, which `text` names
    text: str
    headers: Mapping[str, str]


def checked_timeout(seconds: float) -> float:
    if not 0 < seconds <= LONGEST_TIMEOUT_S:
        raise InputError(f"The timeout must be above 0 and at most {LONGEST_TIMEOUT_S} seconds.")
    return seconds


def url_of(destination: Destination, kind: Kind) -> str:
    return "".join(_base_and_path(destination, kind))


def _base_and_path(destination: Destination, kind: Kind) -> tuple[str, str]:
    if destination.agent_url:
        return destination.agent_url, f"/evp_proxy/v2{kind.path}"
    return destination.base_url or f"https://{kind.subdomain}.{destination.site}", kind.path


class Route:
    """The way to a destination for one kind of row. Raises `InputError` for a missing key."""

    def __init__(
        self, destination: Destination, kind: Kind, env: Mapping[str, str], timeout_s: float
    ) -> None:
        self.name = destination.name or ""
        self.timeout_s = timeout_s
        base, path = _base_and_path(destination, kind)
        self._base = urlsplit(base)
        self.path = path if self._base.scheme == "unix" else self._base.path + path
        self.headers = {
            "Content-Type": "application/json",
            "User-Agent": f"llmobs-tui/{exporter_version()}",
        }
        if destination.agent_url:
            self.headers["X-Datadog-EVP-Subdomain"] = kind.subdomain
        else:
            self.headers["DD-API-KEY"] = read_api_key(destination, env)

    def new_connection(self) -> HTTPConnection:
        host, port = self._base.hostname or "", self._base.port
        if self._base.scheme == "unix":
            return _UnixConnection(unquote(self._base.path), self.timeout_s)
        if self._base.scheme == "http":
            return HTTPConnection(host, port or 80, timeout=self.timeout_s)
        return self._secure_connection(host, port or 443)

    def _secure_connection(self, host: str, port: int) -> HTTPSConnection:
        from urllib.request import getproxies, proxy_bypass

        address = None if is_loopback(host) or proxy_bypass(host) else getproxies().get("https")
        if address is None:
            return HTTPSConnection(host, port, timeout=self.timeout_s, context=self._tls)
        proxy = urlsplit(address if "://" in address else f"http://{address}")
        headers = {}
        if proxy.username:
            login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
            headers["Proxy-Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
            protect(proxy.password or "")
        connection = HTTPSConnection(
            proxy.hostname or "", proxy.port or 80, timeout=self.timeout_s, context=self._tls
        )
        connection.set_tunnel(host, port, headers)
        return connection

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """Trusts what the calls to models trust, SSL_CERT_FILE included."""
        import httpx

        return httpx.create_ssl_context()


class _UnixConnection(HTTPConnection):
    def __init__(self, path: str, timeout_s: float) -> None:
        super().__init__("localhost", timeout=timeout_s)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


class Line:
    """One thread's connection along a route. Redirects are not followed: they would get the key."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._connection: HTTPConnection | None = None

    def post(self, body: bytes) -> Reply:
        try:
            connection = self._open()
            connection.request("POST", self._route.path, body, self._route.headers)
            response = connection.getresponse()
        except TimeoutError:
            self.close()
            return Reply(None, f"timed out after {self._route.timeout_s:g} s", {})
        except (OSError, HTTPException, ValueError) as error:
            self.close()
            return Reply(None, f"{type(error).__name__}: {error}", {})
        headers = {name.lower(): value for name, value in response.getheaders()}
        return Reply(response.status, self._read(response), headers)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _open(self) -> HTTPConnection:
        if self._connection is not None and self._connection.sock is not None:
            # An idle connection turns readable when the server has closed it.
            idle = select.poll()
            idle.register(self._connection.sock, select.POLLIN)
            if idle.poll(0):
                self.close()
        self._connection = self._connection or self._route.new_connection()
        return self._connection

    def _read(self, response: HTTPResponse) -> str:
        """The status has decided already, so a reply that is cut off, slow or endless is left."""
        kept, size = b"", 0
        deadline = time.monotonic() + self._route.timeout_s
        try:
            while chunk := response.read1(_KEPT_BYTES):
                kept += chunk if size < _KEPT_BYTES else b""
                size += len(chunk)
                if size > MAX_ROW_BYTES or time.monotonic() > deadline:
                    self.close()
                    break
        except (OSError, HTTPException, ValueError):
            self.close()
        response.close()
        return kept.decode(errors="replace")
