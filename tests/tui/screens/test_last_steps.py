"""Taking the winner, writing the report, and what the terminal says on leaving."""

import pytest

from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.view import RunView
from llmobs_tui.tui.cli.follow import show_outcome
from llmobs_tui.tui.screens.iterations import TrialsPage
from tests.projects import router_project, run_here, tickets, view_of
from tests.support import git
from tests.tui.screens.story import BETTER_FAILS, RUN_ID
from tests.tui.screens.user import LARGE, run_app, use


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = router_project(tmp_path_factory.mktemp("desk"), cases=tickets(20), max_iterations=1)
    return project, run_here(project)


@pytest.fixture
def project(finished, monkeypatch):
    monkeypatch.chdir(finished[0])
    return finished[0]


@pytest.fixture
def view(finished):
    return view_of(finished[1])


def test_the_winner_is_applied_after_its_diff_is_shown(project, view):
    rules = project / "rules.txt"
    before, won = rules.read_text(), git(project, "show", f"{view.state.final.best_sha}:rules.txt")

    async def steps(user):
        await user.sees("Take the change with A")
        assert user.next_step == "W report"  # the verdict is inconclusive
        await user.press("A")
        await user.sees("Apply this change?", "rules.txt", f"+ {won.splitlines()[-1]}")
        await user.press("n")
        await user.sees("Census", without=["Apply this change?"])
        assert rules.read_text() == before
        await user.press("A", "y")
        await user.sees("Applied to 1 file: rules.txt", "was applied to", without=["Take the"])
        await user.press("A", "y")
        await user.sees("already applied")
        user.app.clear_notifications()
        await user.press("4", "tab", "z")
        await user.sees("Scored by exact")

    use(run_app(view), steps)
    assert rules.read_text().strip() == won != before.strip()


def test_a_run_with_no_search_table_has_its_trials_page(view):
    async def steps(user):
        await user.sees("✓ completed", "6 Trials")
        await user.press("6")
        await user.until(lambda: user.app.screen.query(TrialsPage))

    use(run_app(view), steps, LARGE)


def test_a_run_without_a_verdict_offers_nothing_to_apply(story):
    async def steps(user):
        await user.sees("Interrupted.")
        assert "A" not in user.app.screen.active_bindings

    use(run_app(story.with_iterations().view()), steps)


def test_a_key_writes_the_report_and_asks_before_replacing_a_file(project, view):
    (mine := project / "mine.md").write_text("Mine.")

    async def write(user, name):
        await user.press("W")
        await user.type(name)
        await user.press("enter")

    async def steps(user):
        await user.sees("✓ completed")
        await user.press("W", "enter")
        await user.sees("Wrote report-")
        await write(user, "mine.md")
        await user.sees("Replace the file?")
        await user.press("n")
        assert mine.read_text() == "Mine."
        await write(user, "missing/report.md")
        await user.sees("cannot be written")
        await write(user, "mine.md")
        await user.press("y")
        await user.sees("Wrote mine.md")

    use(run_app(view), steps, LARGE)
    assert (project / f"report-{view.path.name}.html").read_text().startswith("<!doctype html>")
    assert mine.read_text().startswith("## ")


def test_failures_of_an_earlier_version_are_not_called_left(story, capsys):
    story.with_census().decide(1, story.evaluate(1, BETTER_FAILS), "kept", "significant", 1)
    show_outcome(RunView.load(story.folder), as_json=False)
    said = capsys.readouterr().out
    assert "Failures before iteration 1 was kept (12 of 25 inspected)" in said
    assert "Failures left" not in said and RUN_ID in said

    story.tell(ev.CensusOpened(iteration=1, evaluation=2, rep=1, failing=sorted(BETTER_FAILS)))
    show_outcome(RunView.load(story.folder), as_json=False)
    assert "Failures left (7 of 15 inspected): two-requests-in-one 4" in capsys.readouterr().out
