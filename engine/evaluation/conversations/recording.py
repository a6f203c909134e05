"""What a log knows of tools: the results of its calls, and what the tools must have looked like."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmobs_tui.engine.core.conversation import Message, ToolCall, tool_calls_of
from llmobs_tui.engine.core.messages import payload
from llmobs_tui.engine.core.values import Fields, Json

# A tool whose name has none of these words at either end may write.
_READS = (
    *("get", "list", "search", "find", "fetch", "read", "look", "lookup", "retrieve", "view"),
    *("show", "describe", "count", "calculate", "think", "status", "details", "info"),
)
_WRITES = ("set", "update", "change", "edit", "modify", "add", "create", "delete", "remove", "mark")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", dict: "object"}


class _Key(NamedTuple):
    """The same for two calls that differ only in spacing, the order of keys, or 5 for 5.0."""

    name: str
    arguments: str

    @classmethod
    def of(cls, call: ToolCall) -> "_Key":
        return cls(call.name, json.dumps(_plain(payload(call.arguments or "{}")), sort_keys=True))

    @property
    def may_write(self) -> bool:
        words = [word.lower() for word in _WORD.findall(self.name.rpartition("__")[2])] or [""]
        return words[0] in _WRITES or not (words[0] in _READS or words[-1] in _READS)

    def may_change(self, other: "_Key") -> bool:
        """A call that names nothing, such as `get_cart()`, may be about anything."""
        own, others = (set(_values(json.loads(each.arguments))) for each in (self, other))
        is_related = bool(own & others) or not (own and others)
        return self.may_write and self.name != other.name and is_related


@dataclass(frozen=True)
class _Logged:
    key: _Key
    result: Message
    writes_before: frozenset[_Key]


class Recording:
    """Answers one conversation's calls from its log, for as long as the log holds for them."""

    def __init__(self, log: Sequence[Message], start: Sequence[Message]) -> None:
        """`start`: the part of the conversation that is taken as having happened."""
        self._logged: list[_Logged] = []
        writes: frozenset[_Key] = frozenset()
        for call, result in calls_with_results(log):
            key = _Key.of(call)
            if result is not None:
                self._logged.append(_Logged(key, result, writes))
            writes |= {key} if key.may_write else set()
        self._made = [_Key.of(call) for call, _ in calls_with_results(start)]
        self._invented: list[_Key] = []

    def result_of(self, call: ToolCall) -> Message | None:
        """None where the result has to be invented."""
        key, made = _Key.of(call), self._made.copy()
        self._made.append(key)
        found = [each for each in self._logged if each.key == key]
        if not found or any(each.may_change(key) for each in self._invented):
            self._invented.append(key)
            return None
        # Of several, those that came after the same writes, in their order.
        writes = {each for each in made if each.may_write}
        least = min(len(each.writes_before ^ writes) for each in found)
        closest = [each for each in found if len(each.writes_before ^ writes) == least]
        due = (each for each in found[made.count(key) :] if each in closest)
        return next(due, closest[-1]).result


def calls_with_results(messages: Sequence[Message]) -> list[tuple[ToolCall, Message | None]]:
    """Logs reuse ids or leave them out, so a result is for one of the latest calls."""
    calls: list[ToolCall] = []
    results: dict[int, Message] = {}
    waiting: list[int] = []
    for message in messages:
        made = tool_calls_of(message)
        waiting = [*range(len(calls), len(calls) + len(made)), *waiting]
        calls += made
        if message["role"] == "tool":
            wanted = message.get("tool_call_id")
            fitting = (i for i in waiting if calls[i].id == wanted or not (calls[i].id and wanted))
            if (place := next(fitting, None)) is not None:
                results[place] = message
                waiting.remove(place)
        elif message["role"] == "user":
            waiting = []
    return [(call, results.get(place)) for place, call in enumerate(calls)]


def inferred_tools(logs: Iterable[Sequence[Message]]) -> list[Fields]:
    """For logs that have calls and no definitions: each tool's name, and its arguments' types."""
    calls: dict[str, list[Fields]] = {}
    for log in logs:
        for call, _ in calls_with_results(log):
            if call.name and isinstance(arguments := payload(call.arguments or "{}"), dict):
                calls.setdefault(call.name, []).append(arguments)
    return [
        {"type": "function", "function": {"name": name, "parameters": _schema(calls[name])}}
        for name in sorted(calls)
    ]


def _schema(values: list[Json]) -> Fields:
    values = [each for each in values if each is not None]
    alike = [each for each in values if type(each) is type(values[0])]
    if alike and isinstance(alike[0], list):
        return {"type": "array", "items": _schema([item for each in alike for item in each])}
    if alike and isinstance(alike[0], dict):
        names = sorted({name for each in alike for name in each})
        return {
            "type": "object",
            "properties": {name: _schema([each.get(name) for each in alike]) for name in names},
            "required": [name for name in names if all(name in each for each in alike)],
        }
    return {"type": _TYPES[type(alike[0])] if alike else "string"}


def _plain(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _values(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _values(each)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
