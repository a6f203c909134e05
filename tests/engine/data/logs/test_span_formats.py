"""Each tool's way of writing spans, on small model-written logs."""

import json

import pytest

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.data.logs import read_logs
from llmobs_tui.engine.data.logs.datadog import conversations_of, record_of
from llmobs_tui.engine.data.logs.spans import nanoseconds
from tests.engine.data.logs import written
from tests.engine.data.logs.spanned import chat, told
from tests.engine.data.logs.written import CHAT, START, document, flat, lines, said, table

WHOLE = "S:Be brief.|U:Where is order 7? 🚲|C:c1=7|T:c1=no such order!|A:I cannot find it."
WHOLE += "|U:Thanks anyway.|A:Goodbye."
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
DEFINED = {"type": "function", "function": {"name": "lookup", "parameters": SCHEMA}}
HELLO = {"gen_ai.input.messages": chat("U:hi"), "gen_ai.output.messages": chat("A:hello")}


@pytest.fixture
def read(tmp_path):
    def logs_of(data, name="log.json"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else lines(data))
        logs = read_logs([tmp_path / name])
        return logs, list(logs.conversations())

    return logs_of


def boxed(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": pairs(value, boxed)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [boxed(each) for each in value]}}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}


def pairs(values, box=lambda v: boxed(json.dumps(v) if isinstance(v, dict | list) else v)):
    return [{"key": key, "value": box(value)} for key, value in values.items() if value is not None]


def span(values, number=1, parent=None, trace="t", **more):
    ids = {"traceId": trace, "spanId": str(number), "parentSpanId": parent and str(parent)}
    return ids | {"startTimeUnixNano": str(START + number), "attributes": pairs(values), **more}


def otlp(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def each_span():
    """With OpenInference's attributes as one object."""
    for line in written.otlp(written.openinference):
        [raw] = line["resourceSpans"][0]["scopeSpans"][0]["spans"]
        values = {each["key"]: next(iter(each["value"].values())) for each in raw["attributes"]}
        yield raw, values | {"llm.tools.0.tool.json_schema": json.dumps(DEFINED)}


def tempo():
    spans = [raw | {"attributes": pairs(values)} for raw, values in each_span()]
    return document({"batches": [{"instrumentationLibrarySpans": [{"spans": spans}]}]})


def jaeger():
    traces = {"t1": [], "t2": []}
    for raw, values in each_span():
        values |= {"error": True} if raw["status"] else {}
        converted = {"traceID": raw["traceId"], "spanID": raw["spanId"], "duration": 1}
        converted |= {"operationName": raw["name"], "startTime": START // 1000 + int(raw["spanId"])}
        converted["references"] = [{"spanID": raw["parentSpanId"]}] if raw["parentSpanId"] else []
        traces[raw["traceId"]].append(converted | {"tags": pairs(values, lambda value: value)})
    return document({"data": [{"traceID": k, "spans": v} for k, v in traces.items()]})


def phoenix_rows():
    for raw, values in each_span():
        row = {"context.trace_id": raw["traceId"], "context.span_id": raw["spanId"]}
        row |= {"name": raw["name"], "parent_id": raw["parentSpanId"] or None}
        row |= {"start_time": f"2026-08-01 10:00:0{raw['spanId']}+00:00"}
        row |= {"status_code": "ERROR" if raw["status"] else "OK"}
        for name, value in values.items():
            if name.startswith(("llm.input_messages", "llm.output_messages", "llm.tools")):
                _, column, number, key = name.split(".", 3)
                listed = row.setdefault(f"attributes.llm.{column}", [])
                listed += [{}] if len(listed) == int(number) else []
                listed[-1][key] = value
            else:
                row[f"attributes.{name}"] = value
        yield row


def by_convention(attributes):
    def converted(trace, number, parent, kind, given, got):
        status = {"code": 2, "message": written.FAULT} if kind == "tool" else {}
        return span(attributes(kind, given, got), int(number), parent, trace, status=status)

    return [otlp(converted(*each) | {"name": "lookup"}) for each in written.SPANS]


def mlflow(kind, given, got):
    if kind == "llm":
        given, got = {"messages": CHAT[:given], "tools": [DEFINED]}, written.completion(got)
    values = {"spanType": kind.upper(), "spanInputs": given, "spanOutputs": got}
    values |= {"chat.tokenUsage": {"input_tokens": 10}} if kind == "llm" else {}
    return {f"mlflow.{name}": json.dumps(value) for name, value in values.items()}


def ai_sdk(kind, given, got):
    values = {"ai.telemetry.metadata.sessionId": "chat-1"}
    if kind == "tool":
        return values | {"ai.operationId": "ai.toolCall", "ai.toolCall.id": "c1"}
    if kind == "agent":  # it repeats the tokens of the calls inside it
        values |= {"ai.prompt": {"prompt": given}, "ai.response.text": got}
        return values | {"ai.operationId": "ai.streamText", "ai.usage.inputTokens": 20}
    called = [{"toolCallId": "c1", "toolName": "lookup", "input": json.dumps(written.ARGUMENTS)}]
    return values | {
        "ai.operationId": "ai.streamText.doStream",
        "ai.prompt.messages": CHAT[:given],
        "ai.prompt.tools": [{"type": "function", "name": "lookup", "inputSchema": SCHEMA}],
        "ai.response.text": CHAT[got]["content"],
        "ai.response.toolCalls": called if got == 2 else None,
        "ai.usage.inputTokens": 10,
    }


def langfuse_sdk(kind, given, got):
    if kind == "llm":
        given, got = {"messages": CHAT[:given], "tools": [DEFINED]}, CHAT[got]
    values = {"type": kind.replace("llm", "generation"), "input": given, "output": got}
    values["usage_details"] = {"input": 2, "input_cache_read": 8} if kind == "llm" else None
    return {f"langfuse.observation.{name}": value for name, value in values.items()}


def bare(kind, given, got):
    operation = {"llm": "chat", "tool": "execute_tool"}.get(kind, "invoke_agent")
    values = {"gen_ai.operation.name": operation, "gen_ai.tool.definitions": [DEFINED]}
    return values | {"gen_ai.usage.input_tokens": 10 if kind == "llm" else None}


def log_records(has_ids=True):
    """A record for each message, as OpenTelemetry's instrumentation of OpenAI writes them."""
    for trace, number, _, kind, given, got in written.SPANS:
        if kind == "llm":
            bodies = [(f"gen_ai.{each['role']}.message", dict(each)) for each in CHAT[:given]]
            for _, body in bodies:
                body |= {"role": None, "id": body.pop("tool_call_id", None)}
            records = [
                {"eventName": name, "body": boxed(body), "timeUnixNano": str(START + 9 * given + n)}
                | ({"traceId": trace, "spanId": number} if has_ids else {})
                for n, (name, body) in enumerate(
                    [*bodies, ("gen_ai.choice", {"message": CHAT[got]})]
                )
            ]
            yield {"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}


def langsmith_query():
    for run in written.runs():
        parent, extra = run.pop("parent_run_id"), {"invocation_params": {"tools": [DEFINED]}}
        usage = {"usage_metadata": {"input_tokens": run.pop("prompt_tokens")}}
        run |= {"run_type": run["run_type"].upper(), "parent_run_ids": [parent] if parent else []}
        yield run | {"extra": extra, "metadata": usage, "thread_id": "chat-1"}


LOGS = {
    "tempo": tempo(),
    "jaeger": jaeger(),
    "phoenix": lines(phoenix_rows()),
    "phoenix-csv": table(list(phoenix_rows())),
    "mlflow": by_convention(mlflow),
    "ai-sdk": by_convention(ai_sdk),
    "langfuse-sdk": by_convention(langfuse_sdk),
    "log-records": [*log_records(), *by_convention(bare)],
    "overlapping-files": [*log_records(), *by_convention(bare)] * 2,
    "langsmith-query": list(langsmith_query()),
}


@pytest.mark.parametrize("name", LOGS)
def test_each_export_gives_the_conversation_with_its_tools_and_tokens(read, name):
    logs, [found] = read(LOGS[name], "log.csv" if "csv" in name else "log.json")
    assert told(found.messages).replace("The span failed.", written.FAULT) == WHOLE
    assert (found.tools, found.metadata["input_tokens"]) == ([DEFINED], 30)
    assert (logs.skipped, logs.notes, found.error) == ([], [], None)


@pytest.mark.parametrize("has_ids", [True, False])
def test_log_records_are_enough_without_their_spans(read, has_ids):
    _, [found] = read(list(log_records(has_ids)))
    assert told(found.messages) == WHOLE.replace("!", "")


def test_one_of_mlflows_traces_is_read_from_its_own_json(read):
    spans = [{"trace_id": "t", "span_id": "1", "attributes": mlflow("llm", 2, 4)}]
    about = {"trace_metadata": {"mlflow.trace.session": "chat-1"}}
    _, [found] = read(document({"info": about, "data": {"spans": spans}}))
    assert (found.id, found.output) == ("chat-1", written.SORRY)


def test_a_spans_events_may_hold_its_messages_as_parts(read):
    def event(name, **values):
        return {"name": f"gen_ai.{name}", "attributes": pairs(values)}

    use = {"toolUse": {"toolUseId": "a", "name": "track", "input": {"n": 1}}}
    asked = [event("user.message", content=[{"text": "hi"}]), event("choice", message=[use])]
    ran = [event("tool.message", content={"n": 1}), event("choice", message=[{"text": "here"}])]
    call = span({"gen_ai.operation.name": "chat"}, events=asked)
    _, [found] = read([otlp(call, span({"gen_ai.operation.name": "execute_tool"}, 2, events=ran))])
    assert told(found.messages) == "U:hi|C:a=1|T:a=here"


def test_a_call_that_is_printed_into_text_is_still_a_call(read):
    printed = "ResponseFunctionToolCall(arguments='{\"n\": 1}', call_id='a', name='track', "
    printed += "type='function_call')"
    reply = [{"role": "assistant", "parts": [{"type": "text", "content": printed}]}]
    _, [found] = read(
        [otlp(span(HELLO | {"gen_ai.output.messages": reply, "gen_ai.request.model": "m"}))]
    )
    assert told(found.messages) == "U:hi|C:a=1"


def test_the_whole_request_stands_in_for_attributes_that_were_dropped(read):
    values = {"openinference.span.kind": "LLM", "output.value": written.completion(6)}
    values |= flat("llm.input_messages.5.message", CHAT[5])
    _, [found] = read(
        [otlp(span(values | {"input.value": {"messages": CHAT[:6]}}, droppedAttributesCount=9))]
    )
    assert (found.messages, found.unread) == (CHAT, {})
    _, [found] = read([otlp(span(values, droppedAttributesCount=9))])
    assert found.unread == {"attributes that the SDK dropped": 1}


@pytest.mark.parametrize(
    ("counts", "wanted"),
    [
        ({"input_tokens": 100, "cache_read.input_tokens": 80, "output_tokens": 9}, (100, 9)),
        ({"input_tokens": 20, "cache_read_input_tokens": 80, "output_tokens": 9}, (100, 9)),
        ({"input_tokens": 90, "cache_write_input_tokens": 10, "total_tokens": 100}, (100, None)),
        (
            {"input_tokens": 1, "output_tokens": 5, "reasoning_tokens": 4, "total_tokens": 10},
            (1, 9),
        ),
        (
            {"input_tokens": 1, "output_tokens": 9, "reasoning_tokens": 4, "total_tokens": 10},
            (1, 9),
        ),
    ],
)
def test_cached_and_reasoning_tokens_count_once(read, counts, wanted):
    values = HELLO | flat("gen_ai.usage", counts) | {"gen_ai.operation.name": "chat"}
    _, [found] = read([otlp(span(values))])
    assert (found.metadata["input_tokens"], found.metadata.get("output_tokens")) == wanted


def test_langfuses_scores_name_their_subject(read):
    def score(value, **subject):
        return {"name": f"n{value}", "dataType": "NUMERIC", "value": value, "subject": subject}

    scores = [score(1, kind="trace", id="t2"), score(2, kind="session", id="chat-1")]
    scores.append(score(3, kind="observation", id="2", traceId="t1"))
    logs, [found] = read(written.observations(sessionId="chat-1") + scores)
    assert (found.metadata["scores"], logs.skipped) == ({"n1": 1, "n2": 2, "n3": 3}, [])


def test_langsmiths_feedback_scores_its_run(read):
    feedback = {
        "key": "helped",
        "score": 1,
        "comment": "Kind.",
        "run_id": "5",
        "feedback_source": {},
    }
    _, [found] = read([*written.runs(), feedback])
    assert (found.score, found.reason) == (1, "Kind.")


def test_results_that_autogen_lists_beside_their_message_are_read(read):
    result = json.dumps({"content": "lost", "call_id": "c1", "is_error": True})
    values = written.openinference("llm", 3, 4) | flat(
        "llm.input_messages.3", {"message": {"role": "function"}, "function": [result]}
    )
    _, [found] = read([otlp(span(values))])
    assert "|C:c1=7|T:c1=lost!|" in told(found.messages)


def test_the_words_that_autogen_keeps_beside_its_calls_are_read(read):
    values = written.openinference("llm", 2, 2) | {"output.value": {"thought": "Let me look."}}
    _, [found] = read([otlp(span(values))])
    assert found.messages[-1] == CHAT[2] | {"content": "Let me look."}


def test_an_odd_span_costs_only_itself(read):
    good = span(HELLO | {"gen_ai.operation.name": "chat"})
    logs, [found] = read([otlp("odd", good, span({}, 2) | {"attributes": 7, "events": [None]})])
    assert (found.output, len(logs.skipped), found.unread.total()) == ("hello", 1, 1)


def test_traces_of_other_work_are_no_lost_conversations(read):
    health = span({"http.route": "/health", "db.query.text": "SELECT 1"}, 2, trace="h")
    embedding = span({"gen_ai.operation.name": "embeddings", "input.value": "a b"}, 3, trace="e")
    good = span(HELLO | {"gen_ai.operation.name": "chat"})
    logs, [_] = read([otlp(health, embedding, good), {"resourceMetrics": []}])
    assert (logs.skipped, logs.notes) == ([], [])


def test_a_span_with_unknown_content_is_unread_unless_the_conversation_has_that(read):
    good = span(
        HELLO | {"gen_ai.output.messages": chat("A:hello you"), "gen_ai.request.model": "m"}
    )
    _, [found] = read([otlp(good, span({"acme.reply": "hello you", "acme.prompt": "be kind"}, 2))])
    assert found.unread == {'attribute "acme.prompt"': 1}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"gen_ai.operation.name": "chat"}, "Switch on the capture"),
        (
            {"gen_ai.operation.name": "chat", "acme.prompt": "be kind"},
            "not understood.*acme.prompt",
        ),
        ({"input.value": {"ticket": 1, "body": "a b"}}, "not understood.*input of span"),
    ],
)
def test_a_refusal_names_the_true_cause(read, values, cause):
    with pytest.raises(InputError, match=cause):
        read([otlp(span(values))])


@pytest.mark.parametrize("unit", [1, 10**3, 10**6, 10**9])
def test_a_times_unit_is_told_by_its_size(unit):
    assert nanoseconds(START // unit) == nanoseconds(str(START // unit)) == START


def live_span(sent, received, **more):
    sides = {"input": {"messages": sent}, "output": {"messages": received}}
    return {"span_id": "1", "span_kind": "llm", **sides, **more}


def test_a_live_case_never_holds_the_recorded_answer():
    record = record_of(
        "t", [live_span([said("", "hi")], [said("reasoning", "Hm."), said("", "hello")])]
    )
    assert (record["input"], record["output"]) == (chat("U:hi"), "hello")


def test_a_live_case_has_tools_and_their_calls_in_the_one_shape():
    defined = [{"name": "lookup", "schema": SCHEMA}]
    record = record_of(
        "t", [live_span(written.DATADOG[:4], [written.DATADOG[4]], tool_definitions=defined)]
    )
    assert (record["input"], record["tools"]) == (CHAT[:4], [DEFINED])


def test_a_live_case_is_never_a_sub_agents_call_or_an_unread_one():
    inner = live_span(chat("S:a|U:b|A:c|U:d"), chat("A:e"), span_id="3", parent_id="2")
    spans = [live_span(chat("U:hi"), chat("A:hello")), {"span_id": "2", "span_kind": "tool"}, inner]
    assert record_of("t", spans)["output"] == "hello"
    assert (
        record_of("t", [live_span([said("user", "hi"), said("oracle", "x")], chat("A:b"))]) is None
    )


def test_live_traces_of_one_session_are_one_conversation():
    [found] = conversations_of(written.datadog_spans())
    assert (found.id, told(found.messages)) == ("chat-1", WHOLE)
