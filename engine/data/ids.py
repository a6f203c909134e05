"""Ids for cases and conversations, which stay the same as a file grows or is reordered."""

import json
import re
from collections import Counter
from hashlib import sha256
from pathlib import Path
from unicodedata import normalize

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import MAX_CASES, InputError
from llmobs_tui.engine.core.json_input import Place
from llmobs_tui.engine.core.values import Json, counted, shorten

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode
_DERIVED = re.compile(r"(c[0-9a-f]{11})(-\d+)?")
_SUFFIXED = re.compile(r"(.+)-([0-9a-f]{8})(-\d+)?", re.DOTALL)


def content_of(value: Json) -> str:
    """Equal for values that differ only in key order, outer spaces or how accents are stored."""
    return normalize("NFC", value.strip() if isinstance(value, str) else _canonical(value))


class Ids:
    """Hands out each id once."""

    def __init__(self) -> None:
        self._places: dict[str, Place | str] = {}
        self._copies: dict[str, int] = {}

    def claim(self, given: str, where: Place | str) -> str:
        if given in self._places:
            first = self._places[given]
            raise InputError(
                f'{where}: the id "{shorten(given, 60)}" is already used at {first}. '
                "Each case needs an id of its own."
            )
        if len(self._places) == MAX_CASES:
            raise InputError(f"{where}: there are more than the limit of {MAX_CASES:,} cases.")
        self._places[given] = where
        return given

    def derive(self, where: Place | str, *parts: Json) -> str:
        """An id from content alone, so reordering and appending rows change none."""
        content = "\0".join([content_of(part) for part in parts if part is not None])
        derived = "c" + sha256(content.encode(errors="replace")).hexdigest()[:11]
        if derived in self._places:
            copy = self._copies[derived] = self._copies.get(derived, 1) + 1
            derived = f"{derived}-{copy}"
        return self.claim(derived, where)


class ConversationIds:
    """An id stays with the first conversation to have it, and a later one gets a suffix."""

    def __init__(self) -> None:
        self.count = 0
        self._renamed = self._repeats = 0
        self._uses: Counter[str] = Counter()
        self._copies: Counter[int] = Counter()  # of each content, in all files
        self._file: Path | None = None
        self._copies_here: Counter[int] = Counter()

    def add(self, conversation: Conversation, file: Path) -> str | None:
        """Its id, or None for one that was read before, as where rotated logs overlap."""
        if self._is_repeat(conversation, file):
            self._repeats += 1
            return None
        if self.count == MAX_CASES:
            raise InputError(f"The logs hold more than the limit of {MAX_CASES:,} conversations.")
        self.count += 1
        stem = conversation.id or f"c{_digest(conversation)[:11]}"
        if conversation.id and self._uses[stem]:
            self._renamed += 1
            stem = with_suffix(conversation)
        name = stem
        while self._uses[name]:
            self._uses[stem] += 1
            name = f"{stem}-{self._uses[stem]}"
        self._uses[name] = 1
        return name

    def notes(self) -> list[str]:
        found = []
        if self._repeats:
            found.append(f"Left out, as exact repeats: {counted(self._repeats, 'conversation')}.")
        if self._renamed:
            found.append(
                f"{self._renamed:,} of {self.count:,} conversations have the id of an earlier one, "
                "so a suffix was added to it."
            )
        return found

    def _is_repeat(self, each: Conversation, file: Path) -> bool:
        """With no ids, two equal rows of one file may be two people who asked the same."""
        if file != self._file:
            self._file, self._copies_here = file, Counter()
        stem = logged_id(each)
        score = None if each.score is None else float(each.score)
        parts = [stem, each.messages, each.error, score, each.expected, each.metadata]
        content = int.from_bytes(sha256(_canonical(parts).encode(errors="replace")).digest()[:12])
        if not stem or is_derived(stem):
            self._copies_here[content] += 1
        if max(self._copies_here[content], 1) <= self._copies[content]:
            return True
        self._copies[content] += 1
        return False


def is_derived(name: str) -> bool:
    return bool(_DERIVED.fullmatch(name))


def logged_id(conversation: Conversation) -> str:
    """Without what was added to set it apart, which depends on what else is read with it."""
    suffixed = _SUFFIXED.fullmatch(conversation.id)
    if suffixed and not _digest(conversation).startswith(suffixed[2]):
        return conversation.id
    return without_suffix(conversation.id)


def without_suffix(name: str) -> str:
    """By its form alone, which a logged id may have too."""
    found = _DERIVED.fullmatch(name) or _SUFFIXED.fullmatch(name)
    return found[1] if found else name


def with_suffix(conversation: Conversation) -> str:
    return f"{conversation.id}-{_digest(conversation)[:8]}"


def _digest(conversation: Conversation) -> str:
    return sha256(content_of(conversation.messages).encode(errors="replace")).hexdigest()
