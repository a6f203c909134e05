"""The numeric scorer. It works in decimals, so that 0.3 lies within 0.1 of 0.2."""

import re
from collections import deque
from decimal import MAX_EMAX, Context, Decimal

from llmobs_tui.engine.base.values import Json, as_text
from llmobs_tui.engine.domain.score import Score
from llmobs_tui.engine.scoring.text import UnusableReference, quoted

_CURRENCY = "[$€£¥₹]"
_NUMBER = (
    rf"(?:(?<!\w)(?P<minus>[-−])|\+)?{_CURRENCY}?"
    r"(?P<digits>(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?)"
)
_IN_TEXT = re.compile(_NUMBER)
_ALONE = re.compile(rf"{_NUMBER}\s?(?:%|{_CURRENCY})?")
_AFTER_A_COMMA = re.compile(r"(?<=\d,)\d")  # the 5 of 1,5 is not the number five
_ARITHMETIC = Context(Emax=MAX_EMAX)
# The last digits of a float are noise: 0.1 + 0.2 prints as 0.30000000000000004.
_FLOAT_DIGITS = Context(prec=15, Emax=MAX_EMAX)


def number_of(expected: Json) -> Decimal:
    if found := _ALONE.fullmatch(as_text(expected).strip()):
        return _value(found)
    raise UnusableReference("is not a number such as 1234.5 or 1,234.5")


def numeric(output: Json, expected: Json, tolerance: float) -> Score:
    """In running text, the last number is taken for the answer."""
    wanted = number_of(expected)
    text = as_text(output)
    last = deque(_IN_TEXT.finditer(text), maxlen=1)
    if not last:
        return Score(0.0, f"Expected {quoted(expected)}, but {quoted(output)} holds no number.")
    if _AFTER_A_COMMA.match(text, last[0].start()):
        return Score(0.0, f"The comma in the last number of {quoted(output)} is ambiguous.")
    distance = _ARITHMETIC.abs(_ARITHMETIC.subtract(_value(last[0]), wanted))
    if distance <= Decimal(repr(tolerance)):
        return Score(1.0, f"Within {tolerance:g} of the reference." if distance else "Equal.")
    got = quoted(last[0][0])
    return Score(0.0, f"Expected {quoted(expected)} but got {got}, off by {distance:.6g}.")


def _value(found: re.Match[str]) -> Decimal:
    digits = ("-" if found["minus"] else "") + found["digits"].replace(",", "")
    return _FLOAT_DIGITS.create_decimal(digits) if "." in digits else Decimal(digits)
