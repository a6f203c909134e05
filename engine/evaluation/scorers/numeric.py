"""The numeric scorer. It works in decimals, so that 0.3 lies within 0.1 of 0.2."""

from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal

import regex

from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.evaluation.scorers.build import CaseSample, TextScorer, reference_of
from llmobs_tui.engine.evaluation.scorers.numbers import (
    ARITHMETIC,
    Number,
    numbers_in,
    plain,
    rounded,
    with_words_as_digits,
)
from llmobs_tui.engine.evaluation.scorers.reading import (
    Marked,
    UnusableReference,
    acceptable,
    marked_answers,
    output_text,
    overruling,
    quoted,
)

_TAIL_CHARS = 5_000  # the last number is looked for this far back from the last digit
_LAST_DIGIT = regex.compile(r"(?r)\d")
_CITATION = regex.compile(r"(?<=[\w.%] ?)\[\d{1,2}\](?=(?:\[\d{1,2}\])*(?:\.|\s*$))")
_LEAD_IN = regex.compile(r"(?i)(?:[\s*_$~(\"]|about|approximately|roughly|around|exactly)*")
_UNIT = regex.compile(r"(?:\s*(?:[\p{L}\p{Sc}°./*]|\^\{?-?\d\}?)++){0,3}\s*")
_ALGEBRA = regex.compile(r"\\[a-z]|[-+<>!^√] ?#|# ?[-+<>!]|#[a-z]\b|#[(^]|[({]#[)}]\^")
# These two are matched backwards from where a number starts.
_DENIED = regex.compile(r"(?ri)(?:\bnot|n't|rather than|instead of) \**")
_BOUND = regex.compile(
    r"(?ri)(?:[<≤≥≠±]|^>(?! )|\w >|\b(?:less|more|greater|fewer) than|^(?:twice|half of)) ?"
)
# A number that is a part of a term: 2x + 5, ln(5), 5x. Other letters are taken for units.
_TERM_BEFORE = regex.compile(r"(?r)\b\d*[xyzn] ?[-+*/] ?|\b(?:sin|cos|tan|log|ln) ?\(?")
_TERM_AFTER = regex.compile(
    r"(?:[abeijnqruxyzX]|xy|ab|(?: ?[-+*/^√] ?| )[xyz]|\^[a-z])\b(?!\.m|-)| ?×(?! ?\d)| factorial\b"
)
_AFTER_A_DASH = regex.compile(r"[—―] [\d,.]++")
_ONLY_NUMBERS = regex.compile(r"[\[(]?-?[\d.]++(?:, -?[\d.]++)++[\])]?")
_AS_A_LOSS = regex.compile(r"\(\p{Sc}?[\d,.]++\)")  # accountants write -500 as (500)
_SMALLER_UNIT = (
    r"(?i) ?(?:h|hrs?|hours?|min|minutes?|ft|feet|foot|'|lbs?|dollars?|years?),? ?(?:and )?"
)
_PART_UNIT = r"(?i) ?(?:m\b|min|sec|s\b|in\b|inch|\"|oz|ounce|cent|month)"


class Numeric(TextScorer):
    def compare(self, case: Case, output: Json) -> Score | Unscored:
        text = self._text(output)
        results = [self._against(text, wanted) for wanted in self._references(case.expected)]
        # A pass comes first, then an ambiguous answer, then a failure.
        return max(results, key=lambda each: each.value if isinstance(each, Score) else 0.5)

    def check_reference(self, case: Case) -> None:
        self._references(case.expected)

    def warnings(self, sample: CaseSample) -> Iterator[str]:
        if not self.metric.percent and (some := sample.where(_asks_for_percent, 0.2)):
            yield (
                f"{some}, the reference is a share such as 0.5, but an answer of 50% is read as 50."
                ' Set `percent = "fraction"` to read it as 0.5.'
            )

    def _references(self, expected: Json) -> list[Number | str]:
        """Each acceptable number. A formula that has no value is kept as its text."""
        # [1,234] could be one number or two.
        is_ambiguous = isinstance(expected, str) and regex.search(r"\d,\d{3}", expected)
        answers = [expected] if is_ambiguous and '"' not in expected else acceptable(expected)
        return [self._reference(answer) for answer in answers]

    def _text(self, value: Json) -> str:
        if isinstance(value, float) and self.metric.decimal_comma:
            return repr(value).replace(".", ",")
        return output_text(value)

    def _numbers(self, text: str) -> list[Number]:
        return numbers_in(text, decimal_comma=self.metric.decimal_comma)

    def _reference(self, answer: Json) -> Number | str:
        text = self._text(answer).strip()
        marks = [mark for mark in marked_answers(text) if mark.how != "label"]
        if marks:
            text = marks[0].text
        is_formula = (marks and marks[0].how == "box") or "\\" in text
        text = _right_side(plain(text)).strip()
        numbers = self._numbers(text)
        if len(numbers) == 1 and (number := numbers[0]).value is not None:
            is_alone = not text[: number.start].strip("$ ") and _UNIT.fullmatch(text[number.end :])
            is_term = _is_algebra(text, number) if is_formula else _in_a_term(text, number)
            if is_alone and not is_term:
                return number
        if is_formula and text:
            return text
        hint = ""
        if len(numbers) == 1 and regex.fullmatch(r"-?\d+,\d+", numbers[0].text):
            hint = ". For a decimal comma, set `decimal_comma = true`"
        elif numbers:
            hint = ". To score a part of it, set `extract`"
        raise UnusableReference(f"is not a number such as 1234.5 or 1,234.5{hint}")

    def _against(self, text: str, wanted: Number | str) -> Score | Unscored:
        if isinstance(wanted, str):
            return _same_formula(text, wanted)
        expected, got = quoted(wanted.text), self._answer(text)
        if got is None:
            return Score(0.0, f"Expected {expected}, but {quoted(text)} holds no number.")
        target = self._value(wanted)
        if got.value is not None:
            distance = _distance(self._value(got), target)
            if self._is_near(distance) and got.unit and wanted.unit not in ("", got.unit):
                return Score(0.0, f"Expected {expected} in {wanted.unit}, but got {got.unit}.")
            if self._is_near(distance):
                within = f"Within {self.metric.tolerance:g} of the reference."
                return Score(1.0, within if distance else "Equal.")
        if any(self._is_near(_distance(each, target)) for each in got.maybe):
            return Unscored(
                f"The answer {quoted(got.text)} can be read in more than one way, "
                f"and one of them is the reference {expected}."
            )
        if got.value is None:
            return Score(0.0, f"Expected {expected} but got {quoted(got.text)}, not one number.")
        off, hint = f"{float(distance):.6g}", ""
        if got.is_percent != wanted.is_percent and _fraction(got) == _fraction(wanted):
            hint = ' With `percent = "fraction"` they would be equal.'
        return Score(0.0, f"Expected {expected} but got {quoted(got.text)}, off by {off}.{hint}")

    def _value(self, number: Number) -> Decimal:
        assert number.value is not None
        return _fraction(number) if self.metric.percent == "fraction" else number.value

    def _is_near(self, distance: Decimal) -> bool:
        return distance <= Decimal(repr(self.metric.tolerance))

    def _answer(self, text: str) -> Number | None:
        """A marked answer, or else the last number."""
        marks = marked_answers(text)
        if number := next(filter(None, map(self._marked, marks)), None):
            later = next(filter(None, map(self._marked, overruling(marks))), None)
            if later is None or later.value in (None, number.value):
                return number
            return _ambiguous(f"{number.text}, and then {later.text}", [number, later])
        if last_digit := _LAST_DIGIT.search(text):
            end = last_digit.end()
            text = plain(text[max(0, end - _TAIL_CHARS) : end + _TAIL_CHARS])
        else:
            text = _with_digits(text[-_TAIL_CHARS:])
        for candidate in (_CITATION.sub("", text), text):
            if numbers := self._numbers(candidate):
                return _last_stated(candidate, numbers)
        return None

    def _marked(self, mark: Marked) -> Number | None:
        text = _with_digits(mark.text)
        if mark.how in ("phrase", "label"):
            if regex.match(r"1[.)] \w", text):  # a list of steps begins
                return None
            text = regex.split(r"[.。;!](?:\s|$)|, | \(| because | since ", text)[0]
        text = regex.sub(r"^- ", "-", _right_side(text).strip())
        numbers = self._numbers(text)
        if mark.how in ("box", "tag"):
            if len(numbers) == 1 and not _is_algebra(text, numbers[0]):
                return _unless_bound(text, numbers[0])
            is_list = len(numbers) > 1 and not regex.search(r"[(\[\\^+]", text)
            return _ambiguous(text, numbers if is_list else [])
        if not numbers or not _LEAD_IN.fullmatch(text[: numbers[0].start]):
            return None
        if mark.how == "hashes":  # "#### 2. Add them up" is a heading
            rest = text[numbers[0].end :]
            return numbers[0] if regex.fullmatch(r"(?: \w+)?[.*$ ]*", rest) else None
        if regex.match(r"[a-z] ?[-+] ?\d", text[numbers[0].end :]):  # 2x + 3
            return _ambiguous(text, [])
        if joined := _joined(text, *numbers[:2]):
            return joined
        # "Answer: 3 apples and 4 pears make 7" opens with a number that is not the answer.
        if mark.how == "label" and len(numbers) > 1:
            return _ambiguous(text, [numbers[0], numbers[-1]])
        return _in_a_term(text, numbers[0]) or numbers[0]


def _asks_for_percent(case: Case) -> object:
    is_share = regex.fullmatch(r"0?\.\d+", reference_of(case))
    return is_share and regex.search(r"(?i)percent|%|probability", as_text(case.input))


def _with_digits(text: str) -> str:
    text = plain(text).strip()
    return text if _LAST_DIGIT.search(text) else with_words_as_digits(text)


def _last_stated(text: str, numbers: list[Number]) -> Number:
    """The last number, unless the text denies it or makes it one part of a value."""
    if _ONLY_NUMBERS.fullmatch(text.strip()):
        return _ambiguous(text, numbers)
    stated = [each for each in numbers if not _DENIED.match(text, 0, each.start)]
    if not stated:
        return _ambiguous(text, [])
    last = stated[-1]
    if _AS_A_LOSS.fullmatch(text.strip()) and last.value is not None:
        return replace(last, maybe=(-last.value,))
    if _AFTER_A_DASH.fullmatch(text.strip()) and last.value is not None:
        return _ambiguous(text, [replace(last, maybe=(-last.value,))])
    return _joined(text, *stated[-2:]) or _in_a_term(text, last) or _unless_bound(text, last)


def _in_a_term(text: str, number: Number) -> Number | None:
    """5x may be five times something, or a speed-up of 5."""
    before, after = _TERM_BEFORE.match(text, 0, number.start), _TERM_AFTER.match(text, number.end)
    if not (before or after):
        return None
    start, end = before.start() if before else number.start, after.end() if after else number.end
    return _ambiguous(text[start:end], [number])


def _unless_bound(text: str, number: Number) -> Number:
    bound = _BOUND.match(text, 0, number.start)
    return _ambiguous(text[bound.start() : number.end], [number]) if bound else number


def _right_side(text: str) -> str:
    """Of `x = 5` or `3 + 4 = 7`. An equation such as `2x + y = 5` is an answer in itself."""
    left, _, right = text.rpartition("=")
    return text if regex.search(r"[-+].*\b\d*[a-z]\b|\b\d*[a-z]\b.*[-+=]|[<>]", left) else right


def _is_algebra(text: str, number: Number) -> bool:
    return _ALGEBRA.search(f"{text[: number.start]}#{text[number.end :]}") is not None


def _joined(text: str, first: Number, second: Number | None = None) -> Number | None:
    """Two numbers that are one value: a range, a hedge, or hours with minutes."""
    if second is None:
        return None
    before, gap = text[: first.start].lower(), text[first.end : second.start]
    if gap == " out of " and first.value is not None and second.value:
        share = rounded(ARITHMETIC.divide(first.value, second.value))
        return Number(text[first.start : second.end], 0, 0, None, (first.value, share))
    is_change = regex.search(r"\b(?:from|by|add|adds|adding|round|rounds) $", before[-12:])
    if (
        (regex.fullmatch(r" ?[-~到至] ?|[—―]| or | to ", gap) and not is_change)
        or (gap == " and " and before.endswith("between "))
        or (regex.fullmatch(_SMALLER_UNIT, gap) and regex.match(_PART_UNIT, text[second.end :]))
    ):
        unclear = _ambiguous(text[first.start : second.end], [first, second])
        if first.value is None or second.value is None or not regex.fullmatch(_SMALLER_UNIT, gap):
            return unclear
        sums = (
            total
            for parts in (12, 16, 60, 100)
            for total in (first.value * parts + second.value, first.value + second.value / parts)
        )
        return replace(unclear, maybe=(*unclear.maybe, *sums))
    return None


def _ambiguous(text: str, numbers: list[Number]) -> Number:
    values = (value for each in numbers for value in (each.value, *each.maybe))
    return Number(text, 0, len(text), None, tuple(value for value in values if value is not None))


def _fraction(number: Number) -> Decimal:
    assert number.value is not None
    return ARITHMETIC.scaleb(number.value, -2) if number.is_percent else number.value


def _distance(one: Decimal, other: Decimal) -> Decimal:
    return ARITHMETIC.abs(ARITHMETIC.subtract(one, other))


def _same_formula(text: str, wanted: str) -> Score:
    """A point, an interval or a polynomial is compared as it is written, apart from layout."""
    marks = marked_answers(text)
    got = marks[0].text if marks else text[-_TAIL_CHARS:]
    if _layout_free(_right_side(plain(got))) == _layout_free(wanted):
        return Score(1.0, "Written as the reference is.")
    return Score(0.0, f"Expected {quoted(wanted)} but got {quoted(got)}.")


def _layout_free(formula: str) -> str:
    formula = regex.sub(r"[\s$]", "", formula).rstrip(".")
    formula = regex.sub(r"\\frac\{(\w+|π)\}\{(\w+)\}", r"\1/\2", formula)
    formula = regex.sub(r"([\^_√])\{(\w+)\}", r"\1\2", formula)
    return regex.sub(r"^\(([A-Z])\)$", r"\1", formula)
