"""Blocks of a prompt that their content cannot close, open or imitate."""

import re
from collections.abc import Iterable, Sequence

_ZERO_WIDTH_SPACE = "\u200b"


class Sealer:
    """Seals content against all the tags of one prompt, and changes nothing else in it."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = frozenset(names)
        any_name = "|".join(map(re.escape, sorted(self._names)))
        # Possessive, so that a long run of spaces is read once.
        self._tag_start = re.compile(rf"<(?=\s*+/?\s*+(?:{any_name})\s*+>)", re.IGNORECASE)

    def seal(self, text: str) -> str:
        return self._tag_start.sub(f"<{_ZERO_WIDTH_SPACE}", text)

    def block(self, name: str, text: str) -> str:
        if name not in self._names:
            raise ValueError(f"Other blocks are not sealed against <{name}>.")
        return f"<{name}>\n{self.seal(text)}\n</{name}>"

    def notes(self, notes: Sequence[str]) -> list[str]:
        """The `domain_notes` block, or no block when there is nothing to say."""
        lines = [f"- {note}" for note in notes if note.strip()]
        return [self.block("domain_notes", "\n".join(lines))] if lines else []
