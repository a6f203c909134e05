"""Turns a result into a line of JSON."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from enum import Enum

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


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
            for name in ("input_tokens", "output_tokens"):
                with suppress(TypeError, ValueError, OverflowError):  # then it is unknown
                    reply[name] = int(record[name]) if name in record else None
            return encode({**reply, "output": record["output"], "trace": record.get("trace")})
        cause = 'With returns = "record", the function must return a dict that has "output".'
    except Exception as error:
        why = "it holds NaN or infinity" if "Out of range float" in str(error) else error
        cause = f"The result is not JSON: {why}."
    return encode({**reply, "error": cause})


def _as_record(result: Any) -> dict[str, Any] | None:
    record = plain(result) if hasattr(result, "output") else result
    return record if isinstance(record, dict) and "output" in record else None
