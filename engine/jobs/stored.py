"""Stored jobs as a whole: list and delete them."""

import json
import mmap
import shutil
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.values import Json, counted, listed
from llmobs_tui.engine.core.wording import (
    places_for,
)
from llmobs_tui.engine.datadog.outbox import waiting_rows
from llmobs_tui.engine.jobs.job import Brief, job_of
from llmobs_tui.engine.review.review import ReviewRecord, list_reviews, review_progress
from llmobs_tui.engine.store.events import RunCreated
from llmobs_tui.engine.store.folder import ANY_KIND, RunFolder, list_runs
from llmobs_tui.engine.store.view import RunView

_STATUS_EVENT = b'\n{"type":"status"'


@dataclass(frozen=True)
class RunSummary:
    folder: RunFolder
    status: str  # as stored, or "interrupted", or "unreadable"
    noun: str = "run"  # what kind of folder it is
    searches: bool = True
    name: str = ""
    goal: str = ""
    branch: str = ""
    source: str = ""  # what an evaluation scored
    reason: str = ""
    iterations: int = 0
    baseline: float | None = None  # this and `best` are validation scores
    best: float | None = None
    has_two_judges: bool = False  # notes changed the judge between them, so they do not compare
    verdict: str | None = None
    held_out: str = ""  # the measured difference, with a † where fixed crashes counted too
    changed_at: int = 0
    needs_reading: bool = False  # its result is only in its log: see `with_result`
    brief: Brief = field(default_factory=Brief)  # its result, where it is no search
    review: ReviewRecord | None = None

    @property
    def time(self) -> datetime:
        return self.review.time if self.review else self.folder.began

    @property
    def outcome(self) -> str:
        passed = {True: "passed", False: "not passed", None: ""}[self.brief.passed]
        return (self.verdict or passed).replace("_", " ")

    @property
    def id(self) -> str:
        return self.folder.path.name

    def matches(self, words: str) -> bool:
        """Whether it has each of the words, in any order and any case."""
        parts = [self.id, self.noun, self.status, self.name, self.goal, self.outcome, self.source]
        text = " ".join(parts).casefold()
        return all(word in text for word in words.casefold().split())


def summarize_runs(start: Path) -> list[RunSummary]:
    """Every kind of folder in the repository around `start`, newest first. No log is folded."""
    runs = [
        _summary(each, _changed_at(each.path / "config.json", each.events), each.is_driven())
        for each in list_runs(start, ANY_KIND)
    ]
    reviews = [_review(*each) for each in list_reviews(start).items()]
    return sorted(runs + reviews, key=lambda run: run.time, reverse=True) if reviews else runs


def with_result(run: RunSummary) -> RunSummary:
    """Reads the whole log, or the labels, of one that needs it."""
    if not run.needs_reading:
        return run
    run = replace(run, needs_reading=False)
    try:
        if run.review:
            return _with_progress(run, run.review)
        brief = job_of(RunView.attach(run.folder)).brief(run.folder)
        return replace(run, brief=brief, reason=brief.reason or run.reason)
    except (InputError, OSError) as error:
        return replace(run, reason=f"Its result cannot be read: {error}")


def _review(folder: RunFolder, record: ReviewRecord) -> RunSummary:
    name = listed([log.name for log in record.logs], 1)
    return RunSummary(
        folder,
        "saved",
        "review",
        searches=False,
        name=name,
        changed_at=_changed_at(record.label_file),
        needs_reading=True,
        review=record,
    )


def _with_progress(run: RunSummary, record: ReviewRecord) -> RunSummary:
    progress, reason = review_progress(run.folder, record)
    return replace(run, brief=Brief(progress), reason=reason)


def _changed_at(*paths: Path) -> int:
    """Of the first that exists."""
    return next((path.stat().st_mtime_ns for path in paths if path.exists()), 0)


@lru_cache(maxsize=4096)
def _summary(folder: RunFolder, changed_at: int, is_live: bool) -> RunSummary:
    try:
        view = RunView.attach(folder)
        created, searches = view.state.created, view.state.searches
        result = _published(folder, is_live)
        status = result.get("status", "running")
        summary = RunSummary(
            folder,
            status="interrupted" if status == "running" and not is_live else status,
            noun=job_of(view).noun,
            searches=searches,
            name=created.name,
            goal=created.goal,
            branch=created.branch or "",
            source=_source_of(created),
            reason=result.get("status_reason") or "",
            changed_at=changed_at,
            needs_reading=status == "completed" and not searches,
        )
        return _with_scores(summary, result) if searches else summary
    except (InputError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return RunSummary(folder, "unreadable", reason=f"Its files cannot be read: {error}")


def _source_of(created: RunCreated) -> str:
    edits = f"with uncommitted {listed(created.uncommitted, 2)}" if created.uncommitted else ""
    parts = [created.base_branch, created.commit[:7], edits] if created.commit else []
    return " ".join(filter(None, parts))


def _published(folder: RunFolder, is_live: bool) -> Json:
    """Only a search writes a config.json. The status of any other is the last in its log."""
    if (path := folder.path / "config.json").exists():
        return json.loads(path.read_bytes())
    if is_live:
        return {}
    with (
        folder.events.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log,
    ):
        # A kill may have cut the last line short.
        start = log.rfind(_STATUS_EVENT, 0, max(log.rfind(b"\n"), 0))
        event = json.loads(log[start : log.find(b"\n", start + 1)]) if start >= 0 else {}
    return {"status": event.get("status", "running"), "status_reason": event.get("reason")}


def _with_scores(summary: RunSummary, result: Json) -> RunSummary:
    rows, final = result.get("iteration_results", []), result.get("final_result") or {}
    kept = [row for row in rows if row["decision"] in ("baseline", "kept")]
    scores = [float(row["after_score"]) for row in kept]
    return replace(
        summary,
        reason=final.get("reasoning") or summary.reason,
        iterations=max(0, len(rows) - 1),
        baseline=scores[0] if scores else None,
        best=scores[-1] if scores else None,
        has_two_judges=len({row.get("rubric") for row in kept}) > 1,
        verdict=final.get("verdict"),
        held_out=_held_out(final),
    )


def _held_out(final: Json) -> str:
    mark = "†" if final.get("held_out_with_crashes") else ""
    if not (paired := final.get("held_out")):
        return mark
    return f"{paired['delta']:+.{places_for(paired['baseline'], paired['best'])}f}{mark}"


def what_deleting_loses(run: RunSummary) -> list[str]:
    """What would be lost, and what stays. Raises `InputError` for a run that is going on."""
    if run.folder.is_driven():
        raise _going_on(run)
    if run.review:
        return [f"It only leaves this list. The labels stay in {run.review.label_file}"]
    said = ["Its folder is deleted, with every output, score, description and note in it."]
    if waiting := waiting_rows(run.folder.outbox):
        said.append(f"{counted(waiting, 'row')} still to be sent to Datadog will be lost.")
    if run.branch:
        said.append(f"Its branch stays in git. To remove it too:\ngit branch -D {run.branch}")
    return said


def delete_run(run: RunSummary) -> None:
    """Holds the driver's lock meanwhile, so that a run which has just been resumed is refused."""
    try:
        with run.folder.driving():
            shutil.rmtree(run.folder.path)
    except InputError:
        raise _going_on(run) from None
    except OSError as error:
        raise InputError(f"{run.folder.path} cannot be deleted: {error}") from error


def _going_on(run: RunSummary) -> InputError:
    return InputError(f"This {run.noun} is going on. Stop it before you delete it.")
