"""What a check finds. An error is a contradiction; what is missing is a warning."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from llmobs_tui.engine.values import shorten

_NAMED_AT_MOST = 5


@dataclass(frozen=True)
class Finding:
    level: Literal["error", "warning"]
    message: str


def error(message: str) -> Finding:
    return Finding("error", message)


def warning(message: str) -> Finding:
    return Finding("warning", message)


def some(names: Iterable[object]) -> str:
    """The first few, so that a thousand wrong ids make one readable finding."""
    listed = list(names)
    named = ", ".join(shorten(str(name), 60) for name in listed[:_NAMED_AT_MOST])
    rest = len(listed) - _NAMED_AT_MOST
    return f"{named} and {rest:,} more" if rest > 0 else named
