import random
from dataclasses import replace

import pytest

from benchmarks.trends import WORLDS, World, checked, rates
from llmobs_tui.engine.review.rates import rate_by_errors


@pytest.mark.parametrize("name", ["20 buckets, a third of all fails", "a long tail, down to 0.14%"])
def test_alarms_are_rare_intervals_hold_and_a_rise_is_found(name):
    alarms, coverage, _, found = rates(WORLDS[name], trials=40)
    assert alarms <= 0.05 and coverage >= 0.93 and found >= 0.9


def test_a_judge_that_was_not_seen_to_beat_chance_makes_no_share_sure():
    assert rates(replace(World(), right=0.5, conversations=100), trials=10)[1] == 1


@pytest.mark.parametrize("failing", [0.02, 0.3, 0.9])
def test_a_pass_rate_by_earlier_error_rates_holds(failing):
    dice, held = random.Random(0), []
    for _ in range(200):
        errors = checked(World(), 0.35, dice)
        verdicts = [(dice.random() > failing) == (dice.random() < 0.9) for _ in range(300)]
        low, high = rate_by_errors(verdicts, 0, errors, 300).ci95
        held.append(low <= 1 - failing <= high)
    assert sum(held) / len(held) >= 0.93
