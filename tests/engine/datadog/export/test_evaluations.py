import copy
import math
import time

import pytest

from llmobs_tui.engine.datadog.calls import exporter_version
from tests.engine.datadog.export.rows import evaluation


def test_an_evaluation_goes_out_in_the_wire_format_and_is_not_changed(client, intake):
    kept = {
        "label": "exact",
        "timestamp_ms": time.time_ns() // 10**6,
        "assessment": "fail",
        "reasoning": "Wrong intent.",
        "metadata": {"judge": {"name": "m"}},
        "score_value": 0.0,
    }
    row = evaluation(**kept, tags=["ddtrace.version:1", "team:a", "ddtrace.version:2"])
    before = copy.deepcopy(row)

    assert client.send_evaluations([row]).ok and row == before
    assert intake.evaluations == [
        kept
        | {
            "join_on": {"span": {"span_id": "s1", "trace_id": "6a10f3c2"}},
            "metric_type": "score",
            "ml_app": "desk",
            "tags": ["team:a", f"ddtrace.version:{exporter_version()}"],
        }
    ]


@pytest.mark.parametrize(
    ("kind", "value"), [("score", 0), ("boolean", False), ("categorical", "a"), ("json", {"a": 1})]
)
def test_each_kind_of_value_joins_by_tag(client, intake, kind, value):
    row = {"label": "l", "tag_key": "ticket", "tag_value": 41, f"{kind}_value": value}
    client.send_evaluations([row | {"ml_app": "own"}])

    (sent,) = intake.evaluations
    assert (sent["metric_type"], sent[f"{kind}_value"], sent["ml_app"]) == (kind, value, "own")
    assert sent["join_on"] == {"tag": {"key": "ticket", "value": "41"}}
    assert abs(sent["timestamp_ms"] / 1000 - time.time()) < 60


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"label": ""}, "missing_label"),
        ({"label": "a.b"}, "invalid_value"),
        ({"span_id": None}, "invalid_join"),
        ({"span_id": None, "trace_id": None}, "invalid_join"),
        ({"tag_key": "ticket", "tag_value": "1"}, "invalid_join"),
        ({"tag_key": "ticket"}, "invalid_join"),
        ({"score_value": None}, "invalid_value"),
        ({"boolean_value": False}, "invalid_value"),
        ({"score_value": math.nan}, "invalid_value"),
        ({"score_value": "inf"}, "invalid_value"),
        ({"score_value": True}, "invalid_value"),
        ({"score_value": None, "json_value": {}}, "invalid_value"),
        ({"score_value": None, "json_value": {"a": math.nan}}, "not_encodable"),
        ({"metric_type": "boolean"}, "type_mismatch"),
        ({"assessment": "maybe"}, "invalid_value"),
        ({"timestamp_ms": -1}, "invalid_timing"),
        ({"reasoning": "x" * 5_000_000}, "too_large"),
    ],
)
def test_a_bad_evaluation_is_reported_and_the_others_go(client, intake, fields, code):
    result = client.send_evaluations([evaluation(**fields), evaluation(), "text"])
    assert [(bad.line, bad.code) for bad in result.invalid] == [(1, code), (3, "not_an_object")]
    assert result.sent == len(intake.evaluations) == 1


def test_a_request_holds_at_most_1000_evaluations(client):
    result = client.send_evaluations([evaluation()] * 2001)
    assert [each.rows for each in result.requests] == [1000, 1000, 1]
