"""Keys that start a real driver on a run that is not going on."""

import subprocess
import threading

import pytest

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.jobs.prepare import create_run, plan_run
from llmobs_tui.engine.reports.audit.check import check_run
from llmobs_tui.engine.store.folder import RunFolder, list_runs
from llmobs_tui.engine.store.view import RunView
from tests.fakes.model_server import ModelServer, describe_mismatch, group_by_wanted
from tests.projects import configure, router_project, run_here, tickets
from tests.support import COMMAND
from tests.tui.screens.forked_driver import ForkedDriver, forked_driver  # noqa: F401
from tests.tui.screens.user import LARGE, run_app, use

pytestmark = pytest.mark.usefixtures("forked_driver")


def errors_in(folder):
    return [each.message for each in check_run(folder.path) if each.level == "error"]


def group_as_one(asked):
    bucket = {"tag": "all-one", "definition": "All alike.", "members": list(asked.descriptions)}
    return {"buckets": [bucket]}


class HeldGrouping:
    """A synthesizer that answers once `go_on` is set."""

    def __init__(self):
        self._asked, self.go_on = threading.Event(), threading.Event()

    def __call__(self, request):
        self._asked.set()
        self.go_on.wait(90)
        return group_by_wanted(request)

    def kill_when_asked(self, driver):
        was_asked = self._asked.wait(90)
        driver.kill()
        driver.wait()
        assert was_asked


def test_a_stopped_run_resumes_once_its_cause_is_fixed(tmp_path):
    project = router_project(tmp_path, cases=tickets(20), budget={"max_calls": 5})
    folder = create_run(plan_run(load_experiment(project)))

    async def steps(user):
        await user.sees("■ Stopped.", "R resume")
        (project / "experiment.toml").write_text("goal = ")
        await user.press("R")
        await user.sees("Cannot go on.", "experiment.toml", "R resume")
        configure(project)
        await user.press("R")
        await user.sees("✓ completed", "held-out", without=["Cannot go on.", "R resume"])

    use(run_app(RunView.attach(folder), drive=True), steps, LARGE)
    assert len(RunView.load(folder).state.kept) == 3
    assert not errors_in(folder)


@pytest.mark.parametrize(("keys", "iterations"), [("R", 1), ("Ty", 0)], ids=["resume", "finish"])
def test_a_killed_run_goes_on(tmp_path, keys, iterations):
    grouping = HeldGrouping()

    async def steps(user):
        await user.sees("▲ Interrupted.", "3 described, in no bucket")
        await user.press(*keys)
        await user.sees("✓ completed", without=["Interrupted."])

    with ModelServer(synthesizer=grouping) as server:
        settings = {"model": server.settings(), "census": {"max_described": 3}}
        project = router_project(tmp_path, cases=tickets(20), max_iterations=1, **settings)
        folder = create_run(plan_run(load_experiment(project)))
        grouping.kill_when_asked(ForkedDriver(folder, "run"))
        grouping.go_on.set()
        use(run_app(RunView.attach(folder)), steps, LARGE)
    assert RunView.load(folder).state.final.iterations_run == iterations
    assert not errors_in(folder)


def test_the_census_of_a_finished_run_is_described_and_grouped_again(tmp_path):
    async def steps(user):
        session = user.app.screen.session

        async def served(*keys):
            await user.press(*keys)
            await user.until(lambda: not session.is_busy and not session.has_census_work)

        await user.sees("✓ completed", "3 of 9 inspected")
        described = len(server.asked("describer"))
        await served("d")
        await user.sees("6 of 9 inspected")
        assert len(server.asked("describer")) == described + 3

        server.answers["describer"] = lambda asked: f"Looked again. {describe_mismatch(asked)}"
        await served("D")
        await user.sees("Looked again.")

        described = len(server.asked("describer"))
        server.answers["synthesizer"] = group_as_one
        await served("ctrl+r", "y")
        await user.sees("all-one · 6 of 6 inspected", "✓ completed")
        assert len(server.asked("describer")) == described

        (project / "experiment.toml").write_text("goal = ")
        await user.press("ctrl+r", "y")
        await user.sees("The census was not updated.", "Take the change")

    with ModelServer() as server:
        settings = {"model": server.settings(), "census": {"max_described": 3}}
        project = router_project(tmp_path, cases=tickets(20), max_iterations=1, **settings)
        run_here(project)
        (folder,) = list_runs(project)
        use(run_app(RunView.attach(folder)), steps, LARGE)
    assert "all-one" in (folder.path / "census.json").read_text()
    assert not errors_in(folder)


def test_describing_more_finishes_the_census_of_a_results_file(tmp_path):
    grouping = HeldGrouping()

    async def steps(user):
        await user.sees("Interrupted.", "2 of 4 inspected")
        await user.press("d")
        await user.until(lambda: len(server.asked("synthesizer")) > 1)
        await user.sees("grouping", without=["Interrupted.", "stopped"])
        grouping.go_on.set()
        await user.sees("✓ completed", "4 of 4 inspected")

    (tmp_path / "r.csv").write_text(
        "input,expected,output\n" + "".join(f"{q},a,b\n" for q in "wxyz")
    )
    with ModelServer(synthesizer=grouping) as server:
        model = ["--model", "fake", "--base-url", server.url, "--max-described", "2"]
        command = [*COMMAND, "census", "r.csv", *model, "-o", "out"]
        grouping.kill_when_asked(subprocess.Popen(command, cwd=tmp_path))
        use(run_app(RunView.attach(RunFolder(tmp_path / "out"))), steps, LARGE)


def test_census_work_leaves_a_stopped_run_stopped(tmp_path):
    go_on = threading.Event()

    def describe_later(asked):
        go_on.wait(90)
        return describe_mismatch(asked)

    async def steps(user):
        await user.sees("Your turn.", "3 of 12 inspected")
        await user.press("S", "y")
        await user.sees("■ Stopped.", "R resume")
        server.answers["describer"] = describe_later
        await user.press("d")
        await user.until(lambda: len(server.asked("describer")) > 3)
        await user.sees("■ stopped", "is waiting", "unfinished", without=["under way", "R resume"])
        await user.press("q")
        await user.sees("Stop the census work and leave?")
        await user.press("n")
        go_on.set()
        await user.sees("6 of 12 inspected", "■ Stopped.", "R resume")

    with ModelServer() as server:
        settings = {"model": server.settings(), "census": {"max_described": 3}}
        project = router_project(
            tmp_path, cases=tickets(20), proposer={"kind": "human"}, **settings
        )
        folder = create_run(plan_run(load_experiment(project)))
        use(run_app(RunView.attach(folder), drive=True), steps, LARGE)
    assert not errors_in(folder)
