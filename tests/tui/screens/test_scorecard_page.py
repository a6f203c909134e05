import pytest

from llmobs_tui.engine.core import clock
from tests.told import COSTLIEST, VARIANTS, Evaluation
from tests.tui.screens.story import NOW
from tests.tui.screens.user import LARGE, SMALL, home_app, run_app, use


@pytest.fixture
def evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: NOW)
    return Evaluation(tmp_path)


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["80x24", "160x48"])
def test_an_evaluation_opens_on_its_scorecard(evaluation, looks, size):
    async def steps(user):
        facts = [
            "✗ The gate is not passed. 38",
            "small: 1 must-pass case failed: t-101.",
            "▽ beaten",
        ]
        await looks(user, "card", *facts, "Worst cases · default · 2 of 40", "t-104")
        assert "Iterations" not in user.text

    use(run_app(evaluation.whole().view()), steps, size)


def burst(user, *keys):
    """Without waiting for the screen after each."""
    for key in keys:
        user.app.simulate_key(key)


def test_each_breach_figure_and_slice_leads_to_its_cases(evaluation):
    async def steps(user):
        await user.sees("must-pass")
        burst(user, "down", "enter")
        await user.sees("Breach 2 · small · 1 of 40", "t-101")
        await user.press("1")
        burst(user, *["down"] * 5, "enter")
        await user.sees("Worst first in cost_usd · default", f"▸ {COSTLIEST}")
        await user.press("1")
        burst(user, *["down"] * 3, "right", "enter")
        await user.sees("against default · small · 9 of 40")
        await user.press("1", "down", "down")
        await user.sees("▸0.550 (n = 20)")
        await user.press("enter")
        await user.sees("channel = chat · small · 20 of 40", "▸ t-101")
        await user.press("1", "down")
        await user.sees("0.850 (n = 20)")
        await user.click("0.850 (n = 20)")
        await user.sees("channel = mail · verbose · 20 of 40")

    use(run_app(evaluation.whole().view()), steps)


def test_it_fills_while_it_is_scored_and_a_part_has_no_score(evaluation, looks):
    async def steps(user):
        await user.sees("unfinished", "0 of 40")
        evaluation.score("default").score("small", slice(10))
        await looks(user, "live", "0.950", "10 of 40", "unfinished", without=["gate", "beaten"])
        evaluation.score("small", slice(10, None)).score("verbose").ended("completed")
        await user.sees("The gate is not passed.", without=["unfinished"])

    with evaluation.folder.driving():
        use(run_app(evaluation.view()), steps)


def test_more_versions_than_fit_are_reached_with_the_arrows(tmp_path):
    variants = {f"[b]model-{n}": VARIANTS["default"] for n in range(6)}

    async def steps(user):
        await user.sees("versions 1 to 3 of 6", "[b]model-0", without=["[b]model-5"])
        burst(user, *["right"] * 5)
        await user.sees("versions 4 to 6 of 6", "[b]model-5")

    use(run_app(Evaluation(tmp_path, variants=variants, config={}).whole().view()), steps)


def test_the_list_of_runs_gives_the_score_and_whether_it_passed(evaluation, tmp_path, looks):
    evaluation.whole()
    gate = {"gate": {"min_score": 0.5}}
    Evaluation(tmp_path, run_id="20260105-100000-cd34", config=gate).whole()

    async def steps(user):
        await looks(user, "list", "evaluation 0.950 ✓ passed", "evaluation 0.950 ✗ not passed")
        await user.press("enter")
        await user.sees("1 Scorecard", "The gate is passed.")

    use(home_app(tmp_path), steps)
