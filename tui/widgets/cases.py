"""Any list of cases, its preview, and one case on its own screen, all with the same keys."""

import asyncio
import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.conversation import is_chat
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.notes import Note, Request
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.cases import CaseView, Described
from llmobs_tui.engine.reports.iterations import VersionScores
from llmobs_tui.tui.dialogs.common import Ask, Choose, Confirm, NoteEditor, Pager
from llmobs_tui.tui.text.content import KEY, MUTED, WARN, failure, fit, joined, line, plain, stacked
from llmobs_tui.tui.text.panel import KeyBar, act, key, load, toast
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.case_pane import CasePane, Layout, case_title
from llmobs_tui.tui.widgets.labelling import Labelling, label_mark

_PATIENCE_SECONDS = 0.5
_LAST = "That was the last of this list. u undoes its label."
_CASE_KEYS = [
    key("n", "case('note')", "note", "Append a domain note about this case."),
    key(
        "w",
        "case('write')",
        "write cases",
        "Write the chosen conversations, or this one, as cases for a test.",
        show=False,
    ),
    key(
        "X",
        "case('wrong')",
        "wrong reference",
        "Mark this case's reference as wrong, or take the mark off.",
        show=False,
    ),
]


def _can_act(session: RunSession, subject: CaseView | None, name: object) -> bool:
    """A held-out case stays out of the census, and out of any file that a search may read."""
    if name == "write" and not session.has_conversations:
        return False
    return subject is not None and (name == "note" or subject.split == "val")


async def _act_on(
    widget: Widget, session: RunSession, subjects: Sequence[CaseView], name: str
) -> None:
    if name == "write":
        await write_as_cases(widget, session, subjects)
    elif name == "note":
        await write_note(widget, session, subjects[0])
    elif session.toggle_wrong_reference(case := subjects[0].case):
        toast(widget, f"The reference of {case} is marked as wrong. Its score stays as it is.")
    else:
        toast(widget, f"The reference of {case} is no longer marked.")


async def write_note(widget: Widget, session: RunSession, subject: CaseView | None) -> None:
    described = subject.described if subject else Described()
    score = subject.attempt.score if subject else None
    about = stacked(
        [
            line(described.description.text) if described.description else None,
            line(f"Judge: {score.justification}")
            if score and score.justification and session.state.created.judged
            else None,
            Content.styled(
                "A fact about the domain. The describer, the proposer and the judge get it from "
                "their next step on. It cannot change the criteria.",
                MUTED,
            ),
        ],
        gap=1,
    )
    case, bucket = subject.case if subject else None, described.bucket
    title = line(f"Note on {case}" if case else "New domain note")
    editor = NoteEditor(title, about, "", lambda text: session.add(Note(text=text, case=case)))
    if not await widget.app.push_screen_wait(editor):
        return
    members = _still_failing(session, bucket.key) if bucket else []
    if bucket and members and session.state.is_ours:
        question = line(
            f"The note is saved. Describe the {counted(len(members), 'case')} of {bucket.tag} "
            "again with it? That is one describer call a case."
        )
        offer = Confirm("Describe again?", question, "Describe again", "Not now")
        if await widget.app.push_screen_wait(offer):
            session.ask_census(Request(action="describe_again", cases=members))


def _still_failing(session: RunSession, bucket_key: str) -> list[str]:
    census = session.view.census()
    return next((b.members for b in census.buckets if b.key == bucket_key), []) if census else []


async def write_as_cases(widget: Widget, session: RunSession, subjects: Sequence[CaseView]) -> None:
    cases = await session.cases()
    if not any(is_chat(cases[each.case].input) for each in subjects if each.case in cases):
        raise InputError("Only a case whose input is a conversation can be cut into a test.")
    about = (
        "Each is cut before its first wrong message, or else replayed whole, with its description "
        "as what must not happen. They are added to this file:"
    )
    title = f"Write {counted(len(subjects), 'conversation')} as cases"
    if path := await ask_path(widget, title, about, session.labels.cases_path):
        toast(widget, await asyncio.to_thread(session.labels.write_as_cases, subjects, cases, path))


class _LongAsk(Ask):
    LONGEST = 1_000


async def ask_path(widget: Widget, title: str, about: str, offered: Path) -> Path | None:
    here = Path.cwd()
    name = offered.relative_to(here) if offered.is_relative_to(here) else offered
    typed = await widget.app.push_screen_wait(_LongAsk(title, plain(about), str(name)))
    return Path(os.path.expanduser(typed)) if typed else None


class CaseList(RowList[str]):
    """Rows are case ids."""

    BINDINGS = [
        key("p", "label_pass", "pass", "Pass this output, and move on."),
        key("f", "label_fail", "fail", "Fail it, say why in a line, and move on."),
        *_CASE_KEYS,
        key("x,space", "choose_row", "choose", "Choose this case, to act on several.", show=False),
        key("u", "undo(False)", "undo", "Take back your last label or edit."),
        key("U", "undo(True)", "redo", "Bring back what you last undid.", show=False),
    ]
    opens_side_by_side = True

    def __init__(self, session: RunSession) -> None:
        super().__init__()
        self.session = session
        self.version: VersionScores | None = None
        self.words = ""  # what was searched for, which a case then opens on
        self.chosen: set[str] = set()
        self.drafts: dict[str, str] = {}  # of observations, which outlast a case's screen
        # The last row, once it is labelled, so that a key too many labels nothing.
        self._last_labelled: CaseView | None = None
        self._has_explained = False
        self._labels_drawn = 0

    def subject_of(self, case: str) -> CaseView:
        return CaseView.in_worst_pass(self.session.view, case, self.version)

    @property
    def subject(self) -> CaseView | None:
        return None if self.current is None else self.subject_of(self.current)

    @property
    def chosen_or_current(self) -> list[str]:
        listed = [case for case in self.rows if case in self.chosen] if self.chosen else []
        return listed or list(self.rows[self.cursor : self.cursor + 1])

    def marks_of(self, case: str) -> Content:
        """Two cells: the label, and whether it goes against the score or the case is chosen."""
        subject = self.subject_of(case)
        label = self.session.labels.label_of(subject)
        if case in self.chosen:
            return label_mark(label) + Content.styled("◆", KEY)
        return label_mark(label) + Content.styled(
            "≠" if subject.is_overruled_by(label) else " ", WARN
        )

    def state_of(self, row: str) -> Hashable:
        return self.session.labels_seen, row in self.chosen

    def follow_labels(self) -> None:
        """Call at every repaint: another screen or person may have given a label."""
        if self._labels_drawn != self.session.labels_seen:
            self._labels_drawn = self.session.labels_seen
            self.refresh()
            self.refresh_bindings()

    def move_to(self, index: int) -> None:
        self._last_labelled = None
        super().move_to(index)

    def go_to(self, case: str) -> None:
        if case in self.rows:
            self.move_to(self.rows.index(case))

    def move_on(self, labelled: CaseView) -> None:
        """From the case itself, since a label may have taken it off the list."""
        if self.current == labelled.case:
            is_last = self.cursor == len(self.rows) - 1
            self.action_step(1)
            self._last_labelled = labelled if is_last else None
        self.session.note_labels()
        self.refresh()
        self.refresh_bindings()
        label = self.session.labels.label_of(labelled)
        if not self._has_explained and (
            labelled.split == "test" or labelled.is_overruled_by(label)
        ):
            self._has_explained = True
            toast(self, labelled.label_effect)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "undo":
            return self.session.can_redo if parameters[0] else self.session.can_undo
        if action in ("label_pass", "label_fail"):
            return self.current is not None and self.version is not None
        if action == "choose_row":
            return self.current is not None
        if action == "case":
            return _can_act(self.session, self.subject, parameters[0])
        return super().check_action(action, parameters)

    def action_case(self, name: str) -> None:
        cases = self.chosen_or_current if name == "write" else [self.rows[self.cursor]]
        act(self, _act_on(self, self.session, [*map(self.subject_of, cases)], name))

    def action_choose_row(self) -> None:
        if self.current is not None:
            self.chosen ^= {self.current}
            self.action_step(1)
            self.refresh()

    def action_label_pass(self) -> None:
        async def give() -> None:
            subject, name = self._to_label()
            self.session.labels.labeller.give(Label(name, "pass", random=False))
            self.move_on(subject)

        act(self, give())

    def action_label_fail(self) -> None:
        """On the case's own screen, so that it is in sight while the line is typed."""

        async def ask() -> None:
            await self._open(self._to_label()[0], to_fail=True)

        act(self, ask())

    def action_undo(self, again: bool) -> None:
        async def undo() -> None:
            change = self.session.redo() if again else self.session.undo()
            if change.case:
                self.go_to(change.case)
            self.refresh()
            self.refresh_bindings()
            toast(self, change.words)

        act(self, undo())

    def action_choose(self) -> None:
        if subject := self.subject:
            self._last_labelled = None
            act(self, self._open(subject))

    def _to_label(self) -> tuple[CaseView, str]:
        """With what the file of labels calls its output."""
        subject, name_of = self.subject_of(self.rows[self.cursor]), self.session.labels.name_of
        if (name := name_of(subject)) is None:
            raise InputError(f"{subject.case} has no output here to label.")
        if self._last_labelled and name_of(self._last_labelled) == name:
            raise InputError(_LAST)
        _ = self.session.labels.labeller  # a file that cannot be read says so now
        return subject, name

    async def _open(self, subject: CaseView, *, to_fail: bool = False) -> None:
        # The keys behind this one wait for the case, unless it is slow and nothing is typed.
        cases = None
        with suppress(TimeoutError, InputError):
            reading = self.session.cases(subject.split)
            cases = await asyncio.wait_for(reading, None if to_fail else _PATIENCE_SECONDS)
        await self.app.push_screen(CaseScreen(self, subject, cases, to_fail=to_fail))

    def layout_for(self, subject: CaseView) -> Layout:
        """Variants always stand side by side, and before and after where they differ."""
        if self.words:
            return "alone"
        sides = subject.side_by_side() if self.opens_side_by_side else []
        differ = len({(each.digest, each.score) for each in sides}) > 1
        return "sides" if differ or (sides and self.session.state.has_scorecard) else "log"


class EvidencePanel(CasePane):
    """Shown where the terminal has room for it."""

    def __init__(self, source: CaseList) -> None:
        super().__init__(source.session, is_preview=True)
        self.id = "evidence"
        self._source = source

    def on_resize(self) -> None:
        self.sync()

    def sync(self) -> None:
        self.set_class(self._source.current is None, "-empty")
        if self.display:
            load(self, self._fill)

    async def _fill(self) -> None:
        source = self._source
        if (subject := source.subject) is None:
            self.show_nothing("")
            return
        try:
            case = (await source.session.cases(subject.split)).get(subject.case)
        except InputError as error:
            self.show_nothing(failure(error.message))
            return
        self.show_case(subject, case, source.layout_for(subject), case_title(subject), source.words)


class _CaseLabelling(Labelling):
    """Its undo also takes back an edit of the census, where that came last."""

    BINDINGS = [
        key("p", "label_pass", "pass", "Pass this output, and move on."),
        key("u", "undo(False)", "undo", "Take back your last label or edit."),
        key("U,ctrl+r", "undo(True)", "redo", "Bring back what you last undid.", show=False),
    ]

    def __init__(self, pane: CasePane, source: CaseList) -> None:
        super().__init__(pane, pane, source.session.labels.labeller)
        self._pane, self._session, self._drafts = pane, source.session, source.drafts
        self.is_at_end = False

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        shown = self._pane.conversation
        is_possible = action == "undo" or (bool(shown and shown.id) and not self.is_at_end)
        is_possible = is_possible and (action != "mark" or self._pane.can_mark)
        return is_possible and super().check_action(action, parameters)

    def _can_undo(self, *, again: bool) -> bool:
        return self._session.can_redo if again else self._session.can_undo

    def action_undo(self, again: bool) -> None:
        if self._session.is_label_next(again=again):
            super().action_undo(again)
            return
        with self._errors_shown():
            toast(self, (self._session.redo() if again else self._session.undo()).words)
            self.sync()


class CaseScreen(ModalScreen[None]):
    """It keeps to the list as that was when it opened, whatever a label does to the list."""

    AUTO_FOCUS = ""
    HELP = """One case in one pass of one version, or in several side by side, where ▸ marks the
    one that the keys act on. A re-run stands beside its log or another version, from the message
    where they part. Words in which the expected text and the output differ are underlined. A label
    is about this very output, and lapses when that changes. It overrules the score in the census,
    but never in a verdict or a gate."""
    next_steps = ("next",)
    BINDINGS = [
        key("right,l,s", "neighbour(1)", "next", "Show the next case of the list."),
        key("left,h,b", "neighbour(-1)", "previous", "Show the previous case.", show=False),
        key("vertical_line", "layout('sides')", "side by side", "Set the versions side by side."),
        key("vertical_line", "layout('log')", "beside log", "Set this re-run beside its log."),
        key("vertical_line,enter", "layout('alone')", "alone", "Show this version alone."),
        key("i", "layout('parts')", "details", "Show its description, metrics and scores."),
        key("i", "messages", "messages", "Show the conversation again."),
        key("right_square_bracket", "turn(1)", "later", "Go to the next version."),
        key("left_square_bracket", "turn(-1)", "earlier", "Go to the one before.", show=False),
        key("full_stop", "next_pass", "next pass", "Show its next pass.", show=False),
        *_CASE_KEYS,
        key("o", "open_whole", "whole text", "Open a part of the case, uncut.", show=False),
        key("escape,q", "back", "back", "End a search, or else close the case."),
    ]

    def __init__(
        self,
        source: CaseList,
        subject: CaseView,
        cases: Mapping[str, Case] | None,
        *,
        to_fail: bool,
    ) -> None:
        super().__init__()
        self._source, self._session, self._cases = source, source.session, cases or {}
        self._is_read = cases is not None
        self._subject, self._to_fail = subject, to_fail
        self._rows, self._place = list(source.rows), source.cursor
        self._chosen_layout: Layout | None = None  # None leaves it to the list, case by case
        self._before_details: Layout | None = None
        self._pane = CasePane(self._session)
        can_label = self._session.labels.revision >= 0  # else the pane says why not
        self._labelling = _CaseLabelling(self._pane, source) if can_label else None

    def compose(self) -> ComposeResult:
        yield self._labelling or self._pane
        yield KeyBar()

    def on_mount(self) -> None:
        if self._is_read:
            self._begin()
        else:
            self._pane.show_nothing("Reading the cases…")
            load(self, self._read)

    async def _read(self) -> None:
        try:
            self._cases = await self._session.cases(self._subject.split)
        except InputError as error:
            self._pane.show_nothing(failure(error.message))
        else:
            self._is_read = True
            self._begin()

    def _begin(self) -> None:
        self._show(self._subject)
        if self._to_fail and self._labelling:
            self._labelling.action_label_fail()

    def on_labelling_labelled(self) -> None:
        assert self._labelling is not None
        self._source.move_on(self._subject)
        if self._to_fail:
            self.dismiss()
        elif self._place + 1 < len(self._rows):
            self.action_neighbour(1)
        else:
            self._show(self._subject)
            self._labelling.is_at_end = True
            self.refresh_bindings()
            toast(self, _LAST)

    def on_labelling_changed(self, event: Labelling.Changed) -> None:
        case = self._session.labels.case_of(event.case)
        self._session.note_labels()
        if case == self._subject.case:
            self._source.go_to(case)
            self._show(self._subject)
        elif case in self._rows:
            self.action_neighbour(self._rows.index(case) - self._place)
        else:
            toast(self, f"The label of {case}, which is not in this list, has changed.")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        pane, subject = self._pane, self._subject
        if self._labelling and self._labelling.is_asking:
            return False
        if not self._is_read:
            return action == "back"
        if action == "case":
            return _can_act(self._session, subject, parameters[0])
        if action == "next_pass":
            return subject.version is not None and len(subject.version.passes) > 1
        if action == "layout":
            if parameters[0] == "parts":
                return pane.is_chat and pane.shown_as != "parts"
            layouts = pane.layouts()
            place = layouts.index(pane.shown_as) if pane.shown_as in layouts else -1
            return len(layouts) > 1 and parameters[0] == layouts[(place + 1) % len(layouts)]
        if action == "messages":
            return pane.is_chat and pane.shown_as == "parts"
        return action != "turn" or len(self._in_each_version()) > 1

    def action_back(self) -> None:
        if self._pane.transcript.words not in ("", self._source.words):
            self._pane.transcript.search_for("")
        else:
            self.dismiss()

    def action_case(self, name: str) -> None:
        async def act_and_show() -> None:
            await _act_on(self, self._session, [self._subject], name)
            self._show(self._subject)

        act(self, act_and_show())

    def action_neighbour(self, step: int) -> None:
        self._place = max(0, min(self._place + step, len(self._rows) - 1))
        self._source.go_to(case := self._rows[self._place])
        subject, version = self._source.subject_of(case), self._subject.version
        if version and subject.version and version.key != subject.version.key:
            subject = CaseView.in_worst_pass(
                subject.view, case, version
            )  # the one that was turned to
        self._to_fail = False
        self._show(subject)

    def action_layout(self, layout: Layout) -> None:
        self._before_details, self._chosen_layout = self._chosen_layout, layout
        self._show(self._subject)

    def action_messages(self) -> None:
        self._chosen_layout = self._before_details if self._subject.is_rerun else "alone"
        self._show(self._subject)

    def action_turn(self, step: int) -> None:
        known = self._in_each_version()
        keys = [each.version and each.version.key for each in (self._subject, *known)]
        place = keys[1:].index(keys[0]) if keys[0] in keys[1:] else 0
        self._show(known[max(0, min(place + step, len(known) - 1))])

    def action_pick(self, place: int, pass_index: int) -> None:
        self._show(replace(self._subject.in_each_version()[place], pass_index=pass_index))

    def action_next_pass(self) -> None:
        if version := self._subject.version:
            following = (self._subject.pass_index + 1) % len(version.passes)
            self._show(replace(self._subject, pass_index=following))

    def action_open_whole(self) -> None:
        act(self, self._open_whole())

    def _in_each_version(self) -> list[CaseView]:
        """By the list's own version, which may be a trial that the run's versions lack."""
        return self._source.subject_of(self._subject.case).in_each_version()

    async def _open_whole(self) -> None:
        parts = list(self._subject.texts(self._cases.get(self._subject.case)).items())
        sizes = [
            fit(name, 12) + Content.styled(counted(len(text), "character"), MUTED)
            for name, text in parts
        ]
        longest = max(range(len(parts)), key=lambda index: len(parts[index][1]), default=0)
        index = await self.app.push_screen_wait(Choose("Open whole", "", sizes, longest))
        if index is not None:
            name, text = parts[index]
            await self.app.push_screen(Pager(line(f"{name} of {self._subject.case}"), text))

    def _show(self, subject: CaseView) -> None:
        self._subject, source = subject, self._source
        title = joined([case_title(subject), f"{self._place + 1:,} of {len(self._rows):,}"])
        layout = self._chosen_layout or source.layout_for(subject)
        self._pane.show_case(subject, self._cases.get(subject.case), layout, title, source.words)
        if self._labelling:
            self._labelling.is_at_end = False
            self._labelling.sync()
        self.set_focus(self._pane.body)
        self.refresh_bindings()
