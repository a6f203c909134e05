"""How long a server asked us to wait."""

import math
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime


def requested_wait(headers: Mapping[str, str]) -> float | None:
    """Seconds from `Retry-After` (a number or an HTTP date), else from `x-ratelimit-reset`."""
    if (value := headers.get("retry-after")) is not None:
        if (seconds := _number(value)) is not None:
            return seconds
        try:
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
        except ValueError:
            pass
    if (reset := _number(headers.get("x-ratelimit-reset", ""))) is not None:
        # Datadog sends either a duration or a moment in epoch seconds.
        return reset - time.time() if reset > time.time() else reset
    return None


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return max(0.0, number) if math.isfinite(number) else None
