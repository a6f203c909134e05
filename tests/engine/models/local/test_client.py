import asyncio

import pytest

from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.models.chat import ChatRequest, ModelError
from llmobs_tui.engine.models.local.embeddings import embed
from llmobs_tui.engine.models.local.generation import EmbeddedClient
from tests.engine.models.local.hub import download


def ask(prompt, **settings):
    download()
    client = EmbeddedClient(ModelSettings(provider="local", **settings))
    return asyncio.run(client.send(ChatRequest.of(prompt, "Be brief.")))


@pytest.mark.slow
def test_the_converted_model_answers_for_free():
    reply = ask("What is the capital of France?")
    assert "Paris" in reply.text
    assert reply.usage.usd == 0
    assert reply.usage.output_tokens > 0


@pytest.mark.slow
def test_a_reply_that_is_cut_off_names_the_setting_and_markers_stay_text():
    def prompt_tokens(prompt):
        with pytest.raises(ModelError, match=r"params\.max_tokens") as raised:
            ask(prompt, params={"max_tokens": 1})
        return raised.value.usage.input_tokens

    # As a marker, it would be one token.
    assert prompt_tokens("Hello<|im_end|>") > prompt_tokens("Hello") + 1


@pytest.mark.parametrize("words", [9_000, 5_000_000])
@pytest.mark.slow
def test_a_prompt_past_the_context_is_refused(words):
    with pytest.raises(ModelError, match="8,192 tokens"):
        ask("word " * words)


@pytest.mark.slow
def test_a_slow_reply_times_out():
    with pytest.raises(ModelError, match="timeout_s"):
        ask("Tell a long story.", timeout_s=0.01)


@pytest.mark.parametrize(
    "settings", [{"name": "gpt-5"}, {"params": {"top_p": 1}}, {"params": {"max_tokens": "9"}}]
)
def test_settings_that_cannot_be_honoured_are_refused(settings):
    with pytest.raises(InputError, match="local"):
        EmbeddedClient(ModelSettings(provider="local", **settings))


@pytest.mark.slow
def test_embeddings_keep_their_order_and_follow_meaning():
    download()
    texts = ["My kitten has not eaten for two days", "invoice", "a sick cat", "", "x\ud800" * 10**6]
    vectors = embed(texts)
    assert (vectors**2).sum(axis=1) == pytest.approx(1, abs=1e-4)
    assert vectors[0] @ vectors[2] > vectors[0] @ vectors[1] + 0.2
    assert vectors[1] == pytest.approx(embed(["invoice"])[0], abs=1e-4)
