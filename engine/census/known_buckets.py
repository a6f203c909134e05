"""The buckets so far, as a synthesizer is shown them: in bounded room, however many there are.

A bucket that it is not shown is one that it will name again. So those most like the descriptions
in hand come first and in full, and the others follow by tag alone.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from llmobs_tui.engine.base.values import on_one_line, shorten
from llmobs_tui.engine.domain.buckets import Bucket

ROOM_IN_FULL = 30_000
ROOM_FOR_TAGS = 12_000
_EXAMPLES = 2
_DEFINITION_CHARS = 200
_EXAMPLE_CHARS = 120
_MEMBERS_COMPARED = 8
_NEAREST = 5
_STEM = 5  # enough of a word to know its other forms by


def known_buckets(
    buckets: Sequence[Bucket], descriptions: Mapping[str, str], in_hand: Sequence[str]
) -> str:
    """`descriptions` holds those of the buckets' members."""
    texts = {
        bucket.key: [
            descriptions[c] for c in bucket.members[:_MEMBERS_COMPARED] if c in descriptions
        ]
        for bucket in buckets
    }
    ranked = _by_relevance(buckets, texts, in_hand)
    for examples in range(_EXAMPLES, 0, -1):
        in_full = [_in_full(bucket, texts[bucket.key], examples) for bucket in ranked]
        if len(shown := list(_within(ROOM_IN_FULL, in_full))) == len(ranked):
            break
    rest = [_heading(bucket) for bucket in ranked[len(shown) :]]
    return "\n".join([*shown, *_within(ROOM_FOR_TAGS, rest)])


def _heading(bucket: Bucket) -> str:
    mark = ", not the app's fault" if bucket.not_apps_fault else ""
    return f"({bucket.count}{mark}) {_line(bucket.tag, 80)}"


def _in_full(bucket: Bucket, texts: Sequence[str], examples: int) -> str:
    lines = [f"{_heading(bucket)}: {_line(bucket.definition, _DEFINITION_CHARS)}"]
    unlike = list(dict.fromkeys(texts))[:examples]
    return "\n".join(lines + [f"  e.g. {_line(text, _EXAMPLE_CHARS)}" for text in unlike])


def _line(text: str, limit: int) -> str:
    return shorten(on_one_line(text), limit)


def _within(room: int, entries: Sequence[str]) -> Iterator[str]:
    for entry in entries:
        if (room := room - len(entry) - 1) < 0:
            return
        yield entry


def _by_relevance(
    buckets: Sequence[Bucket], texts: Mapping[str, Sequence[str]], in_hand: Sequence[str]
) -> list[Bucket]:
    """Each description's nearest by shared rare words, then each one's next; then the largest."""
    largest = sorted(buckets, key=lambda bucket: -bucket.count)
    stems = [_stems(" ".join([b.tag, b.definition, *texts[b.key]])) for b in largest]
    having: dict[str, list[int]] = defaultdict(list)
    for place, its_stems in enumerate(stems):
        for stem in its_stems:
            having[stem].append(place)

    def nearest(text: str) -> list[int]:
        likeness: dict[int, float] = defaultdict(float)
        for stem in sorted(_stems(text) & having.keys()):
            rarity = math.log(1 + len(largest) / len(having[stem])) ** 2
            for place in having[stem]:
                likeness[place] += rarity / math.sqrt(len(stems[place]))
        return [place for place, _ in Counter(likeness).most_common(_NEAREST)]

    by_turns = (p for each in zip_longest(*map(nearest, in_hand)) for p in each if p is not None)
    return [largest[place] for place in dict.fromkeys([*by_turns, *range(len(largest))])]


def _stems(text: str) -> set[str]:
    """Scripts that put no space between words go by pairs of characters."""
    words = re.findall(r"[^\W_]+", text.casefold())
    pairs = {w[at : at + 2] for w in words if max(w) >= "\u0e00" for at in range(len(w) - 1)}
    return pairs | {word if word.isdigit() else word[:_STEM] for word in words}
