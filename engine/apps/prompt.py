"""The app that is only a system prompt."""

from pathlib import Path

from llmobs_tui.engine.apps.app import Answer, AppUnusable
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.json_input import bounded_lines
from llmobs_tui.engine.models.chat import ChatRequest, Model, ModelError
from llmobs_tui.engine.models.metered import last_call_seconds
from llmobs_tui.engine.values import Json, as_text


class PromptApp:
    """The model meters, times out and retries each call."""

    def __init__(self, file: Path, model: Model) -> None:
        try:
            self._system = "".join(bounded_lines(file))
        except InputError as error:
            raise AppUnusable(error.message) from None
        self._model = model

    async def answer(self, case_input: Json) -> Answer:
        if _is_chat(case_input):
            request = ChatRequest(self._system, case_input)
        else:
            request = ChatRequest.of(as_text(case_input), self._system)
        try:
            return Answer(await self._model.ask(request), seconds=last_call_seconds.get())
        except ModelError as error:
            return Answer(error=error.message, seconds=last_call_seconds.get())


def _is_chat(value: Json) -> bool:
    is_list = isinstance(value, list) and len(value) > 0
    return is_list and all(isinstance(item, dict) and "role" in item for item in value)
