"""Likely misuse of a scorer that shows in the cases alone, before anything is spent."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Metric
from llmobs_tui.engine.core.conversation import has_attachment
from llmobs_tui.engine.core.values import Json, as_text, counted
from llmobs_tui.engine.data.promptfoo import is_assertion_cell
from llmobs_tui.engine.evaluation.scorers import text
from llmobs_tui.engine.evaluation.scorers.assertions import assertions_of
from llmobs_tui.engine.evaluation.scorers.build import as_scored
from llmobs_tui.engine.evaluation.scorers.choice import options_of
from llmobs_tui.engine.evaluation.scorers.reading import UnusableReference, marked_answers, quoted

_MOST_CASES = 2_000  # spread over the file; a larger one is sampled
_LETTER = re.compile(r"\(?[A-J]\)?\.?|\([a-j]\)|\\\([A-J]\\\)")
_NUMBER = re.compile(r"-?[\d,]*\.?\d+")
_COMPARES_TEXT = ("exact", "contains", "regex", "f1")


def scoring_warnings(metric: Metric, cases: Sequence[Case]) -> list[str]:
    """Sentences to show. Call it after `check_references`."""
    if metric.callable is not None or not (metric.needs_reference or metric.is_judge):
        return []
    step = -(-len(cases) // _MOST_CASES) or 1
    with suppress(TimeoutError, UnusableReference):
        seen = _Seen([as_scored(metric, case) for case in cases[::step]], sampled=step > 1)
        return list(_warnings(metric, seen))
    return []


class _Seen:
    def __init__(self, cases: list[Case], *, sampled: bool) -> None:
        self.cases = cases
        self._noun = "sampled case" if sampled else "case"

    def where(self, holds: Callable[[Case], object], share: float = 0) -> str | None:
        """'In 3 of 40 cases, such as t-1', if it holds for more than that share."""
        found = [case for case in self.cases if holds(case)]
        if len(found) <= share * len(self.cases):
            return None
        return f"In {len(found):,} of {counted(len(self.cases), self._noun)}, such as {found[0].id}"

    def references(self, holds: Callable[[str], object], share: float = 0) -> str | None:
        return self.where(lambda c: c.expected is not None and holds(_reference(c)), share)


def _warnings(metric: Metric, seen: _Seen) -> Iterator[str]:
    kind = metric.kind
    if metric.is_judge and (some := seen.where(lambda c: has_attachment([c.input, c.expected]))):
        yield (
            f"{some}, there is an image or another encoded file. The judge gets a placeholder "
            "for it, so it cannot check what the file shows."
        )
    if kind != "assertions" and (some := seen.references(is_assertion_cell)):
        yield (
            f"{some}, the reference looks like a promptfoo assertion, which {kind} takes as "
            'plain text. Use `kind = "assertions"`.'
        )
    if kind in _COMPARES_TEXT:
        yield from _about_text(metric, seen)
    elif kind == "numeric":
        yield from _about_numbers(metric, seen)
    elif kind == "choice":
        yield from _about_choices(seen)
    elif kind == "assertions" and (some := seen.where(_gives_its_answer_away)):
        yield (
            f"{some}, an assertion's value is one of the variables that the app receives. If it "
            "is the answer, name only the other variables in `input` under [data]."
        )


def _about_text(metric: Metric, seen: _Seen) -> Iterator[str]:
    kind = metric.kind
    finds_parts = kind in ("contains", "regex")
    if some := seen.where(lambda case: _is_option(case, bare=finds_parts), 0.5):
        risk = 'finds "A" in "Answer: B"' if finds_parts else 'does not take "Answer: A" for "A"'
        if finds_parts or not metric.extract:
            yield (
                f"{some}, the reference is an option's label, and {kind} {risk}. "
                'Use `kind = "choice"`.'
            )
    elif finds_parts and (some := seen.references(_NUMBER.fullmatch, 0.5)):
        yield (
            f"{some}, the reference is a number, and {kind} finds 5 in 15 and in -5. "
            'Use `kind = "numeric"`.'
        )
    if some := seen.references(_is_worked_answer, 0.5):
        yield (
            f"{some}, the reference is a worked answer, and {kind} compares all of it. "
            'Use `kind = "numeric"`, or set `extract`.'
        )
    if kind == "regex" and (some := seen.where(_matches_anything)):
        yield f"{some}, the pattern matches every output, since it can match nothing at all."
    if kind == "contains":
        labels = {case.expected for case in seen.cases if isinstance(case.expected, str)}
        # With few distinct references, they are the labels of a classification.
        if len(labels) <= min(100, len(seen.cases) // 2):
            pairs = ((a, b) for a in sorted(labels) for b in sorted(labels) if a != b and a in b)
            if pair := next(pairs, None):
                yield (
                    f"The reference {quoted(pair[0])} is part of the reference {quoted(pair[1])}, "
                    'so contains passes that wrong answer. Use `kind = "exact"` or "choice".'
                )


def _about_numbers(metric: Metric, seen: _Seen) -> Iterator[str]:
    def asks_for_percent(case: Case) -> object:
        is_share = re.fullmatch(r"0?\.\d+", _reference(case))
        return is_share and re.search(r"(?i)percent|%|probability", as_text(case.input))

    if not metric.percent and (some := seen.where(asks_for_percent, 0.2)):
        yield (
            f"{some}, the reference is a share such as 0.5, but an answer of 50% is read as 50. "
            'Set `percent = "fraction"` to read it as 0.5.'
        )


def _about_choices(seen: _Seen) -> Iterator[str]:
    numbered = [c for c in seen.cases if _reference(c).isdigit() and not options_of(c.input).labels]
    if len(numbered) >= 20 and all(_reference(case) != "0" for case in numbered):
        yield (
            "The references are numbers, which count from 0 for option A, but none is 0. "
            "If they count from 1, write them as letters, or number the options in the input."
        )


def _reference(case: Case) -> str:
    return as_text(case.expected).strip()


def _is_option(case: Case, *, bare: bool) -> bool:
    """`bare`: a letter counts even where the input shows no options."""
    reference = _reference(case)
    if _LETTER.fullmatch(reference):
        return bare or bool(options_of(case.input).texts)
    is_index = len(reference) == 1 and reference.isdigit() and isinstance(case.input, dict)
    return is_index and bool(options_of(case.input).texts)


def _is_worked_answer(reference: str) -> bool:
    return any(
        mark.how == "box" or (mark.how == "hashes" and _NUMBER.fullmatch(mark.text))
        for mark in marked_answers(reference)
    )


def _matches_anything(case: Case) -> bool:
    unrelated = ("", "\0", "\0 \n\0")
    patterns = [] if case.expected is None else text.patterns_of(case.expected)
    return any(
        "(?!" not in pattern.pattern and all(text.search(pattern, each) for each in unrelated)
        for pattern in patterns
    )


def _gives_its_answer_away(case: Case) -> bool:
    if not isinstance(case.input, dict) or len(case.input) < 2 or case.expected is None:
        return False
    answers: list[Json] = [
        v
        for k, v in case.input.items()
        if re.search(r"(?i)answer|expect|refer|truth|label|target|gold", k)
    ]
    values = [as_text(each.value) for each in assertions_of(case.expected)[0]]
    return any(as_text(answer) in value for answer in answers if answer for value in values)
