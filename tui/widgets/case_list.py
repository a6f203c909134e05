"""Any list of cases, and the panel that previews the one under its cursor."""

from textual.content import Content

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.results.versions import Version
from llmobs_tui.tui.text.content import MUTED, failure, joined, line
from llmobs_tui.tui.text.panel import Document, act, entitle, load
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.case_actions import CASE_KEYS, act_on, can_act
from llmobs_tui.tui.widgets.evidence import Subject, case_facts
from llmobs_tui.tui.widgets.session import RunSession


class CaseList(RowList[str]):
    """Rows are case ids."""

    BINDINGS = [*CASE_KEYS]

    def __init__(self, session: RunSession) -> None:
        super().__init__()
        self.session = session
        self.version: Version | None = None

    def subject_of(self, case: str) -> Subject:
        rep = self.version.telling_pass(case, self.session.state.objective) if self.version else 0
        return Subject(case, self.version, rep)

    @property
    def subject(self) -> Subject | None:
        return None if self.current is None else self.subject_of(self.current)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "case" or can_act(self.session, self.subject, parameters[0])

    def action_case(self, name: str) -> None:
        if subject := self.subject:
            act(self, act_on(self, self.session, subject, name))

    def action_choose(self) -> None:
        from llmobs_tui.tui.widgets.case_view import CaseScreen

        if self.subject:
            self.app.push_screen(CaseScreen(self))


class EvidencePanel(Document, can_focus=False):
    """Shown where the terminal has room for it."""

    def __init__(self, source: CaseList) -> None:
        super().__init__("Case", id="evidence")
        self._source = source

    def on_show(self) -> None:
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
            cases = await session.cases(subject.version.split if subject.version else "val")
        except InputError as error:
            self.show(failure(error.message))
            return
        version = Content.styled(subject.version.label, MUTED) if subject.version else None
        entitle(self, joined([line(f"Case {subject.case}"), version]))
        self.show(case_facts(session.view, subject, cases.get(subject.case), brief=True))
