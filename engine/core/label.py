"""A label: someone's verdict on one conversation, and what many of them add up to."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import product
from typing import Literal, TypeAlias
from unicodedata import normalize

from llmobs_tui.engine.core.conversation import (
    INSTRUCTIONS,
    Conversation,
    text_of,
    tool_calls_of,
)
from llmobs_tui.engine.core.stats import wilson_interval
from llmobs_tui.engine.core.values import Json, as_text, shorten

Grade: TypeAlias = Literal["pass", "fail"]

# With an observation after it, the reference of a case that was made from a failure.
CRITERION = "Any reply is right that serves the user and does not repeat this failure: "
# With what the logged conversation did after it, that of a case that was made from a pass.
PASS_CRITERION = (
    "Any reply is right that serves the user at least as well as the logged conversation did, "
    "which passed its review. The wording and the steps may differ. "
)

_GRADES: dict[str, Grade] = {"pass": "pass", "fail": "fail"}
_SEEN = re.compile(r"\d{1,9}:[0-9a-f]{12}([0-9a-f]{4})?")
_THOUGHT_TAGS = ("think", "thinking", "thought", "reasoning")
_POOL_KEYS = ("pool", "earlier_pool", "pools", "skipped")
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, slots=True)
class Label:
    id: str
    label: Grade | None  # None withdraws the author's earlier label
    observation: str = ""
    message: int | None = None  # the place of the first wrong message, counted from 0
    author: str = ""
    time: str = ""
    random: bool = True  # False where the conversation was picked, and not drawn
    seen: str = ""  # `fingerprint` of the conversation, where that is known
    named: bool = False  # it counts only where its file is named, as by --labels
    pool: str = ""  # the name of the conversations that a random one was drawn from
    earlier_pool: str = ""  # that of the file's earlier rows that name none
    pools: str = ""  # the definitions that the files beside it lacked
    skipped: str = ""  # the keys of those that were drawn before it, and passed over

    @property
    def as_given(self) -> tuple[object, ...]:
        """What makes it the same label, in whichever file."""
        return self.id, self.label, self.observation, self.message, self.author, self.time

    def to_row(self) -> dict[str, Json]:
        row: dict[str, Json] = {"id": self.id, "label": self.label}
        if self.observation:
            row["observation"] = self.observation
        if self.message is not None:
            row["message"] = self.message
        if not self.random:
            row["random"] = False
        row |= {"author": self.author, "time": self.time}
        if self.seen:
            row["seen"] = self.seen
        if self.named:
            row["named"] = True
        return row | {key: value for key in _POOL_KEYS if (value := getattr(self, key))}

    @classmethod
    def from_row(cls, row: Json) -> "Label":
        """Takes a table's texts as well as JSON's values. Raises ValueError with the reason."""
        if not isinstance(row, dict):
            raise ValueError("it is not a JSON object")
        if isinstance(row.get("id"), dict | list) or not (case := _text(row.get("id"))):
            raise ValueError('it has no "id"')
        if "label" not in row:
            raise ValueError('it has no "label"')
        grade = _GRADES.get(_text(row["label"]).lower())
        if grade is None and row["label"] is not None:
            raise ValueError(f'its label is "{shorten(_text(row["label"]), 40)}", not pass or fail')
        place = _text(row.get("message")).removesuffix(".0")  # as pandas writes a column with gaps
        if place and not (place.isdecimal() and len(place) < 10):
            raise ValueError('its "message" is not a place counted from 0')
        is_random = _TRUTHS.get(_text(row.get("random")).lower() or "true")
        if is_random is None:
            raise ValueError('its "random" is not true or false')
        observation, author, time = (_text(row.get(k)) for k in ("observation", "author", "time"))
        seen = text if _SEEN.fullmatch(text := _text(row.get("seen"))) else ""
        message = int(place) if place else None
        named = _TRUTHS.get(_text(row.get("named")).lower(), False)
        pools = (_text(row.get(key)) for key in _POOL_KEYS)
        return cls(case, grade, observation, message, author, time, is_random, seen, named, *pools)


def fingerprint(conversation: Conversation) -> str:
    """How many things were said and done, and a digest of them."""
    return _counted_digest([*_happenings(conversation)], 16)


def _happenings(conversation: Conversation) -> Iterator[str]:
    """Without the ids of calls and the form of their JSON, which differ from export to export."""
    for message in conversation.messages:
        if (role := message.get("role")) in INSTRUCTIONS:
            continue
        if text := text_of(message).strip():
            yield f"{role} {text}{_attachments(message.get('content'))}"
        for call in tool_calls_of(message):
            arguments = call.arguments
            with suppress(ValueError, RecursionError):
                arguments = json.dumps(json.loads(arguments), sort_keys=True)
            yield f"call {call.name} {arguments}"
    if trace := conversation.metadata.get("trace"):  # one that is no chat
        yield f"trace {as_text(trace)}"
    if conversation.error is not None:
        yield f"error {conversation.error}"


def _attachments(content: Json) -> str:
    parts = content if isinstance(content, list) else ()
    return "".join(as_text(part) for part in parts if isinstance(part, dict) and "text" not in part)


def _counted_digest(texts: list[str], length: int) -> str:
    digest = sha256(normalize("NFC", "\0".join(texts)).encode(errors="replace"))
    return f"{len(texts)}:{digest.hexdigest()[:length]}"


def how_much_was_seen(conversation: Conversation, seen: str) -> Literal["all", "start", "none"]:
    """By a label's fingerprint. One with a short digest is of the spoken words alone."""
    count, _, digest = seen.partition(":")
    readings = [[*_happenings(conversation)]] if len(digest) == 16 else _as_logged(conversation)
    for texts in readings:
        if _counted_digest(texts[: int(count)], len(digest)) == seen:
            return "all" if len(texts) == int(count) else "start"
    return "none"


def _as_logged(conversation: Conversation) -> Iterator[list[str]]:
    """The spoken words with their keys, and with their thoughts in each usual layout."""
    messages = conversation.unmasked or conversation.messages
    spoken = [each for each in messages if each.get("role") in ("user", "assistant")]
    yield [text for each in spoken if (text := text_of(each).strip())]
    if any(each.get("reasoning") for each in spoken):
        for tag, inside, after in product(_THOUGHT_TAGS, ("", "\n", " "), ("", " ", "\n", "\n\n")):
            texts = (
                f"<{tag}>{inside}{each['reasoning']}{inside}</{tag}>{after}{text_of(each)}"
                if each.get("reasoning")
                else text_of(each)
                for each in spoken
            )
            yield [text.strip() for text in texts if text.strip()]


def is_criterion(reference: Json) -> bool:
    return isinstance(reference, str) and reference.startswith((CRITERION, PASS_CRITERION))


def _text(value: Json) -> str:
    """7, 7.0 and "7" are one, as they are for a case's id."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else as_text(value).strip()


def by_author(rows: Iterable[Label]) -> dict[str, dict[str, Label]]:
    """For each id, the last row of each author who has not withdrawn it."""
    found: dict[str, dict[str, Label]] = {}
    for row in rows:
        authors = found.setdefault(row.id, {})
        authors.pop(row.author, None)
        if row.label is not None:
            authors[row.author] = row
    return {case: authors for case, authors in found.items() if authors}


def settle(labels: Collection[Label]) -> Label:
    """Of several authors' labels for one id, the one that counts.

    The majority decides, and a tie is a failure, since one of them saw something that the other
    may have missed. The order of the rows, which a merge can change, decides nothing. The id is
    in the random sample if any author drew it.
    """
    failures = [each for each in labels if each.label == "fail"]
    side = failures if 2 * len(failures) >= len(labels) else set(labels) - set(failures)
    best = max(side, key=lambda each: (bool(each.observation), each.time, each.author))
    drawn = next((each for each in labels if each.random), None)
    return best if best.random or not drawn else replace(best, random=True, pool=drawn.pool)


def current_labels(rows: Iterable[Label]) -> dict[str, Label]:
    """The label of each id that has one, from all the rows of a file in their order."""
    return {case: settle(authors.values()) for case, authors in by_author(rows).items()}


def disputed(rows: Iterable[Label]) -> list[str]:
    """The ids that one author passes and another fails."""
    return [
        case
        for case, authors in by_author(rows).items()
        if len({each.label for each in authors.values()}) > 1
    ]


@dataclass(frozen=True, slots=True)
class PassRate:
    passed: int
    n: int
    ci95: tuple[float, float]

    @property
    def rate(self) -> float:
        return self.passed / self.n

    def __str__(self) -> str:
        return f"{percent(self.rate)} of {self.n:,} ({percent_interval(self.ci95)})"


def share_of(count: int, n: int) -> PassRate | None:
    return PassRate(count, n, wilson_interval(count, n)) if n else None


def percent(share: float) -> str:
    """One failure in a thousand is not 100%."""
    if 0 < share < 0.01 or 0.99 < share < 1:
        return f"{min(max(share, 0.001), 0.999):.1%}"
    return f"{share:.0%}"


def percent_interval(ci95: tuple[float, float]) -> str:
    return f"95%: {percent(ci95[0])[:-1]}–{percent(ci95[1])}"
