"""A review's list of conversations, and asking which of them to list."""

import asyncio
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from textual.app import App
from textual.content import Content

from llmobs_tui.engine.review.review import ERROR, TOOL, Filter, Review, Spool, Status
from llmobs_tui.tui.dialogs.questions import Choose
from llmobs_tui.tui.text.content import (
    BAD,
    KEY,
    MUTED,
    WARN,
    fit,
    line,
    stacked,
    wrapped,
)
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.labelling import label_mark

_STATUSES: dict[Status, str] = {
    "unreviewed": "Unreviewed",
    "fail": "Labelled fail",
    "pass": "Labelled pass",
    "disputed": "Authors differ",
}
_MOST_VALUES = 500


class ConversationList(RowList[str]):
    HELP = """The conversations in the random order, each with its label, the user's words and
    the log's own score. A ! marks one with an error, and a + one that you chose as a case."""
    BINDINGS = [
        key("slash", "screen.search", "search", "Search all the conversations."),
    ]

    def __init__(self, review: Review) -> None:
        super().__init__()
        self._review = review
        self.chosen: dict[str, None] = {}

    def draw(self, row: str, width: int) -> Content:
        preview, label = (
            self._review.spool.preview(row),
            self._review.labels.current_labels.get(row),
        )
        lead = Content.assemble(
            label_mark(label),
            ("+", KEY) if row in self.chosen else ("!" if preview.has_error else " ", WARN),
            " ",
        )
        score = Content.styled("" if preview.score is None else f" {preview.score:.2g}", MUTED)
        room = width - lead.cell_length - score.cell_length
        if label and label.observation and self.row_height > 1:
            rows = [line(preview.words), line(label.observation, BAD)]
        elif self.row_height > 1:
            first, *rest = wrapped(line(preview.words), room)
            rows = [first, Content(" ").join(rest).stylize(MUTED)]
        else:
            rows = [line(preview.words)]
        return stacked([lead + fit(rows[0], room) + score, *(row.pad_left(3) for row in rows[1:])])

    def state_of(self, row: str) -> Hashable:
        return self._review.labels.current_labels.get(row), row in self.chosen

    def copy_text(self, row: str) -> str:
        return row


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
