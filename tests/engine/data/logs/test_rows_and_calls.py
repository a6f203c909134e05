"""The formats that are not spans: tables, logs of calls, and Claude Code's sessions."""

import json

import pytest

from llmobs_tui.engine.core.conversation import text_of
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.data.logs import LogOptions, read_logs
from tests.engine.data.logs.written import BYE, CHAT, completion, lines, runs, said, table, write

HALF = {"type": "content_block_delta", "delta": {"text": "Re"}}
TOOL = {"type": "function", "function": {"name": "lookup", "parameters": {"type": "object"}}}


def read(folder, rows, saved=lines, **columns):
    name = "a.csv" if saved is table else "a.jsonl"
    logs = read_logs([write(folder, {name: saved(rows)}) / name], LogOptions(columns))
    return list(logs.conversations()), logs


def texts(conversation):
    return [text_of(message) for message in conversation.messages]


def message_row(chat, second, sender, body):
    return {
        "Chat ID": chat,
        "SENT_AT": f"2026-08-01 10:00:0{second}",
        "Sender": sender,
        "Body": body,
    }


ROWS = [
    message_row("a", 1, "CUSTOMER", "Hi"),
    message_row("b", 1, "Customer", "Hey"),
    message_row("a", 1, "Bot", "Hello"),
    message_row("a", 2, "Supervisor", "Careful"),
    message_row("a", 3, "Bot", "None"),
]


@pytest.mark.parametrize("rows", [ROWS, ROWS[::-1], ROWS[:4] + ROWS[2:]])
def test_a_table_of_messages_is_read_in_any_order_and_spelling(tmp_path, rows):
    found, logs = read(tmp_path, rows, table)
    assert {each.id: texts(each) for each in found} == {
        "a": ["Hi", "Hello", '[unread: role "supervisor"]', "None"],
        "b": ["Hey"],
    }
    assert list(logs.unread) == ['role "supervisor"']


@pytest.mark.parametrize(
    "times", [("2/3/26 10:01", "2/3/26 10:00"), ["2026-03-02"] * 2, (2.5, 0.1)]
)
def test_an_order_that_the_times_do_not_settle_is_doubted(tmp_path, times):
    rows = [
        said(role, "Hi", chat_id=1, time=t) for role, t in zip(("bot", "user"), times, strict=True)
    ]
    [found], logs = read(tmp_path, rows)
    assert "the file's order" in found.metadata["doubts"][0]
    assert "more than one way" in logs.notes[0]


def test_messages_with_no_known_id_say_that_they_are_one_conversation(tmp_path):
    rows = [said("user", "Hi", ticket_id=7), said("user", "Hey", ticket_id=8)]
    [_], logs = read(tmp_path, rows)
    assert "such as ticket_id" in logs.notes[0]
    found, logs = read(tmp_path, rows, id="ticket_id")
    assert ([each.id for each in found], logs.notes) == (["7", "8"], [])


def test_a_warehouses_capitals_do_not_hide_a_format(tmp_path):
    [found], logs = read(
        tmp_path, [{k.upper(): v for k, v in run.items()} for run in runs()], table
    )
    assert (logs.format, texts(found)) == ("langsmith", [each["content"] or "" for each in CHAT])


def test_an_apis_pages_may_stand_one_on_a_line(tmp_path):
    pages = [{"runs": [run], "cursors": {"next": "a"}} for run in runs()]
    [found], logs = read(tmp_path, pages)
    assert (found.output, logs.skipped) == (BYE, [])


def test_a_row_of_the_wrong_width_costs_only_itself(tmp_path):
    data = b"input,output\na,b\nc,d,e,f\ng,h\ni,j\n"
    logs = read_logs([write(tmp_path, {"a.csv": data})])
    assert [each.output for each in logs.conversations()] == ["b", "h", "j"]
    assert [skip.place.line for skip in logs.skipped] == [3]


@pytest.mark.parametrize("saved", [lines, table])
def test_a_row_keeps_its_tools_and_tokens_through_an_import(tmp_path, saved):
    row = {"input": CHAT[:-1], "output": completion(6), "tools": [TOOL]}
    [found], _ = read(tmp_path, [row], saved)
    assert (found.messages, found.tools, found.metadata) == (CHAT, [TOOL], {"input_tokens": 10})
    assert read(tmp_path, [found.to_row()])[0] == [found]


def test_the_spans_of_an_unknown_tool_do_not_pose_as_conversations(tmp_path):
    span = {"span_id": "2", "span_parents": ["1"], "input": {"order": 7}, "output": "Found"}
    with pytest.raises(InputError, match="not understood: span of an unknown format"):
        read(tmp_path, [span])


def spend_log(place, **more):
    about = {"request_id": f"r{place}", "call_type": "acompletion", "spend": 0.5, "messages": "{}"}
    about["session_id"] = f"{place}" * 8 + "-0000-4000-8000-" + "0" * 12
    about["startTime"] = f"2026-08-01 10:00:0{place}"
    request = {"model": "m", "messages": CHAT[:place], "tools": [TOOL]}
    return about | {"proxy_server_request": request, "response": completion(place)} | more


@pytest.mark.parametrize("saved", [lines, table])
def test_litellms_calls_are_joined_though_it_makes_up_their_sessions(tmp_path, saved):
    embedding = spend_log(1, call_type="aembedding")
    rows = [spend_log(6), spend_log(4), embedding, spend_log(4), spend_log(2)]
    [found], logs = read(tmp_path, rows, saved)
    assert (found.messages, found.tools, logs.skipped) == (CHAT, [TOOL], [])
    assert (found.metadata["input_tokens"], found.metadata["cost_usd"]) == (30, 1.5)


def test_a_call_that_failed_or_was_not_recorded_says_so(tmp_path):
    cause = {"error_information": {"error_message": "Rate limit"}}
    [found], _ = read(tmp_path, [spend_log(2, response={}, status="failure", metadata=cause)])
    assert (found.output, found.error) == (None, "Rate limit")
    hidden = {"messages": [said("user", "redacted-by-litellm")]}
    for request in ({}, hidden):
        with pytest.raises(InputError, match="no message to a model is recorded"):
            read(tmp_path, [spend_log(2, proxy_server_request=request, response={})])


def test_a_calls_further_choices_are_kept_apart(tmp_path):
    choices = [{"message": said("assistant", text)} for text in ("Red", "Green")]
    call = {"request": {"messages": CHAT[:2]}, "response": {"choices": choices}}
    [found], _ = read(tmp_path, [call])
    assert (found.output, found.metadata["other_choices"]) == (
        "Red",
        [[said("assistant", "Green")]],
    )


@pytest.mark.parametrize(
    ("response", "output", "error", "unread"),
    [
        ({"text": "<think>So.</think>Red", "usage": {"input_tokens": 1}}, "Red", None, []),
        ({"object": "response", "status": "incomplete", "output": []}, None, None, []),
        ({"status_code": 500, "body": "Down"}, None, "Status 500: Down", []),
        ({"candidates": [{"finishReason": "SAFETY"}]}, None, "The model stopped: SAFETY", []),
        ([HALF, {"type": "error", "error": {"message": "Busy"}}], None, "Busy", []),
        ('{"tags": ["red"]}', '{"tags": ["red"]}', None, []),
        ({"made": [{"words": "Red"}]}, None, None, ["reply of an unknown shape"]),
    ],
)
def test_a_response_is_never_its_own_answer(tmp_path, response, output, error, unread):
    [found], logs = read(tmp_path, [{"request": {"messages": CHAT[:2]}, "response": response}])
    assert (found.output, found.error, list(logs.unread)) == (output, error, unread)


def test_a_logged_stream_with_no_end_is_doubted(tmp_path):
    call = {"request": {"messages": CHAT[:2]}, "response": [{"type": "message_start"}, HALF]}
    [found], _ = read(tmp_path, [call])
    assert (found.output, "cut off" in found.metadata["doubts"][0]) == ("Re", True)


def test_a_list_of_messages_of_several_conversations_is_not_one(tmp_path):
    rows = [said("user", "Hi", conversation_id=name) for name in "ab"]
    assert [each.id for each in read(tmp_path, [{"data": rows}])[0]] == ["a", "b"]


def test_a_column_of_earlier_turns_comes_before_the_input(tmp_path):
    rows = [
        {"chat_history": chat, "input": CHAT[5]["content"], "output": BYE}
        for chat in (CHAT[:5], CHAT)
    ]
    assert [each.messages for each in read(tmp_path, rows)[0]] == [CHAT, CHAT]


def line(uuid, parent, kind, content, reply=None, **more):
    message = said(kind, content, id=reply, usage={"input_tokens": 1, "cache_read_input_tokens": 9})
    about = {"sessionId": "s", "uuid": uuid, "parentUuid": parent, "type": kind}
    return about | {"message": message} | more


def use(name):
    return [{"type": "tool_use", "id": name, "name": name, "input": {}}]


def result(name):
    return [{"type": "tool_result", "tool_use_id": name, "content": f"From {name}"}]


SESSION = [
    {"type": "summary", "summary": "A title", "leafUuid": "9"},
    {"type": "permission-mode", "permissionMode": "auto", "sessionId": "s"},
    line("1", "0", "user", "A first try"),
    line("2", "1", "assistant", "Taken back", "m0"),
    line("3", "0", "user", "Fix it"),
    line("4", "3", "user", "A skill's text", isMeta=True),
    line("5", "4", "assistant", use("Read"), "m1"),
    line("6", "5", "user", result("Read")),
    line("7", "6", "assistant", use("Task"), "m1"),
    line("a", None, "user", "Look around", isSidechain=True),
    line("b", "a", "assistant", "Seen", "m2", isSidechain=True),
    line("8", "7", "user", result("Task")),
    line("9", "8", "assistant", BYE, "m3"),
    line("10", "9", "user", "<command-name>/exit</command-name>"),
]


def test_in_claude_codes_session_only_what_was_typed_is_the_users(tmp_path):
    [found], logs = read(tmp_path, SESSION + SESSION[-4:])
    assert (logs.format, logs.skipped, logs.unread) == ("claude-code", [], {})
    assert [(each["role"], text_of(each)) for each in found.messages] == [
        ("user", "Fix it"),
        ("system", "A skill's text"),
        ("assistant", ""),
        ("tool", "From Read"),
        ("tool", "From Task"),
        ("assistant", BYE),
    ]
    assert found.metadata["input_tokens"] == 40
    for key, kept in {"side_calls": "Seen", "rewound": "Taken back", "notices": "/exit"}.items():
        assert kept in json.dumps(found.metadata[key])


def test_claude_codes_own_error_is_not_the_models_answer(tmp_path):
    failed = line("2", "1", "assistant", "API Error: 529", isApiErrorMessage=True)
    [found], _ = read(tmp_path, [line("1", None, "user", "Fix it"), failed])
    assert (found.output, found.error) == (None, "API Error: 529")


def test_claude_codes_first_prompt_can_be_taken_back_too_and_its_lines_come_in_any_order(tmp_path):
    lines = [
        line("1", None, "user", "A first try"),
        line("2", "1", "assistant", "Taken back", "m0"),
        line("3", None, "user", "Fix it"),
        line("4", "3", "assistant", BYE, "m1"),
    ]
    lines = [each | {"timestamp": f"2026-03-02T10:00:0{each['uuid']}Z"} for each in lines]
    for written in (lines, lines[::-1]):
        [found], _ = read(tmp_path, written)
        assert [text_of(each) for each in found.messages] == ["Fix it", BYE]


def test_one_list_of_results_is_shared_out_among_parallel_calls(tmp_path):
    calls = [{"name": "track", "arguments": {"n": n}} for n in (41, 42)]
    turns = {"human": "Where?", "function_call": json.dumps(calls), "observation": '["A", "B"]'}
    row = {"conversations": [{"from": who, "value": text} for who, text in turns.items()]}
    [found], _ = read(tmp_path, [row])
    results = [(each["tool_call_id"], each["content"]) for each in found.messages[2:]]
    assert results == [("call_1", "A"), ("call_2", "B")]


def test_a_streams_second_choice_is_kept_apart(tmp_path):
    pieces = enumerate(["Red", "Green"])
    chunks = [{"choices": [{"index": n, "delta": {"content": text}}]} for n, text in pieces]
    request = {"model": "m", "messages": [{"role": "user", "content": "A colour?"}]}
    [found], _ = read(tmp_path, [{"request": request, "response": chunks}])
    assert text_of(found.messages[-1]) == "Red"
    assert "Green" in json.dumps(found.metadata["other_choices"])
