"""Imports the function, and makes sure that the code which runs is the worktree's."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.util import spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any


def load(settings: dict[str, Any], give_up: Callable[[str], None]) -> Callable[..., Any]:
    finder = WorktreeFinder(settings["checkout"], settings["root"], settings["in_scope"])
    moved = [finder.counterpart(entry) or entry for entry in sys.path]
    sys.path[:] = dict.fromkeys([*settings["import_paths"], *moved])
    sys.meta_path.insert(0, finder)

    def refuse(path: str) -> None:
        give_up(
            f"It reads {path} from your checkout, so no change to that file would be scored. "
            "Find the file by a path relative to the app's own code or working folder."
        )

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        is_open = event == "open" and isinstance(arguments[0], (str, os.PathLike))
        if is_open and (path := os.path.normpath(arguments[0])) in finder.originals:
            refuse(path)

    sys.addaudithook(watch)
    function = _import(settings["callable"])
    for path in finder.originals.intersection(_loaded_files()):
        refuse(path)
    return function


def _loaded_files() -> list[str]:
    # Read from `__dict__`, since asking a lazy module for an attribute would load it.
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), type(sys))]
    files = [object.__getattribute__(module, "__dict__").get("__file__") for module in modules]
    return [os.path.normpath(file) for file in files if isinstance(file, str)]


def _import(name: str) -> Callable[..., Any]:
    module, _, attributes = name.rpartition(":")
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module[: -len(".py")]))
        sys.path.insert(0, folder)
        while os.path.exists(os.path.join(folder, "__init__.py")):
            folder, package = os.path.split(folder)
            module = f"{package}.{module}"
        sys.path.insert(0, folder)
    found: Any = import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    if not callable(found):
        raise TypeError(f"{name} is a {type(found).__name__}, not a function")
    return found  # type: ignore[no-any-return]


class WorktreeFinder:
    """However an editable install points at the checkout, the import lands in the worktree."""

    def __init__(self, checkout: str, root: str, in_scope: list[str]) -> None:
        self._checkout = os.path.join(checkout, "")
        self._root = os.path.join(root, "")
        self.originals = {self._checkout + path for path in in_scope}

    def counterpart(self, path: str) -> str | None:
        """The worktree's own copy of a path of the checkout."""
        if self._root == self._checkout:  # the app runs in place
            return None
        real = os.path.join(os.path.realpath(path), "")
        if not real.startswith(self._checkout):
            return None
        copy = os.path.normpath(self._root + real[len(self._checkout) :])
        return copy if os.path.exists(copy) and os.path.realpath(copy) == copy else None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if self not in sys.meta_path:
            return None
        # Only those after us: one put in front may be the caller.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                return self._moved(spec)
        return None

    def _moved(self, spec: ModuleSpec) -> ModuleSpec:
        if spec.origin and spec.has_location:
            if copy := self.counterpart(spec.origin):
                return spec_from_file_location(spec.name, copy) or spec
            if os.path.realpath(spec.origin) in self.originals:
                raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)
        return spec
