"""The start screen, and the form."""

import json
import tomllib

import pytest

from llmobs_tui.engine.jobs.form import Form, InvalidAnswer
from llmobs_tui.engine.jobs.suggest import scan_folder, suggest_columns
from llmobs_tui.engine.store.folder import ANY_KIND, list_runs
from tests.projects import router_project, tickets
from tests.support import write_files
from tests.tui.screens.test_home import fill
from tests.tui.screens.user import LARGE, SMALL, home_app, improve, use

CHAT = [
    {"role": "user", "content": "Where is my parcel?"},
    {"role": "assistant", "content": "It left the depot today."},
]
LOG = {"logs/chats.log": json.dumps({"id": "conv-1", "messages": CHAT}) + "\n"}


def form_of(folder):
    return Form.of(folder, scan_folder(folder), searches=True)


async def focus(user, name):
    """Quicker than a key for each field on the way."""
    user.app.screen.query_one(f"#{name}").focus()
    await user.until(lambda: user.app.focused.id == name)


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["80x24", "160x48"])
def test_the_three_ways_say_what_was_found_and_logs_can_be_labelled(tmp_path, looks, size):
    project = router_project(tmp_path / "desk", files=LOG)

    async def steps(user):
        ways = ("Review logs", "Score the app", "Improve the app")
        await looks(user, "ways", *ways, "logs/chats.log", "cases.jsonl", "router:route")
        await user.press("enter")
        await user.sees("Another file…")
        await user.press("enter")
        await user.sees("It left the depot today.")
        await user.press("p", "q")
        await user.sees(*ways)

    use(home_app(project), steps, size)
    label = json.loads((project / "logs/chats.log.labels.jsonl").read_text())
    assert (label["id"], label["label"]) == ("conv-1", "pass")


def test_the_app_is_scored_with_no_goal_no_model_and_no_git(tmp_path, looks):
    files = {
        "bot.py": "def answer(text):\n    return text.upper()\n",
        "cases.csv": "ticket_id,question,answer\nq1,a,A\nq2,b,B\nq3,c,x\nq4,d,D\n",
    }
    write_files(project := tmp_path / "desk", files)

    async def steps(user):
        await user.sees("bot:answer")
        await user.press("j", "enter")
        await user.sees(
            "Id ticket_id", "App bot:answer", without=["Goal", "Iterations", "Criteria"]
        )
        await user.press("ctrl+o")
        await user.until(lambda: getattr(user.app.focused, "cursor_line", None) == 0)
        await user.press("enter")
        await user.sees("Data file cases.csv", without=["enter choose"])
        fill(user, app="bot:answr")
        await user.press("ctrl+s")
        await user.sees("scored 4, in one pass")
        await user.press("enter")
        await user.sees("This cannot start", "answr")
        assert not list_runs(project, ANY_KIND)
        await user.press("escape")
        fill(user, app="bot:answer")
        await user.press("ctrl+s")
        await user.sees("scored 4, in one pass")
        await user.press("enter")
        await user.sees("0.750 (0.301 to 0.954)", "3 of 4 cases passed", "q3")
        await user.until(lambda: not user.app.screen.session.is_busy)
        await user.press("escape")
        await user.sees("Runs · 1", "✓ completed evaluation")

    use(home_app(project), steps)


def test_one_case_is_tried_before_anything_is_written(tmp_path):
    project = router_project(tmp_path, cases=tickets(20))
    saved = (project / "experiment.toml").read_text()

    async def steps(user):
        await improve(user)
        await user.sees("App router:route", "Files rules.txt, router.py", "Changes by command")
        fill(user, app="router:rout")
        await user.press("ctrl+s")
        await user.sees("Files that may change")
        await user.press("enter")
        await user.sees("This cannot start", "rout", "Y start anyway")
        await user.press("escape")
        fill(user, app="router:route")
        await user.press("ctrl+s")
        await user.sees("Files that may change", without=["save only"])
        await user.press("t")
        await user.sees("which scored")

    use(home_app(project), steps, LARGE)
    assert (project / "experiment.toml").read_text() == saved
    assert not list_runs(project)


def test_arrows_budget_key_and_dollars(tmp_path, looks, monkeypatch):
    monkeypatch.setenv("DESK_KEY", "not-a-real-key-0123456789")
    model = {"name": "m", "base_url": "http://127.0.0.1:9/v1", "price": {"input": 1, "output": 5}}
    settings = {"model": model, "proposer": None, "max_iterations": 4, "domain_notes": ["Kept."]}
    project = router_project(tmp_path / "desk", **settings)

    async def steps(user):
        await improve(user)
        await user.sees("billing")
        await focus(user, "app")
        await user.press("down", "right")
        await user.sees("Scorer contains")
        fill(user, scorer="judge")
        await user.sees("Criteria 1 if the route")
        fill(user, scorer="exact")
        await focus(user, "key_variable")
        await user.type("sk-pasted-by-mistake")
        await user.press("ctrl+s")
        await looks(user, "error", "Scorer exact", "✗ Key variable must be a variable's name")
        await user.press("ctrl+u")
        await user.type("DESK_KEY")
        await user.sees("never the key itself", without=["✗"])
        await focus(user, "max_calls")
        await user.type("9,000")
        await user.press("up")
        await user.type("$2.50")
        await user.press("up")
        await user.type("0")
        await user.press("ctrl+s")

        await user.sees("app 621 about $0.00", "proposer 4 about $0.07")
        await user.press("w", "y")
        await user.sees("Wrote experiment.toml.")

    before = tomllib.loads((project / "experiment.toml").read_text())
    use(home_app(project), steps, LARGE)
    after = tomllib.loads((project / "experiment.toml").read_text())
    assert after.pop("budget") == {"max_usd": 2.5, "max_calls": 9000}
    assert after["app"].pop("cost_usd") == 0
    assert after["model"].pop("api_key_env") == "DESK_KEY"
    assert {key: value for key, value in after.items() if value} == before


def test_what_the_form_cannot_ask_stays_as_it_was_saved(tmp_path):
    kept = {
        "scorer": {"callable": "checks:score"},
        "data": {"input": ["subject", "body"]},
        "metrics": [{"name": "quick", "latency": True, "max": 2.0}],
        "variants": {"small": {"env": {"MODEL": "small"}}},
    }
    form = form_of(router_project(tmp_path, **kept))
    assert form.config_text(form.first_answers) is None
    written = tomllib.loads(form.config_text(form.first_answers | {"goal": "Another."}))
    assert {key: written[key] for key in kept} == kept
    rescored = tomllib.loads(form.config_text(form.first_answers | {"scorer": "f1"}))
    assert rescored["scorer"] == {"kind": "f1"}


def test_a_judge_needs_its_own_criteria_and_a_saved_file_a_model(tmp_path):
    form = form_of(router_project(tmp_path, evaluators=None))
    (tmp_path / "experiment.toml").write_text(form.config_text(form.first_answers))
    form = form_of(tmp_path)
    assert '"exact"' in form.first_answers["evaluators"]
    assert '"f1"' in tomllib.loads(form.config_text({"scorer": "f1"}))["evaluators"]
    for answers, missing in [({"scorer": "judge"}, "Criteria"), ({"proposer": "model"}, "Model")]:
        with pytest.raises(InvalidAnswer, match=f"{missing} is needed"):
            form.config_text(form.first_answers | answers)


@pytest.mark.parametrize(
    ("field", "answer"), [("max_usd", "2,50"), ("max_usd", "-1"), ("max_calls", "1,5")]
)
def test_an_amount_that_could_be_misread_is_refused(tmp_path, field, answer):
    form = form_of(router_project(tmp_path))
    with pytest.raises(InvalidAnswer) as refusal:
        form.config_text(form.first_answers | {field: answer})
    assert refusal.value.field == field


def test_functions_are_found_without_running_anything(tmp_path):
    source = """
open("ran", "w")
def tidy(text): ...
def two(a, b): ...
def _own(text): ...
def needs(text, *, key): ...
async def answer_question(text, history=None): ...
"""
    files = {"src/desk/bot.py": source, "broken.py": "def (", "tests/test_a.py": "def run(a): ..."}
    write_files(tmp_path, files | {"my-script.py": "def run(a): ..."})
    assert scan_folder(tmp_path).functions == ["desk.bot:answer_question", "desk.bot:tidy"]
    assert not list(tmp_path.rglob("ran"))


def test_an_id_column_has_a_usual_name_and_no_repeats():
    rows = [{"paid": 1, "user_id": 7, "ticketId": "a"}, {"paid": 2, "user_id": 7, "ticketId": "b"}]
    assert suggest_columns(list(rows[0]), rows) == {"id": "ticketId"}
