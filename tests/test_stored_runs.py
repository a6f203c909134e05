"""What a release wrote must open whole in every later one. Never regenerate `stored/`."""

import json
import re
import shutil

import pytest

from llmobs_tui.engine.api import check_run, read_run
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from tests.fakes.intake import Intake
from tests.support import REPOSITORY, cli, cli_json


@pytest.fixture
def run(tmp_path):
    copy = tmp_path / ".auto_experiment" / "runs" / "stored"
    return shutil.copytree(REPOSITORY / "tests" / "stored" / "version-1", copy)


def holds(now, then):
    """Later versions may add keys, and nothing else."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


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
        for job in jobs:
            job.write_text(re.sub(r"http://127\.0\.0\.1:\d+", intake.url, job.read_text()))
        assert cli_json("export", "retry", cwd=tmp_path)["sent"] == waiting
    assert len(intake.spans) + len(intake.evaluations) == waiting > 0
