"""Checks of config.json and result.json: the rows' numbers and decisions, and the result."""

import math
from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise
from statistics import fmean, median, pstdev, quantiles, stdev

from llmobs_tui.engine.core.results import FinalResult, Finding, WeakResult, error, some, warning
from llmobs_tui.engine.core.stats import ALPHA, distribution_of
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.reports.upstream.documents import LenientObject, repeated
from llmobs_tui.engine.reports.upstream.run import (
    Generation,
    Rounding,
    UpstreamFigures,
    UpstreamRow,
    UpstreamRun,
    calibration_of,
    read_row,
)

# Each of these rules a change out, whatever its score.
_VETOES = {"audit_failed", "overfit", "unreplicated", "guardrail_regression", "memorized"}
_FEW_CASES = 30
_FEW_MOVED = 2
_T_NEEDED = 2
_QUARTILES = ("q1", "median", "q3")


def check_rows(run: UpstreamRun) -> Iterator[Finding]:
    yield from _check_numbering(run)
    best: UpstreamRow | None = None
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


def _check_numbering(run: UpstreamRun) -> Iterator[Finding]:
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


def _was_rescored(best: UpstreamRow, stated: UpstreamRow) -> bool:
    """After a new rubric or more passes, the best version's score differs from its row's."""
    versions = [each.fields.whole("grader_version", "rubric") for each in (best, stated)]
    return versions[0] != versions[1] or best.row.basis == "promoted"


def _check_against_best(
    run: UpstreamRun, name: str, row: UpstreamFigures, best: UpstreamFigures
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
    run: UpstreamRun, name: str, stated: UpstreamRow, best: UpstreamFigures | None
) -> Iterator[Finding]:
    row = _with_defaults(run, stated, best)
    yield from _check_times(name, row)
    if row.decision == "no_change":
        return
    if row.after_score is None:
        yield warning(f"{name} gives no score.")
    elif not run.rounding.is_exact and not 0 <= row.after_score <= 1:
        yield warning(f"{name} has a score of {row.after_score:g}, outside upstream's 0 to 1.")
    yield from _check_arithmetic(name, row, run.rounding)
    for split in ("test", "select"):
        if block := stated.on_split(split):
            yield from _check_arithmetic(f"{name} ({split})", block, run.rounding)
    yield from _check_distribution(run, name, UpstreamRow(row, stated.fields))
    # A goal of cost or latency is decided on figures that the rows do not hold.
    if run.config.child("goal").text("target") in (None, "score"):
        yield from _check_decision(run, name, stated, row)
    elif row.decision != "baseline":
        yield warning(f"{name} aims at another target than the score; its decision is unchecked.")
    best_score = row.before_score if row.decision == "discarded" else row.after_score
    if row.decision in ("kept", "discarded") and best_score is not None:
        source = f"a change that is {row.decision} leaves it at"
        yield from run.rounding.compare(
            f"{name}: best_score", row.best_score, best_score, source, [best_score]
        )


def _with_defaults(
    run: UpstreamRun, stated: UpstreamRow, best: UpstreamFigures | None
) -> UpstreamFigures:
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


def _check_times(name: str, row: UpstreamFigures) -> Iterator[Finding]:
    if not (row.time_start and row.time_end):
        return
    try:
        if datetime.fromisoformat(row.time_end) < datetime.fromisoformat(row.time_start):
            yield warning(f"{name} ends at {row.time_end}, before it starts.")
    except (ValueError, TypeError):
        yield warning(f"{name} has times that cannot be read or compared.")


def _check_result(run: UpstreamRun) -> Iterator[Finding]:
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
        # result.json lacks some of the evidence for the decision.
        grounds = {"basis": stated.row.basis or same[-1].basis, "paired": same[-1].deciding_test}
        stated = UpstreamRow(stated.row.replace(**grounds), stated.fields)
    findings = _check_row(run, "result.json", stated, None)
    yield from (each for each in findings if not same or each.level == "error")


def _check_decision(
    run: UpstreamRun, name: str, stated: UpstreamRow, row: UpstreamFigures
) -> Iterator[Finding]:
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
    yield from _check_keep(run, name, stated, row)
    # Ours labels by validation; the newest upstream, by the split that it leads with.
    headline = stated.on_split(stated.fields.text("headline_split") or "val")
    filled = {"runs": row.runs, "min_delta": row.min_delta}
    yield from _check_label(run, name, headline.replace(**filled) if headline else row)


def _check_keep(
    run: UpstreamRun, name: str, stated: UpstreamRow, row: UpstreamFigures
) -> Iterator[Finding]:
    delta = row.deciding_test.delta if row.deciding_test else _delta_of(row)
    if delta is None:
        if row.basis not in _VETOES:
            yield warning(f"{name} lacks the scores to check its decision against.")
        return
    earns, rule = _earns_keep(run, stated, row, delta)
    facts = f"its score moved by {delta:+.4g}, and {run.generation.label} keeps {rule}"
    if earns is None:
        yield warning(f"{name} is {row.decision}, which its numbers cannot settle: {facts}.")
    elif row.decision == "kept" and not earns:
        yield error(f"{name} is kept, but {facts}.")
    elif row.decision == "discarded" and earns and not _is_vetoed(stated):
        if _may_have_failed_audit(run, row):
            yield warning(f"{name} is discarded with no basis given, though {facts}.")
        else:
            yield error(f"{name} is discarded, but {facts}.")


def _earns_keep(
    run: UpstreamRun, stated: UpstreamRow, row: UpstreamFigures, delta: float
) -> tuple[bool | None, str]:
    improves = run.objective.improves(delta)
    way = "rise" if run.objective.maximize else "fall"
    if run.generation is Generation.NOISE_BAND:
        spreads = (row.after_stdev, row.best_stdev, row.min_delta)
        band = stated.fields.number("noise_band") or max(each or 0.0 for each in spreads)
        above = _exceeds(run.objective.gain(delta), band, run.rounding)
        return improves and above, f"only a {way} beyond the noise band of {band:g}"
    if run.generation is Generation.T_TEST:
        rule = f"only a {way} of at least min_delta with t of 2 or more"
        return improves and _is_significant(row, run.rounding), rule
    others = [each for split in ("test", "select") if (each := stated.on_split(split))]
    if others and (other := _delta_of(others[-1])) is not None:
        rule = f"only a {way} on both splits (the other moved by {other:+.4g})"
        return improves and run.objective.improves(other), rule
    return improves, f"a change when the score {way}s, and only then"


def _may_have_failed_audit(run: UpstreamRun, row: UpstreamFigures) -> bool:
    """Upstream does not have to record the basis."""
    if run.generation >= Generation.SIGNIFICANCE:
        return row.basis is None
    return "audit" in row.reasoning.lower()


def _check_label(run: UpstreamRun, name: str, row: UpstreamFigures) -> Iterator[Finding]:
    # Our label rests on the comparison by case, and is checked against the event log.
    if row.basis == "promoted" or run.generation is Generation.OURS:
        return
    derived = _is_significant(row, run.rounding)
    if row.significant is not None and derived is not None and row.significant != derived:
        yield error(
            f"{name} is labelled {'' if row.significant else 'not '}significant, but its "
            "delta, min_delta and t_stat say otherwise."
        )
    significant = derived if row.significant is None else row.significant
    claims = {"significant": True, "regression": True, "within_noise": False}
    if significant is None:
        return
    is_contradicted = claims.get(row.basis or "", significant) != significant
    if run.generation >= Generation.SIGNIFICANCE and is_contradicted:
        yield error(
            f"{name} has the basis {row.basis}, but is {'' if significant else 'not '}significant."
        )
    if row.decision == "kept" and significant:
        yield from _check_thin_evidence(name, row)


def _is_vetoed(stated: UpstreamRow) -> bool:
    passed = stated.fields.child("mechanism_audit").flag("passed")
    return stated.row.basis in _VETOES or passed is False


def _check_thin_evidence(name: str, row: UpstreamFigures) -> Iterator[Finding]:
    moved = len(row.fixed) + len(row.broken) or round(abs(_delta_of(row) or 0) * row.scored)
    if row.scored and (row.scored < _FEW_CASES or moved <= _FEW_MOVED):
        yield WeakResult(
            "warning",
            f"{name} is labelled significant on thin evidence: a gain worth about "
            f"{counted(moved, 'case')} of {row.scored}.",
        )


def _check_arithmetic(name: str, row: UpstreamFigures, rounding: Rounding) -> Iterator[Finding]:
    yield from _check_passes(name, row.run_means, row.after_score, row.after_stdev, rounding)
    if row.before_score is not None and row.after_score is not None:
        scores = (row.before_score, row.after_score)
        source = f"{row.after_score:.6g} less {row.before_score:.6g} is"
        yield from rounding.compare(
            f"{name}: delta", row.delta, scores[1] - scores[0], source, scores
        )
    if (derived := _standard_error(row)) is not None:
        spreads = (row.after_stdev or 0.0, row.best_stdev or 0.0)
        yield from rounding.compare(
            f"{name}: se_diff", row.se_diff, derived, "the standard deviations give", spreads
        )
    if row.t_stat is not None and (bounds := _t_bounds(row, rounding)):
        tolerance = rounding.tolerance(row.t_stat, 1)
        if not bounds[0] - tolerance <= abs(row.t_stat) <= bounds[1] + tolerance:
            yield error(
                f"{name}: t_stat is {row.t_stat:g}, but delta and se_diff give "
                f"{bounds[0]:.3g} to {bounds[1]:.3g}."
            )


def _check_passes(
    name: str, means: list[float], score: float | None, spread: float | None, rounding: Rounding
) -> Iterator[Finding]:
    if not means:
        return
    inputs = rounding.least_precise(means)
    source = "its run means give"
    yield from rounding.compare(f"{name}: the score", score, fmean(means), source, inputs)
    if spread is None or rounding.agrees(spread, pstdev(means), inputs):
        return
    if not rounding.is_exact and len(means) > 1 and rounding.agrees(spread, stdev(means), inputs):
        yield warning(f"{name}: stdev is that of a sample; the rule is the population's.")
    else:
        yield error(f"{name}: stdev is {spread:.6g}, but {source} {pstdev(means):.6g}.")


def _delta_of(row: UpstreamFigures) -> float | None:
    if row.delta is not None or row.after_score is None or row.before_score is None:
        return row.delta
    return row.after_score - row.before_score


def _exceeds(value: float, threshold: float, rounding: Rounding) -> bool | None:
    """None where the two are too close to tell, as they are written."""
    if abs(value - threshold) <= rounding.tolerance(value, 3) + rounding.tolerance(threshold, 3):
        return None
    return value > threshold


def _is_significant(row: UpstreamFigures, rounding: Rounding) -> bool | None:
    """By upstream's test over whole passes. None where the row's numbers leave it open."""
    delta = _delta_of(row)
    if delta is None:
        return None
    large = None if row.min_delta is None else _exceeds(abs(delta), row.min_delta, rounding)
    clear = None
    if row.t_stat is not None:
        clear = _exceeds(abs(row.t_stat), _T_NEEDED, rounding)
    elif _stated_or_derived_error(row) == 0:
        clear = True
    elif (bounds := _t_bounds(row, rounding)) and not bounds[0] <= _T_NEEDED <= bounds[1]:
        clear = bounds[0] > _T_NEEDED
    return False if False in (large, clear) else large and clear


def _standard_error(row: UpstreamFigures) -> float | None:
    if row.after_stdev is None or row.best_stdev is None or row.runs is None or row.runs < 1:
        return None
    return math.hypot(row.after_stdev, row.best_stdev) / math.sqrt(row.runs)


def _stated_or_derived_error(row: UpstreamFigures) -> float | None:
    return _standard_error(row) if row.se_diff is None else row.se_diff


def _t_bounds(row: UpstreamFigures, rounding: Rounding) -> tuple[float, float] | None:
    """The least and the most that t can be, given how its two parts were rounded."""
    delta, spread = _delta_of(row), _stated_or_derived_error(row)
    if delta is None or spread is None:
        return None
    delta_tolerance = rounding.tolerance(round(delta, 9))
    spread_tolerance = rounding.tolerance(
        spread if row.se_diff is not None else row.after_stdev or 0.0
    )
    least = max(0.0, abs(delta) - delta_tolerance) / (abs(spread) + spread_tolerance)
    if spread <= spread_tolerance:
        return least, math.inf
    return least, (abs(delta) + delta_tolerance) / (spread - spread_tolerance)


def _check_distribution(run: UpstreamRun, name: str, stated: UpstreamRow) -> Iterator[Finding]:
    spread, rounding = stated.distribution, run.rounding
    values = spread.numbers("values")
    derived = distribution_of(values)
    if derived is None:
        if stated.is_measured and run.generation >= Generation.DISTRIBUTIONS:
            yield warning(f"{name} lists no values in a score_distribution.")
        yield from _check_summary(name, spread)
        return
    source = "its values give"
    for key in ("n", "zero", "perfect", "min", "max"):
        yield from rounding.compare(
            f"{name}: score_distribution.{key}", spread.number(key), getattr(derived, key), source
        )
    for index, key in enumerate(_QUARTILES):
        given, by_rank = spread.number(key), getattr(derived, key)
        if given is None or rounding.agrees(given, by_rank, [by_rank]):
            continue
        others = [] if rounding.is_exact else _by_other_methods(sorted(values), index)
        if not any(rounding.agrees(given, other) for other in others):
            yield error(f"{name}: score_distribution.{key} is {given:g}, but {source} {by_rank:g}.")
        elif run.generation >= Generation.DOMAIN_NOTES:
            yield warning(f"{name}: {key} is {given:g}, where nearest rank gives {by_rank:g}.")
    yield from _check_mean(name, stated, values, rounding)


def _by_other_methods(ranked: list[float], index: int) -> list[float]:
    """A quartile as it is commonly interpolated, or picked by another rank."""
    count, share = len(ranked), (index + 1) / 4
    found = [ranked[int(share * count)], ranked[round(share * (count - 1))]]
    if count > 1:
        found += [quantiles(ranked)[index], quantiles(ranked, method="inclusive")[index]]
        for half in (count // 2, (count + 1) // 2):
            found.append(median((ranked[:half], ranked, ranked[-half:])[index]))
    return found


def _check_summary(name: str, spread: LenientObject) -> Iterator[Finding]:
    given = [n for key in ("min", *_QUARTILES, "max") if (n := spread.number(key)) is not None]
    if given != sorted(given):
        yield error(f"{name}: the quartiles of score_distribution are out of order.")
    count, ends = spread.whole("n"), (spread.whole("zero") or 0) + (spread.whole("perfect") or 0)
    if count is not None and ends > count:
        yield error(f"{name}: zero and perfect add up to {ends}, but n is {count}.")


def _check_mean(
    name: str, stated: UpstreamRow, values: list[float], rounding: Rounding
) -> Iterator[Finding]:
    """The values are of the last pass, so with noise their mean may differ from the score."""
    row, mean = stated.row, fmean(values)
    if split := stated.distribution.text("basis"):
        expected = (stated.on_split(split.removeprefix("case_means_")) or row).after_score
    elif row.run_means:
        expected = row.run_means[-1]
    else:
        expected = row.after_score
        # No pass lies further from the mean of n passes than this.
        reach = (row.after_stdev or 0) * max((row.runs or 3) - 1, 0) ** 0.5
        if (
            expected is not None
            and reach
            and abs(mean - expected) <= reach + rounding.tolerance(reach)
        ):
            return
    if expected is None or rounding.agrees(expected, mean, rounding.least_precise(values)):
        return
    facts = f"{name}: the per-case scores average {mean:.4g}, not {expected:.4g}."
    if rounding.is_exact:
        yield error(facts)
    else:
        yield warning(
            f"{facts} The score may be a metric of the whole corpus, or a mean over other passes: "
            "it is not checkable from rows."
        )


def check_final(run: UpstreamRun) -> Iterator[Finding]:
    yield from _check_calibration(run)
    if run.final is None:
        yield warning("The run records no final result: it is unfinished, or stopped early.")
        return
    yield from _check_best(run, run.final)
    yield from _check_held_out(run, run.final)
    recorded = {each.row.iteration for each in run.rows} - {0}
    stated = run.final.iterations_run
    if stated is not None and stated < len(recorded):
        yield error(f"final_result.iterations_run is {stated}, but {len(recorded)} have rows.")
    elif stated is not None and stated > len(recorded):
        yield warning(f"final_result.iterations_run is {stated}; only {len(recorded)} have rows.")


def _check_calibration(run: UpstreamRun) -> Iterator[Finding]:
    calibration = calibration_of(run.config)
    spread = calibration.number("baseline_stdev", "baseline_stdev_val")
    # The score is left out: where more passes were wanted, these may be the pilot's alone.
    is_pilot = calibration.whole("runs_pilot") != calibration.whole("runs_final")
    baseline = next((each.row for each in run.rows if each.row.iteration == 0), None)
    is_regraded = (run.config.whole("grader_version") or 1) > 1
    score = baseline.after_score if baseline and not (is_pilot or is_regraded) else None
    means = calibration.numbers("run_means")
    for finding in _check_passes("The baseline's calibration", means, score, spread, run.rounding):
        yield warning(finding.message) if is_pilot else finding
    stated, inner = run.config.number("min_delta"), calibration.number("min_delta")
    if inner is not None:
        yield from run.rounding.compare(
            "min_delta", stated, inner, "noise_calibration gives", [inner]
        )


def _check_best(run: UpstreamRun, final: FinalResult) -> Iterator[Finding]:
    rows = {each.row.iteration: each.row for each in run.rows if each.is_measured}
    kept = [row.iteration for row in rows.values() if row.decision == "kept"]
    number = final.best_iteration
    if number is not None and number != 0 and number in rows and number not in kept:
        yield error(f"final_result names iteration {number} as best, which was not kept.")
    elif number and kept and number < max(kept):
        yield error(
            f"final_result names iteration {number} as best, but {max(kept)} was kept later."
        )
    elif number and number not in rows:
        yield warning(f"final_result names iteration {number} as best, which has no scored row.")
    # When the baseline wins the held-out test, either row may be given as the best.
    last = rows.get(max(kept, default=0))
    named = rows.get(number) if number is not None else last
    candidates = {
        "baseline_score": [rows.get(0)],
        "best_score": [named] if final.best_sha else [named, last, rows.get(0)],
    }
    wrong = []
    for key, sources in candidates.items():
        stated = getattr(final, key)
        scores = [row.after_score for row in sources if row and row.after_score is not None]
        if stated is None or not scores:
            continue
        if not any(run.rounding.agrees(stated, score, [score]) for score in scores):
            wrong.append(f"final_result.{key} is {stated:.6g}, but its row has {scores[0]:.6g}.")
    may_be_others = len(wrong) == len(candidates) or any(
        each.row.basis in ("promoted", "regraded") for each in run.rows
    )
    for facts in wrong:
        if may_be_others and not run.rounding.is_exact:
            yield warning(
                f"{facts} It may be from the held-out split, or from a later measurement."
            )
        else:
            yield error(facts)
    # Either may be abbreviated.
    if named and named.sha and final.best_sha and named.sha[:7] != final.best_sha[:7]:
        yield warning(f"final_result.best_sha is not the commit of iteration {named.iteration}.")


def _check_held_out(run: UpstreamRun, final: FinalResult) -> Iterator[Finding]:
    fields = run.config.child("final_result")
    for split in ("val", "test", "held_out"):
        block = fields.child(split)
        before = block.number("baseline_score", "baseline")
        after = block.number("best_score", "best")
        if before is not None and after is not None:
            yield from run.rounding.compare(
                f"final_result.{split}.delta",
                block.number("delta"),
                after - before,
                "its two scores give",
                [before, after],
            )
    test = final.deciding_test
    if test is None and run.generation is not Generation.OURS:
        yield warning("final_result gives no held-out interval, so no gain in it is confirmed.")
    gains = test is not None and run.objective.improves(test.delta)
    is_clear = gains and test is not None and test.p_value < ALPHA
    if (final.verdict == "improved" and not is_clear) or (
        final.verdict == "inconclusive" and not gains
    ):
        yield error(
            f"The verdict is {final.verdict}, which final_result.held_out does not support."
        )
    recommends = fields.text("merge_recommendation") == "merge"
    if recommends and test is not None and (not gains or test.ci95[0] < 0 < test.ci95[1]):
        yield error("final_result recommends a merge, but its interval is not clear of 0.")
