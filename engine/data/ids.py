"""Ids for cases and conversations, which stay the same as a file grows or is reordered."""

import json
from collections import Counter
from collections.abc import Mapping
from hashlib import sha256
from unicodedata import normalize

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import MAX_CASES, InputError
from llmobs_tui.engine.core.json_input import Place
from llmobs_tui.engine.core.label import was_seen
from llmobs_tui.engine.core.values import Json, counted, listed, shorten

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode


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
    """An id that has a label belongs to the conversation that was labelled, wherever it is.

    Any other id stays with the first to have it, so a log that grows changes none.
    """

    def __init__(self, labelled: Mapping[str, str]) -> None:
        """`labelled` holds fingerprints by id."""
        self.count = 0
        self.withheld: list[str] = []  # ids that a conversation had in its log, and was not given
        self._labelled = labelled
        self._stems = {name.rpartition("-")[0] for name in labelled}
        self._repeats = 0
        self._uses: Counter[str] = Counter()

    def unique(self, conversation: Conversation) -> str:
        if self.count == MAX_CASES:
            raise InputError(f"The logs hold more than the limit of {MAX_CASES:,} conversations.")
        self.count += 1
        stem = name = self._preferred(conversation)
        while self._uses[name] or self._belongs_to_another(name, conversation):
            self._uses[stem] = max(self._uses[stem], 1) + 1
            name = f"{stem}-{self._uses[stem]}"
        self._uses[name] = 1
        return name

    def notes(self) -> list[str]:
        found = []
        if self._repeats:
            found.append(
                f"{self._repeats:,} of {self.count:,} conversations have the id of an earlier one, "
                "so a suffix was added to it."
            )
        if self.withheld:
            found.append(
                f"A suffix was added to the id of {counted(len(self.withheld), 'conversation')} "
                f"({listed(self.withheld, 3)}), since the label of that id was given to other "
                'messages. If you only edited their text, remove "seen" from those labels.'
            )
        return found

    def _preferred(self, conversation: Conversation) -> str:
        own = conversation.id
        if not own:
            return f"c{_digest(conversation)[:11]}"
        if self._uses[own]:
            self._repeats += 1
        elif self._belongs_to_another(own, conversation):
            self.withheld.append(own)
        elif not self._was_labelled_with_suffix(conversation):
            return own
        return _with_suffix(conversation)

    def _was_labelled_with_suffix(self, conversation: Conversation) -> bool:
        """Beside another of the same id, which may now be gone or come later."""
        own = conversation.id
        might_be = own in self._stems and own not in self._labelled
        return might_be and _with_suffix(conversation) in self._labelled

    def _belongs_to_another(self, name: str, conversation: Conversation) -> bool:
        return name in self._labelled and not was_seen(conversation, self._labelled[name])


def _with_suffix(conversation: Conversation) -> str:
    return f"{conversation.id}-{_digest(conversation)[:8]}"


def _digest(conversation: Conversation) -> str:
    return sha256(content_of(conversation.messages).encode()).hexdigest()
