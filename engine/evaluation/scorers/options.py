"""The options of a multiple-choice question, in the forms that public data sets give them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from string import ascii_uppercase

from llmobs_tui.engine.core.values import Fields, Json, as_text
from llmobs_tui.engine.evaluation.scorers.reading import as_list, quoted, spelled

READ_CHARS = 20_000
MOST_OPTIONS = len(ascii_uppercase)

_LIST_KEY = re.compile(
    r"(?:answer_)?(?:choices|options)|endings|candidates|alternatives|multiple_choice_targets"
)
_COLUMN = re.compile(
    r"(option|opt|op|choice|(?:mc_)?answer|ans|ending|sol|solution|hyp|hypothesis|alternative"
    r"|candidate|sentence_quiz|)[_ -]?([a-j0-9])"
)
_LABELLED_LINE = re.compile(r"^[ \t]*[(\[]?([A-Za-z]|\d{1,2})(?: ?\)|[\].:])[ \t]*(\S.*)$", re.M)
# Where options that share a line begin, from the surest sign on.
_WITHIN_A_LINE = (
    re.compile(r" (?=\(?[A-J]\) )"),
    re.compile(r"(?: ?[,;])? (?=\(?[A-Ja-j] ?\) ?\S|\[[A-J]\] |[A-J][.:] )"),
)


@dataclass(frozen=True)
class Options:
    texts: list[str]  # empty where the case does not show them
    labels: list[str]  # the case's own, if it has any
    columns: tuple[str, ...] = ()  # the fields that hold them, by which an output may name them
    # Answers that only the reference gives. They have no label, and their places follow Z's.
    unlisted: tuple[str, ...] = ()
    has_labels: bool = True

    @property
    def words(self) -> dict[int, str]:
        return dict(enumerate(self.texts)) | dict(enumerate(self.unlisted, MOST_OPTIONS))

    def place_of(self, label: str) -> int | None:
        """A number is an index from 0, unless the options carry numbers of their own."""
        if not self.has_labels:
            return None
        if (label := label.upper()) in self.labels:
            return self.labels.index(label)
        if label.isdigit():
            place = int(label) - 1 if self.labels else int(label)
        else:
            place = ascii_uppercase.index(label)
        return place if 0 <= place < (len(self.texts) or MOST_OPTIONS) else None

    def name(self, place: int) -> str:
        if place >= MOST_OPTIONS:
            return quoted(self.words[place])
        label = self.labels[place] if self.labels else ascii_uppercase[place]
        return f"{label} ({quoted(self.texts[place])})" if self.texts else label


_NONE = Options([], [])


def options_of(question: Json) -> Options:
    """From the fields that public data sets use, or from lines such as `(A) Lisbon`."""
    if isinstance(question, list):  # a chat: the last turn holds the question
        return options_of(question[-1]) if question else _NONE
    if isinstance(question, dict):
        fields = {key.rpartition(".")[2].lower(): value for key, value in question.items()}
        lists = [value for key, value in fields.items() if _LIST_KEY.fullmatch(key)]
        found = (
            *(_listed(as_list(each) or spelled(each)) for each in lists),
            _in_columns(fields),
            *map(options_of, [*lists, *fields.values()]),
        )
        return next((options for options in found if options.texts), _NONE)
    text = question[-READ_CHARS:] if isinstance(question, str) else ""
    for lines in (text, *(sign.sub("\n", text) for sign in _WITHIN_A_LINE)):
        if (options := in_lines(lines)).texts:
            return options
    dashed = re.findall(r"^- (.+)$", text.partition("Options:")[2], re.MULTILINE)
    return Options(dashed[:MOST_OPTIONS], [])


def _listed(value: Json) -> Options:
    if isinstance(value, dict):
        labels, texts = value.get("label"), value.get("text")
        if isinstance(labels, list) and isinstance(texts, list):
            return _labelled(list(zip(labels, texts, strict=False)))
        return _in_columns({key.lower(): each for key, each in value.items()})
    if not isinstance(value, list) or len(value) > MOST_OPTIONS:
        return _NONE
    for label, text in (("label", "text"), ("key", "value")):
        if all(isinstance(each, dict) and {label, text} <= each.keys() for each in value):
            return _labelled([(each[label], each[text]) for each in value])
    texts = [as_text(each) for each in value]
    labelled = in_lines("\n".join(texts))
    # A list is indexed from 0, even where its items repeat their letters.
    return Options(labelled.texts if len(labelled.texts) == len(texts) else texts, [])


def _labelled(pairs: list[tuple[Json, Json]]) -> Options:
    if not 1 < len(pairs) <= MOST_OPTIONS:
        return _NONE
    return Options([as_text(text) for _, text in pairs], [as_text(x).upper() for x, _ in pairs])


def _in_columns(fields: Fields) -> Options:
    """Fields with one stem, such as `opa` to `opd`."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(fields):
        if name := _COLUMN.fullmatch(key):
            families[name[1]][name[2].upper()] = key
    stem, keys = max(families.items(), key=lambda each: len(each[1]), default=("", {}))
    if len(keys) < 2:
        return _NONE
    # PIQA, MedMCQA and COPA count their answers from 0, whatever their columns are called.
    is_copa = stem == "choice" and len(keys) == 2 and "premise" in fields
    labels = [] if "0" in keys or stem in ("sol", "op") or is_copa else list(keys)
    texts = [as_text(fields[key]) for key in keys.values()]
    return Options(texts, labels, tuple(keys.values()) if stem else ())


def in_lines(text: str) -> Options:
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
    return _NONE
