"""The side of a cluster that runs inside each dask worker, on its event loop."""

import asyncio
import tempfile
import time
from pathlib import Path

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.apps.bundle import Bundle
from llmobs_tui.engine.apps.pool import Pool, open_app_pool
from llmobs_tui.engine.apps.reply import Reply

# An engine that was killed releases nothing. A version that is wanted again starts again.
_IDLE_LIMIT_S = 120


class _HostedVersion:
    def __init__(self, key: str, bundle: Bundle, parent: str) -> None:
        self.pool: asyncio.Future[Pool] = asyncio.get_running_loop().create_future()
        self.calls = 0
        self.last_used = time.monotonic()
        self.task = asyncio.create_task(self._host(key, bundle, parent))

    async def _host(self, key: str, bundle: Bundle, parent: str) -> None:
        try:
            with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
                site = await asyncio.to_thread(bundle.unpack, Path(folder).resolve())
                async with open_app_pool(bundle.app, site, bundle.concurrency) as pool:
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


def deliver(bundle: Bundle) -> Bundle:
    return bundle


async def attempt(key: str, bundle: Bundle, case_input: bytes | None, alone: bool) -> Reply | str:
    """With no input it only starts the version. A text says why that cannot be used."""
    from distributed import get_worker

    if key not in _versions:
        # Dask clears this folder, also for a worker that was killed.
        _versions[key] = _HostedVersion(key, bundle, get_worker().local_directory)
    version = _versions[key]
    version.calls += 1
    try:
        pool = await asyncio.shield(version.pool)
        return Reply() if case_input is None else await pool.attempt(case_input, alone=alone)
    except AppUnusable as failure:
        return failure.message
    finally:
        version.calls -= 1
        version.last_used = time.monotonic()


async def release(key: str) -> None:
    if version := _versions.get(key):
        version.task.cancel()
        await asyncio.wait([version.task])
