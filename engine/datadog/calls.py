"""One call to Datadog, an export's or a backend's: how it fails, and when it is made again."""

import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from llmobs_tui.engine.core import clock
from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.http import backoff, requested_wait, retry_after
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, as_text, on_one_line, shorten
from llmobs_tui.engine.datadog.outbox import Receipt
from llmobs_tui.engine.store.events import Noticed

Value = TypeVar("Value")

ATTEMPTS = 3
READ_TIMEOUT_S = 30.0
WRITE_TIMEOUT_S = 10.0
_SNIPPET_BYTES = 512
# A gateway that lost the answer cannot say whether the service behind it acted.
_LOST_ANSWER = (502, 504)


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
        """Datadog turned down the content itself, so neither time nor a new key will help."""
        return self.status_code not in (None, 401, 403) and not self.transient


class BadData(CallFailed):
    """The client works, but what it was asked for is absent or partial. Another would not help."""


@dataclass(frozen=True)
class Success(Generic[Value]):
    value: Value
    status_code: int | None = None
    reply: str = ""  # for the receipt; empty for reads, whose replies may hold test cases
    rows: int = 0


@dataclass(frozen=True)
class Attempts(Generic[Value]):
    last: Success[Value] | CallFailed
    count: int
    seconds: float


@dataclass(frozen=True)
class RetryPolicy:
    longest_wait_s: float  # a server that asks for more gets the call at a later retry
    at_most_once: bool = False  # a call that may have landed is not made again

    def run(
        self, attempt: Callable[[], Success[Value]], pause: Callable[[float], bool]
    ) -> Attempts[Value]:
        """`pause` waits so many seconds, and says whether to go on."""
        started, made = time.monotonic(), 0
        last: Success[Value] | CallFailed
        while True:
            made += 1
            try:
                last = attempt()
            except CallFailed as failure:
                last = failure
                wait_s = max(failure.wait_s, backoff(made, first_s=0.1))
                if made < ATTEMPTS and self._allows_retry(failure) and pause(wait_s):
                    continue
            return Attempts(last, made, time.monotonic() - started)

    def _allows_retry(self, failure: CallFailed) -> bool:
        if self.at_most_once and failure.may_have_landed:
            return False
        return failure.transient and failure.wait_s <= self.longest_wait_s


# A lost span is worse than one that came twice. A second score would pass for a second result.
EXPORTS = RetryPolicy(longest_wait_s=30.0)
READS = RetryPolicy(longest_wait_s=30.0)
WRITES = RetryPolicy(longest_wait_s=10.0, at_most_once=True)


@dataclass(frozen=True)
class Call:
    kind: str  # check, dataset, traces, experiment or score
    summary: str
    writes: bool = False
    size: int = 0  # of what is sent

    @property
    def timeout_s(self) -> float:
        return READ_TIMEOUT_S if self.kind in ("dataset", "traces") else WRITE_TIMEOUT_S


@dataclass
class CallLog:
    """Makes a backend's calls, and collects a receipt for each and a notice for each fallback."""

    receipts: list[Receipt] = field(default_factory=list)
    notices: list[Noticed] = field(default_factory=list)
    cancelled: threading.Event = field(default_factory=threading.Event)
    report_key: str | None = None  # names the report that writes now carry

    def make(self, backend: str, call: Call, attempt: Callable[[], Success[Value]]) -> Value:
        policy = WRITES if call.writes else READS
        attempts = policy.run(attempt, lambda seconds: not self.cancelled.wait(seconds))
        last = attempts.last
        if isinstance(last, CallFailed):
            last.may_have_landed &= call.writes
            if last.status_code in (401, 403):
                last.args = (f"{last.message}. Check the keys or the sign-in, and the site",)
        self.receipts.append(self._receipt(backend, call, attempts))
        if isinstance(last, CallFailed):
            raise last
        return last.value

    def _receipt(self, backend: str, call: Call, attempts: Attempts[Value]) -> Receipt:
        key = self.report_key if call.writes else None
        success = attempts.last if isinstance(attempts.last, Success) else None
        failure = attempts.last if isinstance(attempts.last, CallFailed) else None
        return Receipt(
            key=key or f"{call.kind}-{secrets.token_hex(6)}",
            time=clock.now(),
            kind=call.kind,
            destination=backend,
            rows=1 if call.writes else success.rows if success else 0,
            bytes=call.size,
            status_code=attempts.last.status_code,
            attempts=attempts.count,
            seconds=attempts.seconds,
            ok=failure is None,
            retriable=key is not None and failure is not None and not failure.is_refusal,
            error=explain(failure) if failure else None,
            reply=snippet(success.reply) if success else "",
            row_summaries=[call.summary],
        )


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


def unexpected(wanted: str, reply: Json) -> CallFailed:
    return CallFailed(
        f"Datadog's reply has an unexpected shape: {wanted} was expected, and it says "
        f"{shorten(redact(as_text(reply)), 300) or 'nothing'}",
        may_have_landed=True,
    )


def objects_in(reply: Json, key: str) -> list[dict[str, Json]]:
    """The list under `key`. Its absence is an error, so that it never reads as no data."""
    items = reply.get(key) if isinstance(reply, dict) else None
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return items
    raise unexpected(f'a list of objects under "{key}"', reply)


def text_in(reply: Json, key: str) -> str:
    text = reply.get(key) if isinstance(reply, dict) else None
    if isinstance(text, str) and text:
        return text
    raise unexpected(f'a text under "{key}"', reply)
