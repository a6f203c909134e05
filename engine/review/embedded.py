"""The census with no key: code or a small model describes, and embeddings group.

A description by code is one sentence on the difference, then quotations from the case. A bucket's
tag and definition are made of its members' own words.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from llmobs_tui.engine.core.buckets import ASSORTED, UNGROUPED, Bucket, Description
from llmobs_tui.engine.core.case import Failure
from llmobs_tui.engine.core.conversation import (
    is_chat,
    messages_of,
    prompt_text,
    reports_error,
    text_of,
)
from llmobs_tui.engine.core.values import Json, as_text, shorten
from llmobs_tui.engine.models.local.embeddings import Vectors
from llmobs_tui.engine.models.local.files import EMBEDDER, chat_model
from llmobs_tui.engine.models.local.generation import LineTask, LineWriter, embed_through, excerpt
from llmobs_tui.engine.models.meter import Meter

# The model reads about 150 tokens a second, and loses the thread in a long case.
_PART_CHARS = 400
_INSTRUCTION = "Say in one sentence what the output does. State facts only."
_QUESTION = "What does the output do?"
_EXAMPLES = [
    {
        "Input": "When does the pool open?",
        "Reference": "The pool opens at 7 am.",
        "Criteria": "The answer gives a time.",
        "Output": "Swimming is great exercise for all ages!",
        "answer": "The output praises swimming and gives no time.",
    },
    {
        "Input": "Name the author of Emma.",
        "Reference": "Emma was written by Jane Austen.",
        "Criteria": "The answer names a person.",
        "Output": "Please visit our library desk.",
        "answer": "The output sends the user elsewhere and gives no name.",
    },
]

_LABEL = re.compile(r'[^\s"]+|(?:[^\s"]+ ){1,7}[^\s"]*[^\s".!?]')
_LABEL_CHARS = 80
_NUMBER = re.compile(r"[-+]?[\d,]*\.?\d+")
_MISMATCH = re.compile(r'Expected "(?P<expected>[^"]+)" but got (?:"(?P<got>[^"]+)"|another label)')
_QUOTE_CHARS = 160
_FIELDS_NAMED = 3

_MIN_SIMILARITY = 0.6  # mean cosine to a group's members, from which a description joins it
# People note one fault in many ways, and the fewer their words, the less alike those embed.
_OBSERVATION_WORDS, _OBSERVED_SIMILARITY = (5, 13), (0.3, 0.5)
_MOST_NEW_BUCKETS = 30
_ASSORTED = Bucket(
    key=ASSORTED,
    tag=ASSORTED,
    definition="Failures that are like too few others to get a bucket of their own.",
)
_TAG_WORDS = 3
_SENTENCE_END = re.compile(r'(?<=[.!?])\s+(?=[A-Z"])')
# Nearly every description has these, so they would make all of them look alike.
_BOILERPLATE = re.compile(r"\bthe (?:output|reference|app)\b", re.IGNORECASE)
_FILLER = re.compile(
    r"an?|and|are|a[st]|b[ey]|but|does|for|from|ha[sd]|i[nst]|its|o[fnr]|only|than|that|the|this"
    r"|through|to|was|were|wh\w+|with|expected|got|input|instead|(?:al)?though|she|he|her|they|their|."
)


class EmbeddedDescriber:
    def __init__(self, meter: Meter, *, name: str | None = None, evaluators: str = "") -> None:
        self._writer = LineWriter(chat_model(name), meter, "describer")
        self._evaluators = evaluators

    async def describe(self, failure: Failure, notes: Sequence[str]) -> Description:
        failure = _end_of_conversation(failure)
        for name, compare in _COMPARISONS.items():
            if finding := compare(failure):
                quote = excerpt(failure.input, _QUOTE_CHARS)
                text = f'{finding} The input was: "{quote}"'
                return Description(id=failure.id, text=text, author=f"code:{name}")
        has_reference = failure.expected is not None
        parts = {
            "Input": failure.input,
            "Reference": failure.expected,
            "Criteria": None if has_reference else self._evaluators or None,
            "Trace": failure.trace,
            "Scorer": None if has_reference else failure.justification or None,
            "Output": failure.output,
        }
        shown = ("Input", "Reference" if has_reference else "Criteria", "Output")
        examples = [(_question({h: each[h] for h in shown}), each["answer"]) for each in _EXAMPLES]
        task = LineTask(_INSTRUCTION, examples, max_tokens=40)
        line = await self._writer.write(task, _question(parts), notes)
        return Description(id=failure.id, text=line, author=self._writer.label)


def _question(parts: Mapping[str, Json]) -> str:
    lines = (
        f"{heading}: {excerpt(prompt_text(part), _PART_CHARS)}\n"
        for heading, part in parts.items()
        if part is not None
    )
    return "".join(lines) + _QUESTION


def _end_of_conversation(failure: Failure) -> Failure:
    """One answer, the turn that it answers and the last tool that failed: all that fits."""
    messages = messages_of(failure.input, failure.trace, failure.output)
    if messages is None:
        return failure
    output, until = failure.output, len(messages)
    replies = [p for p, m in enumerate(messages) if m.get("role") == "assistant" and text_of(m)]
    failed = [place for place, each in enumerate(messages) if reports_error(each)]
    # A reference is for the final answer. Without one, the reply to a failed tool says most.
    if failure.expected is None and failed and (after := [p for p in replies if p > failed[-1]]):
        output, until = text_of(messages[after[0]]), after[0]
    # A log often ends with the user's goodbye, which needs no answer.
    elif output is None and replies:
        output, until = text_of(messages[replies[-1]]), replies[-1]
    asked = [text_of(each) for each in messages[:until] if each.get("role") == "user"]
    other_trace = None if is_chat(failure.trace) else failure.trace or None
    return failure.replace(
        input=asked[-1] if asked else text_of(messages[0]),
        trace=f"A tool failed: {text_of(messages[failed[-1]])}" if failed else other_trace,
        output=output,
    )


def _as_label(value: Json) -> str | None:
    """A few words that are no sentence, such as the name of a class."""
    if value is None or isinstance(value, dict | list):
        return None
    text = as_text(value).strip()
    return text if len(text) <= _LABEL_CHARS and _LABEL.fullmatch(text) else None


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


# Differences that code states better than a small model does.
_COMPARISONS: dict[str, Callable[[Failure], str | None]] = {
    "empty-output": _empty,
    "field-mismatch": _fields,
    "text-mismatch": _text,
    "label-mismatch": _label,
}


class EmbeddedSynthesizer:
    author = EMBEDDER.label

    def __init__(self, meter: Meter, observed: Collection[str] = ()) -> None:
        """`observed` are the cases whose description is a person's."""
        self._meter = meter
        self._observed = observed

    async def group(self, descriptions: Mapping[str, str], known: Sequence[Bucket]) -> list[Bucket]:
        # Only a first sentence is embedded, and a person's point may come in the second.
        descriptions = {
            case: re.sub(r"[.!?]+\s+", "; ", text) if case in self._observed else text
            for case, text in descriptions.items()
        }
        texts = [*descriptions.values(), *(t for b in known for t in (b.definition, *b.examples))]
        gists = list(dict.fromkeys(map(_gist, texts)))
        vectors = await embed_through(self._meter, "synthesizer", gists)
        by_gist = dict(zip(gists, vectors, strict=True))
        return _cluster(descriptions, known, by_gist, self._observed)


@dataclass
class _Group:
    label: str | None  # the expected label that all members share, if they must
    total: Vectors  # the sum of `size` vectors
    size: int
    known: Bucket | None = None
    joined: list[str] = field(default_factory=list)


def _gist(description: str) -> str:
    """What gets embedded. Later sentences quote the case, and would group failures by topic."""
    return _BOILERPLATE.sub("", _first_sentence(description)).strip()


def _cluster(
    descriptions: Mapping[str, str],
    known: Sequence[Bucket],
    vectors: Mapping[str, Vectors],
    observed: Collection[str] = (),
) -> list[Bucket]:
    """`vectors` holds one for the gist of each description, and each known definition and example.

    `observed` are the cases that a person described.
    """
    groups = [
        _resume(bucket, descriptions, vectors)
        for bucket in known
        if bucket.key not in (UNGROUPED, _ASSORTED.key)
    ]
    placed = {case for bucket in known for case in bucket.members}
    new = {case: text for case, text in descriptions.items() if case not in placed}
    label_counts = Counter(map(_expected_label, new.values()))
    label_counts.update(group.label for group in groups)
    threshold = _MIN_SIMILARITY
    if lengths := [len(text.split()) for case, text in descriptions.items() if case in observed]:
        threshold = float(np.interp(np.median(lengths), _OBSERVATION_WORDS, _OBSERVED_SIMILARITY))
    for case, text in new.items():
        label = _expected_label(text)
        # Labels with similar names embed alike, yet each needs a fix of its own. A label that
        # comes up once is more likely a short answer, and may join any.
        label = label if label_counts[label] > 1 else None
        least = threshold if case in observed else _MIN_SIMILARITY
        _place(case, vectors[_gist(text)], label, groups, least)

    buckets = {bucket.key: bucket for bucket in known}
    grown = sorted((group for group in groups if group.joined), key=lambda each: -len(each.joined))
    for group in grown:
        if group.known:
            bucket = group.known
        elif len(buckets) - len(known) < _MOST_NEW_BUCKETS:
            texts = [descriptions[case] for case in group.joined]
            texts.sort(key=lambda text: -float(vectors[_gist(text)] @ group.total))
            bucket = _name(texts, buckets.values())
        else:
            bucket = buckets.get(_ASSORTED.key, _ASSORTED)
        buckets[bucket.key] = bucket.replace(members=bucket.members + group.joined)
    return list(buckets.values())


def _resume(
    bucket: Bucket, descriptions: Mapping[str, str], vectors: Mapping[str, Vectors]
) -> _Group:
    # A bucket that a change has emptied is known only by its definition.
    texts = bucket.texts(descriptions) or [bucket.definition]
    total = np.sum([vectors[_gist(text)] for text in texts], axis=0)
    # A person may have put the definition in other words.
    stated = set(map(_expected_label, texts))
    label = _expected_label(bucket.definition) or (stated.pop() if len(stated) == 1 else None)
    return _Group(label, total, len(texts), known=bucket)


def _place(
    case: str, vector: Vectors, label: str | None, groups: list[_Group], threshold: float
) -> None:
    def similarity(group: _Group) -> float:
        return float(vector @ group.total) / group.size

    nearest = max((group for group in groups if group.label == label), key=similarity, default=None)
    if nearest is None or similarity(nearest) < threshold:
        groups.append(_Group(label, vector, 1, joined=[case]))
    else:
        nearest.total = nearest.total + vector
        nearest.size += 1
        nearest.joined.append(case)


def _name(texts: Sequence[str], others: Iterable[Bucket]) -> Bucket:
    """`texts` are the members' descriptions, the most typical first."""
    stated = [labels for text in texts if (labels := _MISMATCH.match(text))]
    if len(stated) == len(texts) and len({labels["expected"] for labels in stated}) == 1:
        expected = stated[0]["expected"]
        commonest = Counter(labels["got"] for labels in stated).most_common(2)
        given = " or ".join(f'"{label}"' for label, _ in commonest)
        definition = f'Expected "{expected}" but got another label, such as {given}.'
        tags = [_slug(f"missed {expected}"), _slug(f"{expected} as {commonest[0][0]}")]
    else:
        # Members differ in their details, so the definition claims only a similarity.
        definition = _first_sentence(texts[0])
        if any(_first_sentence(text) != definition for text in texts) or stated:
            definition = f"Failures like this one: {definition}"
        tags = [_slug(" ".join(_shared_words(texts))) or "failure"]
    taken = {name for bucket in others for name in (bucket.key, bucket.tag)}
    tags += [f"{tags[-1]}-{number}" for number in range(2, len(taken) + 3)]
    tag = next(tag for tag in tags if tag not in taken)
    return Bucket(key=tag, tag=tag, definition=shorten(definition, 300))


def _shared_words(texts: Sequence[str]) -> list[str]:
    """The words of the most typical description that most others have too, in their order."""
    words = [dict.fromkeys(re.findall(r"[^\W_]+", _gist(text).lower())) for text in texts]
    counts = Counter(word for each in words for word in each if not _FILLER.fullmatch(word))
    chosen = sorted((word for word in words[0] if counts[word]), key=lambda word: -counts[word])
    return [word for word in words[0] if word in chosen[:_TAG_WORDS]]


def _expected_label(text: str) -> str | None:
    return found["expected"] if (found := _MISMATCH.match(text)) else None


def _first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text.strip(), maxsplit=1)[0]


def _slug(text: str) -> str:
    return "-".join(re.findall(r"\w+", text.lower()))[:60]
