"""Which cases are related, so that whoever has seen one has as good as seen the other.

Copies and cases of one group are. So are a conversation and its own beginning, and cases that
share a scenario or a long passage, unless what they share is common, like "Hi" or a template.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple
from unicodedata import normalize

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.conversation import INSTRUCTIONS, Message, is_chat, tool_calls_of
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.data.columns import decoded

# Letters and digits. Marks count only where they are the content: in a sum, or in a long row.
_CONTENT = re.compile(
    r"[^\W_]+|(?<=\d)\s*+[-+*/^=<>×÷.:]\s*+(?=\d)|(?:[][(){}<>]\s*+){3,}|(?:[^\w\s.!?]\s*+){8,}"
)
_SPEAKER = re.compile(r"(?im)^\s*(?:(user|human|customer)|assistant|ai|agent|bot):")
_QUESTION = re.compile(r"(?i)(?:question|query|input|text|message|prompt)$")
_SHORT, _LONG = 24, 200  # in letters: a greeting, and a passage
_OF_SHORT_TEXT, _OF_SESSION = "~", "#"  # begin such keys
_FEW, _MANY = 4, 20  # conversations that share a text


class Traits(NamedTuple):
    """What a case is known by. All but the group are hashes."""

    group: str | None
    content: str
    beginnings: tuple[str, ...]  # up to each of its messages
    parts: tuple[str, ...]


class _Turn(NamedTuple):
    role: str
    letters: str


def traits_of(case: Case) -> Traits:
    turns, scenario = _turns(case.log or case.input), _letters(case.scenario)
    asked = [turn.letters for turn in turns if turn.role == "user"]
    context = [turn.letters for turn in turns if turn.role in INSTRUCTIONS]
    beginnings = tuple(_beginnings(turns))
    size = sum(map(len, asked))
    parts = [_key(["scenario", scenario], len(scenario))] if scenario else []
    parts += [_OF_SESSION + _key([case.session], _LONG)] if case.session else []
    # Of a log, only the user's side is played again.
    own = asked if case.log else beginnings[-1:]
    content = _key([*own, scenario, *context], size + len(scenario))
    if scenario and not case.log:
        beginnings = ()  # its input only opens it
    elif not case.log:
        parts += [_key(asked, size)] if asked and len(beginnings) > 1 else []
        texts = map(_letters, case.input.values()) if isinstance(case.input, dict) else asked[:1]
        parts += (_key([text[:_LONG]], _LONG) for text in texts if len(text) > _LONG)
        least = _SHORT if len(beginnings) > 1 else 0  # many a chat opens with a greeting
        questions = [text for text in _questions(case.input, asked) if len(text) > least]
        parts += (_key(["question", text], len(text)) for text in questions)
    return Traits(case.group, content, beginnings, tuple(parts))


def _questions(value: Json, asked: list[str]) -> list[str]:
    """What is asked, without the ids, times and settings that may stand beside it."""
    if not isinstance(value, dict):
        return asked[:1]
    if any(map(is_chat, value.values())):
        return asked[:1]
    texts = {name: _letters(each) for name, each in value.items() if isinstance(each, str)}
    named = [text for name, text in texts.items() if _QUESTION.search(name)]
    return named or sorted(texts.values(), key=len)[-1:]


def _turns(value: Json) -> list[_Turn]:
    """Any input as a conversation. Fields beside a chat are to it what a system prompt is."""
    if is_chat(chat := decoded(value)):
        return [_Turn(str(each["role"]), _letters(_said(each))) for each in chat]
    if isinstance(value, list) and all(isinstance(each, str | dict) for each in value):
        return [_Turn("user", _letters(each)) for each in value]
    for name, field in value.items() if isinstance(value, dict) else ():
        if is_chat(field) or (field == [] and "history" in name.lower()):
            last = [key for key in value if isinstance(value[key], str) and _QUESTION.search(key)]
            beside = _Turn("system", _letters(value | dict.fromkeys([name, *last[:1]])))
            return [beside, *_turns(field), *_turns([value[key] for key in last[:1]])]
    if isinstance(value, str) and _SPEAKER.match(value):
        pieces = _SPEAKER.split(value)[1:]
        return [
            _Turn("user" if user else "assistant", _letters(said))
            for user, said in zip(pieces[::2], pieces[1::2], strict=True)
        ]
    return [_Turn("user", _letters(value))]


def _said(message: Message) -> list[Json]:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    said = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
    return [*said, *([call.name, call.arguments] for call in tool_calls_of(message))]


def _letters(value: Json) -> str:
    """The same whatever the letter case, spaces, punctuation, accents and Unicode form."""
    if isinstance(value, str):
        text = normalize("NFKD", redact(value)).casefold()
        return "".join(("".join(_CONTENT.findall(text)) or text).split())
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value)]
    if isinstance(value, list):
        return "|".join(map(_letters, value))
    return "" if value is None else str(value).casefold()


def _beginnings(turns: Iterable[_Turn]) -> Iterator[str]:
    so_far, size = "", 0
    for role, letters in turns:
        if role not in INSTRUCTIONS:
            size += len(letters) if role == "user" else 0
            yield (so_far := _key([so_far, role, letters], size))


def _key(texts: Iterable[str], size: int) -> str:
    digest = blake2b("\0".join(texts).encode(errors="replace"), digest_size=8).hexdigest()
    return _OF_SHORT_TEXT + digest if size <= _SHORT else digest


def families(cases: Sequence[Traits]) -> tuple[list[int], set[int]]:
    """For each case the place of its first relative, and the places of those that left a group.

    A "Hi" that many conversations have would join them all, so its copies form a family apart.
    """
    groups_of: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        if case.group is not None:
            groups_of[case.content].add(case.group)
    total = len(set().union(*groups_of.values()))
    common = {key for key, groups in groups_of.items() if _is_common(key, len(groups), total)}
    apart = {place for place, case in enumerate(cases) if case.content in common}
    family = _Families(len(cases))
    first: dict[tuple[str, str], int] = {}
    for place, case in enumerate(cases):
        family.join(place, first.setdefault(("content", case.content), place))
        if case.group is not None and place not in apart:
            family.join(place, first.setdefault(("group", case.group), place))
    for places in _sharing(cases, apart):
        for place in places[1:]:
            family.join(places[0], place)
    return [family.first(place) for place in range(len(cases))], apart


def _sharing(cases: Sequence[Traits], apart: set[int]) -> Iterator[list[int]]:
    """Cases that begin with all of one case's messages, or share a part, unless that is common."""
    others = [(place, case) for place, case in enumerate(cases) if place not in apart]
    ends = {key for _, case in others for key in case.beginnings[-1:]}
    continued = {key for _, case in others for key in case.beginnings[:-1]}
    sharers: dict[str, list[int]] = defaultdict(list)
    conversations: dict[int, str] = {}  # a row that another continues is no further one
    for place, case in others:
        for key in (*ends.intersection(case.beginnings), *case.parts):
            sharers[key].append(place)
        if case.group is not None or continued.isdisjoint(case.beginnings[-1:]):
            conversations[place] = case.group or case.content
    total = len(set(conversations.values()))
    for key, places in sharers.items():
        if len(places) > 1:
            count = len({conversations[place] for place in places if place in conversations})
            if key.startswith(_OF_SESSION) or not _is_common(key, count, total, key in continued):
                yield places


def _is_common(key: str, conversations: int, total: int, is_continued: bool = False) -> bool:
    """A conversation may branch many times, so what others go on from needs more to be common."""
    if conversations <= _FEW or 4 * conversations > total:
        return conversations > _FEW
    signs = (key.startswith(_OF_SHORT_TEXT), conversations > _MANY)
    return all(signs) if is_continued else any(signs)


class _Families:
    def __init__(self, size: int) -> None:
        self._joined_to = list(range(size))

    def join(self, one: int, other: int) -> None:
        if one != other:
            first, last = sorted((self.first(one), self.first(other)))
            self._joined_to[last] = first

    def first(self, place: int) -> int:
        joined_to = self._joined_to
        while joined_to[place] != place:
            joined_to[place] = joined_to[joined_to[place]]
            place = joined_to[place]
        return place
