"""One version's worker processes, called so that a crash or a hang costs at most its own case."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from llmobs_tui.engine.apps.app import AppUnusable, Reply
from llmobs_tui.engine.apps.connection import WorkerConnection
from llmobs_tui.engine.apps.launch import Launch, Site, launch_of_app, run_setup
from llmobs_tui.engine.base.values import Json
from llmobs_tui.engine.config.app import AppConfig
from llmobs_tui.engine.models.chat import Usage
from llmobs_tui.engine.models.meter import Meter

MOST_ALONE = 4  # workers beyond the usual ones, each running a single suspect call
_MOST_SHARED = 4
_MOST_UNSHARED = 8
_EXIT_GRACE_S = 2.0  # for an app's own clean-up, such as flushing its traces
_MOST_FREE_RETRIES = 8


class Pool:
    def __init__(self, launch: Launch, concurrency: int) -> None:
        self._launch = launch
        self._is_ours = launch.settings is not None
        if not launch.thread_safe:
            most = _MOST_UNSHARED
        else:
            most = min(_MOST_SHARED, os.cpu_count() or 1) if self._is_ours else _MOST_SHARED
        self._size = min(most, concurrency)
        self.capacity = None if launch.thread_safe else self._size
        self._workers: list[WorkerConnection] = []
        self._spawned: list[WorkerConnection] = []
        self._starting: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._start_failure: str | None = None
        self._is_full = False
        self._is_known_to_start = False
        self._trial_s = 0.0  # how long a new command must stay up before it is given a call

    @classmethod
    @asynccontextmanager
    async def open(cls, launch: Launch, concurrency: int) -> AsyncIterator["Pool"]:
        pool = cls(launch, concurrency)
        try:
            await pool._worker_for(alone=False)
            # A command does not say when it is ready, so there is nothing to wait for in between.
            for _ in range(0 if pool._is_ours or pool.capacity else pool._size - 1):
                await pool._add_worker()
            yield pool
        finally:
            await pool._close()

    async def attempt(self, case_input: bytes, *, alone: bool) -> Reply:
        worker = await self._worker_for(alone=alone)
        worker.is_reserved = alone
        reply = await worker.send(case_input)
        if worker.fatal is not None:
            raise AppUnusable(f"{self._launch.name} cannot be used. {worker.fatal}")
        if reply.loss == "unexplained" and not self._is_known_to_start:
            # Did this call kill the command, or does it die anyway? The next is left idle, to see.
            self._trial_s = 1 + 2 * (time.monotonic() - worker.born)
        return reply

    async def _worker_for(self, *, alone: bool) -> WorkerConnection:
        needs_idle = alone or not self._launch.thread_safe
        while True:
            self._workers[:] = [worker for worker in self._workers if not worker.is_retired]
            free = [worker for worker in self._workers if not worker.is_reserved]
            choices = free[::-1] if alone else free[: self._size]
            best = min(choices, key=_load, default=None)
            if best is not None and not best.calls:
                return best
            if alone or len(free) < self._size:
                self._grow()
            if best is not None and not needs_idle:
                return best
            self._changed.clear()
            await self._changed.wait()

    def _grow(self) -> None:
        if self._start_failure is not None:
            raise AppUnusable(self._start_failure)
        if self._is_full and self._alive():
            return
        if self._starting is None or self._starting.done():
            self._starting = asyncio.create_task(self._add_worker())

    async def _add_worker(self) -> None:
        has_rivals, self._is_full = bool(self._alive()), False
        try:
            self._workers.append(await self._start_worker())
        except AppUnusable as failure:
            # An app that holds a port or a lock starts only once. That one worker then does it all.
            self._is_full = has_rivals
            if not has_rivals:
                self._start_failure = f"{self._launch.name} {failure}{self._launch.hint}"
        self._changed.set()

    def _alive(self) -> list[WorkerConnection]:
        return [worker for worker in self._spawned if not worker.ended.done()]

    async def _start_worker(self) -> WorkerConnection:
        launch = self._launch
        worker = WorkerConnection(
            launch.timeout_s, is_ours=self._is_ours, on_change=self._changed.set
        )
        try:
            await worker.start(launch.command, launch.folder, launch.env)
        except OSError as error:
            raise AppUnusable(f"cannot be run: {error.strerror}.") from None
        self._spawned = [*self._alive(), worker]
        if launch.settings is not None:
            await self._await_ready(worker, launch.settings)
        elif self._trial_s and not self._is_known_to_start:
            await asyncio.wait([worker.ended], timeout=self._trial_s)
            self._is_known_to_start = not worker.ended.done()
        if worker.fatal is not None:
            raise AppUnusable(f"cannot be loaded. {worker.fatal}")
        if worker.ended.done():
            raise AppUnusable(f"{worker.how_it_ended()} as it started.{worker.last_words()}")
        worker.has_started |= self._is_known_to_start
        return worker

    async def _await_ready(self, worker: WorkerConnection, settings: bytes) -> None:
        worker.stdin.write(settings)
        limit = self._launch.start_timeout_s
        done, _ = await asyncio.wait(
            [worker.ready, worker.ended], timeout=limit, return_when=asyncio.FIRST_COMPLETED
        )
        if not done:
            worker.kill()
            raise AppUnusable(
                f"was not imported within {limit:g} s (setup_timeout_s).{worker.last_words()}"
            )

    async def _close(self) -> None:
        if self._starting is not None:
            # Killed, not cancelled, so that no spawn is left half done.
            while not self._starting.done():
                for worker in self._alive():
                    if worker not in self._workers and not worker.has_started:
                        worker.kill()
                await asyncio.wait([self._starting], timeout=0.01)
        await asyncio.gather(
            *(
                worker.stop(_EXIT_GRACE_S if worker.has_started and not worker.calls else 0)
                for worker in self._spawned
            )
        )


@asynccontextmanager
async def open_app_pool(app: AppConfig, site: Site, concurrency: int) -> AsyncIterator[Pool]:
    await run_setup(app, site)
    async with Pool.open(launch_of_app(app, site, concurrency), concurrency) as pool:
        yield pool


def _load(worker: WorkerConnection) -> int:
    return len(worker.calls)


class Workers(Protocol):
    capacity: int | None  # calls at once; None for any number

    async def attempt(self, case_input: bytes, *, alone: bool) -> Reply:
        """`alone`: in a worker that runs no other call meanwhile."""


class Caller:
    def __init__(self, workers: Workers, retries: int, meter: Meter | None) -> None:
        self._workers = workers
        self._retries = retries
        self._meter = meter
        if meter is not None:
            meter.expect_new_cost("app")
        # A call waits for its turn before the meter, so that it is not counted until it goes out.
        self._turns = asyncio.Semaphore(workers.capacity) if workers.capacity else None
        self._turns_alone = asyncio.Semaphore(MOST_ALONE)

    async def answer(self, case_input: Json) -> Reply:
        request = json.dumps(case_input).encode()
        tries_left, free_retries = 1 + self._retries, _MOST_FREE_RETRIES
        alone = is_suspect = False
        earlier: Reply | None = None
        while True:
            if turns := self._turns_alone if alone else self._turns:
                async with turns:
                    reply = await self._attempt(request, alone)
            else:
                reply = await self._attempt(request, alone)
            if earlier is not None:
                reply.add_spending(earlier)
            if reply.error is None:
                return reply
            earlier = reply
            if reply.loss == "unexplained" and free_retries:
                free_retries -= 1
            elif reply.loss == "in_company" and not alone:
                is_suspect = True  # this try counts only if the call also fails by itself
            else:
                tries_left -= 2 if is_suspect and reply.loss else 1
                is_suspect = False
            if tries_left <= 0:
                return reply
            alone = alone or reply.loss is not None

    async def _attempt(self, request: bytes, alone: bool) -> Reply:
        if self._meter is None:
            return await self._workers.attempt(request, alone=alone)
        usage, failed = None, True
        await self._meter.enter("app")
        try:
            reply = await self._workers.attempt(request, alone=alone)
            if reply.cost_usd is not None or reply.input_tokens or reply.output_tokens:
                usage = Usage(reply.input_tokens or 0, reply.output_tokens or 0, reply.cost_usd)
            failed = reply.error is not None
            if reply.cost_usd is None and not failed:
                self._meter.warn_of_uncapped_app()
            return reply
        finally:
            self._meter.leave("app", usage, failed=failed)
