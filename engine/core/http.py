"""What every HTTP client shares: addresses, certificates, replies of bounded size, and waits."""

import math
import os
import random
import re
import ssl
import time
import zlib
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from ipaddress import ip_address
from typing import Protocol
from urllib.parse import SplitResult, urlsplit

import truststore

from llmobs_tui.engine.core.errors import MAX_ROW_BYTES, ExpectedError, InputError
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import as_text, on_one_line, shorten

CONNECT_TIMEOUT_S = 10
# Send this with each request. httpx would also offer encodings that the readers here refuse.
ACCEPT_GZIP = {"accept-encoding": "gzip"}
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


# No server asks for a wait of decades, so a larger number is a moment, counted from 1970.
_EARLIEST_MOMENT_S = 1e9
_EARLIEST_MOMENT_MS = 1e12


class UnreadableReply(ExpectedError):
    """The body cannot be decompressed."""


class ReplyTooLarge(UnreadableReply):
    def __init__(self) -> None:
        super().__init__(f"The reply is over the limit of {MAX_ROW_BYTES / 1e6:g} MB.")


class StreamedResponse(Protocol):
    """A response of httpx or httpx2 whose body has not been read."""

    @property
    def headers(self) -> Mapping[str, str]: ...

    def iter_raw(self) -> Iterator[bytes]: ...

    def aiter_raw(self) -> AsyncIterator[bytes]: ...


def http_parts(url: str) -> SplitResult | None:
    """None unless it is an http or https address with a host and a usable port."""
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return None
    return parts if is_usable else None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_valid_header(name: str, value: str) -> bool:
    return _HEADER_NAME.fullmatch(name) is not None and value.isascii() and value.isprintable()


def cause_of(error: Exception) -> str:
    """For the middle of a sentence. Some of httpx's errors have no text."""
    return redact(str(error)).rstrip(".") or type(error).__name__


def error_text(body: str) -> str:
    """The message in an error's body, as one short sentence with no key in it."""
    said = body
    with suppress(ValueError):
        said = parse_json(body)
    if isinstance(said, list) and len(said) == 1:  # as Google wraps its errors
        said = said[0]
    for name in ("error", "message", "detail"):
        if isinstance(said, dict) and said.get(name):
            said = said[name]
    words = shorten(on_one_line(redact(as_text(said))[:2000]), 300) or "no reason given"
    return words if words.endswith((".", "…", "!", "?")) else f"{words}."


def tls_context(env: Mapping[str, str]) -> ssl.SSLContext:
    """Trusts the system's store, and what `env` names. Raises `InputError` for a bad name."""
    return _tls_context(
        tuple((name, env[name]) for name in _CERTIFICATE_VARIABLES if env.get(name))
    )


@cache  # loading certificates takes longer than most calls
def _tls_context(named: tuple[tuple[str, str], ...]) -> ssl.SSLContext:
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for variable, written in named:
        path = os.path.expanduser(written)
        try:
            # OpenSSL takes a list of folders, and passes over those that are missing.
            if variable == "SSL_CERT_DIR" or os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        except ssl.SSLError:
            raise InputError(f"{variable}: {path} holds no certificate in PEM form.") from None
        except OSError as error:
            raise InputError(f"{variable}: {path} cannot be read: {error.strerror}.") from None
    return context


def read_body(response: StreamedResponse) -> bytes:
    """The unpacked body. Raises `UnreadableReply`, and httpx's errors of the connection."""
    decompressor = _Decompressor(response.headers)
    return b"".join(map(decompressor.feed, response.iter_raw()))


async def aread_body(response: StreamedResponse) -> bytes:
    """As `read_body`."""
    return b"".join([chunk async for chunk in aiter_body(response)])


async def aiter_body(response: StreamedResponse) -> AsyncIterator[bytes]:
    """As `read_body`, piece by piece as it arrives."""
    decompressor = _Decompressor(response.headers)
    async for chunk in response.aiter_raw():
        yield decompressor.feed(chunk)


class _Decompressor:
    """httpx inflates each chunk whole, and a small one can hold gigabytes."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        encoding = headers.get("content-encoding", "").strip().lower()
        is_compressed = encoding in ("gzip", "x-gzip", "deflate")
        if not is_compressed and encoding not in ("", "identity"):
            raise UnreadableReply(f"The reply is packed as {encoding[:40]!r}, not as gzip.")
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if is_compressed else None
        self._received = self._decompressed = 0

    def feed(self, chunk: bytes) -> bytes:
        self._received += len(chunk)
        if self._inflater is not None:
            try:
                chunk = self._inflater.decompress(chunk, MAX_ROW_BYTES - self._decompressed + 1)
            except zlib.error as error:
                raise UnreadableReply(f"The reply cannot be unpacked: {error}.") from None
        self._decompressed += len(chunk)
        if max(self._received, self._decompressed) > MAX_ROW_BYTES:
            raise ReplyTooLarge
        return chunk


def backoff(failures: int, *, first_s: float = 0.5, longest_s: float = 30.0) -> float:
    """Seconds to wait after so many failures in a row: exponential, with jitter."""
    doublings = min(failures - 1, 64)
    return min(first_s * 2.0**doublings, longest_s) * random.uniform(0.75, 1)


def requested_wait(headers: Mapping[str, str]) -> float | None:
    """Seconds from `retry_after`, else from `x-ratelimit-reset`, a duration or a moment."""
    if (seconds := retry_after(headers)) is not None:
        return seconds
    reset = _number(headers.get("x-ratelimit-reset", ""))
    if reset is None or reset < _EARLIEST_MOMENT_S:
        return reset
    return _until(reset / 1000 if reset >= _EARLIEST_MOMENT_MS else reset)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds from `retry-after-ms`, else from `Retry-After`, a number or an HTTP date."""
    if (milliseconds := _number(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (seconds := _number(value)) is not None:
        return seconds
    try:
        return _until(parsedate_to_datetime(value).timestamp())
    except (ValueError, OverflowError):
        return None


def _until(moment: float) -> float:
    return max(0.0, moment - time.time())


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return max(0.0, number) if math.isfinite(number) else None
