"""How calls that repeat one another become one conversation."""

from llmobs_tui.engine.core.conversation import text_of
from llmobs_tui.engine.data.logs import read_logs
from llmobs_tui.engine.data.logs.datadog import conversations_of, record_of
from llmobs_tui.engine.data.logs.joining import conversation_of
from llmobs_tui.engine.data.logs.spans import Span
from llmobs_tui.engine.data.logs.trace import traces_of
from tests.engine.data.logs import written
from tests.engine.data.logs.written import (
    CHAT,
    call,
    failed_results,
    lines,
    said,
    tool_names,
    write,
)

ROLES = {"S": "system", "U": "user", "A": "assistant"}


def chat(text):
    """ "U:hi A:hello" as messages."""
    return [said(ROLES[word[0]], word[2:]) for word in text.split()]


def llm(trace, sent, received="", **more):
    sides = [chat(side) if isinstance(side, str) else side for side in (sent, received)]
    return Span(trace, more.pop("id", ""), kind="llm", input=sides[0], output=sides[1], **more)


def joined(*spans):
    for start, span in enumerate(spans, 1):
        span.start = start
    return conversation_of("c", traces_of(spans))


def test_a_repeated_word_is_a_new_turn_however_much_history_is_resent():
    whole = chat("S:rules U:yes A:more? U:yes A:more? U:yes A:done")
    for window in (1, 2, 3, 9):
        calls = [llm(f"t{n}", whole[:1] + whole[1:n][-window:], [whole[n]]) for n in (2, 4, 6)]
        assert joined(*calls).messages == whole, window


def test_an_answer_resent_with_its_accents_stored_apart_is_shown_once():
    second = llm("t2", "U:cafe\u0301? A:de\u0301ja\u0300 U:merci", "A:bye")
    found = joined(llm("t1", "U:caf\xe9?", "A:d\xe9j\xe0"), second)
    assert found.messages == chat("U:caf\xe9? A:d\xe9j\xe0 U:merci A:bye")


def test_a_retry_adds_no_turn_and_leaves_no_error():
    found = joined(llm("t1", "U:hi", error="429"), llm("t2", "U:hi", "A:hello"))
    assert (found.messages, found.error) == (chat("U:hi A:hello"), None)
    assert found.metadata["earlier_errors"] == ["429"]


def test_a_prompt_that_changes_each_turn_is_shown_once():
    found = joined(llm("t1", "S:10:00 U:a", "A:b"), llm("t2", "S:10:01 U:a A:b U:c", "A:d"))
    assert found.messages == chat("S:10:00 U:a A:b U:c A:d")
    assert found.metadata["later_system_prompts"] == ["10:01"]


def test_a_guardrail_or_a_title_is_not_taken_for_the_answer():
    found = joined(
        Span("t", "root", kind="wrapper", input="hi", output="hello"),
        llm("t", "S:guard U:hi", "A:safe", parent="root"),
        llm("t", "S:rules U:hi", "A:hello", parent="root"),
        llm("t", "S:title U:hi", "A:Greeting", parent="root"),
    )
    assert found.messages == chat("S:rules U:hi A:hello")
    assert [text_of(each[-1]) for each in found.metadata["side_calls"]] == ["safe", "Greeting"]


def test_an_agent_inside_a_tool_shows_as_that_tools_result():
    found = joined(
        llm("t", CHAT[:2], [CHAT[2]]),
        Span("t", "tool", kind="tool", name="lookup", output="found"),
        llm("t", "S:inner U:a A:b U:c", "A:found", id="inner", parent="tool"),
    )
    assert found.messages == [*CHAT[:3], said("tool", "found", tool_call_id="c1")]


def test_of_two_calls_to_one_tool_the_one_that_failed_is_marked():
    both = said(
        "assistant", None, tool_calls=[call("a", arguments={"n": 1}), call("b", arguments={"n": 2})]
    )
    found = joined(
        llm("t", "U:hi", [both]),
        Span("t", "2", kind="tool", name="lookup", input='{"n":2}', error="lost"),
        Span("t", "1", kind="tool", name="lookup", input='{"n":1}', output="here"),
    )
    assert [found.messages[place]["tool_call_id"] for place in failed_results(found)] == ["b"]
    assert (tool_names(found), found.error) == (["lookup", "lookup"], None)


def test_a_tool_that_the_app_ran_itself_is_shown_before_the_answer():
    found = joined(
        Span("t", "9", kind="tool", name="search", output="x"), llm("t", "U:hi", "A:hello")
    )
    assert [each["role"] for each in found.messages] == ["user", "assistant", "tool", "assistant"]
    assert (tool_names(found), found.output) == (["search"], "hello")


def test_a_call_that_two_libraries_recorded_counts_once():
    usage = {"input_tokens": 5}
    found = joined(
        llm("t", "U:hi", "A:hello", id="outer", usage=usage),
        llm("t", "U:hi", "A:hello", id="inner", parent="outer", usage=usage),
    )
    assert (found.messages, found.metadata["input_tokens"]) == (chat("U:hi A:hello"), 5)


def test_calls_without_a_session_are_joined_only_where_one_goes_on_from_another(tmp_path):
    calls = [
        ("U:hi", "A:yes?"),
        ("U:hi", "A:yes?"),
        ("U:hi A:yes? U:a", "A:1"),
        ("U:hi A:yes? U:b", "A:2"),
    ]
    rows = [{"request": {"messages": chat(sent)}, "response": chat(got)[0]} for sent, got in calls]
    found = list(read_logs([write(tmp_path, {"a.jsonl": lines(rows)})]))
    assert sorted((len(each.messages), each.output) for each in found) == [(4, "1"), (4, "2")]


def live_span(sent, received):
    return {
        "span_id": "1",
        "span_kind": "llm",
        "input": {"messages": sent},
        "output": {"messages": received},
    }


def test_a_live_case_never_holds_the_recorded_answer():
    span = live_span([said("", "hi")], [said("reasoning", "Hm."), said("", "hello")])
    record = record_of("t", [span])
    assert (record["input"], record["output"]) == (chat("U:hi"), "hello")


def test_a_live_case_has_tool_calls_in_the_one_shape():
    span = live_span(written.DATADOG[:4], [written.DATADOG[4]])
    assert record_of("t", [span])["input"] == CHAT[:4]


def test_live_traces_of_one_session_are_one_conversation():
    [found] = conversations_of(written.datadog_spans())
    assert (found.id, found.output, failed_results(found)) == ("chat-1", written.BYE, [3])


def test_a_further_column_of_rows_of_messages_is_the_conversations(tmp_path):
    log = tmp_path / "chat.csv"
    log.write_text("thread_id,channel,role,content\n7,phone,user,Hi\n7,phone,assistant,Hello\n")
    (conversation,) = read_logs([log]).conversations()
    assert conversation.metadata == {"channel": "phone"}
