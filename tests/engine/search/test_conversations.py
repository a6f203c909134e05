"""Runs whose cases are whole conversations."""

import json
import sys

import pytest

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.search.decision import quoted_cases
from llmobs_tui.engine.search.proposers.proposal import BriefedCase, case_text
from tests.engine.evaluation.talks import assistant, called, user, write_project
from tests.fakes.model_server import ModelServer
from tests.projects import decisions, proposer, run_here, view_of
from tests.support import cli, git, make_repository

# It finds an order at the second turn, if it has a rule for that kind of order.
APP = """
def run(messages):
    asked = messages[-1]["content"]
    if len(messages) == 1:
        return "Which order?"
    return "Found." if asked.split()[1] in open("kinds.txt").read() else "No idea."
"""
PROPOSER = """
from pathlib import Path
files = {str(path): path.read_text() for path in Path(briefing["conversations"]).rglob("*.txt")}
json.dump([briefing, files], open(sys.argv[1], "w"))
open("kinds.txt", "a").write("boots lamps")
os.system("git add -A && git commit -qm Everything")
"""
KINDS = ("books", "boots", "lamps")


def talk(number):
    order = f"The {KINDS[number % 3]} that I bought on day {number} of the year"
    return [user("Hi"), assistant("Which order?"), user(order), assistant("No idea.")]


def run_on_talks(folder, **project):
    rows = [{"id": f"c{number}", "messages": talk(number)} for number in range(45)]
    settings = {"goal": "Find orders.", "evaluators": "Found.", "max_iterations": 1} | project
    write_project(folder, rows=rows, scorer={"kind": "regex", "pattern": "Found"}, **settings)
    return run_here(make_repository(folder, {"kinds.txt": "books\n"}))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talks")

    def describe(request):
        cause = "user" if "lamps" in str(request.turns) else "app"
        return {"description": "It gives up.", "message": 3, "cause": cause}

    with ModelServer(describer=describe) as server:
        result = run_on_talks(
            folder / "app",
            source=APP,
            files={"propose.py": proposer(PROPOSER)},
            files_to_optimize=["**/*"],
            proposer={"command": [sys.executable, "propose.py", str(folder / "seen")]},
            model=server.settings(),
        )
    return folder / "app", result, *json.loads((folder / "seen").read_text())


def test_a_fault_of_a_later_turn_is_fixed_and_the_run_passes_its_audit(finished):
    project, result, *_ = finished
    assert result["final_result"]["verdict"] == "improved"
    assert result["final_result"]["held_out"]["units"] == result["test_case_count"]
    cli("audit", "--check", result["run_dir"], cwd=project)


def test_a_command_gets_the_validation_conversations_as_files_that_no_commit_takes(finished):
    project, result, briefing, files = finished
    view, told = view_of(result), json.dumps([briefing, files])
    assert len(files) == result["val_case_count"]
    assert all(case.log[2]["content"] in "".join(files.values()) for case in view.cases().values())
    assert not any(case.log[2]["content"] in told for case in view.cases("test").values())
    assert git(project, "diff", "--name-only", "main", result["branch"]) == "kinds.txt"


def test_only_the_apps_own_failures_are_aimed_at_and_are_shown_whole(finished):
    briefing = finished[2]
    assert {each["trace"][1]["content"].split()[1] for each in briefing["failures"]} == {"boots"}
    assert "first wrong at message [3]" in briefing["prompt"]
    assert "[3] assistant\n| No idea." in briefing["prompt"]


def test_the_model_edits_the_tools_file_and_must_leave_it_json(tmp_path):
    tool = {"type": "function", "function": {"name": "find", "description": "Old."}}
    edit = {"path": "tools.json", "old": '"Old."', "new": '"New."'}
    with ModelServer(
        app=lambda request: "Found." if "New." in json.dumps(request.body) else "No idea.",
        proposer={"summary": "Describe it.", "edits": [edit]},
    ) as server:
        server.script({"edits": [edit | {"new": "New."}]}, role="proposer")
        result = run_on_talks(
            tmp_path,
            model=server.settings(),
            app={"prompt": "prompt.md", "tools": "tools.json"},
            files={"tools.json": json.dumps([tool])},
            files_to_optimize=["tools.json"],
            census={"max_described": 0},
            single_pass=True,
        )
    assert "would no longer be JSON" in server.asked("proposer")[1].turns[-1]["content"]
    assert decisions(result)[1][0] == "kept"


def test_what_surrounds_the_marked_message_is_cut_last():
    steps = [each for n in range(30) for each in called("find", {}, f"result{n} " * 100)]
    case = BriefedCase(id="a", input=[user("Hi")], trace=steps, output="Bye.", message=21)
    text = case_text(case, "Failing", 5000)
    assert text.count("result10 ") > 90 > 20 > text.count("result20 ")


def test_a_change_that_quotes_a_conversation_quotes_its_case():
    cases = [Case(f"c{number}", [user("Hi")], log=talk(number)) for number in range(9)]
    assert quoted_cases("+If they say hi, and 'I bought on day 4', refund.\n", cases) == ["c4"]
