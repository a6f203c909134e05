"""The exact, contains, regex and f1 scorers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import regex

from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.values import Json, as_text, listed
from llmobs_tui.engine.evaluation.scorers.build import (
    Answer,
    CaseSample,
    TextScorer,
    answer_in,
    reference_of,
)
from llmobs_tui.engine.evaluation.scorers.numbers import folded
from llmobs_tui.engine.evaluation.scorers.options import options_of
from llmobs_tui.engine.evaluation.scorers.reading import (
    UnusableReference,
    acceptable,
    as_list,
    calls_shaped_like,
    compiled,
    is_reply,
    marked_answers,
    object_keys,
    output_text,
    quoted,
    reference_text,
    rightly_calls_nothing,
    same,
    search,
    spelled,
    tidy,
    too_slow,
    tool_calls,
    trace_text,
)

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
_OPTION_LABEL = regex.compile(r"\(?[A-J]\)?\.?|\([a-j]\)|\\\([A-J]\\\)")
_NUMBER = regex.compile(r"-?[\d,]*\.?\d+")


class _TextScorer(TextScorer):
    finds_parts = False  # it passes an output that holds the reference anywhere

    def warnings(self, sample: CaseSample) -> Iterator[str]:
        kind, finds_parts = self.metric.kind, self.finds_parts
        risk = 'finds "A" in "Answer: B"' if finds_parts else 'does not take "Answer: A" for "A"'
        if some := sample.where(lambda case: _is_option(case, bare=finds_parts), 0.5):
            if finds_parts or not self.metric.extract:
                yield (
                    f"{some}, the reference is an option's label, and {kind} {risk}. "
                    'Use `kind = "choice"`.'
                )
        elif finds_parts and (some := sample.references(_NUMBER.fullmatch, 0.5)):
            yield (
                f"{some}, the reference is a number, and {kind} passes any mention of it. "
                'Use `kind = "numeric"`.'
            )
        if some := sample.references(_is_worked_answer, 0.5):
            yield (
                f"{some}, the reference is a worked answer, and {kind} compares all of it. "
                'Use `kind = "numeric"`, or set `extract`.'
            )


class Exact(_TextScorer):
    def needs_text(self, case: Case) -> bool:
        wanted = _value(case.expected)
        return wanted != [] and object_keys(wanted) is None and not is_reply(wanted)

    def compare(self, case: Case, output: Json) -> Score:
        return exact(output, case.expected)


class Contains(_TextScorer):
    finds_parts = True

    async def grade(self, case: Case, answer: Answer, notes: Sequence[str]) -> Score | Unscored:
        if self.metric.see_trace:
            answer = Answer(f"{trace_text(answer.trace)}\n{output_text(answer.output)}")
        return await super().grade(case, answer, notes)

    def compare(self, case: Case, output: Json) -> Score | Unscored:
        text, phrases = tidy(output_text(output)), required_phrases(case.expected)
        if missing := [quoted(phrase) for phrase in phrases if not holds(text, phrase)]:
            return Score(0.0, f"The output lacks {listed(missing)}.")
        # An object that comes as text has the same sources and workings beside its answer.
        if isinstance(output, str) and isinstance(document := spelled(output), dict):
            answer, values = answer_in(None, document), tidy(as_text([*document.values()]))
            beside = (p for p in phrases if p in values and not holds(tidy(as_text(answer)), p))
            if isinstance(answer, str) and any(beside):
                return self._misfit(document, list(document))
        return Score(1.0, "Contains the reference.")

    def check_reference(self, case: Case) -> None:
        required_phrases(case.expected)

    def warnings(self, sample: CaseSample) -> Iterator[str]:
        yield from super().warnings(sample)
        labels = {case.expected for case in sample.cases if isinstance(case.expected, str)}
        # With few distinct references, they are the labels of a classification.
        if len(labels) <= min(100, len(sample.cases) // 2):
            pairs = ((a, b) for a in sorted(labels) for b in sorted(labels) if a != b and a in b)
            if pair := next(pairs, None):
                yield (
                    f"The reference {quoted(pair[0])} is part of the reference {quoted(pair[1])}, "
                    'so contains passes that wrong answer. Use `kind = "exact"` or "choice".'
                )


class Regex(_TextScorer):
    finds_parts = True
    reference_is_answer = False

    async def grade(self, case: Case, answer: Answer, notes: Sequence[str]) -> Score | Unscored:
        if self.metric.pattern is not None:
            case = replace(case, expected=self.metric.pattern)
        result = await super().grade(case, answer, notes)
        is_miss = isinstance(result, Score) and not result.value
        if is_miss and self.metric.see_trace and (steps := trace_text(answer.trace)):
            return self.compare(case, steps)
        return result

    def compare(self, case: Case, output: Json) -> Score | Unscored:
        text = output_text(output)
        for pattern in _patterns_of(case.expected):
            try:
                if found := search(pattern, text):
                    return Score(1.0, f"The pattern matches {quoted(found[0])}.")
            except TimeoutError:
                return too_slow(pattern.pattern)
        return Score(0.0, f"Nothing in the output matches {quoted(case.expected)}.")

    def check_reference(self, case: Case) -> None:
        _patterns_of(case.expected)

    def warnings(self, sample: CaseSample) -> Iterator[str]:
        yield from super().warnings(sample)
        if some := sample.where(_matches_anything):
            yield f"{some}, the pattern matches every output, since it can match nothing at all."


class F1(_TextScorer):
    def needs_text(self, case: Case) -> bool:
        """Two lists are compared by their items, which may be objects."""
        wanted = as_list(case.expected)
        return wanted is None or (wanted != [] and object_keys(wanted) is None)

    def compare(self, case: Case, output: Json) -> Score:
        """Over the items of two lists, or else over words, against the best-fitting answer."""
        got, wanted = as_list(output), as_list(case.expected)
        if got is not None and wanted is not None:
            sides = ([tidy(reference_text(i)).casefold() for i in side] for side in (got, wanted))
            return _overlap(*sides)
        words = _words(output_text(output))
        scores = (_overlap(words, _words(as_text(each))) for each in acceptable(case.expected))
        return max(scores, key=lambda score: score.value)


def exact(output: Json, expected: Json) -> Score:
    if _equals(output, expected):
        return Score(1.0, "Equals the reference.")
    if rightly_calls_nothing(output, expected):
        return Score(1.0, "Calls no tool, like the reference.")
    if is_reply(output) and not tool_calls(output):
        return exact(output_text(output), expected)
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


def holds(text: str, phrase: str) -> bool:
    """A number is not found inside another, as 5 in 15, 0.5 or -5."""
    if not _NUMBER.fullmatch(phrase):
        return phrase in text
    zeros = "0*" if "." in phrase else r"(?:\.0+)?"
    alone = rf"(?<!\d|\d\.|\d,(?=\d{{3}})|(?<!\w)-){regex.escape(phrase)}{zeros}(?!\.?\d|,\d{{3}})"
    return regex.search(alone, text) is not None


def required_phrases(expected: Json) -> list[str]:
    items = as_list(expected)
    # A citation such as [1] is wanted with its brackets.
    if items is None or (isinstance(expected, str) and not any(c in expected for c in "\"',")):
        items = [expected]
    phrases = [tidy(reference_text(item)) for item in items]
    if not phrases or not all(phrases):
        raise UnusableReference("is blank, which every output contains")
    return phrases


def _patterns_of(expected: Json) -> list[regex.Pattern[str]]:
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


def _is_option(case: Case, *, bare: bool) -> bool:
    """`bare`: a letter counts even where the input shows no options."""
    reference = reference_of(case)
    if _OPTION_LABEL.fullmatch(reference):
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
    patterns = [] if case.expected is None else _patterns_of(case.expected)
    return any(
        "(?!" not in pattern.pattern and all(search(pattern, each) for each in unrelated)
        for pattern in patterns
    )
