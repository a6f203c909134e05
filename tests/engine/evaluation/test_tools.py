import asyncio
import json

import pytest

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Metric, NamedMetric
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.messages import tool_call, tool_result
from llmobs_tui.engine.evaluation.scorers.build import (
    build_scorer,
    check_references,
    scoring_warnings,
)
from tests.engine.evaluation.talks import evaluated, logs
from tests.engine.review.census.test_transcript import said


def calls(name, result="Done.", **arguments):
    """Ids repeat, as they do in some logs."""
    asks = said("assistant", None) | {"tool_calls": [tool_call("c", name, arguments)]}
    return [asks, tool_result("c", result)]


def score(trace, expected, output="Done.", asked="Help.", **settings):
    scorer = build_scorer(Metric(kind="tools", **settings))
    return asyncio.run(scorer.score(Case("1", asked, expected), output, trace, []))


LOOK, PAY, FAILED = calls("get_bill", id=7), calls("pay", id=7), calls("pay", "Error: busy", id=7)
PAY_7 = {"name": "pay", "arguments": {"id": 7}}


@pytest.mark.parametrize(
    ("trace", "expected", "settings", "right"),
    [
        (PAY, ["pay"], {}, 1),
        (None, ["pay"], {}, 0),
        (None, [], {}, 1),
        (PAY, [], {}, 0),
        (LOOK + PAY, ["pay"], {}, 0),
        (LOOK + PAY + LOOK, ["pay"], {"allow": ["get_*"]}, 1),
        (PAY, ["get_bill", "pay"], {"allow": ["get_*"]}, 0),
        (PAY + LOOK, ["get_bill", "pay"], {}, 1),
        (PAY + LOOK, ["get_bill", "pay"], {"ordered": True}, 0),
        (LOOK + PAY + LOOK, ["pay", "get_bill"], {"ordered": True, "allow": ["get_*"]}, 1),
        (PAY + PAY, ["pay"], {}, 0),
        (PAY, ["pay", "pay"], {}, 0),
        (FAILED + PAY, [PAY_7], {}, 1),
        (PAY + FAILED, [PAY_7], {}, 0),
        (calls("pay", "Error: no", id=8) + PAY, [PAY_7], {}, 0),
        (calls("pay", id=8), [PAY_7], {}, 0),
        (calls("pay", id=7.0, note="Soon."), [PAY_7], {}, 1),
        (calls("pay"), [PAY_7], {}, 0),
        (PAY + calls("pay", id=8), ["pay", PAY_7], {}, 1),
        (LOOK, None, {"forbid": ["pay"]}, 1),
        (FAILED, None, {"forbid": ["p*"]}, 0),
        (PAY, [], {"allow": ["*"], "forbid": ["pay"]}, 0),
        (LOOK, "billing", {"forbid": ["pay"]}, 1),
        (LOOK, ["refund"], {"forbid": ["pay"]}, 0),
        (
            [*LOOK, said("assistant", "Pay?"), said("user", "Yes."), *PAY],
            ["get_bill", "pay"],
            {},
            1,
        ),
    ],
)
def test_the_references_calls_and_no_others(trace, expected, settings, right):
    assert score(trace, expected, **settings).value == right


@pytest.mark.parametrize(
    "expected",
    [
        "get_bill, pay",
        "[get_bill, pay]",
        '["get_bill", "pay"]',
        "['get_bill' 'pay']",
        json.dumps(["get_bill", PAY_7]),
        repr(["get_bill", PAY_7]),
        [{"name": "get_bill"}, {"name": "pay", "kwargs": {"id": 7}}],
        {"role": "assistant", "tool_calls": LOOK[0]["tool_calls"] + PAY[0]["tool_calls"]},
    ],
)
def test_a_reference_as_tables_and_data_sets_write_it(expected):
    assert [score(trace, expected).value for trace in (LOOK + PAY, LOOK)] == [1, 0]


@pytest.mark.parametrize(
    "expected", ["", "It pays the bill.", 7, [{"id": 7}], [{"name": "pay", "params": {"id": 7}}]]
)
def test_a_reference_that_lists_no_calls_is_refused(expected):
    with pytest.raises(InputError, match="reference of case t-1"):
        check_references(Metric(kind="tools"), [Case("t-1", "", expected)])


ANTHROPIC = said("assistant", [{"type": "tool_use", "id": "a", "name": "pay", "input": {"id": 7}}])


@pytest.mark.parametrize(
    ("trace", "output"),
    [
        (None, PAY[0]),
        (PAY[:1], PAY[0]),
        (None, PAY_7),
        (None, [*PAY, said("assistant", "Paid.")]),
        (None, {"text": "Paid.", "tool_calls": [PAY_7]}),
        ([ANTHROPIC], "Paid."),
        ([{"tool": "pay", "args": {"id": 7}, "result": "Done."}], "Paid."),
    ],
)
def test_a_call_is_found_once_wherever_the_app_puts_it(trace, output):
    for settings in ({}, {"field": "text"}):
        assert score(trace, [PAY_7], output, **settings).value == 1


def test_calls_in_the_input_are_not_the_apps():
    history = [said("user", "Pay."), *PAY, said("user", "Again.")]
    for trace in (None, history):
        assert [score(trace, each, asked=history).value for each in ([], ["pay"])] == [1, 0]


@pytest.mark.parametrize(
    "trace",
    [["called pay"], "pay", {"steps": 3}, [said("assistant", [{"type": "act", "do": "pay"}])]],
)
def test_a_trace_that_might_hide_a_call_is_not_scored(trace):
    assert "cannot be told" in score(trace, None, forbid=["pay"]).cause


def test_the_reason_says_what_differs():
    assert score(calls("pay", id=8) + LOOK, [PAY_7, "mail"]).justification == (
        'In pay, "id" is 8, not 7. Did not call mail. Also called get_bill {"id": 7}.'
    )


def test_a_metric_that_only_forbids_leaves_the_references_to_the_scorer():
    scorer = build_scorer(NamedMetric(name="safe", kind="tools", forbid=["pay"]))
    assert asyncio.run(scorer.score(Case("1", "", []), "Done.", LOOK, [])).value == 1


def test_a_case_that_forbid_makes_impossible_is_named():
    (warning,) = scoring_warnings(Metric(kind="tools", forbid=["p*"]), [Case("t-1", "", ["pay"])])
    assert "cannot pass" in warning


@pytest.mark.parametrize(("step", "right"), [({"tool": "pay", "args": {}}, 0), ("pay", None)])
def test_a_call_in_an_early_turn_of_a_conversation_counts(tmp_path, step, right):
    source = f"""
        def run(messages):
            return {{"output": "Hello.", "trace": [{step!r}] if len(messages) == 2 else None}}
    """
    scorer = {"kind": "tools", "forbid": ["pay"]}
    settings = {"scorer": scorer, "app": {"returns": "record"}, "rows": logs(2)}
    first = evaluated(tmp_path, source=source, **settings).first
    assert first.scores().get("c0") == right
