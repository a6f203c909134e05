"""Reading the results or logs that another tool wrote: cases with their outputs and scores."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import DataConfig
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.json_input import Place
from llmobs_tui.engine.core.limits import MAX_CASES
from llmobs_tui.engine.core.score import NO_SCORE_IN_LOGS, Score, Unscored
from llmobs_tui.engine.core.values import Json, as_text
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
from llmobs_tui.engine.data.logs.reading import format_of, read_logs
from llmobs_tui.engine.data.logs.rows import RESULTS
from llmobs_tui.engine.data.records import FLAG, FileRecord, read_records, strict
from llmobs_tui.engine.evaluation.scorers.text import exact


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
    logs: Path | Sequence[Path],
    named: Mapping[str, str],
    *,
    sheet: str | None = None,
    key: str | None = None,
    messages: str | None = None,
    labels: Path | None = None,
    needs_scores: bool = True,
) -> ResultsFile:
    """`named` holds the columns that the user named, by part.

    One file with the columns of a results file is read by those, and anything else as logs. Both
    give the ids that labels refer to. Where labels or a judge will score, `needs_scores` is false.
    """
    paths = [logs] if isinstance(logs, Path) else list(logs)
    options = LogOptions(named, messages, sheet, key, labels)
    if len(paths) == 1 and not paths[0].is_dir() and not messages:
        found = format_of(paths[0], options)
        if not isinstance(found, LogFormat) and not _differs_from_labelled(paths, options):
            try:
                return _read_table(paths[0], options, needs_scores)
            except InputError:
                if found is None:
                    raise
    return _read_logs(paths, options)


def _differs_from_labelled(paths: list[Path], options: LogOptions) -> bool:
    """Whether a row has the id of another that was labelled, which only reading as logs fixes."""
    logs = read_logs(paths, options)
    if logs.labelled:
        with suppress(InputError):
            deque(logs, maxlen=0)
    return bool(logs.withheld_ids)


def _read_logs(paths: list[Path], options: LogOptions) -> ResultsFile:
    logs = read_logs(paths, options)
    found = list(logs.conversations())
    columns = {part: part for part in ("id", "input", "trace", "output", "score")}
    compares = "expected" in options.columns and all(each.score is None for each in found)
    if compares:
        del columns["score"]
    results = [
        Result(each.to_case(), each.output, each.trace, _score(each, compares)) for each in found
    ]
    warnings = [*logs.skip_warnings(), *logs.notes]
    return ResultsFile(paths[0], columns | dict(options.columns), results, logs.format, warnings)


def _score(conversation: Conversation, compares: bool) -> Score | Unscored:
    if conversation.score is not None:
        return Score(conversation.score, conversation.reason)
    if conversation.error is not None:
        return Unscored(f"It ended in an error: {conversation.error}")
    if compares:
        return _compared(conversation.output, conversation.expected)
    return Unscored(NO_SCORE_IN_LOGS)


def _compared(output: Json, expected: Json) -> Score | Unscored:
    if output is None or expected is None:
        return Unscored(f"The row has no {'output' if output is None else 'reference'}.")
    return exact(output, expected)


def _read_table(path: Path, options: LogOptions, needs_scores: bool) -> ResultsFile:
    named, tried = options.columns, options.tried
    wanted = [column for columns in tried.values() for column in columns]
    rows = read_records(
        path, wanted, sheet=options.sheet, key=options.key, setting=FLAG, nan_is_null=True
    )
    # One row past the limit is enough for the reader of cases to refuse the file.
    records = list(islice(strict(rows), MAX_CASES + 1))
    if not records:
        raise InputError(f"{path} holds no results.")
    columns = _find_columns(records, tried, named)
    if needs_scores and "score" not in columns and "expected" not in columns:
        where, first = records[0]
        raise InputError(
            f"{where}: {no_such_column('score', first, '--score')}, or name a column to compare "
            "the outputs with, with --expected."
        )
    # Built unchecked, so that a blank name can stand for a column that the file lacks.
    data = DataConfig.model_construct(
        input=columns["input"], expected=columns.get("expected", ""), id=columns.get("id", "")
    )
    reader = CaseReader(data, needs_reference=False, setting=FLAG)
    results = [_result(where, record, reader, columns) for where, record in records]
    return ResultsFile(path, columns, results)


def _find_columns(
    records: list[FileRecord], tried: Mapping[str, list[str]], named: Mapping[str, str]
) -> dict[str, str]:
    where, first = records[0]
    columns = {}
    for part, candidates in tried.items():
        if column := next((each for each in candidates if _occurs(each, records)), None):
            columns[part] = column
        elif part in named or part in ("input", "output"):
            raise InputError(f"{where}: {no_such_column(candidates[0], first, FLAG.format(part))}.")
    return columns


def _occurs(column: str, records: list[FileRecord]) -> bool:
    for where, record in records:
        try:
            if lookup(record, column) is not MISSING:
                return True
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from None
    return False


def _result(
    where: Place, record: dict[str, Json], reader: CaseReader, columns: Mapping[str, str]
) -> Result:
    case = reader.read(where, record)
    try:
        parts = {part: lookup_optional(record, column) for part, column in columns.items()}
        output, trace = parts["output"], parts.get("trace")
        if type(record) is Cells:
            output, trace = "" if output is None else output, decoded(trace)
        if "score" in columns:
            score = _given_score(parts["score"], parts.get("justification"))
        else:
            score = _compared(output, case.expected)
    except ValueError as error:
        raise InputError(f"{where}: {error}.") from None
    return Result(case, output, trace, score)


def _given_score(value: Json, justification: Json) -> Score | Unscored:
    reason = "" if justification is None else as_text(justification)
    number = score_of(value)
    if number is None:
        return Unscored(f"The file gives no score. {reason}".strip())
    return Score(number, reason)
