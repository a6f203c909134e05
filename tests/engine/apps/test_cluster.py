import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.core.errors import RunStopped
from tests.engine.apps.rig import ask, is_gone, project, running
from tests.engine.apps.test_observing import observed, questions
from tests.engine.apps.test_sessions import AGENT, chats, talk
from tests.projects import decisions, router_project, run_here, tickets
from tests.support import wait_until, write_files

pytest.importorskip("distributed")

APP = """
    import os, time
    def run(n):
        if n == 5: raise ValueError("five")
        if n == 7: os._exit(1)
        time.sleep(0.05)
        output = [n, open("rules").read(), open("index/a").read(), os.environ["REGION"]]
        return {"output": output, "trace": [os.environ.get("MACHINE"), os.getcwd(), os.getpid()]}
"""


class LoopbackCluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        file = folder / "scheduler.json"
        self._start("scheduler", "scheduler", "--port", "0", "--scheduler-file", file)
        wait_until(lambda: file.exists() and file.read_text().endswith("}"), 60)
        self.address = json.loads(file.read_text())["address"]

    def add_workers(self, *names):
        for name in names:
            self._start(name, "worker", self.address, "--no-nanny", "--nthreads", "4")
        for name in names:
            wait_until(lambda name=name: "Registered to" in (self.folder / name).read_text(), 60)

    def _start(self, name, role, *options):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        with (self.folder / name).open("w") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", f"distributed.cli.dask_{role}", *options, *local],
                cwd=self.folder,
                env=os.environ | {"MACHINE": name, "DASK_TEMPORARY_DIRECTORY": str(self.folder)},
                stderr=log,
            )


@contextmanager
def loopback_cluster(folder):
    cluster = LoopbackCluster(folder)
    try:
        cluster.add_workers("north", "south")
        yield cluster
    finally:
        for process in cluster.processes.values():
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with loopback_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def cluster(shared_cluster):
    """With any worker that an earlier test killed."""
    ended = [name for name, each in shared_cluster.processes.items() if each.poll() is not None]
    shared_cluster.add_workers(*ended)
    return shared_cluster


@pytest.fixture
def desk(tmp_path):
    root = project(tmp_path, APP, **{".gitignore": "index/\n.env\n", "draft": "old"})
    write_files(root, {"index/a": "vectors", ".env": "REGION=eu"})
    app = {"returns": "record", "link": ["index"], "setup": ["cp", "draft", "rules"]}
    return root, {"app": app, "env_file": ".env", "candidate": {"draft": "new"}}


def test_results_equal_the_local_ones_and_nothing_is_left_on_the_workers(cluster, desk):
    root, settings = desk
    local = ask(root, range(24), **settings)
    remote = ask(root, range(24), **settings, cluster={"scheduler": cluster.address})
    assert remote.outputs[0] == [0, "new", "vectors", "eu"]
    assert (remote.outputs, remote.errors) == (local.outputs, local.errors)
    machines, folders, pids = zip(*(a.trace for a in remote.answers if a.trace), strict=True)
    assert set(machines) == {"north", "south"}
    assert all(f.startswith(str(cluster.folder)) and not os.path.exists(f) for f in folders)
    assert all(map(is_gone, pids))


def test_a_whole_run_scores_each_version_there(cluster, tmp_path):
    settings = {"max_iterations": 1, "cluster": {"scheduler": cluster.address}}
    result = run_here(router_project(tmp_path, cases=tickets(20), **settings))
    assert [decision for decision, _ in decisions(result)] == ["baseline", "kept"]
    assert [row["after_score"] for row in result["iteration_results"]] == [4 / 16, 7 / 16]
    assert result["final_result"]["held_out"]["delta"] == 1 / 4


def test_an_app_that_does_not_start_there_says_why(cluster, tmp_path):
    with pytest.raises(AppUnusable, match=r"worker tcp://127.*No module named 'absent'"):
        ask(project(tmp_path, "import absent"), [], cluster={"scheduler": cluster.address})


def test_a_killed_worker_changes_no_result_and_its_calls_are_counted_again(cluster, desk):
    root, settings = desk
    settings["app"]["retries"] = 0
    cases = range(10, 40)

    async def run():
        async with running(root, **settings, cluster={"scheduler": cluster.address}) as (
            app,
            state,
        ):
            calls = [asyncio.create_task(app.answer(n)) for n in cases]
            for call in asyncio.as_completed(calls):
                if (trace := (await call).trace)[0] == "south":
                    cluster.processes["south"].kill()
                    break
            return await asyncio.gather(*calls), state.calls, trace[2]

    answers, calls, pid = asyncio.run(run())
    assert [answer.output for answer in answers] == [[n, "new", "vectors", "eu"] for n in cases]
    assert calls > len(cases)
    wait_until(lambda: is_gone(pid))


def test_an_unreachable_scheduler_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("llmobs_tui.engine.apps.cluster.CONNECT_LIMIT_S", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(RunStopped, match="cannot connect"):
            ask(project(tmp_path, "run = str"), [], cluster={"scheduler": address})


@pytest.mark.parametrize("app", [{}, {"thread_safe": False}])
def test_a_sessions_turns_reach_one_process_there_too(cluster, tmp_path, app):
    settings = {"app": app, "concurrency": 2, "cluster": {"scheduler": cluster.address}}
    conversations = chats() * 2  # more than the workers have threads
    root = project(tmp_path, AGENT)
    *answers, failed = talk(root, [*conversations, ["hi", "crash always"]], **settings)
    assert answers == conversations
    assert "exited with status 1" in failed


def test_a_functions_model_calls_are_counted_there_and_pass_the_cap_by_one_case_at_most(
    tmp_path, cluster
):
    settings = {"cluster": {"scheduler": cluster.address}, "budget": {"max_usd": 0.001}}
    source = "def run(text): return [ask(text) for _ in range(1 + len(text) // 14 * 5)]"
    run, provider = observed(tmp_path, source, questions(40), **settings)
    assert "budget is reached" in run.result["status_reason"]
    assert run.view.state.usd == pytest.approx(provider.usd) and provider.usd < 0.0013
