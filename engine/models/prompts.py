"""Sealing outside text into a prompt, and finding the answer in what a model wrote around it."""

import json
import re
from collections.abc import Iterable, Sequence

from llmobs_tui.engine.base.values import Json

_ZERO_WIDTH_SPACE = "\u200b"
_THINKING = re.compile(r"\s*<(think|thinking)>.*?</\1>", re.DOTALL)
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


def without_thinking(reply: str) -> str:
    """Open reasoning models, on some servers, begin their text with their thoughts."""
    thinking = _THINKING.match(reply)
    return reply[thinking.end() if thinking else 0 :].strip()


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
    for _ in range(_MOST_STARTS):
        if (start := _OBJECT_START.search(text, position)) is None:
            break
        outside.append(text[position : start.start()])
        try:
            found, position = _DECODER.raw_decode(text, start.start())
            objects.append({name.lower(): value for name, value in found.items()})
        except (ValueError, RecursionError):
            position = start.start() + 1
    return objects, "".join([*outside, text[position:]])
