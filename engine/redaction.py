"""Keeps keys out of whatever is stored or shown, even when a server or an app echoes one.

Whoever reads a key calls `protect`; whoever stores or shows outside text calls `redact`.
"""

import json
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
        # A number is a setting, such as a token limit.
        if looks_secret(name) and not value.isdigit():
            protect(value)


def redact(text: str) -> str:
    for spelling in _spellings:
        if spelling in text:
            text = text.replace(spelling, MASK)
    return text
