"""Many names in one message."""

from collections.abc import Sequence


def listed(names: Sequence[str], most: int = 5) -> str:
    """'a, b and 3 more'."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
