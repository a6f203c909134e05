"""Outside text, made to stay text in a page, a pull request and a spreadsheet."""

import re
from itertools import groupby

from llmobs_tui.engine.core.redaction import without_secrets
from llmobs_tui.engine.core.values import Json, as_text, on_one_line, shorten

# Control characters become their printable pictures, such as ␛, so that a reader sees them.
_PICTURES = (
    {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n"}
    | dict.fromkeys([*range(0x7F, 0xA0), *range(0xD800, 0xE000)], 0xFFFD)
    | dict.fromkeys([*range(0x202A, 0x202F), *range(0x2066, 0x206A)], 0xFFFD)  # reorder text
)
_CODE_LINE_CHARS = 500
_BACKTICKS = re.compile(r"`+")
_PLAIN_WORD = re.compile(
    r"""[("'“‘]*(?![0-9a-fA-F]{7,}\b|[gG][hH]-\d)  # GitHub links commit hashes and GH-12
        (?:[^\W_]+(?:['’-][^\W_]+)*|[-+]?\d+(?:[.,–]\d+)*%?|[=…→†–·]|<$)
        [)"'”’.,;:?!。、，]*""",
    re.VERBOSE,
)
_QUOTED_CODE = re.compile(
    r"""(?<!\S)(?P<before>[("'“‘]*)
        (?P<ticks>`+)[ ]?(?P<code>[^` ][^`]*)(?P=ticks)
        (?P<after>(?:['’]?s)?[)"'”’.,;:?!]*)(?!\S)""",
    re.VERBOSE,
)
_ENDS_A_CLAUSE = re.compile(r"\w[.,;]$")
_OPENS_A_BLOCK = re.compile(r"\d+[.)]|=")
# In much of the world a spreadsheet splits a CSV at semicolons, and then ignores our quotes.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\n]))(?=(?:[^\S\t\n]|")*[=+\-@＝＋－＠])|^(?=[\t\n])""")


def visible(value: Json, limit: int | None = None) -> str:
    """With no key and no control character, cut to `limit` characters."""
    text = without_secrets(as_text(value))
    text = text if limit is None else shorten(text, limit)
    return text.replace("\r\n", "\n").translate(_PICTURES)


def code(value: Json, limit: int | None = None) -> str:
    """A Markdown code span. Escapes would not do: GitHub links URLs and @names despite them."""
    text = on_one_line(visible(value, limit))
    if not text:
        return "(empty)"
    ticks = "`" * (_longest_ticks(text) + 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def prose(value: Json, limit: int | None = None) -> str:
    """Markdown in which ordinary words stay as they are and all the others are code.

    What its author put in backticks is one code span, as they meant it.
    """
    text, parts, start = on_one_line(visible(value, limit)), [], 0
    for found in _QUOTED_CODE.finditer(text):
        parts.append(_words(text[start : found.start()], opens_line=not start))
        parts.append(found["before"] + code(found["code"]) + found["after"])
        start = found.end()
    parts.append(_words(text[start:], opens_line=not start))
    return " ".join(filter(None, parts))


def _words(text: str, *, opens_line: bool) -> str:
    if text == "#":
        return r"\#"
    words = text.split()
    plain = [_PLAIN_WORD.fullmatch(word) is not None for word in words]
    if opens_line and words and _OPENS_A_BLOCK.match(words[0]) and not words[0][-1].isalnum():
        plain[0] = False
    groups = groupby(zip(words, plain, strict=True), key=lambda pair: pair[1])
    parts = [(" ".join(word for word, _ in group), is_plain) for is_plain, group in groups]
    return " ".join(part if is_plain else _code_in_a_sentence(part) for part, is_plain in parts)


def _code_in_a_sentence(text: str) -> str:
    """A name is copied whole, so the comma or full stop after it stays outside."""
    return code(text[:-1]) + text[-1] if _ENDS_A_CLAUSE.search(text) else code(text)


def in_table(markdown: str) -> str:
    """A bar ends a table's cell even inside a code span."""
    return markdown.replace("\\|", "\\\u200b|").replace("|", "\\|")


def fenced(text: str, language: str) -> str:
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def first_lines(text: str, most: int) -> tuple[list[str], int]:
    """The lines of code to show, and how many are left out."""
    lines = text.rstrip("\n").replace("\r\n", "\n").split("\n")
    return [visible(line, _CODE_LINE_CHARS) for line in lines[:most]], len(lines[most:])


def spreadsheet_cell(value: Json) -> str:
    """An apostrophe goes wherever a formula could begin."""
    return "" if value is None else _FORMULA.sub("'", visible(value))


def _longest_ticks(text: str) -> int:
    return max(map(len, _BACKTICKS.findall(text)), default=0)
