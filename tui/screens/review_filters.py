"""Asking which conversations of a review to list."""

import asyncio
from dataclasses import replace
from typing import Any

from textual.app import App
from textual.content import Content

from llmobs_tui.engine.results.review import Filter, Status
from llmobs_tui.engine.results.spool import ERROR, TOOL, Spool
from llmobs_tui.tui.dialogs.questions import Choose
from llmobs_tui.tui.text.content import MUTED, line

_STATUSES: dict[Status, str] = {
    "unreviewed": "Unreviewed",
    "fail": "Labelled fail",
    "pass": "Labelled pass",
    "disputed": "Authors differ",
}
_MOST_VALUES = 500


async def ask_filter(app: App[Any], spool: Spool, present: Filter) -> Filter | None:
    """The present filter with one more part, or with none."""
    columns = sorted(set(spool.facets.copy()) - {ERROR, TOOL}, key=lambda c: (c.count("."), c))
    options: list[tuple[Content, Filter | str]] = [
        *((Content(name), replace(present, status=status)) for status, name in _STATUSES.items()),
        (Content("With an error"), replace(present, facets={**present.facets, ERROR: ""})),
        (Content("Calls the tool…"), TOOL),
        *((line(column) + Content.styled(" is…", MUTED), column) for column in columns),
    ]
    if present:
        options.insert(0, (Content("Everything"), Filter()))
    about = line(f"Narrows the present one: {present}.") if present else ""
    index = await app.push_screen_wait(Choose("Filter", about, [name for name, _ in options]))
    if index is None:
        return None
    name, choice = options[index]
    if isinstance(choice, Filter):
        return choice
    values = await asyncio.to_thread(spool.values, choice, _MOST_VALUES)
    rows = [Content.styled(f"{count:>7,}  ", MUTED) + line(value) for value, count in values]
    about = "" if values else "No conversation has one."
    if len(values) == _MOST_VALUES:
        about = f"The {_MOST_VALUES} commonest. A search finds the others."
    index = await app.push_screen_wait(Choose(name, about, rows))
    if index is None:
        return None
    return replace(present, facets={**present.facets, choice: values[index][0]})
