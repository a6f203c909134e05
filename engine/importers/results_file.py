"""Reading the results that another tool wrote: cases with their outputs and scores."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.limits import MAX_CASES, MAX_SCORE
from llmobs_tui.engine.base.values import Json, as_text, shorten
from llmobs_tui.engine.cases.columns import (
    MISSING,
    Cells,
    decoded,
    lookup,
    lookup_optional,
    no_such_column,
)
from llmobs_tui.engine.cases.json_records import Located
from llmobs_tui.engine.cases.load import CaseReader
from llmobs_tui.engine.cases.rows import read_records
from llmobs_tui.engine.config.experiment import DataConfig
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.domain.score import Score, Unscored
from llmobs_tui.engine.scoring.text import exact

# For each part of a result, the columns that are tried, in order, where no flag names one.
USUAL_COLUMNS = {
    "id": ["id"],
    "input": ["input", "inputs", "question", "query", "prompt", "text"],
    "expected": ["expected_output", "expected", "reference", "ground_truth"],
    "output": ["output", "outputs", "actual_output", "actual", "prediction", "response"],
    "score": ["score"],
    "justification": ["justification", "reason", "reasoning", "explanation"],
    "trace": ["trace"],
}

_FLAG = "--{}"
_WORDS = {
    **dict.fromkeys(("true", "pass", "passed", "yes", "correct"), 1.0),
    **dict.fromkeys(("false", "fail", "failed", "no", "incorrect"), 0.0),
    **dict.fromkeys(("", "-", "null", "none", "na", "n/a", "#n/a", "error", "skipped"), math.nan),
}
# Not "1,234", which is a thousand to some and about one to others.
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+")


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

    @property
    def scores(self) -> list[float]:
        return [each.score.value for each in self.results if isinstance(each.score, Score)]


def read_results(
    path: Path, named: Mapping[str, str], *, sheet: str | None = None, key: str | None = None
) -> ResultsFile:
    """`named` holds the columns that the user named, by part."""
    tried = {
        part: [named[part]] if part in named else usual for part, usual in USUAL_COLUMNS.items()
    }
    wanted = [column for columns in tried.values() for column in columns]
    rows = read_records(path, wanted, sheet=sheet, key=key, setting=_FLAG, nan_is_null=True)
    # One row past the limit is enough for the reader of cases to refuse the file.
    records = list(islice(rows, MAX_CASES + 1))
    if not records:
        raise InputError(f"{path} holds no results.")
    columns = _find_columns(records, tried, named)
    # Built unchecked, so that a blank name can stand for a column that the file lacks.
    data = DataConfig.model_construct(
        input=columns["input"], expected=columns.get("expected", ""), id=columns.get("id", "")
    )
    reader = CaseReader(data, needs_reference=False, setting=_FLAG)
    results = [_result(where, record, reader, columns) for where, record in records]
    return ResultsFile(path, columns, results)


def _find_columns(
    records: list[Located], tried: Mapping[str, list[str]], named: Mapping[str, str]
) -> dict[str, str]:
    where, first = records[0]
    columns = {}
    for part, candidates in tried.items():
        free = (each for each in candidates if part in named or each not in named.values())
        if column := next((each for each in free if _occurs(each, records)), None):
            columns[part] = column
        elif part in named or part in ("input", "output"):
            raise InputError(
                f"{where}: {no_such_column(candidates[0], first, _FLAG.format(part))}."
            )
    if "score" not in columns and "expected" not in columns:
        raise InputError(
            f"{where}: {no_such_column('score', first, '--score')}, or name a column to compare "
            "the outputs with, with --expected."
        )
    return columns


def _occurs(column: str, records: list[Located]) -> bool:
    for where, record in records:
        try:
            if lookup(record, column) is not MISSING:
                return True
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from None
    return False


def _result(
    where: str, record: dict[str, Json], reader: CaseReader, columns: Mapping[str, str]
) -> Result:
    case = reader.read(where, record)
    try:
        parts = {part: lookup_optional(record, column) for part, column in columns.items()}
        output, trace = parts["output"], parts.get("trace")
        if type(record) is Cells:
            output, trace = "" if output is None else output, decoded(trace)
        if "score" in columns:
            score = _given_score(parts["score"], parts.get("justification"))
        elif output is None or case.expected is None:
            score = Unscored(f"The row has no {'output' if output is None else 'reference'}.")
        else:
            score = exact(output, case.expected)
    except ValueError as error:
        raise InputError(f"{where}: {error}.") from None
    return Result(case, output, trace, score)


def _given_score(value: Json, justification: Json) -> Score | Unscored:
    reason = "" if justification is None else as_text(justification)
    number = math.nan if value is None else _number(as_text(value))
    if not math.isfinite(number):
        return Unscored(f"The file gives no score. {reason}".strip())
    if abs(number) > MAX_SCORE:
        raise ValueError(f"the score {number:g} is past the limit of ±{MAX_SCORE:g}")
    return Score(number, reason)


def _number(text: str) -> float:
    word = text.strip().lower().replace("−", "-")
    if word in _WORDS:
        return _WORDS[word]
    digits = word.removesuffix("%").strip()
    if _DECIMAL_COMMA.fullmatch(digits):
        digits = digits.replace(",", ".")
    try:
        return float(digits) / (100 if word.endswith("%") else 1)
    except ValueError:
        raise ValueError(
            f'the score "{shorten(text, 60)}" is not a plain number such as 0.5, nor pass or fail. '
            "Correct it, or name another column or a dotted path with --score"
        ) from None
