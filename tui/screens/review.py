"""Reading and labelling logs: a list of conversations, and the one under its cursor."""

import asyncio
from collections.abc import Sequence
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
from llmobs_tui.engine.jobs.review import Grouping
from llmobs_tui.engine.review.review import Filter, Review
from llmobs_tui.tui.dialogs.pager import Pager
from llmobs_tui.tui.dialogs.questions import Ask, Confirm
from llmobs_tui.tui.screens.review_buckets import BucketPanel
from llmobs_tui.tui.screens.review_list import ConversationList, ask_filter
from llmobs_tui.tui.text.bars import Bar, KeyBar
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
from llmobs_tui.tui.text.panel import act, entitle, giving_way_in_thread, toast
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.conversation import ConversationView
from llmobs_tui.tui.widgets.labelling import Labelling

_POLL_SECONDS = 0.4
_HISTORY = 1_000


class ReviewScreen(Screen[None]):
    AUTO_FOCUS = "Transcript"
    BINDINGS = [
        key("s", "skip", "skip", "Give no label, and move on."),
        key("b", "back", "go back", "Go back to the one that you saw before.", show=False),
        key("right,l", "neighbour(1)", "next", "Look at the next in the list.", show=False),
        key("left,h", "neighbour(-1)", "previous", "Look at the one before.", show=False),
        key("r", "resume", "random", "Go to the next of the random order.", show=False),
        key("F", "filter", "filter", "List only some: by label, tool or column.", show=False),
        key("S,ctrl+f", "search", "search all", "Search all the conversations.", show=False),
        key("escape", "clear", "everything", "Drop the filter and the search.", show=False),
        key("x", "choose", "choose", "Choose this one to be written as a case.", show=False),
        key(
            "w",
            "write_cases",
            "write cases",
            "Write the chosen conversations as cases, or else the listed failures.",
            show=False,
        ),
        key("B", "group", "group", "Sort the failures into buckets by their observations."),
        key("v", "show_buckets", "buckets", "Go to the buckets, or back to the messages."),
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
        self.review = review
        self._list, self._view = ConversationList(review), ConversationView()
        self._buckets = BucketPanel(review, grouping or Grouping(review, Path.cwd()))
        body = Horizontal(Vertical(self._list, self._buckets, id="side"), self._view)
        self._labelling = Labelling(body, self._view, review.labeller, self._is_random)
        self._progress, self._notice = Bar(id="progress"), Bar(id="notice")
        self._filter = Filter()
        self._is_selecting = False
        self._is_whole = False  # whether the list was made after the logs were wholly read
        self._history: list[str] = []
        self._came_early: str | None = None  # on show since before the order was known

    def compose(self) -> ComposeResult:
        yield self._progress
        yield self._notice
        yield self._labelling
        yield KeyBar()

    def on_mount(self) -> None:
        self.review.read_in_background(giving_way_in_thread())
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
        if not self._is_selecting and self._list.current != self._case:
            self._show(self._list.cursor)

    def on_row_list_chosen(self) -> None:
        self._show(self._list.cursor)
        self.action_other_panel()

    def on_labelling_labelled(self) -> None:
        self._move_on()

    def on_labelling_changed(self, event: Labelling.Changed) -> None:
        self._go_to(event.case)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self._labelling.is_asking:
            return False
        if action in ("skip", "choose", "show_metadata"):
            return self._case is not None
        if action == "clear":
            return bool(self._filter)
        if action in ("show_buckets", "open_census"):
            return self._buckets.grouped is not None
        return action == "leave" or (self.review.can_show and not self._is_selecting)

    def action_skip(self) -> None:
        if (case := self._case) and self._is_random(case):
            self.review.skipped.add(case)
        self._move_on()

    def action_back(self) -> None:
        if self._history:
            *earlier, case = self._history
            self._go_to(case)
            self._history = earlier

    def action_neighbour(self, step: int) -> None:
        place = self._list.cursor + (step if self._case else 0)
        if 0 <= place < len(self._list.rows):
            self._show(place)

    def action_resume(self) -> None:
        if self.review.next_drawn() is None:
            self.review.skipped.clear()
        self.action_clear()

    def action_clear(self) -> None:
        self._list_everything()
        self._show(self.review.next_drawn() if self._is_whole else self._next_unlabelled(0))

    def action_filter(self) -> None:
        async def choose() -> None:
            wanted = await ask_filter(self.app, self.review.spool, self._filter)
            if wanted is not None:
                await self._apply(wanted)

        act(self, choose())

    def action_search(self) -> None:
        async def search() -> None:
            about = "In messages, tool calls and their results, ids, outcomes and metadata."
            question = Ask("Search all conversations", about, self._filter.words)
            if words := await self.app.push_screen_wait(question):
                await self._apply(replace(self._filter, words=words))

        act(self, search())

    def action_choose(self) -> None:
        if (case := self._case) in self._list.chosen:
            del self._list.chosen[case]
        elif case:
            self._list.chosen[case] = None
        self._sync()

    def action_write_cases(self) -> None:
        async def write() -> None:
            if not (ids := list(self._list.chosen) or self.review.failures(self._list.rows)):
                raise InputError("No listed conversation is labelled as a failure yet.")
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
            about = "The failure that you are describing is not saved."
            self.app.push_screen(Confirm("Quit?", about, "Quit", "Go on typing"), leave)
        else:
            self.app.exit()

    @property
    def _case(self) -> str | None:
        return self._view.conversation.id if self._view.conversation else None

    def _focus(self, panel: Widget) -> None:
        self._set_classes(panel)  # a narrow screen hides a panel until then
        self.set_focus(panel)

    def _set_classes(self, focused: Widget | None) -> None:
        self.set_class(focused is self._list, "-listing")
        if self.has_class("-buckets") != (focused is self._buckets.rows):
            self.toggle_class("-buckets")
            self._sync()

    def _is_random(self, case: str) -> bool:
        is_fair = self._is_whole and not self._filter.picks and case != self._came_early
        return is_fair and self.review.is_drawn(case)

    def _poll(self) -> None:
        """Follows the reading of the logs, and other people's labels."""
        if self.review.can_show and not self._is_whole and not self._filter:
            was_empty = not self._list.rows
            self._list_everything()
            if was_empty and self._list.rows:
                self.action_clear()
            elif self._is_whole:
                self._came_early = self._case
        if (failure := self.review.failure) and not self._list.rows:
            self._view.show_nothing(plain(failure.message, BAD))
        elif not self.review.can_show:
            self._view.show_nothing(self.review.reading_in_words)
        try:
            is_changed = self.review.labels.refresh()
        except ExpectedError:
            is_changed = False  # the next label meets the same error, and shows it
        if is_changed or self.review.order is None or self._came_early or not self._is_whole:
            self._sync()

    def _list_everything(self) -> None:
        self._filter, self._is_selecting = Filter(), False
        order = self.review.order
        self._set_rows(self.review.spool.ids if order is None else order, order is not None)

    def _set_rows(self, rows: Sequence[str], is_whole: bool) -> None:
        """Keeps the cursor on the conversation on show, where that is listed."""
        is_other = rows is not self._list.rows
        self._list.rows, self._is_whole = rows, is_whole
        if not is_other:
            self._list.fit_rows()  # it has only grown
        else:
            self._list.redraw()
            with self._list.prevent(RowList.Highlighted):
                self._list.move_to(rows.index(case) if (case := self._case) and case in rows else 0)

    async def _apply(self, wanted: Filter) -> None:
        if not wanted:
            self.action_clear()
            return
        is_whole = self.review.order is not None
        self._filter, self._is_selecting = wanted, True
        self._remember()
        self._view.show_nothing("Searching… Escape gives up.")
        self._sync()

        def is_wanted() -> bool:
            return self._filter is wanted and self.is_running

        rows = await asyncio.to_thread(self.review.select, wanted, is_wanted)
        if is_wanted():
            self._is_selecting = False
            self._set_rows(rows, is_whole)
            self._show(0 if rows else None)

    def _move_on(self) -> None:
        after = self._list.cursor + 1
        if self._filter.picks:
            self._show(after if after < len(self._list.rows) else None)
        elif self._is_whole and not self._filter:
            self._show(self.review.next_drawn())
        else:
            self._show(self._next_unlabelled(after))

    def _next_unlabelled(self, start: int) -> int | None:
        rows, standing = self._list.rows, self.review.labels.current_labels
        return next((i for i in range(start, len(rows)) if rows[i] not in standing), None)

    def _go_to(self, case: str) -> None:
        if case == self._case:
            self._sync()
            return
        if case not in self._list.rows:
            self._list_everything()
        self._show(self._list.rows.index(case))

    def _remember(self) -> None:
        if case := self._case:
            self._history = [*self._history[-_HISTORY:], case]

    def _show(self, place: int | None) -> None:
        """With no place, nothing is on show, so that a key too many labels nothing."""
        case = None if place is None else self._list.rows[place]
        if case != self._case:
            self._remember()
        self._came_early = None
        if place is None or case is None:
            self._view.show_nothing(self._end_in_words())
        else:
            with self._list.prevent(RowList.Highlighted):
                self._list.move_to(place)
            self._view.show(
                self.review.spool.conversation(case),
                title=joined([f"{place + 1:,}", line(case)]),
                message=None if self._filter.words else self._labelling.mark_of(case),
                words=self._filter.words,
            )
        self._sync()
        self.refresh_bindings()

    def _end_in_words(self) -> str:
        if self._filter:
            found = "That was the last of this list." if self._list.rows else "Nothing matches."
            return f"{found} Escape lists everything again."
        if not self._is_whole:
            return "That was the last that has been read. r goes on when there are more."
        tally = self.review.tally()
        rest = "r shows those that you skipped. " if self.review.skipped else ""
        return (
            f"That was the last. {tally.progress}.\n\n{tally.rate_in_words}\n\n"
            f"{rest}b goes back, B groups the failures, and w writes them as cases."
        )

    def _sync(self) -> None:
        review, tally = self.review, self.review.tally()
        review.skipped -= {case for case in review.skipped if self._has_random_label(case)}
        is_wide = self.app.size.width >= WIDE
        skipped = f"{len(review.skipped):,} skipped" if review.skipped else None
        name = line(review.name, "bold $accent") if is_wide else None
        left = joined([name, Content.styled(tally.progress, "bold"), skipped])
        rate = tally.rate_in_brief if review.order is not None else ""
        self._progress.show(left, Content(f"{rate} "))
        self._buckets.sync()
        notice = joined(self._notices())
        self._notice.display = bool(notice)
        self._notice.show(notice)
        hints = keys(("F", "filter"), ("S", "search"), ("w", "cases"))
        entitle(self._list, counted(len(self._list.rows), "conversation"), hints)
        self._list.refresh()
        self._labelling.sync(*self._notes())

    def _has_random_label(self, case: str) -> bool:
        return (label := self.review.labels.current_labels.get(case)) is not None and label.random

    def _notices(self) -> list[Content]:
        review, notices = self.review, []
        if self._filter:
            count = "…" if self._is_selecting else f"{len(self._list.rows):,}"
            part = "" if self._is_whole else " (of those read by then)"
            notices.append(line(f"Only {self._filter}: {count}{part}", KEY))
            notices.append(keys(("esc", "everything")))
        if review.is_reading:
            notices.append(Content.styled("Still reading the logs", WARN))
        is_in_sight = self.app.size.width >= WIDE or self.has_class("-buckets")
        notices.append(self._buckets.notice(is_in_sight=is_in_sight))
        if self._list.chosen:
            notices.append(Content.styled(f"{len(self._list.chosen):,} chosen; w writes them", KEY))
        if left_out := review.problems_in_brief():
            words = Content.styled(f"▲ {left_out}; ! lists them", WARN)
            notices.append(link(words, "screen.show_problems"))
        return notices

    def _notes(self) -> list[Content]:
        """Says beforehand when a label would not count towards the pass rate."""
        if (case := self._case) is None or self._has_random_label(case):
            return []
        if not self._is_random(case):
            way = " r returns to the random order." if self.review.order else ""
            return [Content.styled(f"A label here is not random.{way}", MUTED)]
        if case in self.review.labels.current_labels:
            return [Content.styled("Its turn has come: p or f counts it in the pass rate.", WARN)]
        return []
