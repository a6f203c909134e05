"""The whole run on one page."""

from functools import partial

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from llmobs_tui.engine.jobs.export import retry_run
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.tui.text.row_list import RowList
from llmobs_tui.tui.widgets.buckets import BucketList
from llmobs_tui.tui.widgets.cases import EvidencePanel
from llmobs_tui.tui.widgets.descriptions import DescriptionList
from llmobs_tui.tui.widgets.exports_panel import ExportsPanel
from llmobs_tui.tui.widgets.frame import Banner, Page
from llmobs_tui.tui.widgets.iterations import IterationList, ScoreChart
from llmobs_tui.tui.widgets.notes import NoteList


class OverviewPage(Page):
    def __init__(self, session: RunSession) -> None:
        super().__init__(session)
        self._banner, self._chart = Banner(), ScoreChart()
        self._buckets = BucketList(session)
        self._descriptions = DescriptionList(session, self._buckets)
        self._evidence = EvidencePanel(self._descriptions)
        self._iterations, self._notes = IterationList(session), NoteList(session)
        self._has_exports = False

    def compose(self) -> ComposeResult:
        yield self._banner
        with Horizontal(id="census"):
            yield Vertical(self._buckets, self._chart, id="left")
            yield Vertical(self._descriptions, self._evidence, id="right")
        with Horizontal(id="progress"):
            yield self._iterations
            yield self._notes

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
