"""One version's files in one piece, for machines that share no disk with this one."""

import io
import os
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path

from llmobs_tui.engine.apps.app import AppUnusable
from llmobs_tui.engine.apps.launch import Site
from llmobs_tui.engine.config.experiment import AppConfig

_MOST_BYTES = 512_000_000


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
            for name in sorted(set(os.listdir(site.root)) - {".git"}):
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
