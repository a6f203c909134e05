import os

import pytest

from llmobs_tui.engine.apps.git import NotApplied, Repository, apply_change
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.results import FinalResult
from llmobs_tui.engine.jobs.run import RunJob
from llmobs_tui.engine.store.events import RunConcluded
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.view import RunView
from tests.engine.apps.project import users_state
from tests.support import cli, cli_json, empty_run, git, make_repository, write_files

RULES = "one\ntwo\nthree\nfour\n"


@pytest.fixture
def root(tmp_path):
    """The branch `won` edits, adds and removes a file."""
    root = make_repository(tmp_path / "my desk", {"rules.txt": RULES, "old.txt": "x", "a.txt": "a"})
    git(root, "switch", "-c", "won")
    write_files(root, {"rules.txt": RULES + "five\n", "tools/new.sh": "true", "a.txt": "b"})
    (root / "tools/new.sh").chmod(0o755)
    (root / "old.txt").unlink()
    git(root, "add", "-A")
    git(root, "commit", "-m", "Win")
    git(root, "switch", "main")
    return root


def conclude(root, verdict, best="won"):
    folder = empty_run(root, start_sha=git(root, "rev-parse", "main"))
    result = FinalResult(verdict=verdict, best_sha=git(root, "rev-parse", best))
    with Journal.open(folder) as journal:
        journal.record(RunConcluded(result=result))
    return folder


def apply(root):
    return apply_change(Repository.around(root), "main", "won")


def test_the_change_lands_in_the_files_alone_and_only_once(root):
    conclude(root, "improved")
    _, *untouched = users_state(root)
    result = cli_json("apply", cwd=root)
    assert result["files"] == ["a.txt", "old.txt", "rules.txt", "tools/new.sh"]
    assert list(users_state(root)[1:]) == untouched
    assert "already applied" in cli("apply", cwd=root, expect=1).stderr
    git(root, "add", "-A")
    assert git(root, "diff", "--cached", "won") == ""


def test_an_inconclusive_change_is_applied_with_a_warning_from_any_folder(root, tmp_path):
    done = cli("apply", conclude(root, "inconclusive").path, cwd=tmp_path)
    assert "inconclusive" in done.stderr and "rules.txt" in done.stdout
    assert (root / "a.txt").read_text() == "b"


def test_there_is_nothing_to_apply_without_a_winner(root):
    with pytest.raises(InputError, match="no verdict"):
        RunJob().winner(RunView.load(empty_run(root, start_sha="0")), root)
    lost = conclude(root, "no_gain", best="main").path
    assert "baseline" in cli_json("apply", lost, cwd=root, expect=1)["error"]


def test_the_change_can_be_seen_before_it_is_applied(root):
    view, before = RunView.load(conclude(root, "improved")), users_state(root)
    winner = RunJob().winner(view, root)
    assert "+five" in winner.diff and winner.warning is None
    assert users_state(root) == before
    assert "rules.txt" in winner.apply()


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_edits_made_since_are_kept(root, line_end):
    edited = RULES.replace("two", "mine")
    (root / "rules.txt").write_text(edited, newline=line_end)
    apply(root)
    assert (root / "rules.txt").read_bytes().decode() == (edited + "five\n").replace("\n", line_end)
    with pytest.raises(NotApplied, match="already applied"):
        apply(root)


@pytest.mark.parametrize("file", ["rules.txt", "old.txt", "tools/new.sh"])
def test_a_conflict_touches_no_file(root, file):
    write_files(root, {file: RULES + "mine\n"})
    before = users_state(root)
    with pytest.raises(NotApplied, match=f"conflicts with your edits to {file},"):
        apply(root)
    assert users_state(root) == before


def test_nothing_is_written_through_a_link(root, tmp_path):
    (tmp_path / "outside").mkdir()
    (root / "tools").symlink_to(tmp_path / "outside")
    with pytest.raises(NotApplied, match="conflicts"):
        apply(root)
    assert os.listdir(tmp_path / "outside") == []


def test_a_file_that_cannot_be_written_undoes_the_others(root):
    write_files(root, {"tools": "a file where a folder must go"})
    before = users_state(root)
    with pytest.raises(NotApplied, match=r"tools/new\.sh cannot be written"):
        apply(root)
    assert users_state(root) == before
