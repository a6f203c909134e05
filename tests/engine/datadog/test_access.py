"""Checks before any work, and creating an experiment."""

import os
import socket
import subprocess
import sys

import pytest

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.datadog.backend import Connection
from llmobs_tui.engine.datadog.calls import CallLog
from llmobs_tui.engine.datadog.client import check_datadog, create_experiment
from llmobs_tui.engine.jobs.prepare import load_corpus
from tests.engine.datadog.rig import checked, on_clients
from tests.fakes.datadog.account import PROJECT_ID
from tests.fakes.datadog.server import LostAnswer, Pup
from tests.projects import router_project

NO_KEYS = {"DD_API_KEY": "", "DD_APP_KEY": ""}
NEW = {"project_id": PROJECT_ID, "table": {"create_experiment": "routing"}}


def test_a_local_file_needs_no_datadog(rig, datadog):
    settings = rig.settings("pup", local_dataset_path="cases.jsonl", dataset_id="tickets")
    project = router_project(rig.folder / "desk", **settings)
    _, corpus = load_corpus(load_experiment(project / "experiment.toml"))
    assert corpus.cases and corpus.backend is None
    assert datadog.requests == rig.pup_calls() == []


@pytest.mark.parametrize(
    ("pup", "env", "advice"),
    [
        (None, {"PUP_BIN": "", "PATH": os.devnull}, "not on PATH. Install it"),
        (None, {"PUP_BIN": "no-such-pup"}, "PUP_BIN is no-such-pup"),
        (Pup(sign_in="no token"), NO_KEYS, r"not signed in \(no token\). Run `pup auth login`"),
        (Pup(sign_in="expired"), NO_KEYS, r"not signed in \(expired\)"),
        (Pup(sign_in="no token"), {"DD_APP_KEY": "a-wrong-key"}, "not signed in.*HTTP 403"),
        (Pup("1.8.0"), {}, "no `llm-obs datasets records-all`.*Upgrade"),
    ],
)
def test_an_unusable_pup_stops_the_run_and_never_falls_back(rig, datadog, pup, env, advice):
    with pytest.raises(InputError, match=advice):
        checked(rig.experiment("pup", pup=pup, env=env, dataset_id="tickets"))
    assert {route for route, _ in datadog.requests} <= {"pup"}
    assert not any("--help" in call for call in rig.pup_calls())


def test_pup_bin_comes_before_path(rig, datadog, tmp_path):
    (tmp_path / "bin").mkdir()
    datadog.env(tmp_path / "bin", Pup("1.7.0"))
    on_path = {"PATH": str(tmp_path / "bin")}
    both = rig.experiment("pup", env=on_path)
    assert checked(both).backend_version == "1.9.0"
    path_alone = rig.experiment("pup", env=on_path | {"PUP_BIN": ""})
    assert checked(path_alone).backend_version == "1.7.0"


def test_working_keys_count_as_a_sign_in(rig):
    experiment = rig.experiment("pup", pup=Pup(sign_in="no token"))
    assert checked(experiment).backend_used == "pup"


@pytest.mark.parametrize("client", ["mcp", "rest"])
@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"DD_APP_KEY": ""}, "set DD_APP_KEY"),
        ({"DD_APP_KEY": "a-wrong-key"}, "HTTP 403.*Check the keys"),
        ({"DD_APP_KEY": "“a-pasted-key”"}, "a character that no key has"),
    ],
)
def test_bad_keys_are_named_and_not_shown(rig, client, env, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        checked(rig.experiment(client, env=env))
    assert "-key" not in refusal.value.message
    assert ("cannot fall back to pup" in refusal.value.message) == (client == "mcp")


def test_an_unreachable_mcp_server_falls_back_to_pup(rig):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        table = {"mcp_url": f"http://127.0.0.1:{deaf.getsockname()[1]}/mcp"}
        log = CallLog()
        backend = check_datadog(rig.experiment("mcp-with-pup", table=table), log)
    assert (backend.backend_used, backend.backend_version) == ("pup", "1.9.0")
    assert backend.backend_fallback
    assert table["mcp_url"] in log.notices[0].message
    assert [(each.destination, each.ok) for each in log.receipts[:2]] == [
        ("mcp", False),
        ("pup", True),
    ]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dataset_id": "../projects"}, "dataset_id holds"),
        ({"trace_ids": ["--help"]}, "trace_ids holds"),
        ({"ml_app": "desk OR *"}, "ml_app holds"),
        ({"table": {"create_experiment": "routing"}}, "needs project_id"),
        ({"table": {"window": "now-7d"}}, "a number and a unit"),
        ({"table": {"api_url": "localhost:8080"}}, "http://"),
        ({"table": {"site": "datadoghq.example"}}, "no Datadog site"),
    ],
)
def test_bad_settings_are_refused_before_any_call(rig, datadog, settings, cause):
    with pytest.raises(InputError, match=cause):
        checked(rig.experiment("rest", **settings))
    assert datadog.requests == []


def test_an_unusable_proxy_setting_is_named(rig):
    proxy = {"http_proxy": f"gopher{rig.datadog.url[4:]}", "no_proxy": "", "NO_PROXY": ""}
    with pytest.raises(InputError, match="proxy or certificate settings"):
        checked(rig.experiment("rest", env=proxy))


def test_rest_notices_an_experiment_that_does_not_exist(rig):
    with pytest.raises(InputError, match="has no experiment"):
        checked(rig.experiment("rest", experiment_id=PROJECT_ID))


def test_the_site_gives_the_addresses_and_is_passed_to_pup(rig):
    experiment = rig.experiment("rest", datadog={"site": "datadoghq.eu"})
    connection = Connection.of(experiment.config.datadog, experiment.env)
    assert connection.api_url == "https://api.datadoghq.eu"
    assert connection.mcp_url == "https://mcp.datadoghq.eu/v1/mcp?toolsets=llmobs"
    assert connection.env["DD_SITE"] == "datadoghq.eu"


@on_clients("pup-1.7", "pup-1.8")
def test_an_experiment_is_created_once_beside_a_namesake(rig, datadog, client):
    namesake = datadog.account.create_experiment("routing")
    experiment = rig.experiment(client, **NEW)
    backend = create_experiment(experiment, checked(experiment), CallLog())
    assert list(datadog.account.experiments) == [namesake, backend.experiment_id]
    assert backend.project_id == PROJECT_ID


@pytest.mark.parametrize("client", ["rest", "mcp-with-pup"])
def test_a_creation_with_no_answer_is_not_repeated(rig, datadog, client):
    datadog.script(LostAnswer(), on="create")
    experiment = rig.experiment(client, **NEW)
    with pytest.raises(InputError, match=r"not known whether.*set experiment_id"):
        create_experiment(experiment, checked(experiment), CallLog())
    assert len(datadog.account.experiments) == 1


def test_the_mcp_sdk_is_imported_on_first_use():
    modules = ", ".join(f"llmobs_tui.engine.datadog.{name}" for name in ("source", "reporter"))
    program = f"import sys, {modules}; print({{'mcp'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
