import gzip
import json
import threading

import pytest

from llmobs_tui.engine.core.errors import MAX_ROW_BYTES, RunStopped
from llmobs_tui.engine.models import calling
from llmobs_tui.engine.models.chat import ChatRequest, ModelError
from tests.engine.models.rig import open_rig, staged
from tests.fakes.model_server import ModelServer, Raw, Refusal, Reply
from tests.support import empty_run

KEY = "sk-test-0123456789"
both_providers = pytest.mark.parametrize("provider", ["openai", "anthropic"])


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(calling, "FIRST_BACKOFF_S", 0)


def completion(message, ending="stop", **more):
    return Raw({"choices": [{"message": message, "finish_reason": ending}]} | more)


@pytest.mark.parametrize(
    ("provider", "fields"),
    [("openai", {"model", "messages"}), ("anthropic", {"model", "messages", "max_tokens"})],
)
def test_only_what_is_needed_is_sent(tmp_path, provider, fields):
    with staged(tmp_path, settings={"provider": provider}) as (server, rig):
        assert rig.ask(prompt="héllo ☃") == "héllo ☃"
    assert server.requests[0].body.keys() == fields
    spend = rig.state.spend["judge"]
    assert (spend.calls, spend.input_tokens, spend.output_tokens, spend.unpriced) == (1, 100, 10, 1)


@both_providers
def test_params_and_system_prompts_arrive(tmp_path, provider):
    settings = {"provider": provider, "params": {"temperature": 0, "max_tokens": 7}}
    turns = [{"role": "system", "content": "In French."}, {"role": "user", "content": "Hi"}]
    with staged(tmp_path, settings=settings) as (server, rig):
        rig.run(rig.models.for_role("app").ask(ChatRequest("Be brief.", turns)))
    body = server.requests[0].body
    assert (body["temperature"], body["max_tokens"]) == (0, 7)
    if provider == "anthropic":
        assert (body["system"], body["messages"]) == ("Be brief.\n\nIn French.", turns[1:])
    else:
        assert body["messages"] == [{"role": "system", "content": "Be brief."}, *turns]


@pytest.mark.parametrize(
    ("provider", "header", "value"),
    [("openai", "authorization", f"Bearer {KEY}"), ("anthropic", "x-api-key", KEY)],
)
def test_the_named_key_is_sent(tmp_path, provider, header, value):
    with ModelServer(key=KEY) as server:
        settings = server.settings(provider, api_key_env="MINE")
        with open_rig(empty_run(tmp_path), settings, env={"MINE": f" {KEY}\n"}) as rig:
            rig.ask()
    assert server.requests[0].headers[header] == value


def test_an_azure_deployment(tmp_path):
    with ModelServer(key=KEY) as server:
        settings = {
            "base_url": server.url.replace("/v1", "/openai/deployments/mine/"),
            "query": {"api-version": "2025-04-01-preview"},
            "headers": {"X-Team": "search"},
            "headers_env": {"api-key": "AZURE"},
        }
        env = {"AZURE": KEY, "OPENAI_API_KEY": "sk-for-openai-alone"}
        with open_rig(empty_run(tmp_path), settings, env=env) as rig:
            rig.ask()
    (asked,) = server.requests
    assert asked.path == "/openai/deployments/mine/chat/completions"
    assert asked.query == {"api-version": "2025-04-01-preview"}
    assert (asked.headers["api-key"], asked.headers["x-team"]) == (KEY, "search")
    assert "authorization" not in asked.headers


def test_a_key_that_the_server_echoes_is_masked(tmp_path):
    with ModelServer(key="another-key") as server:
        settings = server.settings(api_key_env="MINE")
        with (
            open_rig(empty_run(tmp_path), settings, env={"MINE": KEY}) as rig,
            pytest.raises(RunStopped, match=r"401.*\[redacted\].*Check the key in MINE") as stop,
        ):
            rig.ask()
    assert KEY not in stop.value.message


def test_loopback_bypasses_a_proxy(tmp_path, monkeypatch):
    with ModelServer() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        with staged(tmp_path) as (server, rig):
            rig.ask()
    assert (len(server.requests), proxy.requests) == (1, [])


def test_a_redirect_is_not_followed(tmp_path):
    with ModelServer() as elsewhere, staged(tmp_path) as (server, rig):
        server.script(Raw(b"", 307, {"Location": f"{elsewhere.url}/chat/completions"}))
        with pytest.raises(RunStopped, match=r"307.*base_url"):
            rig.ask()
    assert elsewhere.requests == []


@pytest.mark.parametrize("provider", ["openai", "responses", "anthropic"])
@pytest.mark.parametrize(
    ("reply", "cause"),
    [(Reply("Half a", cut_off=True), "cut off"), (Reply(None), "empty"), (Reply(" \n"), "empty")],
)
def test_a_cut_off_or_empty_reply_is_an_error_and_is_paid_for(tmp_path, provider, reply, cause):
    settings = {"provider": provider, "price": {"input": 10, "output": 100}}
    with (
        staged(tmp_path, settings=settings, app=reply) as (server, rig),
        pytest.raises(ModelError, match=rf"{cause}.*max_\w*tokens` in `params`") as failure,
    ):
        rig.ask()
    assert failure.value.raw_reply == (reply.text or "")
    assert len(server.requests) == 1
    assert (rig.state.spend["judge"].output_tokens, rig.state.usd) == (10, pytest.approx(0.002))


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (completion({"content": None, "refusal": "No."}), "is a refusal"),
        (completion({"content": None, "tool_calls": [{}]}, "tool_calls"), "tool call"),
        (completion({"content": "Some"}, "content_filter"), "content_filter"),
        (Refusal(400, "The prompt is too long"), "400: The prompt is too long"),
        (Refusal(429, "Request too large for gpt-4o"), "too large"),
        (Raw(b"<html>Sign in</html>"), "no chat reply.*Sign in"),
        (Raw({"choices": []}), "no chat reply"),
        (Raw({"choices": [{"message": {"content": 5}}]}), "no chat reply"),
        (Raw(b"[" * 100_000), "no chat reply"),
        (Raw({"error": {"code": 502, "message": "Upstream died"}}), "502: Upstream died"),
    ],
)
def test_an_unusable_answer_fails_that_call_alone(tmp_path, answer, cause):
    with staged(tmp_path, app=answer) as (server, rig):
        with pytest.raises(ModelError, match=cause):
            rig.ask()
        server.script("Fine")
        assert rig.ask() == "Fine"


def test_parts_and_odd_usage_are_read(tmp_path):
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "half \ud83d"}]
    usage = {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 50}
    with staged(tmp_path) as (server, rig):
        server.script(completion({"content": parts}, usage=usage))
        server.script(completion({"content": "Yes"}, usage={"prompt_tokens": "many"}))
        assert [rig.ask("proposer"), rig.ask()] == ["half \ufffd", "Yes"]
    assert rig.state.spend["proposer"].output_tokens == 45


@pytest.mark.parametrize(("provider", "status"), [("openai", 200), ("anthropic", 500)])
def test_a_reply_over_the_limit_is_refused_even_when_compressed(tmp_path, provider, status):
    huge = Raw(gzip.compress(b" " * (MAX_ROW_BYTES + 1), 1), status, {"Content-Encoding": "gzip"})
    with (
        staged(tmp_path, settings={"provider": provider}, app=huge) as (server, rig),
        pytest.raises(ModelError, match="32 MB"),
    ):
        rig.ask()
    assert len(server.requests) == 1


def test_a_compressed_reply_is_read(tmp_path):
    body = json.dumps(completion({"content": "Packed"}).body).encode()
    packed = Raw(gzip.compress(body), headers={"Content-Encoding": "gzip"})
    with staged(tmp_path, app=packed) as (_, rig):
        assert rig.ask() == "Packed"


def test_a_silent_server_times_out(tmp_path):
    released = threading.Event()
    with staged(tmp_path, settings={"timeout_s": 0.05}, app=lambda _: released.wait()) as (_, rig):
        with pytest.raises(ModelError, match=r"timeout_s` = 0.05"):
            rig.ask()
        released.set()
    assert not rig.meter.has_calls_in_flight


@both_providers
def test_half_a_surrogate_pair_does_not_stop_a_request(tmp_path, provider):
    with staged(tmp_path, settings={"provider": provider}) as (_, rig):
        assert rig.ask(prompt="half \ud83d") == "half ?"
