"""Keeps keys out of whatever is stored or shown, even when a server or an app echoes one.

Whoever reads a key calls `protect`; whoever stores or shows outside text calls `redact`.
"""

import json
import os
import re
from collections.abc import Mapping
from urllib.parse import quote

MASK = "[redacted]"
# A shorter value is a placeholder such as "none", and masking it would mangle ordinary text.
_SHORTEST_KEY = 8
_SECRET_NAME = re.compile(
    r"(?:^|[-_])(?:(?:api)?key|token|secret|password|passwd|credentials?|authorization|cookie|sig)"
    r"(?:$|[-_](?!file|path|dir|env|url|name)\w)",
    re.IGNORECASE,
)
_CERTAINLY_A_KEY = re.compile(r"api.?key|token", re.IGNORECASE)
_PLAIN_WORD = re.compile(r"[A-Za-z]?[a-z]{,14}")

_spellings: tuple[str, ...] = ()


def looks_secret(name: str) -> bool:
    """Whether a variable, header or query parameter of this name is likely to hold a key."""
    return _SECRET_NAME.search(name) is not None


def protect(key: str) -> None:
    """Mask this value from now on, as it is and as JSON or a URL would spell it."""
    global _spellings
    key = key.strip().removeprefix("Bearer ")
    if len(key) >= _SHORTEST_KEY:
        found = {key, json.dumps(key)[1:-1], quote(key, safe=""), *_spellings}
        _spellings = tuple(sorted(found, key=len, reverse=True))


def protect_named(values: Mapping[str, str]) -> None:
    """Mask each value whose name says that it is a key."""
    for name, value in values.items():
        # A number is a setting, such as a token limit. A development password is often a plain
        # word or the project's name, and masking that would mangle cases and paths.
        is_word = _PLAIN_WORD.fullmatch(value) and not _CERTAINLY_A_KEY.search(name)
        if looks_secret(name) and not (value.isdigit() or is_word or value in os.getcwd()):
            protect(value)


def redact(text: str) -> str:
    for spelling in _spellings:
        if spelling in text:
            text = text.replace(spelling, MASK)
    return text
