"""One version of the app under test, whatever its form, and what a call of it comes to."""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias, TypeGuard

from llmobs_tui.engine.apps.process import fit_to_show
from llmobs_tui.engine.base.errors import RunFailed
from llmobs_tui.engine.base.values import Json, as_text, shorten

# The worker died or hung: with only this call, among others, or for all we know before it read any.
Loss: TypeAlias = Literal["alone", "in_company", "unexplained"]
_LONGEST_ERROR = 4_000


@dataclass(slots=True)
class AppResult:
    """An output or an error, never both. Both are finite, storable JSON within the limits."""

    output: Json = None
    trace: Json = None
    error: str | None = None
    seconds: float = 0.0


class AppUnusable(RunFailed):
    """This version cannot be built, imported or started."""

    title = "The app does not start"


class App(Protocol):
    async def answer(self, case_input: Json) -> AppResult:
        """Metered, timed out and retried. Raises only `RunStopped` and `AppUnusable`."""


@dataclass(slots=True)
class Reply(AppResult):
    cost_usd: float | None = None
    loss: Loss | None = None


def read_reply(message: dict[str, Json], measured_seconds: float) -> Reply:
    seconds, cost = message.get("seconds"), message.get("cost_usd")
    if not _is_amount(seconds):
        seconds = measured_seconds
    if cost is not None and not _is_amount(cost):
        shown = shorten(fit_to_show(repr(cost)), 40)
        return Reply(error=f"cost_usd must be a number of 0 or more, not {shown}.", seconds=seconds)
    if (error := message.get("error")) or "output" not in message:
        cause = fit_to_show(as_text(error)) or "An error with no message."
        return Reply(error=shorten(cause, _LONGEST_ERROR), seconds=seconds, cost_usd=cost)
    return Reply(message["output"], message.get("trace"), None, seconds, cost)


def _is_amount(value: Json) -> TypeGuard[float]:
    return type(value) in (float, int) and 0 <= value < 1e15
