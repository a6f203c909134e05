"""The base of every table in experiment.toml, and the checks that all keys share."""

import json
import re
from typing import Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from llmobs_tui.engine.core.errors import MAX_NOTE_CHARS
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.values import Json

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_RANDOM_RUN = re.compile(r"(?=[A-Za-z]*[0-9])[A-Za-z0-9]{20}")


class KeyProblem(ValueError):
    """A fault that a rule over several keys lays at one of them. The text stands on its own."""

    def __init__(self, message: str, *location: str | int) -> None:
        super().__init__(message)
        self.location = location


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _check_any_key(cls, value: Json, info: ValidationInfo) -> Json:
        name = info.field_name or ""
        annotation = cls.model_fields[name].annotation
        kinds = (annotation, *get_args(annotation))
        if isinstance(value, bool) and (int in kinds or float in kinds):
            raise ValueError(f"must be a number, not {str(value).lower()}")
        if name == "domain_notes":
            return value
        if isinstance(value, str) and not value.strip():
            raise ValueError("is blank. Fill it in")
        if isinstance(value, str) and Literal in map(get_origin, kinds):
            return value.strip().lower()
        if annotation == list[str]:
            value = [value] if isinstance(value, str) else value
            if isinstance(value, list) and any(isinstance(v, str) and not v.strip() for v in value):
                raise ValueError("has a blank entry. Fill it in, or remove it")
        if name.endswith("_env"):
            for variable in value.values() if isinstance(value, dict) else [value]:
                _check_variable_name(variable)
        return value


def json_text(value: Json) -> str:
    """For a setting that is sent as JSON. TOML has dates and infinities too."""
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("can hold only what JSON can. Put a date in quotes") from None


def _check_variable_name(text: Json) -> None:
    # The text is never quoted, since it may well be a key.
    if isinstance(text, str) and (not _VARIABLE_NAME.fullmatch(text) or _RANDOM_RUN.search(text)):
        raise ValueError(
            'must be the name of an environment variable, such as "MY_API_KEY", with no $. '
            "The key itself belongs in that variable, or in env_file"
        )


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
