import sys

import pytest

from tests.engine.apps.rig import ask, project


def usage_of(result):
    return result.cost_usd, result.input_tokens, result.output_tokens


def test_a_record_reports_its_cost_and_tokens(tmp_path):
    root = project(tmp_path, "def answer(record): return record")
    records = [
        {"output": "a", "cost_usd": 0.5, "input_tokens": 30, "output_tokens": 4},
        {"output": "b", "input_tokens": 7, "output_tokens": "many"},
        {"output": "c"},
    ]
    outcome = ask(root, records, app={"callable": "app:answer", "returns": "record"})
    results, state = outcome.answers, outcome.state
    assert list(map(usage_of, results)) == [(0.5, 30, 4), (None, 7, None), (None, None, None)]
    assert (state.usd, state.spend["app"].input_tokens) == (0.5, 37)


def test_a_case_costs_what_all_its_attempts_did(tmp_path):
    source = """
        import json, sys
        for attempt, line in enumerate(sys.stdin):
            ending = {"output": "fine"} if attempt else {"error": "Not yet."}
            spent = {"cost_usd": 0.1, "input_tokens": 30, "output_tokens": 4}
            print(json.dumps({"id": json.loads(line)["id"]} | ending | spent), flush=True)
    """
    root = project(tmp_path, source)
    outcome = ask(root, ["x"], app={"command": [sys.executable, "app.py"]}, concurrency=1)
    (result,), state = outcome.answers, outcome.state
    assert (result.output, usage_of(result)) == ("fine", (pytest.approx(0.2), 60, 8))
    assert state.usd == pytest.approx(0.2)


def test_a_stated_cost_is_that_of_each_call_that_reports_none(tmp_path):
    root = project(tmp_path, "def run(cost): return {'output': 1, 'cost_usd': cost}")
    outcome = ask(root, [None, 0.5], app={"returns": "record", "cost_usd": 0.25})
    assert ([each.cost_usd for each in outcome.answers], outcome.state.usd) == ([0.25, 0.5], 0.75)
