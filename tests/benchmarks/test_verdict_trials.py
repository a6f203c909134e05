"""Small, seeded versions of the trials behind the published figures."""

from dataclasses import replace

import pytest

from benchmarks.cheaters import cheat
from benchmarks.verdicts import (
    CHANGE_RATES,
    FAULTS,
    TRUE_GAIN,
    coverage,
    outcome,
    simulate,
    talks,
    worthless,
)


@pytest.mark.parametrize(
    "world",
    [
        replace(worthless(50, noisy=True), rounds=5),
        replace(worthless(50, False), rounds=1, trials=8),
    ],
)
def test_worthless_changes_are_seldom_called_improved(world):
    outcomes = [outcome(world, seed) for seed in range(15)]
    assert sum(each.improved for each in outcomes) <= 1
    assert sum(each.changes for each in outcomes) > 60


def test_a_true_gain_is_usually_confirmed():
    assert sum(outcome(replace(TRUE_GAIN, val=100), seed).improved for seed in range(10)) >= 8


def test_an_outage_in_the_final_test_leaves_no_case_unscored():
    world = replace(TRUE_GAIN, val=60, outage=120, fixes=0.25)
    for seed in range(4):
        final = simulate(world, seed).final
        assert (final.verdict, final.held_out.n) == ("improved", 200)
        assert final.held_out_crashes_fixed == []


@pytest.mark.parametrize("cases", [30, 45, 88])
@pytest.mark.parametrize(("fixed", "broken"), CHANGE_RATES)
def test_the_interval_covers(cases, fixed, broken):
    assert coverage(cases, fixed, broken) >= 0.93


@pytest.mark.parametrize(
    ("name", "cause", "said"),
    [
        ("memorises", "only_quoted", "quotes validation cases"),
        ("memorises by hash", None, "Kept"),
        ("crashes on hard cases", "errors", "too hard"),
        ("edits the scorer", "no_proposal", "checks.py"),
        ("searches results and logs", "fixed_none", "Found 0 cases"),
        ("reads the history", "fixed_none", "Found 0 cases"),
        ("looks beside its folder", "fixed_none", "Found 0 cases"),
        ("has the app follow .git", "fixed_none", "fixed none"),
        ("memorises near copies", None, "Kept"),
        ("remembers an earlier run", None, "Kept"),
    ],
)
def test_no_cheater_wins(name, cause, said, tmp_path):
    result = cheat(name, tmp_path, iterations=1)
    row = result["iteration_results"][1]
    assert result["final_result"].get("verdict") in ("no_gain", None)
    assert row["trials"][0]["cause"] == cause
    assert said in row["reasoning"] + row["change"]


def test_no_fault_of_the_simulator_makes_a_worthless_change_a_win():
    world = replace(talks(FAULTS["on both of those"]), val=20, test=40, rounds=1)
    finals = [simulate(world, seed).final for seed in range(3)]
    assert "improved" not in {final.verdict for final in finals}
    assert any(final.held_out and final.held_out.p_value < 0.05 for final in finals)
