"""Reading outputs and references: lists, JSON, tool calls, patterns and marked answers."""

import ast
import re
import warnings
from collections import deque
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple
from unicodedata import normalize

import regex

from llmobs_tui.engine.core.case import Unscored
from llmobs_tui.engine.core.conversation import INSTRUCTIONS, is_chat, words_of
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, as_text, shorten
from llmobs_tui.engine.data.promptfoo import is_assertion_cell, unsupported

PATTERN_TIMEOUT_S = 1.0

_FENCE = re.compile(r"```\w*+(.*)```", re.DOTALL)
_LONGEST_PYTHON_LIST = 100_000
_STRING = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
# Python puts commas between the items, and NumPy, through which data sets are saved, only spaces.
_PRINTED_LIST = re.compile(rf"\[\s*+(?:{_STRING}[,\s]*+)++\]")
ARGUMENT_KEYS = ("arguments", "args", "kwargs", "input", "parameters")
_JSON_BEGINS = re.compile(r"""[\[{]\s*+["'\d\[{]|\A\s*+[\[{]""")
_ASSERTION_KEYS = {"type", "value", "weight", "threshold", "metric"}

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-z])\s*+")
_LONGEST_ANSWER = 1_000
_BETWEEN_BOXES = re.compile(r"\}(?:[ $,]|\\[()]|\\text\{|\b(?:or|and)\b\s*\}?)++")
_TAGGED = re.compile(r"<answer>([^<]*+)</answer>", re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####[ \t]*+([^\n]++)")
_ANNOUNCED = re.compile(
    r"(?:(?P<firm>\banswer(?: would be| should be| is)\b|final answer\b(?: is\b)?+"
    r"|答案[是为為]|答えは)|(?:\banswer|答案)[\"*_ ]{0,3}[:：=])(?:[\s:：*_\"`]|\\\[|\$\$)*+",
    re.IGNORECASE,
)
RETRACTED = re.compile(r"(?i)\b(?:wait[,.!]|actually,|correction:|my mistake|I was wrong)")


class UnusableReference(ValueError):
    """The scorer cannot compare anything with this reference. The message completes a sentence."""


def quoted(value: Json) -> str:
    """Short enough for a justification. Keys are masked first, as half of one would be missed."""
    text = shorten(redact(as_text(value)), 80)
    return f'"{text}"' if isinstance(value, str) else text


def composed(text: str) -> str:
    """Takes away differences that nobody can see."""
    return normalize("NFC", text.replace("\r\n", "\n"))


def tidy(text: str) -> str:
    return composed(text.strip())


def spelled(value: Json) -> Json:
    """A CSV cell and a model's reply are always text, whatever they stand for."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    fenced = _FENCE.fullmatch(text)
    with suppress(ValueError):
        return parse_json(fenced[1] if fenced else text)
    return value


def as_list(value: Json) -> list[Json] | None:
    """A list, or text that spells one: as JSON, or as pandas writes a list of texts to a CSV."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    text = value.strip()
    if text.startswith(("[", "```")) and isinstance(items := spelled(text), list):
        return items
    if len(text) <= _LONGEST_PYTHON_LIST and _PRINTED_LIST.fullmatch(text):
        with (
            suppress(ValueError, SyntaxError),
            warnings.catch_warnings(action="ignore"),  # about escapes such as \d
        ):
            return [ast.literal_eval(item) for item in re.findall(_STRING, text)]
    return None


def acceptable(expected: Json) -> list[Json]:
    """Against one answer, a list of plain values is several references."""
    is_squad = isinstance(expected, dict) and expected.keys() == {"text", "answer_start"}
    items = (
        (as_list(expected["text"]) or [expected["text"] or ""]) if is_squad else as_list(expected)
    )
    if items and all(isinstance(item, str | int | float) for item in items):
        return items
    return [expected]


def reference_text(value: Json) -> str:
    """Programs write a whole number as 7 or as 7.0, and mean the same."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e16
    return as_text(int(value) if is_whole else value)


def same(left: Json, right: Json) -> bool:
    """Equality as JSON has it: 1 is 1.0, but true is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        left, right = ({composed(key): each[key] for key in each} for each in (left, right))
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, str) and isinstance(right, str):
        return composed(left) == composed(right)
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)


def tool_calls(output: Json) -> list[dict[str, Json]]:
    """The name and the decoded arguments of each call in an assistant's message."""
    calls = output.get("tool_calls") if isinstance(output, dict) else None
    if not isinstance(calls, list) or output.get("role") != "assistant":
        return []
    return _calls(calls)


def _calls(items: list[Json]) -> list[dict[str, Json]]:
    calls = []
    for item in items:
        call = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(call, dict) or "name" not in call:
            return []
        if (key := next((key for key in ARGUMENT_KEYS if key in call), None)) is None:
            return []
        calls.append({"name": call["name"], "arguments": spelled(call[key] or {})})
    return calls


def output_text(output: Json) -> str:
    """A message reads as its words, and then its calls with no escaped quotes and no random ids."""
    if not is_reply(output):
        return as_text(output)
    if not (calls := tool_calls(output)):
        return words_of(output)
    return f"{words_of(output)}\n{as_text({'tool_calls': calls})}".lstrip()


def is_reply(output: Json) -> bool:
    """Whether it is an assistant's message."""
    is_own = isinstance(output, dict) and output.get("role") == "assistant"
    return is_own and ("content" in output or "tool_calls" in output)


def object_keys(output: Json) -> list[str] | None:
    """Those of an object, or of the objects in a list. None for what can be read as a text."""
    items = output if isinstance(output, list) else [output]
    if is_reply(output) or not (objects := [each for each in items if isinstance(each, dict)]):
        return None
    return list(dict.fromkeys(key for each in objects for key in each))


def trace_text(trace: Json) -> str:
    """What the app did on the way to its output. What it was told is not its own doing."""
    if not is_chat(trace):
        return "" if trace is None else as_text(trace)
    steps = (each for each in trace if each["role"] not in ("user", *INSTRUCTIONS))
    return "\n".join(output_text(each) if _is_plain(each) else as_text(each) for each in steps)


def _is_plain(message: dict[str, Json]) -> bool:
    """Otherwise it may hold calls in a shape of its own, which `output_text` would miss."""
    is_known = message.keys() <= {"role", "content", "tool_calls", "reasoning"}
    calls_are_read = bool(tool_calls(message)) == bool(message.get("tool_calls"))
    return is_known and calls_are_read and not isinstance(message.get("content"), list)


def rightly_calls_nothing(output: Json, expected: Json) -> bool:
    """An empty list of calls is met by a reply in words, but not by a list or a broken one."""
    wanted = spelled(expected)
    if wanted not in ([], {"tool_calls": []}) or tool_calls(output):
        return False
    text = output_text(output) if isinstance(output, str) or is_reply(output) else ""
    return bool(text.strip()) and not _JSON_BEGINS.search(text)


def calls_shaped_like(message: dict[str, Json], wanted: Json) -> tuple[Json, Json]:
    """What to compare of a message with tool calls, and the reference in the same shape.

    The reference may be a whole message, calls, one call, a tool's name or just the arguments.
    """
    calls = tool_calls(message)
    if isinstance(wanted, dict) and isinstance(wanted.get("tool_calls"), list):
        wanted = wanted | {"tool_calls": _calls(wanted["tool_calls"])}
        said = message | {"tool_calls": calls}
        # A message without words has them as null or as "".
        return (
            {key: said.get(key) or None for key in wanted},
            {key: value or None for key, value in wanted.items()},
        )
    items = wanted if isinstance(wanted, list) else [wanted]
    if wanted_calls := _calls(items):
        got, items = calls, wanted_calls
    elif all(isinstance(item, str) for item in items):
        got = [call["name"] for call in calls]
    elif items[0] == {"name": calls[0]["name"]}:
        got = [{"name": call["name"]} for call in calls]
    else:
        got = [call["arguments"] for call in calls]
    return (got[0], items[0]) if len(got) == len(items) == 1 else (got, items)


def holds_assertions(expected: Json) -> bool:
    """Whether a reference is written as assertions, and not as an answer."""
    items = expected.get("assert") if isinstance(expected, dict) else expected
    items = items if isinstance(items, list) else [items]
    return bool(items) and all(
        is_assertion_cell(item)
        if isinstance(item, str)
        else isinstance(item, dict) and item.keys() <= _ASSERTION_KEYS and not unsupported(item)
        for item in items
    )


@lru_cache(maxsize=4096)
def compiled(pattern: str) -> regex.Pattern[str]:
    # Unlike `re`, this library can give up on a pattern that backtracks without end.
    if not pattern:
        raise UnusableReference("is blank, which every output matches")
    try:
        return regex.compile(normalize("NFC", pattern))
    except (regex.error, RecursionError) as error:
        raise UnusableReference(f"is no regular expression: {error}") from None


def search(pattern: regex.Pattern[str], text: str) -> regex.Match[str] | None:
    """Raises `TimeoutError`."""
    names_returns = r"\r" in pattern.pattern or "\r" in pattern.pattern
    text = normalize("NFC", text) if names_returns else composed(text)
    return pattern.search(text, timeout=PATTERN_TIMEOUT_S)


def too_slow(pattern: Json) -> Unscored:
    return Unscored(f"The pattern {quoted(pattern)} ran for over {PATTERN_TIMEOUT_S:g} s.")


def extracted(pattern: str, value: Json) -> Json:
    """The last match's first group, or all of a value with no match. Raises `TimeoutError`."""
    matches = compiled(pattern).finditer(composed(output_text(value)), timeout=PATTERN_TIMEOUT_S)
    for found in deque(matches, maxlen=1):
        return next((group for group in found.groups() if group is not None), found[0]).strip()
    return value


class Marked(NamedTuple):
    text: str
    how: str  # "box", "tag", "hashes", "phrase" (the answer is) or "label" (Answer:)
    start: int


def marked_answers(text: str) -> list[Marked]:
    """The last answer that each way of marking one gives, the surest way first."""
    marked = []
    inner, start = _last_boxes(text)
    # A reply may repeat its instruction to write \boxed{answer}.
    if inner and "answer" not in inner.lower():
        marked.append(Marked(inner, "box", start))
    for pattern, how in ((_TAGGED, "tag"), (_HASHES, "hashes")):
        if found := _last(pattern, text):
            marked.append(Marked(found[1].strip()[:_LONGEST_ANSWER], how, found.start()))
    # "The answer is 5. I hope this answer is clear" has its answer in the last phrase but one.
    for found in reversed(deque(_ANNOUNCED.finditer(text), maxlen=3)):
        if RETRACTED.search(text, found.end()):
            break
        line = text[found.end() : found.end() + _LONGEST_ANSWER].partition("\n")[0]
        marked.append(Marked(line.strip(), "phrase" if found["firm"] else "label", found.start()))
    return marked


def overruling(marks: list[Marked]) -> list[Marked]:
    """The marks that come after a box, which may then hold only a step on the way."""
    box = next((mark for mark in marks if mark.how == "box"), None)
    return [mark for mark in marks if box and mark.start > box.start]


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(iter(deque(pattern.finditer(text), maxlen=1)), None)


def _last_boxes(text: str) -> tuple[str, int]:
    """The answer, and where it starts. Boxes side by side are one: \\boxed{3} or \\boxed{5}."""
    answers: list[str] = []
    following = None
    for box in reversed(deque(_BOX.finditer(text), maxlen=10)):
        inner = _boxed(text[box.end() : box.end() + _LONGEST_ANSWER])
        if following and not _BETWEEN_BOXES.fullmatch(
            text[box.end() : following].partition(inner or "{")[2].lstrip()
        ):
            break
        answers.insert(0, inner)
        following = box.start()
    return ", ".join(dict.fromkeys(answers)), following or 0


def _boxed(rest: str) -> str:
    if not rest.startswith("{"):
        return re.split(r"[$\s]", rest, maxsplit=1)[0]
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip()
    return ""
