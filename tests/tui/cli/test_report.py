import shutil

import pytest

from tests.engine.reports.audit.real_run import finished_run
from tests.projects import router_project
from tests.support import cli, cli_json


@pytest.fixture
def project(tmp_path, tmp_path_factory):
    shutil.copytree(finished_run(tmp_path_factory), tmp_path / ".auto_experiment/runs/first")
    return tmp_path


def test_the_default_is_markdown_of_the_newest_run(project):
    assert cli("report", cwd=project).stdout.startswith("## Improved: desk\n")


def test_the_format_follows_the_files_name(project):
    assert cli("report", "first", "-o", "run.html", cwd=project).stdout == ""
    assert (project / "run.html").read_text().startswith("<!doctype html>")
    assert cli_json("report", "-o", "run.csv", cwd=project) == {"format": "csv", "path": "run.csv"}
    assert (project / "run.csv").read_bytes().startswith(b"\xef\xbb\xbfiteration,sha,")


def test_bad_input_exits_2_and_leaves_the_output_file_alone(project):
    (project / "run.md").write_text("Mine.")
    assert "no run id" in cli("report", "second", "-o", "run.md", cwd=project, expect=2).stderr
    assert (project / "run.md").read_text() == "Mine."
    refusal = cli("report", "-o", "missing/run.csv", cwd=project, expect=2).stderr
    assert "cannot be written" in refusal


def test_the_runs_own_files_are_not_overwritten(tmp_path_factory):
    run = finished_run(tmp_path_factory)
    before = (run / "events.jsonl").read_bytes()
    done = cli("report", run, "-o", "events.jsonl", cwd=run, expect=2)
    assert "Name another file" in done.stderr
    assert (run / "events.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat.log.labels.jsonl", '{"id": "a", "label": "pass"}\n'),
        ("chat.jsonl", '{"messages": []}\n'),
        ("chat.txt", '[{"messages": []}]\n'),
        ("cases.csv", "input,expected_output\na,b\n"),
        ("app.py", "answer = str.upper\n"),
    ],
)
def test_no_labels_log_data_or_code_is_overwritten_even_through_a_link(project, name, text):
    (project / name).write_text(text)
    (project / "link.md").symlink_to(name)
    for output in (name, "link.md"):
        assert "Name another file" in cli("report", "-o", output, cwd=project, expect=2).stderr
    assert (project / name).read_text() == text


def test_a_file_that_the_config_names_is_not_overwritten(tmp_path):
    project = router_project(tmp_path / "desk")
    cli("eval", "--headless", cwd=project)
    before = (project / "rules.txt").read_text()
    assert "is an input" in cli("report", "-o", "rules.txt", cwd=project, expect=2).stderr
    assert (project / "rules.txt").read_text() == before


@pytest.mark.parametrize("name", ["run.md", "run.html", "run.csv"])
def test_an_earlier_report_is_replaced(project, name):
    for _ in range(2):
        assert f"Wrote {name}" in cli("report", "-o", name, cwd=project).stderr
