"""A prompt app's tools: their definitions, and results from a function, the log or a model."""

import json
import sys

import pytest

from llmobs_tui.engine.core.conversation import ToolCall
from llmobs_tui.engine.core.errors import ExpectedError
from llmobs_tui.engine.core.results import ConversationCounts
from llmobs_tui.engine.evaluation.conversations.recording import Recording
from llmobs_tui.engine.evaluation.conversations.runner import MOST_STEPS
from tests.engine.evaluation.talks import called, evaluated, log, logs, user, write_project
from tests.fakes.model_server import ModelServer, Reply
from tests.projects import proposer, run_here, view_of
from tests.support import make_repository

PROMPT = {"prompt": "prompt.md"}
LAST_TURN = {"replay": "last-turn"}
GET_ORDER = {"name": "get_order", "description": "Finds one.", "parameters": {"type": "object"}}
SHOP = """
    import os
    carts = {}
    def call_tool(name, arguments, session):
        if name == "crash" and not os.path.exists("crashed"):
            open("crashed", "w").close()
            os._exit(1)
        carts.setdefault(session, []).append(arguments["id"])
        return {"cart": carts[session]}
"""
WITH_SHOP = {"app": PROMPT | {"tool_results": "app:call_tool"}, "source": SHOP}


def call(name, **arguments):
    return Reply(None, tool_call=(name, arguments))


@pytest.fixture
def server():
    with ModelServer(app="Done.", simulator="made up") as started:
        yield started


def offered(server):
    return [each["function"] for each in server.asked("app")[0].body.get("tools", [])]


def test_results_come_from_the_log_and_else_from_the_simulator(tmp_path, server):
    calls = [call("get_order", id=8), call("get_order", id=7.0), call("cancel_order", id=7)]
    server.script(*calls, call("get_order", id=7), role="app")
    server.script("no such order", "```\ncancelled\n```", role="simulator")
    run = evaluated(tmp_path, server=server, app=PROMPT, conversation=LAST_TURN)
    assert run.said("tool") == ["no such order", "in the warehouse", "cancelled", "made up"]
    assert run.origins("tool") == ["invented", "recorded", "invented", "invented"]
    counts = ConversationCounts(turns=1, tool_calls=4, recorded=1, invented=3)
    assert (run.output().conversation, run.output().input_tokens) == (counts, 500)
    last = server.asked("simulator")[-1]
    assert "warehouse" in last.block("logged_calls") and "cancelled" in last.block("earlier_calls")
    assert server.asked("app")[-1].system == "The policy under test."


def test_of_several_recorded_results_it_is_the_one_after_the_same_writes():
    steps = [("get_job", "queued"), ("get_job", "running"), ("stop_job", "ok"), ("get_job", "over")]
    logged = [each for name, result in steps for each in called(name, {"id": 1}, result)]

    def results(*names):
        recording = Recording(logged, [])
        return [recording.result_of(ToolCall("", name, '{"id":1}'))["content"] for name in names]

    assert results("get_job", "get_job", "get_job") == ["queued", "running", "running"]
    assert results("stop_job", "get_job") == ["ok", "over"]


def test_definitions_are_the_files_or_the_logged_ones_or_else_follow_from_the_calls(tmp_path):
    tools = [{"type": "function", "function": GET_ORDER}]
    own = GET_ORDER | {"description": "Edited."}
    parameters = {"type": "object", "properties": {"id": {"type": "number"}}, "required": ["id"]}
    rows = [logs()[0] | {"tools": tools}]
    for project, expected in [
        ({"rows": rows, "app": PROMPT | {"tools": "tools.json"}}, own),
        ({"rows": rows, "app": PROMPT}, GET_ORDER),
        ({"app": PROMPT}, {"name": "get_order", "parameters": parameters}),
    ]:
        with ModelServer() as server:
            evaluated(tmp_path, server=server, files={"tools.json": json.dumps([own])}, **project)
        assert offered(server) == [expected]


@pytest.mark.parametrize("text", ["[{]", '[{"title": "get_order"}]', "{}"])
def test_a_file_of_no_definitions_is_refused(tmp_path, server, text):
    with pytest.raises(ExpectedError, match=r"\[app\] tools: tools.json"):
        app = PROMPT | {"tools": "tools.json"}
        evaluated(tmp_path, server=server, app=app, files={"tools.json": text})


def test_without_a_conversation_a_tool_call_is_the_output(tmp_path, server):
    server.script(call("get_order", id=7))
    tools = [{"type": "function", "function": GET_ORDER}]
    rows = [{"id": "c0", "input": [user("Order 7?")], "tools": tools}]
    run = evaluated(tmp_path, rows=rows, server=server, app=PROMPT, conversation=None)
    assert run.output().output["tool_calls"][0]["function"]["name"] == "get_order"
    assert (offered(server), run.output().conversation) == ([GET_ORDER], None)


def test_the_users_function_keeps_a_sessions_state_and_its_error_is_a_result(tmp_path, server):
    server.script(call("add", id=1), "Added.", call("add"), call("add", id=2))
    run = evaluated(tmp_path, server=server, **WITH_SHOP)
    first, failed, second = run.said("tool")
    assert (first, second) == ('{"cart": [1]}', '{"cart": [1, 2]}')
    assert failed.startswith("KeyError") and run.origins("tool") == ["function"] * 3
    assert "tool_results" in run.view.state.notices


def test_the_function_is_given_the_calls_before_a_cases_start_again_after_a_crash(tmp_path, server):
    server.script(call("add", id=1), call("crash", id=2), call("add", id=3))
    rows = [{"id": "c0", "input": log()[:6], "log": log()}]
    run = evaluated(tmp_path, rows=rows, server=server, **WITH_SHOP)
    assert run.said("tool") == ["in the warehouse", '{"cart": [7, 3]}']


def test_a_function_that_takes_no_tool_calls_is_refused(tmp_path, server):
    run = evaluated(tmp_path, server=server, **WITH_SHOP | {"source": "call_tool = lambda call: 1"})
    assert "(name, arguments, session)" in run.view.state.status_reason


def test_an_endless_loop_of_calls_is_cut_short_and_does_not_pass(tmp_path, server):
    server.answers["app"] = call("get_order", id=7)
    run = evaluated(tmp_path, server=server, app=PROMPT)
    counts = ConversationCounts(turns=1, tool_calls=MOST_STEPS, recorded=MOST_STEPS, cut_short=True)
    assert (run.output().conversation, run.first.scores()) == (counts, {"c0": 0})


def test_a_run_may_fix_the_definitions_and_both_versions_meet_the_same_user(tmp_path, server):
    def agent(asked):
        is_described = asked.body["tools"][0]["function"]["description"] == "Use it!"
        is_asked = asked.turns[-1]["content"] == "Where is it?"
        return call("get_order", id=7) if is_described and is_asked else "Hello."

    server.answers |= {"app": agent, "simulator": {"message": "Where is it?", "done": True}}
    fix = f"json.dump({[GET_ORDER | {'description': 'Use it!'}]!r}, open('tools.json', 'w'))"
    project = write_project(
        tmp_path,
        rows=[row | {"expected_output": ["get_order"]} for row in logs(24)],
        files={"tools.json": json.dumps([GET_ORDER]), "propose.py": proposer(fix)},
        server=server,
        app=PROMPT | {"tools": "tools.json"},
        conversation={"replay": "simulated"},
        scorer={"kind": "tools"},
        goal="Look the order up.",
        evaluators="1 if it does.",
        files_to_optimize=["tools.json"],
        max_iterations=1,
        single_pass=True,
        data={"test_fraction": 0.5},
        census={"max_described": 0},
        proposer={"command": [sys.executable, "propose.py"]},
    )
    result = run_here(make_repository(project, {}))
    assert result["final_result"]["verdict"] == "improved"
    assert view_of(result).state.spend["simulator"].calls == 24
