"""Runs that the upstream skill wrote, in which much is missing."""

import pytest

from llmobs_tui.engine.reports.opening import open_run
from tests.engine.reports.audit import samples
from tests.tui.screens.user import LARGE, run_app, use


@pytest.mark.parametrize("sample", [samples.first_draft, samples.pr_84, samples.newest])
def test_every_page_opens_and_nothing_is_written(tmp_path, sample):
    path = samples.write(tmp_path, sample())
    before = sorted(tmp_path.rglob("*"))

    async def steps(user):
        await user.sees("Census", "kept", without=["resume"])
        await user.press("enter", "enter", "escape", "2", "g", "j")
        await user.sees("Iteration 1", "Kept")
        await user.press("3")
        await user.sees("Cases ·")
        await user.press("4")
        await user.sees("Setup")
        await user.press("5")
        await user.sees("0 errors")

    use(run_app(open_run(path)), steps, LARGE)
    assert sorted(tmp_path.rglob("*")) == before


def moving_two_cases(**files):
    sample = samples.pr_87() | {"eval_results.iter1.jsonl": samples.results(1)} | files
    samples.rows_of(sample)[1]["mechanism_audit"] = {"gained_ids": ["v-3", "v-4"]}
    return sample


@pytest.mark.parametrize(
    ("files", "scores"),
    [({}, "order → ✓ 1"), ({"eval_results.iter0.jsonl": samples.results(0)}, "order ✗ 0 → ✓ 1")],
    ids=["without the baseline's results", "with them"],
)
def test_a_fixed_case_is_never_said_to_have_been_unscored(tmp_path, files, scores):
    async def steps(user):
        await user.sees("Census")
        await user.press("2", "g", "j")
        await user.sees("fixed 2", f"↑ fixed v-3 Refund my {scores}", without=["unscored"])

    use(run_app(open_run(samples.write(tmp_path, moving_two_cases(**files)))), steps, LARGE)


def test_what_a_run_says_is_shown_and_what_it_lacks_is_named(tmp_path, looks):
    sample = samples.without(samples.intermediate(), "input", "examples")
    sample["config.json"]["final_result"]["overfitting_warning"] = "Scored in-sample."
    samples.rows_of(sample)[1]["overfitting_warning"] = True
    samples.rows_of(sample)[2]["overfitting_warning"] = False

    async def steps(user):
        await looks(
            user, "overview", "To sales.", "not listed", "says: Scored in-sample.", "Checks ▲"
        )
        await user.press("3")
        await user.sees("v-1 ✓ 1 input not recorded", without=["null"])
        await user.press("4")
        await user.sees("of iteration 1 is set.", "skill of August 2026", without=["iteration 2"])

    use(run_app(open_run(samples.write(tmp_path / "desk", sample))), steps, LARGE)


@pytest.mark.parametrize(
    ("sample", "doubt"),
    [(samples.first_draft, "no held-out split"), (samples.pr_87, "thin evidence")],
)
def test_a_weak_result_is_said_on_the_first_page_and_gets_no_tick(tmp_path, sample, doubt):
    async def steps(user):
        await user.sees(doubt, "5 Checks ▲")
        await user.until(lambda: user.next_step == "5 checks")
        await user.press("5")
        await user.sees("▲ No number contradicts", without=["✓ Every"])

    use(run_app(open_run(samples.write(tmp_path, sample()))), steps)


def test_a_generation_is_named_by_its_date(tmp_path):
    state = open_run(samples.write(tmp_path, samples.pr_76())).state
    assert "the upstream skill of 17 July 2026" in state.notices["source"].message
