"""The embedded chat model as a `ChatClient`, for an app that is a prompt file."""

import asyncio

from llmobs_tui.engine.config.models import ModelSettings
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.models.chat import ChatReply, ChatRequest, ModelError
from llmobs_tui.engine.models.local.files import chat_model
from llmobs_tui.engine.models.local.generation import Prompt, generate
from llmobs_tui.engine.values import as_text

_DEFAULT_PARAMS = {"max_tokens": 256, "temperature": 0}


class EmbeddedClient:
    def __init__(self, settings: ModelSettings) -> None:
        self._model = chat_model(settings.name)
        self._timeout_s = settings.timeout_s
        self._max_tokens, self._temperature = _read_params(settings)
        # The model answers one prompt at a time, and waiting must not count as time taken.
        self._turn = asyncio.Lock()

    @property
    def label(self) -> str:
        return self._model.label

    async def send(self, request: ChatRequest) -> ChatReply:
        prompt = Prompt(
            opening=[("system", request.system)] if request.system else [],
            turns=[(str(turn["role"]), as_text(turn["content"])) for turn in request.messages],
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


def _read_params(settings: ModelSettings) -> tuple[int, float]:
    match _DEFAULT_PARAMS | settings.params:
        case {"max_tokens": int(tokens), "temperature": int(heat) | float(heat), **others} if (
            tokens > 0 and heat >= 0 and not others
        ):
            return tokens, heat
    raise InputError(
        'With provider = "local", `params` may hold only max_tokens (a whole number above 0) '
        f"and temperature (0 or more), not {as_text(settings.params)}."
    )
