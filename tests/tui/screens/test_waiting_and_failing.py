"""What each screen shows while it loads, when it has nothing, and when it cannot read."""

import threading
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from pathlib import Path

import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.jobs import planning, session
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli import report
from llmobs_tui.tui.screens import kinds
from llmobs_tui.tui.screens.app import LlmobsApp, OpeningScreen
from tests.projects import router_project
from tests.tui.screens.story import RUN_ID
from tests.tui.screens.user import home_app, improve, run_app, use


@pytest.fixture
def slow(monkeypatch):
    """`with slow(owner, name)`: calls of that function wait until the block ends."""

    @contextmanager
    def hold(owner, name):
        real, released = getattr(owner, name), threading.Event()

        def held(*arguments):
            released.wait(90)
            return real(*arguments)

        monkeypatch.setattr(owner, name, held)
        try:
            yield
        finally:
            released.set()

    return hold


def test_a_case_and_the_cases_while_they_are_read(story, looks, slow):
    async def steps(user):
        with slow(RunView, "cases"):
            await user.sees("12 of 25 inspected")
            await user.press("enter", "enter")
            await looks(user, "case", "Reading the cases…", without=["Evidence"])
            await user.press("escape", "3")
            await looks(user, "cases", "Reading the cases…", "looking…", without=["t-100"])
        await user.sees("Cases · baseline · 60", "t-100")

    use(run_app(story.with_census().view()), steps)


def test_cases_that_cannot_be_read(story, looks, monkeypatch):
    story.with_census().folder.data("val").write_text("{}\n")
    monkeypatch.chdir(story.folder.path.parent)

    async def steps(user):
        await user.sees("12 of 25 inspected")
        await user.press("enter", "enter")
        await looks(user, "case", "data.val.jsonl is damaged", without=["Reading"])
        await user.press("escape", "3")
        await looks(user, "cases", "data.val.jsonl is damaged", without=["Reading", "looking"])

    use(run_app(RunView.attach(RunFolder(Path(RUN_ID)))), steps)


def test_a_run_that_has_nothing_yet(story, looks):
    story.folder.data("val").write_text("")

    async def steps(user):
        await user.sees("This run has no census.")
        await user.press("3")
        await looks(user, "cases", "This run carries no cases.")
        await user.press("2")
        await looks(user, "iterations", "Not decided yet.", without=["Validation score", "Broke"])

    use(run_app(story.view()), steps)


def test_checks_while_they_run_and_when_they_cannot(story, looks, slow, monkeypatch):
    def refuse(path):
        raise InputError("config.json is too large.")

    async def steps(user):
        await user.sees("12 of 25 inspected")
        with slow(session, "check_run"):
            await user.press("5")
            await looks(user, "deriving", "Deriving every number again…", without=["error"])
        await user.sees("Checks ·", "error")
        monkeypatch.setattr(session, "check_run", refuse)
        await user.press("r")
        await looks(user, "refused", "cannot be checked.", "too large", without=["Checks ·"])

    use(run_app(story.with_census().view()), steps)


def test_a_plan_cannot_start_before_it_is_checked(tmp_path, looks, slow):
    async def steps(user):
        await improve(user)
        with slow(planning, "plan_run"):
            await user.press("ctrl+s", "enter")
            await looks(user, "checking", "Checking the config", without=["start"])
        await user.sees("Files that may change", "start")

    use(home_app(router_project(tmp_path / "desk")), steps)
    assert not (tmp_path / "desk" / ".auto_experiment").exists()


def test_audit_paints_before_it_reads(story, looks, slow):
    async def steps(user):
        await looks(user, "opening", RUN_ID, "Reading the run…", "q quit")
        waiting.close()
        await user.sees("12 of 25 inspected")
        await user.press("escape")
        await user.sees("12 of 25 inspected", without=["Reading"])

    load = partial(report.load_run, story.with_census().folder.path)
    with ExitStack() as waiting:
        waiting.enter_context(slow(kinds, "open_run"))
        use(LlmobsApp(lambda: OpeningScreen(RUN_ID, "Reading the run…", load)), steps)


def test_audit_of_what_is_no_run_ends_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(LlmobsApp, "run", partialmethod(LlmobsApp.run, headless=True))
    monkeypatch.setattr(report, "opens_screen", lambda headless, as_json: True)
    with pytest.raises(InputError, match="holds no run"):
        report.audit.main([str(tmp_path)], standalone_mode=False)
