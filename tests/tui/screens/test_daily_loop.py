"""Edit, and try again: the keys of an evaluation's screen, on a real project."""

import json
import tomllib

import pytest

from llmobs_tui.engine.store.folder import list_runs
from llmobs_tui.engine.store.view import RunView
from tests.fakes.intake import Intake
from tests.fakes.model_server import ModelServer
from tests.projects import configure, router_project, tickets, view_of
from tests.support import cli_json, write_files
from tests.tui.screens.forked_driver import forked_driver  # noqa: F401
from tests.tui.screens.user import LARGE, SMALL, run_app, use

pytestmark = pytest.mark.usefixtures("forked_driver")
EDITED = {"rules.txt": "password accounts\nparcel shipping\n"}


@pytest.fixture
def project(tmp_path):
    return router_project(tmp_path, cases=tickets(20))


def screen_of(project):
    return run_app(view_of(cli_json("eval", cwd=project)))


def last(project):
    return RunView.load(list_runs(project, "evaluations")[0]).state


def by_the_prompt(asked):
    rules = dict(map(str.split, asked.system.splitlines()))
    return rules.get(asked.turns[-1]["content"].split()[3], "no idea")


@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["80x24", "160x48"])
def test_three_keys_lead_from_an_edited_prompt_to_both_outputs_and_one_side_is_paid(project, size):
    async def steps(user):
        await user.sees("0.200")
        write_files(project, EDITED)
        await user.press("e")
        await user.sees("Evaluate 20 cases?")
        await user.press("y")
        await user.sees("0.200 → 0.400", "changed: rules.txt", "▸↓ t-0")
        await user.press("enter")
        await user.sees("previous", "score ✓ 1", "billing", "score ✗ 0", "no idea")

    with ModelServer(app=by_the_prompt) as server:
        model = server.settings(name="app", price={"input": 1, "output": 1})
        configure(project, app={"prompt": "rules.txt"}, model=model)
        use(screen_of(project), steps, size)
    assert len(server.requests) == 40


def test_the_failures_alone_or_with_the_held_out_cases_spared_are_never_drawn_as_whole(project):
    async def again(user, *keys, sees):
        await user.press(*keys)
        await user.sees(sees)
        await user.until(lambda: not user.app.screen.session.is_busy)

    async def steps(user):
        await user.sees("0.200")
        write_files(project, EDITED)
        await again(user, "E", sees="on the failures alone")
        assert last(project).spend["app"].calls == 16
        await again(user, "H", "e", sees="6 of 16 cases passed")
        await user.press("6")
        await user.sees("Evaluations · 3", "main")
        assert user.text.count("16 of 20") == 2
        chart = "".join(row for row in user.lines if "partial" not in row)
        assert (chart.count("●"), chart.count("○")) == (1, 1)
        await user.press("right")
        await user.sees("◂ latency ▸")
        await user.press("G", "enter")
        await user.sees("20 of 20", "0.200", without=["Since"])

    configure(project, metrics=[{"name": "latency", "latency": True}])
    use(screen_of(project), steps, LARGE)


def test_the_line_of_the_history_steps_with_the_score_and_breaks_at_other_cases(project):
    async def steps(user):
        await user.sees("0.400")
        await user.press("6")
        await user.sees("Evaluations · 4", "┊")
        assert "branch  commit" in user.text
        top, *_, bottom = (row[row.index("0.") :] for row in user.lines if " ┤" in row)
        assert top.startswith("0.400 ┤     ╭───●───╮       ┊   ● ")
        assert bottom.startswith("0.200 ┤ ●───╯       ╰───●   ┊     ")

    first = {"rules.txt": (project / "rules.txt").read_text()}
    for files in (first, EDITED, first):
        write_files(project, files)
        cli_json("eval", cwd=project)
    write_files(project, EDITED | {"cases.jsonl": "\n".join(map(json.dumps, tickets(10)))})
    use(screen_of(project), steps)


def test_a_typed_input_goes_to_the_app_as_it_is_now_and_is_not_stored(project):
    async def steps(user):
        await user.sees("0.200")
        write_files(project, {"rules.txt": "[b]ox [red]crates\n"})
        await user.press("i")
        await user.type("Where is my [b]ox ?")
        await user.press("enter")
        await user.sees("Where is my [b]ox ?", "Output", "[red]crates")
        write_files(project, {"router.py": "def route(text): return {}[text]"})
        await user.press("i", "enter")
        await user.sees("KeyError")
        await user.press("escape")
        await user.sees("Scorecard")

    use(screen_of(project), steps)
    assert len(list_runs(project, "evaluations")) == 1


def test_a_variant_that_is_added_is_in_the_next_evaluation(project):
    async def steps(user):
        await user.sees("0.200")
        await user.press("s", "G", "enter")
        await user.sees("New variant")
        await user.type("small")
        await user.press("down")
        await user.type("TOP_K")
        await user.press("enter")
        await user.sees("NAME=value")
        await user.type("=2")
        await user.press("enter")
        await user.sees("Saved in experiment.toml")
        await user.press("e")
        await user.sees("against default", "✓ completed")

    use(screen_of(project), steps, LARGE)
    saved = tomllib.loads((project / "experiment.toml").read_text())
    assert saved["variants"] == {"small": {"env": {"TOP_K": "2"}}}


@pytest.mark.parametrize("command", ["eval", "run"])
def test_one_key_exports_and_its_requests_are_shown(project, monkeypatch, command):
    async def steps(user):
        await user.sees("completed")
        await user.press("O")
        await user.sees("Exports", "202")
        await user.until(lambda: intake.evaluations)
        await user.until(lambda: len(user.app.workers) < 2)
        await user.press("O")
        await user.sees("Nothing is new")

    configure(project, max_iterations=1, single_pass=True)
    view = view_of(cli_json(command, cwd=project))
    with Intake() as intake:
        monkeypatch.setenv("DD_TRACE_AGENT_URL", intake.url)
        monkeypatch.setenv("DD_LLMOBS_ML_APP", "desk")
        use(run_app(view), steps, LARGE)
    assert len(set(intake.span_ids)) == len(intake.spans) == len(intake.evaluations) >= 20
    assert "reference R" not in json.dumps(intake.spans)
