"""A noisy run with bounds on its metrics."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.reports.audit.check import check_run
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.published import publish
from llmobs_tui.engine.store.view import RunView
from tests.engine.reports.audit.real_run import tamper
from tests.engine.reports.audit.samples import messages
from tests.engine.reports.audit.test_check_ours import line_of
from tests.projects import ROUTER, decisions, router_project, run_here, tickets

# A case of the baseline is misrouted when it is asked for the second time, as in the pilot.
UNSTEADY = (
    ROUTER.replace("def route", "def steady")
    + """

CALLS = Path({calls!r})


def route(text):
    with (CALLS / f"{{len(RULES)}} {{text}}").open("a") as calls:
        calls.write("x")
        count = calls.tell()
    return "other" if len(RULES) == 1 and count == 2 else steady(text)
"""
)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    calls = tmp_path_factory.mktemp("calls")
    result = run_here(
        router_project(
            tmp_path_factory.mktemp("desk"),
            cases=tickets(40),
            files={"router.py": UNSTEADY.format(calls=str(calls))},
            max_iterations=1,
            max_runs=6,
            metrics=[
                {"name": "routed", "kind": "exact", "min": 0.01},
                {"name": "speed", "latency": True, "max": 100},
            ],
        )
    )
    assert decisions(result)[1] == ("kept", "significant") and result["test_runs"] > 1
    return Path(result["run_dir"])


def test_it_has_no_findings(noisy):
    assert check_run(noisy) == []


def test_a_row_cannot_pass_for_one_of_older_rules(noisy, tmp_path):
    run = shutil.copytree(noisy, tmp_path / "run")
    tamper(run, f"events.jsonl/{candidate(run)}/row/rules", 1)
    tamper(run, f"events.jsonl/{candidate(run)}/row/delta", 0.9)
    assert "iteration 1: delta is 0.9" in messages(check_run(run), "error")


def candidate(run):
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    return [n for n, event in enumerate(events) if event["type"] == "decided"][1]


@pytest.mark.parametrize(
    ("event", "path", "value", "said"),
    [
        ({"type": "calibrated"}, "calibration/min_delta", 0.001, "min_delta is 0.001"),
        ({"type": "calibrated"}, "calibration/runs", 5, "calibration: runs is 5"),
        (None, "row/min_delta", 0.001, "iteration 1: min_delta is 0.001"),
        (None, "row/runs", 2, "iteration 1: runs is 2"),
        (None, "row/guardrails/0/value", 0.99, "guardrails[0].value is 0.99"),
        (None, "row/guardrails/1/value", 50.0, "guardrails[1].value is 50"),
        (None, "row/guardrails", [], "the length of guardrails is 0"),
        ({"type": "created"}, "config/metrics/0/min", 0.99, "decision is kept"),
        ({"type": "created"}, "config/metrics", "none", "no readable settings"),
        ({"type": "calibrated"}, "calibration/differed", 0, "differed is 0"),
        (None, "row/basis", "promoted", "basis is promoted"),
    ],
)
def test_nothing_is_taken_as_logged(noisy, tmp_path, event, path, value, said):
    run = shutil.copytree(noisy, tmp_path / "run")
    tamper(run, f"events.jsonl/{line_of(run, **event) if event else candidate(run)}/{path}", value)
    with suppress(InputError):
        publish(RunView.load(RunFolder(run)))
    assert said in messages(check_run(run), "error")
