"""The exact, contains, regex and f1 scorers."""

import re
from collections import Counter
from functools import lru_cache
from typing import TYPE_CHECKING
from unicodedata import category, normalize

from llmobs_tui.engine.listing import listed
from llmobs_tui.engine.scoring.matching import UnusableReference, quoted, same, spelled
from llmobs_tui.engine.scoring.scorer import Score, Unscored
from llmobs_tui.engine.values import Json, as_text

if TYPE_CHECKING:
    from regex import Pattern

PATTERN_TIMEOUT_S = 1.0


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
def _compiled(pattern: str) -> "Pattern[str]":
    # Unlike `re`, this library can give up on a pattern that backtracks without end.
    import regex

    if not pattern:
        raise UnusableReference("is blank, which every output matches")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise UnusableReference(f"is no regular expression: {error}") from None


def pattern_of(expected: Json) -> "Pattern[str]":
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
