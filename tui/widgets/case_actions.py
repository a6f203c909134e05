"""What a person can do with a case besides labelling it, in a list and on its own screen."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from textual.content import Content
from textual.widget import Widget

from llmobs_tui.engine.core.conversation import is_chat
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import Note, Request
from llmobs_tui.engine.core.values import counted
from llmobs_tui.engine.jobs.session import RunSession
from llmobs_tui.engine.reports.cases import CaseView, Described
from llmobs_tui.tui.dialogs.questions import Ask, Confirm, NoteEditor
from llmobs_tui.tui.text.content import MUTED, line, plain, stacked
from llmobs_tui.tui.text.panel import toast
from llmobs_tui.tui.text.shortcuts import key

CASE_KEYS = [
    key("n", "case('note')", "note", "Append a domain note about this case."),
    key(
        "w",
        "case('write')",
        "write cases",
        "Write the chosen conversations, or this one, as cases for a test.",
        show=False,
    ),
    key(
        "X",
        "case('wrong')",
        "wrong reference",
        "Mark this case's reference as wrong, or take the mark off.",
        show=False,
    ),
]


def can_act(subject: CaseView | None, name: object) -> bool:
    """A held-out case stays out of the census, and out of any file that a search may read."""
    return subject is not None and (name == "note" or subject.split == "val")


async def act_on(
    widget: Widget, session: RunSession, subjects: Sequence[CaseView], name: str
) -> None:
    if name == "write":
        await write_as_cases(widget, session, subjects)
    elif name == "note":
        await write_note(widget, session, subjects[0])
    elif session.toggle_wrong_reference(case := subjects[0].case):
        toast(widget, f"The reference of {case} is marked as wrong. Its score stays as it is.")
    else:
        toast(widget, f"The reference of {case} is no longer marked.")


async def write_note(widget: Widget, session: RunSession, subject: CaseView | None) -> None:
    told = subject.described if subject else Described()
    score = subject.attempt.score if subject else None
    about = stacked(
        [
            line(told.description.text) if told.description else None,
            line(f"Judge: {score.justification}")
            if score and score.justification and session.state.created.judged
            else None,
            Content.styled(
                "A fact about the domain. The describer, the proposer and the judge get it from "
                "their next step on. It cannot change the criteria.",
                MUTED,
            ),
        ],
        gap=1,
    )
    case, bucket = subject.case if subject else None, told.bucket
    title = line(f"Note on {case}" if case else "New domain note")
    editor = NoteEditor(title, about, "", lambda text: session.add(Note(text=text, case=case)))
    if not await widget.app.push_screen_wait(editor):
        return
    members = _still_failing(session, bucket.key) if bucket else []
    if bucket and members and session.state.is_ours:
        question = line(
            f"The note is saved. Describe the {counted(len(members), 'case')} of {bucket.tag} "
            "again with it? That is one describer call a case."
        )
        offer = Confirm("Describe again?", question, "Describe again", "Not now")
        if await widget.app.push_screen_wait(offer):
            session.ask_census(Request(action="describe_again", cases=members))


def _still_failing(session: RunSession, bucket_key: str) -> list[str]:
    census = session.view.census()
    return next((b.members for b in census.buckets if b.key == bucket_key), []) if census else []


async def write_as_cases(widget: Widget, session: RunSession, subjects: Sequence[CaseView]) -> None:
    cases = await session.cases()
    if not any(is_chat(cases[each.case].input) for each in subjects if each.case in cases):
        raise InputError("Only a case whose input is a conversation can be cut into a test.")
    about = (
        "Each is cut before its first wrong message, with its description as what must not "
        "happen. They are added to this file:"
    )
    title = f"Write {counted(len(subjects), 'conversation')} as cases"
    if path := await ask_path(widget, title, about, session.labels.cases_path):
        toast(widget, await asyncio.to_thread(session.labels.write_as_cases, subjects, cases, path))


class LongAsk(Ask):
    LONGEST = 1_000


async def ask_path(widget: Widget, title: str, about: str, offered: Path) -> Path | None:
    here = Path.cwd()
    name = offered.relative_to(here) if offered.is_relative_to(here) else offered
    typed = await widget.app.push_screen_wait(LongAsk(title, plain(about), str(name)))
    return Path(os.path.expanduser(typed)) if typed else None
