"""One case, with all the evidence on it."""

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import ModalScreen

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.results.versions import Version, versions
from llmobs_tui.tui.dialogs.pager import Pager
from llmobs_tui.tui.dialogs.questions import Choose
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
from llmobs_tui.tui.text.panel import Document, act, entitle, load
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.case_actions import CASE_KEYS, act_on, agreement_in_words, can_act
from llmobs_tui.tui.widgets.case_list import CaseList
from llmobs_tui.tui.widgets.evidence import (
    Subject,
    case_facts,
    description_text,
    score_mark,
    whole_texts,
)


class CaseScreen(ModalScreen[None]):
    HELP = """One case in one pass of one version. Words in which the expected text and the output
    differ are underlined. The table at the end has the case's score in every pass of every
    version."""
    BINDINGS = [
        key("right,l", "neighbour(1)", "next case", "Show the next case of the list."),
        key("left,h", "neighbour(-1)", "previous case", "Show the previous case.", show=False),
        *CASE_KEYS,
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
            return can_act(self._session, self._subject, parameters[0])
        if action == "next_pass":
            return self._subject.version is not None and len(self._subject.version.passes) > 1
        return action != "turn" or len(self._versions()) > 1

    def action_case(self, name: str) -> None:
        async def act_and_show() -> None:
            await act_on(self, self._session, self._subject, name)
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
        case = self._subject.case
        self._show(
            Subject(case, version, version.telling_pass(case, self._session.state.objective))
        )

    def action_pick(self, version_key: int, rep: int) -> None:
        version = next((each for each in self._versions() if each.key == version_key), None)
        self._show(Subject(self._subject.case, version, rep))

    def action_next_pass(self) -> None:
        if version := self._subject.version:
            rep = (self._subject.rep + 1) % len(version.passes)
            self._show(Subject(self._subject.case, version, rep))

    def action_open_whole(self) -> None:
        act(self, self._open_whole())

    async def _open_whole(self) -> None:
        parts = list(whole_texts(self._session.view, self._subject, await self._case()).items())
        sizes = [
            fit(name, 12) + Content.styled(counted(len(text), "character"), MUTED)
            for name, text in parts
        ]
        longest = max(range(len(parts)), key=lambda index: len(parts[index][1]), default=0)
        index = await self.app.push_screen_wait(Choose("Open whole", "", sizes, longest))
        if index is not None:
            name, text = parts[index]
            await self.app.push_screen(Pager(line(f"{name} of {self._subject.case}"), text))

    def _versions(self) -> list[Version]:
        split = self._subject.version.split if self._subject.version else "val"
        return [each for each in versions(self._session.state) if each.split == split]

    def _show(self, subject: Subject) -> None:
        self._subject = subject
        self.refresh_bindings()
        load(self, self._fill)

    async def _case(self) -> Case | None:
        version = self._subject.version
        return (await self._session.cases(version.split if version else "val")).get(
            self._subject.case
        )

    async def _fill(self) -> None:
        try:
            case = await self._case()
        except InputError as error:
            self._document.show(failure(error.message))
            return
        subject, view = self._subject, self._session.view
        title: list[Content | str] = [line(f"Case {subject.case}")]
        if version := subject.version:
            several = len(version.passes) > 1
            title += [version.label, f"pass {subject.rep + 1} of {len(version.passes)}" * several]
        entitle(
            self._document,
            joined(title),
            f"{self._source.cursor + 1:,} of {len(self._source.rows):,}",
        )
        parts = [
            section("Description", description_text(*subject.described(view))),
            section("Evidence", case_facts(view, subject, case, brief=False)),
            section("Score in each version", *map(self._scores_in, self._versions())),
        ]
        if view.state.created.judged:
            parts.append(Content.styled(agreement_in_words(self._session), MUTED))
        self._document.show(stacked(parts, gap=1))

    def _scores_in(self, version: Version) -> Content:
        subject, state = self._subject, self._session.state
        is_shown = subject.version is not None and subject.version.key == version.key
        decision = next((r.decision for r in state.rows[1:] if r.iteration == version.key), "")
        cells = [fit(Content.assemble(version.label, " ", line(decision, MUTED)), 25)]
        for rep, each in enumerate(version.passes):
            is_error = each.error(subject.case) is not None
            mark = score_mark(each.score(subject.case), state.objective, is_error=is_error)
            pointer = Content.styled("▸" if is_shown and rep == subject.rep else " ", KEY)
            cells.append(fit(pointer + link(mark, f"screen.pick({version.key}, {rep})"), 12))
        is_new_judge = version.key in state.judge_changes
        divider = Content.styled("↻ Notes changed the judge here.", WARN) if is_new_judge else None
        return stacked([divider, Content().join(cells)])
