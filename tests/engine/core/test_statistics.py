import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from llmobs_tui.engine.core.stats import (
    Pair,
    calibrate_on_repeats,
    confirmable_gain,
    distribution_of,
    expected_spread,
    mean_interval,
    needs_more_cases,
    paired_test,
    units_needed,
)

scores = st.integers(-10_000, 10_000).map(lambda number: number / 100)


def pairs_of(before, after, units=None):
    return list(map(Pair, units or range(len(before)), before, after))


@given(st.lists(st.tuples(scores, scores), min_size=1, max_size=40))
def test_the_paired_test_is_scipys_on_the_padded_differences(both):
    before, after = zip(*both, strict=True)
    differences = np.subtract(after, before)
    step = np.abs(differences).max() or np.ptp(before) or abs(before[0]) or 1
    oracle = stats.ttest_1samp([*differences, step, -step], 0)

    ours = paired_test(pairs_of(before, after))

    assert ours.delta == pytest.approx(differences.mean(), abs=1e-9)
    assert ours.p_value == pytest.approx(oracle.pvalue, abs=1e-9)
    for edge, theirs in zip(ours.ci95, oracle.confidence_interval(), strict=True):
        is_cut = np.ptp([*before, *after, 0]) <= abs(edge) < abs(theirs)
        assert is_cut or edge == pytest.approx(theirs, abs=1e-7)
    assert ours.ci95[0] <= ours.delta <= ours.ci95[1]
    assert (ours.p_value < 0.05) == (ours.ci95[0] > 0 or ours.ci95[1] < 0)


@pytest.mark.parametrize("scale", [1e-4, 1e6])
def test_the_metrics_scale_does_not_change_the_p_value(scale):
    rng = random.Random(1)
    before = [rng.random() for _ in range(40)]
    after = [score + rng.gauss(0.05, 0.05) for score in before]
    plain = paired_test(pairs_of(before, after))
    scaled = paired_test(pairs_of([s * scale for s in before], [s * scale for s in after]))
    assert scaled.p_value == pytest.approx(plain.p_value)
    assert plain.p_value < 0.001


def test_copies_within_a_group_add_no_evidence():
    before, after = [0, 0, 0, 1, 1, 1], [1, 1, 1, 1, 1, 0]
    once = paired_test(pairs_of(before, after))
    grouped = paired_test(pairs_of(before * 20, after * 20, list(range(6)) * 20))
    assert (grouped.n, grouped.units) == (120, 6)
    assert grouped.p_value == pytest.approx(once.p_value)
    assert paired_test(pairs_of(before * 20, after * 20)).p_value < 0.05 < once.p_value


def test_no_difference_still_has_an_interval():
    result = paired_test(pairs_of([1.0] * 30, [1.0] * 30))
    assert result.p_value == 1
    assert result.ci95[0] < -0.05 and result.ci95[1] > 0.05


@given(st.lists(scores, min_size=1, max_size=30))
def test_quartiles_are_by_nearest_rank(values):
    found = distribution_of(values)
    expected = np.quantile(values, [0.25, 0.5, 0.75], method="inverted_cdf")
    assert [found.q1, found.median, found.q3] == list(expected)
    assert (found.n, found.min, found.max) == (len(values), min(values), max(values))


def test_zero_and_perfect_are_exact_counts():
    found = distribution_of([0, 0.2, 0.6, 1, 0.999, 0.0])
    assert (found.zero, found.perfect) == (2, 1)


@pytest.mark.parametrize(
    ("flipped", "max_runs", "passes"), [(0, 5, 1), (3, 5, 3), (15, 5, 5), (15, 20, 10)]
)
def test_more_noise_gives_the_final_test_more_passes(flipped, max_runs, passes):
    scores = {str(case): case % 2 for case in range(100)}
    repeats = {str(case): (case + (case < flipped)) % 2 for case in range(30)}
    found = calibrate_on_repeats(scores, repeats, max_runs)
    assert (found.runs, found.differed, found.test_runs) == (1, flipped, passes)


@pytest.mark.parametrize("top", [1, 100, 0.002])
def test_an_interval_stays_within_what_is_possible(top):
    low, high = paired_test(pairs_of([0, 0, 0, top, 0], [top, top, top, 0, top])).ci95
    assert -top <= low < 0 and high == top
    assert paired_test(pairs_of([top] * 5, [top] * 5)).ci95[0] >= -top


def test_groups_that_all_fail_still_leave_room_for_doubt():
    low, high = mean_interval([(case // 2, 0.0) for case in range(10)])
    assert low == 0 and 0.2 < high < 1


def test_skewed_differences_are_seldom_called_a_gain_without_a_warning():
    rng, called, unwarned = random.Random(0), 0, 0
    for _ in range(400):
        gains = [7.389 - rng.lognormvariate(0, 2) for _ in range(60)]
        test = paired_test([Pair(unit, 0, gain) for unit, gain in enumerate(gains)])
        if test.delta > 0 and test.p_value < 0.05:
            called += 1
            unwarned += needs_more_cases(gains) is None
    assert called > 60 and unwarned <= 10
    assert needs_more_cases([rng.gauss(1, 1) for _ in range(60)]) is None
    assert needs_more_cases([1.0] * 55 + [0.0] * 5) is None


def test_power_figures_agree_with_scipy():
    spread = expected_spread([0.0, 1.0] * 50)
    gain = confirmable_gain(spread, 45)
    assert gain == pytest.approx(0.19, abs=0.005)
    for size, effect in ((45, gain), (units_needed(spread, 0.05), 0.05)):
        power = stats.norm.cdf(effect * math.sqrt(size) / spread - stats.norm.ppf(0.975))
        assert power == pytest.approx(0.8, abs=0.002)
