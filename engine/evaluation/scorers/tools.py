"""The tools scorer: whether the app made the reference's calls, and no others.

Only the app's own calls count, so none of those in the case's input. A call counts whatever its
result was, but one that failed and was then made again, just as before, counts once.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.config.experiment import NamedMetric
from llmobs_tui.engine.core.conversation import (
    Message,
    is_chat,
    reports_error,
    tool_calls_of,
    unread_in,
)
from llmobs_tui.engine.core.messages import first_of, reply_messages
from llmobs_tui.engine.core.values import Json, counted, listed
from llmobs_tui.engine.evaluation.scorers.build import Answer, BuiltInScorer, CaseSample
from llmobs_tui.engine.evaluation.scorers.reading import (
    ARGUMENT_KEYS,
    UnusableReference,
    as_list,
    quoted,
    same,
    spelled,
)

_NAME = re.compile(r"[\w.:/-]+")
_NAME_KEYS = ("name", "tool", "tool_name")
_LONGEST_PRINTED = 100_000
_FORM = 'is no list of calls, such as ["refund"] or [{"name": "refund", "arguments": {"id": 7}}]'


@dataclass(frozen=True)
class _Call:
    name: str
    arguments: Json = None  # None: a reference that leaves them open

    def __str__(self) -> str:
        name = self.name if _NAME.fullmatch(self.name) else quoted(self.name)
        return f"{name} {quoted(self.arguments)}" if self.arguments else name

    def is_met_by(self, made: "_Call") -> bool:
        return self.name == made.name and not self.differences(made)

    def differences(self, made: "_Call") -> list[str]:
        """In the arguments that this call gives."""
        got = made.arguments if isinstance(made.arguments, dict) else {}
        return [
            f"{quoted(key)} is {quoted(got[key]) if key in got else 'missing'}, not {quoted(value)}"
            for key, value in (self.arguments or {}).items()
            if not same(got.get(key), value)
        ]


class Tools(BuiltInScorer):
    reference_is_answer = False

    @property
    def _forbids_alone(self) -> bool:
        return bool(self.metric.forbid) and not (self.metric.allow or self.metric.ordered)

    @property
    def _is_a_guard(self) -> bool:
        """A further metric that only forbids, while [scorer] compares with the references."""
        return self._forbids_alone and isinstance(self.metric, NamedMetric)

    def check_reference(self, case: Case) -> None:
        self._wanted(case)

    def warnings(self, sample: CaseSample) -> Iterator[str]:
        if some := sample.where(lambda c: self._forbidden(self._wanted(c) or [])):
            yield f"{some}, the reference asks for a call that `forbid` names, so it cannot pass."
        some = sample.where(lambda c: c.expected is not None and self._wanted(c) is None)
        if some and not self._is_a_guard:
            yield f"{some}, the reference is no list of calls, so tools checks only `forbid`."

    def part_of(self, case: Case, output: Json) -> Json:
        """No call is missed for standing beside the `field`."""
        part = super().part_of(case, output)
        with suppress(ValueError):
            if not isinstance(part, Unscored) and _made(_as_messages(part) or []):
                return part
        return output

    async def grade(self, case: Case, answer: Answer, notes: Sequence[str]) -> Score | Unscored:
        if (wanted := self._wanted(case)) is None and not self.metric.forbid:
            return Unscored("The case has no reference to compare with.")
        try:
            made = _made(_own_messages(case, answer))
        except ValueError as fault:
            return Unscored(f"The app's calls cannot be told: {fault}.")
        if forbidden := self._forbidden(made):
            return Score(0.0, f"Made a forbidden call: {listed(list(map(str, forbidden)))}.")
        if wanted is None:
            return Score(1.0, f"Made {counted(len(made), 'call')}, and none that is forbidden.")
        if faults := self._faults(wanted, made):
            return Score(0.0, faults)
        return Score(1.0, f"Made the reference's {counted(len(wanted), 'call')}, and no other.")

    def _wanted(self, case: Case) -> list[_Call] | None:
        """With `forbid` alone, a reference may be there for another scorer."""
        expected = case.expected
        if expected is None or self._is_a_guard:
            return None
        if not self._forbids_alone:
            return _reference(expected)
        with suppress(UnusableReference):
            if not isinstance(expected, str) or expected.lstrip().startswith(("[", "{")):
                return _reference(expected)
        return None

    def _forbidden(self, calls: list[_Call]) -> list[_Call]:
        return [call for call in calls if _is_named(call, self.metric.forbid)]

    def _faults(self, wanted: list[_Call], made: list[_Call]) -> str:
        pairs = _paired(wanted, made)
        missing = [call for place, call in enumerate(wanted) if place not in pairs.values()]
        others = [call for place, call in enumerate(made) if place not in pairs]
        faults = []
        for call in missing:
            if near := next((each for each in others if each.name == call.name), None):
                others.remove(near)
                faults.append(f"In {call.name}, {listed(call.differences(near))}.")
            else:
                faults.append(f"Did not call {call}.")
        if extra := [str(call) for call in others if not _is_named(call, self.metric.allow)]:
            faults.append(f"Also called {listed(extra)}.")
        if not faults and self.metric.ordered and not _is_in_order(wanted, made):
            faults.append(f"The calls are not in the order {listed([c.name for c in wanted])}.")
        return " ".join(faults)


def _is_named(call: _Call, patterns: list[str]) -> bool:
    return any(fnmatchcase(call.name, pattern) for pattern in patterns)


def _is_in_order(wanted: list[_Call], made: list[_Call]) -> bool:
    rest = iter(made)
    return all(any(map(call.is_met_by, rest)) for call in wanted)


def _paired(wanted: list[_Call], made: list[_Call]) -> dict[int, int]:
    """As many pairs as there can be, by the place of the call that was made.

    A reference that leaves the arguments open gives up its call to one that needs just that call.
    """
    pairs: dict[int, int] = {}
    fits = [[n for n, each in enumerate(made) if call.is_met_by(each)] for call in wanted]

    def pair(place: int, tried: set[int]) -> bool:
        for other in sorted(fits[place], key=pairs.__contains__):
            if other not in tried:
                tried.add(other)
                if other not in pairs or pair(pairs[other], tried):
                    pairs[other] = place
                    return True
        return False

    for place in range(len(wanted)):
        pair(place, set())
    return pairs


def _reference(expected: Json) -> list[_Call]:
    items = as_list(expected)
    if items is None and isinstance(items := spelled(expected), str):
        items = _printed(items.strip())
    if isinstance(items, dict):
        items = items.get("tool_calls") or [] if "tool_calls" in items else [items]
    if not isinstance(items, list):
        raise UnusableReference(_FORM)
    return list(map(_wanted_call, items))


def _printed(cell: str) -> Json:
    """A list as Python prints it, or names with commas between them."""
    if cell.startswith(("[", "{")) and len(cell) <= _LONGEST_PRINTED:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell)
    return [name.strip() for name in cell.removeprefix("[").removesuffix("]").split(",")]


def _wanted_call(item: Json) -> _Call:
    fields = _fields_of(item) if isinstance(item, dict) else {"name": item}
    name, given = first_of(fields, *_NAME_KEYS), first_of(fields, *ARGUMENT_KEYS)
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UnusableReference(f"{_FORM}. For none, write []")
    if given is None and (key := next((k for k, v in fields.items() if isinstance(v, dict)), None)):
        raise UnusableReference(f'has {quoted(key)} in a call, where it needs "arguments"')
    if not isinstance(arguments := spelled(given), dict | None):
        raise UnusableReference(f"has arguments of {name} that are no object")
    return _Call(name, arguments)


def _fields_of(call: dict[str, Json]) -> dict[str, Json]:
    return call["function"] if isinstance(call.get("function"), dict) else call


def _own_messages(case: Case, answer: Answer) -> list[Message]:
    """All that followed the input. Raises `ValueError` where a call might be hidden in it."""
    trace = answer.trace
    # Frameworks return the whole history, and the last message both there and as the output.
    if is_chat(case.input) and is_chat(trace) and trace[: len(case.input)] == case.input:
        trace = trace[len(case.input) :]
    if (steps := _as_messages(trace) if trace else []) is None:
        raise ValueError(
            f"its trace {quoted(trace)} is no list of chat messages or of {{name, arguments}}"
        )
    last = _as_messages(answer.output) or []
    messages = steps if last and steps[-len(last) :] == last else [*steps, *last]
    if unread := unread_in(each for each in messages if each["role"] not in ("user", "tool")):
        raise ValueError(f"its messages hold {unread[0]}, which was not understood")
    return messages


def _as_messages(value: Json) -> list[Message] | None:
    """Messages in any provider's shape, or bare calls."""
    if isinstance(value, str):
        return None
    items = value if isinstance(value, list) else [value]
    calls = [_fields_of(item) for item in items if isinstance(item, dict) and "role" not in item]
    if len(calls) == len(items) > 0 and all(map(_is_call, calls)):
        named = ((first_of(c, *_NAME_KEYS), first_of(c, *ARGUMENT_KEYS)) for c in calls)
        bare = [{"name": name, "arguments": arguments or {}} for name, arguments in named]
        return [{"role": "assistant", "tool_calls": bare}]
    return reply_messages(value)


def _is_call(fields: dict[str, Json]) -> bool:
    has_arguments = "tool" in fields or any(key in fields for key in ARGUMENT_KEYS)
    return isinstance(first_of(fields, *_NAME_KEYS), str) and has_arguments


def _made(messages: list[Message]) -> list[_Call]:
    made: list[_Call] = []
    failed: list[_Call] = []
    waiting: list[tuple[str, _Call]] = []  # for their results, with their ids
    for message in messages:
        if message["role"] == "tool":
            answered = message.get("tool_call_id") or ""
            if found := next((each for each in waiting if each[0] == answered), None):
                waiting.remove(found)
                failed += [found[1]] if reports_error(message) else []
        for each in tool_calls_of(message):
            call = _Call(each.name, spelled(each.arguments or "{}"))
            waiting.append((each.id, call))
            if call in failed:
                failed.remove(call)
                made.remove(call)
            made.append(call)
    return made
