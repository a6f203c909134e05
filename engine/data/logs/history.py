"""A conversation as it grows from calls to a model, and the runs of tools that belong in it."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    Message,
    ToolCall,
    ends_in_answer,
    text_of,
    tool_calls_of,
)
from llmobs_tui.engine.core.messages import (
    at,
    mapping,
    payload,
    reply_messages,
    to_str,
    tool_call,
    tool_result,
)
from llmobs_tui.engine.core.messages.fields import is_blank
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.logs.spans import Span
from llmobs_tui.engine.data.logs.trace import Key, is_empty_reply, key_of, texts_in

_REACH = 200  # how many messages back a repeated one is looked for
_UNIQUE_ID = 9  # characters
_WORDS = re.compile(r"[\w-]+")


class History:
    """Each call may resend the whole history, a window of it, or only the newest message.

    A message keeps its place once it has one.
    """

    def __init__(self) -> None:
        self.prompt: list[Message] = []
        self.later_prompts: list[str] = []  # what later calls had in the first one's place
        self.messages: list[Message] = []
        self.raw_answers: list[str] = []  # the model's, where the app's version took their place
        self._reworded: dict[Key, Key] = {}
        self._keys: list[Key] = []
        self._counts: Counter[Key] = Counter()
        self._calls: set[tuple[str, str]] = set()
        self._turn = 0  # where the present trace's messages begin
        self._prompts: set[str] = set()

    @property
    def is_answered(self) -> bool:
        return len(self.messages) > self._turn and ends_in_answer(self.messages)

    def begin_turn(self) -> None:
        """A message that got no answer may be sent again, and is then not a new one."""
        self._turn = len(self.messages)
        while self._turn and self.messages[self._turn - 1]["role"] != "assistant":
            self._turn -= 1

    def add_sent(self, sent: list[Message]) -> None:
        sent = self.without_prompt(sent)
        keys = list(map(self._key, sent))
        first, place = self._overlap(keys)
        unmatched = Counter(self._keys[max(place, len(self._keys) - len(keys) - _REACH) :])
        size = len(self.messages)
        for message, key in zip(sent[first:], keys[first:], strict=True):
            calls = set(map(_identity, tool_calls_of(message)))
            if unmatched[key]:
                unmatched[key] -= 1
            elif len(self.messages) == size and self.reword(message):
                continue
            elif not (calls and calls <= self._calls):  # else they are resent in other groups
                self._append(message, key)

    def add_received(self, received: list[Message]) -> None:
        if any(message["role"] == "user" for message in received):
            self.add_sent(received)  # a graph returns its whole state
        elif self.messages[-len(received) :] != received:
            for message in received:
                self._append(message, self._key(message))

    def reword(self, message: Message) -> bool:
        """Whether it is the last answer as the app tidied it, and so has taken its place."""
        if not (ends_in_answer(self.messages) and ends_in_answer([message])):
            return False
        raw, key = self.messages[-1], key_of(message)
        old, new = _words_in(raw), _words_in(message)
        if not (old and new and (old <= new or new <= old)) or key == self._keys[-1]:
            return False
        self.raw_answers.append(text_of(raw))
        self._reworded.pop(key, None)
        self._reworded[self._keys[-1]] = key
        self._counts.update({self._keys[-1]: -1, key: 1})
        self.messages[-1], self._keys[-1] = raw | message, key
        return True

    def without_prompt(self, sent: list[Message]) -> list[Message]:
        """The first system prompt is shown. One that only has a new date in it is no new turn."""
        roles = (n for n, each in enumerate(sent) if each["role"] not in INSTRUCTIONS)
        count, is_first = next(roles, len(sent)), not self._prompts
        for message in sent[:count]:
            if (text := text_of(message)) not in self._prompts:
                self._prompts.add(text)
                if is_first:
                    self.prompt.append(message)
                else:
                    self.later_prompts.append(text)
        return sent[count:]

    def _key(self, message: Message) -> Key:
        return self._reworded.get(key := key_of(message), key)

    def _overlap(self, keys: list[Key]) -> tuple[int, int]:
        """The places, in what was sent and here, after the last answer that both have."""
        counts = Counter(keys)
        for index in reversed(range(len(keys))):
            key = keys[index]
            # "Anything else?" may be said twice, and be known here only once.
            if key[0] == "assistant" and self._counts[key] >= counts[key]:
                place = next(p for p in reversed(range(len(self._keys))) if self._keys[p] == key)
                exchange = self._keys[max(0, place - 1) : place + 1]
                alike = (n for n in range(index, 0, -1) if keys[n - 1 : n + 1] == exchange)
                return next(alike, index) + 1, place + 1
            counts[key] -= 1
        # An app may resend an answer in other words than the model's, so the questions count too.
        has_history = any(key[0] == "assistant" for key in keys)
        return 0, 0 if has_history else self._turn

    def _append(self, message: Message, key: Key) -> None:
        # A reply may be recorded as empty, or without its calls, and be whole when it is resent.
        last = self.messages[-1] if self.messages and key[0] == "assistant" else None
        is_fuller = "tool_calls" in message and last == {
            "role": key[0],
            "content": message["content"],
        }
        if last and (is_empty_reply(last) or is_fuller):
            message = self.messages.pop() | message
            self._counts[self._keys.pop()] -= 1
        self.messages.append(message)
        self._keys.append(key)
        self._counts[key] += 1
        self._calls |= {_identity(call) for call in tool_calls_of(message) if call.id}


def _words_in(message: Message) -> set[str]:
    """Of JSON, those of its texts."""
    text = text_of(message)
    return set(_WORDS.findall(" ".join(texts_in(payload(text))) or text))


def _identity(call: ToolCall) -> tuple[str, str]:
    """Some servers number the calls of each reply afresh, so a short id says little."""
    return call.id, call.name + (spelled(call.arguments) if len(call.id) < _UNIQUE_ID else "")


@dataclass(eq=False)
class ToolRun:
    span: Span
    call_id: str  # blank where the source does not say which call it answers
    arguments: Json
    result: Message

    @classmethod
    def of(cls, span: Span) -> "ToolRun":
        given, output, call_id = payload(span.input), payload(span.output), span.call_id
        if at(given, "type") == "tool_call" and "args" in given:  # LangChain passes the whole call
            given, call_id = given["args"], call_id or to_str(given.get("id"))
        if isinstance(given, dict) and isinstance(given.get("kwargs"), dict):
            is_positional = given.get("args") and not given["kwargs"]
            given = {"args": given["args"]} if is_positional else given["kwargs"]
        if isinstance(output, dict) and list(output) == ["output"]:
            output = output["output"]
        failed = span.error is not None
        reply = reply_messages(output) if isinstance(output, dict | list) else None
        if reply and len(reply) == 1 and reply[0]["role"] == "tool":  # it gave a whole message
            result = reply[0] | ({"is_error": True} if failed else {})
            return cls(span, call_id or to_str(result["tool_call_id"]), given, result)
        content = span.error if output in (None, "") else output
        return cls(span, call_id, given, tool_result("", content, failed=failed))

    @cached_property
    def names(self) -> set[str]:
        """A span's name is often more than its tool's, as in "execute_tool track"."""
        return {self.span.name, *_WORDS.findall(self.span.name)}

    @property
    def messages(self) -> list[Message]:
        """For a tool that no model asked for."""
        call_id = self.call_id or self.span.id
        call = tool_call(call_id, self.span.name, self.arguments)
        asked = {"role": "assistant", "content": None, "tool_calls": [call]}
        return [asked, self.result | {"tool_call_id": call_id}]

    def fit(self, call: ToolCall, result: Message | None = None) -> tuple[int, ...] | None:
        """Greater for a call that it is likelier to have answered. None for one that it did not."""
        has_id = bool(self.call_id) and call.id == self.call_id
        has_name = call.name in self.names
        arguments = payload(call.arguments)
        is_alike = arguments in (self.arguments, payload(at(self.arguments, "input")))
        if not (has_id or has_name or (is_alike and arguments)):
            return None
        shared = len(_values(arguments) & _values(self.arguments))
        gave = result is not None and text_of(result) == text_of(self.result)
        return has_id, has_name and is_alike, has_name, shared, gave


def _values(arguments: Json) -> set[str]:
    """As text, since a tool may have its arguments converted, by position, or with defaults."""
    given = at(arguments, "args") or mapping(arguments).values() or [arguments]
    return {to_str(value) for value in given} if not isinstance(given, int | float) else set()


@dataclass(eq=False)
class _Step:
    """One call of a tool, with all that is known of its outcome."""

    fields: Fields
    call: ToolCall
    result: Message | None = None
    run: ToolRun | None = None
    is_by_order: bool = False  # its result was paired with it so, and not by an id


class ToolSteps:
    """Puts each result after its call, and adds what only the tools' own spans show."""

    def __init__(self, messages: list[Message]) -> None:
        self.doubts: list[str] = []
        self._messages = messages
        self._steps: dict[int, list[_Step]] = {}  # by the place of their message
        self._placed: set[int] = set()  # the places of results
        self._own: dict[int, list[Message]] = defaultdict(list)
        waiting: list[_Step] = []
        results: list[int] = []
        for place, message in enumerate(messages):
            if message["role"] == "tool":
                results.append(place)
                continue
            self._answer_all(results, waiting)
            if calls := tool_calls_of(message):
                self._steps[place] = list(map(_Step, message["tool_calls"], calls))
                is_one_group = place - 1 in self._steps
                waiting = (waiting if is_one_group else []) + self._steps[place]
        self._answer_all(results, waiting)

    def pair(self, runs: list[ToolRun], places: range) -> list[ToolRun]:
        """With the calls at these places. Returns the runs that answer none of them."""
        if not runs:
            return []
        by_mark = defaultdict(list)
        for step in (step for place in places for step in self._steps.get(place, ())):
            for mark in {step.call.id, step.call.name, spelled(step.call.arguments)} - {""}:
                by_mark[mark].append(step)
        left = runs
        # The sure pairs come first, so that no other takes their calls.
        for needs in ("result", "call", "name"):
            left = [run for run in left if not self._take(run, by_mark, needs)]
        return left

    def add_own(self, run: ToolRun, place: int) -> None:
        """For a tool that the app ran itself."""
        self._own[place] += run.messages

    def add_retold(self, place: int, told: Message) -> None:
        """What the model was told of the calls at this place is the result of one that has none."""
        steps = [each for each in self._steps.get(place, ()) if not (each.result or each.run)]
        if len(steps) == 1 and told["role"] != "assistant":
            steps[0].result = tool_result("", text_of(told))

    def messages(self) -> list[Message]:
        done: list[Message] = []
        for place, message in enumerate(self._messages):
            done += self._own.get(place, ())
            if steps := self._steps.get(place):
                done += _with_results(message, steps)
            elif place not in self._placed:
                done.append(message)
        return done + self._own.get(len(self._messages), [])

    def _take(self, run: ToolRun, by_mark: dict[str, list[_Step]], needs: str) -> bool:
        fits = {}
        for mark in (run.call_id, spelled(run.arguments), *sorted(run.names)):
            steps = by_mark.get(mark, [])
            while steps and steps[0].run:
                del steps[0]
            for step in steps[:_REACH]:
                if not step.run and (fit := run.fit(step.call, step.result)):
                    fits[step] = fit
            if any(any(fit[:2]) for fit in fits.values()):
                break
        best = max(fits.values(), default=None)
        if best is None or (needs != "name" and not any(best[:2])):
            return False
        if needs == "result" and not best[-1]:  # of a run and its retry, the model got one
            return False
        first, *others = (step for step, fit in fits.items() if fit == best)
        matters = first.result is None or run.result.get("is_error")
        if matters and any(step.call.arguments != first.call.arguments for step in others):
            self.doubts.append(f"A run of {first.call.name} fits several of its calls.")
        first.run = run
        return True

    def _answer(self, step: _Step, place: int, waiting: list[_Step]) -> None:
        step.result = self._messages[place]
        waiting.remove(step)
        self._placed.add(place)

    def _answer_all(self, results: list[int], waiting: list[_Step]) -> None:
        ids = {place: self._messages[place]["tool_call_id"] for place in results}
        # ADK numbers calls and results apart, so that an id may match by chance.
        has_stranger = set(ids.values()) - {"", *(each.call.id for each in waiting)}
        are_shifted = has_stranger and len(results) == len(waiting)
        for place, given in () if are_shifted else ids.items():
            if step := next((e for e in waiting if given and e.call.id == given), None):
                self._answer(step, place, waiting)
        self._answer_in_order([place for place in results if place not in self._placed], waiting)
        results.clear()

    def _answer_in_order(self, strays: list[int], waiting: list[_Step]) -> None:
        """For results with no id, or with another of the call's two ids in the Responses API."""
        for place in strays:
            result = self._messages[place]
            alike = [each for each in waiting if each.call.name == result.get("name")] or waiting
            if result["tool_call_id"] and len(alike) > 1:
                self.doubts.append(
                    "Results have other ids than their calls, and are paired in order."
                )
            if alike:
                alike[0].is_by_order = True
                self._answer(alike[0], place, waiting)


def spelled(arguments: Json) -> str:
    """The same for the same arguments, however they are written."""
    value = payload(arguments)
    return (
        ""
        if is_blank(value)
        else to_str(sorted(value.items()) if isinstance(value, dict) else value)
    )


def _with_results(message: Message, steps: list[_Step]) -> list[Message]:
    calls, results = [], []
    seen: Counter[str] = Counter()
    # Results with no id may be resent in the order that they came, which the runs put right.
    told = {text_of(each.result): each.result for each in steps if each.result and each.is_by_order}
    ran = [text_of(each.run.result) for each in steps if each.run]
    if len(ran) == len(steps) and sorted(ran) == sorted(told):
        for step, text in zip(steps, ran, strict=True):
            step.result = told[text]
    for step in steps:
        call_id = step.call.id
        seen[call_id] += 1
        if call_id and seen[call_id] > 1:  # some gateways use the tool's name as the id
            call_id = f"{call_id}-{seen[call_id]}"
        calls.append(step.fields | {"id": call_id})
        run = step.run
        shown = run.result if run and (run.span.has_content or run.span.error) else None
        if result := step.result or shown:
            failed = {"is_error": True} if run and "is_error" in run.result else {}
            name = {} if call_id else {"name": step.call.name}
            results.append(result | name | {"tool_call_id": call_id} | failed)
    return [message | {"tool_calls": calls}, *results]
