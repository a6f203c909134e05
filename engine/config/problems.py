"""What validation found, as one message that names its line. tomllib keeps no positions."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from typing import TypeAlias, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llmobs_tui.engine.base.redaction import looks_secret
from llmobs_tui.engine.base.values import Json, shorten
from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.config.section import KeyProblem, Section
from llmobs_tui.engine.config.template import toml_value

Location: TypeAlias = tuple[str | int, ...]
_NAME = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_DOTTED = rf"{_NAME}(?:[ \t]*\.[ \t]*{_NAME})*"
# Strings and comments are matched too, so that nothing inside them is taken for a key.
_TOKEN = re.compile(
    rf"^[ \t]*(?P<brackets>\[\[?)[ \t]*(?P<table>{_DOTTED})[ \t]*\]\]?[ \t]*(?:#.*)?$"
    rf"|^[ \t]*(?P<key>{_DOTTED})[ \t]*="
    r'|"""(?:\\.|[^\\])*?"{3,5}'
    r"|'''[\s\S]*?'{3,5}"
    r"""|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*""".replace(r"\\.", r"\\[\s\S]"),
    re.MULTILINE,
)
Table = tuple[str, ...]
_EXPECTED = {
    "string": "a text in quotes",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "list": "a list, in [ ]",
    "dict": "a table, in { }",
    "model": "a table, under its own [header]",
}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def line_of(text: str, location: Location) -> int | None:
    """The line of the key, or else of the nearest table around it that the text has."""
    lines = _lines(text)
    prefixes = (location[:length] for length in range(len(location), 0, -1))
    return next((lines[prefix] for prefix in prefixes if prefix in lines), None)


def _lines(text: str) -> dict[Location, int]:
    lines: dict[Location, int] = {}
    entries: Counter[Location] = Counter()
    table: Location = ()
    line, position = 1, 0
    for token in _TOKEN.finditer(text):
        line += text.count("\n", position, token.start())
        position = token.start()
        if token["table"]:
            table = _names(token["table"])
            if token["brackets"] == "[[":
                entries[table] += 1
                table = (*table, entries[table] - 1)
        elif not token["key"]:
            continue
        location = table + _names(token["key"] or "")
        for length in range(1, len(location) + 1):
            lines.setdefault(location[:length], line)
    return lines


def _names(dotted: str) -> Location:
    return tuple(name.strip("\"'") for name in re.findall(_NAME, dotted))


def first_problem(error: ValidationError) -> KeyProblem:
    """An unknown key comes first, since a misspelt one also shows as a missing one."""
    details = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    location: Location = details["loc"]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblem):
        return KeyProblem(str(cause), *location, *cause.location)
    table, key = _split(location)
    if details["type"] == "extra_forbidden":
        return KeyProblem(_unknown(table, key, details["input"]), *location)
    return KeyProblem(f"{_spelled(table, key)} {cause or _complaint(key, details)}.", *location)


@cache
def known_keys() -> dict[Table, list[str]]:
    """Every table, with its keys. The top level is the empty path."""
    return dict(_tables(Config, ()))


def _tables(section: type[Section], path: Table) -> Iterator[tuple[Table, list[str]]]:
    yield path, list(section.model_fields)
    for name, field in section.model_fields.items():
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and not get_origin(kind) and issubclass(kind, Section):
                yield from _tables(kind, (*path, name))


def _split(location: Location) -> tuple[Table, str]:
    """The table and the key in it. What follows the key is a place inside its value."""
    names = [step for step in location if isinstance(step, str)]
    depth = max(n for n in range(len(names)) if _keys_of(tuple(names[:n])) is not None)
    return tuple(names[:depth]), names[depth]


def _keys_of(table: Table) -> list[str] | None:
    """None where it is no table. Each variant has a name of its own, and the same keys."""
    return known_keys().get(table[:1] + table[2:] if table[:1] == ("variants",) else table)


def _header(table: Table) -> str:
    return f"[{'.'.join(table)}]"


def _spelled(table: Table, key: str) -> str:
    if _keys_of((*table, key)) is not None:
        return _header((*table, key))
    return f"`{shorten(key, 60)}`" + (f" under {_header(table)}" if table else "")


def _unknown(table: Table, key: str, value: Json) -> str:
    message = f"{_spelled(table, key)} is not a known key."
    here, typed = _keys_of(table) or [], key.lower().replace("-", "_")
    everywhere = [each for keys in known_keys().values() for each in keys]
    if (
        looks_secret(key)
        and isinstance(value, str)
        and typed not in everywhere
        and "env" not in typed
    ):
        return (
            f"{message} Keys are never written in this file: put it in an environment variable "
            "or in env_file, and give the variable's name as `api_key_env`."
        )
    near = (
        get_close_matches(typed, here, 1, cutoff=0.85)
        or get_close_matches(typed, everywhere, 1, cutoff=0.85)
        or get_close_matches(typed, here, 1)
        or [each for each in here if each in typed or typed in each]
    )
    if not near:
        return f"{message} Known here: {', '.join(here)}."
    if near[0] != key:
        message += f" Did you mean `{near[0]}`?"
    return message if near[0] in here else f"{message} It belongs {_home_of(near[0])}."


def _home_of(key: str) -> str:
    homes = [table for table, keys in known_keys().items() if key in keys]
    if () in homes:
        return "at the top of the file, above the first [table]"
    depth = min(map(len, homes))
    return "under " + " or ".join(_header(home) for home in homes if len(home) == depth)


def _complaint(key: str, details: ErrorDetails) -> str:
    kind, context, given = details["type"], details.get("ctx", {}), details["input"]
    if kind == "missing":
        return "is required"
    if kind == "literal_error":
        choices = [word.strip("',") for word in context["expected"].split() if word != "or"]
        near = get_close_matches(str(given).lower(), choices, 1)
        guess = f' (did you mean "{near[0]}"?)' if near else ""
        return f"must be one of {', '.join(choices)}{guess}"
    if kind == "too_short":
        return "is empty. Fill it in"
    for name, words in _BOUNDS.items():
        if name in context:
            return f"must be {words} {context[name]:g}"
    if kind == "list_type" and key in ("command", "setup") and isinstance(given, str):
        return f"must be a list of arguments, as no shell runs it: {_as_arguments(given)}"
    if (
        kind == "list_type"
        and isinstance(given, dict)
        and key in ("guardrails", "metrics", "destinations")
    ):
        return "needs double brackets, [[ ]], since there can be several"
    if expected := _EXPECTED.get(kind.partition("_")[0]):
        inside = "has an entry that " if details["loc"][-1] != key else ""
        return f"{inside}must be {expected}"
    return f"is not valid: {details['msg']}"


def _as_arguments(command: str) -> str:
    try:
        return toml_value(shlex.split(command))
    except ValueError:
        return toml_value(command.split())
