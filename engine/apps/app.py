"""One version of the app under test, whatever its form."""

from dataclasses import dataclass
from typing import Protocol

from llmobs_tui.engine.errors import RunFailed
from llmobs_tui.engine.values import Json


@dataclass(slots=True)
class Answer:
    """An output or an error, never both. Both are finite, storable JSON within the limits."""

    output: Json = None
    trace: Json = None
    error: str | None = None
    seconds: float = 0.0


class AppUnusable(RunFailed):
    """This version cannot be built, imported or started."""

    title = "The app does not start"


class App(Protocol):
    async def answer(self, case_input: Json) -> Answer:
        """Metered, timed out and retried. Raises only `RunStopped` and `AppUnusable`."""
