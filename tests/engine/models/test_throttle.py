import asyncio
from contextlib import suppress

from llmobs_tui.engine.core.concurrency import for_each
from llmobs_tui.engine.models.calling import Throttle
from llmobs_tui.engine.models.chat import ModelError


async def peak_of(throttle, calls, *, refused=False):
    """The most calls in flight at once, with 16 workers."""
    in_flight = peak = 0

    async def call(_):
        nonlocal in_flight, peak
        with suppress(ModelError):
            async with throttle.slot():
                in_flight += 1
                peak = max(peak, in_flight)
                await asyncio.sleep(0)
                in_flight -= 1
                if refused:
                    raise ModelError("429", "rate_limit", retry_after=0)

    await for_each(range(calls), call, 16)
    return peak


def test_concurrency_halves_once_a_round_and_recovers():
    async def scenario():
        throttle = Throttle(16)
        assert await peak_of(throttle, 16, refused=True) == 16
        assert await peak_of(throttle, 8, refused=True) == 8
        assert await peak_of(throttle, 5) == 4
        await peak_of(throttle, 200)
        assert await peak_of(throttle, 16) == 16

    asyncio.run(scenario())


def test_a_cancelled_waiter_does_not_strand_the_next():
    async def scenario():
        throttle = Throttle(1)
        async with throttle.slot():
            first, second = (asyncio.create_task(peak_of(throttle, 1)) for _ in range(2))
            await asyncio.sleep(0.01)
        first.cancel()
        assert await asyncio.wait_for(second, 10) == 1

    asyncio.run(scenario())
