import json
import shutil

import pytest

from llmobs_tui.engine.core.buckets import Edit
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.notes import Note, active_note_texts
from llmobs_tui.engine.jobs.review_import import import_review
from llmobs_tui.engine.reports.opening import open_run
from llmobs_tui.engine.review.labels import OutputLabels
from llmobs_tui.engine.store.folder import RunFolder
from llmobs_tui.engine.store.published import publish
from llmobs_tui.engine.store.state import pass_of
from llmobs_tui.engine.store.view import RunView
from tests.engine.reports.audit.real_run import MARKUP, finished_run
from tests.support import add_version_1_review


@pytest.fixture
def owner(tmp_path_factory):
    """The owner has already renamed the largest bucket."""
    view = RunView.load(RunFolder(finished_run(tmp_path_factory)))
    view.inbox.add(Edit(action="rename", bucket=view.census().buckets[0].key, tag="mine"))
    publish(view)
    return view


@pytest.fixture
def reviewer(owner, tmp_path):
    return open_run(shutil.copy(owner.path / "census.json", tmp_path / "census.json"))


def test_notes_keep_their_times_and_what_they_replace(owner, reviewer):
    first = reviewer.inbox.add(Note(text="Parcels are shipping."))
    reviewer.inbox.add(Note(action="amend", replaces=first.number, text="Lost parcels are."))
    wrong = reviewer.inbox.add(Note(text="Never mind."))
    reviewer.inbox.add(Note(action="retract", replaces=wrong.number))
    assert import_review(reviewer.inbox.path, owner).notes == 4
    notes = owner.inbox.read().notes
    assert active_note_texts(notes) == [MARKUP, "Lost parcels are."]
    assert [n.time for n in notes[1:]] == [n.time for n in reviewer.inbox.read().notes]


def test_the_order_of_a_files_keys_does_not_matter(owner, reviewer):
    first = reviewer.inbox.add(Note(text="One."))
    reviewer.inbox.add(Note(action="amend", replaces=first.number, text="Two."))
    notes = json.loads(reviewer.inbox.path.read_text())["notes"]
    reviewer.inbox.path.write_text(json.dumps({"notes": dict(reversed(notes.items()))}))
    assert import_review(reviewer.inbox.path, owner).skipped == []
    assert active_note_texts(owner.inbox.read().notes) == [MARKUP, "Two."]


def test_edits_land_on_the_buckets_that_the_reviewer_saw(owner, reviewer):
    mine, other = reviewer.census().buckets[:2]
    add = reviewer.inbox.add
    split = add(Edit(action="split", bucket=mine.key, tag="part", cases=mine.members[:2]))
    add(Edit(action="move", cases=other.members[:1], into=split.new_key))
    merge = add(Edit(action="merge", bucket=other.key, into=mine.key))
    add(Edit(action="undo", undoes=merge.number))
    add(Edit(action="rename", bucket=other.key, tag="theirs"))
    add(Edit(action="wrong_reference", cases=mine.members[:1]))
    assert import_review(reviewer.inbox.path, owner).skipped == []
    assert owner.census().buckets == reviewer.census().buckets
    assert {"mine", "part", "theirs"} <= {bucket.tag for bucket in owner.census().buckets}
    assert owner.census().wrong_references == {mine.members[0]}


def test_a_second_import_adds_only_what_is_new(owner, reviewer):
    note = reviewer.inbox.add(Note(text="One."))
    edit = reviewer.inbox.add(Edit(action="rename", bucket=owner.census().buckets[0].key, tag="x"))
    import_review(reviewer.inbox.path, owner)
    reviewer.inbox.add(Note(action="amend", replaces=note.number, text="Two."))
    reviewer.inbox.add(Edit(action="undo", undoes=edit.number))
    second = import_review(reviewer.inbox.path, owner)
    assert (second.notes, second.edits, second.already_there) == (1, 1, 2)
    assert owner.census().buckets[0].tag == "mine"
    before = owner.inbox.path.read_bytes()
    assert import_review(reviewer.inbox.path, owner).already_there == 4
    assert owner.inbox.path.read_bytes() == before


def test_what_no_longer_fits_is_reported_and_the_rest_applied(owner, reviewer):
    mine, other = reviewer.census().buckets[:2]
    reviewer.inbox.add(Edit(action="rename", bucket=other.key, tag="theirs"))
    reviewer.inbox.add(Edit(action="wrong_reference", cases=["elsewhere-1"]))
    reviewer.inbox.add(Edit(action="target", bucket=mine.key))
    owner.inbox.add(Edit(action="merge", bucket=other.key, into=mine.key))
    summary = import_review(reviewer.inbox.path, owner)
    assert summary.edits == 1
    assert summary.skipped == [
        f"Edit 1 (rename): this run has no bucket {other.key} now.",
        "Edit 2 (wrong_reference): this run has no validation case elsewhere-1.",
    ]


def test_a_review_of_the_judge_finds_the_judgement_in_the_owners_run(owner, reviewer):
    described = next(each for each in reviewer.census().descriptions.values() if each.score == 0)
    add_version_1_review(
        reviewer.inbox, case=described.id, evaluation=0, rep=0, score=0, agrees=False
    )
    add_version_1_review(
        reviewer.inbox, case=described.id, evaluation=0, rep=0, score=0.5, agrees=False
    )
    summary = import_review(reviewer.inbox.path, owner)
    assert (summary.labels, len(summary.skipped)) == (1, 1)
    shown = next(each for each in owner.state.censuses if described.id in each.descriptions)
    assert OutputLabels(owner).label_of(pass_of(owner.state, shown), described.id).label == "pass"
    assert import_review(reviewer.inbox.path, owner).labels == 0


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{}", "is no review file"),
        ('{"failing_total": 2, "buckets": []}', "is no review file"),
        ("Just a note.", "not valid JSON"),
        ('{"notes": ["A note."]}', "not a readable review file"),
        (
            '{"edits": {"1": {"action": "burn", "time": "t"}}}',
            "not a readable review file: edits.1.action: Input should be",
        ),
        ('{"notes": {"4": {"time": "t"}}}', "notes.4: A domain note cannot be empty"),
        ('{"notes": {},\n}', "at line 2: remove the comma"),
        ("```json\n{}\n```", "remove the ``` lines"),
        ("", "it is empty"),
        (
            '{"notes": {"1": {"text": "Fine.", "time": "t"}, "2": {"text": "%s", "time": "t"}}}'
            % ("x" * 10_001),
            "at most 10,000 characters",
        ),
    ],
    ids=range(10),
)
def test_a_file_that_is_no_review_changes_nothing(owner, tmp_path, text, said):
    before = owner.inbox.path.read_bytes()
    (tmp_path / "review.json").write_text(text)
    with pytest.raises(InputError, match=said):
        import_review(tmp_path / "review.json", owner)
    assert owner.inbox.path.read_bytes() == before
