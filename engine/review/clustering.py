"""Buckets from descriptions' embeddings, with tags and definitions made of their own words."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from llmobs_tui.engine.core.buckets import ASSORTED, UNGROUPED, Bucket
from llmobs_tui.engine.core.values import shorten
from llmobs_tui.engine.models.local.embeddings import Vectors
from llmobs_tui.engine.review.mismatches import labels_in

_ALIKE = 0.6  # mean cosine to a group's members, from which a description joins it
# People note one fault in many ways, and the fewer their words, the less alike those embed.
_OBSERVATION_WORDS, _OBSERVATIONS_ALIKE = (5, 13), (0.3, 0.5)
_MOST_NEW_BUCKETS = 30
_ASSORTED = Bucket(
    key=ASSORTED,
    tag=ASSORTED,
    definition="Failures that are like too few others to get a bucket of their own.",
)
_TAG_WORDS = 3
_SENTENCE_END = re.compile(r'(?<=[.!?])\s+(?=[A-Z"])')
# Nearly every description has these, so they would make all of them look alike.
_SCAFFOLDING = re.compile(r"\bthe (?:output|reference|app)\b", re.IGNORECASE)
_FILLER = re.compile(
    r"an?|and|are|a[st]|b[ey]|but|does|for|from|ha[sd]|i[nst]|its|o[fnr]|only|than|that|the|this"
    r"|through|to|was|were|wh\w+|with|expected|got|input|instead|(?:al)?though|she|he|her|they|their|."
)


@dataclass
class _Group:
    label: str | None  # the expected label that all members share, if they must
    total: Vectors  # the sum of `size` vectors
    size: int
    known: Bucket | None = None
    joined: list[str] = field(default_factory=list)


def gist(description: str) -> str:
    """What gets embedded. Later sentences quote the case, and would group failures by topic."""
    return _SCAFFOLDING.sub("", _first_sentence(description)).strip()


def group_by_meaning(
    descriptions: Mapping[str, str],
    known: Sequence[Bucket],
    vectors: Mapping[str, Vectors],
    observed: Collection[str] = (),
) -> list[Bucket]:
    """`vectors` holds one for the gist of each description and each known definition.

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
    alike = _ALIKE
    if lengths := [len(text.split()) for case, text in descriptions.items() if case in observed]:
        alike = float(np.interp(np.median(lengths), _OBSERVATION_WORDS, _OBSERVATIONS_ALIKE))
    for case, text in new.items():
        label = _expected_label(text)
        # Labels with like names embed alike, yet each needs a fix of its own. A label that
        # comes up once is more likely a short answer, and may join any.
        label = label if label_counts[label] > 1 else None
        _place(case, vectors[gist(text)], label, groups, alike if case in observed else _ALIKE)

    buckets = {bucket.key: bucket for bucket in known}
    grown = sorted((group for group in groups if group.joined), key=lambda each: -len(each.joined))
    for group in grown:
        if group.known:
            bucket = group.known
        elif len(buckets) - len(known) < _MOST_NEW_BUCKETS:
            texts = [descriptions[case] for case in group.joined]
            texts.sort(key=lambda text: -float(vectors[gist(text)] @ group.total))
            bucket = _name(texts, buckets.values())
        else:
            bucket = buckets.get(_ASSORTED.key, _ASSORTED)
        buckets[bucket.key] = bucket.model_copy(update={"members": bucket.members + group.joined})
    return list(buckets.values())


def _resume(
    bucket: Bucket, descriptions: Mapping[str, str], vectors: Mapping[str, Vectors]
) -> _Group:
    texts = [descriptions[case] for case in bucket.members if case in descriptions]
    # A bucket that a change has emptied is known only by its definition.
    texts = texts or [bucket.definition]
    total = np.sum([vectors[gist(text)] for text in texts], axis=0)
    # A person may have put the definition in other words.
    stated = set(map(_expected_label, texts))
    label = _expected_label(bucket.definition) or (stated.pop() if len(stated) == 1 else None)
    return _Group(label, total, len(texts), known=bucket)


def _place(
    case: str, vector: Vectors, label: str | None, groups: list[_Group], alike: float
) -> None:
    def likeness(group: _Group) -> float:
        return float(vector @ group.total) / group.size

    nearest = max((group for group in groups if group.label == label), key=likeness, default=None)
    if nearest is None or likeness(nearest) < alike:
        groups.append(_Group(label, vector, 1, joined=[case]))
    else:
        nearest.total = nearest.total + vector
        nearest.size += 1
        nearest.joined.append(case)


def _name(texts: Sequence[str], others: Iterable[Bucket]) -> Bucket:
    """`texts` are the members' descriptions, the most typical first."""
    stated = [labels for text in texts if (labels := labels_in(text))]
    if len(stated) == len(texts) and len({labels.expected for labels in stated}) == 1:
        commonest = Counter(labels.got for labels in stated).most_common(2)
        given = " or ".join(f'"{label}"' for label, _ in commonest)
        definition = f'Expected "{stated[0].expected}" but got another label, such as {given}.'
        tags = [_slug(f"missed {stated[0].expected}")]
        tags.append(_slug(f"{stated[0].expected} as {commonest[0][0]}"))
    else:
        # Members differ in their details, so the definition claims no more than a likeness.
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
    words = [dict.fromkeys(re.findall(r"[^\W_]+", gist(text).lower())) for text in texts]
    counts = Counter(word for each in words for word in each if not _FILLER.fullmatch(word))
    chosen = sorted((word for word in words[0] if counts[word]), key=lambda word: -counts[word])
    return [word for word in words[0] if word in chosen[:_TAG_WORDS]]


def _expected_label(text: str) -> str | None:
    labels = labels_in(text)
    return labels.expected if labels else None


def _first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text.strip(), maxsplit=1)[0]


def _slug(text: str) -> str:
    return "-".join(re.findall(r"\w+", text.lower()))[:60]
