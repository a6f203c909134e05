"""What is added to every row that lacks it: the app's name, its environment, our version."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import shorten

_ML_APP = re.compile(r"(?!.*__)(?:[^\W_]|[-_:./]){1,193}(?<!_)")


@dataclass(frozen=True)
class Stamp:
    ml_app: str
    service: str | None = None
    env: str | None = None
    version: str | None = None


def resolve_stamp(ml_app: str | None, env: Mapping[str, str]) -> Stamp:
    """Raises `InputError`."""
    name = (env.get("DD_LLMOBS_ML_APP", "") if ml_app is None else ml_app).strip()
    if not name:
        raise InputError("The app needs a name: give --ml-app or ml_app, or set DD_LLMOBS_ML_APP.")
    if fault := ml_app_fault(name):
        raise InputError(f"{fault}.")
    return Stamp(name, *(env.get(f"DD_{key}") or None for key in ("SERVICE", "ENV", "VERSION")))


def ml_app_fault(name: str) -> str | None:
    if _ML_APP.fullmatch(name) and name == name.lower():
        return None
    return (
        f"ml_app {shorten(name, 60)!r} must be lowercase: at most 193 letters, digits and "
        "_ - : . /, with no doubled or trailing underscore"
    )


@cache
def exporter_version() -> str:
    from importlib.metadata import version

    return version("llmobs-tui")
