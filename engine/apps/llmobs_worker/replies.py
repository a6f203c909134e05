"""Turns a result or an exception into a line of JSON."""

from __future__ import annotations

import json
import os
from enum import Enum

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LONGEST_MESSAGE = 2_000


def plain(value: Any) -> Any:
    """The JSON form of a value that has an obvious one."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "__fields__") and hasattr(value, "dict"):  # pydantic 1
        return value.dict()
    if hasattr(value, "__dataclass_fields__"):
        from dataclasses import fields

        return {field.name: getattr(value, field.name) for field in fields(value)}
    if hasattr(value, "tolist"):  # NumPy and its like
        return value.tolist()
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, os.PathLike) or type(value).__name__ in ("UUID", "Decimal"):
        return str(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=plain)


def encode(message: dict[str, Any]) -> bytes:
    # Half a surrogate pair leaves as the escape that JSON has for it.
    return _ENCODER.encode(message).encode("utf-8", "backslashreplace") + b"\n"


def answer(call_id: str, result: Any, seconds: float, settings: dict[str, Any]) -> bytes:
    reply = {"id": call_id, "seconds": seconds}
    try:
        if settings["returns"] == "output":
            return encode({**reply, "output": result})
        if (record := _as_record(result)) is not None:
            reply["cost_usd"] = json.loads(_ENCODER.encode(record.get("cost_usd")))
            return encode({**reply, "output": record["output"], "trace": record.get("trace")})
        cause = (
            'With returns = "record", the function must return a dict with "output", '
            f'and may add "trace" and "cost_usd". It returned: {result!r:.200}'
        )
    except Exception as error:
        why = "it holds NaN or infinity" if "Out of range float" in str(error) else error
        cause = f"The result is not JSON: {why}."
    return encode({**reply, "error": cause})


def _as_record(result: Any) -> dict[str, Any] | None:
    record = plain(result) if hasattr(result, "output") else result
    return record if isinstance(record, dict) and "output" in record else None


def describe(error: BaseException, root: str) -> str:
    """Type, message, and the last frame that is the app's own."""
    try:
        message = str(error).replace(root + os.sep, "")[:_LONGEST_MESSAGE]
    except Exception:
        message = ""
    where, trace = "", error.__traceback__
    while trace is not None:
        code = trace.tb_frame.f_code
        if code.co_filename.startswith(root + os.sep):
            file = code.co_filename[len(root) + 1 :]
            where = f" ({file}, line {trace.tb_lineno}, in {code.co_name})"
        trace = trace.tb_next
    return f"{type(error).__name__}{': ' if message else ''}{message}{where}"
