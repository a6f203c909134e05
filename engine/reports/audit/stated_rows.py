"""The stated iteration rows, one by one and as a sequence, by the keep rule of their generation."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from llmobs_tui.engine.core.results import Finding, error, some, warning
from llmobs_tui.engine.core.score import Objective
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.reports.audit.stated_numbers import (
    check_arithmetic,
    check_distribution,
    delta_of,
    exceeds,
    is_significant,
)
from llmobs_tui.engine.reports.upstream.documents import repeated
from llmobs_tui.engine.reports.upstream.generations import Generation, Rounding
from llmobs_tui.engine.reports.upstream.rows import (
    StatedFigures,
    StatedRow,
    calibration_of,
    read_row,
)
from llmobs_tui.engine.reports.upstream.run import StatedRun

# Each of these rules a change out, whatever its score.
_VETOES = {"audit_failed", "overfit", "unreplicated", "guardrail_regression", "memorized"}
_FEW_CASES = 30
_FEW_MOVED = 2


@dataclass(frozen=True)
class KeepRule:
    generation: Generation
    objective: Objective
    rounding: Rounding

    def check(self, name: str, stated: StatedRow, row: StatedFigures) -> Iterator[Finding]:
        """`row` is the stated one, with its gaps filled from the rest of the run."""
        if row.decision in ("baseline", "no_change"):
            return
        if row.decision not in ("kept", "discarded"):
            yield warning(f"{name} has no decision that can be checked ({row.decision}).")
            return
        kept = row.decision == "kept"
        if row.is_best is not None and row.is_best != kept:
            yield error(f"{name} is {row.decision}, but is_best is {str(row.is_best).lower()}.")
        if kept and row.basis in {*_VETOES, "regression", "no_change"}:
            yield error(f"{name} is kept, but its basis is {row.basis}.")
        yield from self._check_keep(name, stated, row)
        # Ours labels by validation; the newest upstream, by the split that it leads with.
        headline = stated.on_split(stated.fields.text("headline_split") or "val")
        filled = {"runs": row.runs, "min_delta": row.min_delta}
        yield from self._check_label(name, headline.replace(**filled) if headline else row)

    def _check_keep(self, name: str, stated: StatedRow, row: StatedFigures) -> Iterator[Finding]:
        delta = row.grounds.delta if row.grounds else delta_of(row)
        if delta is None:
            if row.basis not in _VETOES:
                yield warning(f"{name} lacks the scores to check its decision against.")
            return
        earns, rule = self._earns_keep(stated, row, delta)
        facts = f"its score moved by {delta:+.4g}, and {self.generation.label} keeps {rule}"
        if earns is None:
            yield warning(f"{name} is {row.decision}, which its numbers cannot settle: {facts}.")
        elif row.decision == "kept" and not earns:
            yield error(f"{name} is kept, but {facts}.")
        elif row.decision == "discarded" and earns and not _is_vetoed(stated):
            if self._may_have_failed_audit(row):
                yield warning(f"{name} is discarded with no basis given, though {facts}.")
            else:
                yield error(f"{name} is discarded, but {facts}.")

    def _earns_keep(
        self, stated: StatedRow, row: StatedFigures, delta: float
    ) -> tuple[bool | None, str]:
        improves, way = (
            self.objective.improves(delta),
            "rise" if self.objective.maximize else "fall",
        )
        if self.generation is Generation.NOISE_BAND:
            spreads = (row.after_stdev, row.best_stdev, row.min_delta)
            band = stated.fields.number("noise_band") or max(each or 0.0 for each in spreads)
            above = exceeds(self.objective.gain(delta), band, self.rounding)
            return improves and above, f"only a {way} beyond the noise band of {band:g}"
        if self.generation is Generation.T_TEST:
            rule = f"only a {way} of at least min_delta with t of 2 or more"
            return improves and is_significant(row, self.rounding), rule
        others = [each for split in ("test", "select") if (each := stated.on_split(split))]
        if others and (other := delta_of(others[-1])) is not None:
            rule = f"only a {way} on both splits (the other moved by {other:+.4g})"
            return improves and self.objective.improves(other), rule
        return improves, f"a change when the score {way}s, and only then"

    def _may_have_failed_audit(self, row: StatedFigures) -> bool:
        """Upstream need not write the basis down."""
        if self.generation >= Generation.SIGNIFICANCE:
            return row.basis is None
        return "audit" in row.reasoning.lower()

    def _check_label(self, name: str, row: StatedFigures) -> Iterator[Finding]:
        if row.basis == "promoted":
            return
        derived = is_significant(row, self.rounding)
        if row.significant is not None and derived is not None and row.significant != derived:
            yield error(
                f"{name} is labelled {'' if row.significant else 'not '}significant, but its "
                "delta, min_delta and t_stat say otherwise."
            )
        significant = derived if row.significant is None else row.significant
        claims = {"significant": True, "regression": True, "within_noise": False}
        # Our basis also weighs the comparison by case, and is checked against the event log.
        if self.generation is Generation.OURS or significant is None:
            return
        if self.generation >= Generation.SIGNIFICANCE and claims.get(row.basis or "") is (
            not significant
        ):
            yield error(
                f"{name} has the basis {row.basis}, but is {'' if significant else 'not '}"
                "significant."
            )
        if row.decision == "kept" and significant:
            yield from _check_thin_evidence(name, row)


def _is_vetoed(stated: StatedRow) -> bool:
    passed = stated.fields.child("mechanism_audit").flag("passed")
    return stated.row.basis in _VETOES or passed is False


def _check_thin_evidence(name: str, row: StatedFigures) -> Iterator[Finding]:
    moved = len(row.fixed) + len(row.broken) or round(abs(delta_of(row) or 0) * row.scored)
    if row.scored and (row.scored < _FEW_CASES or moved <= _FEW_MOVED):
        yield warning(
            f"{name} is labelled significant on thin evidence: a gain worth about "
            f"{counted(moved, 'case')} of {row.scored}."
        )


def check_rows(run: StatedRun) -> Iterator[Finding]:
    yield from _check_numbering(run)
    best: StatedRow | None = None
    for stated in run.rows:
        name = f"Iteration {stated.row.iteration}"
        if stated.row.basis == "regraded":
            best = None
            continue
        if best is not None and not _was_rescored(best, stated):
            yield from _check_against_best(run, name, stated.row, best.row)
        else:
            best = None
        yield from _check_row(run, name, stated, best.row if best else None)
        if stated.row.decision in ("baseline", "kept"):
            best = stated
    if run.result:
        yield from _check_result(run)


def _check_numbering(run: StatedRun) -> Iterator[Finding]:
    numbers = [each.row.iteration for each in run.rows if each.row.basis != "regraded"]
    corrected = {each.row.iteration for each in run.rows if each.row.basis == "promoted"}
    if twice := [number for number in repeated(numbers) if number not in corrected]:
        yield error(f"config.json has more than one row for iteration {some(twice)}.")
    if run.config and 0 not in numbers:
        yield warning("config.json has no row for the baseline.")
    ordered = sorted({0, *numbers})
    gaps = [later for earlier, later in pairwise(ordered) if later > earlier + 1]
    if gaps:
        yield warning(f"config.json lacks the row before iteration {some(gaps)}.")


def _was_rescored(best: StatedRow, stated: StatedRow) -> bool:
    """After a new rubric or more passes, the best going in has another score than in its row."""
    versions = [each.fields.whole("grader_version", "rubric") for each in (best, stated)]
    return versions[0] != versions[1] or best.row.basis == "promoted"


def _check_against_best(
    run: StatedRun, name: str, row: StatedFigures, best: StatedFigures
) -> Iterator[Finding]:
    stated = row.before_score
    if stated is None and row.decision == "no_change":
        stated = row.after_score
    if stated is None or best.after_score is None:
        return
    if run.rounding.agrees(stated, best.after_score, [best.after_score]):
        return
    facts = (
        f"{name} starts from a score of {stated:.6g}, but the best before it, iteration "
        f"{best.iteration}, scored {best.after_score:.6g}."
    )
    noise = 2 * max(best.after_stdev or 0.0, row.best_stdev or 0.0)
    if not run.rounding.is_exact and abs(stated - best.after_score) <= noise:
        yield warning(f"{facts} That is within its noise: it may have been measured again.")
    else:
        yield error(facts)


def _check_row(
    run: StatedRun, name: str, stated: StatedRow, best: StatedFigures | None
) -> Iterator[Finding]:
    row = _filled(run, stated, best)
    yield from _check_times(name, row)
    if row.decision == "no_change":
        return
    if row.after_score is None:
        yield warning(f"{name} gives no score.")
    elif not run.rounding.is_exact and not 0 <= row.after_score <= 1:
        yield warning(f"{name} has a score of {row.after_score:g}, outside upstream's 0 to 1.")
    yield from check_arithmetic(name, row, run.rounding)
    for split in ("test", "select"):
        if block := stated.on_split(split):
            yield from check_arithmetic(f"{name} ({split})", block, run.rounding)
    yield from check_distribution(name, StatedRow(row, stated.fields), run.generation, run.rounding)
    # A goal of cost or latency is decided on figures that the rows do not hold.
    if run.config.child("goal").text("target") in (None, "score"):
        yield from KeepRule(run.generation, run.objective, run.rounding).check(name, stated, row)
    elif row.decision != "baseline":
        yield warning(f"{name} aims at another target than the score; its decision is unchecked.")
    best_score = row.before_score if row.decision == "discarded" else row.after_score
    if row.decision in ("kept", "discarded") and best_score is not None:
        source = f"a change that is {row.decision} leaves it at"
        yield from run.rounding.compare(
            f"{name}: best_score", row.best_score, best_score, source, [best_score]
        )


def _filled(run: StatedRun, stated: StatedRow, best: StatedFigures | None) -> StatedFigures:
    """The row, with what it leaves out taken from the run's settings and the best before it."""
    row, calibration = stated.row, calibration_of(run.config)
    elsewhere = {
        "runs": run.config.whole("runs", "reps") or calibration.whole("runs_final"),
        "min_delta": run.config.number("min_delta") or calibration.number("min_delta"),
        "before_score": best.after_score if best and row.decision != "baseline" else None,
    }
    if row.decision == "baseline" and not row.run_means:
        elsewhere["after_stdev"] = calibration.number("baseline_stdev")
    gaps = {key: value for key, value in elsewhere.items() if getattr(row, key) is None}
    return row.replace(**gaps)


def _check_times(name: str, row: StatedFigures) -> Iterator[Finding]:
    if not (row.time_start and row.time_end):
        return
    try:
        if datetime.fromisoformat(row.time_end) < datetime.fromisoformat(row.time_start):
            yield warning(f"{name} ends at {row.time_end}, before it starts.")
    except (ValueError, TypeError):
        yield warning(f"{name} has times that cannot be read or compared.")


def _check_result(run: StatedRun) -> Iterator[Finding]:
    """result.json repeats the latest scored iteration, and most generations do not say which."""
    stated = read_row(run.result, 1)
    if any(each.fields is run.result for each in run.rows):
        return
    score = stated.row.after_score
    rows = [each.row for each in run.rows if each.is_measured]
    if run.result.has("iteration"):
        rows = [row for row in rows if row.iteration == stated.row.iteration]
    same = [
        row
        for row in rows
        if score is not None and run.rounding.agrees(score, row.after_score or 0.0, [score])
    ]
    if rows and not same and score is not None:
        facts = f"result.json gives a score of {score:.6g}, which config.json has for no such row."
        yield error(facts) if run.result.has("iteration") else warning(facts)
    if same:
        # It does not hold all that the decision rests on.
        grounds = {"basis": stated.row.basis or same[-1].basis, "paired": same[-1].grounds}
        stated = StatedRow(stated.row.replace(**grounds), stated.fields)
    findings = _check_row(run, "result.json", stated, None)
    yield from (each for each in findings if not same or each.level == "error")
