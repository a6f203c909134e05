"""Rounds through the whole product: real commits, workers, and a command or a person."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llmobs_tui.engine.core.buckets import Edit
from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.notes import Request
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.jobs.prepare import create_run, plan_run
from llmobs_tui.engine.store.view import RunView
from tests.fakes.model_server import ModelServer
from tests.projects import proposer, router_project, run_here, tickets
from tests.support import cli_json, git, wait_until

# Each file under rules/ may name kinds of ticket that it fixes, and one that it breaks.
APP = """\
from pathlib import Path

WORDS = " ".join(path.read_text() for path in Path("rules").iterdir()).split()


def route(text):
    number = int(text)
    if "harm" in WORDS and number % 12 == 3:
        return "lost"
    return "right" if number % 10 or f"fix{number % 30}" in WORDS else "lost"
"""
PROPOSER = """\
name, words = {edits}[len(briefing["attempts"])]
with open(f"rules/{{name}}", "a") as rules:
    rules.write(words + "\\n")
print(words)
"""


@pytest.mark.parametrize(("last_file", "last_cause"), [("c", None), ("b", "conflict")])
def test_the_branch_holds_exactly_the_trials_that_survive_a_trace(tmp_path, last_file, last_cause):
    edits = [("a", "fix0"), ("b", "fix20 harm"), (last_file, "fix10")]
    project = router_project(
        tmp_path,
        cases=[{"id": f"t{n}", "input": str(n), "expected_output": "right"} for n in range(300)],
        files={
            "router.py": APP,
            "rules/a": "",
            "propose.py": proposer(PROPOSER.format(edits=edits)),
        },
        files_to_optimize=["rules"],
        max_iterations=1,
        search={"trials": 3},
    )
    result = run_here(project)

    row = result["iteration_results"][1]
    assert [trial["cause"] for trial in row["trials"]] == [None, "traced", last_cause]
    assert row["trials"][2]["findings"]["broken"] == []
    kept = [trial for trial in row["trials"] if trial["outcome"] == "accepted"]
    log = git(project, "log", "--reverse", "--format=%H %s", f"main..{result['branch']}")
    assert log.splitlines() == [f"{trial['sha']} {trial['summary']}" for trial in kept]
    assert (row["decision"], row["broken"], row["sha"]) == ("kept", [], kept[-1]["sha"])
    git(project, "gc", "--quiet", "--prune=now")
    assert "harm" in git(project, "show", row["trials"][1]["sha"])
    if last_cause is None:
        assert cli_json("audit", result["run_dir"], "--check", cwd=project)["findings"] == []


def test_a_person_makes_the_trials_and_chooses_a_target(tmp_path):
    with ModelServer() as server:
        settings = {"proposer": {"kind": "human"}, "census": {}, "model": server.settings()}
        project = router_project(
            tmp_path, cases=tickets(30), max_iterations=1, search={"trials": 2}, **settings
        )
        folder = create_run(plan_run(load_experiment(Path(project, "experiment.toml"))))
        view = RunView.attach(folder)

        def awaited(number):
            view.refresh()
            return len(view.state.trials) == number and view.state.awaited_edit

        with ThreadPoolExecutor() as pool:
            driven = pool.submit(drive, folder)
            try:
                wait_until(lambda: awaited(1))
                missed = view.state.trials[-1].target_key
                # Left alone, the search would turn to another bucket after this miss.
                view.inbox.add(Edit(action="target", bucket=missed))
                view.inbox.add(Request(action="edit_done"))
                wait_until(lambda: awaited(2))
                rules = "parcel shipping\ncrash engineering\ndiscount sales\npassword accounts\n"
                with Path(view.state.awaited_edit.folder, "rules.txt").open("a") as file:
                    file.write(rules)
                view.inbox.add(Request(action="edit_done", text="Add every rule"))
                state = driven.result(timeout=60).state
            finally:
                view.inbox.add(Request(action="stop"))

    assert len(view.census(0).buckets) > 1
    assert [(each.target_key, each.cause) for each in state.trials] == [
        (missed, "no_proposal"),
        (missed, None),
    ]
    assert (state.rows[1].author, state.rows[1].after_score) == ("a person", 1)
