"""Applying a reviewer's file to the run that it is about."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llmobs_tui.engine.core.buckets import Edit, in_force, survivors
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.label import Label
from llmobs_tui.engine.core.notes import Note, check_note_text
from llmobs_tui.engine.core.results import some
from llmobs_tui.engine.core.values import Json, counted
from llmobs_tui.engine.data.labels import SUFFIX, LabelFile, labels_path
from llmobs_tui.engine.data.log_labels import LogLabels
from llmobs_tui.engine.reports.upstream.documents import read_document
from llmobs_tui.engine.review.labels import OutputLabels, label_digests
from llmobs_tui.engine.store.evaluation import Pass
from llmobs_tui.engine.store.inbox import Entries, Entry, Inbox
from llmobs_tui.engine.store.upgrade import OldLabels
from llmobs_tui.engine.store.view import RunView

_TABLES = {"notes", "edits", "requests", OldLabels.TABLE}
_OF_OUTPUT = re.compile(r".+@[0-9a-f]{12}", re.DOTALL)


@dataclass
class ImportSummary:
    notes: int = 0
    edits: int = 0
    labels: int = 0
    already_there: int = 0
    skipped: list[str] = field(default_factory=list)  # what no longer fits, and why

    def __str__(self) -> str:
        added = (
            f"Imported {counted(self.notes, 'note')}, {counted(self.edits, 'bucket edit')} and "
            f"{counted(self.labels, 'label')}."
        )
        there = f" {self.already_there} had been imported before." if self.already_there else ""
        return added + there


def import_review(review_file: Path, view: RunView) -> ImportSummary:
    """Appends to the run's inbox. Entries keep their times, which is how they are known again.

    The labels beside the file come along, and their own file may be given in its place.
    """
    is_labels = review_file.name.endswith(SUFFIX)
    review = Entries() if is_labels else _read_review(review_file)
    labels = LabelFile(review_file if is_labels else labels_path(review_file))
    view.refresh()
    summary = ImportSummary()
    _import_notes(review.notes, view.inbox, summary)
    _import_edits(review.edits, view, summary)
    summary.skipped += labels.problems
    old = review.old_labels.placed(view.state, is_own=False)
    ours = OutputLabels(view)
    rows = labels.rows
    if isinstance(ours.file, LogLabels):
        # Those of a review of the logs name a conversation, and not an output of this folder.
        rows = [row for row in rows if _OF_OUTPUT.fullmatch(row.id) and not row.seen]
        summary.labels, known, strays = ours.file.take_in(labels)
        summary.already_there += known
        lost = sorted(set(strays) - {row.id for row in rows})
        summary.skipped += [
            f"Label of {case}: this census has no such conversation." for case in lost
        ]
    _import_labels([*old, *_placed(rows, view)], ours, summary)
    return summary


def _read_review(path: Path) -> Entries:
    """The whole file is checked first, so a bad one changes nothing."""
    document = read_document(path)
    if not (isinstance(document, dict) and document and set(document) <= _TABLES):
        raise InputError(
            f"{path} is no review file. `llmobs-tui audit` writes one, such as "
            "census.review.json, when a reviewer adds a note or edits a bucket."
        )
    try:
        return Entries(
            notes=_entries(document, "notes", Note),
            edits=_entries(document, "edits", Edit),
            old_labels=OldLabels.among(document),
        )
    except (InputError, ValueError) as error:
        raise InputError(f"{path} is not a readable review file: {error}") from None


def _entries(document: dict[str, Json], table: str, kind: type[Entry]) -> list[Entry]:
    """In the order of their numbers, since an entry may refer to an earlier one."""
    rows = document.get(table, {})
    if not isinstance(rows, dict):
        raise InputError(f"{table} must be an object that holds its entries by number.")
    entries = []
    for key, row in rows.items():
        try:
            entries.append(_checked(kind.model_validate(row)))
        except ValidationError as invalid:
            first: ErrorDetails = invalid.errors()[0]
            place = ".".join(map(str, (table, key, *first["loc"])))
            raise InputError(f"{place}: {first['msg']}.") from None
        except InputError as error:
            raise InputError(f"{table}.{key}: {error.message}") from None
    return sorted(entries, key=lambda entry: entry.number)


def _checked(entry: Entry) -> Entry:
    if not entry.time:
        raise InputError("The entry has no time.")
    if isinstance(entry, Note) and entry.action != "retract":
        check_note_text(entry.text)
    return entry


def _twin_of(entry: Entry, present: Sequence[Entry]) -> Entry | None:
    """The same entry, under the number that an earlier import gave it."""
    twins = (each for each in present if each.time == entry.time)
    return next((e for e in twins if e == entry.model_copy(update={"number": e.number})), None)


def _import_notes(notes: list[Note], inbox: Inbox, summary: ImportSummary) -> None:
    numbers: dict[int | None, int] = {}
    for note in notes:
        renumbered = note.model_copy(update={"replaces": numbers.get(note.replaces)})
        if twin := _twin_of(renumbered, inbox.read().notes):
            numbers[note.number] = twin.number
            summary.already_there += 1
            continue
        try:
            numbers[note.number] = inbox.add(renumbered).number
            summary.notes += 1
        except InputError:
            summary.skipped.append(
                f"Note {note.number} ({note.action}): the note that it replaces is missing, or "
                "has been replaced since."
            )


def _import_edits(edits: list[Edit], view: RunView, summary: ImportSummary) -> None:
    numbers: dict[int | None, int] = {}
    active = {edit.number for edit in in_force(edits)}
    for edit in edits:
        renumbered = edit.model_copy(update={"undoes": numbers.get(edit.undoes)})
        if twin := _twin_of(renumbered, view.inbox.read().edits):
            numbers[edit.number] = twin.number
            summary.already_there += 1
        elif edit.action != "undo" and edit.number not in active:
            # The reviewer took it back. Left in, it would hide buckets from the edits after it.
            continue
        elif edit.action == "undo" and renumbered.undoes is None:
            continue
        elif misfit := _misfit(edit, view):
            summary.skipped.append(f"Edit {edit.number} ({edit.action}): {misfit}.")
        else:
            numbers[edit.number] = view.inbox.add(renumbered).number
            summary.edits += 1
            if edit.action in ("split", "move") and (gone := _unbucketed(edit, view)):
                summary.skipped.append(
                    f"Part of edit {edit.number} ({edit.action}): no bucket holds {some(gone)} now."
                )


def _misfit(edit: Edit, view: RunView) -> str | None:
    if edit.action == "undo":
        return None
    if edit.action == "wrong_reference":
        unknown = [case for case in edit.cases if case not in view.cases()]
        return f"this run has no validation case {some(unknown)}" if unknown else None
    census = view.census()
    keys = {bucket.key for bucket in census.buckets} if census else set()
    if census:  # an edit follows its bucket through the model's merges
        now = survivors(view.state.censuses[-1].buckets)
        keys |= {gone for gone, into in now.items() if gone and into in keys}
    needed = {"merge": [edit.bucket, edit.into], "move": [edit.into]}.get(
        edit.action, [edit.bucket]
    )
    if missing := [key for key in needed if key not in keys]:
        return f"this run has no bucket {some(missing)} now"
    if edit.action in ("split", "move") and len(_unbucketed(edit, view)) == len(edit.cases):
        return f"no bucket holds {some(edit.cases)} now"
    return None


def _unbucketed(edit: Edit, view: RunView) -> list[str]:
    census = view.census()
    members = {case for bucket in (census.buckets if census else []) for case in bucket.members}
    return [case for case in edit.cases if case not in members]


def _placed(rows: list[Label], view: RunView) -> Iterator[tuple[Pass | None, Label]]:
    """A label names one output, so it is taken only where this run has the very same."""
    passes = [one for each in view.state.evaluations.values() for one in each.passes]
    for label in rows:
        case, _, digest = label.id.rpartition("@")
        same = next((one for one in passes if digest in label_digests(view, one, case)), None)
        yield same, replace(label, id=case or label.id)


def _import_labels(
    labels: list[tuple[Pass | None, Label]], ours: OutputLabels, summary: ImportSummary
) -> None:
    there = {row.as_given for row in ours.file.rows}
    for one_pass, label in labels:
        if one_pass is None or (name := ours.id_of(one_pass, label.id)) is None:
            summary.skipped.append(f"Label of {label.id}: this run has no such output.")
        elif (placed := replace(label, id=name)).as_given in there:
            summary.already_there += 1
        else:
            ours.file.append(placed)
            summary.labels += 1
