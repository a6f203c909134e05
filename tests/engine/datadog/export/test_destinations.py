import base64
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest

from llmobs_tui.engine.core.config.experiment import Destination
from llmobs_tui.engine.datadog.export.batches import EVALS, SPANS
from llmobs_tui.engine.datadog.export.destination import (
    resolve_destination,
    resolve_destinations,
    url_of,
)
from llmobs_tui.engine.export import ExportClient, InputError
from tests.engine.datadog.export.rows import evaluation, ids_of, span, spans
from tests.fakes.intake import API_KEY, Intake

AGENT = "http://127.0.0.1:1"


@pytest.fixture
def socket_path():
    # pytest's own folders can be longer than a socket's path may be.
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "agent.sock")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({}, "No destination"),
        ({"api_key": API_KEY}, "No destination"),
        ({"agent_url": "localhost:8126"}, "must start with"),
        ({"agent_url": "ftp://localhost"}, "must start with"),
        ({"agent_url": ""}, "must start with"),
        ({"agent_url": "http://:8126"}, "needs a host"),
        ({"agent_url": "http://localhost:port"}, "bad host or port"),
        ({"agent_url": "unix://"}, "absolute path"),
        ({"agent_url": "http://localhost?x=1"}, "query"),
        ({"agent_url": "http://me:hunter2hunter2@localhost"}, "user name"),
        ({"agent_url": AGENT, "site": "datadoghq.eu"}, "not both"),
        ({"site": "datadoghq.eu"}, "set DD_API_KEY"),
        ({"site": "datadoghq.eu", "api_key": "hunter2hunter2\nX: y"}, "no key has"),
        ({"site": "datadoghq.co", "api_key": API_KEY}, "no Datadog site"),
        ({"base_url": "http://gateway.invalid", "api_key": API_KEY}, "unencrypted"),
        ({"agent_url": AGENT, "ml_app": " "}, "needs a name"),
        ({"agent_url": AGENT, "ml_app": "Desk Bot"}, "lowercase"),
        ({"agent_url": AGENT, "timeout_s": 0}, "timeout"),
    ],
)
def test_refused_at_construction(arguments, says):
    with pytest.raises(InputError, match=says) as refusal:
        ExportClient(**{"ml_app": "desk"} | arguments)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("env", "url"),
    [
        ({"DD_SITE": "https://app.datadoghq.eu/"}, "https://llmobs-intake.datadoghq.eu"),
        ({"DD_SITE": "US5.datadoghq.com"}, "https://llmobs-intake.us5.datadoghq.com"),
        ({"DD_SITE": "datadoghq.eu", "DD_AGENT_HOST": "::1"}, "http://[::1]:8126/evp_proxy/v2"),
        ({"DD_AGENT_HOST": "a", "DD_TRACE_AGENT_PORT": "9"}, "http://a:9/evp_proxy/v2"),
        ({"DD_AGENT_HOST": "a", "DD_TRACE_AGENT_URL": "https://b/c/"}, "https://b/c/evp_proxy/v2"),
        (
            {"DD_AGENT_HOST": "a", "DD_LLMOBS_AGENTLESS_ENABLED": "true"},
            "https://llmobs-intake.datadoghq.com",
        ),
    ],
)
def test_variables_choose_the_route(env, url):
    destination = resolve_destination(Destination(), env | {"DD_API_KEY": API_KEY})
    assert url_of(destination, SPANS) == f"{url}/api/v2/llmobs"


def test_evaluations_go_to_the_api_host():
    destination = resolve_destination(Destination(site="datadoghq.eu"), {"DD_API_KEY": API_KEY})
    assert (
        url_of(destination, EVALS) == "https://api.datadoghq.eu/api/intake/llm-obs/v2/eval-metric"
    )


def test_a_destination_may_not_be_given_twice():
    with pytest.raises(InputError, match="twice"):
        resolve_destinations([Destination(agent_url=AGENT), Destination(agent_url=f"{AGENT}/")], {})


def test_only_https_goes_through_the_configured_proxy(intake, monkeypatch, no_backoff):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with Intake() as proxy:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, proxy.url)
        assert ExportClient("desk", agent_url=intake.url).send_spans([span()]).ok
        ExportClient("desk", agent_url="https://agent.invalid").send_spans([span()])
    assert set(proxy.tunnels) == {"agent.invalid:443"} and not proxy.arrivals


def assert_both_kinds_arrive(client, intake):
    assert client.send_spans(spans(60)).sent == 60 and client.send_evaluations([evaluation()]).ok
    assert intake.span_ids == ids_of(spans(60)) and len(intake.evaluations) == 1


def test_the_direct_route(intake):
    client = ExportClient("desk", api_key=f"{API_KEY}\n", base_url=intake.url)
    assert_both_kinds_arrive(client, intake)


def test_a_unix_socket_gets_no_key(socket_path, monkeypatch):
    monkeypatch.setenv("DD_API_KEY", API_KEY)
    with Intake(socket_path=socket_path) as intake:
        assert_both_kinds_arrive(ExportClient("desk", agent_url=intake.url), intake)


@pytest.fixture
def test_agent(socket_path):
    """Datadog's own stand-in for the Agent. With any DD_* variable set, it would call out."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    port, http_port, grpc_port = (str(each.getsockname()[1]) for each in listeners)
    for each in listeners:
        each.close()
    command = [
        Path(sys.executable).with_name("ddapm-test-agent"),
        *("--host", "127.0.0.1", "--port", port, "--trace-uds-socket", socket_path),
        *("--otlp-http-port", http_port, "--otlp-grpc-port", grpc_port),
        "--disable-llmobs-data-forwarding",
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(command, env={}, cwd=socket_path.parent, **quiet) as agent,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):
        try:
            deadline = time.monotonic() + 120
            while not (socket_path.exists() and _answers(http)):
                assert agent.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            assert http.get("/info").json()["llmobs_data_forwarding"] is False
            yield http
        finally:
            agent.kill()


def _answers(http):
    try:
        return http.get("/info").is_success
    except httpx.TransportError:
        return False


def test_the_real_test_agent_gives_the_rows_back(test_agent, socket_path):
    rows = [span(number, input=f"ticket {number}") for number in range(70)]
    over_tcp = ExportClient("desk", agent_url=str(test_agent.base_url), timeout_s=60)
    over_socket = ExportClient("desk", agent_url=f"unix://{socket_path}", timeout_s=60)

    assert over_tcp.send_spans(rows[:60]).ok and over_socket.send_spans(rows[60:]).ok
    assert over_tcp.send_evaluations([evaluation(score_value=0.25)]).ok

    bodies = {"llmobs-intake": [], "api": []}
    for request in test_agent.get("/test/session/requests").json():
        if subdomain := request["headers"].get("X-Datadog-EVP-Subdomain"):
            bodies[subdomain].append(json.loads(base64.b64decode(request["body"])))
    arrived = [envelope["spans"][0] for body in bodies["llmobs-intake"] for envelope in body]
    assert sorted((each["span_id"], each["meta"]["input"]["value"]) for each in arrived) == [
        (row["span_id"], row["input"]) for row in rows
    ]
    (body,) = bodies["api"]
    assert [each["score_value"] for each in body["data"]["attributes"]["metrics"]] == [0.25]
