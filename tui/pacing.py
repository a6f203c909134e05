"""Long work on the screen's own thread: in short slices, and never ahead of a key press."""

import asyncio
import time

SLICE_SECONDS = 0.002
# A key passes through a dozen queues before it is painted, and each would wait out a slice.
_QUIET_AFTER_INPUT = 0.06

_last_input = 0.0


def note_input() -> None:
    global _last_input
    _last_input = time.monotonic()


async def give_way() -> None:
    """Call between slices. A key that is held down slows the work, but cannot stop it."""
    await asyncio.sleep(0)
    await asyncio.sleep(max(0.0, _last_input + _QUIET_AFTER_INPUT - time.monotonic()))
