"""The side of a cluster inside each dask worker, and the bundle of files that it is sent."""

import asyncio
import io
import os
import tarfile
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from llmobs_tui.engine.apps.app import AppUnusable, Reply
from llmobs_tui.engine.apps.pool import Pool, open_app_pool
from llmobs_tui.engine.apps.process import Site
from llmobs_tui.engine.core.config.app import AppConfig
from llmobs_tui.engine.store.folder import HOME

_MOST_BYTES = 512_000_000
# An engine that was killed releases nothing. A version that is wanted again starts again.
_IDLE_LIMIT_S = 120


@dataclass(frozen=True, repr=False)  # dask logs the arguments of a failed task, and these hold keys
class Bundle:
    archive: bytes
    app: AppConfig
    site: Site  # with only those variables that the experiment adds to the environment
    concurrency: int

    @classmethod
    def pack(cls, app: AppConfig, site: Site, concurrency: int) -> "Bundle":
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for name in sorted(set(os.listdir(site.root)) - {".git", HOME}):
                _add(archive, site.root / name, name, site)
        added = {name: value for name, value in site.env.items() if name not in os.environ}
        return cls(buffer.getvalue(), app, replace(site, env=added), concurrency)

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
