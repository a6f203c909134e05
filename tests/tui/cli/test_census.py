import json
import multiprocessing
import os
import signal
import threading
from pathlib import Path

import pytest

from llmobs_tui.engine.api import check_run
from llmobs_tui.engine.core.notes import Request
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.inbox import Inbox
from tests.fakes.model_server import ModelServer, Refusal
from tests.support import cli, cli_json

KEY = "secret-value-1234"


@pytest.fixture
def project(tmp_path):
    """Of ten rows, three pass, six fail and one has no score."""
    rows = [("card", "card", 1)] * 3 + [("card", "fee", 0)] * 4 + [("fee", "card", 0.5)] * 2
    lines = (
        json.dumps(
            {"id": f"t{n}", "input": f"q{n}", "expected": wanted, "output": got, "grade": grade}
        )
        for n, (wanted, got, grade) in enumerate([*rows, ("fee", None, None)])
    )
    (tmp_path / "results.jsonl").write_text("\n".join(lines))
    return tmp_path


def flags(server):
    return ["census", "results.jsonl", "--model", "fake", "--base-url", server.url]


def test_failures_are_described_grouped_and_pass_the_audit(project):
    with ModelServer() as server:
        more = ["--score", "grade", "--note", "A fee is a charge."]
        document = cli_json(*flags(server), *more, cwd=project)
    assert [document[key] for key in ("coverage", "scored", "errors")] == ["6 of 6 inspected", 9, 1]
    buckets = [(bucket["tag"], bucket["count"]) for bucket in document["buckets"]]
    assert buckets == [("wanted-card", 4), ("wanted-fee", 2)]
    notes = [asked.block("domain_notes") for asked in server.asked("describer")]
    assert notes == ["- A fee is a charge."] * 6
    assert Path(document["run_dir"]).parent == project / ".auto_experiment" / "censuses"
    assert check_run(document["run_dir"]) == []


def test_a_sample_says_so_and_grows_on_request(project):
    with ModelServer(key=KEY) as server:
        header = f'headers = {{ api-key = "{KEY}" }}\n'
        (project / "experiment.toml").write_text('goal = ""\n' + server.toml() + header)
        done = cli("census", "results.jsonl", "--max-described", 4, "-o", "out", cwd=project)
        assert "6 of 9 scored rows fail, 1 unscored.\n4 of 6 inspected; the counts" in done.stdout
        assert "compared exactly" in done.stderr
        folder = RunFolder(project / "out")
        Inbox(folder.inbox).add(Request(action="describe_more"))
        assert drive(folder).census().coverage == "6 of 6 inspected"
        assert len(server.asked("describer")) == 6
    assert json.loads((folder.path / "census.json").read_text())["described"] == 6
    assert not any(KEY in path.read_text() for path in folder.path.iterdir())


def test_the_summary_keeps_a_models_words_on_their_line_and_leads_the_report(project):
    bucket = {"tag": "fees", "definition": "[b]Wrong\x1b[2J fee.", "not_apps_fault": True}
    with ModelServer(synthesizer={"buckets": [bucket | {"members": [1, 2]}]}) as server:
        text = cli(*flags(server), "--score", "grade", "-o", "out", cwd=project).stdout
    assert "6 fees (not the app's fault)\n  [b]Wrong" in text and "\x1b" not in text
    assert "  t3, t4, t5, t6, t7 and 1 more\n" in text
    report = cli("report", "out", cwd=project).stdout
    assert "This is a census alone" in report and "6 of 9 scored rows fail" in report
    assert str(project) not in report


def test_direction_and_threshold_choose_the_failures(project):
    more = ["--score", "grade", "--direction", "minimize", "--pass-at", 0, "--max-described", 0]
    assert cli_json("census", "results.jsonl", *more, cwd=project)["coverage"] == "0 of 5 inspected"


def test_a_model_that_refuses_fails_the_census(project):
    with ModelServer(key=KEY) as server:
        document = cli_json(*flags(server), cwd=project, expect=1)
    assert (document["status"], document["coverage"]) == ("failed", "0 of 6 inspected")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_an_interrupted_census_is_finished_later(project, number):
    others, first_call = set(multiprocessing.active_children()), threading.Lock()

    def describe(_):
        if first_call.acquire(blocking=False):
            [command] = set(multiprocessing.active_children()) - others
            os.kill(command.pid, number)
        return "Gave a; wanted b."

    (project / "experiment.toml").write_text("concurrency = 1")
    with ModelServer(describer=describe) as server:
        stopped = cli(*flags(server), "-o", "out", cwd=project, expect=1)
        assert f"Interrupted by {number.name}" in stopped.stderr
        assert len(server.requests) < 6
        document = cli_json("resume", project / "out", cwd=project)
    assert (document["status"], document["coverage"]) == ("completed", "6 of 6 inspected")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "needs a model"),
        (["--max-described", 0, "-o", "."], "already exists"),
        (["--max-described", 0, "-o", "results.jsonl/out"], "cannot be made"),
    ],
)
def test_bad_input_writes_nothing(project, arguments, cause):
    assert cause in cli("census", "results.jsonl", *arguments, cwd=project, expect=2).stderr
    assert [path.name for path in project.iterdir()] == ["results.jsonl"]


def test_arguments_in_another_encoding_are_stored(project):
    more = ["--max-described", 0, "--note", "caf\udce9", "--evaluators", "\udce9t\udce9"]
    document = cli_json("census", "results.jsonl", *more, cwd=project)
    assert (document["domain_notes"], document["evaluators"]) == (["caf?"], "?t?")


@pytest.fixture
def logs(tmp_path, monkeypatch):
    """Two files with no scores, and a torn line. The odd conversations end rudely."""
    (tmp_path / "logs").mkdir()
    for name, numbers in {"a": range(3), "b": range(3, 6)}.items():
        turns = {
            n: [("user", f"Q{n}"), ("assistant", "Go away." if n % 2 else "Gladly.")]
            for n in numbers
        }
        rows = (
            {"id": f"c{n}", "messages": [{"role": r, "content": c} for r, c in turns[n]]}
            for n in numbers
        )
        torn = '\n{"id": "c9", "mess' if name == "b" else ""
        (tmp_path / "logs" / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)) + torn)
    (tmp_path / "rubric.md").write_text("Pass a polite answer.")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def judge_manners(asked):
    return {"justification": "By its manners.", "score": int("Go away" not in asked.text)}


def test_logs_with_no_scores_point_to_review_and_rubric(logs):
    refusal = cli("census", "logs", "--provider", "local", cwd=logs, expect=2).stderr
    assert "llmobs-tui review" in refusal and "--rubric" in refusal
    assert not (logs / ".auto_experiment").exists()


def test_labels_feed_the_census_of_logs_later_too_and_outlast_the_logs(logs):
    (logs / "mine.csv").write_text(
        "id,label,observation\nc0,pass,\nc1,fail,Rude; wanted tact.\nzz,pass,\n"
    )
    with ModelServer() as server:
        (logs / "experiment.toml").write_text(server.toml())
        done = cli(
            "census", "logs/a.jsonl", "logs/b.jsonl", "--labels", "mine.csv", "-o", "out", cwd=logs
        )
        assert "1 of 2 labelled rows fail, 4 with no label or score." in done.stdout
        assert "b.jsonl" in done.stderr and "not in the logs: 1 label (zz)" in done.stderr
        assert server.asked("describer") == []
        (logs / "mine.csv.labels.jsonl").write_text('{"id": "c3", "label": "fail"}\n')
        assert set(drive(RunFolder(logs / "out")).census().descriptions) == {"c1", "c3"}
        (logs / "mine.csv").unlink()
        assert drive(RunFolder(logs / "out")).census().coverage == "2 of 2 inspected"
    assert len(server.asked("describer")) == 1
    assert check_run("out") == []


def test_a_judge_scores_what_has_no_label_within_the_budget(logs):
    (logs / "logs.labels.jsonl").write_text('{"id": "c1", "label": "pass"}\n')
    with ModelServer(judge=judge_manners) as server:
        server.script(Refusal(400), role="judge")
        (logs / "experiment.toml").write_text(server.toml() + "[budget]\nmax_calls = 3\n")
        stopped = cli_json(
            "census", "logs", "--rubric", "rubric.md", "-o", "out", cwd=logs, expect=1
        )
        assert (stopped["status"], len(server.requests)) == ("stopped", 3)
        (logs / "experiment.toml").write_text(server.toml())
        census = drive(RunFolder(logs / "out")).census()
    assert (set(census.descriptions), len(server.asked("judge"))) == ({"c3", "c5"}, 6)
    assert not any("Q1" in asked.text for asked in server.requests)
    assert check_run("out") == []


def test_with_no_model_observations_in_the_same_words_make_a_bucket(logs):
    notes = {"c1": "Sent the user away.", "c3": "sent the user away", "c5": "Odd.", "c0": ""}
    rows = ({"id": c, "label": "fail" if n else "pass", "observation": n} for c, n in notes.items())
    (logs / "logs.labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    document = cli_json("census", "logs", "--max-described", 0, cwd=logs)
    found = [(each["tag"], each["members"], each["share"]["rate"]) for each in document["buckets"]]
    assert found == [("sent-the-user-away", ["c1", "c3"], 0.5), ("ungrouped", ["c5"], 0.25)]
    assert "--provider local groups them" in document["notices"][-1]["message"]
