"""Timestamps as run folders hold them."""

from datetime import UTC, datetime


def now() -> str:
    """ISO 8601 in UTC, to the millisecond, ending in Z."""
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def epoch_ms(timestamp: str) -> int:
    return round(datetime.fromisoformat(timestamp).timestamp() * 1000)
