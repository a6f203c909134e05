"""Both clients against a server that speaks both formats, such as llama.cpp's llama-server."""

import os

import pytest

from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.models.chat import ChatRequest, ModelError
from tests.engine.models.rig import open_rig
from tests.support import empty_run

URL = os.environ.get("LLMOBS_TUI_TEST_SERVER", "")
QUESTION = "What is the capital of France?"

pytestmark = [
    pytest.mark.skipif(not URL, reason="LLMOBS_TUI_TEST_SERVER names no model server"),
    pytest.mark.parametrize("provider", ["openai", "anthropic"]),
]


def connect(tmp_path, provider, max_tokens=40, url=URL):
    params = {"temperature": 0, "max_tokens": max_tokens}
    settings = {"provider": provider, "name": "any", "base_url": url, "params": params}
    return open_rig(empty_run(tmp_path), settings)


def test_a_conversation_is_answered_and_metered(tmp_path, provider):
    request = ChatRequest.of(QUESTION, system="Answer in one short sentence.")
    with connect(tmp_path, provider) as rig:
        model = rig.models.for_role("app")
        first = rig.run(model.ask(request))
        second = rig.run(model.ask(request.followed_by(first, "What is the capital of Italy?")))
    assert "Paris" in first
    assert "Rome" in second
    spend = rig.state.spend["app"]
    assert (spend.calls, spend.input_tokens > 40, spend.output_tokens > 2) == (2, True, True)


def test_a_cut_off_reply_is_an_error(tmp_path, provider):
    with (
        connect(tmp_path, provider, max_tokens=2) as rig,
        pytest.raises(ModelError, match="cut off"),
    ):
        rig.ask(prompt=QUESTION)
    assert rig.state.spend["judge"].output_tokens == 2


def test_a_prompt_past_the_context_fails_without_a_retry(tmp_path, provider):
    with connect(tmp_path, provider) as rig, pytest.raises(ModelError, match="context"):
        rig.ask(prompt="word " * 200_000)
    assert rig.state.calls == 1


def test_a_wrong_path_stops_the_run(tmp_path, provider):
    with (
        connect(tmp_path, provider, url=f"{URL}/wrong") as rig,
        pytest.raises(RunStopped, match=r"404.*base_url"),
    ):
        rig.ask()
