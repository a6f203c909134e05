"""The list of runs, and the way to a new one."""

import os
import sys
import tomllib
from contextlib import nullcontext

import pytest

from llmobs_tui.engine.core.config.template import render_config
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.jobs import form
from llmobs_tui.engine.jobs.planning import make_plan
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import list_runs
from llmobs_tui.engine.store.published import publish
from llmobs_tui.engine.store.view import RunView
from tests.fakes.datadog.account import PROJECT_ID
from tests.fakes.datadog.server import FakeDatadog
from tests.fakes.model_server import ModelServer
from tests.projects import router_project, tickets
from tests.support import cli
from tests.tui.screens.forked_driver import forked_driver  # noqa: F401
from tests.tui.screens.story import EDIT, NOW, RUN_ID, SECRET, Story
from tests.tui.screens.story import tickets as story_tickets
from tests.tui.screens.user import LARGE, home_app, improve, run_app, use

pytestmark = pytest.mark.usefixtures("forked_driver")
UNREADABLE = "20260104-080000-0000"
CENSUS = {"kind": "census", "mode": "read", "name": "results.csv", "goal": "", "branch": None}


def three_runs(folder):
    publish(RunView.load(Story(folder).concluded().folder))
    (log := Story(folder, run_id=UNREADABLE).folder.events).write_text("{\n")
    os.utime(log, (0, 0))  # a log that does not say when it began is dated by its file
    return Story(folder, run_id="20260106-100000-cd34").with_census()


def fill(user, **answers):
    for name, text in answers.items():
        user.app.screen.query_one(f"#{name}").value = text


def test_runs_are_listed_and_opened(tmp_path, looks):
    three_runs(tmp_path / "desk")

    async def steps(user):
        await looks(user, "runs", "▲ interrupted", "✓ improved +0.225", "✗ unreadable")
        await user.press("G", "enter")
        await user.sees("damaged")
        user.app.clear_notifications()
        await user.press("k", "enter")
        await user.sees("Improved.")
        await user.press("escape")
        await user.sees("Runs · 3")

    use(home_app(tmp_path / "desk"), steps)


def test_scores_of_two_judges_are_not_listed_as_a_gain(looks, tmp_path):
    publish(RunView.load(Story(tmp_path / "desk").with_a_kinder_judge().folder))

    async def steps(user):
        await looks(user, "runs", "↻ 0.867", "the baseline does not compare", without=["0.583"])

    use(home_app(tmp_path / "desk"), steps)


def test_a_run_that_goes_on_elsewhere_is_attached_to(tmp_path):
    with three_runs(tmp_path).folder.driving():
        use(home_app(tmp_path), lambda user: user.sees("12 of 25 inspected", "P pause"))


def test_without_a_terminal_runs_are_listed_as_text(tmp_path):
    assert "No runs here yet" in cli(cwd=tmp_path).stderr
    three_runs(tmp_path)
    lines = [line.split() for line in cli(cwd=tmp_path).stdout.splitlines()]
    assert [line[1] for line in lines] == ["interrupted", "completed", "unreadable"]
    assert lines[1] == [RUN_ID, "completed", "improved", "support-router"]


def a_census(folder):
    story = Story(folder, run_id="20260107-110000-ef56", subfolder="censuses", **CENSUS)
    return story.tell(ev.StatusChanged(time=NOW, status="running"))


def test_a_census_is_listed_by_its_kind_and_its_own_status(tmp_path):
    census = a_census(tmp_path)

    async def steps(user):
        await user.sees("▲ interrupted census results.csv")
        census.ended("completed").tell(ev.RequestHandled(number=1))
        with census.folder.events.open("a") as log:
            log.write('{"type":"status","time":"","status":"runn')
        await user.sees("✓ completed census results.csv", without=["interrupted"])

    use(home_app(tmp_path), steps)


def test_the_list_is_filtered_by_any_words(tmp_path, looks):
    three_runs(tmp_path / "desk")
    a_census(tmp_path / "desk").ended("completed")

    async def steps(user):
        await user.sees("Runs · 4")
        await user.press("slash")
        await user.type("IMPROVED router")
        await looks(user, "filtered", "Runs · 1 of 4", RUN_ID, without=["census", "cd34"])
        await user.type(" nonsense")
        await user.sees("0 of 4", "No run matches.")
        await user.press("escape", "slash", *"census", "enter")
        await user.sees("1 of 4", "▸20260107-110000-ef56")
        await user.press("escape")
        await user.sees("Runs · 4")

    use(home_app(tmp_path / "desk"), steps)


def test_two_runs_are_compared_case_by_case(tmp_path, looks):
    Story(tmp_path / "desk").with_census()
    Story(tmp_path / "desk", run_id="20260106-100000-cd34").concluded()

    async def steps(user):
        await user.sees("Runs · 2")
        await user.press("G", "c")
        await user.sees("◆ 20260105", "c on another run")
        await user.press("g", "c")
        facts = ("2 broken, 11 fixed", "+0.161, better", "no verdict", "t-103 How do I change PIN")
        await looks(user, "compared", *facts, without=[SECRET])
        await user.press("escape")
        await user.sees("Runs · 3", "0.583 → 0.737", without=["◆ 20260105"])

    use(home_app(tmp_path / "desk"), steps)


def test_the_older_is_the_baseline_whichever_is_marked_first(tmp_path):
    Story(tmp_path).with_census()
    Story(tmp_path, run_id="20260106-100000-cd34").concluded()

    async def steps(user):
        await user.press("c", "j", "c")
        await user.sees(f"{RUN_ID} 20260106-100000-cd34", "Difference by case: +0.161")

    use(home_app(tmp_path), steps, LARGE)


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"evaluators": "1 if polite."}, "scored in different ways"),
        ({"val": story_tickets("t", 60, " Thanks.")}, "no case in common"),
    ],
)
def test_scores_that_do_not_compare_are_not_paired(tmp_path, other, why):
    Story(tmp_path).with_census()
    Story(tmp_path, run_id="20260106-100000-cd34", **other).with_census()

    async def steps(user):
        await user.press("c", "j", "c")
        await user.sees(why, "Runs · 2", without=["95% interval"])

    use(home_app(tmp_path), steps, LARGE)


def test_a_run_is_deleted_after_asking_and_never_while_it_goes_on(tmp_path, looks):
    newest = three_runs(tmp_path / "desk").folder

    async def steps(user):
        await user.sees("Runs · 3")
        await user.press("D")
        await looks(user, "asked", "Delete this run?", "git branch -D auto-experiment/20260106")
        with newest.driving():
            await user.press("y")
            await user.sees("This run is going on.")
            user.app.clear_notifications()
            await user.sees("Runs · 3", without=["is going on"])
            await user.press("D")
            await user.sees("This run is going on.", without=["Delete this run?"])
        await user.press("D", "n")
        assert newest.events.exists()
        await user.press("D", "y")
        await user.sees("Runs · 2", "Deleted")

    use(home_app(tmp_path / "desk"), steps)
    assert [run.path.name for run in list_runs(tmp_path / "desk")] == [RUN_ID, UNREADABLE]
    assert not newest.path.exists()


def test_the_form_leads_to_a_plan_and_writes_nothing_before(tmp_path, looks):
    (project := tmp_path / "desk").mkdir()
    (router_project(project) / "experiment.toml").unlink()

    async def steps(user):
        await improve(user)
        await user.sees("billing")
        await user.press("ctrl+s")
        await looks(user, "form", "Goal is needed.", "cases.jsonl", "Please check my invoice")
        await user.type("Route tickets.")
        await user.press("enter", "ctrl+o")
        await user.sees("propose.py")
        await user.press("end")
        await looks(user, "picker", "router.py")
        await user.press("enter")
        await user.sees("Files rules.txt")
        fill(user, app="router", model="fake", base_url="http://127.0.0.1:9/v1")
        await user.press("ctrl+s")
        await looks(user, "refused", "This cannot start.", "callable")
        assert user.next_step == "esc back"
        await user.press("escape")
        fill(user, app="router:route")
        await user.press("ctrl+s")
        await looks(user, "plan", "validation 77", "held out 23", "rules.txt", without=["= false"])
        assert user.next_step == "⏎ start"
        assert not (project / "experiment.toml").exists()
        await user.press("w")
        await user.sees("Wrote experiment.toml.")
        user.app.clear_notifications()
        await user.press("escape", "escape", "y", "escape")
        await looks(user, "no runs", "No runs here yet.")

    use(home_app(project), steps)
    written = tomllib.loads((project / "experiment.toml").read_text())
    assert (written["goal"], written["files_to_optimize"]) == ("Route tickets.", ["rules.txt"])
    assert '"exact"' in written["evaluators"]
    assert not list_runs(project)


def test_the_form_creates_a_datadog_experiment(tmp_path, monkeypatch):
    project = router_project(tmp_path / "desk", cases=tickets(20))
    (project / "experiment.toml").unlink()

    def aimed_at_the_fake(values, **options):
        return render_config(
            values | {"datadog": values["datadog"] | datadog.settings()}, **options
        )

    async def steps(user):
        await improve(user)
        await user.sees("billing")
        fill(user, goal="Route.", evaluators="1 if equal.", files="rules.txt", app="router:route")
        fill(user, model="fake", base_url=models.url, iterations="1", experiment="routing")
        await user.press("ctrl+s")
        await user.sees("Project id is needed.")
        await user.type(PROJECT_ID)
        await user.press("ctrl+s")
        await user.sees("Creates the experiment routing.")
        assert not datadog.account.experiments
        await user.press("enter")
        await user.sees("✓ completed", "Exports")
        await user.until(lambda: not user.app.screen.session.is_busy)

    monkeypatch.setattr(form, "render_config", aimed_at_the_fake)
    with FakeDatadog() as datadog, ModelServer(proposer=EDIT) as models, monkeypatch.context() as m:
        for name, value in datadog.env(tmp_path).items():
            m.setenv(name, value)
        use(home_app(project), steps, LARGE)
    (experiment,) = datadog.account.experiments.values()
    assert (experiment["name"], experiment["status"]) == ("routing", "completed")
    assert [tags["iteration"] for tags in datadog.account.tags()] == ["0", "1"]
    with pytest.raises(InputError, match="DD_API_KEY"):
        make_plan(project / "experiment.toml", None, searches=True)


def test_a_person_proposes_and_later_finishes_the_run(tmp_path, monkeypatch):
    project = router_project(tmp_path, cases=tickets(20), proposer={"kind": "human"})
    plan = make_plan(project / "experiment.toml", None, searches=True)
    assert plan.proposals.endswith("each made by you.")
    monkeypatch.delenv("VISUAL", raising=False)
    script = "import sys; open(max(sys.argv[1:]), 'a').write('parcel shipping')"
    monkeypatch.setenv("EDITOR", f'{sys.executable} -c "{script}"')

    async def steps(user):
        # A headless app has no terminal to hand over.
        monkeypatch.setattr(user.app, "suspend", nullcontext)
        await user.sees("Your turn.", "e edit")
        await user.press("e")
        await user.sees("Your change")
        await user.type("Route parcels")
        await user.press("enter")
        await user.sees("iteration 2 of 2", "Your turn.", "kept")
        await user.press("q")
        await user.sees("Stop the run and leave?")
        await user.press("y")
        await user.until(lambda: user.app.return_code == 0)

    use(run_app(plan.create().view, drive=True), steps)
    view = RunView.load(list_runs(project)[0])
    assert (view.state.status, view.is_live) == ("stopped", False)
    assert (view.state.rows[1].decision, view.state.rows[1].change) == ("kept", "Route parcels")

    async def finish(user):
        await user.sees("■ stopped")
        await user.press("enter")
        await user.sees("T finish")
        await user.press("T", "y")
        await user.sees("✓ completed", "held-out")

    use(home_app(project), finish)
