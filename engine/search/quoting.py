"""Finds the validation cases that a change quotes. Its gain has to hold on the others."""

import re
from collections.abc import Iterable, Iterator

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.values import Json

_RUN_OF_WORDS = 5
_WORD = re.compile(r"[^\W_]+")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt])")
# A phrase in more inputs than this is shared wording, such as a template, and no quotation.
_MOST_INPUTS = 2

Phrase = tuple[str, ...]


def quoted_cases(diff: str, cases: Iterable[Case]) -> list[str]:
    """Cases of which the added lines hold five words in a row, or a whole shorter text."""
    added = _phrases_in(_side(diff, "+")) - _phrases_in(_side(diff, "-"))
    vocabulary = {word for phrase in added for word in phrase}
    found: dict[Phrase, dict[str, list[str]]] = {}
    for case in cases:
        for text in _texts(case.input):
            words = _words(text)
            length = min(len(words), _RUN_OF_WORDS)
            if length and not vocabulary.isdisjoint(words):
                for phrase in added.intersection(_runs(words, length)):
                    found.setdefault(phrase, {}).setdefault(str(case.input), []).append(case.id)
    return sorted(
        {
            case
            for inputs in found.values()
            if len(inputs) <= _MOST_INPUTS
            for ids in inputs.values()
            for case in ids
        }
    )


def _side(diff: str, sign: str) -> str:
    lines = (line for line in diff.split("\n") if not line.startswith(sign * 3 + " "))
    text = "\n".join(line[1:] for line in lines if line.startswith(sign))
    # A table written as JSON or as source code spells some characters as escapes.
    return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else " ", text)


def _phrases_in(text: str) -> set[Phrase]:
    words = _words(text)
    return {phrase for length in range(1, _RUN_OF_WORDS + 1) for phrase in _runs(words, length)}


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _runs(words: list[str], length: int) -> Iterator[Phrase]:
    return zip(*(words[start:] for start in range(length)), strict=False)


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    else:
        yield str(value)
