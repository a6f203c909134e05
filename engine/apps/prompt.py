"""The app that is only a system prompt."""

import re
from collections.abc import Sequence
from pathlib import Path

from llmobs_tui.engine.apps.app import AppResult, AppUnusable
from llmobs_tui.engine.core.conversation import is_chat
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import bounded_lines
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.models.chat import (
    CallTally,
    ChatReply,
    ChatRequest,
    Model,
    ModelError,
    Usage,
)

_PLACEHOLDER = re.compile(r"\{\{ *+(\w[\w .-]{0,200})\}\}")


class PromptApp:
    """The model meters, times out and retries each call."""

    def __init__(self, file: Path, model: Model) -> None:
        try:
            self._template = "".join(bounded_lines(file))
        except InputError as error:
            raise AppUnusable(error.message) from None
        self._file_name = file.name
        self._model = model
        model.expect_new_cost()

    async def answer(self, case_input: Json) -> AppResult:
        system = _PLACEHOLDER.sub(lambda found: self._filled(found, case_input), self._template)
        if is_chat(case_input):
            request = ChatRequest(system, case_input)
        else:
            request = ChatRequest.of(as_text(case_input), system)
        tally = CallTally()
        try:
            result = _result_of(await self._model.complete(request, tally))
        except ModelError as error:
            result = AppResult(error=error.message)
        result.seconds = tally.seconds
        _add_spending(result, tally.usages)
        return result

    def _filled(self, placeholder: re.Match[str], case_input: Json) -> str:
        name = placeholder[1].rstrip()
        try:
            value = _field(case_input, name)
        except (LookupError, TypeError):
            self._model.warn(
                f"placeholder:{name}",
                f"{self._file_name} holds {placeholder[0]}, but a case's input has no field of "
                "that name, so it is sent as it stands. To give an input fields, list its columns "
                "as `input = [...]` under [data].",
            )
            return placeholder[0]
        return "" if value is None else as_text(value)


def _field(value: Json, name: str) -> Json:
    """A dot goes into a nested object, unless a field has the whole name."""
    if isinstance(value, dict) and name in value:
        return value[name]
    outer, _, inner = name.partition(".")
    return _field(value[outer], inner)


def _result_of(reply: ChatReply) -> AppResult:
    output: Json = reply.text
    if reply.tool_calls:
        calls = list(reply.tool_calls)
        output = {"role": "assistant", "content": reply.text or None, "tool_calls": calls}
    if not reply.thoughts:
        return AppResult(output)
    return AppResult(output, [{"role": "assistant", "content": "", "reasoning": reply.thoughts}])


def _add_spending(result: AppResult, usages: Sequence[Usage]) -> None:
    """A case's figures can be scored, so they are measured in full or else unknown."""
    if not usages or any(each.is_estimate or each == Usage() for each in usages):
        return
    result.input_tokens = sum(each.input_tokens for each in usages)
    result.output_tokens = sum(each.output_tokens for each in usages)
    costs = [each.usd for each in usages if each.usd is not None]
    if len(costs) == len(usages):
        result.cost_usd = sum(costs)
