"""Kills, signals, a full disk and changed files: `resume` ends as an undisturbed run does."""

import json
import os
import resource
import signal
import subprocess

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
from llmobs_tui.engine.store.folder import find_run
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.view import RunView
from tests.fakes.model_server import ModelServer, Refusal
from tests.projects import (
    ROUTER,
    configure,
    router_project,
    run_here,
    tickets,
    view_of,
)
from tests.support import COMMAND, cli, cli_json, git, wait_until

SLOW = """
import time
def route(text, old=route):
    time.sleep(0.1 if Path({!r}).exists() else 0)
    return old(text)
"""
ADD_PARCELS = {"edits": [{"path": "rules.txt", "content": "invoice billing\nparcel shipping\n"}]}


def test_five_kills_at_random_moments(tmp_path):
    """`benchmarks.kills` goes on to fifty, which cover every phase."""
    with ModelServer() as server:
        calm = run_undisturbed(tmp_path / "calm", server, trials=2)
        assert len(calm.result["iteration_results"][1]["trials"]) == 2
        assert faults_after_kills(tmp_path / "killed", server, calm, seed=1) == []


def start_and_await_a_score(project, command):
    def scores():
        return sum(event["type"] == "score" for event in events_of(project))

    before, process = scores(), start(project, command)
    wait_until(lambda: scores() > before)
    return process, find_run(None, project)


def test_signals_a_pause_and_a_stop_end_the_process_cleanly_and_nothing_is_paid_twice(tmp_path):
    slow = tmp_path / "slow"
    slow.touch()
    files = {"router.py": ROUTER + SLOW.format(str(slow))}
    project = router_project(tmp_path / "app", files=files, max_iterations=1)
    signals = {signal.SIGINT: "run", signal.SIGTERM: "resume", signal.SIGHUP: "resume"}
    for number, command in signals.items():
        process, folder = start_and_await_a_score(project, command)
        os.killpg(process.pid, number)
        assert process.wait() == 1
        assert json.loads((folder.path / "config.json").read_text())["status"] == "stopped"
        assert leftovers(project) == []

    process, folder = start_and_await_a_score(project, "resume")
    Inbox(folder.inbox).add(Request(action="pause"))
    wait_until(lambda: RunView.load(folder).state.paused)
    calls = RunView.load(folder).state.calls
    assert "already going on" in cli("resume", cwd=project, expect=2).stderr
    assert RunView.load(folder).state.calls == calls
    Inbox(folder.inbox).add(Request(action="stop"))
    assert process.wait() == 1

    slow.unlink()
    state = view_of(resume_run(folder.path)).state
    outputs = sum(e.opened.case_count * e.opened.passes for e in state.evaluations.values())
    assert (state.status, state.calls) == ("completed", outputs + len(state.trials))
    assert [row.errors for row in state.rows] == [0, 0]


def test_a_disk_that_takes_no_more(tmp_path):
    project = router_project(tmp_path / "full", cases=tickets(200), max_iterations=1)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    done = subprocess.run(
        [*COMMAND, "run"], cwd=project, capture_output=True, text=True, preexec_fn=limit_file_size
    )
    assert done.returncode == 1
    assert "Nothing is lost" in done.stderr and "Traceback" not in done.stderr
    assert leftovers(project) == []
    calm = run_here(router_project(tmp_path / "calm", cases=tickets(200), max_iterations=1))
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


def stopped_after_a_keep(project):
    with ModelServer(proposer=Refusal(429, retry_after=86400)) as server:
        server.script(ADD_PARCELS)
        stopped = run_here(router_project(project, proposer=None, model=server.settings()))
    assert (stopped["status"], len(stopped["iteration_results"])) == ("stopped", 2)
    configure(project)
    return stopped


def test_finish_goes_straight_to_the_final_test(tmp_path):
    stopped = stopped_after_a_keep(tmp_path)
    result = cli_json("resume", "--finish", cwd=tmp_path)
    assert result["final_result"]["held_out"]["n"] == 23
    assert result["spend"]["app"]["calls"] == stopped["spend"]["app"]["calls"] + 2 * 23


def test_a_branch_that_is_checked_out_stays_and_the_run_says_so(tmp_path):
    stopped = stopped_after_a_keep(tmp_path)
    git(tmp_path, "checkout", "-q", stopped["branch"])
    warnings = resume_run(stopped["run_dir"])["final_result"]["warnings"]
    assert git(tmp_path, "rev-parse", "HEAD") == stopped["iteration_results"][1]["sha"]
    assert any("was checked out" in warning for warning in warnings)


def test_a_new_run_goes_on_from_the_best_version_of_an_unfinished_one(tmp_path):
    stopped = stopped_after_a_keep(tmp_path)
    later = cli_json("run", "--from", stopped["run_dir"], cwd=tmp_path)
    assert later["iteration_results"][0]["score"] == stopped["iteration_results"][1]["score"]
