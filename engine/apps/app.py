"""One version of the app under test, whatever its form, and the result of calling it."""

import re
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias, TypeGuard, TypeVar

from llmobs_tui.engine.core.errors import RunFailed
from llmobs_tui.engine.core.redaction import redact_error
from llmobs_tui.engine.core.values import Json, as_text, shorten

# The worker died or hung: with only this call, among others, or for all we know before it read any.
Loss: TypeAlias = Literal["alone", "shared", "unexplained"]
_LONGEST_ERROR = 4_000
_TRACEBACK_HEADING = re.compile(r"[ |+]*(Exception Group )?Traceback \(most recent call last\):?")
_Amount = TypeVar("_Amount", int, float)


@dataclass(slots=True)
class AppResult:
    """An output or an error, never both. Both are finite, storable JSON within the limits."""

    output: Json = None
    trace: Json = None
    error: str | None = None
    seconds: float = 0.0
    # Summed over the attempts at this case. None: unknown.
    cost_usd: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


class AppUnusable(RunFailed):
    """This version cannot be built, imported or started."""

    title = "The app does not start"


class App(Protocol):
    async def answer(self, case_input: Json) -> AppResult:
        """Metered, timed out and retried. Raises only `RunStopped` and `AppUnusable`."""


@dataclass(slots=True)
class Reply(AppResult):
    loss: Loss | None = None

    def add_spending(self, earlier: AppResult) -> None:
        """An attempt that reported nothing adds nothing."""
        self.cost_usd = _sum(self.cost_usd, earlier.cost_usd)
        self.input_tokens = _sum(self.input_tokens, earlier.input_tokens)
        self.output_tokens = _sum(self.output_tokens, earlier.output_tokens)


def read_reply(message: dict[str, Json], measured_seconds: float) -> Reply:
    seconds, cost = message.get("seconds"), message.get("cost_usd")
    if not _is_amount(seconds):
        seconds = measured_seconds
    if cost is not None and not _is_amount(cost):
        shown = shorten(clean_for_display(repr(cost)), 40)
        return Reply(error=f"cost_usd must be a number of 0 or more, not {shown}.", seconds=seconds)
    reply = Reply(
        seconds=seconds,
        cost_usd=cost,
        input_tokens=_tokens(message.get("input_tokens")),
        output_tokens=_tokens(message.get("output_tokens")),
    )
    if (error := message.get("error")) or "output" not in message:
        cause = clean_for_display(as_text(error)) or "An error with no message."
        reply.error = shorten(cause, _LONGEST_ERROR)
    else:
        reply.output, reply.trace = message["output"], message.get("trace")
    return reply


def clean_for_display(text: str) -> str:
    """Masks keys before a cut can halve one. An app's crash must not look like one of ours."""
    return _TRACEBACK_HEADING.sub("", redact_error(text)).strip()


def _tokens(value: Json) -> int | None:
    return int(value) if _is_amount(value) else None


def _sum(one: _Amount | None, other: _Amount | None) -> _Amount | None:
    if one is None or other is None:
        return other if one is None else one
    return one + other


def _is_amount(value: Json) -> TypeGuard[float]:
    return type(value) in (float, int) and 0 <= value < 1e15
