"""Settings that can be read off a project's folder. Required ones are never among them."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.cases.columns import plain_name
from llmobs_tui.engine.cases.rows import DATA_SUFFIXES, preview

# Likeliest first, spelled as `plain_name` gives them.
_USUAL_NAMES = {
    "input": "input inputs question query prompt text messages message ticket utterance request",
    "expected": "expectedoutput expected expectedanswer reference groundtruth gold ideal target "
    "label category intent answer",
}
_NOT_NEEDED_BY_APP = {"venv", "env", "__pycache__", "htmlcov", "logs", "tmp"}
_BUILD_OUTPUT = {"build", "dist", "target", "out"}
_FOLDERS_SEARCHED = 200
_FILES_TRIED = 30
_LARGEST_DOCUMENT_TRIED = 20_000_000


def suggest_settings(folder: Path) -> dict[str, Json]:
    """Values for `render_config`. A data file is suggested only where one alone fits."""
    values: dict[str, Json] = {"app": {}}
    if len(files := likely_data_files(folder)) == 1:
        [(name, columns)] = files.items()
        values |= {"local_dataset_path": name, "data": columns}
    if (folder / ".env").is_file():
        values["env_file"] = ".env"
    interpreters = (f"{name}/bin/python" for name in (".venv", "venv", "env"))
    if python := next((each for each in interpreters if (folder / each).exists()), None):
        values["app"]["python"] = python
    if links := _ignored_folders(folder):
        values["app"]["link"] = links
    return values


def suggest_columns(columns: Sequence[str]) -> dict[str, str]:
    """`input` and `expected`, each where a column has one of the usual names for it."""
    by_plain_name = {plain_name(column): column for column in columns}
    return {
        key: found[0]
        for key, usual in _USUAL_NAMES.items()
        if (found := [by_plain_name[name] for name in usual.split() if name in by_plain_name])
    }


def likely_data_files(folder: Path) -> dict[str, dict[str, str]]:
    """Files with a column that looks like an input, by relative path, with their columns."""
    files = {}
    for path in islice(_files_by_suffix(folder), _FILES_TRIED):
        try:
            columns = suggest_columns(preview(path, 1)[0])
        except InputError:
            continue
        if "input" in columns:
            files[path.relative_to(folder).as_posix()] = columns
    return files


def _files_by_suffix(folder: Path) -> Iterator[Path]:
    skipped = {"node_modules", *_NOT_NEEDED_BY_APP, *_BUILD_OUTPUT}
    for parent, folders, names in islice(os.walk(folder), _FOLDERS_SEARCHED):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in skipped)
        for path in (Path(parent, name) for name in sorted(names)):
            suffix = path.suffix.lower()
            if suffix not in DATA_SUFFIXES or not path.is_file():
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
