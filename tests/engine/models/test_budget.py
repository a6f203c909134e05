"""What `max_usd` holds, whatever fails and however many calls are in flight."""

import asyncio
import random
import threading
from contextlib import suppress

import pytest

from llmobs_tui.engine.apps.app import Reply as AppReply
from llmobs_tui.engine.apps.pool import Caller
from llmobs_tui.engine.core.config.models import ModelSettings
from llmobs_tui.engine.models import calling
from llmobs_tui.engine.models.chat import ChatRequest, Usage
from llmobs_tui.engine.models.meter import BudgetReached, budget_warnings
from tests.engine.apps.project import experiment_in
from tests.engine.apps.rig import ask, project
from tests.engine.models.rig import open_rig
from tests.fakes.model_server import HANG_UP, ModelServer, Refusal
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


class Workers:
    """Each call of this app reports the same cost."""

    capacity = None

    def __init__(self, cost_usd):
        self.cost_usd, self.in_flight, self.most_in_flight = cost_usd, 0, 0

    async def attempt(self, case_input, *, alone):
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(0.002)
        self.in_flight -= 1
        return AppReply("Fine", cost_usd=self.cost_usd)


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


@pytest.mark.parametrize("cost_usd", [0.0, None])
def test_free_and_unpriced_calls_reach_their_full_concurrency(tmp_path, cost_usd):
    workers = Workers(cost_usd)
    with open_rig(empty_run(tmp_path), None, max_usd=0.5) as rig:
        app = Caller(workers, 0, rig.meter)
        rig.run(*(app.answer("x") for _ in range(200)))
    assert workers.most_in_flight >= 32


def test_a_new_version_that_costs_far_more_is_held_too(tmp_path):
    with open_rig(empty_run(tmp_path), None, max_usd=0.5) as rig:
        cheap = Caller(Workers(0.0001), 0, rig.meter)
        rig.run(*(cheap.answer("x") for _ in range(200)))
        costly = Caller(Workers(0.1), 0, rig.meter)
        rig.run(*(until_the_cap(lambda: costly.answer("x")) for _ in range(200)))
    assert rig.state.usd == pytest.approx(0.42)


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


@pytest.mark.parametrize(
    ("returns", "budget", "count"),
    [("output", {"max_usd": 1}, 1), ("record", {"max_usd": 1}, 0), ("output", {}, 0)],
)
def test_an_app_that_cannot_report_its_cost_is_warned_of_at_once(tmp_path, returns, budget, count):
    config = experiment_in(tmp_path, app={"returns": returns}, budget=budget).config
    assert len(budget_warnings(config)) == count


@pytest.mark.parametrize(("cost_usd", "count"), [(None, 1), (0, 0)])
def test_an_app_that_turns_out_to_report_no_cost_is_warned_of_once(tmp_path, cost_usd, count):
    root = project(tmp_path, "def run(record): return record")
    records = [{"output": "a", "cost_usd": cost_usd}] * 3
    outcome = ask(root, records, app={"returns": "record"}, budget={"max_usd": 1})
    assert sum("`max_usd` does not cover" in each for each in outcome.state.warnings) == count
