import json
import subprocess

from llmobs_tui.engine.core.notes import Note
from llmobs_tui.engine.store.inbox import Inbox
from llmobs_tui.engine.store.journal import Journal
from tests.support import COMMAND, cli, cli_json, empty_run


def published_notes(folder):
    return json.loads((folder.path / "config.json").read_text())["domain_notes"]


def test_notes_from_many_processes_are_all_kept(tmp_path):
    folder = empty_run(tmp_path)
    texts = [f"Note {n}" for n in range(8)]
    processes = [subprocess.Popen([*COMMAND, "note", "add", text], cwd=tmp_path) for text in texts]
    assert [process.wait(120) for process in processes] == [0] * 8
    notes = Inbox(folder.inbox).read().notes
    assert [note.number for note in notes] == list(range(1, 9))
    assert sorted(note.text for note in notes) == sorted(published_notes(folder)) == texts


def test_a_note_reaches_a_live_run_word_for_word(tmp_path):
    text = "  [/b] A “top-up”\nis a deposit. "
    with Journal.open(empty_run(tmp_path)) as journal:
        assert "from the next step" in cli("note", "add", text, cwd=tmp_path).stderr
        assert journal.notes_for("describer") == ([text], 1)
    listing = cli("note", "list", cwd=tmp_path).stdout
    assert "[/b] A “top-up”" in listing and "(in use since iteration 0)" in listing


def test_amending_and_retracting_add_entries(tmp_path):
    folder = empty_run(tmp_path)
    for text in ("One", "Two"):
        Inbox(folder.inbox).add(Note(text=text))
    cli("note", "amend", 1, "Three", "--run", folder.path.name, cwd=tmp_path)
    cli("note", "retract", 2, cwd=tmp_path)
    statuses = [note["status"] for note in cli_json("note", "list", cwd=tmp_path)["notes"]]
    assert statuses[:3] == ["replaced by 3", "retracted", "not used yet"]
    assert published_notes(folder) == ["Three"]


def test_a_review_file_is_imported_once(tmp_path):
    folder = empty_run(tmp_path)
    Inbox(tmp_path / "review.json").add(Note(text="From a reviewer"))
    counts = [cli_json("note", "import", "review.json", cwd=tmp_path)["notes"] for _ in range(2)]
    assert counts == [1, 0]
    assert published_notes(folder) == ["From a reviewer"]


def test_a_note_needs_a_run_and_must_fit_the_limit(tmp_path):
    assert "no runs" in cli("note", "add", "a", cwd=tmp_path, expect=2).stderr
    folder = empty_run(tmp_path)
    assert "10,000" in cli("note", "add", "x" * 10_001, cwd=tmp_path, expect=2).stderr
    assert not folder.inbox.exists()
