import copy
import math
from datetime import date
from decimal import Decimal

import pytest

from llmobs_tui.engine.datadog.calls import exporter_version
from llmobs_tui.engine.datadog.export.rows import DROPPED_IO
from llmobs_tui.engine.export import ExportClient
from tests.engine.datadog.export.rows import NOW_NS, ids_of, span, spans


def nested(levels):
    value = 1
    for _ in range(levels):
        value = {"a": value}
    return value


def circular():
    value = {}
    value["self"] = value
    return value


def test_a_full_span_goes_out_in_the_wire_format_and_is_not_changed(client, intake):
    messages = [{"role": "user", "content": "Card lost"}]
    row = span(
        trace_id="00AB-not-hex",
        span_id=18446744073709551615,
        parent_id="",
        session_id="s-7",
        service="desk-api",
        model_provider="ACME",
        input=messages,
        output="lost_card",
        metadata={"retrieval": {"top_k": [4, None]}},
        metrics={"input_tokens": 31, "my_own": 0.5},
        tags=["session_id:stale", "service:stale", "team:support"],
        span_links=[{"trace_id": 7, "span_id": "008", "attributes": {"from": "output"}}],
    )
    before = copy.deepcopy(row)

    result = client.send_spans([row])

    assert row == before and result.ok and not result.warnings
    (sent,) = intake.spans
    assert sorted(sent.pop("tags")) == [
        f"ddtrace.version:{exporter_version()}",
        *("error:0", "language:python", "ml_app:desk", "service:desk-api", "session_id:s-7"),
        *("source:integration", "team:support"),
    ]
    ids = {"trace_id": "00AB-not-hex", "span_id": "18446744073709551615"}
    assert sent == ids | {
        "parent_id": "undefined",
        "name": "triage",
        "service": "desk-api",
        "session_id": "s-7",
        "start_ns": NOW_NS,
        "duration": 7,
        "status": "ok",
        "metrics": {"input_tokens": 31, "my_own": 0.5},
        "meta": {
            "span.kind": "llm",
            "model_name": "custom",
            "model_provider": "acme",
            "metadata": {"retrieval": {"top_k": [4, None]}},
            "input": {"messages": messages},
            "output": {"value": "lost_card"},
        },
        "span_links": [{"trace_id": "7", "span_id": "008", "attributes": {"from": "output"}}],
        "_dd": ids,
    }


def test_a_span_in_wire_form_goes_out_as_it_came(client, intake):
    fields = {"apm_trace_id": "9", "error": {"message": "boom", "type": "KeyError"}, "input": "hi"}
    client.send_spans([span(**fields)])
    result = client.send_spans(intake.spans[:1])

    first, second = intake.spans
    assert second == first and not result.warnings
    assert first["_dd"]["apm_trace_id"] == "9" and first["status"] == "error"
    assert first["meta"]["error.message"] == "boom"
    assert {"error:1", "error_type:KeyError"} <= set(first["tags"])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "desk"),
        ({"tags": ["ml_app:tagged"]}, "tagged"),
        ({"tags": {"ml_app": "tagged"}, "ml_app": "own"}, "own"),
    ],
)
def test_ml_app_is_stamped_unless_the_row_has_its_own(client, intake, fields, expected):
    client.send_spans([span(**fields)])
    assert f"ml_app:{expected}" in intake.spans[0]["tags"]


def test_the_usual_variables_are_defaults(intake, monkeypatch):
    variables = {"LLMOBS_ML_APP": "desk", "TRACE_AGENT_URL": intake.url, "ENV": "prod"}
    for name, value in (variables | {"SERVICE": "api", "VERSION": "3"}).items():
        monkeypatch.setenv(f"DD_{name}", value)
    ExportClient().send_spans([span(tags=["version:4"])])
    tags = set(intake.spans[0]["tags"])
    assert {"ml_app:desk", "env:prod", "service:api", "version:4"} <= tags
    assert "version:3" not in tags


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("retrieval", [{"text": "a", "score": 1}], {"documents": [{"text": "a", "score": 1}]}),
        ("tool", {"city": "Köln"}, {"value": '{"city":"Köln"}'}),
        ("tool", {"value": 3}, {"value": '{"value":3}'}),
        ("task", {"value": "ready"}, {"value": "ready"}),
        ("task", {"cost": Decimal("0.25")}, {"value": '{"cost":0.25}'}),
        ("task", {"day": date(2026, 5, 1)}, {"value": '{"day":"2026-05-01"}'}),
        ("task", 0, {"value": "0"}),
        ("task", "", {"value": ""}),
    ],
)
def test_any_output_survives(client, intake, kind, given, expected):
    client.send_spans([span(kind=kind, output=given)])
    assert intake.spans[0]["meta"]["output"] == expected


@pytest.mark.parametrize(
    ("fields", "code", "names"),
    [
        ({"span_id": ""}, "missing_id", "span_id"),
        ({"trace_id": None}, "missing_id", "trace_id"),
        ({"span_id": 1.5e19}, "missing_id", "span_id"),
        ({"span_id": 1.5e3}, "missing_id", "span_id"),
        ({"span_id": True}, "missing_id", "span_id"),
        ({"kind": None}, "missing_kind", "kind"),
        ({"kind": "experiment"}, "invalid_kind", "experiment"),
        ({"status": "fine"}, "invalid_status", "fine"),
        ({"start_ns": 0}, "invalid_timing", "start_ns"),
        ({"start_ns": 1_790_000_000_000}, "invalid_timing", "start_ns"),
        ({"start_ns": "noon"}, "invalid_timing", "start_ns"),
        ({"start_ns": math.nan}, "invalid_timing", "start_ns"),
        ({"duration_ns": -1}, "invalid_timing", "duration_ns"),
        ({"duration": 8}, "invalid_value", "twice"),
        ({"span_links": [{"trace_id": "1"}]}, "invalid_link", "span_id"),
        ({"metrics": {"cost": math.nan}}, "not_encodable", "NaN"),
        ({"metrics": {"cost": True}}, "invalid_value", "boolean"),
        ({"metrics": {"cost": "high"}}, "invalid_value", "metrics"),
        ({"metadata": {"a": [math.inf]}}, "not_encodable", "Infinity"),
        ({"output": [math.nan]}, "not_encodable", "NaN"),
        ({"metadata": {"a": object()}}, "not_encodable", "object"),
        ({"metadata": circular()}, "not_encodable", "Circular"),
        ({"metadata": nested(101)}, "not_encodable", "100 levels"),
        ({"output": "half \ud83d"}, "not_encodable", "surrogate"),
        ({"metadata": {"a": "x" * 5_000_000}}, "too_large", "5,000,000"),
    ],
)
def test_a_bad_span_is_reported_and_the_others_go(client, intake, fields, code, names):
    result = client.send_spans([span(1), span(2) | fields, span(3)])

    (bad,) = result.invalid
    assert (bad.line, bad.code) == (2, code) and names in bad.reason
    assert (result.sent, result.failed, result.ok) == (2, 0, False)
    assert list(result.requests[0].lines) == [1, 3]
    assert intake.span_ids == ["s00001", "s00003"]


def test_times_that_were_computed_as_floats_are_rounded(client, intake):
    client.send_spans([span(start_ns=1.79e18, duration_ns=0.42e9 + 0.6)])
    assert (
        intake.spans[0]["start_ns"] == 179 * 10**16 and intake.spans[0]["duration"] == 420_000_001
    )


def test_a_request_holds_at_most_50_spans(client, intake):
    result = client.send_spans(iter(spans(120)))
    assert [each.rows for each in result.requests] == [50, 50, 20]
    assert sorted(each.bytes for each in result.requests) == sorted(a[2] for a in intake.arrivals)


def test_an_oversized_batch_is_split_and_loses_nothing(client, intake):
    result = client.send_spans([span(n, output="é" * 1_000_000) for n in range(5)])
    assert [each.rows for each in result.requests] == [2, 2, 1]
    assert [len(each["meta"]["output"]["value"]) for each in intake.spans] == [1_000_000] * 5


@pytest.mark.parametrize("over", [0, 1])
def test_the_byte_limit_is_exact(client, over):
    room = 5_000_000 - client.send_spans([span(output="")]).requests[0].bytes
    (request,) = client.send_spans([span(output="x" * (room + over))]).requests
    assert request.ok and request.dropped_io == bool(over)

    room = 5_000_000 - client.send_spans([span(), span(output="")]).requests[0].bytes
    result = client.send_spans([span(), span(output="x" * (room + over))])
    assert result.sent == 2 and len(result.requests) == 1 + over


def test_one_huge_span_alone_loses_its_input_and_output(client, intake):
    rows = [span(n, input="ask", output="x" * 6_000_000 if n == 2 else "ok") for n in (1, 2, 3)]

    result = client.send_spans(rows)

    assert result.sent == 3 and intake.span_ids == ids_of(rows)
    first, huge, last = sorted(intake.spans, key=lambda each: each["span_id"])
    assert huge["meta"]["input"] == huge["meta"]["output"] == {"value": DROPPED_IO}
    assert huge["collection_errors"] == ["dropped_io"]
    assert first["meta"]["output"] == last["meta"]["output"] == {"value": "ok"}
    assert [list(each.lines) for each in result.requests if each.dropped_io] == [[2]]
    assert "line 2" in result.warnings[0] and "input and output were dropped" in result.warnings[0]


def test_rows_that_datadog_may_drop_go_with_a_warning(client):
    hour = 3600 * 10**9
    ages = (23 * hour, 25 * hour, 26 * hour, -2 * hour)
    result = client.send_spans([*(span(start_ns=NOW_NS - age) for age in ages), span(ouput="x")])

    old, future, unknown = result.warnings
    assert result.sent == 5
    assert old.startswith("2 rows (first at line 2)") and "24 hours" in old
    assert "line 4" in future and "'ouput'" in unknown


def test_tool_calls_and_results_go_out_in_datadogs_shape(client, intake):
    def asks(arguments):
        function = {"name": "find_order", "arguments": arguments}
        call = {"id": "c1", "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    def asked(arguments):
        call = {"name": "find_order", "arguments": arguments, "tool_id": "c1", "type": "function"}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    answer = {"role": "tool", "tool_call_id": "c1", "content": "Not found", "is_error": True}
    row = span(input=[asks('{"id": 7}'), answer], output=asks('{"id"') | {"reasoning": "Again."})
    before = copy.deepcopy(row)

    assert client.send_spans([row]).ok and row == before
    assert client.send_spans(intake.spans[:1]).ok

    first, second = (each["meta"] for each in intake.spans)
    result = {"name": "find_order", "result": "Not found", "tool_id": "c1", "type": "tool_result"}
    assert first["input"]["messages"] == [
        asked({"id": 7}),
        {"role": "tool", "content": "", "tool_results": [result]},
    ]
    assert first["output"]["messages"] == [
        {"role": "reasoning", "content": "Again."},
        asked({"value": '{"id"'}),
    ]
    assert second == first
