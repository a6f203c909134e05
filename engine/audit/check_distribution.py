"""A row's score distribution against the values that it sums up."""

from collections.abc import Iterator
from statistics import fmean, median, quantiles

from llmobs_tui.engine.audit.findings import Finding, error, warning
from llmobs_tui.engine.audit.generations import Generation
from llmobs_tui.engine.audit.loose import Loose
from llmobs_tui.engine.audit.rounding import Rounding
from llmobs_tui.engine.audit.stated_rows import StatedRow
from llmobs_tui.engine.stats.distribution import distribution_of

_QUARTILES = ("q1", "median", "q3")


def check_distribution(
    name: str, stated: StatedRow, generation: Generation, rounding: Rounding
) -> Iterator[Finding]:
    spread = stated.distribution
    values = spread.numbers("values")
    derived = distribution_of(values)
    if derived is None:
        if stated.is_measured and generation >= Generation.PR_84:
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
        elif generation >= Generation.PR_87:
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


def _check_summary(name: str, spread: Loose) -> Iterator[Finding]:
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
