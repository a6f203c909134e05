"""Every paid command says what it will cost, asks on a screen, and holds or refuses its cap."""

import os
import pty
import re
import subprocess
import sys

import pytest

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.jobs.estimates import estimate_evaluation
from llmobs_tui.engine.jobs.evaluation import plan_evaluation
from llmobs_tui.engine.store.folder import list_runs
from llmobs_tui.engine.store.view import RunView
from tests.engine.evaluation import talks
from tests.fakes.judge import ROLES, write_logs
from tests.fakes.model_server import ModelServer, Reply
from tests.projects import configure, router_project, run_here, tickets, toml
from tests.support import COMMAND, cli, cli_json

PRICE = {"input": 100, "output": 100}
APP = {"callable": "router:route", "python": sys.executable}
PROPOSER = {"command": [sys.executable, "propose.py"]}
JUDGE = ("judge", "logs.jsonl", "--rubric", "rubric.md")


def paid_project(folder, server):
    model = server.settings(price=PRICE)
    router_project(folder, cases=tickets(20), scorer={"kind": "judge"}, model=model, proposer=None)
    write_logs(folder, 40, 30)
    return folder


def answer_on_a_terminal(arguments, folder, answer):
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    try:
        return subprocess.run(
            [*COMMAND, *arguments],
            cwd=folder,
            stdin=theirs,
            stdout=theirs,
            stderr=subprocess.PIPE,
            text=True,
            timeout=60,
        )
    finally:
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize(
    "arguments",
    [
        ("run",),
        ("eval",),
        ("compare", "HEAD", "HEAD"),
        ("doctor",),
        JUDGE,
        (*JUDGE, "--improve"),
        ("census", "logs.jsonl", "--rubric", "rubric.md", "--max-described", "9"),
    ],
    ids=" ".join,
)
def test_a_no_on_the_screen_spends_nothing_and_leaves_no_job(tmp_path, arguments):
    with ModelServer() as server:
        done = answer_on_a_terminal(arguments, paid_project(tmp_path, server), b"n\n")
    assert re.search(r"Cost: about \$\d.*\nGo on\?", done.stderr), done.stderr
    assert (done.returncode, server.requests) == (1, [])
    assert not list(tmp_path.rglob("events.jsonl"))


def test_a_judges_estimate_is_of_what_is_not_yet_paid_for(tmp_path):
    with ModelServer(**ROLES) as server:
        write_logs(tmp_path, 40, 30)
        config = {"model": server.settings(price=PRICE)}
        (tmp_path / "experiment.toml").write_text(toml(config | {"budget": {"max_calls": 25}}))
        assert "(judge 40). Cost: about $" in cli(*JUDGE, cwd=tmp_path, expect=1).stderr
        assert "--finish ends a search" in cli("resume", "--finish", cwd=tmp_path, expect=2).stderr
        (tmp_path / "experiment.toml").write_text(toml(config))
        assert "(judge 15). Cost: about $" in cli("resume", cwd=tmp_path).stderr
        assert "Cost" not in cli(*JUDGE, cwd=tmp_path).stderr


def test_a_cap_is_refused_until_each_programs_cost_is_stated(tmp_path):
    settings = {"budget": {"max_usd": 5}, "max_iterations": 1}
    router_project(tmp_path, cases=tickets(20), **settings)
    assert "No call to a model was seen" in cli("eval", cwd=tmp_path, expect=1).stderr
    assert RunView.load(list_runs(tmp_path, "evaluations")[0]).state.spend["app"].calls == 1
    configure(tmp_path, app=APP | {"cost_usd": 0.01}, **settings)
    assert "`cost_usd` under [proposer]" in cli("run", cwd=tmp_path, expect=2).stderr
    configure(
        tmp_path, app=APP | {"cost_usd": 0.01}, proposer=PROPOSER | {"cost_usd": 2}, **settings
    )
    spend = run_here(tmp_path)["spend"]
    assert spend["app"]["usd"] == pytest.approx(spend["app"]["calls"] / 100)
    assert spend["proposer"]["usd"] == 2


def test_an_app_that_claims_to_report_and_does_not_is_stopped_at_its_first_answer(tmp_path):
    app, settings = APP | {"returns": "record"}, {"budget": {"max_usd": 5}}
    files = {"router.py": "def route(text): return {'output': 'billing'}"}
    router_project(tmp_path, cases=tickets(20), files=files, app=app, **settings)
    done = cli("eval", cwd=tmp_path, expect=1)
    assert "answered without a `cost_usd`" in done.stderr
    configure(tmp_path, app=app | {"cost_usd": 0.5}, **settings)
    assert "(app 20). Cost: about $10.00" in cli("resume", cwd=tmp_path, expect=1).stderr


def looks_up_then_answers(asked):
    last = asked.turns[-1]
    if last["role"] == "user" and "order" in last["content"]:
        return Reply(None, tool_call=("get_order", {"id": 7}))
    return "Anything else?"


def as_logged(asked):
    said = ["Where is order 7?", "Bye."]
    turn = asked.block("current_conversation").count("<assistant>") - 1
    return {"message": said[turn], "done": turn == 1}


def test_a_conversations_estimate_counts_turns_tools_and_the_simulator(tmp_path):
    with ModelServer(app=looks_up_then_answers, simulator=as_logged) as server:
        project = {"app": {"prompt": "prompt.md"}, "conversation": {"replay": "simulated"}}
        done = talks.evaluated(tmp_path, rows=talks.logs(10), server=server, **project)
        plan = plan_evaluation(load_experiment(tmp_path, searches=False))
        shown = cli_json("doctor", cwd=tmp_path)["checks"]
    for role, calls in estimate_evaluation(plan).by_role.items():
        assert done.calls(role) <= calls <= 2 * done.calls(role), role
    (conversation,) = (each["message"] for each in shown if each["name"] == "one case")
    assert "\nuser (simulated): Where is order 7?\nassistant: get_order(" in conversation
    assert "\ntool (recorded): in the warehouse" in conversation
