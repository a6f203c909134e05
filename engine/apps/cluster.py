"""Runs the app's calls on dask.distributed workers. Metering and retries stay in the engine."""

import asyncio
import logging
import time
import warnings
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Any
from uuid import uuid4

import distributed

from llmobs_tui.engine.apps import hosting
from llmobs_tui.engine.apps.app import AppUnusable, Reply
from llmobs_tui.engine.apps.hosting import Bundle
from llmobs_tui.engine.core.errors import RunStopped

CONNECT_LIMIT_S = 10
WORKER_WAIT_S = 120
_ROLL_CALL_S = 0.5
_LOSSES = (distributed.KilledWorker, CancelledError, OSError)


class ClusterLost(RunStopped):
    title = "The cluster cannot be used"


class Cluster:
    """Each call is pinned to one worker: dask would repeat a lost call unseen by the budget."""

    capacity: int | None = None

    def __init__(self, client: Any, address: str, bundle: Bundle) -> None:
        self._client = client
        self._address = address
        self._key = f"llmobs-tui-{uuid4().hex}"
        self._numbers = count()
        # A task rather than scattered data, so that it outlives any worker that holds it.
        self._bundle = client.submit(hosting.deliver, bundle, key=f"{self._key}-files")
        self._threads: dict[str, int] = {}  # by worker
        self._calls: dict[str, set[asyncio.Future[Any]]] = {}
        self._failure: str | None = None

    async def attempt(self, case_input: bytes | None, *, alone: bool) -> Reply:
        worker = await self._least_busy()
        task = self._client.submit(
            hosting.attempt,
            *(self._key, self._bundle, case_input, alone),
            key=f"{self._key}-{next(self._numbers)}",
            workers=[worker],
        )
        result = asyncio.ensure_future(task)
        calls = self._calls.setdefault(worker, set())
        calls.add(result)
        try:
            await asyncio.wait([result])
        finally:
            calls.discard(result)
            result.cancel()
            task.release()
        return self._reply_of(result, worker)

    async def follow_workers(self) -> None:
        while self._failure is None:
            try:
                self._threads = await asyncio.wait_for(self._client.nthreads(), WORKER_WAIT_S)
            except Exception as error:  # dask has no one class for a scheduler that is gone
                self._threads = {}
                self._failure = f"The scheduler at {self._address} stopped answering: {error}."
            for worker in self._calls.keys() - self._threads.keys():
                for result in self._calls.pop(worker):
                    result.cancel()
            await asyncio.sleep(_ROLL_CALL_S)

    async def release(self) -> None:
        if self._failure is None:
            with suppress(Exception):  # a version that is not released expires by itself
                releasing = self._client.run(hosting.release, self._key, on_error="ignore")
                await asyncio.wait_for(releasing, CONNECT_LIMIT_S)

    async def _least_busy(self) -> str:
        deadline = time.monotonic() + WORKER_WAIT_S
        while not self._threads:
            if self._failure is not None:
                raise ClusterLost(f"{self._failure} Resume the run when it is back.")
            if time.monotonic() > deadline:
                raise ClusterLost(
                    f"The scheduler at {self._address} has had no worker for {WORKER_WAIT_S} s. "
                    "Start one, and resume the run."
                )
            await asyncio.sleep(0.02)
        return min(self._threads, key=lambda w: len(self._calls.get(w, ())) / self._threads[w])

    def _reply_of(self, result: asyncio.Future[Any], worker: str) -> Reply:
        if result.cancelled() or isinstance(result.exception(), _LOSSES):
            self._threads.pop(worker, None)
            return Reply(error=f"The cluster's worker {worker} was lost.", loss="unexplained")
        if error := result.exception():
            raise ClusterLost(
                f"The worker {worker} cannot run calls: {type(error).__name__}: {error}. "
                "Install this same version of llmobs-tui on it, and resume the run."
            )
        reply: Reply | str = result.result()
        if isinstance(reply, str):
            raise AppUnusable(f"On the cluster's worker {worker}: {reply}")
        return reply


@asynccontextmanager
async def open_cluster(address: str, bundle: Bundle) -> AsyncIterator[Cluster]:
    # The engine prints nothing.
    logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
    warnings.filterwarnings("ignore", module="distributed")
    client = await _connect(address)
    cluster = Cluster(client, address, bundle)
    following = asyncio.create_task(cluster.follow_workers())
    try:
        await cluster.attempt(None, alone=False)
        yield cluster
    finally:
        following.cancel()
        await cluster.release()
        await client.close()


async def _connect(address: str) -> Any:
    new_client: Any = distributed.Client
    try:
        return await new_client(
            address, asynchronous=True, timeout=CONNECT_LIMIT_S, set_as_default=False
        )
    except (OSError, ValueError, TypeError) as error:
        raise ClusterLost(
            f"[cluster] scheduler: cannot connect to {address}: {error}. "
            "Start the scheduler or fix the address, and resume the run."
        ) from None
