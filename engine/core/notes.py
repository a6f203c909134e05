"""Domain notes. The list only grows: amending or retracting a note adds an entry."""

from collections.abc import Sequence
from typing import Literal

from llmobs_tui.engine.core.errors import MAX_NOTE_CHARS, InputError
from llmobs_tui.engine.core.values import Record


class Note(Record):
    text: str = ""
    action: Literal["add", "amend", "retract"] = "add"
    replaces: int | None = None  # the entry that this one amends or retracts
    case: str | None = None  # the case that prompted it
    number: int = 0  # the inbox sets this and the time
    time: str = ""


def check_note_text(text: str) -> str:
    if not text.strip():
        raise InputError("A domain note cannot be empty.")
    if len(text) > MAX_NOTE_CHARS:
        raise InputError(
            f"A domain note holds at most {MAX_NOTE_CHARS:,} characters; this has {len(text):,}."
        )
    return text


def active_notes(notes: Sequence[Note]) -> list[Note]:
    """The entries that models are given now."""
    replaced = {note.replaces for note in notes}
    return [note for note in notes if note.action != "retract" and note.number not in replaced]


def active_note_texts(notes: Sequence[Note]) -> list[str]:
    return [note.text for note in active_notes(notes)]


class Request(Record):
    """Something for the process that drives the run to do."""

    action: Literal[
        "pause",
        "continue",
        "stop",
        "edit_done",
        "describe_more",
        "describe_again",
        "regroup",
        "use_labels",
    ]
    cases: list[str] = []  # for describe_again
    text: str = ""  # for edit_done: what the person changed
    number: int = 0
    time: str = ""


CENSUS_WORK = ("describe_more", "describe_again", "regroup", "use_labels")
