"""Tool definitions and histories, signatures and the cache, against the strict fake."""

import pytest

from llmobs_tui.engine.core.conversation import unread_message, unread_part
from llmobs_tui.engine.models.chat import CallTally, ChatRequest, tool_call
from tests.engine.models.rig import open_rig
from tests.fakes.model_server import ModelServer, Reply
from tests.support import empty_run

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "refund", "description": "Pay.", "parameters": SCHEMA},
    },
    {"type": "function", "function": {"name": "hand_over"}},
]
ASKED = {"role": "user", "content": "Refund order 7.", "origin": "logged"}
POLICY = "Refund only what was delivered.\n" * 200
LOGGED_CALL = tool_call("old", "refund", {"order": 6})


def result_of(message):
    call_id = message["tool_calls"][0]["id"]
    return {"role": "tool", "tool_call_id": call_id, "content": "Done.", "origin": "invented"}


def two_steps(tmp_path, provider, history, system="Help.", **settings):
    """The model thinks and calls a tool, and is then given the result."""
    with ModelServer(app="Refunded.") as server:
        server.script(Reply(None, thoughts="It qualifies.", tool_call=("refund", {"order": 7})))
        with open_rig(empty_run(tmp_path), server.settings(provider, **settings)) as rig:
            model = rig.models.for_role("app")
            step = rig.run(model.complete(ChatRequest(system, history, TOOLS), CallTally())).message
            request = ChatRequest(system, [*history, step, result_of(step)], TOOLS)
            assert rig.run(model.ask(request)) == "Refunded."
    return server.requests, rig.state.spend["app"]


@pytest.mark.parametrize("provider", ["openai", "responses", "anthropic"])
def test_a_tool_loop_sends_definitions_and_nothing_of_ours(tmp_path, provider):
    parts = [{"type": "text", "text": "Look."}, unread_part("hologram", "SECRET")]
    history = [{"role": "user", "content": parts}, unread_message("span", "SECRET"), ASKED]
    (first, second), _ = two_steps(tmp_path, provider, history)
    assert len(first.body["tools"]) == 2 and second.body["tools"] == first.body["tools"]
    for word in (b"SECRET", b"unread", b"origin", b"signed"):
        assert word not in second.content
    assert (b"It qualifies." if provider == "openai" else b"c2ln") in second.content


def test_gemini_gets_its_own_signature_back_and_the_stand_in_for_a_logged_call(tmp_path):
    foreign = {"extra_content": {"google": {"thought_signature": "of another conversation"}}}
    logged = {"role": "assistant", "content": None, "tool_calls": [LOGGED_CALL | foreign]}
    history = [ASKED, logged, result_of(logged)]
    (_, second), _ = two_steps(tmp_path, "openai", history, name="google/gemini-3.8-flash")
    calls = [turn["tool_calls"][0] for turn in second.turns if "tool_calls" in turn]
    signatures = [call["extra_content"]["google"]["thought_signature"] for call in calls]
    assert signatures == ["skip_thought_signature_validator", "c2ln"]
    two_steps(tmp_path, "openai", history, name="another")


def test_anthropic_reads_a_conversations_last_request_from_its_cache(tmp_path):
    price = {"input": 1e6, "output": 0}
    _, spend = two_steps(tmp_path, "anthropic", [ASKED], POLICY, price=price)
    assert spend.input_tokens > 2 * len(POLICY) / 4
    assert spend.usd / spend.input_tokens == pytest.approx((1.25 + 0.1) / 2, abs=0.03)


@pytest.mark.parametrize(
    ("request_of", "most_paid"),
    [
        (lambda n: ChatRequest.of(f"Case {n}", POLICY), 0.2),
        (lambda n: ChatRequest.of(f"Judge this.\n{POLICY}Case {n}"), 0.25),
        (lambda n: ChatRequest.of(f"Case {n}\n{POLICY}"), 1),
        (lambda n: ChatRequest.of("Go on.", f"Case {n}\n{POLICY}"), 1.02),
    ],
)
def test_anthropic_caches_what_comes_again_and_nothing_else(tmp_path, request_of, most_paid):
    with ModelServer(app="Fine.") as server:
        settings = server.settings("anthropic", price={"input": 1e6, "output": 0})
        with open_rig(empty_run(tmp_path), settings) as rig:
            costs = []
            for number in range(20):
                tally = CallTally()
                rig.run(rig.models.for_role("app").complete(request_of(number), tally))
                costs.append(tally.usages[0].usd / tally.usages[0].input_tokens)
    assert sum(costs) / 20 <= most_paid
    assert server.requests[-1].turns == request_of(19).messages


def test_the_default_limit_leaves_room_for_thinking(tmp_path):
    (asked, _), _ = two_steps(tmp_path, "anthropic", [ASKED])
    assert asked.body["max_tokens"] >= 32_000
    thinking = {"type": "enabled", "budget_tokens": 40_000}
    two_steps(tmp_path, "anthropic", [ASKED], params={"thinking": thinking})
