"""A run with no event log, read from its files: its generation, rows and final result."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import get_args
from unicodedata import normalize

from pydantic import ValidationError

from llmobs_tui.engine.core.case import Objective
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import (
    Basis,
    Decision,
    FinalResult,
    Finding,
    IterationFigures,
    IterationRow,
    error,
)
from llmobs_tui.engine.core.stats import Distribution, Paired
from llmobs_tui.engine.reports.upstream.cases import (
    DataFile,
    ResultFile,
    UpstreamCensus,
    read_census,
    read_data,
    read_results,
)
from llmobs_tui.engine.reports.upstream.documents import LenientObject, read_document

_MINIMIZE = re.compile(r"\bminimi[sz]|\blower (?:\w+ )?(?:is|are|=) better", re.IGNORECASE)
_MAXIMIZE = re.compile(r"\bmaximi[sz]|\bhigher (?:\w+ )?(?:is|are|=) better", re.IGNORECASE)
_FLOAT_NOISE = 1e-9
_DECISIONS = {
    "keep": "kept",
    "accepted": "kept",
    "discard": "discarded",
    "rejected": "discarded",
    "reverted": "discarded",
}
_RUN_KEYS = ("iteration_results", "goal", "evaluators", "files_to_optimize", "final_result")


class Generation(IntEnum):
    """The versions of the upstream skill, oldest first, each named for what it added."""

    FIRST_DRAFT = 0
    NOISE_BAND = 1
    T_TEST = 2
    SIGNIFICANCE = 3
    DISTRIBUTIONS = 4
    DOMAIN_NOTES = 5
    INTERMEDIATE = 6
    NEWEST = 7
    OURS = 8

    @property
    def label(self) -> str:
        return "llmobs-tui" if self is Generation.OURS else f"the upstream skill of {_DATES[self]}"


_DATES = {
    Generation.FIRST_DRAFT: "early July 2026",
    Generation.NOISE_BAND: "17 July 2026",
    Generation.T_TEST: "21 July 2026",
    Generation.SIGNIFICANCE: "22 July 2026",
    Generation.DISTRIBUTIONS: "23 July 2026",
    Generation.DOMAIN_NOTES: "27 July 2026",
    Generation.INTERMEDIATE: "August 2026",
    Generation.NEWEST: "September 2026 or later",
}

_NEW_KEYS = {
    Generation.OURS: ("format_version",),
    Generation.NEWEST: ("headline_split", "rep"),
    Generation.INTERMEDIATE: ("runtime", "harness_path", "dataset_mode", "val_dataset_id"),
    Generation.DOMAIN_NOTES: (
        "domain_notes",
        "datadog_backend",
        "failing_total",
        "zero",
        "perfect",
    ),
    Generation.DISTRIBUTIONS: ("score_distribution", "time_start"),
    Generation.SIGNIFICANCE: ("max_runs", "significant"),
    Generation.T_TEST: ("runs", "t_stat"),
    Generation.NOISE_BAND: ("reps", "noise_band"),
}


def objective_of(settings: LenientObject) -> Objective:
    """Upstream sets no threshold: there, any score short of the best one is a failure."""
    maximize, pass_at = _maximizes(settings), settings.number("pass_at")
    return Objective(maximize, float(maximize) if pass_at is None else pass_at)


def _maximizes(config: LenientObject) -> bool:
    """Most generations have no key for it: a run maximises unless its words say otherwise."""
    if stated := config.text("direction") or config.child("goal").text("direction"):
        return not stated.lower().startswith(("min", "lower"))
    # The evaluators describe the score itself; a goal may minimise what the score does not count.
    for words in (config.text("evaluators") or "", config.text("goal") or ""):
        if _MAXIMIZE.search(words):
            return True
        if _MINIMIZE.search(words):
            return False
    return True


@dataclass(frozen=True)
class Rounding:
    is_exact: bool

    def tolerance(self, stated: float, fewest_decimals: int = 2) -> float:
        """How far rounding can have moved a number. 0.5 is taken for 0.50, not for 0.45 to 0.55."""
        noise = _FLOAT_NOISE * max(1.0, abs(stated))
        if self.is_exact:
            return noise
        decimals = -int(Decimal(repr(stated)).as_tuple().exponent)
        return noise + 0.5 * math.pow(10, -max(decimals, fewest_decimals))

    def agrees(self, stated: float, derived: float, inputs: Iterable[float] = ()) -> bool:
        """`inputs` are the stated numbers whose rounding adds up in `derived`."""
        return abs(stated - derived) <= self.tolerance(stated) + sum(map(self.tolerance, inputs))

    def least_precise(self, numbers: Iterable[float]) -> list[float]:
        """As `inputs` for a mean or a spread, which is as precise as its least precise input."""
        return [max(set(numbers), key=self.tolerance)]

    def compare(
        self,
        what: str,
        stated: float | None,
        derived: float | None,
        source: str,
        inputs: Iterable[float] = (),
    ) -> Iterator[Finding]:
        if stated is not None and derived is not None and not self.agrees(stated, derived, inputs):
            yield error(f"{what} is {stated:.10g}, but {source} {derived:.6g}.")


class UpstreamFigures(IterationFigures):
    """What a row states, with its decision and basis in whatever words it has."""

    decision: str
    basis: str | None = None

    def as_ours(self, evaluation: int | None, compared_with: int | None) -> IterationRow:
        decision = self.decision if self.decision in get_args(Decision) else "unrecorded"
        basis = self.basis if self.basis in get_args(Basis) else None
        words = self.decision.capitalize() + (f": {self.basis}" if self.basis else "")
        ours = {
            "decision": decision,
            "basis": basis,
            "upstream_decision": "" if (decision, basis) == (self.decision, self.basis) else words,
            "evaluation": evaluation,
            "compared_with": compared_with,
            "scoring_revision": 0,
        }
        return IterationRow.model_validate(dict(self) | ours)


@dataclass(frozen=True)
class UpstreamRow:
    row: UpstreamFigures  # with the validation numbers, where each split has its own
    fields: LenientObject

    @property
    def distribution(self) -> LenientObject:
        return self.fields.child("score_distribution", "distribution")

    @property
    def is_measured(self) -> bool:
        return self.row.decision != "no_change" and self.row.after_score is not None

    def on_split(self, split: str) -> UpstreamFigures | None:
        """The newest generation scores other splits too."""
        block = self.fields.child(split)
        return _row(self.row.iteration, self.fields, block) if block.has("after") else None


def read_row(fields: LenientObject, iteration: int) -> UpstreamRow:
    """`iteration` stands in where the row gives no number."""
    stated = fields.whole("iteration", "iter")
    iteration = iteration if stated is None else stated
    if fields.has("evaluation", "paired"):
        # Ours, unless it was damaged.
        decision = {"decision": _decision(fields, iteration)}
        with suppress(ValidationError):
            return UpstreamRow(UpstreamFigures.model_validate(fields.raw | decision), fields)
    scores = fields.child("val", "all") or fields
    return UpstreamRow(_row(iteration, fields, scores), fields)


def _read_rows(config: LenientObject, result: LenientObject) -> list[UpstreamRow]:
    listed = config.objects("iteration_results", "iterations")
    first = 0 if listed and _decision(listed[0], 1) == "baseline" else 1
    rows = [read_row(each, number) for number, each in enumerate(listed, first) if each]
    if not any(each.row.iteration == 0 for each in rows) and (moved := _top_level_baseline(config)):
        rows.insert(0, read_row(moved, 0))
    # A result.json that names its iteration can stand in for a row that was never appended.
    number = result.whole("iteration")
    if number is not None and all(each.row.iteration < number for each in rows):
        rows.append(read_row(result, number))
    return rows


def calibration_of(config: LenientObject) -> LenientObject:
    inside = config.child("final_result").child("noise_calibration")
    return inside or config.child("noise_calibration")


def _top_level_baseline(config: LenientObject) -> LenientObject | None:
    """Some runs have no row 0, and keep the baseline's figures at the top level."""
    score = config.number("baseline_score")
    if score is None:
        return config.child("baseline") if config.child("baseline").has("score", "mean") else None
    return LenientObject(
        {
            "score": score,
            "sha": config.text("start_sha"),
            "stdev": config.number("baseline_stdev"),
            "run_means": config.array("baseline_run_means"),
            "score_distribution": config.value("baseline_distribution"),
        }
    )


def _decision(fields: LenientObject, iteration: int) -> str:
    if words := fields.text("decision"):
        word = "_".join(re.findall(r"\w+", normalize("NFKC", words).lower()))
        return _DECISIONS.get(word, word)
    if iteration == 0:
        return "baseline"
    return {True: "kept", False: "discarded", None: "unrecorded"}[fields.flag("is_best", "kept")]


def _row(iteration: int, fields: LenientObject, scores: LenientObject) -> UpstreamFigures:
    spread, audit = fields.child("score_distribution"), fields.child("mechanism_audit")
    return UpstreamFigures(
        iteration=iteration,
        decision=_decision(fields, iteration),
        basis=fields.text("basis"),
        reasoning=fields.text("reasoning") or "",
        sha=fields.text("sha", "commit", "commit_sha"),
        time_start=fields.text("time_start"),
        time_end=fields.text("time_end"),
        before_score=scores.number("before_score", "before"),
        after_score=scores.number("after_score", "score", "after", "mean"),
        best_score=fields.number("best_score"),
        is_best=fields.flag("is_best"),
        runs=fields.whole("runs", "reps"),
        run_means=scores.numbers("run_means", "after_run_means", "rep_means"),
        after_stdev=scores.number("after_stdev", "stdev"),
        best_stdev=scores.number("best_stdev", "before_stdev"),
        delta=scores.number("delta"),
        se_diff=scores.number("se_diff"),
        t_stat=scores.number("t_stat"),
        min_delta=fields.number("min_delta"),
        significant=fields.flag("significant"),
        scored=scores.whole("scored") or spread.whole("n") or len(spread.numbers("values")),
        errors=scores.whole("errors", "errored") or 0,
        score_distribution=_distribution(spread),
        fixed=audit.ids("gained_ids"),
        broken=audit.ids("lost_ids"),
        target=fields.text("target", "census_bucket", "target_bucket", "bucket"),
        change=fields.text("change") or "",
    )


def _distribution(spread: LenientObject) -> Distribution | None:
    """As stated. Older generations give no counts, and those follow from the values."""
    values = spread.numbers("values")
    counts = {"n": len(values), "zero": values.count(0), "perfect": values.count(1)}
    try:
        return Distribution.model_validate((counts if values else {}) | spread.raw)
    except ValidationError:
        return None


def _read_final(fields: LenientObject) -> FinalResult | None:
    if not fields:
        return None
    if fields.has("verdict"):
        with suppress(ValidationError):
            return FinalResult.model_validate(fields.raw)
    scores = fields.child("val", "all") or fields
    return FinalResult(
        held_out=_held_out(fields.child("test")),
        baseline_score=scores.number("baseline_score"),
        best_score=scores.number("best_score"),
        best_iteration=fields.whole("best_iteration"),
        best_sha=fields.text("best_sha") or "",
        iterations_run=fields.whole("iterations_run"),
        stop_reason=fields.text("stop_reason") or "",
        reasoning=fields.text("reasoning") or "",
    )


def _held_out(test: LenientObject) -> Paired | None:
    """Only where the run states every part of it."""
    bootstrap = test.child("bootstrap")
    count = bootstrap.whole("n_paired") or test.whole("case_count")
    stated = {
        "n": count,
        "units": count,
        "baseline": test.number("baseline_score"),
        "best": test.number("best_score"),
        "delta": test.number("delta"),
        "ci95": bootstrap.numbers("ci_95"),
        "p_value": bootstrap.number("p_two_sided"),
    }
    try:
        return Paired.model_validate(stated)
    except ValidationError:
        return None


@dataclass
class UpstreamRun:
    path: Path
    config: LenientObject = field(default_factory=LenientObject)
    result: LenientObject = field(default_factory=LenientObject)
    census: UpstreamCensus | None = None
    data: dict[str, DataFile] = field(default_factory=dict)
    results: list[ResultFile] = field(default_factory=list)
    is_lone: bool = False  # one file, not a folder

    @cached_property
    def rows(self) -> list[UpstreamRow]:
        return _read_rows(self.config, self.result)

    @cached_property
    def final(self) -> FinalResult | None:
        return _read_final(self.config.child("final_result"))

    @cached_property
    def generation(self) -> Generation:
        """Upstream's files have no format version, so their newest key decides."""
        objects = [self.config, self.result, self.result.child("score_distribution")]
        objects += [part for each in self.rows for part in (each.fields, each.distribution)]
        objects += [self.census.fields] if self.census else []
        found = [name for name, keys in _NEW_KEYS.items() if any(o.has(*keys) for o in objects)]
        has_blocks = any(each.child("goal") or each.child("val").has("after") for each in objects)
        if has_blocks or any(file.has_reps for file in self.results):
            found.append(Generation.NEWEST)
        return max(found, default=Generation.FIRST_DRAFT)

    @property
    def rounding(self) -> Rounding:
        return Rounding(is_exact=self.generation is Generation.OURS)

    @property
    def settings(self) -> LenientObject:
        """A lone census of ours carries the few settings that it takes to read it."""
        return self.config or (self.census.fields if self.census else LenientObject())

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.settings)

    @property
    def val_data(self) -> DataFile | None:
        """A run that made no split validates on all its cases."""
        return self.data.get("val") or self.data.get("all")

    @property
    def census_iteration(self) -> int:
        return (self.census.fields.whole("iteration") or 0) if self.census else 0

    def iteration_of(self, file: ResultFile) -> int | None:
        """The iteration whose results a file holds. Most do not say, so scores are matched."""
        if file.split in ("test", "select"):
            return None
        if file.iteration is not None:
            return file.iteration
        scores, mean = sorted(file.scores), file.mean()
        if mean is None:
            return None
        for stated in reversed(self.rows):
            values, row = sorted(stated.distribution.numbers("values")), stated.row
            last_pass = row.run_means[-1] if row.run_means else row.after_score
            if values and not file.has_reps:
                fits = len(values) == len(scores) and all(map(self.rounding.agrees, values, scores))
            else:
                score = row.after_score if file.has_reps else last_pass
                fits = stated.is_measured and self.rounding.agrees(score or 0.0, mean)
            if fits:
                return row.iteration
        has_only_baseline = not self.result and all(each.row.iteration == 0 for each in self.rows)
        return 0 if has_only_baseline and not self.final else None


def read_upstream_run(path: Path) -> UpstreamRun:
    """`path` is what `locate` gave. Raises `InputError` for a file that cannot be read."""
    if path.is_file():
        return _read_lone_file(path)
    config, result = (_read_object(path / name) for name in ("config.json", "result.json"))
    has_census = (path / "census.json").is_file()
    census = _as_census(path / "census.json") if has_census else None
    data = read_data(path)
    run = UpstreamRun(path, config, result, census, data, list(read_results(path, data)))
    if not (census or run.results or config.has(*_RUN_KEYS) or result.has("is_best")):
        raise InputError(f"{path} holds no run: its files have none of a run's keys.")
    return run


def _read_lone_file(path: Path) -> UpstreamRun:
    document = read_document(path)
    if LenientObject(document).has("iteration_results"):
        return UpstreamRun(path, config=LenientObject(document), is_lone=True)
    if (census := read_census(document)) is None:
        raise _no_census(path)
    return UpstreamRun(path, census=census, is_lone=True)


def _read_object(path: Path) -> LenientObject:
    document = read_document(path) if path.is_file() else {}
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return LenientObject(document)


def _as_census(path: Path) -> UpstreamCensus | None:
    """An empty one is a census that was never taken."""
    document = read_document(path)
    census = read_census(document)
    if census is None and document:
        raise _no_census(path)
    return census


def _no_census(path: Path) -> InputError:
    return InputError(f"{path} is no census: it has no buckets, descriptions or failing_total.")
