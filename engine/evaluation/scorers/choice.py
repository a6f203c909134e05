"""The choice scorer: the option that an output settles on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from string import ascii_uppercase

from llmobs_tui.engine.core.case import Case, Score, Unscored
from llmobs_tui.engine.core.values import Json, as_text, listed
from llmobs_tui.engine.evaluation.scorers.build import CaseSample, ReferenceScorer, reference_of
from llmobs_tui.engine.evaluation.scorers.numeric import plain
from llmobs_tui.engine.evaluation.scorers.reading import (
    UnusableReference,
    acceptable,
    as_list,
    marked_answers,
    output_text,
    quoted,
    reference_text,
    spelled,
)

_LIST_KEYS = ("choices", "options", "endings")
_OPPOSITES = (("yes", "no"), ("true", "false"), ("valid", "invalid"), ("yes", "no", "maybe"))
_SAME_PAIR: dict[tuple[str, ...], list[str]] = {
    ("yes", "no"): ["true", "false"],
    ("true", "false"): ["yes", "no"],
}
_OPTION_FIELD = re.compile(r"(?i)(?:(?:option|choice|(?:mc_)?answer)_?)?([a-j1-9])")
_READ_CHARS = 20_000
_LONE_LABEL = re.compile(r"(?i:(?:option|choice) )?[(\[]?([A-Za-z]|\d{1,2})[)\].:]{0,2}")
_LABELLED_LINE = re.compile(r"^[ \t]*\(?([A-Za-z]|\d{1,2})[).:][ \t]*(\S.*)$", re.MULTILINE)
# A capital that starts a phrase is a word: "A cell divides", "I think".
_BARE = (
    r"(?<![A-Za-z0-9'°./-])(?![AI] (?!is\b|or\b|and\b|because\b|since\b)[a-z])"
    r"([A-Z])(?![A-Za-z0-9'+#-]|\.[A-Za-z])"
)
_LABEL = re.compile(
    rf"[(\[]([A-Za-z]|\d{{1,2}})[)\]]|(?i:option|choice) ([A-Z]|\d{{1,2}})\b|{_BARE}"
    r"|^([a-z]|\d{1,2})(?:\)|\.(?!\d)|$)|(?<=[A-Z]/)([A-Z])\b"
)
_HEDGE = re.compile(r"\s*(?:,|/|&|,? ?\b(?:or|and)\b)\s*(?:maybe |possibly |perhaps )?")
_CHOSEN = re.compile(
    r"(?i:(?<!not )(?<!n't )"
    r"\b(?:choose|pick|select|go with|(?:correct|best|right) (?:option|choice|one) is:?)"
    r"|(?<!不)选择?)\s*(.+)"
)
_CALLED_RIGHT = re.compile(r"(?i) is (?:the )?(?:correct|right|best|answer)")
_CALLED_WRONG = re.compile(r"(?i) (?:is|are)(?: wrong| incorrect| not|n't)")
_DENIAL = re.compile(
    r"(?i)(?:(?:\b|can)not|n't|\bnor|\bneither|rather than|instead of|rules? out|eliminates?)"
    r"(?: be| choose| pick| select| go with)? $"
)


@dataclass(frozen=True)
class Options:
    texts: list[str]  # empty where the case does not show them
    labels: list[str]  # the case's own, if it has any
    is_shown: bool = True  # options that only the reference gives have no letters or numbers

    def place_of(self, label: str) -> int | None:
        """A number is an index from 0, unless the options carry numbers of their own."""
        if not self.is_shown:
            return None
        if (label := label.upper()) in self.labels:
            return self.labels.index(label)
        if label.isdigit():
            place = int(label) - 1 if self.labels else int(label)
        else:
            place = ascii_uppercase.index(label)
        return place if 0 <= place < (len(self.texts) or len(ascii_uppercase)) else None

    def name(self, place: int) -> str:
        if not self.is_shown:
            return quoted(self.texts[place])
        label = self.labels[place] if self.labels else ascii_uppercase[place]
        return f"{label} ({quoted(self.texts[place])})" if self.texts else label


class Choice(ReferenceScorer):
    def compare(self, case: Case, output: Json) -> Score | Unscored:
        options, wanted = _wanted(case.input, case.expected)
        if type(output) is int and 0 <= output < 100:  # a program's index, never an option's text
            chosen = {options.place_of(str(output))}
        else:
            text = output_text(output)[-_READ_CHARS:]
            chosen = set(_settled(text, options))
            if not chosen and (other_words := _SAME_PAIR.get(tuple(map(_key, options.texts)))):
                chosen = set(_settled(text, Options(other_words, [], is_shown=False)))
        places = sorted(place for place in chosen if place is not None)
        names = listed([options.name(place) for place in places])
        right = " or ".join(options.name(place) for place in sorted(wanted))
        if not places:
            return Score(0.0, f"Expected {right}, but {quoted(output)} chooses no option.")
        if wanted.issuperset(places):
            return Score(1.0, f"Chose {names}.")
        if wanted.isdisjoint(places):
            return Score(0.0, f"Expected {right} but chose {names}.")
        return Unscored(f"The output names {names}, and settles on none of them.")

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


def options_of(question: Json) -> Options:
    """From the fields that public data sets use, or from lines such as `(A) Lisbon`."""
    if isinstance(question, list):  # a chat: the last turn holds the question
        return options_of(question[-1]) if question else Options([], [])
    if isinstance(question, dict):
        fields = {key.rpartition(".")[2].lower(): value for key, value in question.items()}
        for key in _LIST_KEYS:
            if (options := _listed(as_list(fields.get(key)) or spelled(fields.get(key)))).texts:
                return options
        found = (_listed(fields), *map(options_of, fields.values()))
        return next((options for options in found if options.texts), Options([], []))
    text = question[-_READ_CHARS:] if isinstance(question, str) else ""
    for lines in (text, re.sub(r" (?=\(?[A-J]\) )", "\n", text)):
        if (options := _in_lines(lines)).texts:
            return options
    dashed = re.findall(r"^- (.+)$", text.partition("Options:")[2], re.MULTILINE)
    return Options(dashed[: len(ascii_uppercase)], [])


def _listed(value: Json) -> Options:
    pairs: list[tuple[Json, Json]] = []
    if isinstance(value, dict):
        labels, texts = value.get("label"), value.get("text")
        if isinstance(labels, list) and isinstance(texts, list):
            pairs = list(zip(labels, texts, strict=False))
        else:
            names = ((_OPTION_FIELD.fullmatch(key), key) for key in value)
            pairs = sorted((name[1], as_text(value[key])) for name, key in names if name)
    elif isinstance(value, list) and len(value) <= len(ascii_uppercase):
        if all(isinstance(each, dict) and {"label", "text"} <= each.keys() for each in value):
            pairs = [(each["label"], each["text"]) for each in value]
        else:
            texts = [as_text(each) for each in value]
            labelled = _in_lines("\n".join(texts))
            # A list is indexed from 0, even where its items repeat their letters.
            return Options(labelled.texts if len(labelled.texts) == len(texts) else texts, [])
    if len(pairs) < 2:
        return Options([], [])
    return Options([as_text(text) for _, text in pairs], [as_text(x).upper() for x, _ in pairs])


def _in_lines(text: str) -> Options:
    """The last run of lines that are labelled A, B, C or 1, 2, 3."""
    lines = _LABELLED_LINE.findall(text)
    for order in (list(ascii_uppercase), [str(number) for number in range(1, 27)]):
        run: list[str] = []
        for label, rest in lines:
            if label.upper() == order[0]:
                run = [rest.strip()]
            elif run and order[len(run) : len(run) + 1] == [label.upper()]:
                run.append(rest.strip())
        if len(run) > 1:
            return Options(run, order[: len(run)])
    return Options([], [])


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
                    f"is none of the {len(options.texts) or 26} options. "
                    "A number counts from 0, unless the options are numbered"
                )
        elif (place := _by_text(text, options)) is None:
            if labelled := re.match(r"\(?([A-Z])[).] ", text):
                place = options.place_of(labelled[1])
            if place is None and _names_several(text, options):
                raise UnusableReference("names several options, and choice scores only one")
            if place is None:
                # An answer in words, to a question that does not list it.
                known = options.texts if places else []
                pair = next((pair for pair in _OPPOSITES if text.lower() in pair), (text,))
                is_shown = bool(places) and options.is_shown
                options = Options([*known, *pair][: len(ascii_uppercase)], [], is_shown)
                place = _by_text(text, options) or 0
        places.add(place)
    if options.texts and max(places) >= len(options.texts):
        raise UnusableReference("mixes labels and words, and the input shows no options")
    return options, places


def _names_several(text: str, options: Options) -> bool:
    letters = re.sub(r"[(), ]|\band\b", "", text)
    return len(letters) > 1 and set(letters) <= set(ascii_uppercase[: len(options.texts)])


def _settled(text: str, options: Options) -> set[int]:
    marks = [mark.text for mark in marked_answers(text)]
    text = _clean(text)
    for answer in (*map(_clean, marks), *reversed(_CHOSEN.findall(text))):
        if places := _opening(answer, options):
            return places
    if (place := _by_text(text, options)) is not None and not re.fullmatch("[A-Z]", text):
        return {place}
    labels = [(found, place) for found, place in _labels(text, options) if not _denied(found)]
    if praised := {place for found, place in labels if _CALLED_RIGHT.match(text, found.end())}:
        return praised
    lines = text.splitlines() or [""]
    if _LONE_LABEL.fullmatch(lines[-1].strip()) and (
        places := _opening(lines[-1].strip(), options)
    ):
        return places
    # An output that goes through the options opens with A without choosing it.
    if not _in_lines(text).texts and (places := _opening(lines[0], options, firm=False)):
        return places
    return {place for _, place in labels} or {place for _, place in _mentions(text, options)}


def _opening(text: str, options: Options, *, firm: bool = True) -> set[int]:
    """The option that a text begins with, and those that "or" joins to it."""
    if not re.fullmatch("[A-Z]", text) and (place := _by_text(text, options)) is not None:
        return {place}
    for named in (_labels(text, options), _mentions(text, options)):
        places: set[int] = set()
        end = 0
        for found, place in named:
            gap = text[end : found.start()]
            if _denied(found) or not (_HEDGE.fullmatch(gap) if places else not gap):
                break
            places.add(place)
            end = found.end()
        # Where nothing marks it as the answer, a sentence about an option does not choose it.
        if places and (firm or not re.match(r" (?!because|since)[a-z]", text[end:])):
            return places
    return set()


def _labels(text: str, options: Options) -> list[tuple[re.Match[str], int]]:
    named = (
        (found, options.place_of(found[found.lastindex or 0])) for found in _LABEL.finditer(text)
    )
    # The C of "Vitamin C" is part of an option's words.
    worded = {
        at
        for found, _ in _mentions(text, options)
        if " " in found[0]
        for at in range(*found.span())
    }
    return [(m, place) for m, place in named if place is not None and m.start() not in worded]


def _mentions(text: str, options: Options) -> list[tuple[re.Match[str], int]]:
    """The options whose own words stand in the text. The longest wins where they overlap."""
    places = {_key(option): place for place, option in enumerate(options.texts) if _key(option)}
    if not places:
        return []
    order = sorted(places, key=len, reverse=True)
    either = "|".join(f"({re.escape(key)})" for key in order)
    pattern = rf"(?<![a-z0-9-])(?<!\d[.,/])(?:{either})(?![a-z0-9]|[.,/]\d)"
    matches = re.finditer(pattern, text, re.IGNORECASE)
    return [(m, places[order[(m.lastindex or 1) - 1]]) for m in matches if not _denied(m)]


def _denied(found: re.Match[str]) -> bool:
    before = found.string[max(0, found.start() - 24) : found.start()]
    return bool(_DENIAL.search(before) or _CALLED_WRONG.match(found.string, found.end()))


def _by_text(text: str, options: Options) -> int | None:
    """Letter case counts only where it tells two options apart, as in genotypes."""
    for key in (_clean, _key):
        keys = [key(option) for option in options.texts]
        if key(text) and key(text) in keys:
            return keys.index(key(text))
    return None


def _clean(text: str) -> str:
    text = re.sub(r"(?<!\w)['‘]([A-Za-z])'(?!\w)", r"\1", plain(text))
    return re.sub(r"\*\*|[`$\"“”]|^\*|\*$", "", text).strip()


def _key(text: str) -> str:
    return _clean(text).rstrip(".!。").lower()
