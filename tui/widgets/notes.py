"""Domain notes, and whether the run has used each."""

import re
from dataclasses import dataclass

from textual.content import Content

from llmobs_tui.engine.domain.notes import Note, standing
from llmobs_tui.tui.text.content import GOOD, MUTED, WARN, fit, line
from llmobs_tui.tui.text.panel import act, entitle
from llmobs_tui.tui.text.printable import printable
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.session import RunSession


@dataclass(frozen=True)
class NoteRow:
    note: Note
    stands: bool
    status: str
    style: str


class NoteList(RowList[NoteRow]):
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
        notes = self.session.entries.notes
        successors = {note.replaces: note for note in notes}
        given = self._given()
        rows = given + [self._row(note, successors.get(note.number)) for note in notes]
        follows = len(rows) > len(self.rows) > 0
        self.show(rows, "No notes yet. Press n to tell the models a fact about your domain.")
        if follows:
            self.move_to(len(rows) - 1)
        entitle(self, "Domain notes" + f" · {len(given) + len(standing(notes))}" * bool(rows))

    def identity(self, row: NoteRow) -> int:
        return row.note.number

    def copy_text(self, row: NoteRow) -> str:
        return row.note.text

    def draw(self, row: NoteRow, width: int) -> Content:
        words = row.status if width >= 50 else re.sub(r" (since|from|yet|by)\b.*", "", row.status)
        note, status = row.note, Content.styled(f" {words}", row.style)
        text = line(note.text, "" if row.stands else f"strike {MUTED}")
        if note.action == "retract":
            text = line(f"Retracts note {note.replaces}", f"italic {MUTED}")
        number = Content.styled(
            f"{note.number if note.number > 0 else '·':>{len(str(len(self.rows)))}} ", MUTED
        )
        return fit(number + text, width - status.cell_length) + status

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "change" or bool(
            (row := self.current) and row.stands and row.note.number > 0
        )

    def action_choose(self) -> None:
        from llmobs_tui.tui.dialogs.pager import Pager

        if row := self.current:
            note = row.note
            about = [
                "Note" + f" {note.number}" * (note.number > 0),
                note.time[:19],
                note.case and f"on {note.case}",
                row.status,
            ]
            self.app.push_screen(Pager(line(" · ".join(filter(None, about))), note.text))

    def action_change(self, how: str) -> None:
        if row := self.current:
            act(self, self._amend(row.note) if how == "amend" else self._retract(row.note))

    async def _amend(self, old: Note) -> None:
        from llmobs_tui.tui.dialogs.questions import NoteEditor

        def save(text: str) -> None:
            self.session.add(Note(text=text, action="amend", replaces=old.number, case=old.case))

        about = Content.styled("This adds an entry. The old text stays on record.", MUTED)
        await self.app.push_screen(
            NoteEditor(f"Amend note {old.number}", about, printable(old.text), save)
        )

    async def _retract(self, old: Note) -> None:
        from llmobs_tui.tui.dialogs.questions import Confirm

        if await self.app.push_screen_wait(
            Confirm(f"Retract note {old.number}?", line(old.text), "Retract")
        ):
            self.session.add(Note(action="retract", replaces=old.number))

    def _given(self) -> list[NoteRow]:
        """A foreign run's own notes are in its config. Its inbox holds only the reviewer's."""
        texts = self.session.state.config.get("domain_notes")
        if self.session.view.folder is not None or not isinstance(texts, list):
            return []
        notes = (Note(text=str(text), number=-index) for index, text in enumerate(texts, 1))
        return [NoteRow(note, True, "the run's own", MUTED) for note in notes]

    def _row(self, note: Note, successor: Note | None) -> NoteRow:
        if successor:
            done = "amended" if successor.action == "amend" else "retracted"
            return NoteRow(note, False, f"{done} by {successor.number}", MUTED)
        stands = note.action != "retract"
        if use := self.session.state.first_use_of(note.number):
            since = f"since {use.iteration}" if use.iteration else "from start"
            return NoteRow(note, stands, f"✓ in use {since}", GOOD)
        if self.session.view.folder is None:
            return NoteRow(note, stands, "to import", WARN)
        return NoteRow(note, stands, "◌ not used yet", WARN)
