"""A random order of cases that a seed fixes."""

from collections.abc import Iterable
from hashlib import blake2b
from heapq import nsmallest


def sample(cases: Iterable[str], size: int, seed: int) -> list[str]:
    """The first `size` in hash order. A case's place does not depend on which others are there."""
    return nsmallest(
        size, cases, key=lambda case: blake2b(f"sample:{seed}:{case}".encode()).digest()
    )
