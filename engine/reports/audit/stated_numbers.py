"""A stated row's own numbers: its mean, spread, t test and score distribution."""

import math
from collections.abc import Iterator
from statistics import fmean, median, pstdev, quantiles, stdev

from llmobs_tui.engine.core.results import Finding, error, warning
from llmobs_tui.engine.core.stats import distribution_of
from llmobs_tui.engine.reports.upstream.documents import LenientObject
from llmobs_tui.engine.reports.upstream.generations import Generation, Rounding
from llmobs_tui.engine.reports.upstream.rows import StatedFigures, StatedRow

_T_NEEDED = 2
_QUARTILES = ("q1", "median", "q3")


def check_arithmetic(name: str, row: StatedFigures, rounding: Rounding) -> Iterator[Finding]:
    yield from check_passes(name, row.run_means, row.after_score, row.after_stdev, rounding)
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
        slack = rounding.slack(row.t_stat, 1)
        if not bounds[0] - slack <= abs(row.t_stat) <= bounds[1] + slack:
            yield error(
                f"{name}: t_stat is {row.t_stat:g}, but delta and se_diff give "
                f"{bounds[0]:.3g} to {bounds[1]:.3g}."
            )


def check_passes(
    name: str, means: list[float], score: float | None, spread: float | None, rounding: Rounding
) -> Iterator[Finding]:
    if not means:
        return
    inputs = rounding.roughest(means)
    source = "its run means give"
    yield from rounding.compare(f"{name}: the score", score, fmean(means), source, inputs)
    if spread is None or rounding.agrees(spread, pstdev(means), inputs):
        return
    if not rounding.is_exact and len(means) > 1 and rounding.agrees(spread, stdev(means), inputs):
        yield warning(f"{name}: stdev is that of a sample; the rule is the population's.")
    else:
        yield error(f"{name}: stdev is {spread:.6g}, but {source} {pstdev(means):.6g}.")


def delta_of(row: StatedFigures) -> float | None:
    if row.delta is not None or row.after_score is None or row.before_score is None:
        return row.delta
    return row.after_score - row.before_score


def exceeds(value: float, threshold: float, rounding: Rounding) -> bool | None:
    """None where the two are too close to tell, as they are written."""
    if abs(value - threshold) <= rounding.slack(value, 3) + rounding.slack(threshold, 3):
        return None
    return value > threshold


def is_significant(row: StatedFigures, rounding: Rounding) -> bool | None:
    """By upstream's test over whole passes. None where the row's numbers leave it open."""
    delta = delta_of(row)
    if delta is None:
        return None
    large = None if row.min_delta is None else exceeds(abs(delta), row.min_delta, rounding)
    clear = None
    if row.t_stat is not None:
        clear = exceeds(abs(row.t_stat), _T_NEEDED, rounding)
    elif _stated_or_derived_error(row) == 0:
        clear = True
    elif (bounds := _t_bounds(row, rounding)) and not bounds[0] <= _T_NEEDED <= bounds[1]:
        clear = bounds[0] > _T_NEEDED
    return False if False in (large, clear) else large and clear


def _standard_error(row: StatedFigures) -> float | None:
    if row.after_stdev is None or row.best_stdev is None or row.runs is None or row.runs < 1:
        return None
    return math.hypot(row.after_stdev, row.best_stdev) / math.sqrt(row.runs)


def _stated_or_derived_error(row: StatedFigures) -> float | None:
    return _standard_error(row) if row.se_diff is None else row.se_diff


def _t_bounds(row: StatedFigures, rounding: Rounding) -> tuple[float, float] | None:
    """The least and the most that t can be, given how its two parts were rounded."""
    delta, spread = delta_of(row), _stated_or_derived_error(row)
    if delta is None or spread is None:
        return None
    delta_slack = rounding.slack(round(delta, 9))
    spread_slack = rounding.slack(spread if row.se_diff is not None else row.after_stdev or 0.0)
    least = max(0.0, abs(delta) - delta_slack) / (abs(spread) + spread_slack)
    if spread <= spread_slack:
        return least, math.inf
    return least, (abs(delta) + delta_slack) / (spread - spread_slack)


def check_distribution(
    name: str, stated: StatedRow, generation: Generation, rounding: Rounding
) -> Iterator[Finding]:
    spread = stated.distribution
    values = spread.numbers("values")
    derived = distribution_of(values)
    if derived is None:
        if stated.is_measured and generation >= Generation.DISTRIBUTIONS:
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
        elif generation >= Generation.DOMAIN_NOTES:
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
    name: str, stated: StatedRow, values: list[float], rounding: Rounding
) -> Iterator[Finding]:
    """The values are of the last pass, so they need average to the score only without noise."""
    row, mean = stated.row, fmean(values)
    if split := stated.distribution.text("basis"):
        expected = (stated.on_split(split.removeprefix("case_means_")) or row).after_score
    elif row.run_means:
        expected = row.run_means[-1]
    else:
        expected = row.after_score
        # No pass lies further from the mean of n passes than this.
        reach = (row.after_stdev or 0) * max((row.runs or 3) - 1, 0) ** 0.5
        if expected is not None and reach and abs(mean - expected) <= reach + rounding.slack(reach):
            return
    if expected is None or rounding.agrees(expected, mean, rounding.roughest(values)):
        return
    facts = f"{name}: the per-case scores average {mean:.4g}, not {expected:.4g}."
    if rounding.is_exact:
        yield error(facts)
    else:
        yield warning(
            f"{facts} The score may be a metric of the whole corpus, or a mean over other passes: "
            "it is not checkable from rows."
        )
