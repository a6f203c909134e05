"""The apps that every tool runs. Each notes its own times, so no tool is taken at its word."""

import asyncio
import os
import time

_TIMES = os.open(os.environ["BENCHMARK_TIMES"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


async def slow(text: str) -> str:
    started = time.time()
    await asyncio.sleep(0.05)
    os.write(_TIMES, f"{started} {time.time()}\n".encode())
    return "ok"


async def empty(text: str) -> str:
    return "ok"


def slow_on_a_thread(text: str) -> str:
    started = time.time()
    time.sleep(0.05)
    os.write(_TIMES, f"{started} {time.time()}\n".encode())
    return "ok"
