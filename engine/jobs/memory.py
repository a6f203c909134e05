"""What a run takes over from an earlier one: `run --from`."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from llmobs_tui.engine.apps.git import Repository, commit_change
from llmobs_tui.engine.core.buckets import Bucket, Edit, carried_over, wrong_references
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import Note, active_note_texts, active_notes
from llmobs_tui.engine.data.relatives import Traits
from llmobs_tui.engine.data.split import split_cases
from llmobs_tui.engine.evaluation.shown import traits_of_stored
from llmobs_tui.engine.jobs.job import job_of
from llmobs_tui.engine.review.labels import FILE_NAME
from llmobs_tui.engine.search.briefing import attempts_of
from llmobs_tui.engine.store.events import AttemptsRemembered, Event, Noticed
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.view import RunView


@dataclass(frozen=True)
class Memory:
    view: RunView

    @classmethod
    def of(cls, folder: RunFolder) -> "Memory":
        view = RunView.load(folder)
        if view.state.created.kind != "experiment":
            raise InputError(f"--from takes a run, and {view.path.name} is a {job_of(view).noun}.")
        if view.is_live:
            raise InputError(f"Run {folder.path.name} is still going on. Stop it, or let it end.")
        return cls(view)

    @property
    def run_id(self) -> str:
        return self.view.state.created.id

    @property
    def winner(self) -> str | None:
        """Its best commit, by its verdict if it has one. None if that is the user's own files."""
        state = self.view.state
        sha = (state.final.best_sha or state.versions[0].sha) if state.final else state.best.sha
        return None if sha == state.checkout_sha else sha

    @property
    def buckets(self) -> list[Bucket]:
        return carried_over(self.view.censuses())

    def split(self, cases: Sequence[Case], shown: set[Traits]) -> tuple[list[Case], list[Case]]:
        """The earlier split, whatever the config says. That run may be another clone's."""
        settings = self.view.state.settings
        shown = shown | traits_of_stored(self.view.cases().values())
        return split_cases(cases, settings.data.test_fraction, settings.seed, shown)

    def start_on(self, repo: Repository, checkout: str) -> tuple[str, Noticed]:
        """The commit to start from: the user's files, with the winner unless they have it."""
        sha, where = checkout, "your files as they are"
        if self.winner is not None:
            repo.require(self.winner, self.run_id)
            message = f"The winner of run {self.run_id}"
            sha = commit_change(repo, self.view.state.checkout_sha, self.winner, checkout, message)
            where = "your files, which have its winner already"
            if sha != checkout:
                where = "your files with its winner laid over them; `apply` brings in both changes"
        message = (
            f"This run has the notes, buckets, labels, attempts and split of run {self.run_id}. "
            f"It starts from {where}."
        )
        return sha, Noticed(key="from", level="info", message=message)

    def hand_over(self, folder: RunFolder) -> list[Event]:
        """Writes what people added into the new folder, and returns the rest as events."""
        inbox, entries = Inbox(folder.inbox), self.view.inbox.read()
        present = active_note_texts(inbox.read().notes)
        for note in active_notes(entries.notes):
            if note.text not in present:
                inbox.add(Note(text=note.text, case=note.case))
        # A mark holds for the reference that it was put on, which may have been corrected since.
        then, now = self.view.cases(), folder.read_cases("val")
        marked = wrong_references(entries.edits) & then.keys() & now.keys()
        if still := sorted(case for case in marked if then[case].expected == now[case].expected):
            inbox.add(Edit(action="wrong_reference", cases=still))
        # A label names an output, so it holds wherever that output comes again.
        if (self.view.path / FILE_NAME).is_file():
            shutil.copy(self.view.path / FILE_NAME, folder.path)
        attempts = [each.replace(run=each.run or self.run_id) for each in attempts_of(self.view)]
        return [AttemptsRemembered(attempts=attempts)]
