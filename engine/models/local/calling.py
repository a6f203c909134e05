"""The embedded models behind the meter, in the two forms that the census and proposer use."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llmobs_tui.engine.core.values import Json, as_text, on_one_line, shorten
from llmobs_tui.engine.models.chat import ModelError, Usage
from llmobs_tui.engine.models.local.files import HubModel
from llmobs_tui.engine.models.local.generation import Prompt, Turn, generate
from llmobs_tui.engine.models.meter import Meter

if TYPE_CHECKING:
    from llmobs_tui.engine.models.local.embeddings import Vectors

_FREE = Usage(usd=0.0)


@dataclass(frozen=True)
class LineTask:
    """A one-line job. A model this small follows worked examples better than instructions."""

    instruction: str
    examples: Sequence[tuple[str, str]]
    max_tokens: int

    def prompt(self, question: str, notes: Sequence[str]) -> Prompt:
        heading = "\n\nNotes on this domain:" if notes else ""
        system = self.instruction + heading + "".join(f"\n- {note}" for note in notes)
        opening: list[Turn] = [("system", system)]
        for asked, answered in self.examples:
            opening += [("user", asked), ("assistant", answered)]
        return Prompt(opening, [("user", question)], self.max_tokens, one_line=True)


class LineWriter:
    def __init__(self, model: HubModel, meter: Meter, role: str) -> None:
        self.label = model.label
        self._model = model
        self._meter = meter
        self._role = role
        # Calls queue in front of the meter, so a pause or a stop waits for one call only.
        self._turn = asyncio.Lock()

    async def write(self, form: LineTask, question: str, notes: Sequence[str]) -> str:
        """One line, ending in an ellipsis if the model had not finished."""
        async with self._turn:
            await self._meter.enter(self._role)
            usage = _FREE
            try:
                reply = await generate(self._model, form.prompt(question, notes))
                usage = reply.usage
            finally:
                self._meter.leave(self._role, usage)
        if not reply.text:
            raise ModelError("The embedded model's reply was empty.")
        line, more, _ = reply.text.partition("\n")
        return line + ("…" if reply.cut_off and not more else "")


async def embed_through(meter: Meter, role: str, texts: Sequence[str]) -> "Vectors":
    """However many texts there are, they count as one call."""
    from llmobs_tui.engine.models.local.embeddings import embed

    await meter.enter(role)
    try:
        return await asyncio.to_thread(embed, texts)
    finally:
        meter.leave(role, _FREE)


def excerpt(value: Json, limit: int) -> str:
    """The start of a value, on one line."""
    return shorten(on_one_line(as_text(value)[: limit * 4]), limit)
