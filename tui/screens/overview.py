"""The whole run on one page."""

from functools import partial

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.content import Content

from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.jobs.export import retry_run
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.wording import NoteStatus, format_time, notes_of
from llmobs_tui.tui.dialogs.common import Confirm, NoteEditor, Pager
from llmobs_tui.tui.text.content import GOOD, MUTED, WARN, fit, line
from llmobs_tui.tui.text.panel import act, key, set_title
from llmobs_tui.tui.text.printable import printable
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.cases import EvidencePanel
from llmobs_tui.tui.widgets.census import BucketList, DescriptionList
from llmobs_tui.tui.widgets.exports_panel import ExportsPanel
from llmobs_tui.tui.widgets.frame import Banner, Page
from llmobs_tui.tui.widgets.iterations import IterationList, ScoreChart


class NoteList(RowList[NoteStatus]):
    HELP = """Facts about the domain, given to the describer, the proposer and the judge. The list
    only grows: amending or retracting a note adds an entry. After a new note, a judge scores the
    best version's stored outputs again, so that old and new scores are never compared."""
    BINDINGS = [
        key("a", "change('amend')", "amend", "Replace this note with a new entry."),
        key("x", "change('retract')", "retract", "Stop giving this note to the models."),
    ]

    def __init__(self, session: RunSession) -> None:
        super().__init__()
        self.session = session

    def sync(self) -> None:
        rows = notes_of(self.session.view)
        follows = len(rows) > len(self.rows) > 0
        self.show(rows, "Domain notes: none yet. n tells the models a fact about your domain.")
        self.can_focus = bool(rows)
        if follows:
            self.move_to(len(rows) - 1)
        active = sum(row.is_active for row in rows)
        set_title(self, f"Domain notes · {active}" if rows else "Domain notes")

    def identity(self, row: NoteStatus) -> int:
        return row.note.number

    def copy_text(self, row: NoteStatus) -> str:
        return row.note.text

    def draw(self, row: NoteStatus, width: int) -> Content:
        note, words = row.note, row.status if width >= 64 else row.brief_status
        if row.ended_by or row.is_given:
            status = Content.styled(f" {words}", MUTED)
        elif row.is_used:
            status = Content.styled(f" ✓ {words}", GOOD)
        else:
            status = Content.styled(f" ◌ {words}", WARN)
        text = line(note.text, "" if row.is_active else f"strike {MUTED}")
        if note.action == "retract":
            text = line(f"Retracts note {note.replaces}", f"italic {MUTED}")
        number = Content.styled(
            f"{'·' if row.is_given else note.number:>{len(str(len(self.rows)))}} ", MUTED
        )
        return fit(number + text, width - status.cell_length) + status

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "change":
            return bool((row := self.current) and row.is_active and not row.is_given)
        return super().check_action(action, parameters)

    def action_choose(self) -> None:
        if row := self.current:
            note = row.note
            about = [
                "Note" if row.is_given else f"Note {note.number}",
                format_time(note.time),
                note.case and f"on {note.case}",
                row.status,
            ]
            self.app.push_screen(Pager(line(" · ".join(filter(None, about))), note.text))

    def action_change(self, how: str) -> None:
        if row := self.current:
            act(self, self._amend(row.note) if how == "amend" else self._retract(row.note))

    async def _amend(self, old: Note) -> None:
        def save(text: str) -> None:
            self.session.add(Note(text=text, action="amend", replaces=old.number, case=old.case))

        about = Content.styled("This adds an entry. The old text stays on record.", MUTED)
        await self.app.push_screen(
            NoteEditor(f"Amend note {old.number}", about, printable(old.text), save)
        )

    async def _retract(self, old: Note) -> None:
        if await self.app.push_screen_wait(
            Confirm(f"Retract note {old.number}?", line(old.text), "Retract")
        ):
            self.session.add(Note(action="retract", replaces=old.number))


class OverviewPage(Page):
    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._banner, self._chart = Banner(), ScoreChart()
        self._buckets = BucketList(session)
        self._descriptions = DescriptionList(session, self._buckets)
        self._evidence = EvidencePanel(self._descriptions)
        self._iterations, self._notes = IterationList(session), NoteList(session)
        self._progress = Horizontal(self._iterations, self._notes, id="progress")
        self._has_exports = False

    def compose(self) -> ComposeResult:
        yield self._banner
        with Horizontal(id="census"):
            yield Vertical(self._buckets, self._chart, id="left")
            yield Vertical(self._descriptions, self._evidence, id="right")
        yield self._progress

    def take_focus(self) -> None:
        self._buckets.focus()

    def sync(self) -> None:
        state = self.session.state
        self.set_class(not state.searches and not state.rows, "-census-only")
        self._banner.sync(self.session)
        self._chart.sync(self.session)
        for panel in (
            self._buckets,
            self._descriptions,
            self._evidence,
            self._iterations,
            self._notes,
        ):
            panel.sync()
        self._mount_exports()
        self._share_room()

    def _share_room(self) -> None:
        """A panel with nothing in it gives its room to the others."""
        self.set_class(not self._buckets.rows, "-no-buckets")
        self.set_class(not self._notes.rows, "-no-notes")
        self.set_class(self._chart.has_class("-empty"), "-no-chart")
        steps = 0 if self.has_class("-census-only") else len(self._iterations.rows) + 3
        notes = len(self._notes.rows)
        # Without notes, one line below the list says so.
        self._progress.styles.height = max(steps, notes + 2) if notes else steps + 1

    def on_row_list_highlighted(self, event: RowList.Highlighted) -> None:
        if event.source is self._buckets:
            self._descriptions.sync()
        self._evidence.sync()

    async def on_row_list_chosen(self, event: RowList.Chosen) -> None:
        if event.source is self._buckets:
            self._descriptions.focus()
        elif step := self._iterations.current:
            await self.run_action(f"screen.show_iteration({step.key})")

    def _mount_exports(self) -> None:
        """Only a run that talks to Datadog has an outbox, and the others keep the room."""
        folder = self.session.view.folder
        if not self._has_exports and folder and folder.outbox.exists():
            self._has_exports = True
            self.mount(ExportsPanel(folder.outbox, partial(retry_run, folder)))
