"""What spans and evaluations share: reading a row as people write it, and encoding it."""

import json
import re
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Generic, TypeVar

import msgspec

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import parse_json
from llmobs_tui.engine.core.limits import MAX_JSON_DEPTH
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.values import Json, counted, shorten
from llmobs_tui.engine.data.columns import Cells, decoded, plain_name
from llmobs_tui.engine.datadog.outbox import Stamp

Shape = TypeVar("Shape", bound=msgspec.Struct)

NESTED = "*"

_DAY_MS = 24 * 3600 * 1000
_CLOCK_SKEW_MS = 3600 * 1000
_MOST_CONCERNS = 20
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d+")
_ML_APP = re.compile(r"(?!.*__)(?:[^\W_]|[-_:./]){1,193}(?<!_)")
_encode = msgspec.json.Encoder(decimal_format="number").encode


class BadRow(Exception):
    def __init__(self, code: str, reason: str) -> None:
        self.code = code
        self.reason = shorten(redact(reason), 300)


class Concerns:
    """Rows that go out although something about them deserves a warning, counted by cause."""

    def __init__(self) -> None:
        self.line = 0  # of the row in hand
        self._found: dict[str, list[int]] = {}
        now_ms = time.time_ns() // 1_000_000
        self._oldest_ms, self._newest_ms = now_ms - _DAY_MS, now_ms + _CLOCK_SKEW_MS

    def add(self, cause: str) -> None:
        if cause in self._found:
            self._found[cause][0] += 1
        elif len(self._found) < _MOST_CONCERNS or not cause.startswith("the unknown field"):
            self._found[cause] = [1, self.line]

    def check_age(self, epoch_ms: int) -> None:
        if epoch_ms < self._oldest_ms:
            self.add("older than Datadog's age limit of 24 hours, so it may accept, then drop them")
        elif epoch_ms > self._newest_ms:
            self.add("timed in the future, so Datadog may drop them; check the unit")

    def in_words(self) -> list[str]:
        return [
            redact(f"{counted(count, 'row')} (first at line {first}): {cause}.")
            for cause, (count, first) in self._found.items()
        ]


class ShapeReader(Generic[Shape]):
    """Checks a row against a shape. A clean row takes one call into C; any other is tidied."""

    def __init__(
        self, shape: type[Shape], aliases: Mapping[str, str], codes: Mapping[str, str]
    ) -> None:
        """An alias of `NESTED` holds further fields. `codes` names each field's type error."""
        self._shape, self._codes = shape, codes
        names = {name: name for name in shape.__struct_fields__} | dict(aliases)
        fields = {plain_name(name): field for name, field in names.items()}
        self._field_for = lru_cache(maxsize=256)(lambda name: fields.get(plain_name(name)))

    def read(self, row: Json, concerns: Concerns) -> Shape:
        if type(row) is dict:
            try:
                return msgspec.convert(row, self._shape)
            except (msgspec.ValidationError, UnicodeError):
                pass
        if not isinstance(row, Mapping):
            raise BadRow("not_an_object", f"a row must be an object, not {type(row).__name__}")
        fields: dict[str, Json] = {}
        self._gather(row, "", fields, concerns)
        try:
            return msgspec.convert(fields, self._shape, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            fault, _, place = str(error).partition(" - at `$.")
            place = place.rstrip("`")
            code = self._codes.get(place.partition("[")[0], "invalid_value")
            raise BadRow(code, f"{place or 'a field'}: {fault.replace('`', '')}") from None

    def _gather(
        self, row: Mapping[str, Json], above: str, fields: dict[str, Json], concerns: Concerns
    ) -> None:
        """Names in any case and spacing; null and a blank cell mean that there is no value."""
        in_table = isinstance(row, Cells)
        for key, value in row.items():
            if value is None or (in_table and not value.strip()):
                continue
            name = f"{above}{key}"
            field = self._field_for(name)
            if field == NESTED and isinstance(inner := decoded(value), Mapping):
                self._gather(inner, f"{name}.", fields, concerns)
            elif field is None or field == NESTED:
                concerns.add(f"the unknown field {shorten(name, 40)!r} is not sent")
            elif field.endswith("_id") and isinstance(value, float):
                raise BadRow("missing_id", f"{field} {value} is a float, and may have been rounded")
            else:
                value = _from_cell(field, value) if in_table else value
                if field in fields and fields[field] != value:
                    raise BadRow("invalid_value", f"{field} is given twice, with different values")
                fields[field] = value


def _from_cell(field: str, cell: str) -> Json:
    if field.endswith("_id"):
        if _ROUNDED.fullmatch(cell):
            raise BadRow("missing_id", f"{field} {cell} was rounded by a spreadsheet")
        return cell.strip()
    is_text = field in ("name", "label", "reasoning", "categorical_value", "tag_value")
    return cell if is_text or field.startswith(("error_", "status_")) else decoded(cell.strip())


def tags_of(given: list[str] | dict[str, Json] | str) -> list[str]:
    """A new list of `key:value` tags, from a list, an object, or text with commas."""
    if isinstance(given, list):
        return given.copy()
    if isinstance(given, str):
        return [tag for each in given.split(",") if (tag := each.strip())]
    pairs = ((key, value) for key, value in given.items() if value is not None)
    return [f"{key}:{field_text(value)}" for key, value in pairs]


def set_tag(tags: list[str], key: str, value: str) -> None:
    """Replace every tag of this key."""
    prefix = f"{key}:"
    tags[:] = [tag for tag in tags if not tag.startswith(prefix)]
    tags.append(prefix + value)


def field_text(value: Json) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def encode(value: Json) -> bytes:
    """JSON that holds only finite numbers and is not nested past the limit."""
    try:
        data = _encode(value)
        # The encoder writes NaN as null, and deep nesting needs many brackets. Both are rare,
        # so the careful check seldom runs. `replace` counts faster than `count` does.
        brackets = len(data) - len(data.replace(b"{", b"").replace(b"[", b""))
        if brackets > MAX_JSON_DEPTH or data.find(b"null") >= 0:
            parse_json(json.dumps(msgspec.to_builtins(value, str_keys=True)))
    except RecursionError:
        raise BadRow("not_encodable", "the row holds itself, or is nested too deeply") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise BadRow("not_encodable", f"cannot be written as JSON: {error}") from None
    return data


def resolve_stamp(ml_app: str | None, env: Mapping[str, str]) -> Stamp:
    """Raises `InputError`."""
    name = (env.get("DD_LLMOBS_ML_APP", "") if ml_app is None else ml_app).strip()
    if not name:
        raise InputError("The app needs a name: give --ml-app or ml_app, or set DD_LLMOBS_ML_APP.")
    if fault := ml_app_fault(name):
        raise InputError(f"{fault}.")
    return Stamp(name, *(env.get(f"DD_{key}") or None for key in ("SERVICE", "ENV", "VERSION")))


def ml_app_fault(name: str) -> str | None:
    if _ML_APP.fullmatch(name) and name == name.lower():
        return None
    return (
        f"ml_app {shorten(name, 60)!r} must be lowercase: at most 193 letters, digits and "
        "_ - : . /, with no doubled or trailing underscore"
    )
