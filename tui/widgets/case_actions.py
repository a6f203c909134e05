"""What a person can do with a case, wherever it is shown: note, review, or mark it."""

from textual.content import Content
from textual.widget import Widget

from llmobs_tui.engine.base.errors import InputError
from llmobs_tui.engine.base.values import counted
from llmobs_tui.engine.domain.buckets import Edit, in_force
from llmobs_tui.engine.domain.notes import Note
from llmobs_tui.engine.domain.requests import Request, Review
from llmobs_tui.tui.text.content import MUTED, line, stacked
from llmobs_tui.tui.text.panel import toast
from llmobs_tui.tui.text.shortcuts import key
from llmobs_tui.tui.widgets.evidence import Subject
from llmobs_tui.tui.widgets.session import RunSession

CASE_KEYS = [
    key("n", "case('note')", "note", "Append a domain note about this case."),
    key("a", "case('agree')", "agree", "Agree with the judge's score."),
    key("x", "case('disagree')", "disagree", "Disagree with the judge's score."),
    key(
        "w",
        "case('wrong')",
        "wrong reference",
        "Mark this case's reference as wrong, or take the mark off.",
        show=False,
    ),
]


def can_act(session: RunSession, subject: Subject | None, name: object) -> bool:
    if subject is None:
        return False
    if name in ("agree", "disagree"):
        return session.state.created.judged and subject.version is not None
    return name == "note" or subject.version is None or subject.version.split == "val"


async def act_on(widget: Widget, session: RunSession, subject: Subject, name: str) -> None:
    if name == "note":
        await write_note(widget, session, subject)
    elif name == "wrong":
        _toggle_wrong_reference(widget, session, subject.case)
    else:
        await _review(widget, session, subject, agrees=name == "agree")


async def write_note(widget: Widget, session: RunSession, subject: Subject | None) -> None:
    from llmobs_tui.tui.dialogs.questions import Confirm, NoteEditor

    description, bucket = subject.described(session.view) if subject else (None, None)
    score = subject.attempt(session.view).score if subject else None
    about = stacked(
        [
            line(description.text) if description else None,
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
    case = subject.case if subject else None
    title = line(f"Note on {case}" if case else "New domain note")
    editor = NoteEditor(title, about, "", lambda text: session.add(Note(text=text, case=case)))
    if not await widget.app.push_screen_wait(editor):
        return
    members = _still_failing(session, bucket.key) if bucket else []
    if bucket and members and session.view.folder:
        question = line(
            f"The note is saved. Describe the {counted(len(members), 'case')} of {bucket.tag} "
            "again with it? That is one describer call a case."
        )
        offer = Confirm("Describe again?", question, "Describe again", "Not now")
        if await widget.app.push_screen_wait(offer):
            session.ask_census(Request(action="describe_again", cases=members))


def agreement_in_words(session: RunSession) -> str:
    from llmobs_tui.engine.scoring.judge_check import agreement

    agreed, reviewed = agreement(session.entries.reviews)
    if not reviewed:
        return "No judgement reviewed yet."
    return f"You agree with {agreed:,} of {counted(reviewed, 'judgement')} reviewed."


def _still_failing(session: RunSession, bucket_key: str) -> list[str]:
    census = session.view.census()
    return next((b.members for b in census.buckets if b.key == bucket_key), []) if census else []


async def _review(widget: Widget, session: RunSession, subject: Subject, *, agrees: bool) -> None:
    from llmobs_tui.tui.dialogs.questions import Confirm

    judged = subject.attempt(session.view).score
    if judged is None or judged.score is None:
        raise InputError(f"The judge gave {subject.case} no score to review.")
    where = {"evaluation": judged.evaluation, "rep": subject.rep}
    session.add(Review(case=subject.case, score=judged.score, agrees=agrees, **where))
    if agrees:
        toast(widget, agreement_in_words(session))
        return
    question = f"{agreement_in_words(session)}\nTell the judge what it missed, in a domain note?"
    offer = Confirm("Disagreement recorded", question, "Write a note", "Not now")
    if await widget.app.push_screen_wait(offer):
        await write_note(widget, session, subject)


def _toggle_wrong_reference(widget: Widget, session: RunSession, case: str) -> None:
    edits = in_force(session.entries.edits)
    if marks := [e for e in edits if e.action == "wrong_reference" and case in e.cases]:
        for mark in marks:
            session.add(Edit(action="undo", undoes=mark.number))
            if others := [each for each in mark.cases if each != case]:
                session.add(Edit(action="wrong_reference", cases=others))
        toast(widget, f"The reference of {case} is no longer marked.")
    else:
        session.add(Edit(action="wrong_reference", cases=[case]))
        toast(widget, f"The reference of {case} is marked as wrong. Its score stays as it is.")
