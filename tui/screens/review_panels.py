"""The panels beside a review's conversation: the list with its filters, and the buckets."""

import asyncio
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from textual.app import App, ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.message import Message
from textual.screen import Screen

from llmobs_tui.engine.core.buckets import UNGROUPED, Bucket
from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.json_input import read_text
from llmobs_tui.engine.core.values import counted, listed
from llmobs_tui.engine.jobs.grouping import Grouped, Grouping
from llmobs_tui.engine.reports.wording import estimated_cost
from llmobs_tui.engine.review.exports import draft_rubric, rubric_path
from llmobs_tui.engine.review.review import Filter, Review, Status
from llmobs_tui.engine.review.spool import ERROR, LENGTH, PLACE, TOOL, Spool
from llmobs_tui.tui.dialogs.common import Choose, Confirm, Pager
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    KEY,
    MUTED,
    WARN,
    bar,
    fit,
    joined,
    keys,
    line,
    plain,
    stacked,
    wrapped,
)
from llmobs_tui.tui.text.panel import Text, act, key, load, set_title, toast
from llmobs_tui.tui.text.row_list import RowList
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
    the log's own score, or the value that they are sorted by. A ! marks one with an error, and a
    + one that you chose as a case."""
    BINDINGS = [
        key("slash", "screen.search", "search", "Search all the conversations."),
    ]

    def __init__(self, review: Review) -> None:
        super().__init__()
        self._review = review
        self.chosen: dict[str, None] = {}
        self.sorted_by: Mapping[str, str] = {}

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
        if self.sorted_by:
            score = " " + line(self.sorted_by.get(row, ""), MUTED).truncate(10, ellipsis=True)
        room = width - lead.cell_length - score.cell_length
        if label and label.observation and self.row_height > 1:
            rows = [
                line(preview.words),
                line(label.observation, BAD if label.label == "fail" else GOOD),
            ]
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
    """The present filter with one more part or another order, or with none."""
    columns = sorted(
        set(spool.facets.copy()) - {ERROR, TOOL, LENGTH, PLACE}, key=lambda c: (c.count("."), c)
    )
    options: list[tuple[Content, Filter | str]] = [
        *((Content(name), replace(present, status=status)) for status, name in _STATUSES.items()),
        (Content("With an error"), replace(present, facets={**present.facets, ERROR: ""})),
        (Content("Calls the tool…"), TOOL),
        (Content("Sort by…"), ""),
        *((line(column) + Content.styled(" is…", MUTED), column) for column in columns),
    ]
    if present:
        options.insert(0, (Content("Everything"), Filter()))
    about = line(f"Narrows the present one: {present}.") if present else ""
    index = await app.push_screen_wait(
        Choose("Filter or sort", about, [name for name, _ in options])
    )
    if index is None:
        return None
    name, choice = options[index]
    if isinstance(choice, Filter):
        return choice
    if not choice:
        return await _ask_order(app, [LENGTH, PLACE, *columns], present)
    values = await asyncio.to_thread(spool.values, choice, _MOST_VALUES)
    rows = [Content.styled(f"{count:>7,}  ", MUTED) + line(value) for value, count in values]
    about = "" if values else "No conversation has one."
    if len(values) == _MOST_VALUES:
        about = f"The {_MOST_VALUES} commonest. A search finds the others."
    index = await app.push_screen_wait(Choose(name, about, rows))
    if index is None:
        return None
    return replace(present, facets={**present.facets, choice: values[index][0]})


async def _ask_order(app: App[Any], facets: list[str], present: Filter) -> Filter | None:
    about = "A label that is given in a sorted list is not random."
    names = [line(each.strip()) for each in facets]
    if (index := await app.push_screen_wait(Choose("Sort by", about, names))) is None:
        return None
    ends = [Content("Highest first"), Content("Lowest first")]
    if (end := await app.push_screen_wait(Choose(names[index], "", ends))) is None:
        return None
    return replace(present, sort_by=facets[index], highest_first=end == 0)


class _BucketRows(RowList[Bucket]):
    HELP = """The failures that you and others labelled, grouped by their observations. A count is
    of labelled conversations only. Enter lists a bucket's conversations, and a label given there
    is not random."""

    def draw(self, row: Bucket, width: int) -> Content:
        most = max(each.count for each in self.rows)
        count = f"{row.count:>{len(f'{most:,}')},} "
        bar_width = width // 6
        name = fit(line(row.tag), width - len(count) - bar_width - 1)
        return Content.assemble((count, "bold"), name, " ", bar(row.count / most, bar_width, BAD))

    def identity(self, row: Bucket) -> Hashable:
        return row.key

    def copy_text(self, row: Bucket) -> str:
        return f"{row.tag}: {row.count}. {row.definition}".strip()


class BucketPanel(Vertical):
    """Hidden until there are buckets. The screen calls `sync` whenever labels may have changed."""

    BINDINGS = [
        key("w", "write_cases", "write bucket", "Write this bucket's conversations as cases."),
        key("J", "draft_rubric", "rubric", "Draft a judge's rubric for this kind of failure."),
        key("escape", "screen.show_buckets", "messages", "Go back to the messages.", show=False),
    ]

    class Changed(Message):
        """The buckets, or what `notice` says of them."""

    @dataclass
    class Picked(Message):
        bucket: Bucket

    def __init__(self, review: Review, grouping: Grouping) -> None:
        super().__init__(classes="panel")
        self._review, self._grouping = review, grouping
        self.rows = _BucketRows(classes="")
        self._definition, self._state = Text(classes="definition"), Text()
        self.grouped: Grouped | None = None
        self._counted_at: tuple[int, int] | None = None  # how many labels and conversations
        self._calls_agreed = 0  # a grouping that is no larger is not asked about again
        self._activity = ""  # blank unless a grouping is under way

    def compose(self) -> ComposeResult:
        yield self.rows
        yield self._definition
        yield self._state

    def on_row_list_highlighted(self, event: RowList.Highlighted) -> None:
        event.stop()
        self._draw_about()

    def on_row_list_chosen(self, event: RowList.Chosen) -> None:
        event.stop()
        if bucket := self.rows.current:
            self.post_message(self.Picked(bucket))

    def sync(self) -> None:
        self.set_class(self.grouped is None, "-empty")
        now = (len(self._review.labels.rows), len(self._review.spool.ids))
        if self.grouped is None or now == self._counted_at:
            return
        self.grouped, self._counted_at = self._grouping.grouped(self.grouped.view), now
        if self.grouped:
            self.rows.show(self.grouped.buckets, "No failure is in a bucket.")
            self._draw_about()
            hints = keys(("v", "buckets"), ("B", "group"), ("C", "census"))
            set_title(self, _count(self.grouped), hints)

    def notice(self, *, is_in_sight: bool) -> Content:
        """For the line above the conversation."""
        if self._activity:
            return line(f"◌ {self._activity}", WARN)
        if self.grouped is None or is_in_sight:
            return Content()
        saturation, enough = self.grouped.saturation, None
        if saturation.is_reached and not self.grouped.waiting:
            enough = plain(f"none new in the last {saturation.since_new} failures", GOOD)
        return joined([_count(self.grouped), enough, keys(("v", "shows them"))])

    async def group(self) -> None:
        """Asks before a download or a payment, and returns once the grouping is under way."""
        if self._activity:
            raise InputError("The failures are being grouped already.")
        await asyncio.to_thread(self._grouping.check)
        if models := self._grouping.downloads():
            about = plain(
                "The embedded model groups with no key, and your conversations stay on this "
                f"machine. {listed([each.repository for each in models])} is downloaded once from "
                f"Hugging Face, into {models[0].folder.parent}. For another model, give --model."
            )
            question = Confirm("Download the embedded model?", about, "Download")
            if not await self.app.push_screen_wait(question):
                return
        estimate, model = (
            await asyncio.to_thread(self._grouping.estimate),
            self._grouping.model_label(),
        )
        if estimate.is_paid and estimate.total > self._calls_agreed:
            about = plain(f"{model} will get {estimate}. Cost: {estimated_cost(estimate)}.")
            if not await self.app.push_screen_wait(Confirm("Group the failures?", about, "Group")):
                return
            self._calls_agreed = estimate.total
        self._say(f"Grouping with {model}…")
        # Quitting must not wait for a model. The next grouping goes on from what was stored.
        threading.Thread(target=self._group_on_thread, daemon=True).start()

    async def open_census(self) -> None:
        if self.grouped:
            make_screen = await asyncio.to_thread(_load_census, self.grouped.view.path)
            self.app.push_screen(make_screen())

    def action_write_cases(self) -> None:
        async def write(bucket: Bucket) -> None:
            written = await asyncio.to_thread(self._review.write_cases, bucket.members)
            toast(self, str(written), is_error=written.is_nothing)

        if bucket := self.rows.current:
            act(self, write(bucket))

    def action_draft_rubric(self) -> None:
        async def draft(grouped: Grouped, bucket: Bucket) -> None:
            path = rubric_path(bucket, self._review.labels.path.parent)
            written = await asyncio.to_thread(draft_rubric, grouped.view, bucket.key, path)
            text = read_text(path)
            self.app.push_screen(Pager("Rubric", f"{written}\n\n{text}"))

        if self.grouped and (bucket := self.rows.current):
            act(self, draft(self.grouped, bucket))

    def load_stored(self) -> None:
        async def read() -> None:
            stored = await asyncio.to_thread(self._grouping.stored)
            self.grouped, self._counted_at = stored, None
            self.post_message(self.Changed())

        load(self, read)

    def _group_on_thread(self) -> None:
        try:
            self.call_later(self._finish, self._grouping.group(self._show_download))
        except (ExpectedError, OSError) as error:
            self.call_later(self._fail, str(error))

    def _show_download(self, step: str, done: int, total: int | None) -> None:
        size = f", {done / 1e6:,.0f} of {total / 1e6:,.0f} MB" if total else ""
        self.call_later(self._say, f"{step}{size}…")

    def _finish(self, grouped: Grouped) -> None:
        self.workers.cancel_group(self, "load")  # what it is reading is older
        self.grouped, self._counted_at = grouped, None
        self._say("")
        if left := sum(each.count for each in grouped.census.buckets if each.key == UNGROUPED):
            message = f"The model put {counted(left, 'failure')} in no bucket. B tries again."
            toast(self, f"{message} C opens the census, whose details say why.", is_error=True)

    def _fail(self, cause: str) -> None:
        self._say("")
        toast(self, f"The failures were not grouped. {cause}", is_error=True)

    def _say(self, activity: str) -> None:
        self._activity = activity
        self.post_message(self.Changed())

    def _draw_about(self) -> None:
        if self.grouped is None:
            return
        bucket, saturation = self.rows.current, self.grouped.saturation
        self._definition.show(line(bucket.definition if bucket else "", MUTED))
        if self.grouped.waiting:
            # Those may be of a new kind, so nothing can be said of the latest failures.
            state = plain(f"B groups {counted(self.grouped.waiting, 'more failure')}.", WARN)
        else:
            state = plain(str(saturation), GOOD if saturation.is_reached else "")
        self._state.show(state)


def _count(grouped: Grouped) -> Content:
    waiting = Content.styled(f"{grouped.waiting:,} to group", WARN) if grouped.waiting else None
    return joined([counted(len(grouped.buckets), "bucket"), waiting])


def _load_census(path: Path) -> Callable[[], Screen[None]]:
    # A run's screen imports most of the engine, which the first conversation must not wait for.
    from llmobs_tui.tui.screens.kinds import screen_of

    return screen_of(path, from_list=True)
