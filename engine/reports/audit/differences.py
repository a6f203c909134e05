"""Where a stored JSON value departs from the one that the evidence gives."""

import math
from collections.abc import Iterator

from llmobs_tui.engine.core.results import Finding, error, some, warning
from llmobs_tui.engine.core.values import Json, as_text, shorten

_SHOWN_AT_MOST = 10


def differences(name: str, stated: Json, derived: Json, source: str) -> Iterator[Finding]:
    """Keys that only `stated` has are left alone: a later version may have written them."""
    missing: list[str] = []
    found = list(_walk("", stated, derived, missing))
    for key, ours, theirs in found[:_SHOWN_AT_MOST]:
        yield error(f"{name}: {key} is {ours}, but {source} {theirs}.")
    if rest := found[_SHOWN_AT_MOST:]:
        yield error(f"{name} also differs in {some(key for key, _, _ in rest)}.")
    if missing:
        yield warning(f"{name} lacks {some(missing)}.")


def _walk(key: str, stated: Json, derived: Json, missing: list[str]) -> Iterator[tuple[str, ...]]:
    if stated == derived:
        return
    if isinstance(stated, dict) and isinstance(derived, dict):
        for name, value in derived.items():
            inner = f"{key}.{name}" if key else name
            if name in stated:
                yield from _walk(inner, stated[name], value, missing)
            elif value not in (None, [], ""):
                missing.append(inner)
    elif isinstance(stated, list) and isinstance(derived, list | tuple):
        if len(stated) != len(derived):
            yield f"the length of {key}", str(len(stated)), str(len(derived))
        else:
            for index, pair in enumerate(zip(stated, derived, strict=True)):
                yield from _walk(f"{key}[{index}]", *pair, missing)
    elif not _are_close(stated, derived):
        yield key or "the content", _brief(stated), _brief(derived)


def _are_close(stated: Json, derived: Json) -> bool:
    """Another machine's floating point may differ in the last places."""
    are_floats = isinstance(stated, float) and isinstance(derived, float)
    return are_floats and math.isclose(stated, derived, rel_tol=1e-9, abs_tol=1e-9)


def _brief(value: Json) -> str:
    return f"{value:.10g}" if isinstance(value, float) else shorten(as_text(value), 60)
