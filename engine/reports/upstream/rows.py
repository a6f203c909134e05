"""Iteration rows and the final result of any generation, read into our own records."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args
from unicodedata import normalize

from pydantic import ValidationError

from llmobs_tui.engine.core.results import (
    Basis,
    Decision,
    FinalResult,
    IterationFigures,
    IterationRow,
)
from llmobs_tui.engine.core.stats import Distribution, Paired
from llmobs_tui.engine.reports.upstream.documents import LenientObject

_DECISIONS = {
    "keep": "kept",
    "accepted": "kept",
    "discard": "discarded",
    "rejected": "discarded",
    "reverted": "discarded",
}


class StatedFigures(IterationFigures):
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
            "stated_as": "" if (decision, basis) == (self.decision, self.basis) else words,
            "evaluation": evaluation,
            "compared_with": compared_with,
            "rubric": 0,
        }
        return IterationRow.model_validate(dict(self) | ours)


@dataclass(frozen=True)
class StatedRow:
    row: StatedFigures  # with the validation block's numbers, where there is a block for each split
    fields: LenientObject

    @property
    def distribution(self) -> LenientObject:
        return self.fields.child("score_distribution", "distribution")

    @property
    def is_measured(self) -> bool:
        return self.row.decision != "no_change" and self.row.after_score is not None

    def on_split(self, split: str) -> StatedFigures | None:
        """The newest generation scores other splits too."""
        block = self.fields.child(split)
        return _row(self.row.iteration, self.fields, block) if block.has("after") else None


def read_row(fields: LenientObject, iteration: int) -> StatedRow:
    """`iteration` stands in where the row gives no number."""
    stated = fields.whole("iteration", "iter")
    iteration = iteration if stated is None else stated
    if fields.has("evaluation", "paired"):
        # Ours, unless it was damaged.
        decision = {"decision": _decision(fields, iteration)}
        with suppress(ValidationError):
            return StatedRow(StatedFigures.model_validate(fields.raw | decision), fields)
    scores = fields.child("val", "all") or fields
    return StatedRow(_row(iteration, fields, scores), fields)


def read_rows(config: LenientObject, result: LenientObject) -> list[StatedRow]:
    listed = [LenientObject(each) for each in config.array("iteration_results", "iterations") or []]
    first = 0 if listed and _decision(listed[0], 1) == "baseline" else 1
    rows = [read_row(each, number) for number, each in enumerate(listed, first) if each]
    if not any(each.row.iteration == 0 for each in rows) and (moved := _moved_baseline(config)):
        rows.insert(0, read_row(moved, 0))
    # A result.json that names its iteration can stand in for a row that was never appended.
    number = result.whole("iteration")
    if number is not None and all(each.row.iteration < number for each in rows):
        rows.append(read_row(result, number))
    return rows


def calibration_of(config: LenientObject) -> LenientObject:
    inside = config.child("final_result").child("noise_calibration")
    return inside or config.child("noise_calibration")


def _moved_baseline(config: LenientObject) -> LenientObject | None:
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


def _row(iteration: int, fields: LenientObject, scores: LenientObject) -> StatedFigures:
    spread, audit = fields.child("score_distribution"), fields.child("mechanism_audit")
    return StatedFigures(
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


def read_final(fields: LenientObject) -> FinalResult | None:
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
