"""The shapes in which domain notes may be given."""

import re

from llmobs_tui.engine.base.json_input import parse_json
from llmobs_tui.engine.base.limits import MAX_NOTE_CHARS
from llmobs_tui.engine.base.values import Json

NOTES_VARIABLE = "AUTO_EXP_DOMAIN_NOTES"

_SHAPE = 'must be a list of strings, such as ["A top-up is a deposit."], or one string'
# "[Billing] Fees are final." is a note; these openings were meant as JSON.
_OPENS_JSON = re.compile(r"""\s*[\[{][\s\[{]*["'“]""")


def parse_notes(value: Json) -> list[str]:
    """Raises ValueError, with a text that follows the setting's name."""
    if isinstance(value, str):
        value = _from_text(value)
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        raise ValueError(f"{_SHAPE}, not {_kind_of(value)}")
    for number, note in enumerate(value, 1):
        if not isinstance(note, str):
            raise ValueError(f"{_SHAPE}, but entry {number} is {_kind_of(note)}")
        if len(note) > MAX_NOTE_CHARS:
            raise ValueError(
                f"has a note of {len(note):,} characters; the limit is {MAX_NOTE_CHARS:,}"
            )
    return [note for note in value if note.strip()]


def parse_notes_variable(text: str) -> list[str]:
    """The variable may also hold notes as prompts show them: one a line, after "- "."""
    if text.startswith("- "):
        return parse_notes(text[2:].rstrip("\n").split("\n- "))
    return parse_notes(text)


def _from_text(text: str) -> Json:
    if not text.lstrip().startswith(("[", "{")):
        return [text]
    try:
        return parse_json(text)
    except ValueError as error:
        if _OPENS_JSON.match(text):
            raise ValueError(f"{_SHAPE}, but holds broken JSON ({error})") from None
        return [text]


def _kind_of(value: Json) -> str:
    kinds = {dict: "a table of keys", list: "a list", int: "a number", float: "a number"}
    return kinds.get(type(value), "no string")
