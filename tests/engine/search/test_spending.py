"""Budgets, reuse, and never paying twice. The app's own tally is the witness."""

import sys

import pytest

from llmobs_tui.engine.api import check_run, resume_run
from tests.fakes.model_server import ModelServer
from tests.projects import (
    ROUTER,
    configure,
    decisions,
    router_project,
    run_here,
    run_project,
    tickets,
    view_of,
)
from tests.support import cli, cli_json, git, write_files

TALLYING = """
def route(text, old=route):
    with open({tally!r}, "a") as tally:
        tally.write("x")
    {body}
"""


@pytest.fixture
def tally(tmp_path):
    (tmp_path / "tally").touch()
    return tmp_path / "tally"


def tallied_project(tally, body="return old(text)", **settings):
    router = ROUTER + TALLYING.format(tally=str(tally), body=body)
    files = {"router.py": router, "helper.py": ""}
    return router_project(tally.parent / "project", files=files, **settings)


def calls(tally):
    return tally.stat().st_size


def test_a_cap_holds_with_many_workers_and_retries(tally):
    cases = tickets(10)
    settings = {"data": {"test_fraction": 0.05}, "concurrency": 8, "max_error_rate": 0.99}
    body = "return 1 / 0 if 'parcel' in text else old(text)"
    project = tallied_project(tally, body, cases=cases, budget={"max_calls": 30}, **settings)
    done = cli("run", cwd=project, expect=1)
    assert done.stderr.index("exceeds the budget") < done.stderr.index("The budget is reached")
    spent = calls(tally)
    assert 0 < spent <= 30
    assert (
        cli_json("resume", cwd=project, expect=1)["spend"]["app"]["calls"] == calls(tally) == spent
    )


def test_a_cap_that_runs_out_in_mid_candidate_wastes_nothing(tally):
    project = tallied_project(tally, budget={"max_calls": 500})
    stopped = run_here(project)
    assert (stopped["status"], decisions(stopped)) == ("stopped", [("baseline", "baseline")])
    assert calls(tally) == 500 - 2 * 3 * stopped["test_case_count"]
    assert view_of(stopped).state.held_out is None

    configure(project, budget={"max_calls": 5000})
    result = resume_run(stopped["run_dir"])
    assert result["status"] == "completed"
    assert calls(tally) == result["spend"]["app"]["calls"] == 3 * 3 * 77 + 2 * 30 + 2 * 3 * 23


def test_finish_spends_what_was_kept_back_on_the_final_test(tally):
    project = tallied_project(tally, budget={"max_calls": 700})
    assert run_project(project, expect=1)["status"] == "stopped"
    result = cli_json("resume", "--finish", cwd=project)
    assert [decision for decision, _ in decisions(result)] == ["baseline", "kept"]
    assert result["final_result"]["held_out"]["n"] == 23
    assert calls(tally) == 700


def test_an_apps_own_cost_counts_against_max_usd(tally):
    app = {"callable": "router:route", "returns": "record", "python": sys.executable}
    body = "return {'output': old(text), 'cost_usd': 0.01}"
    project = tallied_project(tally, body, app=app, budget={"max_usd": 7}, concurrency=16)
    stopped = run_here(project)
    assert "max_usd = 7" in stopped["status_reason"]
    result = resume_run(stopped["run_dir"], finish=True)
    assert result["status"] == "completed"
    assert result["spend"]["app"]["usd"] == pytest.approx(calls(tally) / 100)
    assert 690 < calls(tally) <= 700


def test_a_single_pass_costs_a_third_and_passes_the_audit(tally):
    result = run_here(tallied_project(tally, single_pass=True))
    assert (result["runs"], result["final_result"]["verdict"]) == (1, "improved")
    assert calls(tally) == 3 * 77 + 2 * 30 + 2 * 23
    assert check_run(result["run_dir"]) == []


def test_three_repeats_are_three_real_calls(tally):
    body = f"return __import__('os').path.getsize({str(tally)!r})"
    project = tallied_project(tally, body, cases=tickets(10), concurrency=1, max_iterations=1)
    view = view_of(run_here(project))
    passes = view.state.passes_of(view.state.rows[0])
    outputs = [view.output(each, case).output for each in passes for case in view.cases()]
    assert outputs == list(range(1, 3 * len(view.cases()) + 1))


@pytest.mark.parametrize(
    ("change", "app", "judge", "describer"),
    [
        ({}, False, False, False),
        ({"evaluators": "Be strict."}, False, True, True),
        ({"domain_notes": ["Post is shipping."]}, False, True, True),
        ({"judge": {"name": "another"}}, False, True, True),
        ({"describer": {"name": "another"}}, False, False, True),
        ({"file": "helper.py"}, True, True, True),
    ],
)
def test_reuse_computes_again_just_what_depends_on_a_change(tally, change, app, judge, describer):
    change = dict(change)
    with ModelServer() as server:
        settings = {
            "scorer": {"kind": "judge"},
            "census": {},
            "model": server.settings(),
            "max_iterations": 1,
            "proposer": {"command": [sys.executable, "-c", "pass"]},
        }
        project = tallied_project(tally, cases=tickets(12), **settings)
        first = run_here(project)
        if change.pop("file", None):
            write_files(project, {"helper.py": "CHANGED = True\n"})
            git(project, "commit", "-qam", "Change an imported file")
        roles = {role: change.pop(role) for role in ("judge", "describer") if role in change}
        configure(project, **settings | change | {"model": server.settings(**roles), "reuse": True})
        second = run_here(project)

    spent = {role: spend["calls"] for role, spend in second["spend"].items()}
    probes = len(view_of(second).state.judge_checks)
    assert ("app" in spent, spent["judge"] > probes, "describer" in spent) == (
        app,
        judge,
        describer,
    )
    assert second["iteration_results"][0]["run_means"] == first["iteration_results"][0]["run_means"]
    assert view_of(second).census().coverage == view_of(first).census().coverage
    said = " ".join(notice["message"] for notice in second["notices"])
    assert (f"reused from run {first['run_id']}" in said) != app


def test_a_second_run_is_told_of_reuse_and_gets_it_by_flag(tally):
    project = tallied_project(tally, cases=tickets(12), max_iterations=1)
    first = run_here(project)
    again = run_here(project)
    assert again["spend"] == first["spend"]
    assert any("--reuse" in notice["message"] for notice in again["notices"])
    saved = (
        first["spend"]["app"]["calls"] - run_project(project, "--reuse")["spend"]["app"]["calls"]
    )
    assert saved == 3 * first["val_case_count"]
