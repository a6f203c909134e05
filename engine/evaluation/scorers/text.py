"""The exact, contains, regex and f1 scorers, and the `extract` setting."""

from collections import Counter, deque
from functools import lru_cache
from unicodedata import normalize

import regex

from llmobs_tui.engine.core.score import Score, Unscored
from llmobs_tui.engine.core.values import Json, as_text, listed
from llmobs_tui.engine.evaluation.scorers.numbers import folded
from llmobs_tui.engine.evaluation.scorers.reading import (
    UnusableReference,
    acceptable,
    as_list,
    calls_shaped_like,
    composed,
    output_text,
    quoted,
    reference_text,
    same,
    spelled,
    tidy,
    tool_calls,
)

PATTERN_TIMEOUT_S = 1.0

# Chinese and Japanese have no spaces, so each sign is a word.
_UNSPACED = r"[\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff]"
_LETTER = rf"[^\p{{P}}\p{{S}}\s\ufe0f{_UNSPACED[1:-1]}]"
_WORD = regex.compile(
    rf"""(?P<number>(?:(?<!{_LETTER})[-.]|(?<!{_LETTER})-\.)?\d++(?:(?:[.,:/^]|-(?=\d\d-)|(?<=-\d\d)-)\d++)*+)
          (?!{_LETTER})
      | (?:ab|[a-do])-(?![\w-])  # a grade or a blood group
      | {_LETTER}++(?:(?<=\d)\.\d{_LETTER}*+)*+(?:[+\#]++(?!{_LETTER}))?  # 2.5kg, C++, C#
      | {_UNSPACED}
      | [<>≤≥](?=\ ?-?\d)""",
    regex.VERBOSE,
)
_LOOSE_LIST = regex.compile(r"""\[(?:[ "'“”‘’]*+\w\w[\w "'“”‘’]*+[,\]]){2,}(?<=\])""")
_GROUPED = regex.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_DECIMAL = regex.compile(r"(-?)(\d*)\.(\d+)")


def exact(output: Json, expected: Json) -> Score:
    if _equals(output, expected):
        return Score(1.0, "Equals the reference.")
    answers = [expected] if as_list(output) is not None else acceptable(expected)
    if any(_equals(output, answer) for answer in answers):
        return Score(1.0, "Equals one of the acceptable answers.")
    hint = ""
    if isinstance(output, str):
        texts = {tidy(answer).casefold() for answer in answers if isinstance(answer, str)}
        if tidy(output).casefold() in texts:
            hint = " Only the letter case differs."
    got = output_text(output) if tool_calls(output) else output
    return Score(0.0, f"Expected {quoted(expected)} but got {quoted(got)}.{hint}")


def _equals(output: Json, expected: Json) -> bool:
    if tool_calls(output):
        return same(*calls_shaped_like(output, _value(expected)))
    if isinstance(output, str) and isinstance(expected, str):
        if tidy(output) == tidy(expected):
            return True
        if not expected.lstrip().startswith(("{", "[")):
            return False
    return same(_value(output), _value(expected))


def _value(value: Json) -> Json:
    return as_list(value) or spelled(value)


def required_phrases(expected: Json) -> list[str]:
    items = as_list(expected)
    # A citation such as [1] is wanted with its brackets.
    if items is None or (isinstance(expected, str) and not any(c in expected for c in "\"',")):
        items = [expected]
    phrases = [tidy(reference_text(item)) for item in items]
    if not phrases or not all(phrases):
        raise UnusableReference("is blank, which every output contains")
    return phrases


def contains(output: Json, expected: Json) -> Score:
    text = tidy(output_text(output))
    missing = [quoted(phrase) for phrase in required_phrases(expected) if phrase not in text]
    if missing:
        return Score(0.0, f"The output lacks {listed(missing)}.")
    return Score(1.0, "Contains the reference.")


@lru_cache(maxsize=4096)
def compiled(pattern: str) -> regex.Pattern[str]:
    # Unlike `re`, this library can give up on a pattern that backtracks without end.
    if not pattern:
        raise UnusableReference("is blank, which every output matches")
    try:
        return regex.compile(normalize("NFC", pattern))
    except (regex.error, RecursionError) as error:
        raise UnusableReference(f"is no regular expression: {error}") from None


def patterns_of(expected: Json) -> list[regex.Pattern[str]]:
    if isinstance(expected, dict) or expected == []:
        raise UnusableReference("is no pattern or list of patterns")
    items = as_list(expected)
    # [123] is valid JSON, but is meant as a class of characters.
    if not items or (isinstance(expected, str) and not any(c in expected for c in "\"' ")):
        items = [expected]
    if any(isinstance(item, dict | list) for item in items):
        raise UnusableReference("is no pattern or list of patterns")
    if items == [expected] and _LOOSE_LIST.fullmatch(reference_text(expected).strip()):
        raise UnusableReference(
            'would match any one of its characters. Write a list of patterns as ["one", "two"]'
        )
    # In a cell that spells a list, the \b of a word's edge has been read as a backspace.
    return [compiled(reference_text(item).replace("\b", r"\b")) for item in items]


def search(pattern: regex.Pattern[str], text: str) -> regex.Match[str] | None:
    """Raises `TimeoutError`."""
    names_returns = r"\r" in pattern.pattern or "\r" in pattern.pattern
    text = normalize("NFC", text) if names_returns else composed(text)
    return pattern.search(text, timeout=PATTERN_TIMEOUT_S)


def too_slow(pattern: Json) -> Unscored:
    return Unscored(f"The pattern {quoted(pattern)} ran for over {PATTERN_TIMEOUT_S:g} s.")


def matches_pattern(output: Json, expected: Json) -> Score | Unscored:
    text = output_text(output)
    for pattern in patterns_of(expected):
        try:
            if found := search(pattern, text):
                return Score(1.0, f"The pattern matches {quoted(found[0])}.")
        except TimeoutError:
            return too_slow(pattern.pattern)
    return Score(0.0, f"Nothing in the output matches {quoted(expected)}.")


def extracted(pattern: str, value: Json) -> Json:
    """The last match's first group, or all of a value with no match. Raises `TimeoutError`."""
    matches = compiled(pattern).finditer(composed(output_text(value)), timeout=PATTERN_TIMEOUT_S)
    for found in deque(matches, maxlen=1):
        return next((group for group in found.groups() if group is not None), found[0]).strip()
    return value


def f1(output: Json, expected: Json) -> Score:
    """Over the items of two lists, and otherwise over words, against the best-fitting answer."""
    got, wanted = as_list(output), as_list(expected)
    if got is not None and wanted is not None:
        return _overlap(*([tidy(reference_text(i)).casefold() for i in s] for s in (got, wanted)))
    words = _words(output_text(output))
    scores = (_overlap(words, _words(as_text(answer))) for answer in acceptable(expected))
    return max(scores, key=lambda score: score.value)


def _overlap(given: list[str], asked: list[str]) -> Score:
    got, wanted = Counter(given), Counter(asked)
    if got == wanted:
        return Score(1.0, "Nothing is missing, and nothing is extra.")
    differences = (("Missing", wanted - got), ("Extra", got - wanted))
    reasons = [f"{name}: {listed(list(map(quoted, each)))}." for name, each in differences if each]
    return Score(2 * (got & wanted).total() / (got.total() + wanted.total()), " ".join(reasons))


def _words(text: str) -> list[str]:
    """A number is one word, with its sign. Where there are only symbols, they are the words."""
    text = regex.sub(r"-\p{Sc}(?=\d)", "-", folded(text).casefold())
    words = []
    for found in _WORD.finditer(text):
        words += _number_words(found[0]) if found["number"] else [found[0]]
    return words or [sign for sign in text if not sign.isspace()]


def _number_words(number: str) -> list[str]:
    if _GROUPED.fullmatch(number):
        number = number.replace(",", "")
    if decimal := _DECIMAL.fullmatch(number):
        sign, whole, part = decimal.groups()
        return [f"{sign}{whole or 0}.{part.rstrip('0')}".rstrip(".")]
    return number.split(",") if number.count(",") > 1 else [number]
