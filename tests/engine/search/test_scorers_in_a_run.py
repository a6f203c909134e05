"""Judges, custom metrics and secrets, each through a real run."""

import json
import sys
from pathlib import Path

import pytest

from llmobs_tui.engine.api import check_run
from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.view import RunView
from tests.fakes.model_server import OUT_OF_QUOTA, ModelServer, judge_by_reference
from tests.projects import (
    ADD_A_RULE,
    ROUTER,
    decisions,
    proposer,
    router_project,
    run_here,
    tickets,
    view_of,
)
from tests.support import cli


@pytest.mark.parametrize(("secret", "is_masked"), [("password", False), ("R00003X-secret", True)])
def test_a_secret_that_also_stands_in_the_cases_spoils_no_score(tmp_path, secret, is_masked):
    cases = [{"input": f"{n} {secret}", "expected_output": f"{n} {secret}"} for n in range(10)]
    files = {"router.py": "def route(text):\n    return text\n", ".env": f"DB_PASSWORD={secret}\n"}
    result = run_here(router_project(tmp_path, cases=cases, files=files, env_file=".env"))
    assert result["iteration_results"][0]["after_score"] == 1
    assert (secret in Path(result["run_dir"], "data.jsonl").read_text()) != is_masked
    assert any("[redacted]" in w for w in result["final_result"]["warnings"]) == is_masked


@pytest.mark.parametrize(
    ("metric", "code"),
    [
        ({"callable": "checks:short", "min": 1}, "return old(text).replace('other', 'o' * 99)"),
        ({"latency": True, "max": 0.02}, "__import__('time').sleep(0.04); return old(text)"),
    ],
)
def test_a_gain_that_breaks_a_metrics_bound_is_discarded(tmp_path, metric, code):
    code = f"\ndef route(text, old=route):\n    {code}\n"
    files = {
        "propose.py": proposer(f"open('router.py', 'a').write({code!r})\n{ADD_A_RULE}"),
        "checks.py": "def short(input, output, expected):\n    return len(output) < 20\n",
    }
    settings = {"metrics": [metric | {"name": "lean"}], "max_iterations": 1, "concurrency": 16}
    result = run_here(router_project(tmp_path, cases=tickets(30), files=files, **settings))
    row = result["iteration_results"][1]
    assert row["delta"] > 0 and row["basis"] == "audit_failed"
    assert "the metric lean is" in row["reasoning"]


def judged_project(folder, server, **settings):
    settings = {"cases": tickets(30), "max_iterations": 1} | settings
    return router_project(folder, scorer={"kind": "judge"}, model=server.settings(), **settings)


def test_a_note_in_mid_run_has_the_best_judged_again_without_calling_the_app(tmp_path):
    def judge(asked):
        lenient = asked.block("domain_notes") and "discount" in asked.block("datapoint_input")
        return {"score": 1, "justification": "Fine."} if lenient else judge_by_reference(asked)

    def propose(asked):
        inbox = next(tmp_path.glob(".auto_experiment/runs/*")) / "inbox.json"
        Inbox(inbox).add(Note(text="Discounts may go anywhere."))
        return {"edits": [{"path": "rules.txt", "content": "invoice billing\nparcel shipping\n"}]}

    with ModelServer(judge=judge, proposer=propose) as server:
        result = run_here(judged_project(tmp_path, server, proposer=None))
    baseline, row = result["iteration_results"]
    (rejudged,) = result["rejudged"]
    assert baseline["after_score"] == rejudged["before"] < rejudged["after"] == row["before_score"]
    assert {view_of(result).cases()[case].expected for case in row["fixed"]} == {"shipping"}
    opened = [each.opened for each in view_of(result).state.evaluations.values()]
    assert result["spend"]["app"]["calls"] == sum(each.case_count for each in opened)

    assert check_run(result["run_dir"]) == []
    change = f"the best so far went from {rejudged['before']:.3f} to {rejudged['after']:.3f}"
    for kind in ("md", "html"):
        cli("report", "--format", kind, "--output", f"report.{kind}", cwd=tmp_path)
        text = (tmp_path / f"report.{kind}").read_text()
        assert change in text and text.count("new judge") == 1


def test_a_judge_that_fails_for_a_while_is_not_held_against_the_candidate(tmp_path):
    def judge(asked):
        state = RunView.load(find_run(None, tmp_path)).state
        latest = state.evaluations[len(state.evaluations) - 1].opened
        is_down = latest.iteration == 1 and latest.purpose == "score"
        return "Hmm." if is_down else judge_by_reference(asked)

    with ModelServer(judge=judge) as server:
        result = run_here(judged_project(tmp_path, server, cases=tickets(12)))
    assert (decisions(result)[1][0], result["iteration_results"][1]["errors"]) == ("kept", 0)
    assert result["final_result"]["held_out"]["n"] == result["test_case_count"]


def test_a_judge_out_of_quota_leaves_no_mean_over_survivors(tmp_path):
    with ModelServer(judge=OUT_OF_QUOTA) as server:
        server.script({"score": 1, "justification": "Fine."})
        stopped = run_here(judged_project(tmp_path, server, concurrency=1))
    assert (stopped["status"], stopped["iteration_results"]) == ("stopped", [])
    assert f"1 of {stopped['val_case_count']} scored" in stopped["status_reason"]
    assert "quota" in stopped["status_reason"]


def test_a_judge_needs_no_reference_and_describers_see_the_trace(tmp_path):
    router = ROUTER + (
        "\ndef answer(text):\n    return {'output': route(text), 'trace': {'rules': len(RULES)}}\n"
    )

    def judge(asked):
        return {"score": int(asked.block("datapoint_output") != "other"), "justification": "So."}

    with ModelServer(judge=judge) as server:
        project = judged_project(
            tmp_path,
            server,
            cases=[{"input": case["input"]} for case in tickets(30)],
            files={"router.py": router},
            app={"callable": "router:answer", "returns": "record", "python": sys.executable},
            census={},
        )
        result = run_here(project)
    assert decisions(result)[1][0] == "kept"
    assert '"rules": 1' in server.asked("describer")[0].text
    assert "1 if the route equals the label" in server.asked("describer")[0].text
    assert not any('"rules"' in asked.text for asked in server.asked("judge"))
    # This judge passes an empty answer, and that warning stays beside the verdict.
    assert any("judge" in warning for warning in result["final_result"]["warnings"])


def test_test_cases_wear_out(tmp_path):
    project = router_project(tmp_path, cases=tickets(15), max_iterations=1)
    finals = [run_here(project)["final_result"] for _ in range(3)]
    assert [final["held_out_openings"] for final in finals] == [1, 2, 3]
    assert [any("wearing out" in w for w in final["warnings"]) for final in finals] == [0, 0, 1]
    assert len(list(Path(project, ".auto_experiment/runs").iterdir())) == 3


def test_a_plain_password_that_the_app_returns_is_masked_unless_the_case_has_it(tmp_path):
    app = "import os\n\ndef route(text):\n    return f'no login as {os.environ[\"DB_PASSWORD\"]}'\n"
    cases = [
        {"id": "leaks", "input": "Where is my parcel?", "expected_output": "shipping"},
        {"id": "its-own", "input": "Log in", "expected_output": "no login as walrus"},
    ]
    project = router_project(tmp_path, cases=cases, files={"router.py": app})
    done = cli("eval", "--json", "--junit", "out.xml", cwd=project, env={"DB_PASSWORD": "walrus"})
    assert json.loads(done.stdout)["variants"][0]["score"] == 0.5
    written = (project / "out.xml").read_text()
    assert "no login as [redacted]" in written and "walrus" not in written + done.stderr
