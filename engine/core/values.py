"""JSON values, stored records, and putting either into words."""

import json
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

from pydantic import BaseModel, ConfigDict

# Checked where it enters (files, workers, replies), so models need not walk it again.
Json: TypeAlias = Any
Fields: TypeAlias = dict[str, Json]


def as_text(value: Json, *, indent: int | None = None) -> str:
    """A string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, indent=indent)


def shorten(text: str, limit: int) -> str:
    """At most `limit` characters, ending in an ellipsis where something was cut."""
    return text if len(text) <= limit else text[: limit - 1] + "…"


def on_one_line(text: str) -> str:
    """Each run of white space becomes one space, and none is left at either end."""
    return " ".join(text.split())


def counted(count: int, noun: str) -> str:
    """'1 case', '1,200 cases'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    """'a, b and 3 more'."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


class Record(BaseModel):
    """A frozen value. Unknown keys are ignored, so adding a field needs no new format version."""

    # A field's alias is its key in stored and published files.
    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def replace(self, **changes: Json) -> Self:
        """A copy with other values. Unlike `model_copy`, it checks their names and types."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(unknown)}.")
        return self.model_validate(dict(self) | changes)


def storable(text: str) -> str:
    """JSON and a command line can give half of a surrogate pair, which UTF-8 cannot hold."""
    return text.encode("utf-8", "replace").decode()
