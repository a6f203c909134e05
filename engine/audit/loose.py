"""Reading JSON that a model wrote from prose instructions: synonyms, gaps and other types."""

from collections import Counter
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import TypeVar

from llmobs_tui.engine.limits import MAX_SCORE
from llmobs_tui.engine.values import Json

Item = TypeVar("Item", bound=Hashable)


class Loose:
    """A JSON object. Each getter takes a key's synonyms, and gives the first of the right type."""

    def __init__(self, value: Json = None) -> None:
        self.raw: dict[str, Json] = value if isinstance(value, dict) else {}
        self._values = {_plain(key): each for key, each in self.raw.items() if each is not None}

    def __bool__(self) -> bool:
        return bool(self._values)

    def has(self, *names: str) -> bool:
        return any(_plain(name) in self._values for name in names)

    def value(self, *names: str) -> Json:
        return next(iter(self._found(names)), None)

    def number(self, *names: str) -> float | None:
        return next((n for each in self._found(names) if (n := as_number(each)) is not None), None)

    def whole(self, *names: str) -> int | None:
        number = self.number(*names)
        return int(number) if number is not None and number.is_integer() else None

    def text(self, *names: str) -> str | None:
        return next((each for each in self._found(names) if isinstance(each, str) and each), None)

    def flag(self, *names: str) -> bool | None:
        return next((each for each in self._found(names) if isinstance(each, bool)), None)

    def id(self, *names: str) -> str | None:
        return as_id(self.value(*names))

    def array(self, *names: str) -> list[Json] | None:
        return next((each for each in self._found(names) if isinstance(each, list)), None)

    def numbers(self, *names: str) -> list[float]:
        return [n for each in self.array(*names) or [] if (n := as_number(each)) is not None]

    def ids(self, *names: str) -> list[str]:
        return [case for each in self.array(*names) or [] if (case := as_id(each)) is not None]

    def texts(self, *names: str) -> list[str]:
        """A bare string is a list of one."""
        items = self.array(*names) or [self.text(*names)]
        return [each for each in items if isinstance(each, str)]

    def child(self, *names: str) -> "Loose":
        return Loose(next((each for each in self._found(names) if isinstance(each, dict)), None))

    def _found(self, names: Iterable[str]) -> list[Json]:
        return [self._values[key] for key in map(_plain, names) if key in self._values]


@lru_cache(maxsize=1024)
def _plain(key: str) -> str:
    """`failing_total`, `failingTotal` and `Failing Total` are one key."""
    return key.lower().replace("_", "").replace(" ", "").replace("-", "")


def as_number(value: Json) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if abs(number) <= MAX_SCORE else None


def as_id(value: Json) -> str | None:
    """A case's id, from a string, a number, or an object that has one."""
    if isinstance(value, dict):
        value = Loose(value).value("id", "case_id")
    return str(value) if isinstance(value, str | int | float) and value != "" else None


def repeated(items: Iterable[Item]) -> list[Item]:
    return [item for item, count in Counter(items).items() if count > 1]
