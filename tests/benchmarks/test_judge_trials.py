import pytest

from benchmarks.judge import JUDGES, improves, intervals


@pytest.mark.parametrize(
    ("rate", "judge", "labels"),
    [(0.5, "a coin", 30), (0.98, "right 97%", 50), (0.7, "lenient", 30), (0.1, "right 70%", 100)],
)
def test_the_corrected_interval_holds_the_true_rate(rate, judge, labels):
    assert intervals(rate, JUDGES[judge], labels, trials=1_000)[0] >= 0.93


def test_a_good_judge_narrows_it_and_a_useless_one_does_not_widen_it():
    assert intervals(0.7, JUDGES["right 90%"], 100, trials=200)[1] <= 0.75
    assert intervals(0.7, JUDGES["worse than a coin"], 100, trials=200)[1] <= 1.02


def test_improving_on_noise_does_not_end_improved_and_a_real_gain_does():
    assert not any(improves(30, 10, seed, is_noise=True) for seed in range(3))
    assert improves(60, 30, 0, is_noise=False)
