"""What a person adds to a run: edits and notes."""

import json

from llmobs_tui.engine.core.buckets import Edit
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.jobs.review_import import import_review
from llmobs_tui.engine.reports.opening import open_run
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.published import census_document
from llmobs_tui.engine.store.view import RunView
from tests.tui.screens.story import NOW, Story, tickets
from tests.tui.screens.user import LARGE, run_app, use

MARKUP = "[/x] [a:B=c] [b +"


def test_buckets_are_corrected_and_the_original_stays(story, looks):
    async def steps(user):
        await user.sees("refund-read-as-card")
        await user.press("r")
        await looks(user, "rename", "Rename bucket")
        await user.type("refunds")
        await user.press("enter", "j", "m")
        await looks(user, "merge", "Fold two-requests-in-one into:")
        await user.press("enter")
        await user.sees("refunds", "10/12", without=["two-requests"])
        await user.press("u")
        await user.sees("Undone: merged", "4/12")
        await user.press("g", "enter", "x", "space", "plus")
        await user.type("late")
        await user.press("enter")
        await user.sees("late", "refunds · 4 of 12")
        await user.press("M", "enter")
        await user.sees("5/12", "3/12")
        await user.press("X")
        await user.sees("⚑")
        await user.press("shift+tab", "t")
        await user.sees("refunds ◉")
        await user.press("o")
        await user.sees("model's original", "refund-read-as-card", "6/12")
        await user.press("4")
        await user.sees("renamed refund-read-as-card", "2026-01-05", "(undone)")

    with story.with_census().folder.driving():
        use(run_app(story.view()), steps)
    edits = story.inbox.read().edits
    actions = ["rename", "merge", "undo", "split", "move", "wrong_reference", "target"]
    assert [(edit.action, edit.time) for edit in edits] == [(each, NOW) for each in actions]
    assert edits[3].cases == ["t-100", "t-104"]


def test_what_was_undone_is_redone_until_a_new_edit(story):
    async def steps(user):
        await user.sees("refund-read-as-card", without=["redo"])
        await user.press("enter", "plus", *"late", "enter", "shift+tab", "G", "k", "r")
        await user.sees("Rename bucket", "Split from")
        await user.press(*"slow", "enter")
        await user.sees("slow", "5/12")
        await user.press("u", "u")
        await user.sees("6/12", without=["5/12"])
        await user.press("U")
        await user.sees("Redone: split t-100", "5/12")
        assert tags() == {"late"}
        await user.press("U")
        await user.sees("Redone: renamed late")
        assert tags() == {"slow"}
        await user.press("u", "g", "t", "U", "4")
        await user.sees("redid edit 1", "renamed late to slow (undone)")
        assert tags() == {"late"}

    def tags():
        return {each.tag for each in RunView.load(story.folder).census().buckets} & {"late", "slow"}

    with story.with_census().folder.driving():
        use(run_app(story.view()), steps, LARGE)


def test_a_redo_survives_being_imported_twice(story, tmp_path):
    review = Inbox(tmp_path / "census.review.json")
    review.add(Edit(action="rename", bucket="refund-read-as-card", tag="refunds"))
    review.add(Edit(action="undo", undoes=1))
    review.add(Edit(action="undo", undoes=2))
    view = story.with_census().view()
    for _ in range(2):
        import_review(review.path, view)
        assert view.census().buckets[0].tag == "refunds"


def test_a_note_on_a_case_leads_to_a_new_description(story, looks):
    async def steps(user):
        await user.sees("Census")
        await user.press("enter", "enter")
        await looks(user, "case", "Case t-101", "card_lost", '{"rule": 1}', "The route differs")
        await user.press("n")
        await user.sees("Note on t-101")
        await user.press("ctrl+s")
        await looks(user, "empty note", "A domain note cannot be empty.")
        await user.type("Freezing comes first.")
        await user.press("ctrl+s")
        await user.sees("Describe the 4 cases of two-requests-in-one")
        await user.press("y", "right")
        await user.sees("Case t-105")

    with story.with_iterations().folder.driving():
        use(run_app(story.view()), steps)
    entries = story.inbox.read()
    assert (entries.notes[-1].text, entries.notes[-1].case) == ("Freezing comes first.", "t-101")
    assert entries.requests[0].cases == ["t-101", "t-105", "t-109", "t-113"]


def test_amending_and_retracting_add_entries(story):
    async def steps(user):
        await user.sees("✓ in use since iteration 1")
        await user.click("A top-up is")
        await user.press("a")
        await user.type(" Always.")
        await user.press("ctrl+s")
        await user.sees("replaced by 2", "Always.", "not used yet")
        await user.press("x", "y")
        await user.sees("Always. retracted", "Retracts note 2")

    use(run_app(story.with_iterations().view()), steps, LARGE)
    assert [note.action for note in story.inbox.read().notes] == ["add", "amend", "retract"]
    assert json.loads((story.folder.path / "config.json").read_text())["domain_notes"] == []


def test_a_lone_census_is_reviewed_beside_itself(story, looks, tmp_path):
    path = tmp_path / "census.json"
    document = census_document(RunView.load(story.with_census().folder), excerpts=True)
    path.write_text(before := json.dumps(document))

    async def steps(user):
        await looks(user, "census", "12 of 25 inspected", "6/12", without=["resume", "Iterations"])
        await user.press("4")
        await looks(user, "checks", "0 errors", "agrees with its evidence")
        document["buckets"][0]["count"] = 7
        path.write_text(json.dumps(document))
        await user.press("r")
        await looks(user, "contradiction", "The record contradicts itself.", "refund-read-as-card")
        path.write_text(before)
        await user.press("1")
        await user.sees("Checks ✗", "r rename")
        assert not {"d", "D", "ctrl+r"} & user.app.screen.active_bindings.keys()
        await user.press("enter", "enter")
        await user.sees("Where is my refund for order 4000?", "card_arrival")
        await user.press("n")
        await user.type("Refunds are billing.")
        await user.press("ctrl+s")
        await user.sees("Case t-100", without=["Note on"])
        await user.press("escape")
        await user.sees("census.review.json", "to import")

    use(run_app(open_run(path)), steps)
    assert path.read_text() == before
    assert Inbox(tmp_path / "census.review.json").read().notes[0].case == "t-100"


def test_markup_is_shown_as_it_is_everywhere(tmp_path):
    cases = [Case("t-100", MARKUP, MARKUP + "!"), *tickets("t", 60)[1:]]
    story = Story(tmp_path, val=cases, name=MARKUP, goal=MARKUP)
    story.baseline(outputs={"t-100": MARKUP}).describe({"t-100"}).group({"t-100"})
    story.tell(ev.Noticed(key="k", message=MARKUP)).inbox.add(Note(text=MARKUP))

    async def steps(user):
        await user.sees(f"{MARKUP} ·", f"▲ {MARKUP}", f"1 {MARKUP}", f"Output {MARKUP}")
        await user.press("r")
        await user.type(MARKUP)
        await user.press("enter", "t")
        await user.sees(f"The next change aims at {MARKUP}.", f"{MARKUP} · 1 of 1 inspected")
        await user.press("3")
        await user.sees(f"t-100 ✗ 0 {MARKUP} {MARKUP}! {MARKUP}")
        await user.press("enter")
        await user.sees("Score in each version", f"Input {MARKUP}")
        await user.press("escape", "4")
        await user.sees(f"renamed refund-read-as-card to {MARKUP}")

    use(run_app(story.view()), steps, LARGE)


def test_a_huge_dirty_cell_has_a_clean_preview_and_opens_whole(story, looks):
    huge = "\x1b[31mred\x00\x1b]0;title\x07" + "x" * 1_000_000 + " THE END"

    async def steps(user):
        await user.sees("Census")
        await user.press("3")
        await user.sees("red��]0;")
        await user.press("enter")
        await user.sees("Case t-100", "red��]0;title�xxx")
        assert not set(user.text) & set("\x00\x07\x1b")
        await user.press("o", "enter", "G")
        await looks(user, "pager", "Output of t-100", "END", f"{len(huge):,} characters")

    use(run_app(story.baseline(outputs={"t-100": huge}).view()), steps)
