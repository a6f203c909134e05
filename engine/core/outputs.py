"""The one check on a file that a person names as an output: no input is ever written over."""

import os
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import Json

LABELS_SUFFIX = ".labels.jsonl"

_OF_OUTPUTS = ("", ".md", ".markdown", ".txt", ".html", ".htm", ".xml", ".jsonl", ".ndjson")
_OF_A_PERSON = re.compile(r"(?i)^\.|rubric|prompt|system|policy")
_RECORDS = re.compile(rb'(\xef\xbb\xbf)?\s*(\{|\[\s*[{\["])|[^\n]*\{"|.*\0', re.DOTALL)


def check_output(
    path: Path, inputs: Iterable[Path] = (), is_own: Callable[[Path], bool] = lambda _: False
) -> None:
    """Raises `InputError` unless `path` can be written with nothing lost. It writes nothing.

    A command does not know every file that matters, so besides its `inputs` any data, log or code
    is refused, unless `is_own` knows it for an earlier output of the same kind.
    """
    try:
        problem = _loss(path, inputs, is_own) or _obstacle(path)
    except OSError as error:
        problem = f"cannot be written: {error.strerror}"
    if problem:
        raise InputError(f"{path} {problem}. Name another file.")


def files_named_in(settings: Json, folder: Path) -> Iterator[Path]:
    """Each text that is a file's name, whichever setting it stands under."""
    if isinstance(settings, dict | list):
        for each in settings.values() if isinstance(settings, dict) else settings:
            yield from files_named_in(each, folder)
    elif isinstance(settings, str) and os.path.isfile(folder / settings):
        yield folder / settings


def _loss(path: Path, inputs: Iterable[Path], is_own: Callable[[Path], bool]) -> str | None:
    target = path.resolve()
    if any(each.name.lower().endswith(LABELS_SUFFIX) for each in (path, target)):
        return "has the name of a file of labels"
    if ".git" in target.parts or any(_is_same(target, each) for each in inputs):
        return "is an input, and those are never written"
    if not target.is_file() or not target.stat().st_size:
        return None
    with target.open("rb") as file:
        holds_records = _RECORDS.match(file.read(1024))
    is_data = holds_records or target.suffix.lower() not in _OF_OUTPUTS or _is_written(target)
    # A run's own files may have the very form of an output.
    if is_data and ((".auto_experiment" in target.parts and holds_records) or not is_own(target)):
        return "exists, and is no earlier output of this kind"
    return None


def _is_written(text_file: Path) -> bool:
    """Whether a person is likely to have written it, going by its name or by git."""
    if _OF_A_PERSON.search(text_file.name) or text_file.parent.name == "prompts":
        return True
    command = ["git", "--literal-pathspecs", "ls-files", "--error-unmatch", "--", text_file.name]
    with suppress(OSError):
        return not subprocess.run(command, cwd=text_file.parent, capture_output=True).returncode
    return False


def _is_same(target: Path, other: Path) -> bool:
    """Through links too, and where the file system ignores letter case."""
    return target == other.resolve() or (
        target.exists() and other.exists() and target.samefile(other)
    )


def _obstacle(path: Path) -> str | None:
    target = path.resolve()
    if target.is_dir():
        return "is a folder"
    if not target.parent.is_dir():
        return f"cannot be written: there is no folder {path.parent}"
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        return "cannot be written: it is read-only, or its folder is"
    return None
