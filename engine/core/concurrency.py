"""Running many jobs, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

Job = TypeVar("Job")

# Jobs that never wait would otherwise starve the pause and stop requests.
_JOBS_BETWEEN_YIELDS = 64


async def for_each(jobs: Iterable[Job], work: Callable[[Job], Awaitable[None]], limit: int) -> None:
    """After a failure no new job starts, but those under way finish: they are paid for."""
    pending = iter(jobs)
    failures: list[Exception] = []

    async def lane() -> None:
        try:
            for count, job in enumerate(pending, 1):
                if failures:
                    return
                await work(job)
                if count % _JOBS_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)
        except Exception as failure:
            failures.append(failure)

    async with asyncio.TaskGroup() as lanes:
        for _ in range(limit):
            lanes.create_task(lane())
    if failures:
        raise failures[0]
