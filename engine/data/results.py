"""Reading the results or logs that another tool wrote: cases with their outputs and scores."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from llmobs_tui.engine.core.case import NO_SCORE_IN_LOGS, Case, Score, Unscored
from llmobs_tui.engine.core.config.experiment import DataConfig
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import MAX_CASES, InputError
from llmobs_tui.engine.core.messages import to_str
from llmobs_tui.engine.core.redaction import masked
from llmobs_tui.engine.core.values import Fields, Json
from llmobs_tui.engine.data.columns import (
    MISSING,
    Cells,
    decoded,
    lookup,
    lookup_optional,
    no_such_column,
    score_of,
)
from llmobs_tui.engine.data.load import CaseReader
from llmobs_tui.engine.data.logs.format import LogFormat, LogOptions
from llmobs_tui.engine.data.logs.reading import Logs, format_of, read_logs, was_imported
from llmobs_tui.engine.data.logs.rows import RESULTS
from llmobs_tui.engine.data.records import FLAG, located, read_records, strict

Compare: TypeAlias = Callable[[Json, Json], Score]  # scores an output against its reference
Tell: TypeAlias = Callable[[Conversation, Path | None], object]


@dataclass(frozen=True, slots=True)
class Result:
    case: Case
    output: Json
    trace: Json
    score: Score | Unscored


@dataclass(frozen=True)
class ResultsFile:
    path: Path
    columns: dict[str, str]  # by part; a part that the file lacks is left out
    results: list[Result]
    format: str = RESULTS  # of logs, whose `columns` are those of the rows that `import` writes
    warnings: Sequence[str] = ()

    @property
    def scores(self) -> list[float]:
        return [each.score.value for each in self.results if isinstance(each.score, Score)]


def read_results(
    paths: Sequence[Path], options: LogOptions, compare: Compare, tell: Tell = lambda *_: None
) -> ResultsFile:
    """One file with the columns of a results file is read by those, and anything else as logs.

    `compare` scores the rows of a file that has no scores. Either way, `tell` gets each
    conversation as `review` shows it, with its file, since that is what labels are of.
    """
    logs, first = read_logs(paths, options), paths[0]
    if len(paths) == 1 and not (first.is_dir() or options.messages or was_imported(first, options)):
        found = format_of(first, options)
        if not isinstance(found, LogFormat):
            try:
                return _as_logs_too(_read_table(first, options, compare), logs, tell)
            except InputError:
                if found is None:
                    raise
    return _read_logs(logs, first, options, compare, tell)


def _as_logs_too(table: ResultsFile, logs: Logs, tell: Tell) -> ResultsFile:
    """With the tools, and the notes on what is unread, which only a reader of logs finds."""
    results = {each.case.id: each for each in table.results}
    with suppress(InputError):
        for each in logs.conversations():
            if result := results.get(each.id):
                tell(each, logs.file)
                case = replace(result.case, tools=each.tools or None)
                results[each.id] = replace(result, case=case)
    return replace(table, results=[*results.values()], warnings=logs.notes)


def _read_logs(
    logs: Logs, path: Path, options: LogOptions, compare: Compare, tell: Tell
) -> ResultsFile:
    found = []
    for conversation in logs.conversations():
        found.append(conversation)
        tell(conversation, logs.file)
    columns = {part: part for part in ("id", "input", "trace", "output", "score")}
    compares = "expected" in options.columns and all(each.score is None for each in found)
    if compares:
        del columns["score"]

    def score(each: Conversation) -> Score | Unscored:
        if each.score is not None:
            return Score(each.score, each.reason)
        if each.error is not None:
            return Unscored(f"It ended in an error: {each.error}")
        if compares:
            return _compared(each.output, each.expected, compare)
        return Unscored(NO_SCORE_IN_LOGS)

    results = [Result(each.to_case(), each.output, each.trace, score(each)) for each in found]
    warnings = [*logs.skip_warnings(), *logs.notes]
    return ResultsFile(path, columns | dict(options.columns), results, logs.format, warnings)


def _compared(output: Json, expected: Json, compare: Compare) -> Score | Unscored:
    if output is None or expected is None:
        return Unscored(f"The row has no {'output' if output is None else 'reference'}.")
    return compare(output, expected)


def _read_table(path: Path, options: LogOptions, compare: Compare) -> ResultsFile:
    rows = read_records(
        path, options.wanted, sheet=options.sheet, key=options.key, setting=FLAG, nan_is_null=True
    )
    # One row past the limit is enough for the reader of cases to refuse the file.
    records = list(islice(strict(rows), MAX_CASES + 1))
    if not records:
        raise InputError(f"{path} holds no results.")
    with located(records[0].place):
        columns = _find_columns([record.fields for record in records], options)
    # Built unchecked, so that a blank name can stand for a column that the file lacks.
    data = DataConfig.model_construct(
        input=columns["input"], expected=columns.get("expected", ""), id=columns.get("id", "")
    )
    reader, results = CaseReader(data, needs_reference=False, setting=FLAG), []
    for place, record in records:
        case = reader.read(place, record)
        case = replace(case, input=masked(case.input), expected=masked(case.expected))
        with located(place):
            parts = {part: masked(lookup_optional(record, name)) for part, name in columns.items()}
            output, trace = parts["output"], parts.get("trace")
            if type(record) is Cells:
                output, trace = "" if output is None else output, decoded(trace)
            if "score" in columns:
                score = _given_score(parts["score"], parts.get("justification"))
            else:
                score = _compared(output, case.expected, compare)
        results.append(Result(case, output, trace, score))
    return ResultsFile(path, columns, results)


def _find_columns(records: list[Fields], options: LogOptions) -> dict[str, str]:
    columns = {}
    for part, names in options.tried.items():
        present = (name for name in names if any(lookup(r, name) is not MISSING for r in records))
        if column := next(present, None):
            columns[part] = column
        elif part in options.columns or part in ("input", "output"):
            raise ValueError(no_such_column(names[0], records[0], FLAG.format(part)))
    return columns


def _given_score(value: Json, justification: Json) -> Score | Unscored:
    number, reason = score_of(value), to_str(justification)
    if number is None:
        return Unscored(f"The file gives no score. {reason}".strip())
    return Score(number, reason)
