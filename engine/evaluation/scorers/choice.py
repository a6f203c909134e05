"""The choice scorer: the option that an output settles on."""

import re
from collections.abc import Iterator
from dataclasses import replace
from string import ascii_uppercase
from typing import NamedTuple

from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.values import Json, listed
from llmobs_tui.engine.evaluation.scorers.build import CaseSample, TextScorer, reference_of
from llmobs_tui.engine.evaluation.scorers.numbers import plain
from llmobs_tui.engine.evaluation.scorers.options import (
    MOST_OPTIONS,
    READ_CHARS,
    Options,
    in_lines,
    options_of,
)
from llmobs_tui.engine.evaluation.scorers.reading import (
    RETRACTED,
    UnusableReference,
    acceptable,
    marked_answers,
    output_text,
    overruling,
    quoted,
    reference_text,
)

_OPPOSITES = (("yes", "no"), ("true", "false"), ("valid", "invalid"), ("yes", "no", "maybe"))
_SAME_WORD = {"yes": "true", "no": "false", "true": "yes", "false": "no"}
_LONE_LABEL = re.compile(r"(?i:(?:option|choice) )?[(\[]?([A-Za-z]|\d{1,2})[)\].:]{0,2}")
# A capital that starts a phrase is a word: "A cell divides", "I think". That of "E = 3" is a name.
_BARE = (
    r"(?<![A-Za-z0-9'°./-])(?![AI] (?!is\b|or\b|and\b|because\b|since\b)[a-z])"
    r"([A-Z])(?![A-Za-z0-9'+#-]|\.[A-Za-z]| ?=)"
)
_LABEL = re.compile(
    rf"[(\[]([A-Za-z]|\d{{1,2}})[)\]]|(?i:option|choice) ([A-Z]|\d{{1,2}})\b|{_BARE}"
    r"|^([a-z]|\d{1,2})(?: ?\)|\.(?!\d)|$)|(?<=[A-Z]/)([A-Z])\b"
)
_HEDGE = re.compile(r"\s*(?:,|/|&|,? ?\b(?:or|and)\b)\s*(?:maybe |possibly |perhaps )?")
_CHOSEN = re.compile(
    r"(?i:(?<!not )(?<!n't )"
    r"\b(?:choose|pick|select|go with|(?:correct|best|right) (?:option|choice|one) is:?)"
    r"|(?<!不)选择?)\s*(.+)"
)
_SENTENCE_END = re.compile(r"[.!?。](?:\s|$)|\n")
_ASIDE = re.compile(r",? (?:al)?though ")
_CLAUSE_END = re.compile(r"(?i)[.!?;,:。，](?!\d)|\n| - |\b(?:but|so|because|since|as|which)\b")
_NO_OPTION = re.compile(r"(?i:none\b|neither(?: of\b|$)|not (?:listed|among|given))|-?\d[\d.,/]*+$")
_CALLED_RIGHT = re.compile(r"(?i) is (?:the )?(?:correct|right|best|answer)")
_CALLED_WRONG = re.compile(
    r"""(?: \ and\ \(?[A-Z]\)?(?=\ are) )?
    (?i: \ (?:is|are|was|seems?|looks?|would\ be|must\ be|can\ be|should\ be)
        (?: n't | (?:\ (?:\w+ly|also|very))? \ (?: not(?!\ wrong|\ incorrect) | wrong | incorrect
            | unlikely | improbable | impossible
            | implausible | out(?!\ of) | ruled\ out | eliminated | excluded | rejected
            | a\ distractor | a\ trap ) \b )
      | \ (?:can|could|does|do|would|will)(?:\ ?not|n't|'t) \ (?:be|fit|work|apply|match|hold)\b
      | \ out\W*$ | \?\ no\b | \ ?[-:]\ (?:wrong|incorrect|unlikely)\W*$
      | 不对 | 不正确 | 是错 )""",
    re.VERBOSE | re.MULTILINE,
)
_DENIAL = re.compile(
    r"""(?: (?i: (?: (?:\b|can)not | n't | \bnor | \bneither | \bnever | rather\ than | instead\ of
        | rul(?:es?|ed|ing)\ out | eliminat(?:es?|ed|ing) | exclud(?:es?|ing) | rejects?
        | (?:anything|all)\ but | \bexcept | unlikely\ to | I\ doubt )
        (?: \ (?:be|choose|pick|select|go\ with|think|believe) )?
        (?: (?:\ that)? \ (?:it's|it\ is|the\ answer\ is) )? (?:\ option|\ choice)? )
      (?:\ \(?[A-Z]\)?\ or)? \  | 不是 | 不选 | 排除 )$""",
    re.VERBOSE,
)
# Words that may turn a clause against the option that it names.
_DOUBT = re.compile(
    r"(?i)n't\b|\b(?:no|not|cannot|never|hardly|unlikely|(?<!without )(?<!without a )doubt\w*|wrong"
    r"|incorrect|false|tempting|misleading|mistake\w*|fails?|less likely|least likely|unsure"
    r"|too|poor|worst)\b"
)
# Said of a label, anything but praise may be a reason against it.
_REMARK = re.compile(
    r"(?i) (?:is|was|seems|looks|sounds)\b(?! (?:to be )?(?:\w+ly )?(?:the|my|our|it|what|left"
    r"|correct|right|best|better|true|valid|accurate|(?:most |more )?likely)\b)"
)
_REFUSAL = re.compile(r"(?i)\b(?:sorry|I (?:can ?not|can't|do not|don't|am not|'m not)|no idea)\b")


class _Reading(NamedTuple):
    places: set[int]
    is_sure: bool = True


class _Mention(NamedTuple):
    found: re.Match[str]
    place: int
    is_denied: bool


class Choice(TextScorer):
    def compare(self, case: Case, output: Json) -> Score | Unscored:
        options, wanted = _wanted(case.input, case.expected)
        if type(output) is int and 0 <= output < 100:  # a program's index, never an option's text
            text, index = "", options.place_of(str(output))
            places, is_sure = _Reading(set() if index is None else {index})
        else:
            text = _with_labels(output_text(output)[-READ_CHARS:], options)
            places, is_sure = _settled(text, options)
            if not places and (other_words := _in_other_words(options)):
                places, is_sure = _settled(text, other_words)
        names = listed([options.name(place) for place in sorted(places)])
        right = " or ".join(options.name(place) for place in sorted(wanted))
        if not places and not options.words and _may_be_an_option(text):
            return Unscored(
                f"The output {quoted(output)} gives no option's label, and the case's input shows "
                "no options to compare its words with. Name their columns in `input` under [data]."
            )
        if not places:
            return Score(0.0, f"Expected {right}, but {quoted(output)} chooses no option.")
        if wanted.isdisjoint(places):
            return Score(0.0, f"Expected {right} but chose {names}.")
        if is_sure and wanted.issuperset(places):
            return Score(1.0, f"Chose {names}.")
        return Unscored(f"The output names {names}, and does not settle on one option.")

    def check_reference(self, case: Case) -> None:
        _wanted(case.input, case.expected)

    def warnings(self, sample: CaseSample) -> Iterator[str]:
        indexes = [c for c in sample.cases if reference_of(c).isdigit()]
        indexes = [case for case in indexes if not options_of(case.input).labels]
        if len(indexes) >= 20 and all(reference_of(case) != "0" for case in indexes):
            yield (
                "The references are numbers, which count from 0 for option A, but none is 0. "
                "If they count from 1, write them as letters, or number the options in the input."
            )
        if some := sample.where(_is_unlisted):
            yield f"{some}, the reference is none of the options, so no label counts as the answer."


def _is_unlisted(case: Case) -> bool:
    if case.expected is None or not options_of(case.input).texts:
        return False
    return not _wanted(case.input, case.expected)[0].has_labels


def _wanted(question: Json, expected: Json) -> tuple[Options, set[int]]:
    """The options, and the places of those that are right."""
    options = options_of(question)
    places: set[int] = set()
    for answer in acceptable(expected):
        if isinstance(answer, dict | list) or not (text := _clean(reference_text(answer))):
            raise UnusableReference("names no option")
        if label := _LONE_LABEL.fullmatch(text):
            place = options.place_of(label[1])
            if place is None and (place := _by_text(text, options)) is None:
                raise UnusableReference(
                    f"is none of the {len(options.texts) or MOST_OPTIONS} options. "
                    "A number counts from 0, unless the options are numbered"
                )
        elif (place := _by_text(text, options)) is None:
            if labelled := re.match(r"\(?([A-Z])[).] ", _with_labels(text, options) + " "):
                place = options.place_of(labelled[1])
            if place is None and _names_several(text, options):
                raise UnusableReference("names several options, and choice scores only one")
            if place is None:
                # An answer in words, to a question that does not list it.
                pair = next((pair for pair in _OPPOSITES if text.lower() in pair), (text,))
                options = replace(options, unlisted=(*options.unlisted, *pair))
                if (place := _by_text(text, options)) is None:
                    raise UnusableReference("names no option")
        places.add(place)
    if min(places) >= MOST_OPTIONS:  # so what looked like options is something else
        options = Options([], [], unlisted=options.unlisted, has_labels=False)
    return options, places


def _names_several(text: str, options: Options) -> bool:
    letters = re.sub(r"[(), ]|\band\b", "", text)
    return len(letters) > 1 and set(letters) <= set(ascii_uppercase[: len(options.texts)])


def _with_labels(text: str, options: Options) -> str:
    """With (B) for the name of its column, as in `opb`, `sol2` or "Solution 2"."""
    for label, column in zip(ascii_uppercase, options.columns, strict=False):
        name = re.escape(column)
        if column[-1].isdigit():
            name = rf"(?:{re.escape(column[:-1])}|(?:solution|option|choice) ){column[-1]}"
        text = re.sub(rf"(?i)\b{name}\b", f"({label})", text)
    return text


def _in_other_words(options: Options) -> Options | None:
    """Yes and no stand for true and false."""
    words = [_SAME_WORD.get(_key(word), "") for word in options.words.values()]
    if len(words) != 2 or not all(words):
        return None
    return (
        replace(options, texts=words) if options.texts else replace(options, unlisted=tuple(words))
    )


def _may_be_an_option(text: str) -> bool:
    return bool(text.strip()) and not _REFUSAL.search(text) and not _labels(text, Options([], []))


def _settled(text: str, options: Options) -> _Reading:
    if (declared := _declared(text, options)) is not None:
        return _Reading(declared)
    text = _clean(text)
    if (place := _by_text(text, options)) is not None and not re.fullmatch("[A-Z]", text):
        return _Reading({place})
    named = _named(text, options)
    if text.lower().startswith(("none of the above", "none of these")) and named:
        return _Reading({each.place for each in named}, is_sure=False)
    if praised := {each.place for each in named if _CALLED_RIGHT.match(text, each.found.end())}:
        return _Reading(praised)
    lines = text.splitlines() or [""]
    if _LONE_LABEL.fullmatch(lines[-1].strip()) and (
        places := _opening(lines[-1].strip(), options)
    ):
        return _Reading(places)
    # An output that goes through the options opens with A without choosing it.
    is_plain = not (in_lines(text).texts or RETRACTED.search(text))
    if is_plain and (places := _opening(lines[0], options, firm=False)):
        return _Reading(places)
    is_sure = not any(_is_doubted(each.found) for each in named)
    return _Reading({each.place for each in named}, is_sure)


def _declared(text: str, options: Options) -> set[int] | None:
    """What the output gives as its answer. Empty where that is no option, and None without one."""
    marks = marked_answers(text)
    for mark in marks:
        if (places := _stated(_clean(mark.text), options)) is None:
            continue
        if mark.how != "box":
            return places
        later = (_stated(_clean(each.text), options) for each in overruling(marks))
        return places | next(filter(None, later), set())
    for answer in reversed(_CHOSEN.findall(_clean(text))):
        if (places := _opening(answer, options)) or _is_another_label(answer, options):
            return places
    return None


def _stated(answer: str, options: Options) -> set[int] | None:
    if (places := _opening(answer, options)) or _is_another_label(answer, options):
        return places
    sentence = _ASIDE.split(_SENTENCE_END.split(answer)[0])[0].strip()
    if _NO_OPTION.match(sentence):
        return set()
    named = _named(sentence, options)
    if len({each.place for each in named}) == 1 and not _is_doubted(named[0].found):
        return {named[0].place}
    # "The answer is Madrid" gives one, and "the answer is obvious" does not.
    is_a_name = re.fullmatch(r"[A-Z][a-z]++(?: [A-Z]\w*+){0,3}", sentence)
    return set() if is_a_name and options.words and not named else None


def _is_another_label(answer: str, options: Options) -> bool:
    found = _LABEL.match(answer) if options.has_labels else None
    return found is not None and options.place_of(found[found.lastindex or 0]) is None


def _named(text: str, options: Options) -> list[_Mention]:
    """The options that a text names and does not deny: by their labels, or else by their words."""
    labels, words = _labels(text, options), _mentions(text, options)
    denied = {each.place for each in labels if each.is_denied}
    by_label = [each for each in labels if not each.is_denied]
    return by_label or [each for each in words if not each.is_denied and each.place not in denied]


def _opening(text: str, options: Options, *, firm: bool = True) -> set[int]:
    """The option that a text begins with, and those that "or" joins to it."""
    if not re.fullmatch("[A-Z]", text) and (place := _by_text(text, options)) is not None:
        return {place}
    for named in (_labels(text, options), _mentions(text, options)):
        places: set[int] = set()
        end = 0
        for found, place, is_denied in named:
            gap = text[end : found.start()]
            if is_denied or not (_HEDGE.fullmatch(gap) if places else not gap):
                break
            places.add(place)
            end = found.end()
        # Where nothing marks it as the answer, a sentence about an option does not choose it.
        if places and (firm or not re.match(r" (?!because|since)[a-z]", text[end:])):
            return places
    return set()


def _labels(text: str, options: Options) -> list[_Mention]:
    words = [each.found for each in _mentions(text, options)]
    # The C of "Vitamin C" is part of an option's words.
    worded = {at for found in words if " " in found[0] for at in range(*found.span())}
    ends = {found.start(): found.end() for found in words}
    labels = []
    for found in _LABEL.finditer(text):
        place = options.place_of(found[found.lastindex or 0])
        if place is not None and found.start() not in worded:
            # What is said of "(B) Lisbon" or "B (Lisbon)" follows its words.
            end = ends.get(found.end() + 1) or ends.get(found.end() + 2) or found.end()
            labels.append(
                _Mention(found, place, _is_denied(found, end + text.startswith(")", end)))
            )
    return labels


def _mentions(text: str, options: Options) -> list[_Mention]:
    """The options whose own words stand in the text. The longest wins where they overlap."""
    places = {_key(words): place for place, words in options.words.items() if _key(words)}
    if not places:
        return []
    order = sorted(places, key=len, reverse=True)
    either = "|".join(f"({re.escape(key)})" for key in order)
    pattern = rf"(?<![a-z0-9-])(?<!\d[.,/])(?:{either})(?![a-z0-9]|[.,/]\d)"
    return [
        _Mention(found, places[order[(found.lastindex or 1) - 1]], _is_denied(found, found.end()))
        for found in re.finditer(pattern, text, re.IGNORECASE)
    ]


def _is_denied(found: re.Match[str], end: int) -> bool:
    before = found.string[max(0, found.start() - 48) : found.start()]
    return bool(_DENIAL.search(before) or _CALLED_WRONG.match(found.string, end))


def _is_doubted(found: re.Match[str]) -> bool:
    before = _CLAUSE_END.split(found.string[max(0, found.start() - 80) : found.start()])[-1]
    after = _CLAUSE_END.split(found.string[found.end() : found.end() + 80])[0]
    # The "not" of "B and not C" is said of C.
    after = re.split(r"\b(?:and|rather|instead)\b|\(|(?<!\bis) not \(?[A-Z]", after)[0]
    is_remarked_on = found.re is _LABEL and _REMARK.match(after)
    return bool(is_remarked_on or _DOUBT.search(before) or _DOUBT.search(after))


def _by_text(text: str, options: Options) -> int | None:
    """Letter case counts only where it tells two options apart, as in genotypes."""
    for key in (_clean, _key):
        wanted = key(text)
        for place, words in options.words.items():
            if wanted and key(words) == wanted:
                return place
    return None


def _clean(text: str) -> str:
    text = re.sub(r"(?<!\w)['‘]([A-Za-z])'(?!\w)", r"\1", plain(text))
    return re.sub(r"\*\*|[`$\"“”]|^\*|\*$", "", text).strip()


def _key(text: str) -> str:
    return _clean(text).rstrip(".!。").lower()
