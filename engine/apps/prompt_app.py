"""The simplest app: a prompt file for a model, perhaps with tools."""

import json
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from llmobs_tui.engine.apps.app import AppResult, AppUnusable, Session
from llmobs_tui.engine.apps.caller import Caller
from llmobs_tui.engine.apps.process import Site
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.conversation import Message, ToolCall, is_chat, tool_calls_of
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import parse_json, read_text, syntax_fault
from llmobs_tui.engine.core.messages import payload, tool_definitions, tool_result
from llmobs_tui.engine.core.values import Fields, Json, as_text
from llmobs_tui.engine.models.chat import (
    CallTally,
    ChatReply,
    ChatRequest,
    Model,
    ModelError,
    Usage,
)

_PLACEHOLDER = re.compile(r"\{\{ *+(\w[\w .-]{0,200})\}\}")
_NO_OBJECT = "Error: the arguments must be a JSON object."


class Prompt:
    """One version's files, as they were when it was read. Raises `AppUnusable`."""

    def __init__(self, file: Path, tools_file: Path | None = None) -> None:
        try:
            self._template = read_text(file)
            self.tools = read_tools(tools_file) if tools_file else None
        except InputError as error:
            raise AppUnusable(error.message) from None
        self.file_name = file.name

    @classmethod
    def at(cls, site: Site, app: AppConfig) -> "Prompt":
        assert app.prompt is not None
        return cls(site.file(app.prompt), site.file(app.tools) if app.tools else None)

    def filled(self, case_input: Json) -> tuple[str, list[re.Match[str]]]:
        """With the input's fields put in, and the placeholders for which it has none."""
        unfilled = []

        def value_of(placeholder: re.Match[str]) -> str:
            try:
                value = _field(case_input, placeholder[1].rstrip())
            except (LookupError, TypeError):
                unfilled.append(placeholder)
                return placeholder[0]
            return "" if value is None else as_text(value)

        return _PLACEHOLDER.sub(value_of, self._template), unfilled


def check_placeholders(file: Path, cases: Sequence[Case]) -> None:
    """Raises `InputError` for one that no case fills, and that is nearly a field's name."""
    fields = {name for case in cases if isinstance(case.input, dict) for name in case.input}
    for placeholder in _PLACEHOLDER.finditer(read_text(file) if fields and file.is_file() else ""):
        name = placeholder[1].rstrip()
        is_known = name in fields or name.partition(".")[0] in fields
        if not is_known and (meant := get_close_matches(name, fields, 1, 0.8)):
            raise InputError(
                f"{file.name} holds {placeholder[0]}, which no case has. Did you mean {meant[0]}?"
            )


def read_tools(file: Path) -> list[Fields]:
    """Raises `InputError`."""
    try:
        written = parse_json(read_text(file))
    except ValueError as error:
        cause = syntax_fault(error) if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"[app] tools: {file.name} is not valid JSON: {cause}") from None
    tools = tool_definitions(written)
    if len(tools) < (len(written) if isinstance(written, list) else 1):
        raise InputError(
            f"[app] tools: {file.name} must be a list of definitions with different names, such "
            'as [{"name": "get_order", "description": "…", "parameters": {"type": "object"}}].'
        )
    return tools


class PromptApp:
    """One call of the model for each answer. The model meters, times out and retries it."""

    def __init__(self, prompt: Prompt, model: Model, tool_results: Caller | None = None) -> None:
        self._prompt = prompt
        self._model = model
        self._tool_results = tool_results
        model.expect_new_cost()

    async def answer(self, case_input: Json, session: Session | None = None) -> AppResult:
        session = session or Session(case_input=case_input)
        if self._prompt.tools is not None:
            session.tools = self._prompt.tools
        messages = (
            case_input if is_chat(case_input) else ChatRequest.of(as_text(case_input)).messages
        )
        request = ChatRequest(self._system(session.case_input), messages, tools=session.tools)
        tally = CallTally()
        try:
            reply = await self._model.complete(request, tally)
        except ModelError as error:
            result = AppResult(error=error.message)
        else:
            result = _result_of(reply)
            result.messages = [reply.message]
        result.seconds = tally.seconds
        _add_spending(result, tally.usages)
        if result.messages and self._tool_results:
            await self._run_tools(result, messages, session)
        return result

    def _system(self, case_input: Json) -> str:
        system, unfilled = self._prompt.filled(case_input)
        for placeholder in unfilled:
            self._model.warn(
                f"placeholder:{placeholder[1].rstrip()}",
                f"{self._prompt.file_name} holds {placeholder[0]}, but a case's input has no field "
                "of that name, so it is sent as it stands. To give an input fields, list its "
                "columns as `input = [...]` under [data].",
            )
        return system

    async def _run_tools(
        self, result: AppResult, history: Sequence[Message], session: Session
    ) -> None:
        assert result.messages is not None
        calls = tool_calls_of(result.messages[0])
        # A case may start after calls that changed something, which a new session has not seen.
        is_new = calls and session.send is None
        earlier = [call for each in history for call in tool_calls_of(each)] if is_new else []
        for place, call in enumerate([*earlier, *calls]):
            message, seconds = await self._run_tool(call, session)
            if session.failure is not None:
                result.output, result.error = None, f"tool_results: {session.failure.error}"
                return
            if place >= len(earlier):
                result.messages.append(message | {"name": call.name, "origin": "function"})
                result.seconds += seconds

    async def _run_tool(self, call: ToolCall, session: Session) -> tuple[Message, float]:
        """What the function raises is the tool's error, which an agent has to deal with."""
        assert self._tool_results is not None
        if not isinstance(arguments := payload(call.arguments or "{}"), dict):
            return tool_result(call.id, _NO_OBJECT, failed=True), 0.0
        reply = await self._tool_results.answer([call.name, arguments], session)
        if reply.error is None:
            output = "null" if reply.output is None else reply.output
            return tool_result(call.id, output), reply.seconds
        if reply.loss is None:
            session.failure = None
            self._model.warn(
                "tool_results",
                "[app] tool_results raised an error, which the app was given as the tool's "
                f"result. The first: {reply.error.partition(':')[0]}, in a call of {call.name}.",
            )
        return tool_result(call.id, reply.error, failed=True), reply.seconds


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
