"""Sealing outside text into a prompt, and finding the answer in what a model wrote around it."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from llmobs_tui.engine.core.messages import leading_thoughts
from llmobs_tui.engine.core.values import Json

_ZERO_WIDTH_SPACE = "\u200b"
# In quotation marks, the tag is a word that the answer speaks of.
_THOUGHTS_END = re.compile(r"""(?<![`"'])</think>|</think>(?![`"'])""")
_OBJECT_START = re.compile(r'\{\s*"')
# Each false start may be read to the end of the reply, so their number is bounded.
_MOST_STARTS = 100
# Not strict, because models put raw line breaks in strings.
_DECODER = json.JSONDecoder(strict=False)


class Sealer:
    """Seals content against all the tags of one prompt, and changes nothing else in it."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(names)
        any_name = "|".join(map(re.escape, sorted(self._names)))
        # Possessive, so that a long run of spaces is read once.
        self._tag_start = re.compile(rf"<(?=\s*+/?\s*+(?:{any_name})\s*+>)", re.IGNORECASE)

    def seal(self, text: str) -> str:
        return self._tag_start.sub(f"<{_ZERO_WIDTH_SPACE}", text)

    def block(self, name: str, text: str) -> str:
        if name not in self._names:
            raise ValueError(f"Other blocks are not sealed against <{name}>.")
        return f"<{name}>\n{self.seal(text)}\n</{name}>"

    def notes(self, notes: Sequence[str]) -> list[str]:
        """The `domain_notes` block, or no block when there is nothing to say."""
        lines = [f"- {note}" for note in notes if note.strip()]
        return [self.block("domain_notes", "\n".join(lines))] if lines else []


def split_thoughts(reply: str, *, may_have_begun: bool = True) -> tuple[str, str | None]:
    """The thoughts that some servers leave at the start of a reply, and the answer after them.

    The answer is None where the thoughts never end. Without `may_have_begun`, a closing tag
    that nothing opens is a part of the answer.
    """
    thoughts, answer = leading_thoughts(reply)
    if answer != reply:
        return thoughts, answer
    if may_have_begun and (lone := _lone_closing_tag(reply)):
        return reply[: lone.start()].strip(), reply[lone.end() :].strip()
    return "", reply


def _lone_closing_tag(reply: str) -> re.Match[str] | None:
    """A chat template may open the thoughts itself, so that the reply only closes them."""
    if "</think>" not in reply:
        return None
    objects = [(start, end) for start, end, _ in _whole_objects(reply)]
    for tag in _THOUGHTS_END.finditer(reply):
        if not any(start < tag.start() < end for start, end in objects):
            return None if "<think>" in reply[: tag.start()] else tag
    return None


def without_thinking(reply: str) -> str:
    return (split_thoughts(reply)[1] or "").strip()


def json_objects(reply: str) -> list[dict[str, Json]]:
    """The outermost whole objects in a reply, fenced, listed or amid prose. Keys are lower-case."""
    return _objects_and_rest(reply)[0]


def objects_with(key: str, reply: str) -> list[dict[str, Json]]:
    """Those of `json_objects` that have `key`.

    None count when `key` also stands in a broken object: a whole one is then likely to be a
    quotation, such as a score that the judged output gave itself.
    """
    objects, rest = _objects_and_rest(reply)
    if re.search(rf"""(["']){key}\1\s*:""", rest, re.IGNORECASE):
        return []
    return [found for found in objects if key in found]


def _objects_and_rest(reply: str) -> tuple[list[dict[str, Json]], str]:
    text, position = without_thinking(reply), 0
    objects, outside = [], []
    for start, end, found in _whole_objects(text):
        objects.append({name.lower(): value for name, value in found.items()})
        outside.append(text[position:start])
        position = end
    return objects, "".join([*outside, text[position:]])


def _whole_objects(text: str) -> Iterator[tuple[int, int, dict[str, Json]]]:
    """Each outermost object, after where it starts and ends."""
    position = 0
    for _ in range(_MOST_STARTS):
        if (start := _OBJECT_START.search(text, position)) is None:
            return
        try:
            found, position = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position = start.start() + 1
        else:
            yield start.start(), position, found
