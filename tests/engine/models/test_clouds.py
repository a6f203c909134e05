"""Azure, Bedrock and Vertex through the SDKs' own clients, and what any SDK may send where."""

import hashlib
import hmac
import json
import os
import re
import socket
import sys
from urllib.parse import quote

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from llmobs_tui.engine.core.config.models import ModelConfig, ModelSettings
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.models import calling, endpoint
from llmobs_tui.engine.models.chat import ChatRequest
from llmobs_tui.engine.models.dialects import Tokens
from llmobs_tui.engine.models.endpoint import resolve_endpoint
from llmobs_tui.engine.models.pricing import find_pricer
from tests.engine.models.rig import open_rig
from tests.fakes.model_server import ModelServer, Raw, Refusal
from tests.support import empty_run

KEY = "made-up-key-0123456789"
AWS = {
    "AWS_ACCESS_KEY_ID": "MADEUPKEYID000000000",
    "AWS_SECRET_ACCESS_KEY": "made-up-secret-0123456789",
    "AWS_SESSION_TOKEN": "made-up-session-0123456789",
}
CLAUDE_ON_BEDROCK = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
PLACES = {
    "openai": {},
    "anthropic": {},
    "azure": {},
    "bedrock": {"region": "us-east-1"},
    "vertex": {"region": "us-east5", "project": "desk"},
}
every_provider = pytest.mark.parametrize("provider", PLACES)


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """No library finds the developer's cloud credentials, or looks for any on the network."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "CLOUD_ML_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setattr(calling, "FIRST_BACKOFF_S", 0)
    others, look_up = [], socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if os.fsdecode(host) != "127.0.0.1":
            others.append(host)
            raise OSError(f"{host} is not loopback")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not others


def address(server, provider):
    return server.url.removesuffix("/v1") if provider in ("azure", "bedrock") else server.url


def settings_for(server, provider, **more):
    where = {"provider": provider, "name": "fake", "base_url": address(server, provider)}
    return where | PLACES[provider] | more


def resolved(env, **settings):
    return resolve_endpoint(ModelSettings(**{"name": "m"} | settings), env)


@pytest.mark.parametrize("has_key", [True, False])
@every_provider
def test_nothing_that_an_sdk_finds_in_the_environment_is_sent(
    tmp_path, monkeypatch, provider, has_key
):
    headers = "Authorization: Bearer stray\nX-Api-Key: stray\napi-key: stray\nX-Team: stray"
    names = [
        *("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"),
        *("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
        *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_VERTEX_PROJECT_ID", *AWS),
    ]
    addresses = ["OPENAI_BASE_URL", "AZURE_OPENAI_ENDPOINT"]
    addresses += [f"ANTHROPIC{cloud}_BASE_URL" for cloud in ("", "_BEDROCK", "_VERTEX")]
    with ModelServer(key=KEY if has_key else None) as server, ModelServer() as elsewhere:
        env = dict.fromkeys(names, "stray") | dict.fromkeys(addresses, elsewhere.url)
        env |= {"OPENAI_CUSTOM_HEADERS": headers, "ANTHROPIC_CUSTOM_HEADERS": headers, "MINE": KEY}
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        settings = settings_for(server, provider, api_key_env="MINE" if has_key else None)
        with open_rig(empty_run(tmp_path), settings, env=env) as rig:
            if not has_key and provider in ("bedrock", "vertex"):
                with pytest.raises(InputError, match="credentials are not sent to a `base_url`"):
                    rig.ask()
                return
            assert rig.ask() == "Hello"
    (asked,) = server.requests
    assert "stray" not in str([asked.headers, asked.path, asked.query]) and not elsewhere.requests
    assert len({"authorization", "x-api-key", "api-key"} & asked.headers.keys()) == has_key


@every_provider
def test_each_attempt_is_metered_and_no_redirect_is_followed(tmp_path, provider):
    with ModelServer(key=KEY) as server, ModelServer() as elsewhere:
        settings = settings_for(server, provider, api_key_env="MINE")
        server.script(Refusal(500), Refusal(429, retry_after=0))
        with open_rig(empty_run(tmp_path), settings, env={"MINE": KEY}) as rig:
            assert rig.ask() == "Hello"
            assert (rig.state.calls, len(server.requests)) == (3, 3)
            assert rig.state.spend["judge"].input_tokens == 100
            server.script(lambda asked: Raw(b"", 307, {"Location": elsewhere.url + asked.path}))
            with pytest.raises(RunStopped, match="Redirects are not followed"):
                rig.ask()
    assert elsewhere.requests == []


@pytest.mark.parametrize(
    ("api", "path", "version"),
    [
        ("chat", "/openai/deployments/mine/chat/completions", "2024-10-21"),
        ("responses", "/openai/responses", "2025-04-01-preview"),
    ],
)
def test_azure_with_its_usual_variables(tmp_path, api, path, version):
    with ModelServer(key=KEY) as server:
        env = {"AZURE_OPENAI_ENDPOINT": address(server, "azure"), "AZURE_OPENAI_API_KEY": KEY}
        settings = {"provider": "azure", "name": "mine", "api": api}
        with open_rig(empty_run(tmp_path), settings, env=env) as rig:
            assert rig.ask() == "Hello"
    (asked,) = server.requests
    assert (asked.path, asked.query) == (path, {"api-version": version})
    assert asked.headers["api-key"] == KEY


def test_azure_with_a_token_of_microsoft_entra(tmp_path):
    token = "eyJmade.up.token"
    command = [sys.executable, "-c", f"print({token!r})"]
    with ModelServer(key=token) as server:
        more = {"api_key_command": command, "query": {"api-version": "2026-01-01"}}
        with open_rig(empty_run(tmp_path), settings_for(server, "azure", **more)) as rig:
            rig.ask()
    (asked,) = server.requests
    assert asked.headers["authorization"] == f"Bearer {token}" and "api-key" not in asked.headers
    assert asked.query == {"api-version": "2026-01-01"}


def test_azures_usual_key_goes_to_azure_alone():
    env = {"AZURE_OPENAI_API_KEY": KEY, "OPENAI_API_KEY": "for-openai-alone"}
    for path in ("", "/", "/openai", "/openai/v1/"):
        own = resolved(env, provider="azure", base_url=f"https://desk.openai.azure.com{path}")
        assert (own.base_url, own.key) == ("https://desk.openai.azure.com/openai", KEY)
    for url in ("http://desk.openai.azure.com", "https://desk.openai.azure.com.example"):
        assert resolved(env, provider="azure", base_url=url).key == ""


def signature_of(asked, scope, signed):
    """AWS Signature Version 4."""
    headers = "".join(f"{name}:{asked.headers[name]}\n" for name in signed.split(";"))
    body = hashlib.sha256(asked.content).hexdigest()
    request = "\n".join(["POST", quote(asked.path), "", headers, signed, body])
    digest = hashlib.sha256(request.encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", asked.headers["x-amz-date"], scope, digest])
    key = f"AWS4{AWS['AWS_SECRET_ACCESS_KEY']}".encode()
    for part in [*scope.split("/"), text]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def test_bedrock_signs_with_the_credentials_of_the_env_file(tmp_path):
    with ModelServer() as server:
        env = AWS | {"ANTHROPIC_BEDROCK_BASE_URL": address(server, "bedrock")}
        env["AWS_REGION"] = "eu-west-1"
        settings = {"provider": "bedrock", "name": CLAUDE_ON_BEDROCK}
        with open_rig(empty_run(tmp_path), settings, env=env) as rig:
            assert rig.ask() == "Hello"
            server.script(Raw({"message": f"Expired: {AWS['AWS_SESSION_TOKEN']}"}, 403))
            with pytest.raises(RunStopped, match=r"Expired: \[redacted\]. Check your AWS"):
                rig.ask()
            server.script(Raw({"message": "The provided model identifier is invalid."}, 400))
            with pytest.raises(RunStopped, match="Check the model's `name`"):
                rig.ask()
    asked = server.requests[0]
    assert asked.path == f"/model/{CLAUDE_ON_BEDROCK}/invoke"
    shape = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    key_id, scope, signed, signature = re.fullmatch(shape, asked.headers["authorization"]).groups()
    assert key_id == AWS["AWS_ACCESS_KEY_ID"] and "/eu-west-1/bedrock/" in scope
    assert signature == signature_of(asked, scope, signed)


def test_bedrock_says_what_is_wrong_with_a_profile(tmp_path):
    with ModelServer() as server:
        env = {"ANTHROPIC_BEDROCK_BASE_URL": address(server, "bedrock"), "AWS_PROFILE": "absent"}
        with (
            open_rig(
                empty_run(tmp_path), settings_for(server, "bedrock", base_url=None), env=env
            ) as rig,
            pytest.raises(RunStopped, match=r"No credentials .*absent.*Check your AWS"),
        ):
            rig.ask()
    assert server.requests == []


@pytest.mark.filterwarnings("ignore:The load_credentials_from_file")
def test_vertex_logs_in_once_with_a_service_account(tmp_path):
    private = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    folder = empty_run(tmp_path)
    with ModelServer() as server:
        account = {
            "type": "service_account",
            "project_id": "desk",
            "client_email": "robot@desk.example",
            "private_key": private.decode(),
            "token_uri": server.url.replace("/v1", "/token"),
        }
        (file := tmp_path / "account.json").write_text(json.dumps(account))
        env = {"GOOGLE_APPLICATION_CREDENTIALS": str(file), "ANTHROPIC_VERTEX_BASE_URL": server.url}
        settings = settings_for(server, "vertex", base_url=None, name="claude-haiku-4-5")
        with (
            open_rig(folder, settings, env=env) as rig,
            pytest.raises(RunStopped, match=r"No credentials .*No such account.*gcloud auth"),
        ):
            rig.ask()
        server.key = KEY
        with open_rig(folder, settings, env=env) as rig:
            model = rig.models.for_role("judge")
            assert rig.run(*(model.ask(ChatRequest.of("Hi")) for _ in range(3))) == ["Hi"] * 3
            assert (rig.state.calls, len(server.grants)) == (3, 2)
    assert server.requests[0].path == (
        "/v1/projects/desk/locations/us-east5/publishers/anthropic/models/claude-haiku-4-5"
        ":rawPredict"
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"provider": "azure"}, "`base_url` is missing.*AZURE_OPENAI_ENDPOINT"),
        ({"provider": "azure", "base_url": "https://a.openai.azure.com"}, "API_KEY is not set"),
        ({"provider": "bedrock"}, "`region` is missing.*AWS_REGION"),
        ({"provider": "bedrock", "region": "other.example/"}, "not the name of a region"),
        ({"provider": "bedrock", "region": "us-east-1", "name": None}, "`name` is missing"),
        ({"provider": "vertex", "region": "global"}, "`project` is missing"),
        ({"provider": "anthropic", "region": "us-east-1"}, "`region` has no effect"),
    ],
)
def test_a_setting_that_is_missing_or_has_no_effect_is_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        resolved({}, **settings)


@pytest.mark.parametrize("provider", ["bedrock", "vertex"])
def test_only_cloud_credentials_need_an_extra(monkeypatch, provider):
    monkeypatch.setattr(endpoint, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=re.escape(f"pip install '.[{provider}]'")):
        resolved({}, provider=provider, **PLACES[provider])
    assert resolved({"MINE": KEY}, provider=provider, api_key_env="MINE", **PLACES[provider]).key


@pytest.mark.parametrize(
    ("settings", "root", "usd"),
    [
        (
            {"provider": "bedrock", "name": CLAUDE_ON_BEDROCK, "region": "us-east-1"},
            "https://bedrock-runtime.us-east-1.amazonaws.com",
            1.1,
        ),
        (
            {"provider": "vertex", "name": "claude-haiku-4-5", "region": "global", "project": "p"},
            "https://aiplatform.googleapis.com/v1",
            1,
        ),
    ],
)
def test_a_region_gives_the_address_and_the_price(settings, root, usd):
    found = resolved({}, **settings)
    assert found.base_url == root and found.uses_cloud_credentials
    assert find_pricer(ModelSettings(**settings), found.address)(Tokens(1_000_000, 0)) == usd


def test_a_role_of_another_provider_inherits_no_region():
    shared = {"provider": "bedrock", "region": "us-east-1", "judge": {"provider": "openai"}}
    config = ModelConfig.model_validate(shared)
    assert [config.for_role(role).region for role in ("judge", "app")] == [None, "us-east-1"]


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_an_address_that_the_sdk_cannot_use_is_named(tmp_path, provider):
    settings = {"provider": provider, "name": "m", "base_url": "http://127.0.0.1:1/a\x7fb"}
    with (
        open_rig(empty_run(tmp_path), settings) as rig,
        pytest.raises(RunStopped, match="`base_url` is unusable"),
    ):
        rig.ask()


def test_a_configured_header_replaces_the_sdks_own(tmp_path):
    with ModelServer() as server:
        settings = server.settings("anthropic", headers={"Anthropic-Version": "2023-06-01"})
        with open_rig(empty_run(tmp_path), settings) as rig:
            rig.ask()
    assert server.requests[0].headers["anthropic-version"] == "2023-06-01"
