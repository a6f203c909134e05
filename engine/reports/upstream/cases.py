"""The data files and per-case results of a run that has no event log."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.reports.upstream.documents import (
    LenientObject,
    as_number,
    read_objects,
    refuse_too_many_cases,
)

_DATA_FILES = {"val": "data.val.jsonl", "test": "data.test.jsonl", "all": "data.jsonl"}
_RESULT_FILES = ("eval_results*.jsonl", "holdout/eval_results*.jsonl", "holdout/confirm_*.jsonl")
_ITERATION_IN_NAME = re.compile(r"(?:iter(?:ation)?[._-]?|[._-])(\d{1,4})\b")
_INPUT_KEPT = 500  # upstream cuts a result row's input to this many characters


@dataclass
class DataFile:
    name: str
    cases: list[Case] = field(default_factory=list)
    has_ids: bool = True
    unreadable: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class StatedResult:
    id: str
    score: float | None
    rep: int
    input: Json
    expected: Json
    output: Json
    trace: Json
    justification: str
    error: str | None


@dataclass
class ResultFile:
    name: str
    results: list[StatedResult] = field(default_factory=list)
    iteration: int | None = None  # where the rows or the file's name say
    split: str | None = None
    has_ids: bool = True
    has_reps: bool = False
    unreadable: list[int] = field(default_factory=list)

    @property
    def scores(self) -> list[float]:
        return [each.score for each in self.results if each.score is not None]

    def passes(self) -> list[list[StatedResult]]:
        by_rep: dict[int, list[StatedResult]] = {}
        for each in self.results:
            by_rep.setdefault(each.rep, []).append(each)
        return [by_rep[rep] for rep in sorted(by_rep)]

    def mean(self) -> float | None:
        """Of its passes' means."""
        passes = ([r.score for r in each if r.score is not None] for each in self.passes())
        means = [fmean(scores) for scores in passes if scores]
        return fmean(means) if means else None


def read_data(folder: Path) -> dict[str, DataFile]:
    """By split: val, test or all."""
    paths = {split: folder / name for split, name in _DATA_FILES.items()}
    return {split: _read_data_file(path) for split, path in paths.items() if path.is_file()}


def _read_data_file(path: Path) -> DataFile:
    data = DataFile(path.name)
    for number, row in read_objects(path):
        if row is None:
            data.unreadable.append(number)
            continue
        case = row.id("id")
        data.has_ids &= case is not None
        expected = row.value("expected_output", "expected")
        data.cases.append(Case(case or f"line {number}", row.value("input"), expected))
        refuse_too_many_cases(path, len(data.cases))
    return data


def read_results(folder: Path, data: dict[str, DataFile]) -> Iterator[ResultFile]:
    known = data.get("val") or data.get("all")
    by_input = {_stem(case.input): case.id for case in known.cases} if known else {}
    test_ids = {case.id for case in data["test"].cases} if "test" in data else set()
    for pattern in _RESULT_FILES:
        for path in sorted(each for each in folder.glob(pattern) if each.is_file()):
            file = _read_result_file(path, str(path.relative_to(folder)), by_input)
            if file.has_ids and file.results and all(each.id in test_ids for each in file.results):
                file.split = file.split or "test"
            yield file


def _stem(value: Json) -> str:
    return as_text(value)[:_INPUT_KEPT]


def _read_result_file(path: Path, name: str, by_input: dict[str, str]) -> ResultFile:
    file, seen = ResultFile(name), set()
    for number, row in read_objects(path):
        if row is None:
            file.unreadable.append(number)
            continue
        case = row.id("id", "case_id")
        if case is None:
            # The oldest rows have no id, so only the input says which case one is of.
            file.has_ids = False
            case = by_input.get(_stem(row.value("input")))
            case = f"result {number}" if case is None or case in seen else case
        seen.add(case)
        refuse_too_many_cases(path, len(seen))
        file.has_reps |= row.has("rep")
        file.split = row.text("split")
        file.iteration = row.whole("iteration")
        file.results.append(result_of(case, row))
    if file.iteration is None and (named := _ITERATION_IN_NAME.search(path.stem)):
        file.iteration = int(named[1])
    if file.iteration is None and "baseline" in path.stem:
        file.iteration = 0
    if file.split is None and "test" in path.stem.split("."):
        file.split = "test"
    return file


def result_of(case: str, row: LenientObject) -> StatedResult:
    """From a result row, or from the excerpt that a census of ours carries."""
    score = row.value("score")
    return StatedResult(
        id=case,
        score=float(score) if isinstance(score, bool) else as_number(score),
        rep=row.whole("rep") or 0,
        input=row.value("input"),
        expected=row.value("expected_output", "expected"),
        output=row.value("output"),
        trace=row.value("trace"),
        justification=row.text("justification") or "",
        error=row.text("error"),
    )
