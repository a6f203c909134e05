"""What can be read off a project's folder: data files, logs, functions and settings."""

import ast
import os
import re
import subprocess
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import Fields
from llmobs_tui.engine.data.columns import plain_name
from llmobs_tui.engine.data.logs.format import LogOptions
from llmobs_tui.engine.data.logs.reading import format_of
from llmobs_tui.engine.data.records import DATA_SUFFIXES, read_records, strict

# Likeliest first, spelled as `plain_name` gives them.
_USUAL_NAMES = {
    "input": "input inputs question query prompt text messages message ticket utterance request",
    "expected": "expectedoutput expected expectedanswer reference groundtruth gold ideal target "
    "label category intent answer",
}
_ID_COLUMN = re.compile(r"(?:^|[\s_.-])(?i:id|uid|uuid)$|[a-z]I[dD]$")
# Likeliest first.
_APP_VERBS = "answer respond reply chat ask agent route classify predict generate run handle invoke"
_NOT_THE_APP = re.compile(r"(^|/)(tests?/|test_|conftest|setup\.py|docs/)|_test\.py$")
_NOT_NEEDED_BY_APP = {"venv", "env", "__pycache__", "htmlcov", "logs", "tmp"}
_BUILD_OUTPUT = {"build", "dist", "target", "out"}
_LOG_SUFFIXES = {*DATA_SUFFIXES, ".log", ".gz", ".eval", ".msgpack"}
_FOLDERS_SEARCHED = 200
_FILES_TRIED = 30
_LARGEST_DOCUMENT_TRIED = 20_000_000
_SOURCES_READ, _LARGEST_SOURCE_READ = 200, 300_000
ROWS_SAMPLED = 200  # in which an id must not repeat


@dataclass(frozen=True)
class Suggestions:
    """Likeliest first, by paths relative to the folder."""

    data_files: dict[str, dict[str, str]]  # each with its columns
    logs: list[str]
    functions: list[str]  # as module:function

    @property
    def the_function(self) -> str | None:
        """The only one, or else the only one that is named as apps are."""
        verbs = len(_APP_VERBS.split())
        likely = [each for each in self.functions if _rank(each.rpartition(":")[2]) < verbs]
        return found[0] if len(found := likely or self.functions) == 1 else None


def scan_folder(folder: Path) -> Suggestions:
    return Suggestions(likely_data_files(folder), likely_logs(folder), likely_functions(folder))


def suggest_settings(folder: Path, found: Suggestions) -> Fields:
    """For `init` and the form. A data file or a function is taken only where one alone fits."""
    values: Fields = {"app": {}}
    if len(found.data_files) == 1:
        [(name, columns)] = found.data_files.items()
        values |= {"local_dataset_path": name, "data": columns}
    if function := found.the_function:
        values["app"]["callable"] = function
    if (folder / ".env").is_file():
        values["env_file"] = ".env"
    interpreters = (f"{name}/bin/python" for name in (".venv", "venv", "env"))
    if python := next((each for each in interpreters if (folder / each).exists()), None):
        values["app"]["python"] = python
    if links := _ignored_folders(folder):
        values["app"]["link"] = links
    return values


def preview(path: Path, rows: int = 5) -> tuple[list[str], list[Fields]]:
    """The columns and the first records of a file. A JSON record may lack some columns."""
    records = [record for _, record in islice(strict(read_records(path)), rows)]
    if not records:
        raise InputError(f"{path} holds no rows.")
    return list(dict.fromkeys(name for record in records for name in record)), records


def suggest_columns(columns: Sequence[str], records: Sequence[Fields]) -> dict[str, str]:
    """`input`, `expected` and `id`, each where a column has one of the usual names for it."""
    by_plain_name = {plain_name(column): column for column in columns}
    likely = {
        key: found[0]
        for key, usual in _USUAL_NAMES.items()
        if (found := [by_plain_name[name] for name in usual.split() if name in by_plain_name])
    }
    for column in sorted(filter(_ID_COLUMN.search, columns), key=len):
        ids = [record.get(column) for record in records]
        is_filled = all(isinstance(each, str | int) and each != "" for each in ids)
        if is_filled and len(set(ids)) == len(ids):
            return likely | {"id": column}
    return likely


def likely_data_files(folder: Path) -> dict[str, dict[str, str]]:
    """Files with a column that looks like an input, by relative path, with their columns."""
    files = {}
    for path in islice(_files(folder, DATA_SUFFIXES), _FILES_TRIED):
        try:
            columns = suggest_columns(*preview(path, ROWS_SAMPLED))
        except (InputError, OSError):
            continue
        if "input" in columns:
            files[path.relative_to(folder).as_posix()] = columns
    return files


def likely_logs(folder: Path) -> list[str]:
    """Files that hold conversations, going by their first records. Newest first."""
    found = []
    for path in islice(_files(folder, _LOG_SUFFIXES, but={"logs"}), _FILES_TRIED):
        with suppress(OSError):
            if not path.name.endswith(".cases.jsonl") and format_of(path, LogOptions()):
                found.append((-path.stat().st_mtime, path.relative_to(folder).as_posix()))
    return [name for _, name in sorted(found)]


def likely_functions(folder: Path) -> list[str]:
    """Those that can be called with one argument. Source is read, and never imported."""
    found = []
    for path in islice(_files(folder, (".py",)), _SOURCES_READ):
        relative = path.relative_to(folder)
        # The app is imported with src/ on its path.
        name = relative.with_suffix("").as_posix().removeprefix("src/").removesuffix("/__init__")
        steps = name.split("/")
        if all(map(str.isidentifier, steps)) and not _NOT_THE_APP.search(str(relative)):
            module = ".".join(steps)
            found += [(_rank(each), len(steps), f"{module}:{each}") for each in _functions_in(path)]
    return [name for _, _, name in sorted(found)]


def _functions_in(path: Path) -> list[str]:
    try:
        if path.stat().st_size > _LARGEST_SOURCE_READ:
            return []
        # A warning about the user's source would be printed over the screen.
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return [
        node.name
        for node in module.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and not node.name.startswith("_")
        and _takes_one_argument(node.args)
    ]


def _takes_one_argument(arguments: ast.arguments) -> bool:
    positional = len(arguments.posonlyargs) + len(arguments.args)
    needs_more = positional - len(arguments.defaults) > 1 or None in arguments.kw_defaults
    return positional > 0 and not needs_more


def _rank(function: str) -> int:
    verbs, words = _APP_VERBS.split(), function.lower().split("_")
    return min((verbs.index(word) for word in words if word in verbs), default=len(verbs))


def _files(folder: Path, suffixes: Collection[str], but: Collection[str] = ()) -> Iterator[Path]:
    """Folders that hold no part of the app are left out, `but` those named."""
    skipped = {"node_modules", *_NOT_NEEDED_BY_APP, *_BUILD_OUTPUT} - set(but)
    for parent, folders, names in islice(os.walk(folder), _FOLDERS_SEARCHED):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skipped)
        for path in (Path(parent, name) for name in sorted(names)):
            suffix = path.suffix.lower()
            if suffix not in suffixes or not path.is_file():
                continue
            # A JSON document is read whole, even for its first record.
            if suffix != ".json" or path.stat().st_size <= _LARGEST_DOCUMENT_TRIED:
                yield path


def _ignored_folders(folder: Path) -> list[str]:
    """What git leaves out of a worktree. Build output stays out: each version builds its own."""
    names = [
        path.name
        for path in sorted(folder.iterdir())
        if path.is_dir()
        and path.name not in _NOT_NEEDED_BY_APP | _BUILD_OUTPUT
        and not (path.name.startswith(".") or path.suffix == ".egg-info")
    ]
    try:
        ignored = subprocess.run(
            ["git", "check-ignore", "--stdin", "-z"],
            input=os.fsencode("\0".join(names)),
            cwd=folder,
            capture_output=True,
            check=False,
        ).stdout
    except OSError:  # git is not installed
        return []
    return [name for name in os.fsdecode(ignored).split("\0") if name]
