"""How long to wait before trying again: what a server asked for, or else a backoff."""

import math
import random
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

# No server asks for a wait of decades, so a larger number is a moment, counted from 1970.
_EARLIEST_MOMENT_S = 1e9
_EARLIEST_MOMENT_MS = 1e12


def backoff(failures: int, *, first_s: float = 0.5, longest_s: float = 30.0) -> float:
    """Seconds to wait after so many failures in a row: twice as long each time, give or take."""
    doublings = min(failures - 1, 64)
    return min(first_s * 2.0**doublings, longest_s) * random.uniform(0.75, 1)


def requested_wait(headers: Mapping[str, str]) -> float | None:
    """Seconds from `retry_after`, else from `x-ratelimit-reset`, a duration or a moment."""
    if (seconds := retry_after(headers)) is not None:
        return seconds
    reset = _number(headers.get("x-ratelimit-reset", ""))
    if reset is None or reset < _EARLIEST_MOMENT_S:
        return reset
    return _until(reset / 1000 if reset >= _EARLIEST_MOMENT_MS else reset)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds from `retry-after-ms`, else from `Retry-After`, a number or an HTTP date."""
    if (milliseconds := _number(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (seconds := _number(value)) is not None:
        return seconds
    try:
        return _until(parsedate_to_datetime(value).timestamp())
    except (ValueError, OverflowError):
        return None


def _until(moment: float) -> float:
    return max(0.0, moment - time.time())


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return max(0.0, number) if math.isfinite(number) else None
