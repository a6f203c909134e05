"""Reading and labelling logs: a list of conversations, and the one under its cursor."""

import asyncio
from dataclasses import replace
from pathlib import Path

from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import Screen
from textual.widget import Widget

from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.values import as_text, counted
from llmobs_tui.engine.jobs.grouping import Grouping
from llmobs_tui.engine.review.review import Filter, Queue, Review
from llmobs_tui.tui.dialogs.common import Ask, Confirm, Pager
from llmobs_tui.tui.screens.review_panels import BucketPanel, ConversationList, ask_filter
from llmobs_tui.tui.text.content import (
    BAD,
    KEY,
    MUTED,
    TALL,
    WARN,
    WIDE,
    joined,
    keys,
    line,
    link,
    plain,
)
from llmobs_tui.tui.text.panel import Bar, KeyBar, act, key, set_title, thread_yielder, toast
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.conversation import ConversationView
from llmobs_tui.tui.widgets.labelling import Labelling

_POLL_SECONDS = 0.4


class ReviewScreen(Screen[None]):
    HELP = """Conversations come in a random order, and the pass rate counts only the labels given
    in it. One that you reach by a search, a filter or a jump is not random. Every label is on disk
    at once, beside the logs."""
    AUTO_FOCUS = "Transcript"
    BINDINGS = [
        key("s", "skip", "skip", "Give no label, and move on."),
        key("b", "back", "go back", "Go back to the one that you saw before.", show=False),
        key("right,l", "neighbour(1)", "next", "Look at the next in the list.", show=False),
        key("left,h", "neighbour(-1)", "previous", "Look at the one before.", show=False),
        key("r", "resume", "random", "Go to the next of the random order.", show=False),
        key("ctrl+f", "search", "search all", "Search all the conversations.", show=False),
        key("escape", "clear", "everything", "Drop the filter and the search.", show=False),
        key("x", "choose", "choose", "Choose this one to be written as a case.", show=False),
        key(
            "w",
            "write_cases",
            "write cases",
            "Write the chosen conversations as cases, or else the listed failures.",
            show=False,
        ),
        key("W", "write_cases(True)", "with passes", "Write the listed passes too.", show=False),
        key("B", "group", "group", "Sort the failures into buckets by their observations."),
        key("v", "show_buckets", "buckets", "Go to the buckets, or back to the messages."),
        key("F", "filter", "filter", "List only some, by label, tool or column, or sort them."),
        key(
            "C",
            "open_census",
            "census",
            "Open the buckets as a census, to rename, merge or split them.",
            show=False,
        ),
        key("i", "show_metadata", "metadata", "Show its outcome and metadata whole.", show=False),
        key("exclamation_mark", "show_problems", "left out", "List what was left out.", show=False),
        key("tab", "other_panel", "list", "Go to the list, or back to the messages."),
        key("q", "leave", "quit", "Leave. Every label is saved already."),
    ]

    def __init__(self, review: Review, grouping: Grouping | None = None) -> None:
        super().__init__()
        self.review, self._queue = review, Queue(review)
        self._list, self._view = ConversationList(review), ConversationView()
        self._buckets = BucketPanel(review, grouping or Grouping(review, Path.cwd()))
        body = Horizontal(Vertical(self._list, self._buckets, id="side"), self._view)
        self._labelling = Labelling(body, self._view, review.labeller, self._queue.is_random)
        self._progress, self._notice = Bar(id="progress"), Bar(id="notice")

    @property
    def next_steps(self) -> tuple[str, ...]:
        if self.focused is self._buckets.rows:
            return ("rubric",)
        if self._queue.current is not None:
            return ("pass/fail",)
        grouped = self._buckets.grouped
        return "everything", "write cases" if grouped and not grouped.waiting else "group"

    def compose(self) -> ComposeResult:
        yield self._progress
        yield self._notice
        yield self._labelling
        yield KeyBar()

    def on_mount(self) -> None:
        self.review.read_in_background(thread_yielder())
        self._poll()
        self.set_interval(_POLL_SECONDS, self._poll)

    def on_screen_resume(self) -> None:
        self._buckets.load_stored()  # they may have been edited as a census

    def on_unmount(self) -> None:
        self.review.close()

    def on_resize(self, event: events.Resize) -> None:
        self._list.row_height = 2 if event.size.height >= TALL else 1
        self._list.redraw()
        self._sync()

    def on_descendant_focus(self) -> None:
        self._set_classes(self.focused)

    def on_bucket_panel_changed(self) -> None:
        self._sync()
        self.refresh_bindings()

    def on_bucket_panel_picked(self, event: BucketPanel.Picked) -> None:
        self._focus(self._view.transcript)
        bucket = event.bucket
        act(self, self._apply(Filter(bucket=bucket.tag, members=frozenset(bucket.members))))

    def on_row_list_highlighted(self) -> None:
        if not self._queue.is_searching and self._list.current != self._queue.current:
            self._queue.open(self._list.cursor)
            self._show()

    def on_row_list_chosen(self) -> None:
        self._queue.open(self._list.cursor)
        self._show()
        self.action_other_panel()

    def on_labelling_labelled(self) -> None:
        self._queue.advance()
        self._show()

    def on_labelling_changed(self, event: Labelling.Changed) -> None:
        if event.case == self._queue.current:
            self._sync()
        else:
            self._queue.go_to(event.case)
            self._show()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self._labelling.is_asking:
            return False
        if action in ("skip", "choose", "show_metadata"):
            return self._queue.current is not None
        if action == "clear":
            return bool(self._queue.filter)
        if action in ("show_buckets", "open_census"):
            return self._buckets.grouped is not None
        return action == "leave" or (self.review.can_show and not self._queue.is_searching)

    def action_skip(self) -> None:
        self._queue.skip()
        self._show()

    def action_back(self) -> None:
        self._queue.back()
        self._follow_queue()

    def action_neighbour(self, step: int) -> None:
        self._queue.step(step)
        self._follow_queue()

    def action_resume(self) -> None:
        self._queue.resume()
        self._show()

    def action_clear(self) -> None:
        self._queue.clear_filter()
        self._show()

    def action_filter(self) -> None:
        async def choose() -> None:
            wanted = await ask_filter(self.app, self.review.spool, self._queue.filter)
            if wanted is not None:
                await self._apply(wanted)

        act(self, choose())

    def action_search(self) -> None:
        async def search() -> None:
            about = "In messages, tool calls and their results, ids, outcomes and metadata."
            question = Ask("Search all conversations", about, self._queue.filter.words)
            if words := await self.app.push_screen_wait(question):
                await self._apply(replace(self._queue.filter, words=words))

        act(self, search())

    def action_choose(self) -> None:
        if (case := self._queue.current) in self._list.chosen:
            del self._list.chosen[case]
        elif case:
            self._list.chosen[case] = None
        self._sync()

    def action_write_cases(self, passes: bool = False) -> None:
        async def write() -> None:
            ids = list(self._list.chosen) or self.review.labelled(self._list.rows, passes=passes)
            if not ids:
                kind = "" if passes else " as a failure"
                raise InputError(f"No listed conversation is labelled{kind} yet.")
            written = await asyncio.to_thread(self.review.write_cases, ids)
            self._list.chosen.clear()
            self._sync()
            toast(self, str(written), is_error=written.is_nothing)

        act(self, write())

    def action_group(self) -> None:
        act(self, self._buckets.group())

    def action_show_buckets(self) -> None:
        rows = self._buckets.rows
        self._focus(self._view.transcript if self.focused is rows else rows)

    def action_open_census(self) -> None:
        act(self, self._buckets.open_census())

    def action_show_metadata(self) -> None:
        if each := self._view.conversation:
            outcome = {"id": each.id, "error": each.error, "score": each.score}
            outcome |= {"reason": each.reason or None, "expected": each.expected}
            facts = [(name, v) for name, v in outcome.items() if v is not None]
            facts += each.metadata.items()
            text = "\n".join(f"{name}: {as_text(value, indent=2)}" for name, value in facts)
            self.app.push_screen(Pager("Metadata", text))

    def action_show_problems(self) -> None:
        lines = [*self.review.problems(), *self.review.logs.notes]
        self.app.push_screen(Pager("Left out", "\n".join(lines) or "Nothing was left out."))

    def action_other_panel(self) -> None:
        self._focus(self._list if self.focused is self._view.transcript else self._view.transcript)

    def action_leave(self) -> None:
        if len(self.app.screen_stack) > 1:
            self.dismiss()
        else:
            self.app.exit()

    def ask_to_quit(self) -> None:
        def leave(is_sure: bool | None) -> None:
            if is_sure:
                self.app.exit()

        if self._labelling.is_asking and self.is_active:
            about = "The label that you are typing is not saved."
            self.app.push_screen(Confirm("Quit?", about, "Quit", "Go on typing"), leave)
        else:
            self.app.exit()

    def _focus(self, panel: Widget) -> None:
        self._set_classes(panel)  # a narrow screen hides a panel until then
        self.set_focus(panel)

    def _set_classes(self, focused: Widget | None) -> None:
        self.set_class(focused is self._list, "-listing")
        if self.has_class("-buckets") != (focused is self._buckets.rows):
            self.toggle_class("-buckets")
            self._sync()

    def _poll(self) -> None:
        """Follows the reading of the logs, and other people's labels."""
        review, was_complete = self.review, self._queue.is_complete
        try:
            is_changed = review.labels.refresh()
        except ExpectedError:
            is_changed = False  # the next label meets the same error, and shows it
        self._queue.follow_reading()
        if review.failure and not self._queue.rows:
            self._view.show_nothing(plain(review.failure.message, BAD))
        elif not review.can_show:
            self._view.show_nothing(review.reading_progress)
        if is_changed or not was_complete:
            self._follow_queue()

    async def _apply(self, wanted: Filter) -> None:
        def is_wanted() -> bool:
            return self._queue.filter is wanted and self.is_running

        if not wanted:
            self.action_clear()
            return
        self._queue.begin_search(wanted)
        self._show()
        rows = await asyncio.to_thread(self.review.select, wanted, is_wanted)
        values = await asyncio.to_thread(self.review.spool.column, wanted.sort_by)
        if is_wanted():
            self._list.sorted_by = values
            self._queue.end_search(rows)
            self._show()

    def _follow_queue(self) -> None:
        """Keeps the place in the messages if the conversation is still the same."""
        shown = self._view.conversation
        if self._queue.current == (shown.id if shown else None):
            self._sync()
        else:
            self._show()

    def _show(self) -> None:
        queue, words = self._queue, self._queue.filter.words
        self._sync_list(moves_cursor=True)
        if (case := queue.current) is None:
            self._view.show_nothing(self._why_nothing())
        else:
            self._view.show(
                self.review.spool.conversation(case),
                title=joined([f"{queue.place + 1:,}", line(case)]),
                message=None if words else self._labelling.mark_of(case),
                words=words,
            )
        self._sync()
        self.refresh_bindings()

    def _why_nothing(self) -> str:
        queue = self._queue
        if queue.is_searching:
            return "Searching… Escape gives up."
        if queue.filter:
            found = "That was the last of this list." if queue.rows else "Nothing matches."
            return f"{found} Escape lists everything again."
        if not queue.is_complete:
            return "That was the last that has been read. r goes on when there are more."
        tally = self.review.tally()
        rest = "r shows those that you skipped. " if queue.skipped else ""
        return (
            f"That was the last. {tally.progress}.\n\n{tally.rate_sentence}\n\n"
            f"{rest}b goes back, B groups the failures, w writes them as cases, and W passes too."
        )

    def _sync_list(self, *, moves_cursor: bool = False) -> None:
        if is_new := self._list.rows is not self._queue.rows:
            self._list.rows = self._queue.rows
            if not self._queue.filter:
                self._list.sorted_by = {}
            self._list.redraw()
        self._list.fit_rows()  # the same list grows while the logs are read
        if is_new or moves_cursor:
            with self._list.prevent(RowList.Highlighted):
                self._list.move_to(self._queue.place)

    def _sync(self) -> None:
        review, tally = self.review, self.review.tally()
        self._sync_list()
        is_wide = self.app.size.width >= WIDE
        skipped = f"{count:,} skipped" if (count := len(self._queue.skipped)) else None
        name = line(review.name, "bold $accent") if is_wide else None
        left = joined([name, Content.styled(tally.progress, "bold"), skipped])
        rate = tally.short_rate if review.order is not None else ""
        self._progress.show(left, Content(f"{rate} "))
        self._buckets.sync()
        notice = joined(self._notices())
        self._notice.display = bool(notice)
        self._notice.show(notice)
        hints = keys(("F", "filter, sort"), ("^f", "search"), ("w", "cases"))
        set_title(self._list, counted(len(self._list.rows), "conversation"), hints)
        self._labelling.sync(*self._notes())

    def _notices(self) -> list[Content]:
        review, notices = self.review, []
        if self._queue.filter:
            wanted = self._queue.filter
            only = "Only" if replace(wanted, sort_by="") else "All"
            count = "…" if self._queue.is_searching else f"{len(self._list.rows):,}"
            part = "" if self._queue.is_complete else " (of those read by then)"
            notices.append(line(f"{only} {wanted}: {count}{part}", KEY))
            notices.append(keys(("esc", "everything")))
        if review.is_reading:
            notices.append(Content.styled("Still reading the logs", WARN))
        is_in_sight = self.app.size.width >= WIDE or self.has_class("-buckets")
        notices.append(self._buckets.notice(is_in_sight=is_in_sight))
        if self._list.chosen:
            notices.append(Content.styled(f"{len(self._list.chosen):,} chosen; w writes them", KEY))
        if left_out := review.problem_counts():
            words = Content.styled(f"▲ {left_out}; ! lists them", WARN)
            notices.append(link(words, "screen.show_problems"))
        return notices

    def _notes(self) -> list[Content]:
        """Says beforehand when a label would not count towards the pass rate."""
        if (case := self._queue.current) is None or self._queue.is_in_sample(case):
            return []
        if not self._queue.is_random(case):
            way = " r returns to the random order." if self.review.order else ""
            return [Content.styled(f"A label here is not random.{way}", MUTED)]
        if case in self.review.labels.current_labels:
            return [Content.styled("Its turn has come: p or f counts it in the pass rate.", WARN)]
        return []
