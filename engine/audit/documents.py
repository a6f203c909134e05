"""Finding a run's files, and reading them within the limits."""

from collections.abc import Iterator
from json import JSONDecodeError
from pathlib import Path

from llmobs_tui.engine.audit.loose import Loose
from llmobs_tui.engine.errors import InputError
from llmobs_tui.engine.json_input import bounded_lines, parse_json, syntax_fault
from llmobs_tui.engine.limits import MAX_CASES, MAX_DOCUMENT_BYTES
from llmobs_tui.engine.runs.folder import HOME, RunFolder, find_run, list_runs
from llmobs_tui.engine.values import Json

_RUN_FILES = ("events.jsonl", "config.json", "census.json", "result.json", "eval_results.jsonl")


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
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_DOCUMENT_BYTES / 1e6:g} MB.")
    try:
        return parse_json("".join(bounded_lines(path, MAX_DOCUMENT_BYTES)))
    except JSONDecodeError as problem:
        cause = syntax_fault(problem) if problem.doc.strip() else "it is empty"
        raise InputError(f"{path} is not valid JSON at line {problem.lineno}: {cause}.") from None
    except ValueError as problem:
        raise InputError(f"{path} is not valid JSON: {problem}.") from None


def read_objects(path: Path) -> Iterator[tuple[int, Loose | None]]:
    """Each row of a JSONL file with its line number. None stands for an unreadable line."""
    for number, line in enumerate(bounded_lines(path), 1):
        if line.strip():
            try:
                row = parse_json(line, nan_is_null=True)
            except ValueError:
                row = None
            yield number, Loose(row) if isinstance(row, dict) else None


def refuse_too_many_cases(path: Path, count: int) -> None:
    if count > MAX_CASES:
        raise InputError(f"{path} has more cases than the limit of {MAX_CASES:,}.")
