"""What `max_usd` holds, whatever fails and however many calls are in flight."""

import asyncio
import random
import threading
from contextlib import suppress
from functools import partial

import pytest

from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.models import calling
from llmobs_tui.engine.models.chat import ChatRequest, Usage
from llmobs_tui.engine.models.meter import BudgetReached
from llmobs_tui.engine.reports.wording import budget_used, spending_of, total_cost
from llmobs_tui.engine.store.published import config_document
from tests.engine.models.rig import open_rig
from tests.fakes.model_server import HANG_UP, ModelServer, Refusal, Reply
from tests.support import empty_run

TEN_CENTS = {"input": 1000, "output": 0}  # for the fake's 100 tokens
ROUNDING = 1e-9


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(calling, "FIRST_BACKOFF_S", 0)


async def until_the_cap(call):
    with suppress(BudgetReached):
        while True:
            await call()


class Program:
    def __init__(self, meter, reported, stated=None):
        self.meter, self.reported, self.stated = meter, reported, stated
        self.in_flight = self.most_in_flight = 0

    async def call(self):
        async with self.meter.program_call("app", self.stated) as call:
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            await asyncio.sleep(0.002)
            self.in_flight -= 1
            call.usage, call.failed = Usage(usd=self.reported), False


@pytest.mark.parametrize("first", [Refusal(500), Refusal(429), HANG_UP])
def test_a_failed_first_call_does_not_let_two_hundred_out(tmp_path, first):
    with ModelServer() as server:
        server.script(first)
        settings = server.settings(price=TEN_CENTS)
        with open_rig(empty_run(tmp_path), settings, concurrency=200, max_usd=0.5) as rig:
            model = rig.models.for_role("app")
            rig.run(*(until_the_cap(lambda: model.ask(ChatRequest.of("Hi"))) for _ in range(200)))
    assert rig.state.usd == pytest.approx(0.5)
    assert len(server.requests) == 6


def spend_at_random(tmp_path, rng, cap, cost_of):
    """The total, and how far the last calls in flight passed their role's most costly call."""
    error_rate, surprises = rng.choice([0, 0.3, 0.9]), []

    async def call():
        role = rng.choice(["app", "judge", "describer"])
        await rig.meter.enter(role)
        surprises.clear()
        foreseen = rig.state.spend[role].max_call_usd
        for _ in range(rng.randrange(6)):
            await asyncio.sleep(0)
        usd, failed = cost_of(role), rng.random() < error_rate
        if failed:
            usd = rng.choice([None, 0, usd * rng.random(), usd])
        surprises.append(max(0, (usd or 0) - foreseen))
        rig.meter.leave(role, None if usd is None else Usage(usd=usd), failed=failed)

    with open_rig(empty_run(tmp_path), None, max_usd=cap) as rig:
        rig.run(*(until_the_cap(call) for _ in range(rng.choice([1, 2, 16, 200]))))
    return rig.state.usd, sum(surprises)


@pytest.mark.parametrize("seed", range(40))
def test_spending_stays_within_the_cap_and_one_call(tmp_path, seed):
    rng = random.Random(seed)
    costs = {role: rng.choice([0.02, 0.1, 0.7]) for role in ("app", "judge", "describer")}
    cap = rng.choice([0.05, 0.5, 2])
    spent, _ = spend_at_random(tmp_path, rng, cap, costs.get)
    assert cap - max(costs.values()) - ROUNDING <= spent <= cap + max(costs.values()) + ROUNDING


@pytest.mark.parametrize("seed", range(20))
def test_calls_of_varying_cost_pass_the_cap_by_no_more_than_they_break_records(tmp_path, seed):
    rng = random.Random(seed)
    spent, surprise = spend_at_random(tmp_path, rng, 2, lambda _: rng.lognormvariate(-4, 1.5))
    assert spent <= 2 + surprise + ROUNDING


@pytest.mark.parametrize(("reported", "stated", "cap"), [(None, 0, 0.5), (0.01, 0.01, 20)])
def test_a_cap_with_room_leaves_an_app_its_concurrency(tmp_path, reported, stated, cap):
    with open_rig(empty_run(tmp_path), None, max_usd=cap) as rig:
        app = Program(rig.meter, reported, stated)
        rig.run(*(app.call() for _ in range(200)))
    assert app.most_in_flight >= 32


@pytest.mark.parametrize("cheap", [0, 0.0001, 0.005])
def test_an_app_that_suddenly_costs_far_more_is_held_too(tmp_path, cheap):
    with open_rig(empty_run(tmp_path), None, max_usd=5) as rig:
        app = Program(rig.meter, cheap)
        rig.run(*(app.call() for _ in range(40)))
        app.reported = 0.9
        rig.run(*(until_the_cap(app.call) for _ in range(200)))
    assert 4.1 <= rig.state.usd <= 5.9


@pytest.mark.parametrize("grows", ["prompt", "reply"])
@pytest.mark.parametrize("lanes", [16, 200])
def test_long_calls_after_short_ones_pass_the_cap_by_one_call_at_most(tmp_path, grows, lanes):
    def answer(asked):
        return Reply("Fine", tokens=(len(asked.text) // 3, 20_000 if "essay" in asked.text else 5))

    long = "word " * 12_000 if grows == "prompt" else "An essay, please."
    with ModelServer(app=answer) as server:
        settings = server.settings(price={"input": 2, "output": 2})
        with open_rig(empty_run(tmp_path), settings, concurrency=lanes, max_usd=0.1) as rig:
            model = rig.models.for_role("judge")
            rig.run(*(model.ask(ChatRequest.of("Short")) for _ in range(40)))
            ask = partial(model.ask, ChatRequest.of(long))
            rig.run(*(until_the_cap(ask) for _ in range(lanes)))
    assert 0.05 < rig.state.usd <= 0.1 + rig.state.spend["judge"].max_call_usd


def test_an_answer_without_a_cost_stops_a_capped_job_unless_one_is_stated(tmp_path):
    with open_rig(empty_run(tmp_path), None, max_usd=1) as rig:
        app = Program(rig.meter, 0.01)
        rig.run(app.call())
        app.reported, app.stated = None, 0.02
        rig.run(app.call())
        assert total_cost(rig.state) == "$0.03"
        app.stated = None
        for _ in range(2):
            with pytest.raises(RunStopped, match=r"`cost_usd` under \[app\]"):
                rig.run(app.call())
    assert (rig.state.calls, total_cost(rig.state)) == (3, "$0.03 + unknown")


def test_a_silent_apps_calls_keep_a_total_from_looking_whole(tmp_path):
    config = {"app": {"callable": "a:b"}, "budget": {"max_usd": 1}}
    with ModelServer() as server:
        folder = empty_run(tmp_path, config=config)
        with open_rig(folder, server.settings(price=TEN_CENTS)) as rig:
            rig.run(Program(rig.meter, None).call())
            assert (total_cost(rig.state), spending_of(rig.state)) == ("", [("app", "1 call")])
            rig.ask()
    assert budget_used(rig.state) == "$0.10 + unknown of $1.00"
    assert spending_of(rig.state)[0] == ("app", "1 call, price unknown")
    app = config_document(rig.journal.view)["spend"]["app"]
    assert (app["usd"], app["unpriced"]) == (None, 1)


def test_calls_that_time_out_are_charged_an_estimate_and_reach_the_cap(tmp_path):
    assert ModelSettings().timeout_s == 600
    released = threading.Event()
    with ModelServer(app=lambda _: released.wait()) as server:
        settings = server.settings(timeout_s=0.05, price={"input": 0, "output": 100})
        with open_rig(empty_run(tmp_path), settings, max_usd=0.25) as rig:
            with pytest.raises(BudgetReached):
                rig.ask()
            released.set()
    assert rig.state.usd == rig.state.spend["judge"].estimated_usd == pytest.approx(0.2)
    (warning,) = rig.state.warnings
    assert "timed out" in warning and "an estimate" in warning
