"""A client as a role uses it: paced, each attempt metered, failures retried, paid replies kept."""

import asyncio
import hashlib
import json
import random
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

from llmobs_tui.engine.base.errors import RunStopped
from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.config.models import ModelSettings, Role
from llmobs_tui.engine.models.chat import ChatClient, ChatRequest, ModelError
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.models.refusals import Unreachable
from llmobs_tui.engine.store.events import ReplyRecorded
from llmobs_tui.engine.store.journal import Journal

LONGEST_WAIT_S = 120
FIRST_BACKOFF_S = 0.5
# Without Retry-After, the waits between these add up to over a minute, which most limits span.
MOST_ROUNDS_REFUSED = 9
_LONGEST_BACKOFF_S = 30
# Without these roles there are no scores. The others leave it to their callers how to go on.
_MEASURING_ROLES = ("app", "judge")
# Repeats of the app and the judge must be real calls, and a description is an event already.
_REMEMBERED_ROLES = ("synthesizer", "proposer")
# A person pauses a run in order to work on its census.
_UNPAUSED_ROLES = ("describer", "synthesizer")
# How long this task's latest attempt took. Pauses and waits between attempts are no latency.
last_call_seconds: ContextVar[float] = ContextVar("last_call_seconds", default=0.0)


def wait_after(error: ModelError, failures: int) -> float:
    """What the server asked for, or else twice as long as the last time, give or take."""
    if error.retry_after is not None:
        return error.retry_after
    backoff = min(FIRST_BACKOFF_S * 2.0 ** (failures - 1), _LONGEST_BACKOFF_S)
    return backoff * random.uniform(0.75, 1)


class LastingRateLimit(ModelError):
    """Waiting is no use, or not for as long as a person would sit there."""


class Throttle:
    """Calls in flight together are one round: however many are refused, the pace halves once."""

    def __init__(self, concurrency: int) -> None:
        self._most = concurrency
        self._limit = float(concurrency)
        self._in_flight = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._round = 0
        self._rounds_refused = 0  # since the last success
        self._hold_until = 0.0
        self._given_up = ""  # why, for as long as the hold lasts

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Wraps one attempt. Raises `LastingRateLimit` in place of waiting in vain."""
        try:
            await self._take_turn()
            self._in_flight += 1
            this_round = self._round
            try:
                yield
            except ModelError as error:
                if error.kind == "rate_limit" or error.retry_after is not None:
                    self._slow_down(error, this_round)
                raise
            else:
                self._speed_up()
            finally:
                self._in_flight -= 1
        finally:
            self._wake()

    async def _take_turn(self) -> None:
        while True:
            if (hold := self._hold_until - time.monotonic()) > 0:
                if self._given_up:
                    raise LastingRateLimit(self._given_up, "rate_limit")
                await asyncio.sleep(hold)
            elif self._in_flight >= int(self._limit):
                self._waiting.append(asyncio.get_running_loop().create_future())
                await self._waiting[-1]
            else:
                if self._given_up:
                    self._given_up, self._rounds_refused = "", 0
                return

    def _wake(self) -> None:
        free = int(self._limit) - self._in_flight
        while free > 0 and self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                free -= 1

    def _speed_up(self) -> None:
        self._rounds_refused = 0
        # One more call for each round that goes well, and more than that at high concurrency.
        self._limit = min(self._most, self._limit + max(1 / self._limit, 0.05))

    def _slow_down(self, error: ModelError, its_round: int) -> None:
        if its_round == self._round and error.kind == "rate_limit":
            self._round += 1
            self._rounds_refused += 1
            self._limit = max(1.0, self._limit / 2)
        wait = wait_after(error, max(1, self._rounds_refused))
        if wait > LONGEST_WAIT_S:
            self._given_up = (
                f"{error.message} Its Retry-After asks for a wait of {wait:,.0f} seconds, "
                f"and a run waits out a rate limit for {LONGEST_WAIT_S} at most."
            )
        elif self._rounds_refused >= MOST_ROUNDS_REFUSED:
            wait = max(wait, _LONGEST_BACKOFF_S)
            self._given_up = f"{error.message} The rate limit held through every retry."
        self._hold_until = max(self._hold_until, time.monotonic() + wait)


class MeteredModel:
    def __init__(
        self,
        role: Role,
        settings: ModelSettings,
        client: ChatClient,
        meter: Meter,
        journal: Journal,
        *,
        concurrency: int,
        most_attempts: int,
    ) -> None:
        self._role = role
        self._settings = settings
        self._client = client
        self._meter = meter
        self._journal = journal
        self._throttle = Throttle(concurrency)
        self._most_attempts = most_attempts
        self._hides_its_cost = False

    @property
    def label(self) -> str:
        return self._client.label

    async def ask(self, request: ChatRequest) -> str:
        if self._role not in _REMEMBERED_ROLES:
            return await self._ask_or_stop(request)
        asked = [self._role, self._settings.model_dump(), request.system, list(request.messages)]
        key = hashlib.sha256(json.dumps(asked).encode()).hexdigest()
        if key not in self._journal.state.replies:
            self._journal.record(ReplyRecorded(key=key, text=await self._ask_or_stop(request)))
        return self._journal.state.replies[key]

    async def close(self) -> None:
        await self._client.close()

    async def _ask_or_stop(self, request: ChatRequest) -> str:
        try:
            return await self._ask_with_retries(request)
        except ModelError as error:
            if self._role in _MEASURING_ROLES and error.kind in ("access", "rate_limit"):
                raise RunStopped(
                    f"The {self._role}'s model, {self.label}, cannot be used. {error.message} "
                    "Finished calls are kept: resume the run once that is mended."
                ) from error
            raise

    async def _ask_with_retries(self, request: ChatRequest) -> str:
        failures = 0
        while True:
            try:
                async with self._throttle.slot():
                    return await self._attempt(request)
            except ModelError as error:
                if isinstance(error, LastingRateLimit) or error.kind in ("request", "access"):
                    raise
                if error.kind == "rate_limit":
                    continue  # the throttle waits, and knows when to give up
                failures += 1
                if failures == self._most_attempts:
                    kind = "access" if isinstance(error, Unreachable) else error.kind
                    tried = f"Tried {counted(failures, 'time')}."
                    raise ModelError(f"{error.message} {tried}", kind) from error
                if error.retry_after is None:
                    await asyncio.sleep(wait_after(error, failures))

    async def _attempt(self, request: ChatRequest) -> str:
        self._refuse_to_spend_blindly()
        await self._meter.enter(self._role, pausable=self._role not in _UNPAUSED_ROLES)
        usage, started = None, time.monotonic()
        try:
            reply = await self._client.send(request)
            usage = reply.usage
        except ModelError as error:
            usage = error.usage
            raise
        finally:
            last_call_seconds.set(time.monotonic() - started)
            self._meter.leave(self._role, usage)
        self._hides_its_cost = usage.usd is None and self._settings.provider != "local"
        return reply.text

    def _refuse_to_spend_blindly(self) -> None:
        budget = self._journal.state.config.get("budget") or {}
        if self._hides_its_cost and budget.get("max_usd") is not None:
            raise RunStopped(
                f"{self.label} does not report the tokens that it uses, so `max_usd` cannot be "
                "held. Set `max_calls` in its place, and resume."
            )
