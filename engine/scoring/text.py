"""The exact, contains, regex and f1 scorers, and what all plain scorers share."""

import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from unicodedata import category, normalize

import regex

from llmobs_tui.engine.base.json_input import parse_json
from llmobs_tui.engine.base.redaction import redact
from llmobs_tui.engine.base.values import Json, as_text, listed, shorten
from llmobs_tui.engine.domain.score import Score, Unscored

_FENCE = re.compile(r"```\w*+(.*)```", re.DOTALL)

PATTERN_TIMEOUT_S = 1.0


class UnusableReference(ValueError):
    """The scorer cannot compare anything with this reference. The message completes a sentence."""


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


def same(left: Json, right: Json) -> bool:
    """Equality as JSON has it: 1 is 1.0, but true is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same, left, right))
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)


def quoted(value: Json) -> str:
    """Short enough for a justification. Keys are masked first, as half of one would be missed."""
    text = shorten(redact(as_text(value)), 80)
    return f'"{text}"' if isinstance(value, str) else text


def exact(output: Json, expected: Json) -> Score:
    hint = ""
    if isinstance(output, str) and isinstance(expected, str):
        got, wanted = _tidy(output), _tidy(expected)
        matches = got == wanted
        if got.casefold() == wanted.casefold():
            hint = " Only the letter case differs."
    else:
        matches = same(spelled(output), spelled(expected))
    if matches:
        return Score(1.0, "Equals the reference.")
    return Score(0.0, f"Expected {quoted(expected)} but got {quoted(output)}.{hint}")


def required_phrases(expected: Json) -> list[str]:
    items = expected if isinstance(expected, list) else [expected]
    phrases = [_tidy(as_text(item)) for item in items]
    if not phrases or not all(phrases):
        raise UnusableReference("is blank, which every output contains")
    return phrases


def contains(output: Json, expected: Json) -> Score:
    text = _tidy(as_text(output))
    missing = [quoted(phrase) for phrase in required_phrases(expected) if phrase not in text]
    if missing:
        return Score(0.0, f"The output lacks {listed(missing)}.")
    return Score(1.0, "Contains the reference.")


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> regex.Pattern[str]:
    # Unlike `re`, this library can give up on a pattern that backtracks without end.
    if not pattern:
        raise UnusableReference("is blank, which every output matches")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise UnusableReference(f"is no regular expression: {error}") from None


def pattern_of(expected: Json) -> regex.Pattern[str]:
    return _compiled(as_text(expected))


def matches_pattern(output: Json, expected: Json) -> Score | Unscored:
    try:
        found = pattern_of(expected).search(as_text(output), timeout=PATTERN_TIMEOUT_S)
    except TimeoutError:
        return Unscored(f"The pattern {quoted(expected)} ran for over {PATTERN_TIMEOUT_S:g} s.")
    if found:
        return Score(1.0, f"The pattern matches {quoted(found[0])}.")
    return Score(0.0, f"Nothing in the output matches {quoted(expected)}.")


def f1(output: Json, expected: Json) -> Score:
    """Over the items of two lists, and otherwise over words."""
    sides = [_as_list(output), _as_list(expected)]
    if all(isinstance(side, list) for side in sides):
        got, wanted = (Counter(_tidy(as_text(item)).casefold() for item in s) for s in sides)
    else:
        got, wanted = (Counter(_words(side)) for side in sides)
    if got == wanted:
        return Score(1.0, "Nothing is missing, and nothing is extra.")
    differences = (("Missing", wanted - got), ("Extra", got - wanted))
    reasons = [f"{name}: {listed(list(map(quoted, each)))}." for name, each in differences if each]
    return Score(2 * (got & wanted).total() / (got.total() + wanted.total()), " ".join(reasons))


def _tidy(text: str) -> str:
    """Takes away differences that nobody can see."""
    return normalize("NFC", text.strip().replace("\r\n", "\n"))


def _as_list(value: Json) -> Json:
    return spelled(value) if isinstance(value, str) and value.lstrip().startswith("[") else value


class _WordBreaks(dict[int, str]):
    """For `str.translate`. Chinese and Japanese have no spaces, so each sign is a word."""

    _UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")

    def __missing__(self, code: int) -> str:
        sign = chr(code)
        if category(sign)[0] in "PS":
            return self.setdefault(code, " ")
        return self.setdefault(code, f" {sign} " if self._UNSPACED.match(sign) else sign)


_WORD_BREAKS = _WordBreaks()


def _words(value: Json) -> list[str]:
    return _tidy(as_text(value)).casefold().translate(_WORD_BREAKS).split()
