"""Differences between an output and its reference that code can state better than a small model.

Each description is one sentence on the difference, then quotations from the case.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from llmobs_tui.engine.core.case import Failure
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.models.local.generation import excerpt

_LABEL = re.compile(r'[^\s"]+|(?:[^\s"]+ ){1,7}[^\s"]*[^\s".!?]')
_LABEL_CHARS = 80
_NUMBER = re.compile(r"[-+]?[\d,]*\.?\d+")
_STATED_LABELS = re.compile(r'Expected "([^"]+)" but got (?:"([^"]+)"|another label)')
_QUOTE_CHARS = 160
_FIELDS_NAMED = 3


class Labels(NamedTuple):
    expected: str
    got: str | None


def _as_label(value: Json) -> str | None:
    """A few words that are no sentence, such as the name of a class."""
    if value is None or isinstance(value, dict | list):
        return None
    text = as_text(value).strip()
    return text if len(text) <= _LABEL_CHARS and _LABEL.fullmatch(text) else None


def labels_in(description: str) -> Labels | None:
    """The labels that a description or a bucket's definition opens with."""
    stated = _STATED_LABELS.match(description)
    return Labels(stated[1], stated[2]) if stated else None


def describe_in_code(failure: Failure) -> tuple[str, str] | None:
    """The description and its author, or None where it takes a reader to see the difference."""
    for name, observe in _OBSERVERS.items():
        if finding := observe(failure):
            return f"{finding} {_about_input(failure)}", f"code:{name}"
    return None


def _about_input(failure: Failure) -> str:
    return f'The input was: "{excerpt(failure.input, _QUOTE_CHARS)}"'


def _empty(failure: Failure) -> str | None:
    blank = failure.output in (None, [], {}) or not as_text(failure.output).strip()
    return "The output is empty." if blank else None


def _fields(failure: Failure) -> str | None:
    expected, output = failure.expected, failure.output
    if not isinstance(expected, dict) or not isinstance(output, dict):
        return None
    names_by_finding = {
        "lacks the field": [name for name in expected if name not in output],
        "has another value than the reference in": [
            name for name in expected if name in output and output[name] != expected[name]
        ],
        "adds the field": [name for name in output if name not in expected],
    }
    findings = [
        f"{finding} {', '.join(excerpt(name, 40) for name in names[:_FIELDS_NAMED])}"
        + (" and more" if len(names) > _FIELDS_NAMED else "")
        for finding, names in names_by_finding.items()
        if names
    ]
    return f"The output {', and '.join(findings)}. {_both(failure)}" if findings else None


def _text(failure: Failure) -> str | None:
    if failure.expected is None:
        return None
    expected, output = _words(failure.expected), _words(failure.output)
    if not expected.strip() or failure.expected == failure.output:
        return None
    if _is_number(failure.expected) and _is_number(failure.output):
        finding = "The output is another number than the reference."
    elif expected == output:
        finding = "The output differs from the reference only in capitals, spacing or punctuation."
    elif _as_label(failure.expected) and _as_label(failure.output):
        return None
    elif expected in output:
        finding = "The output wraps the reference in extra words."
    elif output.strip() and expected.startswith(output.rstrip()):
        finding = "The output stops partway through the reference."
    else:
        return None
    return f"{finding} {_both(failure)}"


def _label(failure: Failure) -> str | None:
    expected, output = _as_label(failure.expected), _as_label(failure.output)
    if expected and output and expected != output:
        return f'Expected "{expected}" but got "{output}".'
    return None


def _both(failure: Failure) -> str:
    output, expected = (excerpt(each, _QUOTE_CHARS) for each in (failure.output, failure.expected))
    return f'It is "{output}", and the reference is "{expected}".'


def _words(value: Json) -> str:
    """With a space at each end, so that `in` finds whole words only."""
    words = re.findall(r"[^\W_]+", as_text(value).casefold())
    return f" {' '.join(words)} "


def _is_number(value: Json) -> bool:
    text = as_text(value).strip()
    return len(text) < 64 and _NUMBER.fullmatch(text) is not None


_OBSERVERS: dict[str, Callable[[Failure], str | None]] = {
    "empty-output": _empty,
    "field-mismatch": _fields,
    "text-mismatch": _text,
    "label-mismatch": _label,
}
