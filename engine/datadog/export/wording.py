"""An export's outcome in words, for the terminal and the screen alike."""

from collections import Counter

from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.datadog.export.delivery import Outcome

_MOST_LISTED = 20


def totals_in_words(outcome: Outcome) -> str:
    return (
        f"{counted(outcome.sent, 'row')} sent, {outcome.failed:,} failed, "
        f"{len(outcome.invalid):,} invalid."
    )


def problems_in_words(outcome: Outcome) -> list[str]:
    causes: Counter[str] = Counter()
    for request in outcome.requests:
        if not request.ok:
            causes[f"{request.destination}: {request.error}"] += request.rows
    invalid = [f"Line {row.line}: {row.reason}." for row in outcome.invalid[:_MOST_LISTED]]
    if (more := len(outcome.invalid) - _MOST_LISTED) > 0:
        invalid.append(f"{counted(more, 'more row')} invalid; --json lists them all.")
    failed = causes.most_common(_MOST_LISTED) if outcome.failed else []
    return [
        *outcome.errors,
        *(f"{counted(rows, 'row')} did not reach {cause}" for cause, rows in failed),
        *invalid,
        *(f"Warning: {warning}" for warning in outcome.warnings),
    ]
