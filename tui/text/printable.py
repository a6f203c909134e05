"""Outside text, made harmless for a terminal. Every command needs it, so it loads no Textual."""

import re

from rich.text import Text

from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, as_text, on_one_line, shorten

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# Control characters, bidirectional overrides and lone surrogates; tab and newline pass.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: Json, *, limit: int | None = None, one_line: bool = False) -> str:
    """Text with no key and no control character, cut to `limit` characters."""
    text = redact(as_text(value))
    if limit is not None:
        text = shorten(text, limit)
    text = _UNPRINTABLE.sub("�", _COLOUR_CODE.sub("", text).replace("\r\n", "\n"))
    return on_one_line(text) if one_line else text


def safe_text(value: Json, style: str = "", *, one_line: bool = False) -> Text:
    """A `Text` is never read as markup, so data such as `[/b]` shows as it is."""
    return Text(printable(value, one_line=one_line), style=style)
