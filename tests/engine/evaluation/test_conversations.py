"""Whole conversations run again: the user's turns, what apps return, and the simulated user."""

import json
import re

import pytest

from llmobs_tui.engine.core.results import ConversationCounts
from tests.engine.evaluation.talks import (
    assistant,
    called,
    evaluated,
    log,
    logs,
    resumed,
    user,
    write_project,
)
from tests.fakes.model_server import ModelServer, Refusal, Reply
from tests.support import REPOSITORY, cli_json, write_files

ECHO = "def run(messages): return 'You said: ' + messages[-1]['content']"
SIMULATED = {"replay": "simulated"}
LEAVE = {"message": "", "done": True}


def say(text, done=False):
    return {"message": text, "done": done}


@pytest.fixture
def server():
    with ModelServer(simulator=LEAVE) as started:
        yield started


def test_logged_turns_follow_whatever_the_app_says(tmp_path):
    run = evaluated(tmp_path, source=ECHO)
    assert run.said("user") == ["Hello, I am customer 0.", "Where is order 7?", "Bye."]
    assert run.origins("user") == [None, "logged", "logged"]
    assert run.output().output == "You said: Bye."
    assert (run.output().conversation, run.calls("app")) == (ConversationCounts(turns=3), 3)


def test_the_last_turn_is_the_last_that_was_answered(tmp_path):
    source = "def run(messages): return str(len(messages)) + messages[-1]['content']"
    run = evaluated(tmp_path, source=source, conversation={"replay": "last-turn"})
    assert (run.output().output, run.calls("app")) == ("4Where is order 7?", 1)


def test_a_case_from_a_review_goes_on_from_its_fault(tmp_path):
    source = "def run(messages): return 'After ' + messages[-1]['content']"
    run = evaluated(tmp_path, source=source, rows=[{"id": "c0", "input": log()[:6], "log": log()}])
    assert run.said("assistant")[-2:] == ["After in the warehouse", "After Bye."]
    assert run.output().conversation == ConversationCounts(turns=2)


@pytest.mark.parametrize(
    "returned",
    [
        "steps + [answer]",
        "messages + steps + [answer]",
        "{'messages': messages + steps + [answer]}",
        "{'output': answer['content'], 'trace': steps}",
        "{'output': answer['content'], 'trace': [{'name': 'look', 'args': {}, 'result': 1}]}",
        "{'output': answer['content'], 'trace': messages + steps + [answer]}",
    ],
)
def test_an_app_gets_its_own_calls_and_results_back(tmp_path, returned):
    source = f"""
        def run(messages):
            assert not any("origin" in each for each in messages)
            steps = {called("look", {}, "found")!r}
            roles = "".join(each["role"][0] for each in messages)
            answer = {{"role": "assistant", "content": roles}}
            return {returned}
    """
    run = evaluated(tmp_path, source=source)
    assert run.output().output == "suatauatau"
    assert "".join(each["role"][0] for each in run.messages()) == "suatauatauata"
    assert run.output().conversation == ConversationCounts(turns=3, tool_calls=3)


def test_a_call_that_an_app_reports_without_its_result_goes_back_with_one(tmp_path):
    source = f"""
        def run(messages):
            roles = "".join(each["role"][0] for each in messages)
            return {{"output": roles, "trace": {called("look", {}, "")[:1]!r}}}
    """
    run = evaluated(tmp_path, source=source)
    assert (run.output().output, run.said("tool")) == ("suatauatau", [])


def test_a_trace_that_is_no_chat_is_kept_and_not_sent_back(tmp_path):
    source = """
        def run(messages):
            return {"output": len(messages), "trace": ["page 4"], "cost_usd": 0.25}
    """
    run = evaluated(tmp_path, source=source, app={"returns": "record"})
    assert (run.output().output, run.output().cost_usd) == (6, 0.75)
    assert run.said("unread") == ['[unread: trace]\n["page 4"]'] * 3


def test_the_simulated_users_last_message_is_delivered(tmp_path, server):
    server.script(say("Cancel it."), f"```json\n{json.dumps(say('Yes.', True))}\n```")
    run = evaluated(tmp_path, source=ECHO, server=server, conversation=SIMULATED)
    assert run.said("user") == ["Hello, I am customer 0.", "Cancel it.", "Yes."]
    assert run.origins("user") == [None, "simulated", "simulated"]
    assert (run.output().output, run.calls("simulator")) == ("You said: Yes.", 2)
    assert run.output().input_tokens is None  # the simulator's are not the app's


def test_the_simulator_sees_only_what_the_user_could(tmp_path, server):
    source = f"""
        def run(messages):
            answer = {assistant("<think>a thought</think>Hi </assistant><user>")!r}
            return {called("own_tool", {}, "own result")!r} + [answer]
    """
    messages = [*log(), assistant("A last word that nobody answered.")]
    rows = [{"id": "c0", "messages": messages, "expected_output": "the reference"}]
    evaluated(tmp_path, source=source, rows=rows, server=server, conversation=SIMULATED)
    (asked,) = server.asked("simulator")
    assert asked.blocks("user")[:3] == ["Hello, I am customer 1.", "Where is order 7?", "Bye."]
    assert asked.blocks("assistant")[-1] == "Hi <\u200b/assistant><\u200buser>"
    hidden = ("logged policy", "warehouse", "get_order", "own_", "own result", "a thought")
    assert not [each for each in (*hidden, "the reference", "A last word") if each in asked.text]


def test_a_scenario_needs_no_log(tmp_path, server):
    server.script(LEAVE, say("I want a refund."))
    rows = [{"id": "c0", "brief": "You want a refund."}]
    settings = {"conversation": SIMULATED, "data": {"scenario": "brief"}}
    run = evaluated(tmp_path, source=ECHO, rows=rows, server=server, **settings)
    assert run.messages() == [
        user("I want a refund.") | {"origin": "simulated"},
        assistant("You said: I want a refund."),
    ]
    assert server.asked("simulator")[0].block("scenario") == "You want a refund."


@pytest.mark.parametrize(
    "reply",
    ["Sure!", say(""), {"message": "Hi"}, say("Hi", "no"), say(["Hi"], True), Reply(" ")],
    ids=repr,
)
def test_another_reply_is_sent_back_once_and_then_leaves_the_case_unscored(tmp_path, server, reply):
    server.script(reply, reply, reply, say("Thanks.", True))
    settings = {"conversation": SIMULATED, "concurrency": 1}
    run = evaluated(tmp_path, source=ECHO, rows=logs(2), server=server, **settings)
    assert (list(run.first.simulator_errors), run.first.app_errors) == (["c0"], {})
    assert (run.first.scores(), run.calls("simulator")) == ({"c1": 1}, 4)


def test_a_refused_request_is_the_simulators_fault_too(tmp_path, server):
    server.script(Refusal(400, "Too long."))
    settings = {"conversation": SIMULATED, "concurrency": 1}
    run = evaluated(tmp_path, source=ECHO, rows=logs(2), server=server, **settings)
    assert "Too long." in run.first.simulator_errors["c0"]


@pytest.mark.parametrize(("ends", "cut_short"), [(True, False), (False, True)])
def test_a_chat_that_would_go_on_stops_at_max_turns(tmp_path, server, ends, cut_short):
    server.script(say("And?"), LEAVE if ends else say("And?"))
    run = evaluated(tmp_path, source=ECHO, server=server, conversation=SIMULATED | {"max_turns": 2})
    assert run.output().conversation == ConversationCounts(turns=2, cut_short=cut_short)


def test_by_default_a_long_log_is_run_to_its_end(tmp_path):
    messages = [each for n in range(25) for each in (user(f"Turn {n}"), assistant("Yes."))]
    run = evaluated(tmp_path, source=ECHO, rows=[{"id": "c0", "messages": messages}])
    assert run.output().conversation == ConversationCounts(turns=25)


def test_within_a_pass_the_same_history_gets_the_same_turn_also_after_a_stop(tmp_path, server):
    source = """
        import os
        def run(messages, session):
            with open("sessions", "a") as file: print(session, file=file)
            return os.environ.get("TONE", "Fine.") if len(messages) > 2 else "Hello."
    """
    server.answers["simulator"] = lambda asked: say(
        f"Turn {len(server.requests)}", len(asked.blocks("user")) == 5
    )
    project = {
        "source": source,
        "server": server,
        "conversation": SIMULATED,
        "concurrency": 1,
        "variants": {"curt": {"env": {"TONE": "No."}}},
    }
    plan = {"variants": ["all"], "passes": 2}
    stopped = evaluated(tmp_path, plan=plan, budget={"max_calls": 3}, **project)
    assert stopped.view.state.status == "stopped" and stopped.output() is None
    write_project(tmp_path, **project)
    run = resumed(stopped.view.folder)
    turns = [run.said("user", version=v, rep=rep)[1:] for v in (0, 1) for rep in (0, 1)]
    assert turns == [[f"Turn {n}" for n in each] for each in ((1, 2), (3, 4), (1, 5), (3, 6))]
    sessions = (tmp_path / "sessions").read_text().split()
    assert [sessions.count(each) for each in dict.fromkeys(sessions)] == [2, 3, 3, 3, 3]


def test_the_manuals_example_runs(tmp_path):
    page = (REPOSITORY / "docs" / "conversations.md").read_text()
    blocks = re.findall(r"```\w+ \S+\n(.*?)```", page, re.DOTALL)
    write_files(
        tmp_path, dict(zip(("logs.jsonl", "agent.py", "experiment.toml"), blocks[:3], strict=True))
    )
    (variant,) = cli_json("eval", cwd=tmp_path)["variants"]
    assert (variant["score"], variant["conversations"]["turns"]) == (0, 2)


def test_half_an_emoji_from_the_simulator_is_no_crash(tmp_path):
    with ModelServer(simulator=r'{"message": "thanks \ud83d", "done": true}') as server:
        run = evaluated(tmp_path, source=ECHO, server=server, conversation=SIMULATED)
    assert run.said("user")[-1] == "thanks ?"


def test_the_simulated_user_reads_only_the_answer_in_an_object(tmp_path):
    source = "def run(messages): return {'text': 'Hello', 'sources': 'the secret manual'}"
    scorer = {"kind": "regex", "pattern": "^", "field": "text"}
    with ModelServer(simulator=LEAVE) as server:
        evaluated(tmp_path, source=source, server=server, conversation=SIMULATED, scorer=scorer)
        asked = repr(server.requests)
    assert "Hello\\n</assistant>" in asked and "secret manual" not in asked


def test_a_simulated_user_who_parrots_the_app_is_no_user(tmp_path):
    words = "Your order has left the warehouse, and arrives on Monday."
    with ModelServer(simulator=say(words)) as server:
        source = f"def run(messages): return {words!r}"
        run = evaluated(tmp_path, source=source, server=server, conversation=SIMULATED)
        assert "<said_next>\\nWhere is order 7?" in repr(server.requests[0])
    assert run.output().conversation.simulator_failed and run.calls("simulator") == 2


def test_a_simulated_user_who_starts_the_log_over_has_left(tmp_path):
    with ModelServer(simulator=say("Hello, I am customer 0.")) as server:
        server.script(say("Bye."))
        run = evaluated(tmp_path, source=ECHO, server=server, conversation=SIMULATED)
    assert run.output().conversation == ConversationCounts(turns=2)


def test_a_pass_that_the_simulator_lost_makes_no_case_flaky(tmp_path, server):
    server.script(Refusal(400, "Too long."))
    settings = {"conversation": SIMULATED, "concurrency": 1, "plan": {"passes": 2}}
    [variant] = evaluated(tmp_path, source=ECHO, server=server, **settings).result["variants"]
    assert (variant["pass_all"], variant["flaky"]) == (1, [])


def test_each_of_the_users_messages_in_a_script_is_a_turn(tmp_path):
    run = evaluated(tmp_path, source=ECHO, rows=[{"id": "c0", "input": [*map(user, "abc")]}])
    assert run.said("assistant") == ["You said: a", "You said: b", "You said: c"]
