"""Reviews and judge checks, in the list of runs."""

import json

from llmobs_tui.engine.data.logs import LogOptions
from llmobs_tui.engine.jobs.stored import summarize_runs, with_result
from llmobs_tui.engine.review.review import Review, remember_review
from tests.fakes.judge import ROLES
from tests.fakes.model_server import ModelServer
from tests.tui.screens.test_judge import judge_app
from tests.tui.screens.user import home_app, use


def read_review(folder):
    """Its rows have two chats each, so it opens only with the flag that it was given."""
    rows = [
        {"id": f"c{n}"} | {side: [{"role": "user", "content": f"{side} {n}"}] for side in "ab"}
        for n in range(5)
    ]
    (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    review = Review([folder / "log.jsonl"], LogOptions(messages="b"), author="me")
    review.read()
    return review


def test_a_review_with_no_label_leaves_nothing_behind(tmp_path):
    remember_review(read_review(tmp_path), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["log.jsonl"]


def test_a_review_is_listed_once_with_its_progress_and_opens_again(tmp_path):
    labels = tmp_path / "log.jsonl.labels.jsonl"
    labels.write_text('{"id": "c1", "label": "fail"}\n{"id": "gone", "label": "fail"}\n')
    remember_review(read_review(tmp_path), tmp_path)

    async def steps(user):
        await user.sees("✎ review 1 of 5 reviewed · 1 fail", "log.jsonl")
        await user.press("enter")
        await user.sees("1 of 5 reviewed", "p pass", without=["Runs ·"])
        await user.press("p", "q")
        await user.sees("Runs · 1", "2 of 5 reviewed · 1 fail")
        await user.press("D")
        await user.sees("It only leaves this list")
        await user.press("y")
        await user.sees("No runs here yet")

    use(home_app(tmp_path), steps)
    assert json.loads(labels.read_text().splitlines()[-1])["author"] == "me"


def test_a_review_whose_logs_are_gone_says_so(tmp_path):
    (tmp_path / "log.jsonl.labels.jsonl").write_text('{"id": "c1", "label": "fail"}\n')
    remember_review(read_review(tmp_path), tmp_path)
    (tmp_path / "log.jsonl").unlink()

    async def steps(user):
        await user.sees("1 of 5 reviewed")
        await user.press("enter")
        await user.until(lambda: any("log.jsonl" in n.message for n in user.app._notifications))

    use(home_app(tmp_path), steps)


def test_a_judge_check_is_listed_with_its_kappa_and_opens_on_its_own_screen(tmp_path):
    with ModelServer(**ROLES) as server:
        judge_app(tmp_path, server)
    (check,) = map(with_result, summarize_runs(tmp_path))
    assert check.brief.text.startswith("kappa 0.")

    async def steps(user):
        await user.sees(f"judge check {check.brief.text}")
        await user.press("enter")
        await user.sees("The label", "The judge")
        await user.press("q")
        await user.sees("Runs · 1")

    use(home_app(tmp_path), steps)
