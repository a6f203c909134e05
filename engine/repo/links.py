"""Linking ignored files from the user's checkout into a worktree."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from llmobs_tui.engine.repo.scope import Scope


class Linker:
    """A folder is linked whole, unless something in it must not lead back to the checkout."""

    def __init__(self, scope: Scope, worktree: Path, *, with_data: bool) -> None:
        self._scope = scope
        self._worktree = worktree
        self._with_data = with_data
        self._data = [
            *scope.data_paths,
            *(found for glob in scope.data_globs for found in _expand(scope.root, glob)),
        ]
        self._packages = _workspace_packages(scope)
        apart = [*self._packages, *([] if with_data else self._data)]
        self._split = {str(parent) for path in apart for parent in PurePosixPath(path).parents}

    def link(self, submodules: Iterable[str]) -> None:
        for path in (*self._scope.links, *submodules, *(self._data if self._with_data else ())):
            self._link(path)

    def _link(self, path: str) -> None:
        source, place = self._scope.root / path, self._worktree / path
        is_hidden = path in self._scope.hidden and not self._with_data
        if is_hidden or not source.exists() or place.parent.resolve() != place.parent:
            return
        if place.is_symlink() or place.is_file():
            return  # the commit's own version wins
        if source.is_dir() and (place.is_dir() or path in self._split):
            for name in os.listdir(source):
                self._link(str(PurePosixPath(path, name)))
            return
        place.parent.mkdir(parents=True, exist_ok=True)
        package = self._packages.get(path)
        place.symlink_to(source if package is None else self._worktree / package)


def _expand(root: Path, glob: str) -> list[str]:
    found = [root] if glob == "." else root.glob(glob)
    return [glob, *(path.relative_to(root).as_posix() for path in found)]


def _workspace_packages(scope: Scope) -> dict[str, str]:
    """Links in node_modules to the repository's own packages, which must be the candidate's."""
    packages = {}
    for link in scope.links:
        if PurePosixPath(link).name != "node_modules":
            continue
        for entry in (*(scope.root / link).glob("*"), *(scope.root / link).glob("@*/*")):
            target = scope.locate(os.path.realpath(entry)) if entry.is_symlink() else None
            if target is not None and "node_modules" not in PurePosixPath(target).parts:
                packages[entry.relative_to(scope.root).as_posix()] = target
    return packages
