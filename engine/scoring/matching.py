"""What the plain scorers share: reading a cell as the value it spells, and quoting values."""

import re
from contextlib import suppress

from llmobs_tui.engine.json_input import parse_json
from llmobs_tui.engine.redaction import redact
from llmobs_tui.engine.values import Json, as_text, shorten

_FENCE = re.compile(r"```\w*+(.*)```", re.DOTALL)


class UnusableReference(ValueError):
    """The scorer cannot compare anything with this reference. The message completes a sentence."""


def spelled(value: Json) -> Json:
    """A CSV cell and a model's reply are always text, whatever they stand for."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    fenced = _FENCE.fullmatch(text)
    with suppress(ValueError):
        return parse_json(fenced[1] if fenced else text)
    return value


def same(left: Json, right: Json) -> bool:
    """Equality as JSON has it: 1 is 1.0, but true is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same, left, right))
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)


def quoted(value: Json) -> str:
    """Short enough for a justification. Keys are masked first, as half of one would be missed."""
    text = shorten(redact(as_text(value)), 80)
    return f'"{text}"' if isinstance(value, str) else text
