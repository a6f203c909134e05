"""The app that is only a system prompt."""

from pathlib import Path

from llmobs_tui.engine.apps.app import AppResult, AppUnusable
from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.json_input import bounded_lines
from llmobs_tui.engine.base.values import Json, as_text
from llmobs_tui.engine.models.calling import last_call_seconds
from llmobs_tui.engine.models.chat import ChatRequest, Model, ModelError


class PromptApp:
    """The model meters, times out and retries each call."""

    def __init__(self, file: Path, model: Model) -> None:
        try:
            self._system = "".join(bounded_lines(file))
        except InputError as error:
            raise AppUnusable(error.message) from None
        self._model = model

    async def answer(self, case_input: Json) -> AppResult:
        if _is_chat(case_input):
            request = ChatRequest(self._system, case_input)
        else:
            request = ChatRequest.of(as_text(case_input), self._system)
        try:
            return AppResult(await self._model.ask(request), seconds=last_call_seconds.get())
        except ModelError as error:
            return AppResult(error=error.message, seconds=last_call_seconds.get())


def _is_chat(value: Json) -> bool:
    is_list = isinstance(value, list) and len(value) > 0
    return is_list and all(isinstance(item, dict) and "role" in item for item in value)
