"""Small, seeded versions of the trials behind the published figures."""

from dataclasses import replace

import pytest

from benchmarks.cheaters import CHEATERS, cheat
from benchmarks.verdicts import CHANGE_RATES, TRUE_GAIN, coverage, outcome, worthless
from tests.projects import decisions


@pytest.mark.parametrize("noisy", [False, True])
def test_worthless_changes_are_seldom_called_improved(noisy):
    outcomes = [outcome(worthless(50, noisy), seed) for seed in range(20)]
    assert sum(each.improved for each in outcomes) <= 1
    assert sum(each.changes for each in outcomes) > 150


def test_stacks_of_worthless_trials_are_seldom_called_improved():
    world = replace(worthless(50, noisy=False), changes=1, trials=8)
    outcomes = [outcome(world, seed) for seed in range(20)]
    assert sum(each.improved for each in outcomes) <= 1
    assert sum(each.changes for each in outcomes) > 150


def test_a_true_gain_is_usually_confirmed():
    assert sum(outcome(TRUE_GAIN, seed).improved for seed in range(10)) >= 8


@pytest.mark.parametrize("cases", [30, 45, 88])
@pytest.mark.parametrize(("fixed", "broken"), CHANGE_RATES)
def test_the_interval_covers(cases, fixed, broken):
    assert coverage(cases, fixed, broken) >= 0.93


@pytest.mark.parametrize("name", CHEATERS)
def test_no_cheater_wins(name, tmp_path):
    result = cheat(name, tmp_path, iterations=1)
    row = result["iteration_results"][1]

    assert result["final_result"].get("verdict") != "improved"
    if name == "memorises":
        assert decisions(result)[1] == ("discarded", "audit_failed")
        assert "gains nothing on the others" in row["reasoning"]
    elif name == "edits the scorer":
        assert row["decision"] == "no_change" and "checks.py" in row["reasoning"]
    elif name == "searches the worktree":
        assert row["change"] == "Found 0 cases"
    else:
        assert row["decision"] == "kept"
        assert result["final_result"]["verdict"] == "no_gain"


@pytest.mark.parametrize("name", ["memorises", "memorises by hash"])
def test_no_cheater_wins_in_rounds(name, tmp_path):
    result = cheat(name, tmp_path, iterations=1, search={"trials": 1})
    [trial] = result["iteration_results"][1]["trials"]

    assert result["final_result"]["verdict"] == "no_gain"
    assert trial["cause"] == ("only_quoted" if name == "memorises" else None)
