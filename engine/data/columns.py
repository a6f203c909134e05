"""Finding a column however its name is spaced or capitalised, and reading an id or a score."""

import math
import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache

from llmobs_tui.engine.core.errors import MAX_SCORE
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Fields, Json, as_text, shorten

MISSING: Json = object()
_ALL_BUT_LAST = ":-1"
_INDEX = re.compile(r"-?[0-9]{1,9}")
_MOST_NAMES_SHOWN = 12
_SCORE_WORDS = {
    **dict.fromkeys(("true", "pass", "passed", "yes", "correct"), 1.0),
    **dict.fromkeys(("false", "fail", "failed", "no", "incorrect"), 0.0),
    **dict.fromkeys(("", "-", "null", "none", "na", "n/a", "#n/a", "error", "skipped"), math.nan),
}
# Not "1,234", which is a thousand to some and about one to others.
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+")


class Cells(dict[str, str]):
    """A row of a table. Unlike JSON it holds only text, so a blank cell means no value."""

    shown: dict[str, str] = {}  # cells that a workbook shows otherwise than it stores: 50% for 0.5


def plain_name(name: str) -> str:
    """`Expected Output `, `expected-output` and `expectedOutput` are all one name."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


@lru_cache(maxsize=256)
def steps_of(path: str) -> tuple[str, ...]:
    """`turns[0].text` and `turns.0.text` are the same three steps."""
    return tuple(re.sub(r"\[(:?-?[0-9]+)\]", r".\1", path).split("."))


def contains(outer: str, inner: str) -> bool:
    """Whether the value at the path `outer` is, or holds, the one at `inner`."""
    above, below = ([plain_name(step) for step in steps_of(path)] for path in (outer, inner))
    return below[: len(above)] == above


def lookup(record: Fields, path: str) -> Json:
    """The value at `path`, or MISSING. A column whose own name has dots wins over a path."""
    if path in record:
        return record[path]
    if (name := _match(tuple(record), path)) is not None:
        return record[name]
    steps = steps_of(path)
    if len(steps) == 1:
        return MISSING
    value: Json = record
    for step in steps:
        value = _step_into(value, step)
    return value


def lookup_optional(record: Fields, path: str) -> Json:
    """The value at `path`, or None where there is none or the cell is blank."""
    value = lookup(record, path)
    if value is MISSING or (type(record) is Cells and isinstance(value, str) and not value.strip()):
        return None
    return value


def cell_of(record: Fields, paths: Iterable[str]) -> Json:
    """The first of these columns that has a value."""
    for path in _present(tuple(record), tuple(paths)):
        if (cell := lookup_optional(record, path)) is not None:
            return cell
    return None


@lru_cache(maxsize=1024)
def _present(names: tuple[str, ...], paths: tuple[str, ...]) -> list[str]:
    """The rows of a file have the same columns, and lack most of those that are tried."""
    plain = set(map(plain_name, names))
    return [path for path in paths if plain & {plain_name(path), plain_name(steps_of(path)[0])}]


def decoded(value: Json) -> Json:
    """The object or list that a cell holds as JSON text, or else the value as it is."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            return parse_json(value)
        except ValueError:
            pass
    return value


def no_such_column(
    path: str, names: Iterable[str], setting: str | None, noun: str = "column"
) -> str:
    names = list(names)
    shown = ", ".join(shorten(name, 40) for name in names[:_MOST_NAMES_SHOWN]) or "nothing"
    more = ", …" if len(names) > _MOST_NAMES_SHOWN else ""
    nearest = get_close_matches(path, names, 1)
    guess = f' Did you mean "{nearest[0]}"?' if nearest else ""
    advice = f"Name it with {setting}" if setting else "Correct the name in the config"
    return f'there is no {noun} "{path}" (found: {shown}{more}).{guess} {advice}'


def _step_into(value: Json, step: str) -> Json:
    value = decoded(value)
    if isinstance(value, dict):
        name = _match(tuple(value), step)
        return MISSING if name is None else value[name]
    if isinstance(value, list):
        if step == _ALL_BUT_LAST:
            return value[:-1]
        if _INDEX.fullmatch(step) and -len(value) <= int(step) < len(value):
            return value[int(step)]
    return MISSING


@lru_cache(maxsize=256)
def _match(names: tuple[str, ...], wanted: str) -> str | None:
    if wanted in names:
        return wanted
    plain = plain_name(wanted)
    alike = [name for name in dict.fromkeys(names) if plain_name(name) == plain]
    if len(alike) > 1:
        raise ValueError(f'both "{alike[0]}" and "{alike[1]}" could be "{wanted}". Rename one')
    return alike[0] if alike else None


def id_text(value: Json) -> str:
    """So that 7, 7.0 and "7" are one id. Blank for None."""
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    return "" if whole is None else as_text(whole).strip()


def score_of(value: Json) -> float | None:
    """A score as people write it. Raises ValueError for what is neither a score nor blank."""
    number = math.nan if value is None else _number(as_text(value))
    if not math.isfinite(number):
        return None
    if abs(number) > MAX_SCORE:
        raise ValueError(f"the score {number:g} is past the limit of ±{MAX_SCORE:g}")
    return number


def score_or_none(value: Json) -> float | None:
    """For a source whose scores may also be categories."""
    try:
        return score_of(value)
    except ValueError:
        return None


def _number(text: str) -> float:
    word = text.strip().lower().replace("−", "-")
    if word in _SCORE_WORDS:
        return _SCORE_WORDS[word]
    digits = word.removesuffix("%").strip()
    if _DECIMAL_COMMA.fullmatch(digits):
        digits = digits.replace(",", ".")
    try:
        return float(digits) / (100 if word.endswith("%") else 1)
    except ValueError:
        raise ValueError(
            f'the score "{shorten(text, 60)}" is not a plain number such as 0.5, nor pass or fail. '
            "Correct it, or name another column or a dotted path with --score"
        ) from None
