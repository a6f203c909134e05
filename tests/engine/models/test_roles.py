"""Nothing here makes a call."""

import re
import tomllib

import pytest

from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.models.dialects import Tokens
from llmobs_tui.engine.models.endpoint import resolve_endpoint
from llmobs_tui.engine.models.pricing import find_pricer
from llmobs_tui.engine.models.roles import check_models
from tests.support import REPOSITORY

KEYS = {"OPENAI_API_KEY": "sk-openai-key", "ANTHROPIC_API_KEY": "sk-anthropic-key"}
LOOPBACK = "http://127.0.0.1:8080/v1"


def check(model, env=KEYS, role="judge", **more):
    required = {"goal": "g", "evaluators": "e", "files_to_optimize": ["f"]}
    config = Config.model_validate(required | {"app": {"callable": "a:b"}, "model": model} | more)
    check_models(config, env, [role])


def endpoint(**settings):
    return resolve_endpoint(ModelSettings(**{"name": "m"} | settings), KEYS)


def pricer(**settings):
    return find_pricer(ModelSettings(**settings), endpoint(**settings).address)


@pytest.mark.parametrize(
    ("model", "env", "cause"),
    [
        (None, KEYS, r"The judge needs a model. Add a \[model\]"),
        ({}, KEYS, "`name` is missing"),
        ({"name": "m"}, {}, r"\[model\], for the judge: OPENAI_API_KEY is not set"),
        ({"judge": {"provider": "anthropic", "name": "m"}}, {}, r"\[model.judge\]: ANTHROPIC_API"),
        ({"name": "m"}, {"OPENAI_API_KEY": "“sk-quoted”"}, "outside ASCII"),
        ({"name": "m", "headers_env": {"api-key": "AZURE"}}, KEYS, "AZURE is not set"),
        ({"name": "m", "headers": {"x-a": "one\r\ntwo: b"}}, KEYS, "HTTP cannot carry"),
        ({"name": "m", "params": {"stream": True}}, KEYS, "cannot set `stream`"),
        ({"provider": "local"}, KEYS, "too small to be a judge"),
    ],
)
def test_settings_that_cannot_work_are_refused(model, env, cause):
    with pytest.raises(InputError, match=cause):
        check(model, env)


def test_a_cap_on_dollars_needs_a_price():
    model, budget = {"name": "mine", "base_url": LOOPBACK}, {"max_usd": 1}
    with pytest.raises(InputError, match="price of openai:mine is unknown"):
        check(model, budget=budget)
    check(model | {"price": {"input": 0, "output": 0}}, budget=budget)


def test_a_loopback_server_needs_no_key_even_when_one_is_named():
    assert endpoint(base_url=LOOPBACK, api_key_env="UNSET").key == ""
    with pytest.raises(InputError, match="UNSET is not set"):
        endpoint(base_url="https://gateway.example/v1", api_key_env="UNSET")


@pytest.mark.parametrize(
    ("provider", "official"),
    [("openai", "https://api.openai.com/v1"), ("anthropic", "https://api.anthropic.com")],
)
def test_the_default_key_goes_to_its_provider_alone(provider, official):
    key, default = KEYS[f"{provider.upper()}_API_KEY"], endpoint(provider=provider)
    assert default.base_url == official
    assert default.headers_with(default.key) == {"authorization": f"Bearer {key}"}
    assert endpoint(provider=provider, base_url=official + "/").key == key
    assert redact(key) == "[redacted]"
    lookalike = official.replace(".com", ".com.example")
    for url in (LOOPBACK, lookalike, official.replace("https", "http")):
        assert endpoint(provider=provider, base_url=url).key == ""


@pytest.mark.parametrize(
    ("provider", "path", "route"),
    [
        ("openai", "/v1/", "/v1/chat/completions"),
        ("openai", "/v1/chat/completions", "/v1/chat/completions"),
        ("anthropic", "", "/v1/messages"),
        ("anthropic", "/v1", "/v1/messages"),
        ("anthropic", "/claude/v1/messages/", "/claude/v1/messages"),
    ],
)
def test_an_address_works_however_it_is_pasted(provider, path, route):
    host = "https://gateway.example"
    assert endpoint(provider=provider, base_url=host + path).address == host + route


def test_prices_come_from_the_config_then_the_library():
    million = Tokens(1_000_000, 1_000_000)
    assert pricer(name="gpt-4o", price={"input": 1, "output": 2})(million) == 3
    listed = pricer(name="gpt-4o-2024-08-06")
    assert listed(million) == 12.5
    assert listed(Tokens(1_000_000, 0, cache_read=1_000_000)) == 1.25
    assert pricer(name="openai/gpt-4o-2024-08-06", base_url=LOOPBACK)(million) == 12.5
    assert pricer(provider="anthropic", name="claude-haiku-4-5")(million) == 6


def test_each_hosted_model_in_the_manual_has_a_price():
    page = (REPOSITORY / "docs" / "apps.md").read_text()
    [table] = [tomllib.loads(t)["model"] for t in re.findall(r"```toml\n(\[app.*?)```", page, re.S)]
    hosted = [table.pop("app"), table]
    for model in hosted:
        settings = ModelSettings(**model | {"api_key_env": "KEY", "api_key_command": None})
        assert find_pricer(settings, resolve_endpoint(settings, {"KEY": "0123456789"}).address), (
            model
        )


@pytest.mark.parametrize("name", ["gpt-oss-20b", "llama-3.1-8b-instruct", "claude-unheard-of"])
def test_an_unknown_price_is_not_guessed(name):
    assert pricer(name=name, base_url=LOOPBACK) is None
    assert pricer(name=name, base_url="https://gateway.example/v1") is None
