"""A job that is open on a screen: follow its log, add to its inbox, and start or stop its driver.

The driver is a child process, so that the screen stays quick and only ever reads the log.
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import Literal, NamedTuple, TypeAlias

from llmobs_tui.engine.core.buckets import Edit, in_force, last_undo, with_definition
from llmobs_tui.engine.core.case import Case, Split
from llmobs_tui.engine.core.conversation import is_chat
from llmobs_tui.engine.core.errors import ExpectedError, InputError, RunStopped
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.notes import CENSUS_WORK, Request
from llmobs_tui.engine.core.redaction import redact
from llmobs_tui.engine.core.results import Finding
from llmobs_tui.engine.jobs.job import drive, job_of
from llmobs_tui.engine.reports.audit.check import check_run
from llmobs_tui.engine.reports.census import describe_edits
from llmobs_tui.engine.reports.labels import CaseLabels
from llmobs_tui.engine.review.trend import Trend
from llmobs_tui.engine.store.folder import RunFolder, home_of
from llmobs_tui.engine.store.inbox import Entries, Entry
from llmobs_tui.engine.store.published import publish_if_idle
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

REPAINT_SECONDS = 0.2
_EVENTS_PER_SLICE = 150
_ERROR_FILE = "driver.log"
Activity: TypeAlias = Literal[
    "reading",
    "starting",
    "running",
    "paused",
    "stopping",
    "interrupted",
    "stopped",
    "completed",
    "failed",
]


class Change(NamedTuple):
    """What an undo or a redo did."""

    words: str
    case: str | None = None  # whose label it was


class RunSession:
    """What a screen holds of a run. Whoever shows it sets `on_change` and `on_refusal`."""

    def __init__(self, view: RunView) -> None:
        self.view = view
        self.state = view.state
        self.job = job_of(view)
        self.pages = [each for each in self.job.pages_of(view.state) if _can_fill(each, view.state)]
        self.has_conversations = "Cases" in self.pages  # until the cases have been read
        self.findings: list[Finding] | None = None  # of the last check
        self.entries = Entries()
        self.labels = CaseLabels(view)
        self.labels_seen = 0  # changes with every label
        self.is_live = False
        self.is_loaded = False
        self.events_read = 0
        self.launch_error = ""
        self.is_census_only = False  # the driver serves census requests, and takes no other step
        self.on_change: Callable[[], None] = lambda: None
        self.on_refusal: Callable[[str], None] = lambda message: None
        self._driver: Popen[bytes] | None = None
        self._asked_meanwhile = False
        self._unpublished = False
        self._trend: tuple[object, Trend] | None = None
        self._cases: dict[tuple[Split, int], asyncio.Future[Mapping[str, Case]]] = {}

    @property
    def trend(self) -> Trend | None:
        """None where the folder has none, or its failures are not known yet."""
        censuses = self.state.censuses
        if "Trend" not in self.pages or not (self.is_loaded and censuses):
            return None
        # It is made again only between steps, since that reads every conversation's outcome.
        now = (self.events_read, self.entries) if censuses[-1].is_finished else None
        if self._trend is None or self._trend[0] != now:
            self._trend = now, Trend(self.view)
        return self._trend[1]

    @property
    def applied_at(self) -> str:
        """When its change first went into the user's files, or else empty."""
        with suppress(OSError, ValueError):
            if folder := self.view.folder:
                return folder.applied.read_text().strip()
        return ""

    @property
    def is_driving(self) -> bool:
        return self._driver is not None

    @property
    def is_busy(self) -> bool:
        return self.is_live or self.is_driving

    @property
    def is_going_on(self) -> bool:
        return self.is_live and not self.is_census_only

    @property
    def activity(self) -> Activity:
        state = self.state
        if not self.is_loaded:
            return "reading"
        if self.is_driving and not self.is_census_only and not self.is_live:
            return "starting" if state.final is None else state.status
        if state.status != "running" or not state.is_ours:
            return state.status
        if not self.is_going_on:
            return "interrupted"
        if self.is_pending("stop"):
            return "stopping"
        return "paused" if state.paused else "running"

    @property
    def can_resume(self) -> bool:
        is_idle = self.is_loaded and not self.is_busy
        return self.state.is_ours and is_idle and self.state.status != "completed"

    @property
    def can_finish(self) -> bool:
        return self.can_resume and self.state.searches

    @property
    def is_at_home(self) -> bool:
        """Whether it lies beside its config. A folder that was sent here names another's."""
        folder, config = self.view.folder, Path(self.state.created.config_path or "")
        return bool(
            folder and config.is_file() and home_of(config.parent) in folder.path.resolve().parents
        )

    @property
    def can_export(self) -> bool:
        return self.job.exports and self.state.is_done and not self.is_busy and self.is_at_home

    @property
    def awaits_edit(self) -> bool:
        is_awaited = self.state.awaited_edit is not None and self.is_going_on
        return is_awaited and not self.is_pending("edit_done")

    @property
    def is_edited(self) -> bool:
        return bool(in_force(self.entries.edits))

    @property
    def can_undo(self) -> bool:
        return self.is_edited or self.is_label_next(again=False)

    @property
    def can_redo(self) -> bool:
        return last_undo(self.entries.edits) is not None or self.is_label_next(again=True)

    def is_label_next(self, *, again: bool) -> bool:
        """Whether an undo, or with `again` a redo, is of a label and not of an edit."""
        edits = self.entries.edits
        if again:
            undone, undo = self.labels.undone_after, last_undo(edits)
            return bool(undone) and (undo is None or undone[-1] < (undo.undoes or 0))
        given, active = self.labels.given_after, in_force(edits)
        return bool(given) and (not active or given[-1] >= active[-1].number)

    @property
    def awaits_census(self) -> bool:
        """An evaluation's failures are counted, and described only when a person asks."""
        census = self.view.census() if self.state.has_scorecard else None
        return census is not None and census.is_sample

    @property
    def has_census_work(self) -> bool:
        return self.is_pending(*CENSUS_WORK)

    def is_pending(self, *actions: str) -> bool:
        handled = self.state.handled_requests
        return any(r.action in actions and r.number not in handled for r in self.entries.requests)

    async def follow(self, give_way: Callable[[], Awaitable[None]]) -> None:
        """Keeps up with the run until cancelled. Raises `InputError` for a damaged file.

        A long log is read in slices, and `give_way` is awaited between them.
        """
        while True:
            # Asked before reading, so that a driver's last events are in when it is seen gone.
            exit_status = self._driver.poll() if self._driver else None
            is_live, before = self.view.is_live, self._fingerprint()
            refusal = self.state.notices.get("request")
            caught_up = await self._read_for(REPAINT_SECONDS, give_way)
            self.entries, self.labels_seen = self.view.inbox.read(), self.labels.revision
            if self.is_loaded and (new := self.state.notices.get("request")) and new is not refusal:
                self.on_refusal(new.message)
            if caught_up:
                self.is_loaded, self.is_live = True, is_live
                if exit_status is not None:
                    self._driver_ended(exit_status)
            if self.is_busy or self._fingerprint() != before:
                self.on_change()
            if caught_up:
                await asyncio.sleep(REPAINT_SECONDS)
                if self._unpublished:
                    await asyncio.to_thread(self._publish)
                    self.on_change()

    async def check(self) -> list[Finding]:
        """Derives every number again, off the screen's thread."""
        self.findings = findings = await asyncio.to_thread(check_run, self.view.path)
        self.on_change()
        return findings

    def add(self, entry: Entry) -> Entry:
        if isinstance(entry, Edit) and (census := self.view.census()):
            entry = with_definition(entry, census)
        try:
            entry = self.view.inbox.add(entry)
        except OSError as error:
            raise InputError(f"{self.view.inbox.path} cannot be written: {error}") from error
        self.entries, self._unpublished = self.view.inbox.read(), True
        self.on_change()
        return entry

    def note_labels(self) -> None:
        """Shows at once a label that was given here."""
        self.labels_seen = self.labels.revision
        self.on_change()

    def undo(self) -> Change:
        """Takes back the last label or edit of the census."""
        if self.is_label_next(again=False):
            return self._label_changed("Undone", self.labels.labeller.undo())
        last = in_force(self.entries.edits)[-1]
        self.add(Edit(action="undo", undoes=last.number))
        return Change(f"Undone: {describe_edits(self.view)[last.number]}.")

    def redo(self) -> Change:
        if self.is_label_next(again=True):
            return self._label_changed("Redone", self.labels.labeller.redo())
        if (undo := last_undo(self.entries.edits)) is None or undo.undoes is None:
            raise InputError("There is nothing to redo.")
        self.add(Edit(action="undo", undoes=undo.number))
        return Change(f"Redone: {describe_edits(self.view)[undo.undoes]}.")

    def _label_changed(self, verb: str, label: Label) -> Change:
        self.note_labels()
        case = self.labels.case_of(label.id)
        return Change(f"{verb}: labelled {case} as {label.label}.", case)

    def toggle_wrong_reference(self, case: str) -> bool:
        """Whether the reference is marked as wrong now."""
        edits = in_force(self.entries.edits)
        marks = [e for e in edits if e.action == "wrong_reference" and case in e.cases]
        for mark in marks:
            self.add(Edit(action="undo", undoes=mark.number))
            if others := [each for each in mark.cases if each != case]:
                self.add(Edit(action="wrong_reference", cases=others))
        if not marks:
            self.add(Edit(action="wrong_reference", cases=[case]))
        return not marks

    def describe_more(self) -> None:
        self.job.check_can_describe(self.state)
        if not self.is_pending("describe_more") or not self.is_busy:
            self.ask_census(Request(action="describe_more"))

    def ask_census(self, request: Request) -> None:
        _ = self.view.own_folder  # a copy of a run's results refuses, before anything is written
        self.add(request)
        if self.is_busy:
            self._asked_meanwhile = True
        else:
            # The census of a results file has no other step, so its driver also finishes it.
            is_resumed = not self.state.calls_app and self.can_resume
            self.launch(census_only=not is_resumed)

    def launch(self, *, finish: bool = False, census_only: bool = False) -> None:
        self.launch_error, self.is_census_only, self._asked_meanwhile = "", census_only, False
        mode = "census" if census_only else "finish" if finish else "run"
        self._driver = start_driver(self.view.own_folder, mode)
        self.on_change()

    def stop_driver(self) -> None:
        self._asked_meanwhile = False
        if self._driver is None or self.activity == "stopping":
            return
        if self.activity in ("running", "paused") and self.state.phase:
            with suppress(InputError):
                self.add(Request(action="stop"))
                return
        # A driver that has not yet taken the run would drop a request as stale.
        self._driver.terminate()

    def close(self) -> None:
        """However the app ends, it leaves no driver of its own behind."""
        if self._driver:
            self._driver.terminate()
            self._driver.wait()
        if self._unpublished and self.is_loaded:
            self.view.refresh()
            self._publish()

    async def cases(self, split: Split = "val") -> Mapping[str, Case]:
        """Read once, off the screen's thread. Held-out cases stay sealed until the verdict."""
        if split == "test" and self.state.final is None:
            return {}
        # The census of a review gains cases.
        grown = [] if self.state.calls_app else self.state.evaluations.values()
        if (held := (split, sum(each.opened.case_count for each in grown))) not in self._cases:
            self._cases[held] = asyncio.ensure_future(asyncio.to_thread(self._read_cases, split))
        try:
            return await asyncio.shield(self._cases[held])
        except OSError as error:
            raise InputError(f"The cases of {self.view.path} cannot be read: {error}") from error

    def _read_cases(self, split: Split) -> Mapping[str, Case]:
        cases = self.view.cases(split)
        if split == "val":
            self.has_conversations = any(is_chat(case.input) for case in cases.values())
        return cases

    def _fingerprint(self) -> tuple[object, ...]:
        return (
            self.events_read,
            self.entries,
            self.labels_seen,
            self.has_conversations,
            self.is_live,
            self.is_loaded,
            self.is_driving,
        )

    async def _read_for(self, seconds: float, give_way: Callable[[], Awaitable[None]]) -> bool:
        """Whether the end of the log was reached in that time."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            count = self.view.refresh(_EVENTS_PER_SLICE)
            self.events_read += count
            if count < _EVENTS_PER_SLICE:
                return True
            await give_way()
        return False

    def _driver_ended(self, exit_status: int) -> None:
        failure = _driver_error(self.view.own_folder) if exit_status > 0 else ""
        was_census_only, self._driver, self.is_census_only = self.is_census_only, None, False
        if not was_census_only:
            self.launch_error = failure
        elif failure:
            self.on_refusal(f"The census was not updated. {failure}")
        elif self._asked_meanwhile and self.has_census_work:
            # The request came after that driver's last look at the inbox.
            self.launch(census_only=True)

    def _publish(self) -> None:
        self._unpublished = False
        # The entry is safe in the inbox, and the next driver publishes it.
        with suppress(OSError):
            publish_if_idle(self.view)


def _can_fill(page: str, state: RunState) -> bool:
    if page == "Iterations":
        return state.searches or bool(state.rows)
    return page != "Cases" or state.is_ours or bool(state.evaluations or state.created.val_count)


def start_driver(folder: RunFolder, mode: str) -> "Popen[bytes]":
    # -P keeps modules in the user's folder from standing in for ours.
    command = [sys.executable, "-P", "-m", __name__, str(folder.path), mode]
    with (folder.path / _ERROR_FILE).open("wb") as errors:
        return Popen(command, stdin=DEVNULL, stdout=errors, stderr=errors)


def _driver_error(folder: RunFolder) -> str:
    lines = (folder.path / _ERROR_FILE).read_text(errors="replace").strip().splitlines()
    return "\n".join(lines[-12:]) or "The process that drove the run was killed."


def driver_main(path: str, mode: str) -> None:
    try:
        drive(RunFolder(Path(path)), finish=mode == "finish", census_only=mode == "census")
    except ExpectedError as error:
        # Census work that was stopped stays waiting, which the screen shows.
        if not (mode == "census" and isinstance(error, RunStopped)):
            sys.exit(redact(error.message))


if __name__ == "__main__":
    driver_main(*sys.argv[1:])
