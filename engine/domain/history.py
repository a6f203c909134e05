"""A conversation as it grows from calls to a model, each of which repeats some of what came before.

A call may resend the whole history, a window of it, or only the newest message.
"""

from collections import Counter
from dataclasses import dataclass
from unicodedata import normalize

from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.domain.conversation import (
    INSTRUCTIONS,
    Message,
    ends_in_answer,
    text_of,
    tool_calls_of,
)
from llmobs_tui.engine.domain.messages import payload, tool_call, tool_result

_REACH = 200  # how many messages back a tool's call, or a repeated message, is looked for


@dataclass(frozen=True, slots=True)
class ToolRun:
    call_id: str  # blank where the source does not say which call it answers
    span_id: str
    name: str
    arguments: Json
    result: Json
    failed: bool


def key_of(message: Message) -> tuple[str, ...]:
    """The same for a message as it was received and as it is sent again, however it is spelled."""
    if message["role"] == "tool" and message["tool_call_id"]:
        return "result", message["tool_call_id"]
    names = (call["function"]["name"] for call in message.get("tool_calls", ()))
    return message["role"], normalize("NFC", text_of(message).strip()), *names


class History:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.later_prompts: list[str] = []  # what later calls had in the first one's place
        self._keys: list[tuple[str, ...]] = []
        self._counts: Counter[tuple[str, ...]] = Counter()
        self._turn = 0  # where the present trace's messages begin
        self._prompts: set[str] = set()
        self._claimed: set[tuple[int, int]] = set()  # the tool calls whose run is known

    @property
    def is_answered(self) -> bool:
        return len(self.messages) > self._turn and ends_in_answer(self.messages)

    def holds(self, message: Message) -> bool:
        return key_of(message) in self._counts

    def begin_turn(self) -> None:
        """A message that got no answer may be sent again, and is then not a new one."""
        self._turn = len(self.messages)
        while self._turn and self.messages[self._turn - 1]["role"] != "assistant":
            self._turn -= 1

    def extend(self, messages: list[Message]) -> None:
        for message in messages:
            self._insert(len(self.messages), message)

    def add_sent(self, sent: list[Message]) -> None:
        sent = self._less_prompt(sent)
        keys = [key_of(message) for message in sent]
        first, place = self._overlap(keys)
        unmatched = Counter(self._keys[max(place, len(self._keys) - len(keys) - _REACH) :])
        for message, key in zip(sent[first:], keys[first:], strict=True):
            if unmatched[key]:
                unmatched[key] -= 1
            else:
                self._insert(len(self.messages), message)

    def add_received(self, received: list[Message]) -> None:
        if any(message["role"] == "user" for message in received):
            self.add_sent(received)  # a graph returns its whole state
        elif self._keys[-len(received) :] != [key_of(message) for message in received]:
            self.extend(received)  # else two libraries recorded one call

    def add_tool_run(self, run: ToolRun) -> None:
        """Marks its result if it failed, and adds what no call to the model shows."""
        found = self._call_of(run)
        if found is None:
            place = len(self.messages) - 1 if self.is_answered else len(self.messages)
            call = tool_call(run.call_id or run.span_id, run.name, run.arguments)
            self._insert(place, {"role": "assistant", "content": None, "tool_calls": [call]})
            found = place, 0
        place, number = found
        self._claimed.add((id(self.messages[place]), number))
        call_id = self.messages[place]["tool_calls"][number]["id"]
        end = place + 1
        while end < len(self.messages) and self.messages[end]["role"] == "tool":
            end += 1
        results = self.messages[place + 1 : end]
        if call_id and all(each["tool_call_id"] for each in results):
            results = [each for each in results if each["tool_call_id"] == call_id]
        else:
            results = results[number:]
        if not results:
            self._insert(end, tool_result(call_id, run.result, failed=run.failed))
        elif run.failed:
            results[0]["is_error"] = True

    def _less_prompt(self, sent: list[Message]) -> list[Message]:
        """The first system prompt is shown. One that only has a new date in it is no new turn."""
        count = next((n for n, each in enumerate(sent) if each["role"] not in INSTRUCTIONS), 0)
        is_first = not self._prompts
        for place, message in enumerate(sent[:count]):
            if (text := text_of(message)) not in self._prompts:
                self._prompts.add(text)
                if is_first:
                    self._insert(place, message)
                    self._turn += 1
                else:
                    self.later_prompts.append(text)
        return sent[count:]

    def _overlap(self, keys: list[tuple[str, ...]]) -> tuple[int, int]:
        """The places, in what was sent and here, after the last answer that both have."""
        counts = Counter(keys)
        for index in reversed(range(len(keys))):
            key = keys[index]
            # "Anything else?" may be said twice, and be known here only once.
            if key[0] == "assistant" and self._counts[key] >= counts[key]:
                place = next(p for p in reversed(range(len(self._keys))) if self._keys[p] == key)
                return index + 1, place + 1
            counts[key] -= 1
        # An app may resend an answer in other words than the model's, so the questions count too.
        has_history = any(key[0] == "assistant" for key in keys)
        return 0, 0 if has_history else self._turn

    def _call_of(self, run: ToolRun) -> tuple[int, int] | None:
        """By its id, else by its name and arguments, else the first of that name."""
        ranked = []
        for place in range(max(self._turn - 1, len(self.messages) - _REACH, 0), len(self.messages)):
            message = self.messages[place]
            for number, call in enumerate(tool_calls_of(message)):
                has_id = bool(run.call_id) and call.id == run.call_id
                if (has_id or call.name == run.name) and (id(message), number) not in self._claimed:
                    is_alike = payload(call.arguments) == run.arguments
                    ranked.append((not has_id, not is_alike, -place, number))
        if not ranked:
            return None
        *_, place, number = min(ranked)
        return -place, number

    def _insert(self, place: int, message: Message) -> None:
        key = key_of(message)
        self.messages.insert(place, message)
        self._keys.insert(place, key)
        self._counts[key] += 1
