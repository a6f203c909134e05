"""A session's turns reach one process, in every form of app, or else it starts again."""

import asyncio
import sys
from textwrap import dedent

import pytest

from llmobs_tui.engine.apps import http_app
from llmobs_tui.engine.apps.app import in_session
from llmobs_tui.engine.core.config.app import AppConfig
from tests.engine.apps.rig import ask, project, running
from tests.engine.evaluation.talks import assistant, user

# It answers with all that it was told in the session. An order fails once, or "always".
AGENT = """
    import json, os, sys, time

    told = {}

    def run(words, session):
        told.setdefault(session, []).append(words)
        time.sleep(0.002)
        if words.startswith(("crash", "raise", "hang")) and not os.path.exists(words):
            if "always" not in words:
                open(words, "w").close()
            if "crash" in words: os._exit(1)
            if "hang" in words: time.sleep(60)
            raise ValueError(words)
        return told[session]
"""
COMMAND = """
    for line in sys.stdin:
        call = json.loads(line)
        try:
            reply = {"output": run(call["input"], call["session"])}
        except ValueError as error:
            reply = {"error": str(error)}
        print(json.dumps({"id": call["id"]} | reply))
"""
SERVER = """
    import http.server

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            session = body["thread"]
            assert self.path == f"/chats/{session}" and self.headers["x-session-key"] == session
            assert self.headers["cookie"] == (f"node={session}" if session in told else None)
            try:
                status, output = 200, run(body["say"], session)
            except ValueError:
                status, output = 500, None
            self.send_response(status)
            self.send_header("set-cookie", f"node={session}")
            self.end_headers()
            self.wfile.write(json.dumps({"output": output}).encode())

    http.server.ThreadingHTTPServer.request_queue_size = 64
    http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""
SERVED = {
    "url": "http://127.0.0.1:$PORT/chats/$session",
    "serve": ["python", "app.py"],
    "body": {"say": "$input", "thread": "$session"},
    "headers": {"X-Session-Key": "${session}"},
}
FORMS = {
    "function": (AGENT, {}),
    "one at a time": (AGENT, {"thread_safe": False}),
    "command": (AGENT + COMMAND, {"command": [sys.executable, "app.py"]}),
    "server": (AGENT + SERVER, SERVED),
}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(http_app, "wait_after", lambda error, failures: 0)


def talk(root, conversations, **settings):
    """The last answer of each conversation, or its error."""

    async def one(app, turns):
        async def play(session):
            for words in turns:
                if (result := await app.answer(words, session)).error:
                    break
            return result

        result = await in_session(play, retries=1)
        return result.error or result.output

    async def run():
        async with running(root, **settings) as (app, _):
            return await asyncio.gather(*(one(app, each) for each in conversations))

    return asyncio.run(run())


def chats():
    return [[f"{turn} of {number}" for turn in range(4)] for number in range(8)]


@pytest.mark.parametrize("form", FORMS)
def test_no_turn_is_lost_or_told_twice_and_only_the_conversation_at_fault_fails(tmp_path, form):
    source, app = FORMS[form]
    conversations = chats()
    conversations[2][1::2] = "raise once", "raise in another turn"
    *answers, failed = talk(
        project(tmp_path, source), [*conversations, ["hi", "crash always"]], app=app, concurrency=3
    )
    assert answers == conversations
    assert "exited with status 1" in failed


def test_a_call_that_hangs_costs_the_other_sessions_of_its_process_nothing(tmp_path):
    conversations = [["hi", "hang once", "bye"], [f"turn {number}" for number in range(300)]]
    root = project(tmp_path, AGENT)
    assert talk(root, conversations, app={"timeout_s": 0.5}, concurrency=1) == conversations


def test_a_server_with_its_own_history_is_sent_the_users_turns_from_the_start(tmp_path):
    app = SERVED | {"body": {"say": "$input[-1].content", "thread": "$session"}}
    start = [user("one"), assistant("logged"), user("two")]
    later = [*start, assistant("new"), user("three"), user("four")]
    root = project(tmp_path, AGENT + SERVER)
    assert talk(root, [[start, later]], app=app) == [["one", "two", "three", "four"]]
    assert ask(root, [start, start], app=app).outputs == [["one", "two"]] * 2


def test_outside_a_conversation_a_parameters_default_stays(tmp_path):
    source = "def run(words, session='own'): return session\ndef needs(words, *, session): return 1"
    root = project(tmp_path, dedent(source))
    assert ask(root, ["hi"]).outputs == ["own"]
    assert ask(root, ["hi"], app={"callable": "app:needs"}).outputs == [1]


@pytest.mark.parametrize(
    "settings",
    [{"url": "http://$session.example.com/"}, {"body": {"say": "$input", "id": "$session_id"}}],
)
def test_a_session_that_would_not_be_filled_in_is_refused(settings):
    with pytest.raises(ValueError, match=r"\$session"):
        AppConfig.model_validate({"url": "http://127.0.0.1:1/"} | settings)
