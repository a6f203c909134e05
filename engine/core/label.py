"""A label: someone's verdict on one conversation, and what many of them add up to."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Literal, TypeAlias
from unicodedata import normalize

from llmobs_tui.engine.core.conversation import Conversation, text_of
from llmobs_tui.engine.core.stats import wilson_interval
from llmobs_tui.engine.core.values import Json, as_text, shorten

Grade: TypeAlias = Literal["pass", "fail"]

# With an observation after it, the reference of a case that was made from a failure.
CRITERION = "Any reply is right that serves the user and does not repeat this failure: "

_GRADES: dict[str, Grade] = {"pass": "pass", "fail": "fail"}
_SEEN = re.compile(r"(\d{1,9}):[0-9a-f]{12}")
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
        return row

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
        return cls(case, grade, observation, message, author, time, is_random, seen)


def fingerprint(conversation: Conversation, count: int | None = None) -> str:
    """How many things the user and the agent said, and a digest of them, or of the first `count`.

    Tool calls are left out, since a span that arrives late can add one among the old messages.
    """
    spoken = (each for each in conversation.messages if each.get("role") in ("user", "assistant"))
    texts = [text for each in spoken if (text := text_of(each).strip())][:count]
    digest = sha256(normalize("NFC", "\0".join(texts)).encode(errors="replace"))
    return f"{len(texts)}:{digest.hexdigest()[:12]}"


def was_seen(conversation: Conversation, seen: str) -> bool:
    """Whether it is the conversation of that fingerprint. It may have gone on since."""
    return fingerprint(conversation, int(seen.partition(":")[0])) == seen


def is_criterion(reference: Json) -> bool:
    return isinstance(reference, str) and reference.startswith(CRITERION)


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
    is_random = any(each.random for each in labels)
    return best if best.random == is_random else replace(best, random=is_random)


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


def pass_rate(labels: Iterable[Label]) -> PassRate | None:
    """Of current labels. Only the random ones count, and with none there is no rate."""
    grades = [each.label for each in labels if each.random]
    return share_of(grades.count("pass"), len(grades))


def percent(share: float) -> str:
    """One failure in a thousand is not 100%."""
    if 0 < share < 0.01 or 0.99 < share < 1:
        return f"{min(max(share, 0.001), 0.999):.1%}"
    return f"{share:.0%}"


def percent_interval(ci95: tuple[float, float]) -> str:
    return f"95%: {percent(ci95[0])[:-1]}–{percent(ci95[1])}"
