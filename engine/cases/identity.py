"""What makes two cases the same, and the ids of cases that come without one."""

import json
from hashlib import sha256
from unicodedata import normalize

from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.limits import MAX_CASES
from llmobs_tui.engine.values import Json, shorten

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode


def content_of(value: Json) -> str:
    """Equal for values that differ only in key order, outer spaces or how accents are stored."""
    return normalize("NFC", value.strip() if isinstance(value, str) else _canonical(value))


class Ids:
    """Hands out each id once."""

    def __init__(self) -> None:
        self._places: dict[str, str] = {}
        self._copies: dict[str, int] = {}

    def claim(self, given: str, where: str) -> str:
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

    def derive(self, where: str, *parts: Json) -> str:
        """An id from content alone, so reordering and appending rows change none."""
        content = "\0".join([content_of(part) for part in parts if part is not None])
        derived = "c" + sha256(content.encode(errors="replace")).hexdigest()[:11]
        if derived in self._places:
            copy = self._copies[derived] = self._copies.get(derived, 1) + 1
            derived = f"{derived}-{copy}"
        return self.claim(derived, where)
