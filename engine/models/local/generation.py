"""Running the embedded models: as a `ChatClient`, and metered for the census and the proposer."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.core.conversation import Message
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import Json, as_text, on_one_line, shorten
from llmobs_tui.engine.models.chat import (
    ChatReply,
    ChatRequest,
    ModelError,
    Quote,
    Usage,
    content_text,
    is_text,
    parts_of,
    replayable,
)
from llmobs_tui.engine.models.local.files import HubModel, chat_model, fetch
from llmobs_tui.engine.models.meter import Meter

Turn: TypeAlias = tuple[str, str]  # role and text
_CONTEXT_TOKENS = 8192
# No token of the vocabulary is longer, so a longer prompt can be refused without tokenising it.
_MAX_CHARS_PER_TOKEN = 100
_FREE = Usage(usd=0.0)
_loading = threading.Lock()
_DEFAULT_PARAMS = {"max_tokens": 256, "temperature": 0}


@dataclass(frozen=True)
class Prompt:
    opening: Sequence[Turn]  # the same in many calls, so the model's work on it is kept
    turns: Sequence[Turn]
    max_tokens: int
    temperature: float = 0.0
    one_line: bool = False


@dataclass(frozen=True)
class Generated:
    text: str
    usage: Usage
    cut_off: bool


async def generate(model: HubModel, prompt: Prompt) -> Generated:
    """Runs on a thread, which ends at the next token if this call is cancelled."""
    abandoned = threading.Event()
    try:
        return await asyncio.to_thread(_generate, model, prompt, abandoned.is_set)
    finally:
        abandoned.set()


def _generate(model: HubModel, prompt: Prompt, abandoned: Callable[[], bool]) -> Generated:
    with _loading:
        tokenizer, generator = _load(model)
    opening = _tokens_of(prompt.opening, tokenizer)
    tokens = _tokens_of(prompt.turns, tokenizer) + _turn_start("assistant", tokenizer)
    prompt_size = len(opening) + len(tokens)
    if prompt_size + prompt.max_tokens > _CONTEXT_TOKENS:
        raise _too_long()

    def ends(step: Any) -> bool:
        new_line = step.step > 0 and "\n" in tokenizer.decode([step.token_id])
        return abandoned() or (prompt.one_line and new_line)

    (result,) = generator.generate_batch(
        [tokens],
        static_prompt=opening or None,
        include_prompt_in_result=False,
        max_length=prompt.max_tokens,
        # Temperature acts only when there is more than one token to choose from.
        sampling_topk=50 if prompt.temperature else 1,
        sampling_temperature=prompt.temperature or 1,
        callback=ends,
    )
    ids = result.sequences_ids[0]
    usage = Usage(prompt_size, len(ids), usd=0.0)
    return Generated(tokenizer.decode(ids).strip(), usage, cut_off=len(ids) >= prompt.max_tokens)


def _tokens_of(turns: Sequence[Turn], tokenizer: Any) -> list[str]:
    tokens: list[str] = []
    for role, text in turns:
        if len(text) > _CONTEXT_TOKENS * _MAX_CHARS_PER_TOKEN:
            raise _too_long()
        content = tokenizer.encode(text.encode(errors="replace").decode()).tokens
        tokens += [*_turn_start(role, tokenizer), *content, "<|im_end|>"]
        tokens += tokenizer.encode("\n").tokens
    return tokens


def _turn_start(role: str, tokenizer: Any) -> list[str]:
    return ["<|im_start|>", *tokenizer.encode(f"{role}\n").tokens]


def _too_long() -> ModelError:
    return ModelError(
        f"The prompt, with its domain notes and room for a reply, is longer than the "
        f"{_CONTEXT_TOKENS:,} tokens that the embedded model can read."
    )


@cache
def _load(model: HubModel) -> tuple[Any, Any]:
    folder = fetch(model)
    from ctranslate2 import Generator
    from tokenizers import Tokenizer

    try:
        generator = Generator(str(folder), compute_type="int8")
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # The tokenizers library raises plain `Exception`.
    except Exception as error:
        raise ModelError(
            f"{model.name} does not load ({error}). Delete {folder} to download it again.", "access"
        ) from error
    # A case that holds "<|im_end|>" must not be able to end its turn.
    tokenizer.encode_special_tokens = True
    return tokenizer, generator


class EmbeddedClient:
    def __init__(self, settings: ModelSettings) -> None:
        self._model = chat_model(settings.name)
        self.label = self._model.label
        self._timeout_s = settings.timeout_s
        self._max_tokens, self._temperature = _read_params(settings)
        # The model answers one prompt at a time, and waiting must not count as time taken.
        self._turn = asyncio.Lock()

    async def prepare(self) -> None:
        """The model is loaded with the first prompt."""

    def quote(self, request: ChatRequest) -> Quote:
        return Quote()

    async def send(self, request: ChatRequest) -> ChatReply:
        prompt = Prompt(
            opening=[("system", request.system)] if request.system else [],
            turns=list(map(_as_turn, replayable(request.messages))),
            max_tokens=self._max_tokens,
            temperature=self._temperature,
        )
        try:
            async with self._turn, asyncio.timeout(self._timeout_s):
                reply = await generate(self._model, prompt)
        except TimeoutError:
            raise ModelError(f"No reply within timeout_s = {self._timeout_s:g}.") from None
        if reply.cut_off:
            cause = f"The reply was cut off at {self._max_tokens} tokens. Raise params.max_tokens."
            raise ModelError(cause, usage=reply.usage, raw_reply=reply.text)
        if not reply.text:
            raise ModelError("The reply was empty.", usage=reply.usage)
        return ChatReply(reply.text, reply.usage)

    async def close(self) -> None:
        """The loaded model stays, since other roles share it."""


def _as_turn(message: Message) -> Turn:
    parts = parts_of(message.get("content"))
    if not all(map(is_text, parts)):
        raise ModelError("The embedded model reads only text, and a message holds more.")
    calls = [as_text(call.get("function")) for call in message.get("tool_calls", [])]
    return str(message["role"]), "\n".join([content_text(parts or None), *calls])


def _read_params(settings: ModelSettings) -> tuple[int, float]:
    match _DEFAULT_PARAMS | settings.params:
        case {
            "max_tokens": int(tokens),
            "temperature": int(temperature) | float(temperature),
            **others,
        } if tokens > 0 and temperature >= 0 and not others:
            return tokens, temperature
    raise InputError(
        'With provider = "local", `params` may hold only max_tokens (a whole number above 0) '
        f"and temperature (0 or more), not {as_text(settings.params)}."
    )


if TYPE_CHECKING:
    from llmobs_tui.engine.models.local.embeddings import Vectors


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
            held = await self._meter.enter(self._role, Quote())
            usage = _FREE
            try:
                reply = await generate(self._model, form.prompt(question, notes))
                usage = reply.usage
            finally:
                self._meter.leave(self._role, usage, held)
        if not reply.text:
            raise ModelError("The embedded model's reply was empty.")
        line, more, _ = reply.text.partition("\n")
        return line + ("…" if reply.cut_off and not more else "")


async def embed_through(meter: Meter, role: str, texts: Sequence[str]) -> "Vectors":
    """However many texts there are, they count as one call."""
    from llmobs_tui.engine.models.local.embeddings import embed

    held = await meter.enter(role, Quote())
    try:
        return await asyncio.to_thread(embed, texts)
    finally:
        meter.leave(role, _FREE, held)


def excerpt(value: Json, limit: int) -> str:
    """The start of a value, on one line."""
    return shorten(on_one_line(as_text(value)[: limit * 4]), limit)
