"""What a release wrote must open whole in every later one. Never regenerate `stored/`."""

import json
import re
import shutil
import time

import pytest

from llmobs_tui.engine.api import check_run, read_run, resume_run
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from tests.fakes.datadog.server import FakeDatadog
from tests.fakes.intake import Intake
from tests.support import REPOSITORY, cli, cli_json, git

STORED = REPOSITORY / "tests" / "stored"
# What differs between two resumes of one run, or is wording and so may improve.
NOT_THE_OUTCOME = {"sha", "best_sha", "time_start", "time_end", "reasoning", "warnings"}


@pytest.fixture
def run(tmp_path):
    copy = tmp_path / ".auto_experiment" / "runs" / "stored"
    return shutil.copytree(STORED / "version-1", copy)


def stored_json(name):
    return json.loads((STORED / name).read_text())


def point_at(server, *files):
    """The fakes that the release talked to had other ports."""
    for file in files:
        file.write_text(re.sub(r"http://127\.0\.0\.1:\d+", server.url, file.read_text()))


def holds(now, then):
    """Later versions may add keys, and nothing else."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == (pytest.approx(then) if isinstance(then, float) else then)


def test_the_log_still_gives_the_result_that_was_stored(run):
    assert holds(read_run(run), json.loads((run / "config.json").read_text()))
    assert check_run(run) == []


def test_what_people_added_is_all_there(run):
    view = RunView.load(RunFolder(run))
    entries = view.inbox.read()
    assert [note.text for note in entries.notes] == [
        "An invoice is a bill.",
        "A parcel is anything that we post.",
    ]
    assert [review.agrees for review in entries.reviews] == [True]
    assert view.census().buckets[0].tag == "renamed-by-a-person"
    assert (len(view.cases()), len(view.cases("test"))) == (11, 4)


def test_it_can_be_reported(run, tmp_path):
    assert "Inconclusive" in cli("report", run, "--format", "md", cwd=tmp_path).stdout


def test_its_outbox_can_still_be_sent(run, tmp_path):
    jobs = list(run.glob("outbox/jobs/*/job.json"))
    waiting = sum(json.loads(job.read_text())["rows"] for job in jobs)
    with Intake() as intake:
        point_at(intake, *jobs)
        assert cli_json("export", "retry", cwd=tmp_path)["sent"] == waiting
    assert len(intake.spans) + len(intake.evaluations) == waiting > 0


def test_a_reviewers_file_is_taken_in_whole(run, tmp_path):
    cli("note", "import", STORED / "version-1.review.json", cwd=tmp_path)
    view = RunView.load(RunFolder(run))
    entries, census = view.inbox.read(), view.census()
    assert [(note.text, note.replaces) for note in entries.notes[2:]] == [
        ("A crash is for engineering.", None),
        ("A crash of the app is for engineering.", 3),
    ]
    assert [(review.case, review.agrees) for review in entries.reviews[1:]] == [("t-1", False)]
    assert (census.buckets[0].tag, census.wrong_references) == ("renamed-by-a-reviewer", {"t-1"})


def test_a_run_stopped_in_mid_iteration_resumes_to_the_end_that_its_release_reached(tmp_path):
    git(tmp_path, "clone", "-qb", "main", STORED / "version-1-stopped/project.bundle", "desk")
    project, then = tmp_path / "desk", stored_json("version-1-stopped/end.json")
    git(project, "fetch", "origin", "refs/auto-experiment/*:refs/auto-experiment/*")
    folder = project / ".auto_experiment" / "runs" / then["branch"].rpartition("/")[2]
    shutil.copytree(STORED / "version-1-stopped/run", folder)
    stopped = read_run(folder)
    assert (stopped["status"], len(stopped["iteration_results"])) == ("stopped", 1)

    now = resume_run(folder)

    def outcome(result):
        parts = [*result["iteration_results"], result["final_result"]]
        return [{key: part[key] for key in part.keys() - NOT_THE_OUTCOME} for part in parts]

    assert now["status"] == "completed"
    assert holds(outcome(now), outcome(then))
    assert holds(now["spend"], then["spend"])  # so nothing was paid for twice
    assert now["iteration_results"][1]["sha"] == then["iteration_results"][1]["sha"]
    assert check_run(folder) == []


def test_an_export_that_was_half_delivered_sends_the_rest(tmp_path):
    outbox = tmp_path / ".auto_experiment" / "outbox"
    shutil.copytree(STORED / "version-1-export/outbox", outbox)
    with Intake() as intake:
        point_at(intake, *outbox.glob("jobs/*/job.json"))
        assert cli_json("export", "retry", cwd=tmp_path)["sent"] == 11
    arrived = {"spans": intake.spans, "evaluations": intake.evaluations}
    assert holds(arrived, stored_json("version-1-export/delivered.json"))


def test_reports_that_waited_through_an_outage_reach_their_experiment(tmp_path):
    folder = tmp_path / ".auto_experiment" / "runs" / "stored"
    shutil.copytree(STORED / "version-1-reports/run", folder)
    then = stored_json("version-1-reports/delivered.json")
    # Datadog takes no score that is older than a day.
    (score,), reports = then["metrics"], folder / "outbox/experiment/reports.json"
    was, score["timestamp_ms"] = score["timestamp_ms"], int(time.time() * 1000)
    field = '"timestamp_ms": {}'.format
    reports.write_text(reports.read_text().replace(field(was), field(score["timestamp_ms"])))
    with FakeDatadog() as datadog:
        point_at(datadog, folder / "events.jsonl")
        account = datadog.account
        account.experiments[read_run(folder)["dd_auto_experiment_id"]] = {"status": "running"}
        assert cli_json("export", "retry", cwd=tmp_path, env=datadog.env(tmp_path))["sent"] == 4
    assert holds({"metrics": account.metrics, "updates": account.updates}, then)
