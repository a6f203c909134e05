"""When to stop trying changes."""

from collections.abc import Sequence

from llmobs_tui.engine.runs.results import IterationRow

PLATEAU = "plateau (deltas within noise)"
_MOST_NO_CHANGE = 5


def stop_reason(rows: Sequence[IterationRow], max_iterations: int, plateau: int) -> str | None:
    """`rows` begins with the baseline. A plateau skips no_change rows: they measure nothing."""
    tried = rows[1:]
    if len(tried) >= max_iterations:
        return f"max_iterations reached ({max_iterations})"
    if [row.decision for row in tried[-_MOST_NO_CHANGE:]] == ["no_change"] * _MOST_NO_CHANGE:
        return f"{_MOST_NO_CHANGE} iterations in a row made no change"
    labels = [row.significant for row in tried if row.decision != "no_change"]
    if labels[-plateau:] == [False] * plateau:
        return PLATEAU
    return None
