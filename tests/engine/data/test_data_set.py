import json

import pytest

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.conversation import Conversation
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import CRITERION
from llmobs_tui.engine.data.data_set import load_data_set


def said(*turns):
    """From texts such as "user: Hi"."""
    return [dict(zip(("role", "content"), turn.split(": ", 1), strict=True)) for turn in turns]


ONE_TURN = said("system: Be brief.", "user: Hi", "assistant: Hello")
CHAT = ONE_TURN + said("user: Refund 7", "assistant: Done", "user: Bye")
TOOLS = [{"type": "function", "function": {"name": "refund", "parameters": {}}}]


@pytest.fixture
def load(tmp_path):
    def load(rows, replay=None, **settings):
        path = tmp_path / "cases.jsonl"
        path.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in rows))
        table = {"app": {"callable": "app:answer"}, "scorer": {"kind": "judge"}} | settings
        if replay:
            table["conversation"] = {"replay": replay}
        return load_data_set(path, Config.model_validate(table))[0]

    return load


@pytest.fixture(params=["as logged", "imported"])
def log_of(request):
    def log_of(messages, name="a", score=None):
        if request.param == "imported":
            return Conversation(name, messages, score=score).to_row()
        return {"id": name, "messages": messages, "score": score}

    return log_of


def test_a_case_from_logs_does_not_hold_its_answer(load):
    row = {"id": "a", "messages": ONE_TURN, "channel": "web"}
    found = load([row], data={"slices": ["channel"]})
    assert found == [Case("a", ONE_TURN[:2], metadata={"channel": "web"})]


def test_a_data_set_is_read_by_its_columns_and_never_as_logs(load):
    assert [case.input for case in load([{"input": "q", "messages": CHAT}])] == ["q"]
    with pytest.raises(InputError, match='no column "input"'):
        load([{"question": "q"}])


def test_logs_with_unreadable_lines_are_refused(load, log_of):
    with pytest.raises(InputError, match=r"19 parts of .* cannot be read.*line 2"):
        load([log_of(ONE_TURN), *['{"messages": ['] * 19])


def test_a_readme_among_the_logs_is_no_damage(tmp_path):
    (tmp_path / "README.md").write_text("Last week's chats.\n")
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": ONE_TURN}))
    config = Config.model_validate({"app": {"callable": "a:b"}, "scorer": {"kind": "judge"}})
    assert len(load_data_set(tmp_path, config)[0]) == 1


def test_a_conversation_with_unread_content_is_no_case_until_a_person_says_so(load):
    row = Conversation("a", ONE_TURN).to_row()
    with pytest.raises(InputError, match=r"1 conversation with unread content \(a\)"):
        load([row | {"metadata": {"unread": [{"what": 'span "x"', "count": 1}]}}])
    assert len(load([row])) == 1


def test_logs_of_several_turns_need_a_choice_of_replay(load, log_of):
    with pytest.raises(InputError, match=r'(?s)such as b.*"simulated".*"logged".*"last-turn"'):
        load([log_of(ONE_TURN), log_of(CHAT, "b")])


def test_a_chat_in_a_data_set_is_answered_once(load):
    assert load([{"id": "a", "input": CHAT}]) == [Case("a", CHAT)]


@pytest.mark.parametrize(("replay", "length"), [("simulated", 2), ("logged", 2), ("last-turn", 4)])
def test_a_log_starts_at_its_first_turn_or_at_its_last_answered_one(load, log_of, replay, length):
    [case] = load([log_of(CHAT)], replay)
    assert (case.input, case.log) == (CHAT[:length], CHAT)


@pytest.mark.parametrize("replay", [None, "simulated", "logged", "last-turn"])
def test_a_case_from_a_review_starts_at_its_fault(load, replay):
    row = {"input": CHAT[:4], "log": CHAT, "expected_output": CRITERION + "x", "tools": TOOLS}
    [case] = load([row | {"logged_pass": False}], replay)
    assert (case.input, case.log) == (CHAT[:4], CHAT if replay else None)
    assert (case.tools, case.logged_pass) == (TOOLS, False)


def test_a_reviewed_conversation_with_no_marked_fault_is_only_run_whole(load):
    row = {"input": CHAT[:2], "log": CHAT, "whole_log": True, "expected_output": CRITERION + "x"}
    for replay in (None, "last-turn"):
        with pytest.raises(InputError, match='"simulated" or "logged"'):
            load([row], replay)
    assert load([row], "logged")[0].input == CHAT[:2]


def test_only_a_logged_system_prompt_is_replaced_by_the_apps(load, log_of):
    app = {"prompt": "system.md"}
    [case] = load([log_of(CHAT)], "logged", app=app)
    assert (case.system, case.input, case.log) == ("Be brief.", CHAT[1:2], CHAT[1:])
    [case] = load([{"input": CHAT[:2]}], app=app)
    assert (case.system, case.input) == (None, CHAT[:2])


def test_a_scenario_needs_no_input_and_keeps_the_log_where_there_is_one(load):
    data = {"scenario": "brief"}
    cases = load([{"brief": "Wants a refund."}, {"brief": "Is lost."}], "simulated", data=data)
    assert [(c.input, c.scenario) for c in cases] == [([], "Wants a refund."), ([], "Is lost.")]
    [case] = load([{"messages": CHAT, "brief": "Is lost."}], "simulated", data=data)
    assert (case.input, case.log, case.scenario) == (CHAT[:2], CHAT, "Is lost.")


@pytest.mark.parametrize(("scores", "passes"), [((1, 0), [True, False]), ((1, 5), [None, None])])
def test_a_logs_score_is_a_pass_only_on_a_known_scale(load, log_of, scores, passes):
    rows = [log_of(said(f"user: {n}", "assistant: ok"), f"c{n}", n) for n in scores]
    assert [case.logged_pass for case in load(rows)] == passes


def test_a_label_overrules_the_logs_score(load, log_of, tmp_path):
    (tmp_path / "cases.jsonl.labels.jsonl").write_text('{"id": "a", "label": "fail"}\n')
    assert load([log_of(ONE_TURN, score=1)])[0].logged_pass is False


@pytest.mark.parametrize("setting", ["sheet", "key"])
def test_a_setting_that_this_kind_of_file_has_no_use_for_is_refused(load, setting):
    with pytest.raises(InputError, match=f"`{setting}` under .data. has no effect"):
        load([{"input": "a"}, {"input": "b"}], data={setting: "cases"})


def test_rows_that_share_any_id_of_a_conversation_are_one_group(load):
    rows = [
        {"input": "a", "conversation_id": 1},
        {"input": "b", "Thread ID": "t"},
        {"input": "c", "conversation_id": 1.0, "metadata": {"thread_id": "t"}},
        {"input": "d", "conversation_id": 2},
        {"input": "e"},
    ]
    a, b, c, d, e = load([row | {"session_id": "the project"} for row in rows])
    assert a.group == b.group == c.group != d.group
    assert d.group is not None and e.group is None


def test_a_judge_sees_the_whole_of_a_conversation():
    table = {"app": {"callable": "app:answer"}, "conversation": {}, "scorer": {"kind": "judge"}}
    assert Config.model_validate(table).scorer.see_trace
    with pytest.raises(ValueError, match="a judge sees all of it"):
        Config.model_validate(table | {"scorer": {"kind": "judge", "see_trace": False}})


def test_a_custom_scorer_gets_the_row(load):
    row = {"input": "q", "tier": "gold"}
    assert load([row], scorer={"callable": "checks:score"})[0].row == row
    assert load([row])[0].row is None


PROMPT_APP = {"app": {"prompt": "system.md"}, "model": {"provider": "openai", "name": "m"}}


def test_logs_whose_column_is_named_keep_their_scores_and_lose_their_prompt(load):
    rows = [{"id": "a", "traj": CHAT, "score": 0}]
    [case] = load(rows, "logged", data={"input": "traj"}, **PROMPT_APP)
    assert (case.input, case.system, case.logged_pass) == (said("user: Hi"), "Be brief.", False)


def test_a_chat_that_is_replayed_does_not_overrule_the_prompt(load):
    [case] = load([{"input": CHAT}], "logged", **PROMPT_APP)
    assert case.input == said("user: Hi")


@pytest.mark.parametrize("replay", [None, "logged", "simulated"])
def test_messages_that_open_a_log_together_are_one_turn(load, log_of, replay):
    log = said("user: Hi", "user: Refund 7", "assistant: Done")
    assert load([log_of(log)], replay)[0].input == log[:2]


def test_spans_that_are_replayed_are_one_conversation(load):
    span = {"traceId": "t", "parentObservationId": None}
    call = {"id": "1", "type": "GENERATION", "input": ONE_TURN[:2], "output": ONE_TURN[2]}
    tool = {"id": "2", "type": "TOOL", "name": "look", "input": {"q": 1}, "output": "found"}
    assert len(load([span | call, span | tool], "logged")) == 1


@pytest.mark.parametrize(
    ("row", "data", "warning"),
    [
        ({"messages": said("user: Hi", "narrator: Later")}, {"input": "messages"}, "unread"),
        (Conversation("a", ONE_TURN, metadata={"doubts": ["?"]}).to_row(), {}, "more than one way"),
    ],
)
def test_what_was_not_understood_is_no_case_in_silence(tmp_path, row, data, warning):
    (path := tmp_path / "logs.jsonl").write_text(json.dumps(row))
    table = {"app": {"callable": "app:answer"}, "scorer": {"kind": "judge"}, "data": data}
    [said_of_it] = load_data_set(path, Config.model_validate(table))[1]
    assert warning in said_of_it


def test_a_session_inside_the_input_is_a_group(load):
    cases = load([{"input": {"text": f"q{n}", "session_id": n // 2}} for n in range(4)])
    assert cases[0].group == cases[1].group != cases[2].group


@pytest.mark.parametrize("data", [{}, {"input": "messages[:-1]"}])
def test_a_logs_keys_are_masked_however_it_is_read(load, data):
    call = {"id": "a", "function": {"name": "enter", "arguments": '{"password": "sword\\"fish"}'}}
    result = {"role": "tool", "tool_call_id": "a", "content": '{"access_token":"catfish"}'}
    asked = [*said(f"user: ghp_{'fish1' * 8}"), {"role": "assistant", "tool_calls": [call]}, result]
    messages = [*asked, *said("user: Well?", "assistant: Done")]
    [case] = load([{"id": "a", "messages": messages}], "last-turn", data=data)
    assert "fish" not in json.dumps(case.to_row()) and "enter" in json.dumps(case.log)
