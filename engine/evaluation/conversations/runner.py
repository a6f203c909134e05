"""One case, run to the end of its conversation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from llmobs_tui.engine.apps.app import SPENDING, App, AppResult, Session, in_session
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import ConversationConfig
from llmobs_tui.engine.core.conversation import (
    UNREAD,
    Message,
    ToolCall,
    ends_in_answer,
    is_chat,
    is_unread,
    tool_calls_of,
    words_of,
)
from llmobs_tui.engine.core.messages import text_message
from llmobs_tui.engine.core.results import ConversationCounts
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.evaluation.conversations.recording import Recording, calls_with_results
from llmobs_tui.engine.evaluation.conversations.returned import joined, new_messages, steps_in
from llmobs_tui.engine.evaluation.conversations.simulator import (
    Simulator,
    SimulatorFailed,
    UserTurn,
)
from llmobs_tui.engine.models.chat import SIGNED, replayable
from llmobs_tui.engine.models.seen import new_tool_steps
from llmobs_tui.engine.store.events import OutputRecorded

MOST_STEPS = 30  # calls of a prompt app's model in one turn, unless the log needed more


@dataclass(slots=True)
class Rerun(AppResult):
    """Its trace is all that followed the case's input, but for the last answer."""

    counts: ConversationCounts = field(default_factory=ConversationCounts)


async def rerun(
    app: App,
    case: Case,
    config: ConversationConfig,
    simulator: Simulator,
    *,
    tools: Sequence[Fields],
    retries: int,
    shown: Callable[[Json], Json] = lambda output: output,
) -> Rerun:
    """`shown` is the part of a structured answer that a user would see.

    Raises as `App.answer` does. Nothing is recorded then, so a resume starts the case again.
    """

    async def play(session: Session) -> Rerun:
        session.case_input, session.tools = case.input, tools
        return await _Conversation(app, session, case, config, simulator, shown).run()

    return await in_session(play, retries)


class _Conversation:
    def __init__(
        self,
        app: App,
        session: Session,
        case: Case,
        config: ConversationConfig,
        simulator: Simulator,
        shown: Callable[[Json], Json],
    ) -> None:
        self._shown = shown
        self._app = app
        self._session = session
        self._config = config
        self._simulator = simulator
        self._scenario = case.scenario
        start = _start_of(case)
        self._log = case.log or ([] if case.scenario else start)
        self._recording = Recording(self._log, start)
        self._logged_turns = _user_turns(self._log, len(start))
        self._most_steps = max(MOST_STEPS, 2 * _most_steps_in(self._log))
        self._most_turns = config.most_turns(sum(each["role"] == "user" for each in self._log))
        self._history = _for_app(start)
        self._heard = list(start)  # by the user, who is not among the app's own helpers
        self._new: list[Message] = []
        self._output: Json = ""
        self._calls: list[AppResult] = []
        self._turns = 0
        self._is_cut_short = False

    async def run(self) -> Rerun:
        try:
            await self._talk()
        except SimulatorFailed as fault:
            return self._result(str(fault), simulator_failed=True)
        return self._result(self._calls[-1].error)

    async def _talk(self) -> None:
        has_begun = not self._scenario or any(each["role"] == "user" for each in self._history)
        turn = UserTurn([]) if has_begun else await self._next_turn()
        while True:
            self._turns += 1
            self._add(turn.messages)
            self._heard += turn.messages
            if not await self._answer() or turn.is_last:
                return
            turn = await self._next_turn()
            self._is_cut_short = bool(turn.messages) and self._turns == self._most_turns
            if self._is_cut_short or not turn.messages:
                return

    async def _next_turn(self) -> UserTurn:
        if self._config.replay == "simulated":
            return await self._simulator.user_turn(self._scenario, self._log, self._heard)
        return UserTurn(next(self._logged_turns, []) if self._config.replay == "logged" else [])

    async def _answer(self) -> bool:
        """Whether the app came to the end of its turn."""
        for _ in range(self._most_steps):
            self._calls.append(result := await self._app.answer(self._history, self._session))
            if result.error is not None:
                return False
            if result.messages is None:
                self._take_turn(result)
                return True
            self._add(result.messages)
            if ends_in_answer(result.messages):
                self._output = result.output
                return True
            for call, given in calls_with_results(result.messages):
                if given is None:
                    self._add([await self._stand_in(call)])
        self._is_cut_short, self._output = True, ""
        return False

    def _take_turn(self, result: AppResult) -> None:
        """Of an app that runs its own tools."""
        output = "" if result.output in (None, []) else result.output
        said = new_messages(output, self._history)
        steps = new_messages(result.trace, self._history)
        if steps is None:
            steps = steps_in(result.trace, len(self._history))
        if said is None:
            said, self._output = [text_message("assistant", output)], output
        else:
            self._output = words_of(said[-1]) if ends_in_answer(said) else ""
        # The app keeps these to itself, so they are no part of what it is given next.
        if result.seen_trace and not any(map(tool_calls_of, said)):
            earlier = [call for each in self._calls[:-1] for call in each.calls]
            self._new += new_tool_steps(result.calls, earlier, self._history)
        self._add(added := joined(steps, said))
        if isinstance(output, dict) and ends_in_answer(added) and self._output is output:
            self._heard[-1] = text_message("assistant", self._shown(output))
        if not ends_in_answer(added):
            self._heard.append(text_message("assistant", ""))
        if any(given is None for _, given in calls_with_results(added)):
            self._history = replayable(self._history)  # or the app's provider would refuse it

    async def _stand_in(self, call: ToolCall) -> Message:
        result = {"role": "tool", "tool_call_id": call.id, "name": call.name}
        if logged := self._recording.result_of(call):
            kept = {key: logged[key] for key in ("content", "is_error") if key in logged}
            # A log that was itself a re-run may hold results that no tool gave.
            is_invented = logged.get("origin") == "invented"
            return result | kept | {"origin": "invented" if is_invented else "recorded"}
        tools = self._session.tools
        content = await self._simulator.tool_result(call, tools, self._log, self._history)
        return result | {"content": content, "origin": "invented"}

    def _add(self, messages: list[Message]) -> None:
        self._new += (_without(SIGNED, each) for each in messages)
        self._history = self._history + _for_app(messages)
        self._heard += (each for each in messages if each["role"] == "assistant")

    def _result(self, error: str | None, *, simulator_failed: bool = False) -> Rerun:
        origins = [each.get("origin") for each in self._new]
        counts = ConversationCounts(
            turns=self._turns,
            tool_calls=sum(len(tool_calls_of(each)) for each in self._new),
            recorded=origins.count("recorded"),
            invented=origins.count("invented"),
            cut_short=self._is_cut_short,
            simulator_failed=simulator_failed,
        )
        result = Rerun(trace=self._new, error=error, counts=counts)
        if error is None:
            result.output = self._output
            if ends_in_answer(self._new) and (thoughts := self._new.pop().get("reasoning")):
                self._new.append({"role": "assistant", "content": "", "reasoning": thoughts})
        result.seconds = sum(each.seconds for each in self._calls)
        result.calls = [call for each in self._calls for call in each.calls]
        result.untied = sum(each.untied for each in self._calls)
        for name in SPENDING:
            # A figure can be scored, so a sum over some of the answers must not pass for the whole.
            given = [getattr(each, name) for each in self._calls if each.error is None]
            given += filter(None, (getattr(each, name) for each in self._calls if each.error))
            setattr(result, name, sum(given) if given and None not in given else None)
        return result


def never_answered(output: OutputRecorded) -> bool:
    """Whether it was stopped in a loop of tool calls, with the user still waiting."""
    is_cut_short = output.conversation is not None and output.conversation.cut_short
    return is_cut_short and output.output == "" and output.trace[-1]["role"] == "tool"


def _start_of(case: Case) -> list[Message]:
    if is_chat(case.input) or case.input == []:
        return list(case.input)
    return [text_message("user", case.input)]


def _user_turns(log: Sequence[Message], start: int) -> Iterator[list[Message]]:
    """Messages with no answer between them are one turn, unless the log holds no answer at all."""
    is_script = all(each["role"] != "assistant" for each in log)
    for role, messages in groupby(log[start:], lambda each: each["role"]):
        if role == "user":
            turn = [{"origin": "logged"} | each for each in messages]
            yield from ([each] for each in turn) if is_script else [turn]


def _most_steps_in(log: Sequence[Message]) -> int:
    turns = groupby(log, lambda each: each["role"] == "user")
    return max((sum(each["role"] == "assistant" for each in turn) for _, turn in turns), default=0)


def _for_app(messages: Sequence[Message]) -> list[Message]:
    readable = [_without("origin", each) for each in messages if each["role"] != UNREAD]
    for message in readable:
        if isinstance(parts := message.get("content"), list):
            message["content"] = [part for part in parts if not is_unread(part)]
    return readable


def _without(key: str, message: Message) -> Message:
    return {name: value for name, value in message.items() if name != key}
