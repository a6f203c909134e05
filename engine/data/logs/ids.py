"""A conversation's id, which must go on naming that conversation once a label refers to it."""

from collections import Counter
from collections.abc import Mapping
from hashlib import sha256

from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import was_seen
from llmobs_tui.engine.core.limits import MAX_CASES
from llmobs_tui.engine.core.values import counted, listed
from llmobs_tui.engine.data.load import content_of


class ConversationIds:
    """An id that has a label belongs to the conversation that was labelled, wherever that stands.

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
        while self._uses[name] or self._is_anothers(name, conversation):
            self._uses[stem] = max(self._uses[stem], 1) + 1
            name = f"{stem}-{self._uses[stem]}"
        self._uses[name] = 1
        return name

    def notes(self) -> list[str]:
        found = []
        if self._repeats:
            found.append(
                f"{self._repeats:,} of {self.count:,} conversations have the id of an earlier one, "
                "so an ending was added to it."
            )
        if self.withheld:
            found.append(
                f"An ending was added to the id of {counted(len(self.withheld), 'conversation')} "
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
        elif self._is_anothers(own, conversation):
            self.withheld.append(own)
        elif not self._was_labelled_with_ending(conversation):
            return own
        return _with_ending(conversation)

    def _was_labelled_with_ending(self, conversation: Conversation) -> bool:
        """Beside a namesake, which may now be gone, or stand after it."""
        own = conversation.id
        might_be = own in self._stems and own not in self._labelled
        return might_be and _with_ending(conversation) in self._labelled

    def _is_anothers(self, name: str, conversation: Conversation) -> bool:
        return name in self._labelled and not was_seen(conversation, self._labelled[name])


def _with_ending(conversation: Conversation) -> str:
    return f"{conversation.id}-{_digest(conversation)[:8]}"


def _digest(conversation: Conversation) -> str:
    return sha256(content_of(conversation.messages).encode()).hexdigest()
