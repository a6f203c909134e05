"""A judge beside the labels: the table, and each conversation with both sides' reasons."""

from collections.abc import Hashable

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import Screen

from llmobs_tui.engine.core.errors import ExpectedError, InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.steps import steps_of, users_words
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.review.judge import labels_of
from llmobs_tui.engine.review.judge_check import TO_LABEL, JudgeCheck
from llmobs_tui.engine.review.labels import Labeller
from llmobs_tui.tui.dialogs.common import Choose, Confirm, Pager
from llmobs_tui.tui.text.content import (
    BAD,
    GOOD,
    MUTED,
    TALL,
    WARN,
    fit,
    joined,
    keys,
    line,
    link,
    plain,
    stacked,
)
from llmobs_tui.tui.text.panel import (
    KeyBar,
    Text,
    TextPanel,
    act,
    key,
    set_title,
    toast,
    yield_to_input,
)
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.conversation import ConversationView
from llmobs_tui.tui.widgets.frame import StatusBar
from llmobs_tui.tui.widgets.labelling import Labelling, label_line, label_mark

_POLL_SECONDS = 1.0
_VERDICTS: dict[bool | None, tuple[str, str]] = {True: ("✓", GOOD), False: ("✗", BAD)}


class JudgedList(RowList[str]):
    HELP = """The conversations behind one number, each with its label's mark and the judge's."""
    check: JudgeCheck | None = None

    def draw(self, row: str, width: int) -> Content:
        assert self.check is not None
        said = _VERDICTS.get(self.check.verdicts.get(row), ("–", MUTED))
        words = line(users_words(steps_of(self.check.conversation(row))))
        return Content.assemble(label_mark(self.check.labels.get(row)), " ", said, " ", words)

    def state_of(self, row: str) -> Hashable:
        return self.check and (self.check.labels.get(row), self.check.verdicts.get(row))

    def copy_text(self, row: str) -> str:
        return row


class JudgeScreen(Screen[None]):
    HELP = """The table sets the judge's verdicts against the labels, and each underlined number
    lists its conversations. Where the two differ, correct the label if the judge is right, and
    otherwise the rubric. The corrected rate allows for the judge's mistakes."""
    AUTO_FOCUS = "Transcript"
    BINDINGS = [
        key("c", "correct", "judge is right", "Correct the label to what the judge says."),
        key("right,l,s", "neighbour(1)", "next", "Leave the label, and go to the next."),
        key("left,h", "neighbour(-1)", "previous", "Go to the one before.", show=False),
        key("v", "choose_group", "view", "List the conversations behind another number."),
        key("exclamation_mark", "about", "about", "Read the warnings and the rubric.", show=False),
        key("r", "reasons", "reasons", "Read both reasons whole.", show=False),
        key("S", "stop", "stop", "Stop judging. Every judgement is kept."),
        key("R", "resume", "resume", "Go on judging."),
        key("tab", "other_panel", "list", "Go to the list, or back to the messages."),
        key("q,escape", "leave", "quit", "Leave. Every label is saved already."),
    ]

    def __init__(
        self, session: RunSession, *, drive: bool = False, author: str | None = None
    ) -> None:
        """Raises `InputError` where the labels cannot be read."""
        super().__init__()
        self.session, self._drives = session, drive
        self._file = labels_of(session.view)
        self._labeller = Labeller(self._file, author, corrects_unsigned=True)
        self._status, self._summary = StatusBar(), Text(id="summary")
        self._list, self._view = JudgedList(), ConversationView()
        self._label_panel, self._judge_panel = TextPanel("The label"), TextPanel("The judge")
        reasons = Horizontal(self._label_panel, self._judge_panel, id="reasons")
        body = Horizontal(self._list, Vertical(reasons, self._view, id="case"), id="body")
        self._labelling = Labelling(
            body, self._view, self._labeller, lambda _: self._group == TO_LABEL
        )
        self._check: JudgeCheck | None = None
        self._seen: object = None
        self._group = "Disagreements"
        self._is_past_end = False

    @property
    def next_steps(self) -> tuple[str, ...]:
        if self._case is None:
            return "resume", "view"
        return "resume", "pass/fail" if self._group == TO_LABEL else "judge is right/next"

    def compose(self) -> ComposeResult:
        yield self._status
        yield self._summary
        yield self._labelling
        yield KeyBar()

    def on_mount(self) -> None:
        self._summary.auto_links = False  # a link keeps its own colour
        self._view.show_nothing("Reading the conversations…")
        self.session.on_change = self._session_changed
        self.run_worker(self._follow())
        self.set_interval(_POLL_SECONDS, self._sync)

    def on_unmount(self) -> None:
        self.session.close()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_descendant_focus(self) -> None:
        self.set_class(self.focused is self._list, "-listing")

    def on_row_list_highlighted(self) -> None:
        if self._list.current != self._case and not self._is_past_end:
            self._show(self._list.cursor)

    def on_row_list_chosen(self) -> None:
        self._show(self._list.cursor)
        self.action_other_panel()

    def on_labelling_labelled(self, event: Labelling.Labelled) -> None:
        self._after_label(event.case)

    def on_labelling_changed(self, event: Labelling.Changed) -> None:
        self._sync()
        if event.case not in self._list.rows:
            self._list.show([*self._list.rows, event.case])
        self._show(self._list.rows.index(event.case))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self._labelling.is_asking:
            return False
        return {
            "leave": True,
            "correct": self._correction() is not None,
            "reasons": self._case is not None,
            "stop": self.session.is_driving,
            "resume": self.session.can_resume,
        }.get(action, self._check is not None)

    def action_correct(self) -> None:
        if label := self._correction():
            try:
                self._labeller.give(label)
            except ExpectedError as error:
                toast(self, error.message, is_error=True)
            else:
                self._after_label(label.id)

    def action_neighbour(self, step: int) -> None:
        place = self._list.cursor + (step if self._case else 0)
        if 0 <= place < len(self._list.rows):
            self._show(place)

    def action_choose_group(self) -> None:
        async def choose() -> None:
            assert self._check is not None
            groups = self._check.groups
            options = [line(f"{len(ids):>7,}  {name}") for name, ids in groups.items()]
            chosen = await self.app.push_screen_wait(Choose("List", "", options))
            if chosen is not None:
                self.action_show_group(list(groups)[chosen])

        act(self, choose())

    def action_show_group(self, name: str) -> None:
        if self._check:
            self._group = name
            self._list.show(self._check.groups[name], "None.")
            self._show(0 if self._list.rows else None)

    def action_about(self) -> None:
        if check := self._check:
            spoken = [*check.warnings(), *check.footnotes(), *map(str, check.author_pairs)]
            spoken.append(f"The labels alone: {check.figures.labels_alone}.")
            text = "\n\n".join([*spoken, f"The rubric:\n{check.task.rubric.text}"])
            self.app.push_screen(Pager("About these numbers", text))

    def action_reasons(self) -> None:
        sides = (self._label_panel.text.shown.plain, self._judge_panel.text.shown.plain)
        self.app.push_screen(Pager("Reasons", "The label:\n{}\n\nThe judge:\n{}".format(*sides)))

    def action_stop(self) -> None:
        self.session.stop_driver()

    def action_resume(self) -> None:
        self.session.launch()

    def action_other_panel(self) -> None:
        to_list = self.focused is not self._list
        self.set_class(to_list, "-listing")
        self.set_focus(self._list if to_list else self._view.transcript)
        self._is_past_end &= not to_list

    def action_leave(self) -> None:
        act(self, self._leave(to_list=len(self.app.screen_stack) > 1))

    def ask_to_quit(self) -> None:
        act(self, self._leave(to_list=False))

    async def _leave(self, *, to_list: bool) -> None:
        if self.session.is_driving:
            about = "Every judgement is kept, and the next `judge` pays only for the rest."
            question = Confirm("Stop judging and leave?", about, "Stop and leave", "Stay")
            if not await self.app.push_screen_wait(question):
                return
        if to_list:
            self.dismiss()
        else:
            self.app.exit()

    async def _follow(self) -> None:
        try:
            if self._drives:
                self.session.launch()
            await self.session.cases()
            await self.session.follow(yield_to_input)
        except InputError as error:
            self._view.show_nothing(plain(error.message, BAD))

    def _session_changed(self) -> None:
        """Only the first check is made at once. It is slow, so the timer makes the others."""
        self._status.sync(self.session, with_cost=True)
        if self._check is None:
            self._sync()

    @property
    def _case(self) -> str | None:
        return self._view.conversation.id if self._view.conversation else None

    def _correction(self) -> Label | None:
        return self._check.correction(self._case) if self._check and self._case else None

    def _after_label(self, case: str) -> None:
        if other := self._labeller.overruled_by(case):
            toast(
                self,
                f"Your label is saved, but {other.author or 'another author'}'s stands: the "
                "majority decides, and a tie fails. --author NAME changes whose label you give.",
            )
        self._sync()
        after = self._list.cursor + 1
        self._show(after if after < len(self._list.rows) else None)

    def _sync(self) -> None:
        """The list only grows, so that a correction does not move the cursor."""
        session, file = self.session, self._file
        if not session.is_loaded:
            return
        try:
            file.refresh()
        except ExpectedError:
            return  # the next label meets the same error, and shows it
        seen = (session.events_read, session.activity, len(file.rows), session.launch_error)
        if seen == self._seen:
            return
        self._seen, self._check = seen, JudgeCheck(session.view, file)
        self._list.check = self._check
        if self._check.to_label and not self._list.rows and self._group == "Disagreements":
            self._group = TO_LABEL
        rows = dict.fromkeys([*self._list.rows, *self._check.groups[self._group]])
        self._list.show([*rows], "None.")
        self._list.refresh()
        if not rows:
            self._show(None)
        self._draw()

    def _show(self, place: int | None) -> None:
        """With no place, nothing is on show, so that an extra key labels nothing."""
        self._is_past_end = place is None and bool(self._list.rows)
        if place is None or self._check is None:
            first = "That was the last." if self._list.rows else f"{self._group}: none."
            self._view.show_nothing(f"{first} v lists other conversations.")
        else:
            with self._list.prevent(RowList.Highlighted):
                self._list.move_to(place)
            case = self._list.rows[place]
            mark = self._labelling.mark_of(case)
            self._view.show(self._check.conversation(case), message=mark)
            for panel in (self._label_panel, self._judge_panel):
                panel.scroll_home(animate=False)
        self._draw()

    def _draw(self) -> None:
        if (check := self._check) is None:
            return
        self._status.sync(self.session, with_cost=True)
        self._summary.show(stacked([*_numbers(check), *self._news(check)]))
        set_title(self._list, self._group, "marks: the label, the judge")
        labelled = judged = Content()
        if case := self._case:
            place = f"{self._list.cursor + 1:,}/{len(self._list.rows):,}"  # the list may have grown
            self._view.retitle(joined([f"{self._group} {place}", line(case)]))
            authors = [
                *check.file.authors(case).values(),
                *filter(None, [check.by_score.get(case)]),
            ]
            labelled = stacked(map(label_line, authors)) or Content.styled("None.", MUTED)
            said, reason = check.judgement(case)
            mark, style = _VERDICTS.get(check.verdicts.get(case), ("–", WARN))
            judged = joined([Content.styled(f"{mark} {said}", f"bold {style}"), plain(reason)])
            self._view.transcript.mark_wrong(self._labelling.mark_of(case))
        self.query_one("#reasons").display = self._case is not None
        self._label_panel.show(labelled)
        self._judge_panel.show(judged)
        self._view.annotate([])
        self.refresh_bindings()

    def _news(self, check: JudgeCheck) -> list[Content]:
        session, width = self.session, self.app.size.width - 2
        halted = session.launch_error or (session.can_resume and session.state.status_reason)
        found = [line(f"■ {halted}", BAD)] if halted else []
        if not session.is_busy:
            found += [line(f"▲ {warning}", WARN) for warning in check.warnings()]
        found += [line(each, MUTED) for each in check.footnotes()]
        most = 4 if self.app.size.height >= TALL else 1
        rows = [fit(each, width) for each in found[:most]]
        if rows:
            rest = f"{len(found) - most} more" if len(found) > most else "about"
            more = link(keys(("!", rest)), "screen.about").pad_left(2)
            rows[-1] = fit(found[len(rows) - 1], width - more.cell_length) + more
        return rows


def _numbers(check: JudgeCheck) -> list[Content]:
    def leads_to(text: str, group: str, style: str = "") -> Content:
        return link(Content.styled(text, f"underline {style}"), f"screen.show_group('{group}')")

    def cell(group: str, style: str = "") -> Content:
        count = len(check.groups[group])
        number = leads_to(f"{count:,}", group, style if count else "")
        return number.pad_left(14 - number.cell_length)

    figures, wrong = check.figures, f"bold {BAD}"
    aside = [leads_to(f"kappa {figures.kappa}", "Disagreements")]
    for group, noun in (("Abstentions", "abstention"), ("Errors", "error")):
        if ids := check.groups[group]:
            aside.append(leads_to(counted(len(ids), noun), group, WARN))
    aside += [link(line(str(p)), "screen.show_group('Authors differ')") for p in check.author_pairs]
    return [
        Content.styled(f"{'':13}{'Judge passes':>14}{'Judge fails':>14}   Agrees on", MUTED),
        Content.assemble(
            ("Labelled pass", MUTED),
            *(cell("Both pass"), cell("Wrongly failed", wrong), "   "),
            leads_to(figures.tpr, "Labelled pass"),
        ),
        Content.assemble(
            ("Labelled fail", MUTED),
            *(cell("Wrongly passed", wrong), cell("Both fail"), "   "),
            leads_to(figures.tnr, "Labelled fail"),
        ),
        Content.styled("Agreement      ", MUTED) + joined(aside),
        Content.styled("Corrected rate ", MUTED)
        + joined(
            [
                leads_to(figures.corrected, "Random labels", "bold"),
                leads_to(f"judge alone {figures.judge_alone}", "The judge passes"),
            ]
        ),
    ]
