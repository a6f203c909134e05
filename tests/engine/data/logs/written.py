"""One model-written conversation, as each tool would log it: two turns, and a tool that fails."""

import csv
import gzip
import io
import json
import struct
import zlib

import msgpack
import pyarrow
import yaml
import zstandard
from pyarrow import parquet

from llmobs_tui.engine.core.conversation import tool_calls_of

RULES, ASK, SORRY = "Be brief.", "Where is order 7? 🚲", "I cannot find it."
THANKS, BYE, FAULT = "Thanks anyway.", "Goodbye.", "no such order"
ARGUMENTS = {"order": 7}
START = 1_790_000_000 * 10**9


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id="c1", name="lookup", arguments=ARGUMENTS):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}


CHAT = [
    said("system", RULES),
    said("user", ASK),
    said("assistant", None, tool_calls=[call()]),
    said("tool", FAULT, tool_call_id="c1"),
    said("assistant", SORRY),
    said("user", THANKS),
    said("assistant", BYE),
]
# Each span's trace, id, parent, kind, input and output. A number is a place in the chat.
SPANS = [
    ("t1", "1", None, "agent", ASK, SORRY),
    ("t1", "2", "1", "llm", 2, 2),
    ("t1", "3", "1", "tool", ARGUMENTS, None),
    ("t1", "4", "1", "llm", 4, 4),
    ("t2", "5", None, "agent", THANKS, BYE),
    ("t2", "6", "5", "llm", 6, 6),
]


def spelled(tool_call, tool_result, text=said):
    """The chat with its messages in another shape."""
    plain = [text(each["role"], each["content"]) for each in CHAT]
    return [*plain[:2], tool_call, tool_result, *plain[4:]]


def parts(role, *given):
    return {"role": role, "parts": list(given)}


GENAI = spelled(
    parts("assistant", {"type": "tool_call", "id": "c1", "name": "lookup", "arguments": ARGUMENTS}),
    parts("user", {"type": "tool_call_response", "id": "c1", "result": FAULT}),
    lambda role, text: parts(role, {"type": "text", "content": text}),
)
DATADOG = spelled(
    said("assistant", "", tool_calls=[{"name": "lookup", "arguments": ARGUMENTS, "tool_id": "c1"}]),
    said("tool", "", tool_results=[{"name": "", "result": FAULT, "tool_id": "c1"}]),
)
ANTHROPIC = spelled(
    said("assistant", [{"type": "tool_use", "id": "c1", "name": "lookup", "input": ARGUMENTS}]),
    said(
        "user", [{"type": "tool_result", "tool_use_id": "c1", "content": FAULT, "is_error": True}]
    ),
    lambda role, text: said(role, [{"type": "text", "text": text}]),
)[1:]
RESPONSES = spelled(
    {"type": "function_call", "id": "fc_1", "call_id": "c1"} | call()["function"],
    {"type": "function_call_output", "call_id": "c1", "output": FAULT},
    lambda role, text: said(role, [{"type": "output_text", "text": text}], type="message"),
)
INSPECT = spelled(
    said("assistant", "", tool_calls=[{"id": "c1", "function": "lookup", "arguments": ARGUMENTS}]),
    said("tool", "", tool_call_id="c1", error={"type": "unknown", "message": FAULT}),
)


def constructed(role, content, **more):
    name = {"user": "Human", "assistant": "AI"}.get(role, role.title()) + "Message"
    path = ["langchain", "schema", "messages", name]
    return {"lc": 1, "type": "constructor", "id": path, "kwargs": {"content": content, **more}}


LANGCHAIN = spelled(
    constructed("assistant", "", tool_calls=[{"name": "lookup", "args": ARGUMENTS, "id": "c1"}]),
    constructed("tool", FAULT, tool_call_id="c1", status="error"),
    constructed,
)


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def document(value):
    return json.dumps(value, indent=2).encode()


def table(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}))
    writer.writeheader()
    writer.writerows(map(as_cells, rows))
    return text.getvalue().encode()


def as_cells(row):
    return {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()}


def columnar(rows):
    names = {name: None for row in rows for name in row}
    sink = io.BytesIO()
    parquet.write_table(pyarrow.table({n: [row.get(n) for row in rows] for n in names}), sink)
    return sink.getvalue()


def zstandard_zip(members, stated_size=None):
    """Pairs of a name and bytes. Each is packed in two frames, as Inspect packs large ones."""
    body = index = b""
    for name, data in members:
        packed = zstandard.compress(data[:20]) + zstandard.compress(data[20:])
        sizes = (zlib.crc32(data), len(packed), stated_size or len(data), len(name), 0)
        about = struct.pack("<5H3I2H", 63, 0, 93, 0, 33, *sizes)
        place = struct.pack("<3H2I", 0, 0, 0, 0, len(body))
        index += b"PK\1\2\x3f\0" + about + place + name.encode()
        body += b"PK\3\4" + about + name.encode() + packed
    count = len(members)
    return (
        body
        + index
        + b"PK\5\6"
        + struct.pack("<4H2IH", 0, 0, count, count, len(index), len(body), 0)
    )


def flat(prefix, value):
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for name, each in pairs for k, v in flat(f"{prefix}.{name}", each).items()}
    return {} if value is None else {prefix: value}


def genai(kind, given, got):
    if kind == "llm":
        return {
            "gen_ai.operation.name": "chat",
            "gen_ai.system_instructions": json.dumps(GENAI[0]["parts"]),
            "gen_ai.input.messages": json.dumps(GENAI[1:given]),
            "gen_ai.output.messages": json.dumps([GENAI[got]]),
            "gen_ai.usage.input_tokens": 10,
        }
    operation = "execute_tool" if kind == "tool" else "invoke_agent"
    return {"gen_ai.operation.name": operation, "gen_ai.conversation.id": "chat-1"}


def openinference(kind, given, got):
    def wrapped(messages):
        return [
            {
                "message": each
                | {"tool_calls": [{"tool_call": c} for c in each.get("tool_calls", ())]}
            }
            for each in messages
        ]

    values = {"openinference.span.kind": kind.upper(), "session.id": "chat-1"}
    if kind == "llm":
        values |= flat("llm.input_messages", wrapped(CHAT[:given]))
        values |= flat("llm.output_messages", wrapped([CHAT[got]]))
        return values | {"llm.token_count.prompt": 10}
    return values | {"input.value": given if kind == "agent" else json.dumps(given)}


def openllmetry(kind, given, got):
    if kind != "llm":
        return {"session.id": "chat-1", "traceloop.span.kind": kind}
    values = flat("gen_ai.prompt", CHAT[:given]) | flat("gen_ai.completion", [CHAT[got]])
    values = {name.replace(".function.", "."): value for name, value in values.items()}
    return values | {"llm.request.type": "chat", "gen_ai.usage.prompt_tokens": 10}


def otlp(convention):
    """A line a span, with children before their parents."""
    spans = [
        {
            "traceId": trace,
            "spanId": span,
            "parentSpanId": parent or "",
            "name": "lookup" if kind == "tool" else kind,
            "startTimeUnixNano": str(START + int(span)),
            "status": {"code": 2, "message": FAULT} if kind == "tool" else {},
            "attributes": [
                {"key": key, "value": {"intValue" if value == 10 else "stringValue": str(value)}}
                for key, value in convention(kind, given, got).items()
            ],
        }
        for trace, span, parent, kind, given, got in reversed(SPANS)
    ]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]} for span in spans]


def datadog_spans():
    for trace, span, parent, kind, given, got in SPANS:
        sides = {"input": {"value": given}, "output": {"value": got}}
        if kind == "llm":
            sides = {"input": {"messages": DATADOG[:given]}, "output": {"messages": [DATADOG[got]]}}
        yield {
            "trace_id": trace,
            "span_id": span,
            "parent_id": parent or "undefined",
            "session_id": "chat-1",
            "name": "lookup" if kind == "tool" else kind,
            "start_ns": START + int(span),
            "status": "error" if kind == "tool" else "ok",
            "meta": sides | {"span": {"kind": kind}},
            "metrics": {"input_tokens": 10},
        }


def datadog_requests():
    score = {"label": "helped", "score_value": 0.5, "join_on": {"span": {"span_id": "5"}}}
    spans = [{"event_type": "span", "spans": [span]} for span in datadog_spans()]
    return [{"data": {"attributes": {"metrics": [score]}}}, spans[:3], spans[3:]]


def datadog_msgpack():
    def outer(span):
        moved = {"span_id": int(span.pop("span_id")), "start": span.pop("start_ns")}
        moved |= {"error": int(span.pop("status") == "error"), "trace_id": 9, "duration": 1}
        return moved | {"name": "request", "meta_struct": {"_llmobs": msgpack.packb(span)}}

    spans = [outer(span) for span in datadog_spans()]
    query = {"name": "sql", "span_id": 99, "trace_id": 9, "start": START, "duration": 1}
    return msgpack.packb([[*spans[:4], query]]) + msgpack.packb([spans[4:]])


def observations(**more):
    return [
        {
            "id": span,
            "traceId": trace,
            "parentObservationId": parent,
            "type": "GENERATION" if kind == "llm" else kind.upper(),
            "name": "lookup" if kind == "tool" else kind,
            "startTime": f"2026-08-01T10:00:0{span}.000Z",
            "level": "ERROR" if kind == "tool" else "DEFAULT",
            "input": json.dumps(json.dumps({"messages": CHAT[:given]} if kind == "llm" else given)),
            "output": json.dumps(CHAT[got] if kind == "llm" else got),
            "usageDetails": {"input": "10"},
            **more,
        }
        for trace, span, parent, kind, given, got in reversed(SPANS)
    ]


def langfuse_download(trace, is_current):
    score = {"name": "helped", "value": 0.5, "traceId": trace, "dataType": "NUMERIC"}
    scores = [score] if trace == "t2" else []
    if is_current:
        own = [each for each in observations(sessionId="chat-1") if each["traceId"] == trace]
        return document({"observations": own, "scores": scores})
    about = {"id": trace, "sessionId": "chat-1", "input": None, "scores": scores}
    own = [each for each in observations() if each["traceId"] == trace]
    return document({"trace": about, "observations": own})


def snake_case(row):
    return {"".join(f"_{c.lower()}" if c.isupper() else c for c in k): v for k, v in row.items()}


def runs():
    for trace, span, parent, kind, given, got in SPANS:
        inputs, outputs = {"input": str(given)}, {"output": got}
        if kind == "llm":
            inputs = {"messages": [LANGCHAIN[:given]]}
            outputs = {"generations": [[{"text": "", "message": LANGCHAIN[got]}]]}
        yield {
            "id": span,
            "trace_id": trace,
            "parent_run_id": parent,
            "session_id": "the-project",
            "run_type": "chain" if kind == "agent" else kind,
            "name": "lookup" if kind == "tool" else kind,
            "start_time": f"2026-08-01T10:00:0{span}",
            "extra": {"metadata": {"thread_id": "chat-1"}},
            "inputs": inputs,
            "outputs": outputs,
            "error": FAULT if kind == "tool" else None,
            "prompt_tokens": 10,
            "feedback_stats": {"helped": {"n": 1, "avg": 0.5}} if span == "5" else None,
        }


def as_the_cli_writes(run):
    renamed = {"run_id": run.pop("id"), "custom_metadata": run.pop("extra")["metadata"]}
    return renamed | {"token_usage": {"prompt_tokens": run.pop("prompt_tokens")}} | run


def uploads():
    for run in runs():
        ended = {"id": run["id"], "end_time": run["start_time"], "outputs": run.pop("outputs")}
        yield {"post": [run]}
        yield {"patch": [ended | {"parent_run_id": run["parent_run_id"]}]}


def completion(place):
    choices = [{"index": 0, "message": CHAT[place]}]
    return {"id": f"r{place}", "choices": choices, "usage": {"prompt_tokens": 10}}


def responses_calls():
    """The provider keeps the history, so each call sends only what is new."""
    for first, place in ((1, 2), (3, 4), (5, 6)):
        request = {"model": "m", "instructions": RULES, "input": RESPONSES[first:place]}
        request["previous_response_id"] = f"resp_{place - 2}" if place > 2 else None
        response = {"id": f"resp_{place}", "output": [RESPONSES[place]]}
        yield {"request": request, "response": response | {"usage": {"input_tokens": 10}}}


SAMPLE = {"id": "chat-1", "epoch": 1, "messages": INSPECT, "scores": {"helped": {"value": "P"}}}
INSPECT_HEADER = {"version": 2, "eval": {"task": "desk", "scorers": [{"name": "helped"}]}}
PROMPTFOO_ROW = {
    "id": "0b1c",
    "testIdx": 0,
    "promptIdx": 0,
    "testCase": {"description": "chat-1"},
    "prompt": {"raw": json.dumps(CHAT[:-1])},
    "response": {"output": BYE},
    "score": 0.5,
    "error": "Expected a refund",
    "failureReason": 1,
}
ROW = {"id": "chat-1", "messages": CHAT}
BLOB_SCORE = {"trace_id": "t2", "name": "helped", "value": 0.5, "data_type": "NUMERIC"}
BATCH_REPLY = {"status_code": 200, "body": completion(6)}

# By name: the files, the format that they are, and which of these it can record:
# "e" that a tool failed, "s" a score, "t" the tokens of all three calls.
LOGS = {
    "genai": ({"a.jsonl": lines(otlp(genai))}, "opentelemetry", "et"),
    "openinference": ({"a.jsonl": lines(otlp(openinference))}, "opentelemetry", "et"),
    "openllmetry": (
        {"a.log.gz": gzip.compress(lines(otlp(openllmetry)), mtime=0)},
        "opentelemetry",
        "et",
    ),
    "datadog": ({"a.jsonl": lines(datadog_requests())}, "datadog", "est"),
    "datadog-msgpack": ({"a.bin": datadog_msgpack()}, "datadog", "et"),
    "langfuse-older": (
        {f"{t}.json": langfuse_download(t, False) for t in ("t1", "t2")},
        "langfuse",
        "est",
    ),
    "langfuse-current": (
        {f"{t}.json": langfuse_download(t, True) for t in ("t1", "t2")},
        "langfuse",
        "est",
    ),
    "langfuse-table": ({"a.csv": table(observations(sessionId="chat-1"))}, "langfuse", "et"),
    "langfuse-blob": (
        {
            "observations_v2/a.parquet": columnar(
                list(map(snake_case, observations(sessionId="chat-1")))
            ),
            "scores/a.jsonl": lines([BLOB_SCORE]),
        },
        "langfuse",
        "est",
    ),
    "langsmith": ({"a.json": document(list(runs()))}, "langsmith", "est"),
    "langsmith-cli": ({"a.jsonl": lines(map(as_the_cli_writes, runs()))}, "langsmith", "est"),
    "langsmith-uploads": ({"a.jsonl": lines(uploads())}, "langsmith", "est"),
    "langsmith-bulk": ({"a.parquet": columnar(list(map(as_cells, runs())))}, "langsmith", "est"),
    "inspect-json": ({"a.json": document(INSPECT_HEADER | {"samples": [SAMPLE]})}, "inspect", "es"),
    "inspect-eval": (
        {
            "a.eval": zstandard_zip(
                [
                    ("samples/chat-1_epoch_1.json", document(SAMPLE | {"messages": INSPECT[:2]})),
                    ("samples/chat-1_epoch_1.json", document(SAMPLE)),
                    ("header.json", document(INSPECT_HEADER)),
                ]
            )
        },
        "inspect",
        "es",
    ),
    "promptfoo": (
        {
            "a.yaml": yaml.dump(
                {"evalId": "e", "results": {"version": 3, "results": [PROMPTFOO_ROW]}}
            ).encode()
        },
        "promptfoo",
        "s",
    ),
    "openai": ({"a.jsonl": lines([ROW])}, "openai-messages", ""),
    "openai-items": (
        {"a.json": document({"id": "chat-1", "items": RESPONSES})},
        "openai-messages",
        "",
    ),
    "openai-calls": (
        {
            "a.jsonl": lines(
                {"request": {"messages": CHAT[:n]}, "response": completion(n)} for n in (2, 4, 6)
            )
        },
        "calls",
        "t",
    ),
    "openai-responses": ({"a.jsonl": lines(responses_calls())}, "calls", "t"),
    "openai-batch": (
        {
            "a-output.jsonl": lines(
                [{"custom_id": "chat-1", "response": BATCH_REPLY, "error": None}]
            ),
            "b-input.jsonl": lines([{"custom_id": "chat-1", "body": {"messages": CHAT[:-1]}}]),
        },
        "calls",
        "",
    ),
    "anthropic": (
        {"a.jsonl": lines([ROW | {"system": RULES, "messages": ANTHROPIC}])},
        "anthropic-messages",
        "e",
    ),
    "table": (
        {"a.csv": table([{"id": "chat-1", "dialog": CHAT, "score": "50%"}])},
        "openai-messages",
        "s",
    ),
    "message-rows": (
        {"a.csv": table([each | {"thread_id": "chat-1"} for each in CHAT])},
        "message-rows",
        "",
    ),
    "results": (
        {"a.jsonl": lines([{"id": "chat-1", "input": CHAT[:-1], "output": BYE}])},
        "results",
        "",
    ),
}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def tool_names(conversation):
    return [call.name for message in conversation.messages for call in tool_calls_of(message)]


def failed_results(conversation):
    return [place for place, message in enumerate(conversation.messages) if message.get("is_error")]
