"""Finding a run's files, and reading JSON that a model wrote from prose instructions."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from json import JSONDecodeError
from pathlib import Path
from typing import TypeVar

from llmobs_tui.engine.core.errors import MAX_DOCUMENT_BYTES, MAX_SCORE, InputError
from llmobs_tui.engine.core.json_input import parse_json, read_text, syntax_fault
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.data.records import Skip, json_lines
from llmobs_tui.engine.store.folder import HOME, RunFolder, find_run, list_runs

Item = TypeVar("Item", bound=Hashable)
_RUN_FILES = ("events.jsonl", "config.json", "census.json", "result.json", "eval_results.jsonl")


class LenientObject:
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

    def objects(self, *names: str) -> list["LenientObject"]:
        return [LenientObject(each) for each in self.array(*names) or []]

    def numbers(self, *names: str) -> list[float]:
        return [n for each in self.array(*names) or [] if (n := as_number(each)) is not None]

    def ids(self, *names: str) -> list[str]:
        return [case for each in self.array(*names) or [] if (case := as_id(each)) is not None]

    def texts(self, *names: str) -> list[str]:
        """A bare string is a list of one."""
        items = self.array(*names) or [self.text(*names)]
        return [each for each in items if isinstance(each, str)]

    def child(self, *names: str) -> "LenientObject":
        return LenientObject(
            next((each for each in self._found(names) if isinstance(each, dict)), None)
        )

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
        value = LenientObject(value).value("id", "case_id")
    return str(value) if isinstance(value, str | int | float) and value != "" else None


def repeated(items: Iterable[Item]) -> list[Item]:
    return [item for item, count in Counter(items).items() if count > 1]


def locate(path: Path) -> Path:
    """The run folder or lone census that a path or a run id means."""
    if path.is_file():
        # A file of a run is understood best with the rest of that run.
        folder = path.absolute().parent
        is_run = folder.name == HOME or RunFolder(folder).events.is_file()
        return folder if is_run and path.name in _RUN_FILES else path.absolute()
    if not path.exists():
        try:
            return find_run(path, Path.cwd()).path
        except InputError:
            raise InputError(f"{path} does not exist, and is no run id here.") from None
    if not path.is_dir():
        raise InputError(f"{path} is neither a file nor a folder.")
    folder = path.resolve()
    # A repository may have a config.json of its own.
    run = folder / HOME if (folder / HOME).is_dir() else folder
    if any((run / name).is_file() for name in _RUN_FILES):
        return run
    if run.name == HOME and (runs := list_runs(run.parent)):
        return runs[0].path
    raise InputError(
        f"{path} holds no run. Give a census.json, a run folder, or a repository with {HOME}/."
    )


def read_document(path: Path) -> Json:
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is no file.")
    try:
        return parse_json(read_text(path, MAX_DOCUMENT_BYTES))
    except JSONDecodeError as problem:
        cause = syntax_fault(problem) if problem.doc.strip() else "it is empty"
        raise InputError(f"{path} is not valid JSON at line {problem.lineno}: {cause}.") from None
    except ValueError as problem:
        raise InputError(f"{path} is not valid JSON: {problem}.") from None


def read_objects(path: Path) -> Iterator[tuple[int, LenientObject | None]]:
    """Each row of a JSONL file with its line number. None stands for an unreadable line."""
    for found in json_lines(path, nan_is_null=True):
        if isinstance(found, Skip) and found.kind == "too_long":
            raise InputError(f"{found}.")
        row = None if isinstance(found, Skip) else LenientObject(found.fields)
        yield found.place.line or 0, row
