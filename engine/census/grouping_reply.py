"""Reading the buckets in a synthesizer's reply. Models depart from the shape that is asked for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from llmobs_tui.engine.census.buckets import UNGROUPED
from llmobs_tui.engine.models.reply_text import json_objects, storable
from llmobs_tui.engine.redaction import redact
from llmobs_tui.engine.values import Json, shorten

_TAG = ("tag", "name", "label", "title", "bucket", "category")
_DEFINITION = ("definition", "description", "summary")
_MEMBERS = ("members", "ids", "cases", "numbers", "descriptions", "items", "indices", "examples")
_LISTS = ("buckets", "groups", "clusters", "categories")
_NUMBER = re.compile(
    r"[\s#]*(?:[a-z]+[\s#_]*)?(\d{1,9})(?:\.0|[.:)]\s.*|\W*)", re.IGNORECASE | re.DOTALL
)


@dataclass(frozen=True)
class NamedBucket:
    tag: str
    definition: str
    numbers: list[str]  # of descriptions, unchecked


def read_buckets(reply: str) -> list[NamedBucket]:
    """From the last list of buckets in the reply, or else from the buckets that stand alone."""
    objects = json_objects(reply)
    answers = [found for each in objects if (found := list(_listed_in(each)))]
    named = answers[-1] if answers else filter(None, map(_bucket, objects))
    return [each for each in named if each.tag != UNGROUPED]


def as_tag(words: str) -> str:
    """`Refund read as card` and `refund_read_as_card` are one bucket: refund-read-as-card."""
    return re.sub(r"[\s_!-/:-@\[-`{-~]+", "-", _one_line(words).lower())[:60].strip("-")


def _listed_in(answer: dict[str, Json]) -> Iterator[NamedBucket]:
    entries = _first(answer, _LISTS)
    if isinstance(entries, dict):  # by tag
        entries = [
            {"tag": tag} | (rest if isinstance(rest, dict) else {"members": rest})
            for tag, rest in entries.items()
        ]
    return filter(None, map(_bucket, entries if isinstance(entries, list) else []))


def _bucket(entry: Json) -> NamedBucket | None:
    if not isinstance(entry, dict):
        return None
    entry = {name.lower(): value for name, value in entry.items()}
    words, members = _first(entry, _TAG), _first(entry, _MEMBERS)
    if not isinstance(words, str) or not (tag := as_tag(words)) or members is None:
        return None
    if not isinstance(members, list):
        members = str(members).split(",")
    return NamedBucket(tag, _one_line(_first(entry, _DEFINITION) or ""), [*map(_number, members)])


def _number(member: Json) -> str:
    """3, "3", "#3", "description 3", "3. Its text" and {"id": 3} are all description 3."""
    if isinstance(member, dict):
        member = _first(member, ("number", "id"))
    found = _NUMBER.fullmatch(str(member))
    return str(int(found[1])) if found else shorten(_one_line(member), 40)


def _first(entry: dict[str, Json], names: tuple[str, ...]) -> Json:
    return next((entry[name] for name in names if entry.get(name) is not None), None)


def _one_line(value: Json) -> str:
    return storable(shorten(" ".join(redact(str(value)).split()), 300))
