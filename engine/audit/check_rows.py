"""The iteration rows of config.json and result.json, one by one and as a sequence."""

from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise

from llmobs_tui.engine.audit.check_arithmetic import check_arithmetic
from llmobs_tui.engine.audit.check_decision import KeepRule
from llmobs_tui.engine.audit.check_distribution import check_distribution
from llmobs_tui.engine.audit.findings import Finding, error, some, warning
from llmobs_tui.engine.audit.loose import repeated
from llmobs_tui.engine.audit.stated_rows import StatedRow, calibration_of, read_row
from llmobs_tui.engine.audit.stated_run import StatedRun
from llmobs_tui.engine.runs.results import IterationRow


def check_rows(run: StatedRun) -> Iterator[Finding]:
    yield from _check_numbering(run)
    best: StatedRow | None = None
    for stated in run.rows:
        name = f"Iteration {stated.row.iteration}"
        if stated.row.basis == "regraded":
            best = None
            continue
        if best is not None and not _yardstick_moved(best, stated):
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


def _yardstick_moved(best: StatedRow, stated: StatedRow) -> bool:
    """After a new rubric or more passes, the best going in has another score than in its row."""
    versions = [each.fields.whole("grader_version", "rubric") for each in (best, stated)]
    return versions[0] != versions[1] or best.row.basis == "promoted"


def _check_against_best(
    run: StatedRun, name: str, row: IterationRow, best: IterationRow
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
    run: StatedRun, name: str, stated: StatedRow, best: IterationRow | None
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


def _filled(run: StatedRun, stated: StatedRow, best: IterationRow | None) -> IterationRow:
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
    return row.model_copy(update=gaps)


def _check_times(name: str, row: IterationRow) -> Iterator[Finding]:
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
        grounds = {"basis": stated.row.basis or same[-1].basis, "paired": same[-1].paired}
        stated = StatedRow(stated.row.model_copy(update=grounds), stated.fields)
    findings = _check_row(run, "result.json", stated, None)
    yield from (each for each in findings if not same or each.level == "error")
