"""What a check finds. An error is a contradiction; what is missing is a warning."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from llmobs_tui.engine.listing import listed
from llmobs_tui.engine.values import shorten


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
    return listed([shorten(str(name), 60) for name in names])
