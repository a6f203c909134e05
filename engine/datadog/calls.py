"""One call to Datadog through any backend: how it fails, when it is repeated, and its receipt."""

import re
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from llmobs_tui.engine.base import clock
from llmobs_tui.engine.base.errors import ExpectedError
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import Json, as_text, shorten
from llmobs_tui.engine.datadog.export.receipts import Receipt
from llmobs_tui.engine.datadog.export.replies import ATTEMPTS, backoff, is_retriable, snippet
from llmobs_tui.engine.store.events import Noticed

Value = TypeVar("Value")

READ_TIMEOUT_S = 30.0
WRITE_TIMEOUT_S = 10.0
# A gateway that lost the answer cannot say whether the service behind it acted.
_LOST_ANSWER = (502, 504)


class CallFailed(ExpectedError):
    title = "Datadog"

    def __init__(
        self,
        message: str,
        *,
        status_code: int | None = None,
        passing: bool = False,
        may_have_landed: bool = False,
        wait_s: float | None = None,
    ) -> None:
        super().__init__(redact(message))
        self.status_code = status_code
        self.passing = passing  # the same call may well work in a moment
        self.may_have_landed = may_have_landed  # a write that must not simply be made again
        self.wait_s = wait_s

    @classmethod
    def for_status(cls, status: int, message: str, wait_s: float | None = None) -> "CallFailed":
        if status in (401, 403):
            message += ". Check the keys or the sign-in, and the site"
        return cls(
            message,
            status_code=status,
            passing=is_retriable(status),
            may_have_landed=status in _LOST_ANSWER,
            wait_s=wait_s,
        )

    @property
    def is_refusal(self) -> bool:
        """Datadog turned down the content itself, so neither time nor a new key will help."""
        return self.status_code not in (None, 401, 403) and not self.passing


class BadData(CallFailed):
    """The client works, but what it was asked for is absent or partial. Another would not help."""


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


@dataclass(frozen=True)
class Call:
    kind: str  # check, dataset, traces, experiment or score
    summary: str
    writes: bool = False
    size: int = 0  # of what is sent

    @property
    def timeout_s(self) -> float:
        return READ_TIMEOUT_S if self.kind in ("dataset", "traces") else WRITE_TIMEOUT_S


@dataclass(frozen=True)
class Answer(Generic[Value]):
    value: Value
    status_code: int | None = None
    reply: str = ""  # for the receipt; empty for reads, whose replies may hold test cases
    rows: int = 0


@dataclass
class CallLog:
    """Makes calls, and collects a receipt for each and a notice for each fallback."""

    receipts: list[Receipt] = field(default_factory=list)
    notices: list[Noticed] = field(default_factory=list)
    cancelled: threading.Event = field(default_factory=threading.Event)
    report_key: str | None = None  # names the report that writes now carry

    def make(self, backend: str, call: Call, attempt: Callable[[], Answer[Value]]) -> Value:
        started, attempts = time.monotonic(), 0
        while True:
            attempts += 1
            try:
                answer = attempt()
            except CallFailed as failure:
                failure.may_have_landed &= call.writes
                if attempts < ATTEMPTS and self._waited_to_repeat(call, failure, attempts):
                    continue
                self._keep_receipt(backend, call, failure, attempts, started)
                raise
            self._keep_receipt(backend, call, answer, attempts, started)
            return answer.value

    def _waited_to_repeat(self, call: Call, failure: CallFailed, attempts: int) -> bool:
        wait_s = backoff(attempts) if failure.wait_s is None else failure.wait_s
        if not failure.passing or failure.may_have_landed or wait_s > call.timeout_s:
            return False
        return not self.cancelled.wait(wait_s)

    def _keep_receipt(
        self,
        backend: str,
        call: Call,
        outcome: Answer[Value] | CallFailed,
        attempts: int,
        started: float,
    ) -> None:
        key = self.report_key if call.writes else None
        answer = outcome if isinstance(outcome, Answer) else None
        failure = outcome if isinstance(outcome, CallFailed) else None
        self.receipts.append(
            Receipt(
                key=key or f"{call.kind}-{secrets.token_hex(6)}",
                time=clock.now(),
                kind=call.kind,
                destination=backend,
                rows=1 if call.writes else answer.rows if answer else 0,
                bytes=call.size,
                status_code=outcome.status_code,
                attempts=attempts,
                seconds=time.monotonic() - started,
                ok=failure is None,
                retriable=key is not None and failure is not None and not failure.is_refusal,
                error=explain(failure) if failure else None,
                reply=snippet(answer.reply) if answer else "",
                row_summaries=[call.summary],
            )
        )


def explain(failure: CallFailed) -> str:
    if failure.may_have_landed:
        return f"It is not known whether this reached Datadog: {failure.message}"
    return failure.message
