"""Any list of cases, one case on its own screen, and what a person can do with it in both."""

from dataclasses import replace

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.domain.notes import Note
from llmobs_tui.engine.domain.requests import Request
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.results.versions import CaseView, VersionScores, versions
from llmobs_tui.engine.results.wording import NEW_JUDGE, agreement_in_words
from llmobs_tui.tui.dialogs.pager import Pager
from llmobs_tui.tui.dialogs.questions import Choose, Confirm, NoteEditor
from llmobs_tui.tui.text.bars import KeyBar
from llmobs_tui.tui.text.content import (
    KEY,
    MUTED,
    WARN,
    failure,
    fit,
    joined,
    line,
    link,
    section,
    stacked,
)
from llmobs_tui.tui.text.panel import Document, act, entitle, load, toast
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.evidence import case_facts, description_text, score_mark

_CASE_KEYS = [
    key("n", "case('note')", "note", "Append a domain note about this case."),
    key("a", "case('agree')", "agree", "Agree with the judge's score."),
    key("x", "case('disagree')", "disagree", "Disagree with the judge's score."),
    key(
        "w",
        "case('wrong')",
        "wrong reference",
        "Mark this case's reference as wrong, or take the mark off.",
        show=False,
    ),
]


class CaseList(RowList[str]):
    """Rows are case ids."""

    BINDINGS = [*_CASE_KEYS]

    def __init__(self, session: RunSession) -> None:
        super().__init__()
        self.session = session
        self.version: VersionScores | None = None

    def subject_of(self, case: str) -> CaseView:
        return CaseView.telling(self.session.view, case, self.version)

    @property
    def subject(self) -> CaseView | None:
        return None if self.current is None else self.subject_of(self.current)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "case" or _can_act(self.session, self.subject, parameters[0])

    def action_case(self, name: str) -> None:
        if subject := self.subject:
            act(self, _act_on(self, self.session, subject, name))

    def action_choose(self) -> None:

        if self.subject:
            self.app.push_screen(CaseScreen(self))


class EvidencePanel(Document, can_focus=False):
    """Shown where the terminal has room for it."""

    def __init__(self, source: CaseList) -> None:
        super().__init__("Case", id="evidence")
        self._source = source

    def on_resize(self) -> None:
        self.sync()

    def sync(self) -> None:
        if self.display:
            load(self, self._fill)

    async def _fill(self) -> None:
        session, subject = self._source.session, self._source.subject
        if subject is None:
            entitle(self, "Case")
            self.show(Content.styled("The case under the cursor shows here.", MUTED))
            return
        try:
            cases = await session.cases(subject.split)
        except InputError as error:
            self.show(failure(error.message))
            return
        version = Content.styled(subject.version.label, MUTED) if subject.version else None
        entitle(self, joined([line(f"Case {subject.case}"), version]))
        room = self.size.area * 3 // 5  # labels, short parts and ragged ends take the rest
        self.show(case_facts(subject, cases.get(subject.case), brief=room))


class CaseScreen(ModalScreen[None]):
    HELP = """One case in one pass of one version. Words in which the expected text and the output
    differ are underlined. The table at the end has the case's score in every pass of every
    version."""
    BINDINGS = [
        key("right,l", "neighbour(1)", "next case", "Show the next case of the list."),
        key("left,h", "neighbour(-1)", "previous case", "Show the previous case.", show=False),
        *_CASE_KEYS,
        key("o", "open_whole", "whole text", "Open a part of the case, uncut."),
        key("right_square_bracket", "turn(1)", "later", "Show the case in the next version."),
        key("left_square_bracket", "turn(-1)", "earlier", "Show it in the version before."),
        key("p", "next_pass", "next pass", "Show the next pass of this version."),
        key("escape,q", "dismiss", "back", "Close the case."),
    ]

    def __init__(self, source: CaseList) -> None:
        super().__init__()
        assert source.subject is not None
        self._source, self._session, self._subject = source, source.session, source.subject
        self._document = Document("Case")
        self._document.text.auto_links = False  # a score keeps its own colour

    def compose(self) -> ComposeResult:
        self._document.show(Content.styled("Reading the cases…", MUTED))
        yield self._document
        yield KeyBar()

    def on_mount(self) -> None:
        self._show(self._subject)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "case":
            return _can_act(self._session, self._subject, parameters[0])
        if action == "next_pass":
            return self._subject.version is not None and len(self._subject.version.passes) > 1
        return action != "turn" or len(self._versions()) > 1

    def action_case(self, name: str) -> None:
        async def act_and_show() -> None:
            await _act_on(self, self._session, self._subject, name)
            await self._fill()

        act(self, act_and_show())

    def action_neighbour(self, step: int) -> None:
        self._source.action_step(step)
        if subject := self._source.subject:
            self._document.scroll_home(animate=False)
            self._show(subject)

    def action_turn(self, step: int) -> None:
        known, current = self._versions(), self._subject.version
        index = next((i for i, each in enumerate(known) if current and each.key == current.key), 0)
        version = known[max(0, min(index + step, len(known) - 1))]
        self._show(CaseView.telling(self._session.view, self._subject.case, version))

    def action_pick(self, version_key: int, pass_index: int) -> None:
        version = next((each for each in self._versions() if each.key == version_key), None)
        self._show(replace(self._subject, version=version, pass_index=pass_index))

    def action_next_pass(self) -> None:
        if version := self._subject.version:
            following = (self._subject.pass_index + 1) % len(version.passes)
            self._show(replace(self._subject, pass_index=following))

    def action_open_whole(self) -> None:
        act(self, self._open_whole())

    async def _open_whole(self) -> None:
        parts = list(self._subject.texts(await self._case()).items())
        sizes = [
            fit(name, 12) + Content.styled(counted(len(text), "character"), MUTED)
            for name, text in parts
        ]
        longest = max(range(len(parts)), key=lambda index: len(parts[index][1]), default=0)
        index = await self.app.push_screen_wait(Choose("Open whole", "", sizes, longest))
        if index is not None:
            name, text = parts[index]
            await self.app.push_screen(Pager(line(f"{name} of {self._subject.case}"), text))

    def _versions(self) -> list[VersionScores]:
        return [each for each in versions(self._session.state) if each.split == self._subject.split]

    def _show(self, subject: CaseView) -> None:
        self._subject = subject
        self.refresh_bindings()
        load(self, self._fill)

    async def _case(self) -> Case | None:
        return (await self._session.cases(self._subject.split)).get(self._subject.case)

    async def _fill(self) -> None:
        try:
            case = await self._case()
        except InputError as error:
            self._document.show(failure(error.message))
            return
        subject, view = self._subject, self._session.view
        title: list[Content | str] = [line(f"Case {subject.case}")]
        if version := subject.version:
            title.append(version.label)
            if len(version.passes) > 1:
                title.append(f"pass {subject.pass_index + 1} of {len(version.passes)}")
        entitle(
            self._document,
            joined(title),
            f"{self._source.cursor + 1:,} of {len(self._source.rows):,}",
        )
        parts = [
            section("Description", description_text(*subject.described)),
            section("Evidence", case_facts(subject, case)),
            section("Score in each version", *map(self._scores_in, self._versions())),
        ]
        if view.state.created.judged:
            parts.append(Content.styled(agreement_in_words(view), MUTED))
        self._document.show(stacked(parts, gap=1))

    def _scores_in(self, version: VersionScores) -> Content:
        subject, state = self._subject, self._session.state
        is_shown = subject.version is not None and subject.version.key == version.key
        decision = next((r.decision for r in state.rows[1:] if r.iteration == version.key), "")
        cells = [fit(Content.assemble(version.label, " ", line(decision, MUTED)), 25)]
        for index, each in enumerate(version.passes):
            is_error = each.error(subject.case) is not None
            mark = score_mark(each.score(subject.case), state.objective, is_error=is_error)
            pointer = Content.styled("▸" if is_shown and index == subject.pass_index else " ", KEY)
            cells.append(fit(pointer + link(mark, f"screen.pick({version.key}, {index})"), 12))
        is_new_judge = version.key in state.judge_changes
        divider = Content.styled(f"↻ {NEW_JUDGE} here.", WARN) if is_new_judge else None
        return stacked([divider, Content().join(cells)])


def _can_act(session: RunSession, subject: CaseView | None, name: object) -> bool:
    if subject is None:
        return False
    if name in ("agree", "disagree"):
        return session.state.created.judged and subject.version is not None
    return name == "note" or subject.split == "val"


async def _act_on(widget: Widget, session: RunSession, subject: CaseView, name: str) -> None:
    if name == "note":
        await write_note(widget, session, subject)
    elif name == "wrong":
        _toggle_wrong_reference(widget, session, subject.case)
    else:
        await _review(widget, session, subject, agrees=name == "agree")


async def write_note(widget: Widget, session: RunSession, subject: CaseView | None) -> None:

    description, bucket = subject.described if subject else (None, None)
    score = subject.attempt.score if subject else None
    about = stacked(
        [
            line(description.text) if description else None,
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
    case = subject.case if subject else None
    title = line(f"Note on {case}" if case else "New domain note")
    editor = NoteEditor(title, about, "", lambda text: session.add(Note(text=text, case=case)))
    if not await widget.app.push_screen_wait(editor):
        return
    members = _still_failing(session, bucket.key) if bucket else []
    if bucket and members and session.state.kind.is_ours:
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


async def _review(widget: Widget, session: RunSession, subject: CaseView, *, agrees: bool) -> None:
    session.review(subject, agrees=agrees)
    if agrees:
        toast(widget, agreement_in_words(session.view))
        return
    question = (
        f"{agreement_in_words(session.view)}\nTell the judge what it missed, in a domain note?"
    )
    offer = Confirm("Disagreement recorded", question, "Write a note", "Not now")
    if await widget.app.push_screen_wait(offer):
        await write_note(widget, session, subject)


def _toggle_wrong_reference(widget: Widget, session: RunSession, case: str) -> None:
    if session.toggle_wrong_reference(case):
        toast(widget, f"The reference of {case} is marked as wrong. Its score stays as it is.")
    else:
        toast(widget, f"The reference of {case} is no longer marked.")
