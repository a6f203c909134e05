"""Which line of a TOML text sets which key. tomllib keeps no positions."""

import re
from collections import Counter
from typing import TypeAlias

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
