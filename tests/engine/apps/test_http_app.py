"""An app behind HTTP, through real servers on loopback."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from llmobs_tui.engine.apps import http_app
from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.apps.process import Site
from llmobs_tui.engine.apps.start import check_app, start_app
from llmobs_tui.engine.core.config.loading import parse_experiment
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.models import calling
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.store.journal import Journal
from tests.engine.apps.project import experiment_in, files_under
from tests.engine.apps.rig import ask, is_gone, project
from tests.projects import decisions, router_project, router_settings, run_here, tickets, toml
from tests.support import cli, cli_json, empty_run, wait_until, write_files

URL = "http://127.0.0.1:$PORT/chat"
SERVED = {"url": URL, "serve": ["python", "app.py"]}
KEY = "not-a-real-key-0123456789"
# Does what each input says. `once` holds for the first such request.
SERVER = """
import http.server, json, os, subprocess, sys, threading, time

seen, stuck = set(), threading.Lock()

class Handler(http.server.BaseHTTPRequestHandler):
    def parse_request(self):
        with stuck:
            return super().parse_request()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        order = body.get("input") if isinstance(body.get("input"), dict) else {}
        if order.get("once") in seen:
            order = {}
        seen.add(order.get("once", 0))
        if order.get("crash"):
            os._exit(3)
        if order.get("hang"):
            stuck.acquire()
        time.sleep(order.get("sleep", 0))
        output = {"body": body, "pids": [os.getpid()], "key": self.headers["authorization"]}
        if order.get("child"):
            output["pids"].append(subprocess.Popen(["sleep", "60"]).pid)
        self.send_response(order.get("status", 200))
        self.send_header("content-type", "application/json")
        self.send_header("retry-after", order.get("wait", 0))
        self.end_headers()
        self.wfile.write(json.dumps({"output": output, "cost_usd": 0.25}).encode())

server = http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(calling, "wait_after", lambda error, failures: error.retry_after or 0)
    monkeypatch.setattr(http_app, "_HEALTH_CHECK_S", 0.3)
    monkeypatch.setattr(http_app, "_LAST_OUTPUT_S", 0.1)


@pytest.fixture
def root(tmp_path):
    return project(tmp_path, SERVER)


@contextmanager
def already_running(root):
    command = [sys.executable, "app.py"]
    with subprocess.Popen(command, cwd=root, env={"PORT": "0"}, stdout=subprocess.PIPE) as process:
        try:
            yield {"url": f"http://127.0.0.1:{int(process.stdout.readline())}/chat"}
        finally:
            process.kill()


def test_a_version_is_served_metered_and_ended_with_its_children(root):
    outcome = ask(root, [{"child": True}, "¿$PORT?"], app=SERVED)
    assert outcome.outputs[1]["body"] == {"input": "¿$PORT?"}
    assert (outcome.state.calls, outcome.state.usd) == (2, 0.5)
    wait_until(lambda: all(map(is_gone, outcome.outputs[0]["pids"])), seconds=5)


def test_transient_errors_are_retried_and_a_rate_limit_uses_no_retry(root):
    orders = [{"status": 503, "once": 1}, {"status": 500}, {"status": 422}, {"status": 404}]
    outcome = ask(root, orders, app=SERVED)
    assert list(outcome.errors) == [1, 2, 3] and outcome.state.calls == 2 + 2 + 1 + 1
    assert "answered 500" in outcome.errors[1] and "Tried 2 times" in outcome.errors[1]
    outcome = ask(root, [{"status": 429, "once": 1}], app=SERVED | {"retries": 0})
    assert (outcome.errors, outcome.state.calls) == ({}, 2)


@pytest.mark.parametrize(
    ("order", "said"),
    [
        ({"crash": True}, "exited with status 3"),
        ({"hang": True, "sleep": 60}, "stopped answering"),
    ],
)
def test_a_crash_or_a_hang_costs_only_its_own_case(root, order, said):
    limits = {"retries": 0, "timeout_s": 0.4, "setup_timeout_s": 60}
    outcome = ask(root, [{"sleep": 0.1}, order, "a", "b"], app=SERVED | limits)
    assert list(outcome.errors) == [1] and said in outcome.errors[1]


def test_a_slow_call_times_out_and_the_server_stays(root):
    limits = {"retries": 0, "timeout_s": 0.3, "setup_timeout_s": 60}
    outcome = ask(root, ["a", {"sleep": 60}, "b"], in_turn=True, app=SERVED | limits)
    assert list(outcome.errors) == [1] and "within 0.3 s" in outcome.errors[1]
    assert outcome.outputs[0]["pids"] == outcome.outputs[2]["pids"]


@pytest.mark.parametrize(
    ("source", "limit", "said"),
    [
        ("import absent", 60, "status 1 before it listened.*No module named 'absent'"),
        ("import time; time.sleep(60)", 0.2, r"did not listen on its port within 0\.2 s"),
    ],
)
def test_a_server_that_does_not_start(tmp_path, source, limit, said):
    with pytest.raises(AppUnusable, match=f"(?s){said}"):
        ask(project(tmp_path, source), ["a"], app=SERVED | {"setup_timeout_s": limit})


def test_a_running_server_that_refuses_everything_stops_the_run(root):
    with already_running(root) as app:
        for order, said in [
            ({"status": 401}, "401.*api_key_env"),
            ({"status": 404}, "404.*Check `url`"),
            ({"status": 429, "wait": 3600}, "3,600 seconds"),
        ]:
            with pytest.raises(RunStopped, match=said):
                ask(root, [order], app=app)
        assert list(ask(root, ["a", {"status": 404}], in_turn=True, app=app).errors) == [1]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/chat"
        with pytest.raises(RunStopped, match=f"Cannot connect to {url}"):
            ask(root, ["a"], app={"url": url})


def test_a_key_is_sent_and_never_shown(root, monkeypatch):
    app = SERVED | {"api_key_env": "DESK_LOGIN", "body": {"input": "$input", "n": "$input.n"}}
    with pytest.raises(InputError, match="needs DESK_LOGIN"):
        check_app(experiment_in(root, app=app))
    monkeypatch.setenv("DESK_LOGIN", KEY)
    outcome = ask(root, [{"n": 1}, {"n": 1, "status": 400}, {}], app=app)
    assert outcome.outputs[0]["key"] == f"Bearer {KEY}"
    assert "Bearer [redacted]" in outcome.errors[1]
    assert "asks for $input.n" in outcome.errors[2] and outcome.state.calls == 2


@pytest.mark.parametrize(
    ("app", "said"),
    [
        ({"url": "localhost:8000/chat"}, 'http or https address.*not "localhost:8000/chat"'),
        ({"url": "http://127.0.0.1:99999/"}, "http or https address"),
        ({"url": "http://$HOST/chat"}, r"no variable but \$PORT"),
        ({"url": f"http://me:{KEY}@127.0.0.1/"}, "no password or key"),
        ({"url": f"http://127.0.0.1/?api_key={KEY}"}, "no password or key"),
        ({"url": URL}, "no `serve`"),
        (SERVED | {"url": "http://127.0.0.1:8000/chat"}, "no edit reaches"),
        ({"serve": ["node", "api.js"]}, "needs a `url`"),
        (SERVED | {"callable": "a:b"}, "both `callable` and `url`"),
        ({"callable": "a:b", "answer": "text"}, "no effect without a `url`"),
        (SERVED | {"body": {"q": "{{input}}"}}, "where the input goes"),
        (SERVED | {"body": '{"q": "$input"}'}, "not JSON in quotes"),
        (SERVED | {"answer": "choices[first]"}, "a path into the reply"),
        (SERVED | {"headers": {"Authorization": KEY}}, "headers_env"),
        (SERVED | {"headers": {"x-team": "a\nb"}}, "HTTP cannot carry"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, app, said):
    with pytest.raises(InputError, match=f"line .*{said}") as refusal:
        parse_experiment(toml(router_settings(app=app)), tmp_path / "experiment.toml")
    assert KEY not in refusal.value.message


def test_a_running_server_can_be_scored_but_no_versions_compared_through_it(tmp_path):
    with already_running(project(tmp_path, SERVER)) as app:
        cases = [{"input": "a", "expected_output": "a"}, {"input": "b", "expected_output": "c"}]
        app["answer"] = "output.body.input"
        root = router_project(tmp_path / "desk", cases=cases, app=app)
        for command in (["run"], ["compare", "HEAD", "HEAD"]):
            assert f"{app['url']} and no `serve`" in cli(*command, cwd=root, expect=2).stderr
        assert not (root / ".auto_experiment").exists()
        assert cli_json("eval", cwd=root)["variants"][0]["score"] == 0.5


STREAMING_APP = """
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route
from router import route

async def chat(request):
    body = await request.json()
    if "R00001X" in body["question"]:
        raise LookupError("No such order.")
    events = (f"data: {letter}\\n\\n" for letter in route(body["question"]))
    return StreamingResponse(events, media_type="text/event-stream")

app = Starlette(routes=[Route("/chat", chat, methods=["POST"])])
"""


def test_a_whole_run_of_a_uvicorn_app_that_streams(tmp_path):
    app = {
        "url": URL,
        "serve": ["uvicorn", "api:app", "--port", "$PORT"],
        "body": {"question": "$input"},
        "python": sys.executable,
    }
    files = {"api.py": STREAMING_APP}
    root = router_project(tmp_path, cases=tickets(10), files=files, app=app, max_iterations=1)
    result = run_here(root)
    assert decisions(result) == [("baseline", "baseline"), ("kept", "within_noise")]
    log = Path(result["run_dir"], "events.jsonl").read_text().splitlines()
    (error,) = {json.loads(line).get("error") for line in log} - {None}
    assert "answered 500" in error and "LookupError: No such order." in error


@pytest.mark.parametrize("app", [{"callable": "desk.app:run"}, SERVED])
def test_an_app_runs_in_a_folder_that_is_no_repository_and_leaves_it_as_it_was(tmp_path, app):
    files = {
        "app.py": "import helper\n" + SERVER,
        "helper.py": "",
        "lib/desk/__init__.py": "",
        "lib/desk/app.py": "import helper\ndef run(text):\n    return {'body': {'input': text}}\n",
    }
    write_files(folder := tmp_path / "desk", files)
    experiment = experiment_in(folder, app=app, files_to_optimize=["lib/desk"])
    before = files_under(folder)

    async def answer():
        with Journal.open(empty_run(tmp_path)) as journal:
            meter = Meter(journal, experiment.config.budget)
            async with start_app(experiment, Site.in_place(experiment), meter, None) as running:
                return await running.answer("a")

    assert asyncio.run(answer()).output["body"] == {"input": "a"}
    assert files_under(folder) == before
