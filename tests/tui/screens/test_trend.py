import shutil
from pathlib import Path

import pytest

from llmobs_tui.engine.data.labels import LabelFile
from llmobs_tui.engine.store.folder import new_folder
from llmobs_tui.engine.store.view import RunView
from tests.fakes.weeks import week, write
from tests.tui.cli.test_judge import call
from tests.tui.cli.test_trend import census, folder_of, server  # noqa: F401
from tests.tui.screens.user import LARGE, SMALL, run_app, use

pytestmark = pytest.mark.usefixtures("server")


def five_weeks():
    """A change is applied between the second and the third."""
    (run := new_folder(Path.cwd())).events.write_text("{}\n")
    run.path.rename(run.path.with_name("the-fix"))
    (run.path.with_name("the-fix") / "applied.txt").write_text("2026-01-18T12:00:00.000Z\n")
    weeks = [week(0, 40, refund=14, date=3), week(1, 40, refund=12, date=4)]
    census(write("a.jsonl", *weeks, week(2, 40, refund=1, date=3)), "--by", "week", "-o", "first")
    later = write("b.jsonl", week(3, 40, date=2), week(4, 40, date=3, rule=6))
    return RunView.attach(folder_of(census(later, "--from", "first", "-o", "second")))


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])
def test_a_point_leads_to_its_descriptions_and_conversations(looks, size):
    async def steps(user):
        await user.sees("Worse. From 2026-W05 to 2026-W06. New: wanted-rule.", "2 Trend")
        await user.press("2", "down", "down", "left", "left")
        facts = ("◂ 2026-W04 ▸ · 2% (95%: 0.4–13%)", "Run the-fix was applied on 2026-01-18")
        await user.sees(*facts, "✦ new", "┊")
        await user.press("left", "enter", "down")
        await looks(user, f"point-{size[0]}", "12 of 16 inspected", "order 1-1?", "FAULT-refund")
        await user.press("escape")
        await user.sees("◂ 2026-W03 ▸")

    use(run_app(five_weeks()), steps, size)


def test_descriptions_outlast_their_census_and_a_rename_shows_at_once():
    async def steps(user):
        await user.sees("New: wanted-rule.")
        await user.press("r")
        await user.type("broken-rule")
        await user.press("enter", "2")
        await user.sees("New: broken-rule.")
        await user.press("down", *["left"] * 9, "enter")
        await user.sees("2026-W02", "wanted date.", "which is not here")

    view = five_weeks()
    shutil.rmtree("first")
    use(run_app(view), steps)


def test_a_judge_on_new_logs_offers_some_to_label():
    Path("rubric.md").write_text("Fail a refund.")
    judge = ["--rubric", "rubric.md"]
    call("judge", write("a.jsonl", week(0, 30, refund=10)), *judge, "--score", "score")
    result = call("judge", write("b.jsonl", week(1, 20, refund=4)), *judge)

    async def steps(user):
        await user.sees("To label 1/10", "100% of 20 (95%: 84–100%), earlier", "was measured on")
        await user.press("p")
        await user.sees("To label 2/10")

    use(run_app(RunView.attach(folder_of(result))), steps)
    [label] = LabelFile(Path("b.jsonl.labels.jsonl")).rows
    assert (label.id, label.random) == (result["to_label"][0], True)
