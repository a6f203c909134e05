import pytest

from llmobs_tui.engine.core.config.rubrics import JudgeTask, Rubric
from llmobs_tui.engine.data.labels import LabelFile
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.jobs.judge import create_check, plan_judge
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.screens.app import LlmobsApp
from llmobs_tui.tui.screens.judge import JudgeScreen
from tests.engine.review.logs import read_review
from tests.fakes.judge import BLIND, ROLES, write_logs
from tests.fakes.model_server import ModelServer
from tests.tui.screens.forked_driver import forked_driver  # noqa: F401
from tests.tui.screens.test_key_order import burst
from tests.tui.screens.user import LARGE, SMALL, use


def judge_app(folder, server, *, is_judged=True, **more):
    write_logs(folder, 30, 20, marks={3: "UNCLEAR"}, **more)
    task = JudgeTask(
        rubric=Rubric(text=BLIND), rubric_path="rubric.md", logs=[str(folder / "logs.jsonl")]
    )
    plan = plan_judge(task, model_flags={"name": "fake", "base_url": server.url})
    check = create_check(plan, folder)
    if is_judged:
        drive(check)
    session = RunSession(RunView.attach(check))
    return LlmobsApp(lambda: JudgeScreen(session, drive=not is_judged, author="me"))


@pytest.fixture
def server():
    with ModelServer(**ROLES) as server:
        yield server


def current(folder):
    return LabelFile(folder / "logs.jsonl.labels.jsonl").current_labels


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])
def test_a_disagreement_shows_both_reasons_and_the_conversation(tmp_path, server, looks, size):
    async def steps(user):
        facts = ("Labelled fail 4 2", "A wrong date.", "Nothing is wrong.", "FAULT-date")
        await looks(user, f"judge-{size[0]}", *facts, "Disagreements 1/6", "1 abstention")

    use(judge_app(tmp_path, server), steps, size)


def test_one_key_corrects_a_label_and_a_burst_keeps_its_order(tmp_path, server):
    async def steps(user):
        await user.sees("Disagreements 1/6")
        burst(user.app, "cscsc")
        await user.sees("Disagreements 6/6", "3 labels changed to agree with the judge")
        labels = current(tmp_path)
        grades = [labels[case].label for case in ("c-001", "c-002", "c-011", "c-012", "c-009")]
        assert grades == ["pass", "fail", "pass", "fail", "fail"]
        assert labels["c-009"].observation == "As the judge says: It has a cold reply fault."
        assert all(each.random for each in labels.values())
        await user.press("u")
        await user.sees("Disagreements 5/6", "2 labels changed")
        assert current(tmp_path)["c-009"].label == "pass"

    use(judge_app(tmp_path, server), steps, LARGE)


def test_a_first_label_here_does_not_land_on_the_next_to_have_its_id(tmp_path, server):
    log = tmp_path / "logs.jsonl"

    async def steps(user):
        await user.sees("Disagreements 1/6")
        await user.click("judge alone")
        await user.sees("The judge passes 1/23")
        burst(user.app, "s" * 22 + "p")
        await user.until(lambda: len(current(tmp_path)) == 21)

    use(judge_app(tmp_path, server), steps, LARGE)
    assert read_review(log).tally().reviewed == 21
    log.write_text(log.read_text().replace("Goodbye.", "Go away."))
    assert read_review(log).tally().reviewed == 20  # those that give only an id


def test_it_says_so_when_another_authors_label_still_counts(tmp_path, server):
    async def steps(user):
        await user.sees("Disagreements 1/6")
        await user.press("c")
        await user.sees("Your label is saved, but a's stands", "a and me agree on 0 of 1")

    use(judge_app(tmp_path, server, author="a"), steps, LARGE)


@pytest.mark.usefixtures("forked_driver")
def test_it_judges_while_it_is_open_and_each_number_leads_to_its_cases(tmp_path, server):
    async def steps(user):
        await user.sees("completed", "Labelled pass 11 2", "Disagreements")
        await user.click("1 abstention")
        await user.sees("Abstentions 1/1", "The tool's result is missing.")
        await user.click("judge alone")
        await user.sees("The judge passes 1/23")
        await user.press("v", "down", "down", "enter")
        await user.sees("Wrongly failed 1/2", "cold reply")
        await user.press("exclamation_mark")
        await user.sees("counts as random unless", BLIND)

    use(judge_app(tmp_path, server, is_judged=False), steps, LARGE)
