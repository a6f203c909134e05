"""Logs in which something looks like what it is not."""

import json

import pytest

from llmobs_tui.engine.core.conversation import DOUBTS, text_of, tool_calls_of
from llmobs_tui.engine.data.logs.format import LogOptions
from llmobs_tui.engine.data.logs.reading import read_logs

ASK, ANSWER = "Is room 4 free?", "Yes, until noon."
USER, REPLY = {"role": "user", "content": ASK}, {"role": "assistant", "content": ANSWER}
REQUEST = {"model": "m", "messages": [USER]}
PLAIN = [f"user: {ASK}", f"assistant: {ANSWER}"]
WITH_TOOL = [f"user: {ASK}", "assistant: look", "tool: free", f"assistant: {ANSWER}"]


@pytest.fixture
def read(tmp_path):
    def read(*records):
        (path := tmp_path / "log.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
        [conversation] = read_logs([path], LogOptions()).conversations()
        return conversation

    return read


def told(conversation):
    return [
        f"{each['role']}: {text_of(each) or ' '.join(c.name for c in tool_calls_of(each))}"
        for each in conversation.messages
    ]


def asks(*rooms, call_id="k"):
    functions = [{"name": "look", "arguments": json.dumps({"room": room})} for room in rooms]
    calls = [{"id": call_id, "type": "function", "function": each} for each in functions]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def step(second, kind, given, gave, **more):
    """An observation of Langfuse's, inside the one that starts at second 0."""
    return {
        "id": f"s{second}",
        "traceId": "t",
        "type": kind,
        "name": "look" if kind == "TOOL" else "chat",
        "startTime": f"2026-05-01T09:00:0{second}Z",
        "parentObservationId": "s0" if second else None,
        "input": given,
        "output": gave,
    } | more


def line(number, kind, content, **more):
    """Of a session of Claude Code's."""
    message = {"role": kind, "content": content, "id": f"m{number}"}
    facts = {"sessionId": "s", "uuid": f"u{number}", "parentUuid": f"u{number - 1}"}
    return facts | {"type": kind, "message": message} | more


def as_json(role, **part):
    return {"role": role, "content": json.dumps([part])}


GEMINI_STEPS = [
    {"role": "user", "parts": [{"text": ASK}]},
    {"role": "model", "parts": [{"function_call": {"name": "look", "args": {}}}]},
    {"role": "user", "parts": [{"function_response": {"name": "look", "response": "free"}}]},
]
GEMINI_REPLY = {"candidates": [{"content": {"role": "model", "parts": [{"text": ANSWER}]}}]}
CHUNK = json.dumps({"choices": [{"delta": {"content": ANSWER}, "finish_reason": "stop"}]})
BEDROCK = {"schemaType": "ModelInvocationLog", "modelId": "m"}
READ_RIGHTLY = {
    "parts as JSON text": (
        [
            {
                "messages": [
                    as_json("user", type="text", text=ASK),
                    as_json("assistant", type="tool_use", id="k", name="look", input={}),
                    as_json("user", type="tool_result", tool_use_id="k", content="free"),
                    REPLY,
                ]
            }
        ],
        WITH_TOOL,
    ),
    "a chat as one text": (
        [step(0, "GENERATION", f"system: Be brief.\nuser: {ASK}", ANSWER)],
        ["system: Be brief.", *PLAIN],
    ),
    "a list with the newest first": (
        [{"messages": [REPLY | {"created_at": 1777626002}, USER | {"created_at": 1777626001}]}],
        PLAIN,
    ),
    "rows with falling ids": (
        [REPLY | {"id": 2, "chat_id": "c"}, USER | {"id": 1, "chat_id": "c"}],
        PLAIN,
    ),
    "a stream that opens with a comment": (
        [{"request": REQUEST, "response": f": waiting\n\ndata: {CHUNK}\n\n"}],
        PLAIN,
    ),
    "a prompt to Bedrock": (
        [
            BEDROCK
            | {"input": {"inputBodyJson": {"prompt": ASK}}}
            | {"output": {"outputBodyJson": {"generation": ANSWER}}}
        ],
        PLAIN,
    ),
    "functions that Gemini's SDK ran": (
        [
            {
                "request": {"model": "m", "contents": ASK},
                "response": GEMINI_REPLY | {"automatic_function_calling_history": GEMINI_STEPS},
            }
        ],
        WITH_TOOL,
    ),
    "an observation in the user's role": (
        [
            step(0, "AGENT", None, None),
            step(1, "GENERATION", [USER], act := {"role": "assistant", "content": "Action: look"}),
            step(2, "TOOL", "4", "free"),
            step(3, "GENERATION", [USER, act, {"role": "user", "content": "Seen: free"}], REPLY),
        ],
        [WITH_TOOL[0], "assistant: Action: look", *WITH_TOOL[1:]],
    ),
    "a reminder before what was typed": (
        [
            line(1, "user", f"<system-reminder>x</system-reminder>{ASK}"),
            line(2, "assistant", ANSWER),
        ],
        ["system: <system-reminder>x</system-reminder>", *PLAIN],
    ),
    "a command that the model answered": (
        [line(1, "user", "<command-name>/rooms</command-name>"), line(2, "assistant", ANSWER)],
        ["user: <command-name>/rooms</command-name>", PLAIN[1]],
    ),
}


@pytest.mark.parametrize(("records", "expected"), READ_RIGHTLY.values(), ids=READ_RIGHTLY)
def test_it_is_read_as_it_happened(read, records, expected):
    assert told(read(*records)) == expected


def test_a_structured_answer_that_is_a_list_stays_its_words(read):
    answer = json.dumps([{"type": "file", "url": "a.txt"}])
    assert read({"messages": [USER, {"role": "assistant", "content": answer}]}).output == answer


@pytest.mark.parametrize(
    ("record", "error"),
    [
        (step(0, "GENERATION", [USER], "Yes, un", level="ERROR", statusMessage="reset"), "reset"),
        ({"request": REQUEST, "status": 502, "response": "<html>Down</html>"}, "Status 502"),
        (BEDROCK | {"input": {"inputBodyJson": REQUEST}, "errorCode": "Throttled"}, "Throttled"),
        (
            {"request": REQUEST, "response": {"choices": [{"finish_reason": "content_filter"}]}},
            "content_filter",
        ),
    ],
)
def test_a_call_that_failed_gives_no_answer(read, record, error):
    conversation = read(record)
    assert conversation.output is None and error in conversation.error


@pytest.mark.parametrize(
    "text", ["__REDACTED__", "[object Object]", "content='Hi' additional_kwargs={}"]
)
def test_what_a_tracer_put_in_place_of_words_is_unread(read, text):
    conversation = read(step(0, "GENERATION", [USER], text))
    assert conversation.output is None and conversation.unread


def test_thinking_that_shows_only_in_the_providers_total_is_counted(read):
    usage = {"promptTokenCount": 5, "candidatesTokenCount": 10, "totalTokenCount": 45}
    reply = GEMINI_REPLY | {"usageMetadata": usage}
    found = read(step(0, "GENERATION", [USER], reply, usageDetails={"input": 5, "output": 10}))
    assert found.metadata["output_tokens"] == 40


def test_a_run_that_failed_and_was_tried_again_does_not_mark_the_good_result(read):
    result = {"role": "tool", "tool_call_id": "k", "content": "free"}
    conversation = read(
        step(0, "AGENT", None, None),
        step(1, "GENERATION", [USER], asks(4)),
        step(2, "TOOL", {"room": 4}, None, level="ERROR", statusMessage="timeout"),
        step(3, "TOOL", {"room": 4}, "free"),
        step(4, "GENERATION", [USER, asks(4), result], REPLY),
    )
    assert told(conversation) == WITH_TOOL and "is_error" not in conversation.messages[2]


def test_results_with_no_ids_go_to_the_calls_whose_runs_gave_them(read):
    calls, results = asks(4, 5, call_id=""), [{"role": "tool", "content": c} for c in ("no", "yes")]
    conversation = read(
        step(0, "AGENT", None, None),
        step(1, "GENERATION", [USER], calls),
        step(2, "TOOL", {"room": 5}, "no"),
        step(3, "TOOL", {"room": 4}, "yes"),
        step(4, "GENERATION", [USER, calls, *results], REPLY),
    )
    assert told(conversation)[2:4] == ["tool: yes", "tool: no"]


@pytest.mark.parametrize(
    ("records", "doubt"),
    [
        (
            [step(0, "AGENT", ASK, {"verdict": "blocked"}), step(1, "GENERATION", [USER], REPLY)],
            "lacks the model's last answer",
        ),
        (
            [
                {
                    "request": REQUEST,
                    "response": {"choices": [{"message": each}]},
                    "session_id": "s",
                }
                for each in ({"role": "assistant", "content": "No."}, REPLY)
            ],
            "answered twice",
        ),
        (
            [
                USER | {"chat_id": "c"},
                *(REPLY | {"chat_id": "c", "parent_id": "a", "id": n} for n in "bc"),
            ],
            "one parent",
        ),
    ],
)
def test_where_two_readings_remain_the_row_says_so(read, records, doubt):
    assert doubt in " ".join(read(*records).metadata[DOUBTS])


def test_a_page_of_one_conversations_rows_keeps_its_id_and_order(read):
    rows = [
        each | {"conversation_id": "c1", "created_at": 1_790_000_000 + n}
        for n, each in enumerate((USER, REPLY))
    ]
    conversation = read({"data": rows[::-1]})
    assert (conversation.id, told(conversation)) == ("c1", PLAIN)


def test_observations_under_a_tables_headings_are_one_conversation(read):
    span = {"Trace ID": "t", "Parent Observation ID": None}
    call = {"ID": "1", "Type": "GENERATION", "Input": [USER], "Output": REPLY}
    step = {"ID": "2", "Type": "SPAN", "Name": "log"}
    assert told(read(span | call, span | step)) == PLAIN
