"""Budgets, reuse, and never paying twice. The app's own tally is the witness."""

import sys

import pytest

from llmobs_tui.engine.api import resume_run
from llmobs_tui.engine.search.budget import OUT_OF_BUDGET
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
    project = tallied_project(tally, body, cases=cases, budget={"max_calls": 12}, **settings)
    done = cli("run", cwd=project, expect=1)
    assert done.stderr.index("exceeds the budget") < done.stderr.index("The budget is reached")
    spent = calls(tally)
    assert 0 < spent <= 12
    assert (
        cli_json("resume", cwd=project, expect=1)["spend"]["app"]["calls"] == calls(tally) == spent
    )


def test_a_cap_too_small_for_one_trial_stops_the_run_and_wastes_nothing(tally):
    project = tallied_project(tally, budget={"max_calls": 200})
    stopped = run_here(project)
    assert (stopped["status"], decisions(stopped)) == ("stopped", [("baseline", "baseline")])
    assert "no change was tried" in stopped["status_reason"]
    assert calls(tally) == 77 + 30

    configure(project, budget={"max_calls": 300})
    result = resume_run(stopped["run_dir"])
    assert [decision for decision, _ in decisions(result)] == ["baseline", "kept"]
    assert result["final_result"]["stop_reason"] == OUT_OF_BUDGET
    opened = [each.opened for each in view_of(result).state.evaluations.values()]
    assert calls(tally) == result["spend"]["app"]["calls"] == sum(e.case_count for e in opened)


def test_an_apps_own_cost_counts_against_max_usd(tally):
    app = {"callable": "router:route", "returns": "record", "python": sys.executable}
    body = "return {'output': old(text), 'cost_usd': 0.01}"
    settings = {"budget": {"max_usd": 3}, "concurrency": 16}
    proposer = {"command": [sys.executable, "propose.py"], "cost_usd": 0}
    project = tallied_project(tally, body, app=app, proposer=proposer, **settings)
    result = run_here(project)
    assert result["final_result"]["stop_reason"] == OUT_OF_BUDGET
    assert result["spend"]["app"]["usd"] == pytest.approx(calls(tally) / 100)
    assert 200 < calls(tally) <= 300


def test_the_pilots_repeats_are_real_calls(tally):
    body = f"return __import__('os').path.getsize({str(tally)!r})"
    project = tallied_project(tally, body, cases=tickets(10), concurrency=1, max_iterations=1)
    view = view_of(run_here(project))
    baseline, pilot = (view.state.evaluations[number].passes[0] for number in (0, 1))
    outputs = {view.output(one, case).output for one in (baseline, pilot) for case in view.cases()}
    assert outputs == set(range(1, 2 * len(view.cases()) + 1))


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
            "single_pass": True,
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
    assert saved == first["val_case_count"]
