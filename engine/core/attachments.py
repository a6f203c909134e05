"""Images, sound and files that lie in a value as base64, which a prompt would pay for as text."""

import re
from hashlib import sha256

from llmobs_tui.engine.core.values import Json, as_text

_BASE64 = r"(?:[A-Za-z0-9+/_-]++|\\/)++={0,2}"
_LEAST_CHARS = 200
_DATA_URL = re.compile(rf"data:([\w.+-]++/[\w.+-]++)(?:;[\w.=-]+?){{0,3}};base64,({_BASE64})")
# Anthropic's, Gemini's and Ollama's parts hold the bare encoding.
_BARE = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{2000,}+={0,2}")
_DATA_KEYS = ('"data": "', '"b64_json": "', '"file_data": "', '"bytes": "', '"images": ["')


def prompt_text(value: Json) -> str:
    """`as_text`, with a short placeholder for each attachment. Its hash tells two apart."""
    return _BARE.sub(_for_bare, _DATA_URL.sub(_for_url, as_text(value)))


def has_attachment(value: Json) -> bool:
    text = as_text(value)
    return len(text) > _LEAST_CHARS and prompt_text(text) != text


def _for_url(found: re.Match[str]) -> str:
    return _placeholder(found[1], found[2]) if len(found[2]) >= _LEAST_CHARS else found[0]


def _for_bare(found: re.Match[str]) -> str:
    """A gene sequence or a very long number has fewer kinds of character, and stays."""
    is_mixed = all(re.search(kind, found[0]) for kind in ("[a-z]", "[A-Z]", "[0-9]"))
    if is_mixed or found.string.endswith(_DATA_KEYS, 0, found.start()):
        return _placeholder("base64 data", found[0])
    return found[0]


def _placeholder(kind: str, encoded: str) -> str:
    kilobytes = max(1, round(len(encoded) * 3 / 4000))
    return f"[{kind}, {kilobytes:,} KB, not shown, #{sha256(encoded.encode()).hexdigest()[:6]}]"
