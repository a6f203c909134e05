"""How often a repository has opened the same held-out cases. Each look wears them out."""

import hashlib
import heapq
from collections.abc import Iterable
from pathlib import Path

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.files import write_atomically
from llmobs_tui.engine.core.stats import ALPHA
from llmobs_tui.engine.core.values import as_text
from llmobs_tui.engine.store.folder import RunFolder

_SKETCH_SIZE = 128
_OVERUSED_AT = 3


def count_openings(home: Path, cases: Iterable[Case]) -> int:
    return _count(home, _sketch(cases))


def record_opening(folder: RunFolder, cases: Iterable[Case]) -> int:
    """Returns the count, this run included. The record outlives the run's folder."""
    home, sketch = folder.path.parent.parent, _sketch(cases)
    (home / "opened").mkdir(exist_ok=True)
    write_atomically(home / "opened" / f"{folder.path.name}.txt", "\n".join(sorted(sketch)))
    return _count(home, sketch)


def overuse_warning(openings: int) -> str | None:
    if openings < _OVERUSED_AT:
        return None
    by_luck = 1 - (1 - ALPHA / 2) ** openings
    return (
        f"These held-out cases are wearing out: this is opening {openings} in this repository. "
        f"Over that many tries, luck alone gives an 'improved' up to {by_luck:.0%} of the time. "
        "Add fresh cases."
    )


def _sketch(cases: Iterable[Case]) -> set[str]:
    """The smallest hashes of the inputs: two held-out splits share as many of these as of cases."""
    inputs = (as_text(case.input).encode(errors="replace") for case in cases)
    hashes = {hashlib.blake2b(text, digest_size=8).hexdigest() for text in inputs}
    return set(heapq.nsmallest(_SKETCH_SIZE, hashes))


def _count(home: Path, sketch: set[str]) -> int:
    earlier = (set(path.read_text().split()) for path in (home / "opened").glob("*.txt"))
    return sum(2 * len(sketch & other) >= len(sketch) for other in earlier)
