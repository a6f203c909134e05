"""The less obvious ways in which tools write the same conversation out."""

import base64
import json

import pytest

from llmobs_tui.engine.data.logs import read_logs
from tests.engine.data.logs.spanned import doubts
from tests.engine.data.logs.written import (
    ASK,
    BYE,
    CHAT,
    LOGS,
    SPANS,
    START,
    document,
    lines,
    observations,
    openinference,
    otlp,
    responses_calls,
    said,
    table,
    write,
)


def read(folder, name, data):
    return list(read_logs([write(folder, {name: data}) / name]).conversations())


def words(conversation):
    return [each["content"] for each in conversation.messages]


def is_the_chat(found):
    return [words(each) for each in found] == [[each["content"] for each in CHAT]]


def as_json_cells(rows):
    return table([{name: json.dumps(cell or "") for name, cell in row.items()} for row in rows])


def test_a_langfuse_table_with_json_in_every_cell(tmp_path):
    found = read(tmp_path, "a.csv", as_json_cells(observations(sessionId="chat-1")))
    assert found == read(tmp_path, "b.csv", LOGS["langfuse-table"][0]["a.csv"])
    about = {"timestamp": "2026-08-01", "name": "turn", "userId": "", "sessionId": ""}
    traces = [about | {"id": f"t{n}", "input": f"Hi {n}", "output": "Hello"} for n in range(2)]
    assert [each.id for each in read(tmp_path, "c.csv", as_json_cells(traces))] == ["t0", "t1"]


def mlflow_traces():
    for trace in ("t1", "t2"):
        spans = [
            {
                "trace_id": trace,
                "span_id": span,
                "parent_span_id": parent,
                "name": "lookup",
                "start_time_unix_nano": START + int(span),
                "attributes": {
                    "mlflow.spanType": json.dumps(kind.upper()),
                    "mlflow.spanInputs": json.dumps(CHAT[:given] if kind == "llm" else given),
                    "mlflow.spanOutputs": json.dumps(CHAT[got] if kind == "llm" else got),
                },
            }
            for own, span, parent, kind, given, got in SPANS
            if own == trace
        ]
        assessments = [
            {"assessment_name": "helped", "feedback": {"value": 0.5}},
            {"assessment_name": "expected_response", "expectation": {"value": f"Of {trace}"}},
        ]
        about = {"trace_metadata": {"mlflow.trace.session": "chat-1"}, "assessments": assessments}
        yield about | {"trace_id": trace}, spans


def frame_row(info, spans, **more):
    return info | {"request": {"messages": [ASK]}, "response": BYE, "spans": spans} | more


def printed(rows):
    """As pandas writes objects into a CSV file."""
    return table([{name: str(cell) for name, cell in row.items()} for row in rows])


def whole(info, spans):
    return {"info": info, "data": {"spans": spans}}


@pytest.mark.parametrize(
    ("name", "write_all", "shape"),
    [
        ("a.jsonl", lines, whole),
        ("a.jsonl", lines, lambda info, spans: {"trace": {"trace_info": info, "spans": spans}}),
        ("a.jsonl", lines, frame_row),
        ("a.csv", printed, frame_row),
        ("a.csv", printed, lambda i, s: frame_row(i, "…", trace=json.dumps(whole(i, s)))),
    ],
)
def test_mlflows_traces_keep_their_session_score_and_reference(tmp_path, name, write_all, shape):
    [found] = read(tmp_path, name, write_all([shape(*each) for each in mlflow_traces()]))
    assert is_the_chat([found])
    assert (found.id, found.score, found.expected) == ("chat-1", 0.5, "Of t2")


def test_the_reference_of_an_earlier_turn_is_not_that_of_the_last(tmp_path):
    first, (info, spans) = mlflow_traces()
    rows = [whole(*first), whole(info | {"assessments": []}, spans)]
    [found] = read(tmp_path, "a.jsonl", lines(rows))
    assert found.expected is None and "Of t1" in str(found.metadata)


def test_otlp_that_spells_out_the_kinds_that_a_value_is_not(tmp_path):
    data = lines(otlp(openinference)).replace(b'"value": {', b'"value": {"array_value": null, ')
    assert b"array_value" in data and is_the_chat(read(tmp_path, "a.jsonl", data))


def test_a_row_of_a_table_does_not_pass_for_its_header(tmp_path):
    row = {"name": "Response", "span_kind": "LLM", "events": "[]"}
    row |= {"context.span_id": "1", "context.trace_id": "t"}
    row |= {"attributes.input.value": ASK, "attributes.output.value": BYE}
    assert [words(each) for each in read(tmp_path, "a.csv", table([row]))] == [[ASK, BYE]]


def test_a_databases_sign_for_no_value_is_nobodys_words(tmp_path):
    columns = dict.fromkeys(("content", "tool_calls", "tool_call_id"), "\\N") | {"thread_id": "a"}
    rows = [columns | {name: cell for name, cell in each.items() if cell} for each in CHAT]
    found = read(tmp_path, "a.csv", table(rows))
    assert is_the_chat(found) and not found[0].unread


def wrapped(name):
    inner = f"litellm:custom_llm_provider:openai;model_id:m;response_id:{name}"
    return f"resp_{base64.b64encode(inner.encode()).decode()}"


def spend_row(request, response):
    """The proxy gives its callers encrypted ids."""
    if earlier := request["previous_response_id"]:
        request["_litellm_addressed_response_id"] = f"{earlier}-sealed"
        request["previous_response_id"] = wrapped(earlier)
    response["id"] += "-sealed"
    return {"spend": 0, "proxy_server_request": request, "response": response}


def callback_row(request, response):
    response["id"] = wrapped(response["id"])
    sent = {"messages": request.pop("input"), "model_parameters": request}
    return sent | {"response_cost": 0, "response": response}


@pytest.mark.parametrize("shape", [spend_row, callback_row])
def test_litellms_calls_to_the_responses_api_are_one_conversation(tmp_path, shape):
    rows = [
        shape(**each) | {"call_type": "aresponses", "startTime": f"2026-08-01 10:00:0{n}.000 -0800"}
        for n, each in enumerate(responses_calls())
    ]
    found = read(tmp_path, "a.json", document(rows))
    assert is_the_chat(found) and not doubts(found[0])


def test_a_response_that_holds_the_whole_state_does_not_repeat_the_request(tmp_path):
    asked = [said("user", "One"), said("user", "Two")]
    state = [asked[0], said("assistant", "1"), asked[1], said("assistant", "2")]
    rows = [
        {"thread_id": "a", "request": {"messages": [each]}, "response": {"messages": state[:end]}}
        for each, end in zip(asked, (2, 4), strict=True)
    ]
    for logged in (rows, rows[1:]):
        found = read(tmp_path, "a.jsonl", lines(logged))
        assert [words(each) for each in found] == [["One", "1", "Two", "2"]]
