"""What is sent in each wire format, and what is made of each kind of reply."""

import pytest

from llmobs_tui.engine.models import calling
from llmobs_tui.engine.models.chat import NO_RESULT, ChatRequest, ModelError
from llmobs_tui.engine.models.dialects import ChatDialect, ResponsesDialect, Tokens
from llmobs_tui.engine.models.prompts import objects_with, split_thoughts
from tests.engine.models.rig import staged
from tests.fakes.model_server import Raw, Reply

every_dialect = pytest.mark.parametrize("provider", ["openai", "responses", "anthropic"])
PIXEL = "iVBORw0KGgo="
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}


def call(call_id, arguments='{"id": 7}'):
    return {"id": call_id, "type": "function", "function": {"name": "find", "arguments": arguments}}


def user(content):
    return {"role": "user", "content": content}


def calls(*made):
    return {"role": "assistant", "content": None, "tool_calls": list(made)}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def sent(tmp_path, provider, messages):
    """The fake fails the test for a request that the provider would refuse."""
    with staged(tmp_path, settings={"provider": provider}, app="Fine") as (server, rig):
        rig.run(rig.models.for_role("app").ask(ChatRequest("Be brief.", messages)))
    assert server.requests[0].system == "Be brief."
    return server.requests[0].turns


def anthropic(ending, *content):
    usage = {"input_tokens": 100, "output_tokens": 10}
    return Raw({"content": list(content), "stop_reason": ending, "usage": usage})


CONVERSATION = [
    user([{"type": "text", "text": "This?"}, IMAGE]),
    calls(call("a")) | {"content": "Let me look.", "reasoning": "Private."},
    result("a", "No such order.") | {"is_error": True},
    user("Well?"),
]
ON_THE_WIRE = {
    "openai": [
        CONVERSATION[0],
        calls(call("a")) | {"content": "Let me look."},
        result("a", "No such order."),
        user("Well?"),
    ],
    "responses": [
        user(
            [
                {"type": "input_text", "text": "This?"},
                {"type": "input_image", "image_url": IMAGE["image_url"]["url"], "detail": "auto"},
            ]
        ),
        {"role": "assistant", "content": "Let me look."},
        {"type": "function_call", "call_id": "a", "name": "find", "arguments": '{"id": 7}'},
        {"type": "function_call_output", "call_id": "a", "output": "No such order."},
        user("Well?"),
    ],
    "anthropic": [
        user(
            [
                {"type": "text", "text": "This?"},
                {
                    "type": "image",
                    "source": {"type": "base64", "media_type": "image/png", "data": PIXEL},
                },
            ]
        ),
        {
            "role": "assistant",
            "content": [
                {"type": "text", "text": "Let me look."},
                {"type": "tool_use", "id": "a", "name": "find", "input": {"id": 7}},
            ],
        },
        user(
            [
                {
                    "type": "tool_result",
                    "tool_use_id": "a",
                    "content": "No such order.",
                    "is_error": True,
                }
            ]
        ),
        user("Well?"),
    ],
}


@every_dialect
def test_a_conversation_with_an_image_and_a_tool_is_translated(tmp_path, provider):
    before = repr(CONVERSATION)
    assert sent(tmp_path, provider, CONVERSATION) == ON_THE_WIRE[provider]
    assert repr(CONVERSATION) == before


@every_dialect
def test_an_untidy_log_replays_and_loses_no_result(tmp_path, provider):
    messages = [
        user({"question": "Where?"}),
        {"role": "assistant", "content": "", "reasoning": "Private.", "tool_calls": []},
        calls(call("functions.find:0", "{broken"), call("b", {"id": 8}), call("lost", "")),
        result("b", [{"type": "order", "status": "second"}]),
        result("functions.find:0", "first"),
        calls(call(None), call("b")) | {"content": " "},
        result(None, [{"type": "text", "text": "third"}, IMAGE]),
        result("b", None) | {"is_error": True},
        result("nobody's", "fourth"),
        user([{"type": "image_url", "image_url": "https://images.example/a.png"}]),
    ]
    wire = str(sent(tmp_path, provider, messages))
    for text in ("Where?", "first", "second", "third", "fourth", PIXEL, "a.png", NO_RESULT):
        assert wire.count(text) == 1
    assert "Private." not in wire


def test_a_conversation_in_anthropics_own_shape_is_sent_as_it_is(tmp_path):
    assert sent(tmp_path, "anthropic", ON_THE_WIRE["anthropic"]) == ON_THE_WIRE["anthropic"]


def test_the_responses_api_is_asked_to_keep_nothing(tmp_path):
    with staged(tmp_path, settings={"provider": "responses"}) as (server, rig):
        assert rig.ask() == "Hello"
    assert server.requests[0].body == {"model": "fake", "input": [user("Hello")], "store": False}


def test_a_failed_response_is_tried_again_and_commentary_is_no_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(calling, "FIRST_BACKOFF_S", 0)
    output = [
        {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}
        for phase, text in [("commentary", "Let me see."), ("final_answer", "Lisbon")]
    ]
    with staged(tmp_path, settings={"provider": "responses"}) as (server, rig):
        server.script(Raw({"status": "failed", "error": {"code": "server_error"}, "output": []}))
        server.script(Raw({"status": "completed", "output": output}))
        assert rig.ask() == "Lisbon"


@pytest.mark.parametrize(
    ("reply", "thoughts", "answer"),
    [
        (" <thinking>a</thinking>\n<think>b</think> c", "a\n\nb", "c"),
        ('Say {"score": 0}?</think>{"score": 1}', 'Say {"score": 0}?', '{"score": 1}'),
        ('<think>Say {"score": 0}', 'Say {"score": 0}', None),
    ],
)
def test_thoughts_are_set_apart(reply, thoughts, answer):
    assert split_thoughts(reply) == (thoughts, answer)
    assert {"score": 0} not in objects_with("score", reply)


@pytest.mark.parametrize(
    "reply",
    [
        " Lisbon\n",
        "End your thoughts with `</think>`, then answer.",
        "Reason between <think> and </think> first.",
        'Here:\n```json\n{"score": 0, "justification": "It leaks a </think> tag."}\n```',
    ],
)
def test_an_answer_that_speaks_of_the_tags_is_left_whole(reply):
    assert split_thoughts(reply) == ("", reply)


@pytest.mark.parametrize("role", ["judge", "describer", "synthesizer", "proposer"])
def test_no_role_is_given_thoughts_for_an_answer(tmp_path, role):
    with staged(tmp_path) as (server, rig):
        server.script("Draft.</think>Final.", Reply("A </think> tag.", thoughts="Draft."))
        assert [rig.ask(role, "One"), rig.ask(role, "Two")] == ["Final.", "A </think> tag."]
        for reply in ("<think>Draft.", "<think>Draft.</think>\n"):
            server.script(reply)
            with pytest.raises(ModelError, match="no answer"):
                rig.ask(role)


def test_thoughts_are_read_from_either_field():
    for name in ("reasoning", "reasoning_content"):
        reply = {"choices": [{"message": {"content": "Yes", name: "Hm."}}]}
        assert ChatDialect().read(reply).thoughts == "Hm."


def test_a_paused_turn_is_sent_back_until_it_ends(tmp_path):
    search = {"type": "server_tool_use", "id": "srvtoolu_a", "name": "web_search", "input": {}}
    paused = anthropic("pause_turn", {"type": "text", "text": "It is "}, search)
    with staged(tmp_path, settings={"provider": "anthropic"}, app=paused) as (server, rig):
        server.script(paused, "Lisbon")
        assert rig.ask() == "It is Lisbon"
        assert server.requests[1].turns[-1]["content"] == paused.body["content"]
        assert rig.state.spend["judge"].output_tokens == 20
        with pytest.raises(ModelError, match="pause_turn"):
            rig.ask()


def test_a_reply_that_broke_its_schema_is_discarded(tmp_path):
    broken = anthropic("schema_enforcement_failed", {"type": "text", "text": '{"score": 1}'})
    with (
        staged(tmp_path, settings={"provider": "anthropic"}, app=broken) as (_, rig),
        pytest.raises(ModelError, match="schema_enforcement_failed"),
    ):
        rig.ask()


def test_tokens_written_to_the_cache_are_counted():
    details = {"cached_tokens": 20, "cache_write_tokens": 70}
    chat = {"prompt_tokens": 100, "completion_tokens": 5, "prompt_tokens_details": details}
    response = {"input_tokens": 100, "output_tokens": 5, "input_tokens_details": details}
    assert ChatDialect().tokens(chat) == Tokens(100, 5, cache_read=20, cache_write=70)
    assert ResponsesDialect().tokens(response) == Tokens(100, 5, cache_read=20, cache_write=70)
