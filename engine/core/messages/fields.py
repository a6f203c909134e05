"""Looking into JSON whose shape nobody has checked."""

import ast
import re
import warnings
from contextlib import suppress

from llmobs_tui.engine.core.json_input import as_json, parse_json
from llmobs_tui.engine.core.values import Fields, Json, as_text, shorten

_OPENS_JSON = re.compile(r'\s*[\[{"]')
_OPENS_REPR = re.compile(r"\s*(?:\[*\{|\[[\[(])'")
_LONGEST_REPR = 1_000_000  # Python's parser takes a hundred times the memory of its text


def payload(value: Json) -> Json:
    """What JSON text holds, even if it was encoded twice, or printed by Python as pandas does.

    Any other value as it is.
    """
    for _ in range(2):
        if not isinstance(value, str):
            break
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if _OPENS_REPR.match(value) and len(value) < _LONGEST_REPR:
                with warnings.catch_warnings(action="ignore"):
                    value = as_json(ast.literal_eval(value.strip()))
            elif _OPENS_JSON.match(value):
                value = parse_json(value, nan_is_null=True)
    return value


def first_of(fields: Json, *names: str) -> Json:
    """The first of these fields that has a value."""
    if isinstance(fields, dict):
        for name in names:
            if (value := fields.get(name)) is not None:
                return value
    return None


def at(value: Json, *steps: str) -> Json:
    """The value below these keys, or None."""
    for step in steps:
        value = value.get(step) if isinstance(value, dict) else None
    return value


def to_str(value: Json) -> str:
    """`as_text`, but blank for None."""
    return "" if value is None else as_text(value)


def mapping(value: Json) -> Fields:
    """An object, or else an empty one."""
    return value if isinstance(value, dict) else {}


def items_of(value: Json) -> list[Json]:
    """A list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [] if value is None else [value]


def is_blank(value: Json) -> bool:
    return value is None or value in ("", [], {})


def without_nulls(**fields: Json) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def objects(value: Json, what: str) -> list[Fields]:
    """A list of objects, which may be absent. Raises ValueError for anything else."""
    if value is None:
        return []
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return value
    raise ValueError(f"{what} should be a list of objects, not {shorten(as_text(value), 40)}")


def named(noun: str, name: Json) -> str:
    """A kind of unread thing, such as 'part "hologram"'. A log's name may hold anything."""
    return f"{noun} {as_text([shorten(to_str(name), 40)])[1:-1]}"
