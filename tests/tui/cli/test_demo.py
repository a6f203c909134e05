import csv
import json
import shlex
from pathlib import Path

import pytest

from benchmarks.demo_banking77 import kept_shas, scratch_branch_shas
from llmobs_tui.engine.jobs.demo.project import (
    own_tickets,
    shipped_tickets,
    write_logs,
    write_project,
)
from tests.engine.models.local.hub import download
from tests.support import cli, cli_json, git


@pytest.mark.slow
def test_a_demo_that_is_there_already_runs_as_it_stands_to_a_verdict(tmp_path):
    download()
    rows = [case for case in shipped_tickets().cases if case.team in ("rent", "deposit", "tenancy")]
    with (tmp_path / "tickets.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *rows])
    project = tmp_path / "llmobs-demo"
    write_project(project, own_tickets(tmp_path / "tickets.csv"))
    config = project / "experiment.toml"
    shorter = config.read_text().replace("max_iterations = 3", "max_iterations = 2")
    config.write_text(shorter.replace("trials = 16", "trials = 1"))
    # The model's words differ between processors. With one team this badly served, any will help.
    phrases = project / "phrases.txt"
    others = [line for line in phrases.read_text().splitlines() if not line.startswith("deposit")]
    phrases.write_text("\n".join([*others, "deposit | penguins", ""]))
    git(project, "commit", "-qam", "Take two steps")

    done = cli("demo", "--data", "tickets.csv", "--json", cwd=tmp_path)

    result = json.loads(done.stdout)
    _, *review = shlex.split(done.stderr.splitlines()[-1])
    assert cli_json(*review, cwd=project)["conversations"] == 60
    baseline, *attempts = result["iteration_results"]
    assert result["status"] == "completed"
    assert 0.4 < baseline["after_score"] < 0.7
    authors = [{trial["author"] for trial in row["trials"]} for row in attempts]
    assert authors == [{"local:SmolLM2-360M-Instruct"}] * 2
    assert scratch_branch_shas(project, result) == kept_shas(result) != []
    assert result["final_result"]["held_out"]["n"] > 100
    assert git(project, "status", "--porcelain") == ""
    census = json.loads(Path(result["run_dir"], "census.json").read_text())
    assert {each["author"] for each in census["descriptions"]} == {"code:label-mismatch"}
    assert census["grouped_by"] == "local:all-MiniLM-L6-v2"


def test_bad_data_is_bad_input_and_writes_nothing(tmp_path):
    (tmp_path / "tickets.csv").write_text("message,team\nHello,rent\n")
    error = cli("demo", "--data", "tickets.csv", cwd=tmp_path, expect=2).stderr
    assert "message" in error
    assert "[data]" not in error
    assert not (tmp_path / "llmobs-demo").exists()


def test_another_demo_keeps_the_labels_that_were_added_to_its_logs(tmp_path):
    labels = Path(f"{write_logs(tmp_path)}.labels.jsonl")
    labels.write_text(mine := labels.read_text() + '{"id": "mine", "label": "pass"}\n')
    write_logs(tmp_path)
    assert labels.read_text() == mine and not labels.is_symlink()
