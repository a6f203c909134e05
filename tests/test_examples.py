"""Each example runs as it is shipped. Only the model, or the agent, is scripted."""

import csv
import os
import shutil
import subprocess
import sys
from statistics import fmean

import pytest

from tests.fakes.model_server import ModelServer
from tests.projects import decisions, run_project
from tests.support import REPOSITORY, cli, cli_json, make_repository

SERVER = "http://127.0.0.1:8080/v1"
NPM_INSTALL = ["npm", "install", "--no-audit", "--no-fund", "--prefer-offline"]


def example(name, folder, server=None):
    shutil.copytree(REPOSITORY / "examples" / name, folder, dirs_exist_ok=True)
    config = (folder / "experiment.toml").read_text()
    if server:
        config = config.replace(SERVER, server.url)
        for source in folder.glob("*.py"):
            source.write_text(source.read_text().replace(SERVER, server.url))
    config = config.replace("trials = 16", "trials = 1")  # the script has one change to offer
    return make_repository(folder, {"experiment.toml": "max_iterations = 1\n" + config})


def edit(path, old, new):
    return {"summary": f"Fix {path}.", "edits": [{"path": path, "old": old, "new": new}]}


def assert_gained(result):
    assert decisions(result)[1] == ("kept", "significant")
    assert result["final_result"]["held_out"]["delta"] > 0


def test_a_prompt_with_a_judge(tmp_path):
    def app(asked):
        subject = asked.turns[-1]["content"]
        return "Something is better now." if "customer" in asked.system else subject

    def judge(asked):
        return {"score": int(asked.block("datapoint_output").endswith(".")), "justification": "So."}

    proposal = edit("prompts/system.md", "this commit.", "this commit, for a customer.")
    with ModelServer(app=app, judge=judge, proposer=proposal) as server:
        result = run_project(example("prompt-with-judge", tmp_path, server))
    assert_gained(result)
    assert "call a 'workspace' a team" in server.asked("judge")[0].block("domain_notes")


def first_passage(asked):
    return asked.system.splitlines()[1]


def supported(asked):
    is_supported = asked.block("datapoint_output") in asked.block("datapoint_input")
    return {"score": int(is_supported), "justification": "By the passages."}


def test_a_pipeline_is_scored_for_recall_and_faithfulness_with_no_adapter(tmp_path):
    def app(asked):
        return "On the 25th." if "payday" in asked.turns[-1]["content"] else first_passage(asked)

    with ModelServer(app=app, judge=supported) as server:
        project = example("retrieval-pipeline", tmp_path, server)
        (result,) = cli_json("eval", cwd=project)["variants"]
    with (project / "questions.csv").open() as file:
        facts = {row["question"]: row["fact"] for row in csv.DictReader(file)}
    sent = {asked.turns[-1]["content"]: asked.system for asked in server.asked("app")}
    recall = fmean(fact in sent[question] for question, fact in facts.items())
    faithful = fmean("payday" not in question for question in facts)
    assert result["metrics"] == pytest.approx({"recall": recall, "faithfulness": faithful})
    assert 0 < recall < faithful < 1 and result["tokens"] == 110 * len(facts)
    shipped = REPOSITORY / "examples/retrieval-pipeline/experiment.toml"
    assert len(shipped.read_text().splitlines()) <= 15


def test_a_pipeline_whose_fix_is_in_retrieval_and_is_then_applied(tmp_path):
    tidy = '{word.strip("?:.,") for word in text.lower().split() if len(word) > 3}'
    proposal = edit("retrieval.py", "set(text.split())", tidy)
    with ModelServer(app=first_passage, judge=supported, proposer=proposal) as server:
        project = example("retrieval-pipeline", tmp_path, server)
        assert_gained(run_project(project))
    assert "from these passages" in server.asked("proposer")[0].text
    cli("apply", cwd=project)
    assert tidy in (project / "retrieval.py").read_text()


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("npm") is None, reason="Node.js is not installed")
def test_a_typescript_app_with_a_build_step(tmp_path):
    hours = "return /hour/.test(message) ? amount * 60 : amount;"
    with ModelServer(proposer=edit("src/minutes.ts", "return amount;", hours)) as server:
        project = example("typescript-app", tmp_path, server)
        subprocess.run(NPM_INSTALL, cwd=project, check=True)
        assert_gained(run_project(project))
    assert not (project / "dist").exists()


def test_two_models_on_one_prompt(tmp_path):
    with (REPOSITORY / "examples/two-models/messages.csv").open() as file:
        queues = {row["message"]: row["queue"] for row in csv.DictReader(file)}

    def app(asked):
        message = asked.turns[-1]["content"]
        is_misled = asked.body["model"] == "small" and message.startswith("No rush")
        return f"**{'repair' if is_misled else queues[message].title()}**"

    with ModelServer(app=app) as server:
        project = example("two-models", tmp_path, server)
        result = cli_json("eval", "--variant", "all", cwd=project, expect=1)
    large, small = result["variants"]
    assert (large["score"], small["score"]) == (1, 29 / 30)
    assert large["cost_usd"] == pytest.approx(20 * small["cost_usd"])
    assert small["slices"]["queue"]["emergency"] == {"score": 7 / 8, "n": 8}
    (breach,) = result["breaches"]
    assert breach.startswith("small: 1 must-pass case failed")


AGENT = f"""#!{sys.executable}
import pathlib, sys

assert sys.argv[1:] == ["exec", "--sandbox", "workspace-write", "-"]
assert "Pull the order number" in sys.stdin.read()
code = pathlib.Path("orders.py")
text = code.read_text().replace(")-(", ")[- ]?(")
code.write_text(text.replace(", message)", ", message.upper())"))
print("Accept any case and separator.")
"""


def test_a_coding_agent_as_proposer(tmp_path):
    agent = tmp_path / "codex"
    agent.write_text(AGENT)
    agent.chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    result = run_project(example("coding-agent", tmp_path / "project"), env=path)
    assert_gained(result)
    assert result["iteration_results"][1]["change"] == "Accept any case and separator."
    assert list(result["spend"]) == ["app", "proposer"]
