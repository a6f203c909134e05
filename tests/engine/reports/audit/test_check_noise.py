"""A noisy run with guardrails, in which further passes promote the kept change."""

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

# The changed app fails every case of its third pass. Its first call of a case may be the probe.
UNSTEADY = (
    ROUTER.replace("def route", "def steady")
    + """

CALLS = Path({calls!r})


def route(text):
    with (CALLS / f"{{len(RULES)}} {{text}}").open("a") as calls:
        calls.write("x")
        count = calls.tell()
    return "other" if len(RULES) > 1 and count == 3 else steady(text)
"""
)


@pytest.fixture(scope="module")
def promoted(tmp_path_factory):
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
    assert decisions(result)[1] == ("kept", "promoted")
    return Path(result["run_dir"])


def test_it_has_no_findings(promoted):
    assert check_run(promoted) == []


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
        ({"type": "confirmed"}, "test/t_stat", 99.0, "test.t_stat is 99"),
        ({"type": "confirmed"}, "promoted", False, "promoted is false"),
        ({"type": "confirmed"}, "iteration", 0, "confirmation: iteration is 0"),
        ({"type": "score", "rep": 8, "score": 1.0}, "score", 0.0, "confirmation: test.delta"),
    ],
)
def test_nothing_is_taken_as_logged(promoted, tmp_path, event, path, value, said):
    run = shutil.copytree(promoted, tmp_path / "run")
    tamper(run, f"events.jsonl/{line_of(run, **event) if event else candidate(run)}/{path}", value)
    with suppress(InputError):
        publish(RunView.load(RunFolder(run)))
    assert said in messages(check_run(run), "error")
