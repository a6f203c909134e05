"""A new job is one class and its command. Everything else serves it as it is."""

import json
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.jobs.job import Brief, Job, drive
from llmobs_tui.engine.jobs.stored import summarize_runs
from llmobs_tui.engine.reports import document as doc
from llmobs_tui.engine.store.events import RunCreated
from llmobs_tui.engine.store.folder import new_folder
from llmobs_tui.engine.store.journal import begin_log, write_cases
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.follow import run_and_show
from llmobs_tui.tui.cli.main import cli
from llmobs_tui.tui.cli.output import output_options
from tests.support import empty_run
from tests.tui.screens.user import home_app, use


class SpellingJob(Job):
    kind = "spelling"
    noun = "spelling check"

    async def run(self, driver):
        journal = driver.journal
        for case in journal.view.cases().values():
            if case.id not in journal.state.notices:
                if Path(f"{case.input}.lock").exists():
                    raise RunStopped(f"{case.input} is locked.")
                journal.notice(case.id, f"Checked {case.input}.", "info")

    def summary(self, view):
        return doc.Document([doc.Verdict("Checked", f"{len(view.state.notices)} words are fine.")])

    def brief(self, folder):
        return Brief(f"{len(RunView.load(folder).state.notices)} words", passed=True)


@click.command()
@click.argument("words", nargs=-1)
@output_options
def spell(words, headless, as_json):
    folder = new_folder(Path.cwd(), "spellings")
    write_cases(folder, "val", [Case(word, word) for word in words])
    created = {"id": folder.path.name, "time": "2026-01-05T09:00:00Z", "name": "words"}
    begin_log(folder, RunCreated(kind="spelling", mode="read", val_count=len(words), **created))
    return run_and_show(folder, headless=headless, as_json=as_json)


def call(command, *arguments):
    return CliRunner().invoke(command, arguments, standalone_mode=False, catch_exceptions=False)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_new_job_is_driven_listed_resumed_and_reported():
    Path("two.lock").touch()
    stopped = call(spell, "one", "two", "three")
    (run,) = summarize_runs(Path.cwd())
    assert (stopped.return_value, run.status, run.noun) == (1, "stopped", "spelling check")
    assert "1 words are fine." in stopped.stdout
    assert stopped.stderr.endswith(f"two is locked.\nGo on with: llmobs-tui resume {run.id}\n")

    Path("two.lock").unlink()
    resumed = call(cli, "resume", "--json")
    assert (resumed.return_value, json.loads(resumed.stdout)["status"]) == (0, "completed")
    assert run.folder.events.read_text().count("Checked one.") == 1
    assert "(spelling check, 3 words, passed)" in call(cli).stdout

    for name in ("report.md", "report.html"):
        call(cli, "report", "-o", name)
        assert "3 words are fine." in Path(name).read_text()
    with pytest.raises(InputError, match="is a spelling check, and has no change to apply"):
        call(cli, "apply", run.id)


def test_a_new_job_opens_from_the_home_screen(tmp_path):
    call(spell, "one", "two")

    async def steps(user):
        await user.sees("spelling check 2 words ✓ passed")
        await user.press("enter")
        await user.sees("✓ completed", "Overview", without=["Iterations"])
        await user.press("2", "3")
        await user.sees("Checked two.")

    use(home_app(tmp_path), steps)


def test_a_kind_from_a_newer_version_is_named_and_left_alone(tmp_path):
    folder = empty_run(tmp_path, kind="telepathy")
    log = folder.events.read_bytes()
    with pytest.raises(InputError, match='no job of the kind "telepathy"'):
        drive(folder)
    (run,) = summarize_runs(tmp_path)
    assert (run.status, folder.events.read_bytes()) == ("unreadable", log)
    assert "telepathy" in run.reason
