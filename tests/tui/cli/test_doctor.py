import json

import pytest

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.jobs.planning import diagnose
from tests.fakes.intake import Intake
from tests.fakes.model_server import ModelServer
from tests.projects import router_project, run_here
from tests.support import cli, cli_json, git


def levels(report):
    return {check["name"]: check["level"] for check in report["checks"]}


def test_a_sound_setup_passes_and_leaves_nothing_behind(tmp_path):
    with ModelServer() as server, Intake() as intake:
        export = {"ml_app": "desk", "destinations": [{"agent_url": intake.url}]}
        settings = {"scorer": {"kind": "judge"}, "census": {}, "model": server.settings()}
        report = cli_json("doctor", cwd=router_project(tmp_path, export=export, **settings))
        # The strict intake answers 400 to the empty batch, and takes note of it.
        intake.faults.pop()
    assert report["ok"] and f"answers at {server.url}" in json.dumps(report)
    assert {levels(report)[name] for name in ("data", "one case", "model", "export")} == {"ok"}
    assert (report["calls_made"], len(server.requests)) == (3, 2)
    assert (len(intake.arrivals), intake.spans) == (1, [])
    assert git(tmp_path, "status", "--porcelain", "--ignored") == ""
    assert len(git(tmp_path, "for-each-ref").splitlines()) == 1


def test_the_estimate_is_what_a_run_then_spends(tmp_path):
    estimate = diagnose(load_experiment(router_project(tmp_path))).estimate
    assert estimate.by_role["app"] == run_here(tmp_path)["spend"]["app"]["calls"]
    assert estimate.usd is None


def test_each_fault_is_named_and_no_key_is_shown(tmp_path):
    with ModelServer(key="the-right-key") as server:
        model = server.settings(api_key_env="DESK_KEY")
        router_project(tmp_path, files={"router.py": "import nowhere"}, census={}, model=model)
        report = cli_json("doctor", cwd=tmp_path, env={"DESK_KEY": "sk-wrong-123456"}, expect=1)
    assert (levels(report)["one case"], levels(report)["model"]) == ("error", "error")
    assert "nowhere" in json.dumps(report) and "sk-wrong" not in json.dumps(report)


def test_letters_under_contains_get_the_advice_to_use_choice(tmp_path):
    cases = [{"input": f"Question {n}", "expected_output": "AB"[n % 2]} for n in range(10)]
    project = router_project(tmp_path, cases=cases, scorer={"kind": "contains"})
    checks = diagnose(load_experiment(project)).checks
    assert [each.level for each in checks if 'kind = "choice"' in each.message] == ["warning"]


def test_a_missing_data_file(tmp_path):
    router_project(tmp_path, local_dataset_path="gone.csv")
    assert "gone.csv" in cli("doctor", cwd=tmp_path, expect=1).stdout


def test_a_config_that_only_scores_is_checked_for_eval(tmp_path):
    app = {"callable": "router:route", "cost_usd": 0.01}
    project = router_project(tmp_path, goal=None, files_to_optimize=None, app=app)
    report = cli_json("doctor", cwd=project)
    assert levels(report)["one case"] == "ok"
    assert report["estimate"]["usd"] == pytest.approx(report["estimate"]["calls"] / 100)
