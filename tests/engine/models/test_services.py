"""What particular providers, gateways and company networks do."""

import shutil
import ssl
import subprocess
import sys
from contextlib import suppress

import pytest
from pydantic import ValidationError

from llmobs_tui.engine.core.config.models import ModelConfig, ModelSettings
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.models import calling
from llmobs_tui.engine.models.chat import ChatRequest, ModelError
from llmobs_tui.engine.models.endpoint import resolve_endpoint
from tests.engine.models.rig import open_rig, staged
from tests.fakes.model_server import ModelServer, Raw, Refusal, Reply
from tests.support import empty_run

KEY = "gateway-key-0123456789"
GATEWAY = "https://gateway.example/v1"


def endpoint(env, **settings):
    return resolve_endpoint(ModelSettings(name="m", **settings), env)


@pytest.mark.parametrize(
    ("provider", "route"), [("openai", "/chat/completions"), ("anthropic", "/messages")]
)
def test_the_address_in_the_environment_gets_the_requests_and_the_key(tmp_path, provider, route):
    variable = f"{provider.upper()}_BASE_URL"
    with ModelServer(key=KEY) as server:
        env = {variable: server.url, f"{provider.upper()}_API_KEY": KEY}
        with open_rig(empty_run(tmp_path), {"provider": provider, "name": "m"}, env=env) as rig:
            # Before any call, so that a mistake here could not send one to the provider.
            assert rig.models.address("judge") == f"{server.url}{route} (from {variable})"
            assert rig.ask() == "Hello"


def test_the_config_wins_over_the_environments_address_and_does_not_get_its_key():
    env = {"OPENAI_BASE_URL": GATEWAY, "OPENAI_API_KEY": KEY}
    own = endpoint(env, base_url="https://other.example/v1")
    assert (own.address, own.key) == ("https://other.example/v1/chat/completions", "")
    assert endpoint(env | {"OPENAI_BASE_URL": " "}).address.startswith("https://api.openai.com/")
    with pytest.raises(InputError, match="OPENAI_BASE_URL must be an http"):
        endpoint(env | {"OPENAI_BASE_URL": "gateway.example"})


def test_an_anthropic_gateway_takes_a_bearer_token():
    env = {"ANTHROPIC_BASE_URL": GATEWAY, "ANTHROPIC_AUTH_TOKEN": KEY}
    gateway = endpoint(env, provider="anthropic")
    assert gateway.headers_with(gateway.key) == {"authorization": f"Bearer {KEY}"}


def test_the_responses_api_is_chosen_by_its_setting_or_its_route():
    assert endpoint({}, base_url=GATEWAY, api="responses").address == f"{GATEWAY}/responses"
    assert endpoint({}, base_url=f"{GATEWAY}/responses/").address == f"{GATEWAY}/responses"
    with pytest.raises(ValidationError, match="needs `provider"):
        ModelSettings(provider="anthropic", api="responses")


def test_a_model_of_the_responses_api_alone_names_the_setting(tmp_path):
    said = "This model is only supported in v1/responses and not in v1/chat/completions."
    with (
        staged(tmp_path, app=Refusal(404, said)) as (_, rig),
        pytest.raises(RunStopped, match='api = "responses"'),
    ):
        rig.ask()


@pytest.mark.parametrize("status", [403, 200])
def test_an_input_that_openrouter_flags_fails_that_call_alone(tmp_path, status):
    metadata = {"reasons": ["harassment"], "flagged_input": "My insufficient_quota, you…"}
    error = {"code": 403, "message": "This model requires moderation.", "metadata": metadata}
    with staged(tmp_path) as (server, rig):
        server.script(Raw({"error": error}, status), Refusal(403, "Forbidden"))
        with pytest.raises(ModelError, match=r"requires moderation\.$"):
            rig.ask()
        with pytest.raises(RunStopped, match="key"):
            rig.ask()


@pytest.mark.parametrize(
    "said", ["Please pass a valid API key", "API key not valid. Please pass a valid API key."]
)
def test_geminis_bad_key_stops_at_once(tmp_path, said):
    body = f'[{{"error": {{"code": 400, "message": "{said}", "status": "INVALID_ARGUMENT"}}}}]'
    with (
        staged(tmp_path, app=Raw(body.encode(), 400)) as (server, rig),
        pytest.raises(RunStopped, match=f"400: {said}"),
    ):
        rig.ask()
    assert len(server.requests) == 1


def test_a_wait_in_milliseconds_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(calling, "FIRST_BACKOFF_S", 0)
    with staged(tmp_path) as (server, rig):
        server.script(Raw({}, 429, {"retry-after-ms": 150}))
        rig.ask()
    refused, served = server.requests
    assert served.time - refused.time >= 0.15


def test_a_prompt_that_a_server_cut_to_its_context_is_an_error(tmp_path):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 200_000}}
    with staged(tmp_path, app=Reply("Fine", tokens=(2050, 5))) as (_, rig):
        rig.ask(prompt=[{"type": "text", "text": "word " * 2050}, image])
        assert rig.state.warnings == []
        with pytest.raises(ModelError, match="read 2,050 tokens"):
            rig.ask(prompt="word " * 5000)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_a_companys_certificate_is_trusted_once_it_is_named(tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=ours -addext"
    command = [*make.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    folder = empty_run(tmp_path)
    with ModelServer(tls=tls) as server:
        with (
            open_rig(folder, server.settings()) as rig,
            pytest.raises(RunStopped, match="root certificate") as stop,
        ):
            rig.ask()
        assert "base_url" not in stop.value.message
        for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
            with open_rig(folder, server.settings(), env={variable: str(tmp_path / "cert")}) as rig:
                assert rig.ask() == "Hello"


def key_command(tmp_path):
    """Prints short-lived 1, then short-lived 2, and so on."""
    script = "import sys; f = open(sys.argv[1], 'a'); f.write('x'); print('short-lived', f.tell())"
    return [sys.executable, "-c", script, str(tmp_path / "fetches")]


def test_a_key_from_a_command_is_renewed_once_for_all_calls_and_never_stored(tmp_path):
    folder = empty_run(tmp_path)
    with ModelServer(key="short-lived 1") as server:
        with open_rig(folder, server.settings(api_key_command=key_command(tmp_path))) as rig:
            model = rig.models.for_role("judge")
            for server.key in ("short-lived 1", "short-lived 2"):
                assert rig.run(*(model.ask(ChatRequest.of("Hi")) for _ in range(4))) == ["Hi"] * 4
            assert (tmp_path / "fetches").read_text() == "xx"
            server.key = "something else"
            with pytest.raises(RunStopped, match=r"401.*redacted.*`api_key_command`") as stop:
                rig.ask()
        assert (tmp_path / "fetches").read_text() == "xxx"
    assert "short-lived" not in stop.value.message + folder.events.read_text()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("print('half-a-secret'); exit('Log in again, half-a-secret.')", "1. Log in again"),
        ("print('Welcome'); print('half-a-secret')", "the key alone"),
        ("pass", "the key alone"),
    ],
)
def test_a_key_command_that_fails_says_why_and_shows_no_key(tmp_path, script, cause):
    settings = {"api_key_command": [sys.executable, "-c", script]}
    with (
        staged(tmp_path, settings=settings) as (server, rig),
        pytest.raises(RunStopped, match=cause) as stop,
    ):
        rig.ask()
    assert "half-a-secret" not in stop.value.message
    assert (server.requests, rig.state.calls) == ([], 0)


def test_a_key_command_is_checked_and_stays_with_its_server():
    with pytest.raises(InputError, match="gcloud auth is no program"):
        endpoint({}, api_key_command=["gcloud auth"])
    roles = {"judge": {"base_url": GATEWAY}, "app": {"api_key_env": "MINE"}}
    config = ModelConfig.model_validate({"api_key_command": ["token"]} | roles)
    commands = [config.for_role(role).api_key_command for role in ("judge", "app", "proposer")]
    assert commands == [None, None, ["token"]]


@pytest.mark.parametrize("role", ["judge", "simulator", "proposer"])
@pytest.mark.parametrize(
    ("refusal", "named"),
    [
        (Refusal(400, "`temperature` is deprecated for this model."), "remove `temperature`"),
        (Refusal(400, "Function tools are not supported. Please use /v1/responses."), "`?api = "),
        (Refusal(400, "Max budget: 0.25", "budget_exceeded"), "budget_exceeded"),
        (Refusal(429, "Max budget: 0.25", "budget_exceeded"), "budget_exceeded"),
    ],
)
def test_a_refused_setting_stops_at_once_and_is_named(tmp_path, role, refusal, named):
    settings = {"params": {"temperature": 0}}
    with (
        staged(tmp_path, settings=settings, app=refusal) as (server, rig),
        pytest.raises(RunStopped, match=named),
    ):
        rig.ask(role)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("role", "answer", "calls", "named"),
    [
        ("proposer", Reply("{", cut_off=True), 2, "`max_tokens`"),
        ("judge", Reply("", cut_off=True), 5, "`max_tokens`"),
        ("app", Refusal(422, "Tools are switched off here."), 5, "switched off"),
    ],
)
def test_first_calls_that_all_fail_alike_stop_the_job(tmp_path, role, answer, calls, named):
    with staged(tmp_path, app=answer) as (server, rig), pytest.raises(RunStopped, match=named):
        for _ in range(9):
            with suppress(ModelError):
                rig.ask(role)
    assert len(server.requests) == calls


def test_refusals_that_differ_only_in_a_requests_id_are_alike(tmp_path):
    with staged(tmp_path) as (server, rig), pytest.raises(RunStopped, match="failed alike"):
        server.script(*(Refusal(422, f"Switched off (req_a81f00{n}c).") for n in range(5)))
        for _ in range(5):
            with suppress(ModelError):
                rig.ask("app")


@pytest.mark.parametrize(
    "script",
    [
        [Refusal(400, "input length and `max_tokens` exceed context limit")] * 9,
        ["Fine", *[Refusal(400, "This image is too small for max_tokens.")] * 9],
        ["Fine", *[Reply("{", cut_off=True)] * 9],
    ],
)
def test_what_is_an_inputs_fault_stops_nothing(tmp_path, script):
    with staged(tmp_path, settings={"params": {"max_tokens": 9}}) as (server, rig):
        server.script(*script)
        for _ in script:
            with suppress(ModelError):
                rig.ask()
        assert rig.ask() == "Hello"


def test_reasoning_in_tags_is_thoughts(tmp_path):
    with staged(tmp_path, app="<reasoning>Not billing.</reasoning>shipping") as (_, rig):
        assert rig.ask("app") == "shipping"


def test_a_stated_price_doubles_for_a_dearer_tier_than_was_asked_for(tmp_path):
    with (
        ModelServer(app=Reply("Fine", tier="priority", tokens=(1000, 0))) as server,
        open_rig(empty_run(tmp_path), server.settings(price={"input": 1, "output": 1})) as rig,
    ):
        rig.ask()
    assert rig.state.usd == pytest.approx(0.002)


@pytest.mark.parametrize("provider", ["openai", "responses"])
def test_a_reply_is_priced_by_the_tier_that_served_it(tmp_path, provider):
    costs = {}
    with ModelServer() as server:
        for tier in ("flex", "default", "priority"):
            server.script(Reply("Fine", tier=tier))
            with open_rig(empty_run(tmp_path), server.settings(provider, name="gpt-6-luna")) as rig:
                rig.ask()
            costs[tier] = rig.state.usd
    assert 4 * costs["flex"] == pytest.approx(2 * costs["default"]) == costs["priority"]


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_the_sdks_variables_reach_the_server_that_they_are_for(tmp_path, monkeypatch, provider):
    sdk, secret = provider.upper(), f"{provider}-pass-0123"
    with ModelServer(app=Refusal(400, f"Not {secret}, nor org-0123456789")) as server:
        env = {f"{sdk}_BASE_URL": server.url, f"{sdk}_CUSTOM_HEADERS": f"X-Gate: {secret}\nX-A: b"}
        env |= {"OPENAI_ORG_ID": "org-0123456789", "OPENAI_PROJECT_ID": "proj_0123456789"}
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        settings = server.settings(provider, headers={"x-a": "mine"})
        with (
            open_rig(empty_run(tmp_path), settings, env=env) as rig,
            pytest.raises(ModelError) as e,
        ):
            rig.ask()
    headers = server.requests[0].headers
    assert (headers["x-gate"], headers["x-a"]) == (secret, "mine") and secret not in e.value.message
    account = [headers.get(f"openai-{name}") for name in ("organization", "project")]
    assert account == (
        ["org-0123456789", "proj_0123456789"] if provider == "openai" else [None] * 2
    )
    official = f"https://api.{provider}.com"
    assert not endpoint(env | {f"{sdk}_API_KEY": KEY}, provider=provider, base_url=official).headers


def test_anthropics_token_goes_to_anthropic_unless_it_is_a_gateways():
    env = {"ANTHROPIC_AUTH_TOKEN": KEY}
    assert endpoint(env, provider="anthropic").key == f"Bearer {KEY}"
    env["ANTHROPIC_BASE_URL"] = GATEWAY
    with pytest.raises(InputError, match="ANTHROPIC_API_KEY is not set"):
        endpoint(env, provider="anthropic", base_url="https://api.anthropic.com")
