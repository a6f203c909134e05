import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from llmobs_tui.engine.core.stats import (
    Pair,
    calibrate,
    confirmable_gain,
    distribution_of,
    expected_spread,
    paired_test,
    pass_level_test,
    units_needed,
)

scores = st.integers(-10_000, 10_000).map(lambda number: number / 100)


def pairs_of(before, after, units=None):
    return list(map(Pair, units or range(len(before)), before, after))


@given(st.lists(st.tuples(scores, scores), min_size=1, max_size=40))
def test_the_paired_test_is_scipys_on_the_padded_differences(both):
    before, after = zip(*both, strict=True)
    differences = np.subtract(after, before)
    step = np.abs(differences).max() or np.ptp(before) or 1
    oracle = stats.ttest_1samp([*differences, step, -step], 0)

    ours = paired_test(pairs_of(before, after))

    assert ours.delta == pytest.approx(differences.mean(), abs=1e-9)
    assert ours.p_value == pytest.approx(oracle.pvalue, abs=1e-9)
    assert ours.ci95 == pytest.approx(tuple(oracle.confidence_interval()), abs=1e-7)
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
    ("means", "max_runs", "runs", "wanted", "min_delta"),
    [
        ([0.6, 0.6, 0.6], 5, 3, 3, 0.02),
        ([0.58, 0.6, 0.62], 20, 6, 6, 0.02),
        ([0.5, 0.25, 0.5], 5, 5, 32, 0.0589),
    ],
)
def test_calibration(means, max_runs, runs, wanted, min_delta):
    found = calibrate(means, max_runs)
    assert (found.runs, found.runs_wanted) == (runs, wanted)
    assert found.min_delta == pytest.approx(min_delta, abs=1e-4)


def test_the_run_level_statistic_is_welchs_with_population_deviations():
    best, after = [0.5, 0.25, 0.5], [0.7, 0.8, 0.75, 0.75]
    oracle = stats.ttest_ind_from_stats(
        np.mean(after), np.std(after), 4, np.mean(best), np.std(best), 3, equal_var=False
    )
    assert pass_level_test(best, after, 0.059).t_stat == pytest.approx(oracle.statistic)


def test_without_noise_significance_is_min_delta_alone():
    assert pass_level_test([0.8] * 3, [0.82] * 3, 0.02).significant
    assert not pass_level_test([0.8] * 3, [0.81] * 3, 0.02).significant
    assert pass_level_test([0.8] * 3, [0.82] * 3, 0.02).t_stat is None


def test_power_figures_agree_with_scipy():
    spread = expected_spread([0.0, 1.0] * 50)
    gain = confirmable_gain(spread, 45)
    assert gain == pytest.approx(0.19, abs=0.005)
    for size, effect in ((45, gain), (units_needed(spread, 0.05), 0.05)):
        power = stats.norm.cdf(effect * math.sqrt(size) / spread - stats.norm.ppf(0.975))
        assert power == pytest.approx(0.8, abs=0.002)
