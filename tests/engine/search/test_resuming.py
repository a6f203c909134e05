"""Kills, signals, a full disk and changed files: `resume` ends as an undisturbed run does."""

import json
import os
import resource
import signal
import subprocess

import pytest

from benchmarks.kills import (
    essence,
    events_of,
    faults_after_kills,
    leftovers,
    run_undisturbed,
    start,
)
from llmobs_tui.engine.api import resume_run
from llmobs_tui.engine.core.notes import Request
from llmobs_tui.engine.store.folder import RunFolder, find_run
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.view import RunView
from tests.fakes.model_server import ModelServer
from tests.projects import (
    ROUTER,
    configure,
    router_project,
    run_here,
    tickets,
    view_of,
)
from tests.support import COMMAND, cli, cli_json, git, wait_until

SLOW = "\nimport time\ndef route(text, old=route):\n    time.sleep({})\n    return old(text)\n"


@pytest.fixture(scope="module")
def server():
    with ModelServer() as started:
        yield started


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, server):
    return run_undisturbed(tmp_path_factory.mktemp("calm"), server)


@pytest.mark.parametrize("seed", range(2))
def test_five_kills_at_random_moments(tmp_path, server, undisturbed, seed):
    """Ten kills, one at least in each phase. `benchmarks.kills` goes on to fifty."""
    assert len(undisturbed.stretches) == 9
    assert faults_after_kills(tmp_path, server, undisturbed, seed) == []


@pytest.fixture
def slow_project(tmp_path):
    files = {"router.py": ROUTER + SLOW.format(0.02)}
    return router_project(tmp_path, cases=tickets(30), files=files, max_iterations=1)


def start_and_reach_the_pilot(project):
    process = start(project, "run")
    wait_until(lambda: any(event["type"] == "score" for event in events_of(project)))
    return process, RunFolder(next(project.glob(".auto_experiment/runs/*")))


def assert_paid_once(result):
    state = view_of(result).state
    outputs = sum(e.opened.case_count * e.opened.passes for e in state.evaluations.values())
    assert (result["status"], state.calls) == ("completed", outputs)
    assert [row.errors for row in state.rows] == [0, 0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_run_cleanly(slow_project, number):
    process, folder = start_and_reach_the_pilot(slow_project)
    os.killpg(process.pid, number)
    assert process.wait() == 1
    assert json.loads((folder.path / "config.json").read_text())["status"] == "stopped"
    assert leftovers(slow_project) == []
    assert_paid_once(resume_run(folder.path))


def test_pause_a_second_driver_and_stop(slow_project):
    process, folder = start_and_reach_the_pilot(slow_project)
    Inbox(folder.inbox).add(Request(action="pause"))
    wait_until(lambda: RunView.load(folder).state.paused)
    calls = RunView.load(folder).state.calls
    assert "already going on" in cli("resume", cwd=slow_project, expect=2).stderr
    assert RunView.load(folder).state.calls == calls
    Inbox(folder.inbox).add(Request(action="stop"))
    assert process.wait() == 1
    assert_paid_once(resume_run(folder.path))


def test_a_half_written_last_line_costs_only_that_line(slow_project):
    process, folder = start_and_reach_the_pilot(slow_project)
    process.terminate()
    process.wait()
    log = folder.events.read_bytes()
    folder.events.write_bytes(log[: log.rindex(b'{"type":"score"') + 30])
    state = view_of(resume_run(folder.path)).state
    assert state.status == "completed"
    assert [(row.scored, row.errors) for row in state.rows] == [(state.created.val_count, 0)] * 2


def test_a_disk_that_takes_no_more(tmp_path):
    project = router_project(tmp_path / "full", max_iterations=1)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    done = subprocess.run(
        [*COMMAND, "run"], cwd=project, capture_output=True, text=True, preexec_fn=limit_file_size
    )
    assert done.returncode == 1
    assert "Nothing is lost" in done.stderr and "Traceback" not in done.stderr
    assert leftovers(project) == []
    calm = run_here(router_project(tmp_path / "calm", max_iterations=1))
    assert essence(resume_run(find_run(None, project).path)) == essence(calm)


def test_a_changed_data_file_or_rubric_is_explained_and_not_followed(tmp_path):
    project = router_project(tmp_path, budget={"max_calls": 200})
    stopped = run_here(project)
    (project / "cases.jsonl").write_text("".join(json.dumps(c) + "\n" for c in tickets(5)))
    configure(project, evaluators="Anything goes.", scorer={"kind": "contains"})
    result = resume_run(stopped["run_dir"])
    warnings = " ".join(result["final_result"]["warnings"])
    assert "evaluators, scorer changed" in warnings and "cases.jsonl changed" in warnings
    assert result["evaluators"] == stopped["evaluators"]
    assert result["iteration_results"][0]["scored"] == 77


def test_a_repository_that_was_moved_takes_its_run_along(tmp_path):
    project = router_project(tmp_path / "here", budget={"max_calls": 200})
    run_here(project)
    moved = project.rename(tmp_path / "there")
    configure(moved)
    assert cli_json("resume", cwd=moved)["final_result"]["verdict"] == "improved"
    cli("apply", cwd=moved)


def test_a_branch_that_is_checked_out_stays_and_the_run_says_so(tmp_path):
    stopped = run_here(router_project(tmp_path, budget={"max_calls": 700}))
    git(tmp_path, "checkout", "-q", stopped["branch"])
    configure(tmp_path)
    warnings = resume_run(stopped["run_dir"])["final_result"]["warnings"]
    assert git(tmp_path, "rev-parse", "HEAD") == stopped["iteration_results"][1]["sha"]
    assert any("was checked out" in warning for warning in warnings)
