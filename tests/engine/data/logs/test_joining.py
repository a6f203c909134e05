"""How spans that repeat one another become one conversation."""

import json

import pytest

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
from tests.engine.data.logs.written import START, call, said

ASK, ANSWER = "Where is parcel 41?", "Parcel 41 is in Ghent."
TURN = f"S:desk|U:{ASK}|A:{ANSWER}"
QUOTE = f"USER: {ASK} ASSISTANT: {ANSWER}"


def turn(**more):
    return llm(f"S:desk|U:{ASK}", f"A:{ANSWER}", **more)


def test_a_repeated_word_is_a_new_turn_however_much_history_is_resent():
    whole = chat("S:rules|U:yes|A:more?|U:yes|A:more?|U:yes|A:done")
    for window in (1, 2, 3, 9):
        calls = [llm(whole[:1] + whole[1:n][-window:], [whole[n]], f"t{n}") for n in (2, 4, 6)]
        found = joined(*calls)
        # Where both calls send the same, the second "yes" looks just like a retry.
        assert (found.messages, len(doubts(found))) == (whole, window < 9), window


def test_an_answer_resent_with_its_accents_stored_apart_is_shown_once():
    second = llm("U:cafe\u0301?|A:de\u0301ja\u0300|U:merci", "A:bye", "t2")
    found = joined(llm("U:caf\xe9?", "A:d\xe9j\xe0"), second)
    assert told(found.messages) == "U:caf\xe9?|A:d\xe9j\xe0|U:merci|A:bye"


@pytest.mark.parametrize(("trace", "earlier"), [("t", None), ("t2", ["429"])])
def test_a_retry_adds_no_turn_and_leaves_no_error(trace, earlier):
    found = joined(llm("U:hi", error="429"), llm("U:hi", "A:hello", trace))
    assert (told(found.messages), found.error, doubts(found)) == ("U:hi|A:hello", None, [])
    assert found.metadata.get("earlier_errors") == earlier


def test_a_prompt_that_changes_each_turn_is_shown_once():
    found = joined(llm("S:10:00|U:a", "A:b"), llm("S:10:01|U:a|A:b|U:c", "A:d", "t2"))
    assert told(found.messages) == "S:10:00|U:a|A:b|U:c|A:d"
    assert found.metadata["later_system_prompts"] == ["10:01"]


def test_a_reply_in_pieces_is_one_message():
    pieces = chat("A:Let me look.|C:a=1|C:b=2")
    found = joined(llm("U:hi", pieces), llm([*chat("U:hi"), *pieces, *chat("T:a=x|T:b=y")], "A:ok"))
    assert told(found.messages) == "U:hi|C:a=1,b=2|T:a=x|T:b=y|A:ok"
    assert found.messages[1]["content"] == "Let me look."


def test_further_choices_are_kept_apart():
    found = joined(llm("U:hi", "A:Red.|A:Green."))
    assert (found.output, found.metadata["other_choices"]) == ("Red.", [chat("A:Green.")])


def test_an_empty_answer_is_no_text_and_is_filled_in_where_it_is_resent():
    empty = json.dumps([{"role": "assistant"}])
    first = Span("t", "", kind="llm", input=chat("U:hi"), output=empty)
    assert joined(first).output is None
    found = joined(first, llm("U:hi|A:hello|U:bye", "A:ok", "t2"))
    assert told(found.messages) == "U:hi|A:hello|U:bye|A:ok"


SIDE_CALLS = {
    "title": (f"S:You write titles.|U:{QUOTE}", "A:Parcel"),
    "title with no prompt": (f"U:Write a title for this chat. {QUOTE}", "A:Parcel"),
    "title of the question": (f"S:You write titles.|U:{ASK}", "A:Parcel"),
    "title with the history": (f"S:You write titles.|U:{ASK}|A:{ANSWER}|U:Go on.", "A:Parcel"),
    "judge with the history": (f"S:You are a strict judge.|U:{ASK}|A:{ANSWER}", "A:4"),
    "guard of the answer": (f"S:You are a moderator.|U:{ANSWER}", "A:safe"),
}


@pytest.mark.parametrize("name", SIDE_CALLS)
@pytest.mark.parametrize(("trace", "session"), [("t", ""), ("t2", "s"), ("t2", "")])
def test_a_side_call_is_not_taken_for_the_answer(name, trace, session):
    found = joined(turn(), llm(*SIDE_CALLS[name], trace), session=session)
    assert (told(found.messages), doubts(found)) == (TURN, [])
    assert [told(each) for each in found.metadata["side_calls"]] == ["|".join(SIDE_CALLS[name])]


@pytest.mark.parametrize("session", ["s", ""])
def test_a_guard_before_each_turn_is_kept_apart(session):
    later = f"U:{ASK}|A:{ANSWER}|U:Thanks"
    found = joined(
        llm(f"S:You are a guard.|U:{ASK}", "A:safe", "t1"),
        turn(trace="t2"),
        llm(f"S:You are a guard.|{later}", "A:safe", "t3"),
        llm(f"S:desk|{later}", "A:Bye", "t4"),
        session=session,
    )
    assert (told(found.messages), doubts(found)) == (f"{TURN}|U:Thanks|A:Bye", [])


def test_the_traces_own_output_tells_its_answer_from_calls_with_no_telling_name():
    found = joined(
        agent({"question": ASK, "user": 7}, {"reply": ANSWER, "seconds": 2}),
        llm(f"U:Is this spam? {ASK}", "A:no", parent="root"),
        llm(f"U:{ASK}", f"A:{ANSWER}", parent="root"),
        llm(f"U:{ASK}|A:{ANSWER}|U:Suggest a next question.", "A:And 42?", parent="root"),
    )
    assert (told(found.messages), doubts(found)) == (f"U:{ASK}|A:{ANSWER}", [])


@pytest.mark.parametrize("trace", ["t", "t2"])
def test_with_no_such_evidence_the_row_says_that_two_readings_remain(trace):
    found = joined(turn(), llm(f"S:Name this chat.|U:{QUOTE}", "A:Parcel", trace))
    assert told(found.messages) == TURN
    assert ["Parcel" in each for each in doubts(found)] == [True]


def test_a_later_turn_shows_which_call_was_the_answer():
    found = joined(
        turn(),
        llm(f"S:Be funny.|U:{ASK}", "A:Lost!"),
        llm(f"{TURN}|U:Thanks", "A:Bye", "t2"),
    )
    assert (told(found.messages), doubts(found)) == (f"{TURN}|U:Thanks|A:Bye", [])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (f"U:{ASK}", "U:What is the title of that book?"),
        (f"S:Sales.|U:{ASK}", "S:Support.|U:My pump broke."),
        (f"S:Sales.|U:{ASK}", f"S:Support.|U:{ASK}|A:{ANSWER}|U:My pump broke."),
        (f"S:You sell title insurance.|U:{ASK}", "S:You sell title insurance.|U:How much?"),
        (f"U:{'Be kind. ' * 12}Human: {ASK}", f"U:{'Be kind. ' * 12}{QUOTE} Human: And 42?"),
    ],
)
def test_a_users_next_turn_is_not_taken_for_a_side_call(first, second):
    found = joined(llm(first, f"A:{ANSWER}"), llm(second, "A:Second.", "t2"))
    assert (found.output, "side_calls" in found.metadata, doubts(found)) == ("Second.", False, [])


@pytest.mark.parametrize("session", ["s", ""])
def test_a_title_that_is_asked_for_as_a_next_turn_is_kept_apart_with_a_doubt(session):
    title = llm(f"{TURN}|U:Write a short title for this conversation.", "A:Parcel", "t2")
    found = joined(turn(), title, llm(f"{TURN}|U:Thanks", "A:Bye", "t3"), session=session)
    assert (told(found.messages), len(doubts(found))) == (f"{TURN}|U:Thanks|A:Bye", 1)


def test_a_turn_that_later_calls_leave_out_is_doubted():
    found = joined(turn(), llm(f"{TURN}|U:a", "A:b", "t2"), llm(f"{TURN}|U:c", "A:d", "t3"))
    assert (told(found.messages), len(doubts(found))) == (f"{TURN}|U:a|A:b|U:c|A:d", 1)


def test_a_question_that_is_asked_again_of_another_agent_is_a_turn():
    past = f"U:{ASK}|A:{ANSWER}|U:b|A:c"
    found = joined(
        turn(),
        llm(f"S:desk|U:{ASK}|A:{ANSWER}|U:b", "A:c", "t2"),
        llm(f"S:clerk|{past}|U:{ASK}", "A:Still there.", "t3"),
    )
    assert (found.output, doubts(found)) == ("Still there.", [])


def test_an_output_that_seems_to_be_a_title_is_doubted():
    title = llm(f"S:You write titles.|U:{QUOTE}", "A:Parcel", parent="root")
    assert doubts(joined(agent(None, "Parcel"), turn(parent="root"), title))


def test_an_app_that_runs_wholly_inside_a_guardrail_is_still_the_conversation():
    found = joined(
        *(Span(trace, "guard", kind="step", name="guard") for trace in ("t", "t2")),
        turn(parent="guard"),
        llm(f"{TURN}|U:Thanks", "A:Bye", "t2", parent="guard"),
    )
    assert told(found.messages) == f"{TURN}|U:Thanks|A:Bye"


def test_what_the_app_said_in_the_models_place_is_the_answer():
    found = joined(agent(ASK, "I cannot say."), turn(parent="root"))
    assert (found.output, len(doubts(found))) == ("I cannot say.", 1)
    guard = llm(f"S:You are a guard.|U:{ASK}", "A:unsafe", parent="root")
    assert told(joined(agent(ASK, "No."), guard).messages) == f"U:{ASK}|A:No."


@pytest.mark.parametrize("output", ["StopEvent(result=Output(text='Par...", "<Stream at 0x7f>"])
def test_an_object_that_python_printed_is_no_answer(output):
    found = joined(agent(ASK, output), turn(parent="root"))
    assert (told(found.messages), doubts(found)) == (TURN, [])


def test_a_question_that_the_app_reworded_is_doubted():
    assert "parcl" in doubts(joined(agent("my parcl??", ANSWER), turn(parent="root")))[0]


def test_a_question_that_only_a_guard_recorded_is_not_lost():
    found = joined(
        Span("t", "check", kind="step"),
        llm("S:rules|U:Cancel it.", "A:safe", parent="check"),
        llm("", error="400"),
    )
    assert (told(found.messages), found.error) == ("U:Cancel it.", "400")


def test_a_side_call_that_fails_is_not_the_conversations_error():
    found = joined(turn(), llm(f"S:You write titles.|U:{QUOTE}", "", "t2", error="500"))
    assert (told(found.messages), found.error) == (TURN, None)


def test_an_agent_that_was_handed_the_conversation_goes_on_with_it():
    found = joined(
        llm("S:desk|U:hi", "C:a=1"),
        tool("desk", "clerk", name="handoff to clerk"),
        llm("S:clerk|U:hi|C:a=1|T:a=moved", "A:Refunded."),
    )
    assert (told(found.messages), doubts(found)) == ("S:desk|U:hi|C:a=1|T:a=moved|A:Refunded.", [])


@pytest.mark.parametrize(
    ("place", "session"),
    [({"parent": "tool"}, ""), ({}, ""), ({"trace": "t2"}, "s"), ({"trace": "t2"}, "")],
)
def test_a_sub_agents_talk_stays_apart_wherever_its_spans_lie(place, session):
    asks = said("assistant", None, tool_calls=[call("a", "expert", {"task": "What is the duty?"})])
    inner = "S:expert|U:What is the duty?"
    found = joined(
        llm("S:desk|U:hi", [asks]),
        tool({"task": "What is the duty?"}, "4 euros", name="expert", id="tool"),
        llm(inner, "C:b=2", **place),
        tool({"n": 2}, None, error="lost", **place),
        llm(f"{inner}|C:b=2|T:b=lost", "A:4 euros", **place),
        llm([*chat("S:desk|U:hi"), asks, *chat("T:a=4 euros")], "A:You owe 4."),
        session=session,
    )
    assert (told(found.messages), doubts(found)) == (
        "S:desk|U:hi|C:a=|T:a=4 euros|A:You owe 4.",
        [],
    )
    assert told(*found.metadata["side_calls"]) == f"{inner}|C:b=2|T:b=lost!|A:4 euros"


@pytest.mark.parametrize(
    "failed",
    [
        tool(None, None, call_id="b", name="running"),
        tool('{"n":2}', None),
        tool({"n": 2}, None, name="Tool 7"),
        tool({"n": "2", "unit": "kg"}, None, name="execute_tool track"),
        tool({"args": [2], "kwargs": {}}, None),
        tool({"input": {"n": 2}}, None),
        tool({"type": "tool_call", "id": "b", "args": {}}, None),
    ],
)
def test_a_tools_span_finds_its_own_call_among_several(failed):
    failed.error, failed.start = "lost", 0
    found = joined(llm("U:hi", "C:a=1,b=2"), failed, tool({"n": 1}, "here"))
    assert (told(found.messages), doubts(found)) == ("U:hi|C:a=1,b=2|T:a=here|T:b=lost!", [])


def test_a_tools_span_that_has_only_a_name_to_go_by_is_doubted():
    assert doubts(joined(llm("U:hi", "C:a=1,b=2"), tool(None, None, error="lost")))


def test_calls_that_share_an_id_are_told_apart():
    found = joined(
        llm("U:hi", "C:x=1,x=2"),
        tool({"n": 2}, "lost", error="lost", call_id="x"),
        llm("U:hi|C:x=1,x=2|T:x=here|T:x=lost", "A:ok"),
    )
    assert told(found.messages) == "U:hi|C:x=1,x-2=2|T:x=here|T:x-2=lost!|A:ok"


def test_calls_that_are_resent_one_by_one_are_not_doubled():
    found = joined(llm("U:hi", "C:a=1,b=2"), llm("U:hi|C:a=1|T:a=x|C:b=2|T:b=y", "A:ok"))
    assert told(found.messages) == "U:hi|C:a=1,b=2|T:a=x|T:b=y|A:ok"


def test_a_tool_that_ran_after_an_approval_answers_the_earlier_trace():
    found = joined(
        llm("U:hi", "C:a=1"),
        tool({"n": 1}, None, "t2", error="lost"),
        llm("U:hi|C:a=1|T:a=lost", "A:ok", "t2"),
    )
    assert told(found.messages) == "U:hi|C:a=1|T:a=lost!|A:ok"


def test_a_tools_span_that_is_a_trace_of_its_own_joins_its_call():
    found = joined(
        llm("U:hi", "C:a=1"),
        tool({"n": 1}, None, "t2", error="lost"),
        llm("U:hi|C:a=1|T:a=lost", "A:ok", "t3"),
        session="",
    )
    assert told(found.messages) == "U:hi|C:a=1|T:a=lost!|A:ok"


def test_a_call_that_is_known_only_when_it_is_resent_is_not_a_second_message():
    asks = chat("C:a=1")[0] | {"content": "Let me look."}
    again = llm([*chat("U:hi"), asks, *chat("T:a=x")], "A:ok")
    assert told(joined(llm("U:hi", "A:Let me look."), again).messages) == "U:hi|C:a=1|T:a=x|A:ok"


def test_a_history_that_records_no_tools_still_goes_on():
    found = joined(llm("U:hi", "C:a=1"), tool({"n": 1}, "x"), llm("U:hi", "A:ok"))
    assert (told(found.messages), doubts(found)) == ("U:hi|C:a=1|T:a=x|A:ok", [])


def test_a_tool_that_the_app_ran_itself_is_shown_before_the_answer():
    found = joined(tool({"n": 1}, "x", id="9"), llm("U:hi", "A:hello"))
    assert told(found.messages) == "U:hi|C:9=1|T:9=x|A:hello"


def test_a_result_that_is_retold_as_the_users_words_stays_a_result():
    again = llm("U:hi|A:Calling tools: track|U:Observation: here", "A:ok")
    found = joined(llm("U:hi", "C:a=1"), tool({"n": 1}, "here"), again)
    assert (told(found.messages), doubts(found)) == ("U:hi|C:a=1|T:a=here|A:ok", [])
    assert doubts(joined(llm("U:hi", "C:a=1"), again))


def test_an_output_that_a_tool_call_gave_is_the_answer():
    found = joined(agent("hi", {"n": 1}), llm("U:hi", "C:a=1", parent="root"))
    assert json.loads(found.output) == {"n": 1}


def tokens(count):
    return {"input_tokens": count}


@pytest.mark.parametrize("place", [{"parent": "outer"}, {}, {"trace": "t2"}])
def test_a_call_that_two_libraries_recorded_counts_once(place):
    found = joined(
        agent(None, None),
        turn(id="outer", name="ChatModel", usage=tokens(5), start=START, end=START + 9),
        turn(name="Completion", usage=tokens(5), start=START + 1, end=START + 8, **place),
        session="",
    )
    assert (told(found.messages), found.metadata["input_tokens"], doubts(found)) == (TURN, 5, [])


@pytest.mark.parametrize("session", ["s", ""])
def test_a_clients_own_span_with_no_content_adds_nothing(session):
    bare = llm("", trace="t2", call_id="m1", usage=tokens(5))
    found = joined(turn(call_id="m1", usage=tokens(5)), bare, session=session)
    assert (told(found.messages), found.metadata["input_tokens"]) == (TURN, 5)


def test_an_agent_that_is_logged_as_a_call_counts_only_the_calls_inside_it():
    found = joined(
        llm("U:hi", "A:ok", id="agent", usage=tokens(12)),
        llm("U:hi", "C:a=1", id="first", parent="agent", usage=tokens(5)),
        tool({"n": 1}, "x", id="tool", parent="first"),
        llm("S:inner|U:a", "A:x", parent="tool", usage=tokens(100)),
        llm("U:hi|C:a=1|T:a=x", "A:ok", parent="agent", usage=tokens(7)),
    )
    assert (told(found.messages), found.metadata["input_tokens"]) == ("U:hi|C:a=1|T:a=x|A:ok", 112)


def test_a_sum_of_tokens_says_how_many_calls_it_lacks():
    found = joined(llm("U:a", "A:b", usage=tokens(5)), llm("U:a|A:b|U:c", "A:d", "t2"))
    assert found.metadata["calls_without_tokens"] == 1


def test_calls_without_a_session_are_joined_only_where_one_goes_on_from_another():
    calls = [("U:hi", "A:yes?")] * 2 + [("U:hi|A:yes?|U:a", "A:1"), ("U:hi|A:yes?|U:b", "A:2")]
    found = conversations(*(llm(*each, f"t{n}") for n, each in enumerate(calls)))
    assert sorted((len(each.messages), each.output) for each in found) == [(4, "1"), (4, "2")]


def test_a_history_that_leaves_out_the_tools_still_links_in_any_order():
    calls = [("U:hi", "C:a=1"), ("U:hi|C:a=1|T:a=x", "A:ok"), ("U:hi|A:ok|U:b|A:c|U:d", "A:e")]
    calls.insert(2, ("U:hi|A:ok|U:b", "A:c"))
    spans = [llm(*each, f"t{n}") for n, each in enumerate(calls)]
    [found] = conversations(*spans)
    assert told(found.messages) == "U:hi|C:a=1|T:a=x|A:ok|U:b|A:c|U:d|A:e"
    spans = [llm(*each, f"t{n}") for n, each in enumerate([calls[3], calls[2], ("U:hi", "A:ok")])]
    [found] = conversations(*spans, timed=False)
    assert told(found.messages) == "U:hi|A:ok|U:b|A:c|U:d|A:e"


def test_calls_whose_history_the_provider_kept_are_joined_with_a_doubt():
    calls = [
        ("U:hi", "C:fc_1=1", 10),
        ("T:call_1=x", "A:ok", 30),
        ("U:someone else", "A:hello", 11),
        ("U:thanks", "A:bye", 35),
    ]
    first, other = conversations(
        *(
            llm(f"S:desk|{sent}", got, f"t{n}", call_id=f"resp_{n}", usage=tokens(count))
            for n, (sent, got, count) in enumerate(calls)
        )
    )
    assert told(first.messages) == "S:desk|U:hi|C:fc_1=1|T:fc_1=x|A:ok|U:thanks|A:bye"
    assert (len(doubts(first)), other.output, doubts(other)) == (1, "hello", [])


def test_a_trace_has_the_session_of_its_outermost_span():
    [found] = conversations(agent("a", "b", session="chat"), turn(parent="root", session="zzz"))
    assert found.id == "chat"


def test_what_has_no_known_shape_is_unread_and_nobodys_words():
    found = joined(Span("t", "1", kind="llm", input=chat("U:hi"), output={"utterance": {"a": "b"}}))
    assert (found.output, found.unread) == (None, {"output of a model's call": 1})
    found = joined(Span("t", "1", kind="llm", input=chat("U:As JSON"), output={"label": "b"}))
    assert (json.loads(found.output), found.unread) == ({"label": "b"}, {})


def test_an_output_of_no_known_shape_is_unread_where_no_call_has_the_answer():
    found = joined(agent("hi", {"utterance": "hello"}, name="turn"), llm("U:hi", parent="root"))
    assert (found.output, found.unread) == (None, {'output of span "turn"': 1})


def test_spans_whose_parents_form_a_ring_are_read():
    found = joined(agent(None, None, parent="1"), turn(id="1", parent="root"))
    assert told(found.messages) == TURN


def test_suggestions_that_the_app_asks_for_in_a_trace_of_their_own_are_no_turn():
    asks = "Suggest 3 follow-up questions the user might ask."
    found = joined(turn(), llm(f"{TURN}|U:{asks}", "A:And 42?", "t2"))
    assert told(found.messages) == TURN and doubts(found)
    found = joined(turn(), llm(f"{TURN}|U:Drei Vorschläge, bitte.", 'A:["Und 42?"]', "t2"))
    assert "the app may have asked it" in doubts(found)[0]


def test_a_summary_in_the_users_role_is_doubted():
    found = joined(turn(), llm("S:desk|U:So far: parcel 41.|U:And 42?", "A:Porto.", "t2"))
    assert "stand for the history" in doubts(found)[0]


@pytest.mark.parametrize("is_sent", [False, True])
def test_documents_that_no_message_holds_are_kept(is_sent):
    found = [{"page_content": "Ghent is a depot."}]
    step = Span("t", "r", kind="step", name="search", input=ASK, output=found)
    prompt = "S:Ghent is a depot." if is_sent else "S:desk"
    steps = joined(step, llm(f"{prompt}|U:{ASK}", f"A:{ANSWER}")).metadata.get("steps")
    assert steps == (None if is_sent else [{"name": "search", "input": ASK, "output": found}])


def test_a_plain_span_with_a_tools_name_marks_its_result_as_failed():
    ran = Span("t", "f", kind="wrapper", name="track", input={"n": 1}, error="down")
    found = joined(llm("U:hi", "C:a=1"), ran, llm("U:hi|C:a=1|T:a=no", "A:Sorry"))
    assert (told(found.messages), found.error) == ("U:hi|C:a=1|T:a=no!|A:Sorry", None)


@pytest.mark.parametrize(("total", "made"), [(111, 11), (115, 15)])
def test_the_providers_total_says_whether_thoughts_are_in_its_count(total, made):
    counts = {"prompt": 100, "candidates": 11, "thoughts": 4, "total": total}
    reply = {
        "content": {"role": "model", "parts": [{"text": "hello"}]},
        "usage_metadata": {f"{name}_token_count": count for name, count in counts.items()},
    }
    span = llm("U:hi", reply, usage={"input_tokens": 100, "output_tokens": 15})
    assert joined(span).metadata["output_tokens"] == made


def test_a_session_that_was_not_given_joins_nobody():
    assert len(conversations(turn(), llm("U:Hi", "A:Hello", "t2"), session="None")) == 2
