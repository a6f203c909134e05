"""What a run's files say about its cases: the data, the per-case results and census.json."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import MAX_CASES, InputError
from llmobs_tui.engine.core.values import Json, as_text
from llmobs_tui.engine.reports.upstream.documents import (
    LenientObject,
    as_id,
    as_number,
    read_objects,
)

_DATA_FILES = {"val": "data.val.jsonl", "test": "data.test.jsonl", "all": "data.jsonl"}
_RESULT_FILES = ("eval_results*.jsonl", "holdout/eval_results*.jsonl", "holdout/confirm_*.jsonl")
_ITERATION_IN_NAME = re.compile(r"(?:iter(?:ation)?[._-]?|[._-])(\d{1,4})\b")
_INPUT_KEPT = 500  # upstream cuts a result row's input to this many characters
_TEXT = ("description", "what_happened", "text", "desc", "observation", "summary", "note")
_TAG = ("tag", "name", "label", "bucket", "category", "title")
_COUNT = ("count", "failures", "size", "n", "n_cases", "num_cases", "case_count", "total", "cases")
_SAMPLE = ("examples", "example_ids", "ids", "case_ids", "cases", "failures", "sample_ids")
_WHOLE = ("members", "member_ids")
_BUCKETS = ("buckets", "tags", "categories", "groups", "clusters", "failure_buckets", "census")
_FAILING = ("failing_total", "total_failing", "total_failures", "failures_total", "n_failing")
_DESCRIBED = ("described", "described_count", "n_described", "inspected")
_PRESET_TAGS = (
    "wrong_retrieval",
    "wrong_reasoning",
    "format/parse",
    "refusal/empty",
    "judge_disagreement",
    "data/label",
)
_SHORTEST_PREFIX = 6


@dataclass
class DataFile:
    name: str
    cases: list[Case] = field(default_factory=list)
    has_ids: bool = True
    unreadable: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class UpstreamResult:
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
    results: list[UpstreamResult] = field(default_factory=list)
    iteration: int | None = None  # where the rows or the file's name say
    split: str | None = None
    has_ids: bool = True
    has_reps: bool = False
    unreadable: list[int] = field(default_factory=list)

    @property
    def scores(self) -> list[float]:
        return [each.score for each in self.results if each.score is not None]

    def passes(self) -> list[list[UpstreamResult]]:
        by_rep: dict[int, list[UpstreamResult]] = {}
        for each in self.results:
            by_rep.setdefault(each.rep, []).append(each)
        return [by_rep[rep] for rep in sorted(by_rep)]

    def mean(self) -> float | None:
        """The mean of its passes' means."""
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
        _check_case_limit(path, len(data.cases))
    return data


def read_results(folder: Path, data: dict[str, DataFile]) -> Iterator[ResultFile]:
    known = data.get("val") or data.get("all")
    by_input = {_input_prefix(case.input): case.id for case in known.cases} if known else {}
    test_ids = {case.id for case in data["test"].cases} if "test" in data else set()
    for pattern in _RESULT_FILES:
        for path in sorted(each for each in folder.glob(pattern) if each.is_file()):
            file = _read_result_file(path, str(path.relative_to(folder)), by_input)
            if file.has_ids and file.results and all(each.id in test_ids for each in file.results):
                file.split = file.split or "test"
            yield file


def _check_case_limit(path: Path, count: int) -> None:
    if count > MAX_CASES:
        raise InputError(f"{path} has more cases than the limit of {MAX_CASES:,}.")


def _input_prefix(value: Json) -> str:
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
            case = by_input.get(_input_prefix(row.value("input")))
            case = f"result {number}" if case is None or case in seen else case
        seen.add(case)
        _check_case_limit(path, len(seen))
        file.has_reps |= row.has("rep")
        file.split = row.text("split")
        file.iteration = row.whole("iteration")
        file.results.append(_result_of(case, row))
    if file.iteration is None and (named := _ITERATION_IN_NAME.search(path.stem)):
        file.iteration = int(named[1])
    if file.iteration is None and "baseline" in path.stem:
        file.iteration = 0
    if file.split is None and "test" in path.stem.split("."):
        file.split = "test"
    return file


def _result_of(case: str, row: LenientObject) -> UpstreamResult:
    """From a result row, or from the excerpt that a census of ours carries."""
    score = row.value("score")
    return UpstreamResult(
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


@dataclass(frozen=True)
class UpstreamDescription:
    id: str | None
    text: str
    score: float | None
    fields: LenientObject

    @property
    def excerpt(self) -> UpstreamResult | None:
        """The start of the case's input, reference and output, where the census carries it."""
        parts = LenientObject(self.fields.raw | self.fields.child("excerpt").raw)
        return _result_of(self.id, parts) if self.id and parts.has("input", "output") else None


@dataclass(frozen=True)
class UpstreamBucket:
    key: str | None
    tag: str
    definition: str
    count: float | None
    members: list[str]
    lists_all: bool  # otherwise `members` may be a sample
    fields: LenientObject


@dataclass(frozen=True)
class UpstreamCensus:
    failing_total: int | None
    described: int | None
    descriptions: list[UpstreamDescription] | None
    buckets: list[UpstreamBucket]
    fields: LenientObject

    @property
    def is_ours(self) -> bool:
        return self.fields.has("format_version")

    @property
    def history(self) -> list[LenientObject]:
        """In ours, each version's census, this one's last."""
        return self.fields.objects("history") if self.is_ours else []

    def of_history(self, entry: LenientObject) -> "UpstreamCensus | None":
        """None for an entry with no descriptions."""
        shared = {
            key: self.fields.raw.get(key) for key in ("format_version", "direction", "pass_at")
        }
        return read_census(shared | entry.raw) if entry.has("descriptions") else None


def read_census(document: Json) -> UpstreamCensus | None:
    """None for a document that is no census."""
    fields = LenientObject(document)
    entries = _entries(fields.value("descriptions", "failure_descriptions"), "id", "description")
    descriptions = None if entries is None else [_description(each) for each in entries]
    listed = _entries(fields.value(*_BUCKETS), "tag", "count")
    if listed is None and entries is None and not fields.has(*_FAILING):
        listed = _bare_buckets(document)
        if not listed:
            return None
    listed = (listed or []) + fields.objects("emptied_buckets")
    ids = sorted({each.id for each in descriptions or [] if each.id})
    lists_all = fields.has("format_version")
    coverage = fields.child("coverage") or fields
    return UpstreamCensus(
        failing_total=(fields if fields.has(*_FAILING) else coverage).whole(*_FAILING),
        described=(fields if fields.has(*_DESCRIBED) else coverage).whole(*_DESCRIBED),
        descriptions=descriptions,
        buckets=[_bucket(each, ids, lists_all) for each in listed],
        fields=fields,
    )


def _entries(value: Json, name_key: str, value_key: str) -> list[LenientObject] | None:
    """The objects of a list, or of a map from each one's name to the rest of it."""
    if isinstance(value, list):
        bare_key = name_key if name_key == "tag" else value_key
        return [
            LenientObject(each if isinstance(each, dict) else {bare_key: each}) for each in value
        ]
    if not isinstance(value, dict):
        return None
    entries = []
    for name, rest in value.items():
        if not isinstance(rest, dict):
            rest = {"members" if isinstance(rest, list) else value_key: rest}
        entries.append(LenientObject({name_key: name} | rest))
    return entries


def _bare_buckets(document: Json) -> list[LenientObject]:
    """The oldest censuses can be a list or a map of buckets and nothing else."""
    if isinstance(document, dict) and not _is_tally(document):
        document = {
            name: rest
            for name, rest in document.items()
            if name in _PRESET_TAGS or LenientObject(rest).whole("count") is not None
        }
    entries = _entries(document, "tag", "count") or []
    are_buckets = any(each.text(*_TAG) and each.has(*_COUNT, *_WHOLE) for each in entries)
    return entries if are_buckets else []


def _is_tally(document: dict[str, Json]) -> bool:
    """Any JSON may map names to numbers; in a census, some name is one of upstream's tags."""
    are_counts = all(isinstance(rest, int | list) for rest in document.values())
    return are_counts and any(name in _PRESET_TAGS for name in document)


def _description(fields: LenientObject) -> UpstreamDescription:
    case = fields.id("id", "case_id", "case", "row_id", "trace_id")
    return UpstreamDescription(case, fields.text(*_TEXT) or "", fields.number("score"), fields)


def _bucket(fields: LenientObject, described_ids: list[str], lists_all: bool) -> UpstreamBucket:
    whole = fields.array(*_WHOLE)
    listed = whole if whole is not None else fields.array(*_SAMPLE) or []
    members = [case for each in listed if (case := as_id(each)) is not None]
    return UpstreamBucket(
        key=fields.text("key"),
        tag=fields.text(*_TAG) or "(unnamed)",
        definition=fields.text("definition", "description", "summary", "desc") or "",
        count=fields.number(*_COUNT),
        members=members if lists_all else [_full_id(case, described_ids) for case in members],
        lists_all=lists_all or whole is not None,
        fields=fields,
    )


def _full_id(case: str, sorted_ids: list[str]) -> str:
    """Models cut long ids short, as people do commit hashes."""
    stem = case.rstrip(".…")
    start = bisect_left(sorted_ids, stem)
    matches = [each for each in sorted_ids[start : start + 2] if each.startswith(stem)]
    is_clear = len(matches) == 1 and _SHORTEST_PREFIX <= len(stem) <= len(matches[0]) // 2
    return matches[0] if is_clear else case
