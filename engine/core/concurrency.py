"""Working on many items, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")

# Items that never wait would otherwise starve the pause and stop requests.
_ITEMS_BETWEEN_YIELDS = 64


async def for_each(
    items: Iterable[Item], work: Callable[[Item], Awaitable[None]], limit: int
) -> None:
    """After a failure no new item starts, but those under way finish: they are paid for."""
    pending = iter(items)
    failures: list[Exception] = []

    async def lane() -> None:
        try:
            for count, item in enumerate(pending, 1):
                if failures:
                    return
                await work(item)
                if count % _ITEMS_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)
        except Exception as failure:
            failures.append(failure)

    async with asyncio.TaskGroup() as lanes:
        for _ in range(limit):
            lanes.create_task(lane())
    if failures:
        raise failures[0]
