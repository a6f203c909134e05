"""Runs the app's calls on dask.distributed workers. Metering and retries stay in the engine."""

import asyncio
import io
import logging
import os
import tarfile
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from concurrent.futures import CancelledError
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

import distributed

from llmobs_tui.engine.apps.app import AppUnusable, Reply, Send
from llmobs_tui.engine.apps.observing import Observer
from llmobs_tui.engine.apps.pool import Pool, open_app_pool
from llmobs_tui.engine.apps.process import Site
from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.core.config.models import ModelConfig
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.store.folder import HOME

CONNECT_LIMIT_S = 10
WORKER_WAIT_S = 120
_POLL_WORKERS_S = 0.5
_LOSSES = (distributed.KilledWorker, CancelledError, OSError)
_MOST_BYTES = 512_000_000
# An engine that was killed releases nothing. A version that is wanted again starts again.
_IDLE_LIMIT_S = 120


@dataclass(frozen=True, repr=False)  # dask logs the arguments of a failed task, and these hold keys
class Bundle:
    archive: bytes
    app: AppConfig
    site: Site  # with only those variables that the experiment adds to the environment
    concurrency: int
    model: ModelConfig | None  # for its prices

    @classmethod
    def pack(
        cls, app: AppConfig, site: Site, concurrency: int, model: ModelConfig | None
    ) -> "Bundle":
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for name in sorted(set(os.listdir(site.root)) - {".git", HOME}):
                _add(archive, site.root / name, name, site)
        added = {name: value for name, value in site.env.items() if name not in os.environ}
        return cls(buffer.getvalue(), app, replace(site, env=added), concurrency, model)

    def unpack(self, root: Path) -> Site:
        with tarfile.open(fileobj=io.BytesIO(self.archive)) as archive:
            archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # from Python 3.11.4
            archive.extractall(root)
        return replace(self.site, root=root, env={**self.site.env, **os.environ})


def _add(archive: tarfile.TarFile, source: Path, name: str, site: Site) -> None:
    """What the worktree links from the checkout travels as files. Other links stay links."""
    is_ours = source.is_relative_to(site.root) and source.is_symlink()
    if is_ours and source.readlink().is_relative_to(site.checkout) and source.exists():
        source = source.resolve()
    entry = archive.gettarinfo(source, name)
    if entry is None or source.name == ".git":
        return
    if archive.offset + entry.size > _MOST_BYTES:
        raise AppUnusable(
            f"Its files, with [app] link, are over the limit of {_MOST_BYTES // 1_000_000} MB for "
            "a cluster. Let [app] setup fetch the large ones on each machine."
        )
    if entry.issym() and Path(entry.linkname).is_relative_to(site.root):
        entry.linkname = os.path.relpath(entry.linkname, (site.root / name).parent)
    if entry.isfile():
        with source.open("rb") as file:
            archive.addfile(entry, file)
        return
    archive.addfile(entry)
    for child in sorted(os.listdir(source)) if entry.isdir() else ():
        _add(archive, source / child, f"{name}/{child}", site)


class ClusterLost(RunStopped):
    title = "The cluster cannot be used"


class Cluster:
    """Each call is pinned to one worker: dask would repeat a lost call unseen by the budget."""

    capacity: int | None = None
    can_refuse_calls = False

    def __init__(self, client: Any, address: str, bundle: Bundle) -> None:
        self._client = client
        self._address = address
        self._key = f"llmobs-tui-{uuid4().hex}"
        self._numbers = count()
        # A task rather than scattered data, so that it outlives any worker that holds it.
        self._bundle = client.submit(_deliver, bundle, key=f"{self._key}-files")
        self._threads: dict[str, int] = {}  # by worker
        self._calls: dict[str, set[asyncio.Future[Any]]] = {}
        self._sessions: Counter[str] = Counter()
        self._failure: str | None = None

    async def attempt(self, case_input: bytes | None, *, alone: bool) -> Reply:
        return await self._send(await self._least_busy(), alone, None, case_input)

    @asynccontextmanager
    async def session(self, name: str, *, alone: bool) -> AsyncIterator[Send]:
        worker = await self._least_busy()
        self._sessions[worker] += 1
        try:
            opened = await self._send(worker, alone, None, None)
            # Not as tasks: while these wait for a process, its session needs a thread to go on.
            run = partial(self._client.run, workers=[worker], on_error="return")
            if opened.error is None:
                opened = await self._outcome(worker, _only(run(_open, self._key, name, alone)))

            async def send(case_input: bytes) -> Reply:
                return opened if opened.error else await self._send(worker, alone, name, case_input)

            try:
                yield send
            finally:
                if worker in self._threads:
                    await self._outcome(worker, _only(run(_close, self._key, name)))
        finally:
            self._sessions[worker] -= 1

    async def _send(
        self, worker: str, alone: bool, session: str | None, case_input: bytes | None
    ) -> Reply:
        if worker not in self._threads:  # a task would wait for it for ever
            return _lost(worker)
        task = self._client.submit(
            _attempt,
            *(self._key, self._bundle, case_input, alone, session),
            key=f"{self._key}-{next(self._numbers)}",
            workers=[worker],
        )
        try:
            return await self._outcome(worker, task)
        finally:
            task.release()

    async def _outcome(self, worker: str, work: Awaitable[Any]) -> Reply:
        result = asyncio.ensure_future(work)
        calls = self._calls.setdefault(worker, set())
        calls.add(result)
        try:
            await asyncio.wait([result])
        finally:
            calls.discard(result)
            result.cancel()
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
            await asyncio.sleep(_POLL_WORKERS_S)

    async def release(self) -> None:
        if self._failure is None:
            with suppress(Exception):  # a version that is not released expires by itself
                releasing = self._client.run(_release, self._key, on_error="ignore")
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
        return min(self._threads, key=lambda worker: self._load(worker) / self._threads[worker])

    def _load(self, worker: str) -> int:
        return self._sessions[worker] or len(self._calls.get(worker, ()))

    def _reply_of(self, result: asyncio.Future[Any], worker: str) -> Reply:
        if result.cancelled() or isinstance(result.exception(), _LOSSES):
            self._threads.pop(worker, None)
            return _lost(worker)
        if error := result.exception():
            raise ClusterLost(
                f"The worker {worker} cannot run calls: {type(error).__name__}: {error}. "
                "Install this same version of llmobs-tui on it, and resume the run."
            )
        reply: Reply | str = result.result()
        if isinstance(reply, str):
            raise AppUnusable(f"On the cluster's worker {worker}: {reply}")
        return reply


def _lost(worker: str) -> Reply:
    return Reply(error=f"The cluster's worker {worker} was lost.", loss="unexplained")


async def _only(by_worker: Awaitable[dict[str, Any]]) -> Any:
    (result,) = (await by_worker).values()
    if isinstance(result, BaseException):
        raise result
    return result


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


class _HostedVersion:
    """This class and the functions below run inside each dask worker."""

    def __init__(self, key: str, bundle: Bundle, parent: str) -> None:
        self.pool: asyncio.Future[Pool] = asyncio.get_running_loop().create_future()
        self.calls = 0
        self.sessions: dict[str, tuple[Send, AsyncExitStack]] = {}
        self.last_used = time.monotonic()
        self.task = asyncio.create_task(self._host(key, bundle, parent))

    async def _host(self, key: str, bundle: Bundle, parent: str) -> None:
        try:
            with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
                site = await asyncio.to_thread(bundle.unpack, Path(folder).resolve())
                observer = Observer(bundle.model)
                async with open_app_pool(bundle.app, site, bundle.concurrency, observer) as pool:
                    self.pool.set_result(pool)
                    while self.calls or time.monotonic() - self.last_used < _IDLE_LIMIT_S:
                        await asyncio.sleep(1)
                    self._withdraw(key)
        except Exception as failure:
            if not self.pool.done():
                self.pool.set_exception(AppUnusable(str(failure)))
        finally:
            self._withdraw(key)
            self.pool.cancel()

    def _withdraw(self, key: str) -> None:
        if _versions.get(key) is self:
            del _versions[key]


_versions: dict[str, _HostedVersion] = {}


def _deliver(bundle: Bundle) -> Bundle:
    return bundle


async def _attempt(
    key: str, bundle: Bundle, case_input: bytes | None, alone: bool, session: str | None
) -> Reply | str:
    """With no input it only starts the version. A text says why that cannot be used."""
    if key not in _versions:
        # Dask clears this folder, also for a worker that was killed.
        _versions[key] = _HostedVersion(key, bundle, distributed.get_worker().local_directory)
    version = _versions[key]
    version.calls += 1
    try:
        pool = await asyncio.shield(version.pool)
        if case_input is None:
            return Reply()
        if session is None:
            return await pool.attempt(case_input, alone=alone)
        if session not in version.sessions:
            return Reply(error="The session expired between two turns.", loss="unexplained")
        send, _ = version.sessions[session]
        return await send(case_input)
    except AppUnusable as failure:
        return failure.message
    finally:
        version.calls -= 1
        version.last_used = time.monotonic()


async def _open(key: str, session: str, alone: bool) -> Reply | str:
    if version := _versions.get(key):
        pool, held = await asyncio.shield(version.pool), AsyncExitStack()
        try:
            send = await held.enter_async_context(pool.session(session, alone=alone))
        except AppUnusable as failure:
            return failure.message
        version.sessions[session] = send, held
    return Reply()


async def _close(key: str, session: str) -> Reply:
    if (version := _versions.get(key)) and session in version.sessions:
        await version.sessions.pop(session)[1].aclose()
    return Reply()


async def _release(key: str) -> None:
    if version := _versions.get(key):
        version.task.cancel()
        await asyncio.wait([version.task])
