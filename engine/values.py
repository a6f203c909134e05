"""JSON values: the type of every input, reference, output and trace."""

import json
from typing import Any, TypeAlias

# Checked where it enters (files, workers, replies), so models need not walk it again.
Json: TypeAlias = Any


def as_text(value: Json, *, indent: int | None = None) -> str:
    """A string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, indent=indent)


def shorten(text: str, limit: int) -> str:
    """At most `limit` characters, ending in an ellipsis where something was cut."""
    return text if len(text) <= limit else text[: limit - 1] + "…"


def counted(count: int, noun: str) -> str:
    """'1 case', '1,200 cases'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
