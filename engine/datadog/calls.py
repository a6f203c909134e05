"""One call to Datadog: its HTTP request, how it fails, when it is retried, and its receipt."""

import json
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from math import inf
from pathlib import Path
from typing import Any, Generic, TypeVar

import httpx

from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.http import (
    ACCEPT_GZIP,
    UnreadableReply,
    backoff,
    cause_of,
    read_body,
    requested_wait,
    retry_after,
    tls_context,
)
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Fields, Json, as_text, on_one_line, shorten
from llmobs_tui.engine.datadog.outbox import Receipt, append_receipt
from llmobs_tui.engine.store.events import Noticed

Value = TypeVar("Value")

ATTEMPTS = 3
READ_TIMEOUT_S = 30.0
WRITE_TIMEOUT_S = 10.0
_SNIPPET_BYTES = 512
# A gateway that lost the answer cannot say whether the service behind it acted.
_LOST_ANSWER = (502, 504)
_DEFAULT_SITE = "datadoghq.com"
# People also paste the address that their browser shows.
_SITE = re.compile(
    r"(?:https?://)?(?:app\.|api\.)?"
    r"(?P<site>(?:[a-z]{2}\d\.)?(?:datadoghq\.com|ddog-gov\.com)|datadoghq\.eu)(?:/.*)?"
)


class CallFailed(ExpectedError):
    title = "Datadog"

    def __init__(
        self,
        message: str,
        *,
        status_code: int | None = None,
        transient: bool = False,
        may_have_landed: bool = False,
        wait_s: float = 0.0,
        reply: str = "",
    ) -> None:
        super().__init__(redact(message))
        self.status_code = status_code
        self.transient = transient  # the same call may well work in a moment
        self.may_have_landed = may_have_landed  # Datadog may have acted on it
        self.wait_s = wait_s  # what Datadog asked for
        self.reply = snippet(reply)

    @classmethod
    def for_status(
        cls, status: int, message: str, headers: Mapping[str, str] | None = None, reply: str = ""
    ) -> "CallFailed":
        # Datadog sends its rate-limit headers with every reply; only in a 429 do they ask to wait.
        asked = requested_wait if status == 429 else retry_after
        return cls(
            message,
            status_code=status,
            transient=status in (408, 425, 429) or status >= 500,
            may_have_landed=status in _LOST_ANSWER,
            wait_s=asked(headers or {}) or 0.0,
            reply=reply,
        )

    @property
    def is_refusal(self) -> bool:
        """Datadog refused the content itself, so neither waiting nor a new key will help."""
        return self.status_code not in (None, 401, 403) and not self.transient


class BadData(CallFailed):
    """The backend works, but the data is missing or partial, so a fallback would not help."""


@dataclass(frozen=True)
class Success(Generic[Value]):
    value: Value
    status_code: int | None = None
    reply: str = ""  # for the receipt; empty for reads, whose replies may hold held-out cases
    rows: int = 0


@dataclass(frozen=True)
class RetryPolicy:
    longest_wait_s: float  # if a server asks for more, the call is left for a later retry
    at_most_once: bool = False  # a call that may have landed is not made again

    def run(
        self, attempt: Callable[[], Success[Value]], pause: Callable[[float], bool]
    ) -> tuple[Success[Value] | CallFailed, int]:
        """The last outcome and the number of attempts. `pause` waits, and says whether to go on."""
        made = 0
        while True:
            made += 1
            try:
                return attempt(), made
            except CallFailed as failure:
                wait_s = max(failure.wait_s, backoff(made, first_s=0.1))
                if not (made < ATTEMPTS and self._allows_retry(failure) and pause(wait_s)):
                    return failure, made

    def _allows_retry(self, failure: CallFailed) -> bool:
        if self.at_most_once and failure.may_have_landed:
            return False
        return failure.transient and failure.wait_s <= self.longest_wait_s


# A read has no outbox to wait in, and Datadog counts many of its limits by the minute.
READING = RetryPolicy(longest_wait_s=60.0)
# For exports: a lost span is worse than a duplicate.
AT_LEAST_ONCE = RetryPolicy(longest_wait_s=30.0)
# For writes to an experiment: a duplicate score would look like a second result.
AT_MOST_ONCE = RetryPolicy(longest_wait_s=10.0, at_most_once=True)


@dataclass(frozen=True)
class Call:
    kind: str  # check, dataset, traces, experiment or score
    summary: str
    body: Fields | None = None  # of a write
    key: str | None = None  # the name of the report's job, if the write sends one

    @property
    def timeout_s(self) -> float:
        return READ_TIMEOUT_S if self.kind in ("dataset", "traces") else WRITE_TIMEOUT_S


@dataclass
class CallLog:
    """Makes a backend's calls, and collects a receipt for each and a notice for each fallback."""

    outbox: Path | None = None  # where each receipt is also stored
    cancelled: threading.Event = field(default_factory=threading.Event)
    receipts: list[Receipt] = field(default_factory=list)
    notices: list[Noticed] = field(default_factory=list)

    def make(self, backend: str, call: Call, attempt: Callable[[], Success[Value]]) -> Value:
        policy, started = AT_MOST_ONCE if call.body else READING, time.monotonic()
        outcome, attempts = policy.run(attempt, lambda seconds: not self.cancelled.wait(seconds))
        facts: Fields = {
            "status_code": outcome.status_code,
            "attempts": attempts,
            "seconds": time.monotonic() - started,
        }
        if isinstance(outcome, Success):
            reply = snippet(outcome.reply)
            self.record(backend, call, outcome.rows, ok=True, reply=reply, **facts)
            return outcome.value
        outcome.may_have_landed &= bool(call.body)
        if outcome.status_code in (401, 403):
            outcome.args = (f"{outcome.message}. Check the keys or the sign-in, and the site",)
        retriable = bool(call.key) and not outcome.is_refusal
        self.record(backend, call, ok=False, retriable=retriable, error=explain(outcome), **facts)
        raise outcome

    def record(self, backend: str, call: Call, rows_read: int = 0, **outcome: Json) -> None:
        receipt = Receipt(
            key=call.key or f"{call.kind}-{secrets.token_hex(6)}",
            kind=call.kind,
            destination=backend,
            rows=1 if call.body else rows_read,
            bytes=len(json.dumps(call.body)) if call.body else 0,
            row_summaries=[call.summary],
            **outcome,
        )
        self.receipts.append(receipt)
        if self.outbox:
            append_receipt(self.outbox, receipt)


def explain(failure: CallFailed) -> str:
    if failure.may_have_landed:
        return f"It is not known whether this reached Datadog: {failure.message}"
    return failure.message


def snippet(reply: str) -> str:
    """The start of a reply. Keys are masked first, so that the cut cannot leave half of one."""
    return redact(reply).encode(errors="replace")[:_SNIPPET_BYTES].decode(errors="ignore")


def error_text(status: int, reply: str, longest: int = 200) -> str:
    """'HTTP 403: Forbidden', from either form of Datadog's `errors` list or from plain text."""
    try:
        said = "; ".join(
            as_text(
                each.get("detail") or each.get("title") or each if isinstance(each, dict) else each
            )
            for each in parse_json(reply)["errors"]
        )
    except (ValueError, LookupError, TypeError):
        said = reply
    said = shorten(on_one_line(redact(said)), longest)
    return f"HTTP {status}: {said}" if said else f"HTTP {status}"


def status_named_in(message: str) -> int | None:
    """The HTTP status that pup or an MCP tool quotes in an error."""
    named = re.search(r"\b(?:HTTP|status(?: code)?)\W{1,3}([45]\d\d)\b", message, re.IGNORECASE)
    return int(named[1]) if named else None


def resolve_site(configured: str | None, env: Mapping[str, str]) -> str:
    """The configured site, else DD_SITE, else Datadog's default."""
    site = (env.get("DD_SITE") or _DEFAULT_SITE) if configured is None else configured
    if match := _SITE.fullmatch(site.strip().lower()):
        return match["site"]
    raise InputError(
        f"{shorten(site, 80)!r} is no Datadog site. Sites look like datadoghq.com, "
        "us5.datadoghq.com and datadoghq.eu."
    )


@cache
def exporter_version() -> str:
    return version("llmobs-tui")


def http_client(
    headers: Mapping[str, str],
    env: Mapping[str, str],
    timeout_s: float,
    *,
    socket_path: str | None = None,
    use_proxy: bool = True,
) -> httpx.Client:
    """It follows no redirect, whose target would get the keys. Raises `CallFailed`."""
    usual = {"Content-Type": "application/json", "User-Agent": f"llmobs-tui/{exporter_version()}"}
    try:
        tls = tls_context(env)
        return httpx.Client(
            headers={**usual, **ACCEPT_GZIP, **headers},
            timeout=timeout_s,
            verify=tls,
            trust_env=use_proxy,
            transport=httpx.HTTPTransport(tls, uds=socket_path) if socket_path else None,
        )
    except (InputError, httpx.InvalidURL, ImportError, ValueError) as error:
        message = f"the proxy or certificate settings are unusable ({cause_of(error)})"
        raise CallFailed(message) from None


def exchange(
    client: httpx.Client,
    method: str,
    url: str,
    server: str,
    *,
    body_within_s: float = inf,
    **request: Any,
) -> tuple[httpx.Response, str | CallFailed]:
    """The response and its body, or why that cannot be read. `server` is for messages.

    Raises `CallFailed` when no status came.
    """
    try:
        response = client.send(client.build_request(method, url, **request), stream=True)
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        message = f"{server} cannot be reached ({error}){certificate_advice(error)}"
        raise CallFailed(message, transient=True) from None
    except httpx.HTTPError as error:
        raise incomplete_reply(server, error) from None
    except (httpx.InvalidURL, ValueError) as error:
        raise CallFailed(f"the address of {server} is unusable ({error})") from None
    with closing(response):
        assert isinstance(response.stream, httpx.SyncByteStream)
        response.stream = _TimedStream(response.stream, body_within_s)
        try:
            return response, read_body(response).decode(errors="replace")
        except (httpx.HTTPError, UnreadableReply) as error:
            return response, incomplete_reply(server, error)


def incomplete_reply(server: str, error: Exception) -> CallFailed:
    return CallFailed(
        f"{server} gave an incomplete reply ({cause_of(error)})",
        transient=not isinstance(error, UnreadableReply),
        may_have_landed=True,
    )


def certificate_advice(error: BaseException) -> str:
    if "certificate" not in str(error).lower():
        return ""
    return ". Add your company's certificate to the system's store, or name it in SSL_CERT_FILE"


class _TimedStream(httpx.SyncByteStream):
    """httpx times each read alone, so a reply that trickles would never end."""

    def __init__(self, stream: httpx.SyncByteStream, seconds: float) -> None:
        self._stream, self._deadline = stream, time.monotonic() + seconds

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            yield chunk
            if time.monotonic() > self._deadline:
                raise httpx.ReadTimeout("timed out")

    def close(self) -> None:
        self._stream.close()
        # httpx's stream refers to its response: a cycle that would keep the request's body alive.
        self._stream = httpx.ByteStream(b"")
