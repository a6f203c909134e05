"""Logs in which the obvious reading is the wrong one."""

import json

import pytest

from llmobs_tui.engine.data.logs import read_logs
from llmobs_tui.engine.data.logs.conventions import read_attributes
from llmobs_tui.engine.data.logs.spans import Span
from tests.engine.data.logs.spanned import (
    agent,
    chat,
    conversations,
    doubts,
    joined,
    llm,
    told,
    tool,
)
from tests.engine.data.logs.written import lines, said, write


def read(folder, **files):
    write(folder, {f"{name}.jsonl": lines(rows) for name, rows in files.items()})
    return list(read_logs([folder]).conversations())


def reply(text, **choice):
    return {"choices": [{"index": 0, "message": said("assistant", text)} | choice]}


@pytest.mark.parametrize("results", ["T:n0=one|T:n1=two", "T:n0=two|T:n1=one"])
def test_an_id_that_matches_by_chance_does_not_swap_results(results):
    asked = "U:hi|C:n1=1,n2=2"
    runs = tool({"n": 1}, "one"), tool({"n": 2}, "two")
    found = joined(llm("U:hi", "C:n1=1,n2=2"), *runs, llm(f"{asked}|{results}", "A:ok"))
    assert told(found.messages) == f"{asked}|T:n1=one|T:n2=two|A:ok"


@pytest.mark.parametrize("trace", ["t", "t2"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_word_of_its_prompt_does_not_make_the_only_reply_a_side_call(trace, order):
    reviewer = "S:You are a film critic.|U:Is it good?"
    first, second = [(reviewer, "A:Yes, a classic."), ("S:Sort it.|U:Is it good?", "A:films")][
        ::order
    ]
    found = joined(llm(*first), llm(*second, trace))
    assert (told(found.messages), len(doubts(found))) == (f"{reviewer}|A:Yes, a classic.", 1)


def test_calls_that_note_down_facts_are_no_turns():
    found = joined(
        llm("S:desk|U:I am vegan", "A:Noted."),
        llm("S:List the facts.|U:I am vegan / Noted.", 'A:["vegan"]', "t2"),
        llm("U:Merge these: vegan", 'A:{"add": 1}', "t3"),
    )
    assert (told(found.messages), len(doubts(found))) == ("S:desk|U:I am vegan|A:Noted.", 2)


@pytest.mark.parametrize("raw", ['{"answer": "It is\\n5 days."}', "It is 5 days [doc1]."])
@pytest.mark.parametrize("resends_raw", [False, True])
def test_an_answer_that_the_app_tidied_is_shown_once(raw, resends_raw):
    shown = "It is 5 days."
    first = [llm("U:When?", f"A:{raw}", parent="root")]
    first += [agent("When?", shown.replace(" 5", "\n5") if "{" in raw else shown)] * resends_raw
    past = f"U:When?|A:{raw if resends_raw else shown}|U:Sure?"
    found = joined(*first, llm(past, "A:Yes", "t2"), llm(f"{past}|A:Yes|U:Bye", "A:Bye", "t3"))
    expected = f"U:When?|A:{shown}|U:Sure?|A:Yes|U:Bye|A:Bye"
    assert told(found.messages).replace("\n", " ") == expected
    assert found.metadata["raw_answers"] == [raw]


def test_another_answer_in_the_resent_history_is_doubted():
    found = joined(llm("U:a", "A:Five days."), llm("U:a|A:I cannot say.|U:b", "A:c", "t2"))
    assert "several answers" in doubts(found)[0]


def test_a_resent_turn_is_kept_though_its_answer_was_given_before():
    calls = [("U:1", "A:No"), ("U:1|A:No|U:2", "A:No"), ("U:2|A:No|U:3|A:No|U:4", "A:ok")]
    found = joined(*(llm(*each, f"t{n}") for n, each in enumerate(calls)))
    assert told(found.messages) == "U:1|A:No|U:2|A:No|U:3|A:No|U:4|A:ok"


def test_a_chat_goes_on_from_the_one_with_its_own_picture():
    def asks(name):
        image = {"type": "image_url", "image_url": {"url": f"https://example.com/{name}"}}
        return [said("user", [{"type": "text", "text": "What?"}, image])]

    first = (llm(asks(name), "A:A pet", name) for name in ("cat", "dog"))
    cat, dog = conversations(*first, llm(asks("cat") + chat("A:A pet|U:Which?"), "A:A cat", "t3"))
    assert (cat.output, dog.output, "cat" in json.dumps(cat.messages[0])) == (
        "A cat",
        "A pet",
        True,
    )


def test_an_answer_before_a_crash_is_doubted():
    found = joined(agent("hi", None, error="down"), llm("U:hi", "A:billing", parent="root"))
    assert found.error == "down" and "may not have seen" in doubts(found)[0]


@pytest.mark.parametrize(
    ("values", "output", "error"),
    [
        ({"ai.response.text": "Ha", "ai.response.finishReason": "error"}, None, "in an error"),
        ({"gen_ai.response.finish_reasons": ["content_filter"]}, None, "content_filter"),
        ({"output.value": reply(None, finish_reason="content_filter")}, None, "content_filter"),
        ({"ai.response.text": "No.", "llm.finish_reason": "content_filter"}, "No.", None),
    ],
)
def test_a_spans_finish_reason_can_be_its_error(values, output, error):
    values = values | {"gen_ai.request.model": "m", "gen_ai.input.messages": chat("U:hi")}
    found = joined(read_attributes(Span("t", "1"), values, []))
    assert found.output == output and (error in found.error if error else not found.error)


@pytest.mark.parametrize("end", [None, "stop"])
def test_a_traced_stream_with_no_end_is_doubted(end):
    chunks = reply("A lo", finish_reason=end) | {"object": "chat.completion.chunk"}
    assert bool(doubts(joined(llm("U:hi", chunks)))) is (end is None)


@pytest.mark.parametrize(
    "result",
    [
        {"type": "tool_result", "tool_use_id": "a", "content": "no", "is_error": True},
        {"functionResponse": {"id": "a", "name": "track", "response": {"error": "no"}}},
    ],
)
def test_a_tools_failure_that_only_the_raw_request_shows_is_kept(result):
    raw = {"messages": [*chat("U:hi|C:a=1"), said("user", [result])]}
    found = joined(llm("U:hi|C:a=1|T:a=no", "A:Sorry", raw_input=raw))
    assert found.messages[2]["is_error"]


def test_batches_that_share_their_ids_are_doubted(tmp_path):
    asked = {
        name: [{"custom_id": "1", "body": {"model": "m", "messages": chat(f"U:{name}")}}]
        for name in "ab"
    }
    answer = [{"custom_id": "1", "response": {"body": reply("ok")}, "error": None}]
    found = read(tmp_path, **asked, c=answer)
    assert ["Several batches" in doubts(each)[0] for each in found] == [True, True]


def test_a_failed_line_of_a_vertex_batch_has_its_error(tmp_path):
    request = {"contents": [{"role": "user", "parts": [{"text": "hi"}]}]}
    row = {"status": "Bad Request", "processed_time": "", "request": request, "response": {}}
    assert [each.error for each in read(tmp_path, log=[row])] == ["Bad Request"]


def test_responses_of_one_stored_conversation_are_one_row(tmp_path):
    def row(text, kept, *items):
        output = [*items, {"type": "message", "role": "assistant", "content": "ok"}]
        request = {"model": "m", "input": text, "conversation": kept}
        return {"request": request, "response": {"object": "response", "output": output}}

    search = {"type": "web_search_call", "id": "w", "status": "failed", "action": {}}
    [found] = read(tmp_path, log=[row("a", "conv_1"), row("b", {"id": "conv_1"}, search)])
    assert (found.id, told(found.messages)) == ("conv_1", "U:a|A:ok|U:b|C:w=|T:w=!|A:ok")


@pytest.mark.parametrize("is_repeated", [False, True])
def test_what_was_typed_while_claude_code_worked_is_there_once(tmp_path, is_repeated):
    def line(kind, **more):
        return {"type": kind, "sessionId": "s", **more}

    def message(role, text):
        return line(role, uuid=text, message=said(role, text))

    repeat = line("attachment", parentUuid="", attachment={"type": "queued_command", "prompt": "b"})
    rows = [message("user", "a"), line("queue-operation", operation="remove", content="b")]
    [found] = read(tmp_path, log=[*rows, *[repeat] * is_repeated, message("assistant", "c")])
    assert told(found.messages) == "U:a|U:b|A:c"
