"""How fast one role may call its server: halved by a rate limit, and regained step by step."""

import asyncio
import random
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from llmobs_tui.engine.models.chat import ModelError

LONGEST_WAIT_S = 120
FIRST_BACKOFF_S = 0.5
# Without Retry-After, the waits between these add up to over a minute, which most limits span.
MOST_ROUNDS_REFUSED = 9
_LONGEST_BACKOFF_S = 30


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
