import pytest

from benchmarks.judge import GROWTHS, JUDGES, LLMBAR, growing_log, improves, intervals, real_judges


@pytest.mark.parametrize(
    ("rate", "judge", "labels"),
    [(0.5, "a coin", 30), (0.98, "right 97%", 50), (0.7, "lenient", 30), (0.1, "right 70%", 100)],
)
def test_the_corrected_interval_holds_the_true_rate(rate, judge, labels):
    assert intervals(rate, JUDGES[judge], labels, trials=1_000)[0] >= 0.93


@pytest.mark.skipif(not LLMBAR.is_file(), reason="LLMBar's verdicts are not beside the project")
def test_it_holds_for_real_judges():
    held = real_judges(50, trials=20)
    assert len(held) == 58
    assert sum(held) / len(held) >= 0.93


def test_it_holds_for_a_log_that_grew():
    held, covered = growing_log(GROWTHS["500 at 90%, then 500 at 50%; 5 new"], trials=200)
    assert held >= 0.93
    assert covered == 1


def test_a_good_judge_narrows_it_and_a_useless_one_does_not_widen_it():
    assert intervals(0.7, JUDGES["right 90%"], 100, trials=200)[1] <= 0.75
    assert intervals(0.7, JUDGES["worse than a coin"], 100, trials=200)[1] <= 1.02


def test_improving_on_noise_does_not_end_improved_and_a_real_gain_does():
    assert not any(improves(30, 10, seed, is_noise=True) for seed in range(3))
    assert improves(60, 30, 0, is_noise=False)
