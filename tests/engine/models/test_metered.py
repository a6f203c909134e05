import socket
import threading
import time

import pytest

from llmobs_tui.engine.core.concurrency import for_each
from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.models import calling
from llmobs_tui.engine.models.chat import CallTally, ChatRequest, ModelError
from llmobs_tui.engine.models.meter import BudgetReached
from llmobs_tui.engine.models.roles import MOST_ATTEMPTS
from tests.engine.models.rig import open_rig, staged
from tests.fakes.model_server import HANG_UP, OUT_OF_QUOTA, ModelServer, Refusal, Reply
from tests.support import empty_run


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(calling, "FIRST_BACKOFF_S", 0)


def ask_many(rig, count, lanes):
    async def ask(_):
        await rig.models.for_role("app").ask(ChatRequest.of("Hello"))

    rig.run(for_each(range(count), ask, lanes))


def test_transient_faults_are_retried_and_each_attempt_is_counted(tmp_path):
    with staged(tmp_path) as (server, rig):
        server.script(Refusal(500), HANG_UP, Refusal(529))
        assert rig.ask() == "Hello"
    assert rig.state.calls == len(server.requests) == 4


def test_a_lasting_server_error_fails_only_that_call(tmp_path):
    with (
        staged(tmp_path, app=Refusal(503)) as (server, rig),
        pytest.raises(ModelError, match="503"),
    ):
        rig.ask()
    assert len(server.requests) == MOST_ATTEMPTS


@pytest.mark.parametrize(("status", "wait"), [(429, 0.2), (503, 0.1)])
def test_retry_after_is_waited_for(tmp_path, status, wait):
    with staged(tmp_path) as (server, rig):
        server.script(Refusal(status, retry_after=wait))
        assert rig.ask() == "Hello"
    refused, served = server.requests
    assert served.time - refused.time >= wait


def test_waiting_is_no_part_of_a_calls_latency(tmp_path):
    async def timed():
        started, tally = time.monotonic(), CallTally()
        await rig.models.for_role("app").complete(ChatRequest.of("Hello"), tally)
        return tally.seconds, time.monotonic() - started

    with staged(tmp_path) as (server, rig):
        server.script(Refusal(429, retry_after=0.1))
        latency, elapsed = rig.run(timed())
    assert 0 < latency <= elapsed - 0.1


def test_a_prompt_app_keeps_the_apps_time_out_and_retries(tmp_path):
    released = threading.Event()
    app = AppConfig(prompt="system.md", timeout_s=0.05, retries=1)
    with (
        ModelServer(app=lambda _: released.wait()) as server,
        open_rig(empty_run(tmp_path), server.settings(), app=app) as rig,
    ):
        with pytest.raises(ModelError, match=r"0.05 seconds.*Tried 2 times"):
            rig.ask("app")
        released.set()


def test_a_wait_of_a_day_stops_the_run_without_another_call(tmp_path):
    with (
        staged(tmp_path, app=Refusal(429, retry_after=86400)) as (server, rig),
        pytest.raises(RunStopped, match=r"429.*86,400 seconds.*resume"),
    ):
        ask_many(rig, 100, lanes=8)
    assert len(server.requests) <= 4


def test_endless_rate_limits_stop_the_run(tmp_path):
    with (
        staged(tmp_path, app=Refusal(429), concurrency=8) as (server, rig),
        pytest.raises(RunStopped, match="held through every retry"),
    ):
        ask_many(rig, 100, lanes=8)
    assert calling.MOST_ROUNDS_REFUSED <= len(server.requests) < 30


def test_rate_limits_between_successes_never_stop_the_run(tmp_path):
    with staged(tmp_path) as (server, rig):
        server.script(*[Refusal(429), Refusal(429), "Fine"] * 20)
        ask_many(rig, 20, lanes=4)
    assert len(server.requests) == 60


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (OUT_OF_QUOTA, "out of quota"),
        (Refusal(400, "Your credit balance is too low"), "out of quota"),
        (Refusal(429, code="enforced_spend_limit_reached"), "out of quota"),
        (Refusal(401), "No key was sent"),
        (Refusal(404, "No such model"), "`name`"),
        (Refusal(400, "No temperature here", "unsupported_value"), "`params`"),
    ],
)
def test_lost_access_stops_measuring_roles_and_is_an_error_for_the_others(tmp_path, answer, cause):
    with staged(tmp_path, app=answer) as (server, rig):
        for role in ("app", "judge"):
            with pytest.raises(RunStopped, match=f"{role}.*{cause}"):
                rig.ask(role)
        for role in ("describer", "synthesizer"):
            with pytest.raises(ModelError, match=cause):
                rig.ask(role)
        with pytest.raises(ModelError if answer.status in (401, 404) else RunStopped, match=cause):
            rig.ask("proposer")
    assert len(server.requests) == 5


def test_an_unreachable_server_stops_the_run(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings = {"base_url": f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"}
        with (
            open_rig(empty_run(tmp_path), settings) as rig,
            pytest.raises(RunStopped, match="Cannot connect"),
        ):
            rig.ask()
    assert rig.state.calls == MOST_ATTEMPTS


def test_a_cap_on_calls_holds_with_retries_and_many_workers(tmp_path):
    with ModelServer() as server:
        server.script(*[Refusal(500), "Fine", Refusal(429), "Fine", "Fine", "Fine"] * 3)
        with (
            open_rig(empty_run(tmp_path), server.settings(), concurrency=8, max_calls=30) as rig,
            pytest.raises(BudgetReached),
        ):
            ask_many(rig, 100, lanes=8)
    assert len(server.requests) == 30


def test_a_cap_on_dollars_is_not_ignored_when_usage_is_missing(tmp_path):
    with (
        ModelServer(app=Reply("Fine", tokens=None)) as server,
        open_rig(empty_run(tmp_path), server.settings(), concurrency=50, max_usd=1) as rig,
        pytest.raises(RunStopped, match="max_usd"),
    ):
        ask_many(rig, 50, lanes=50)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("role", "calls"), [("proposer", 1), ("synthesizer", 1), ("app", 2), ("judge", 2)]
)
def test_a_resumed_run_reuses_only_replies_that_are_no_measurement(tmp_path, role, calls):
    folder = empty_run(tmp_path)
    with ModelServer() as server:
        for _ in range(2):
            with open_rig(folder, server.settings()) as rig:
                assert rig.ask(role) == "Hello"
    assert len(server.requests) == calls


def test_another_prompt_or_model_is_asked_anew(tmp_path):
    folder = empty_run(tmp_path)
    with ModelServer() as server:
        for name, prompt in [("a", "One"), ("a", "Two"), ("b", "Two")]:
            with open_rig(folder, server.settings(name=name)) as rig:
                rig.ask("proposer", prompt)
    assert len(server.requests) == 3


def test_the_census_goes_on_in_a_paused_run(tmp_path):
    with staged(tmp_path) as (_, rig):
        rig.meter.set_paused(True)
        assert rig.ask("describer") == "Hello"
