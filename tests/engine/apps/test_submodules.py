import shutil

import pytest

from llmobs_tui.engine.apps.baseline import plan_baseline
from llmobs_tui.engine.apps.git import Repository
from llmobs_tui.engine.apps.worktree import NothingChanged, OutOfScope, Worktree
from llmobs_tui.engine.core.errors import RunStopped
from tests.engine.apps.project import CASES, experiment_in, files_under, users_state
from tests.projects import router_project, tickets
from tests.support import cli_json, git, make_repository, write_files

FROM_FILES = ("-c", "protocol.file.allow=always")


def add_submodule(root, library, path):
    git(root, *FROM_FILES, "submodule", "add", library, path)
    git(root, *FROM_FILES, "submodule", "update", "--init", "--recursive")
    git(root, "commit", "-m", "Vendor")


def bump(root, words):
    write_files(root, {"vendor/words.txt": words})
    git(root / "vendor", "commit", "-am", "Bump")


@pytest.fixture
def root(tmp_path):
    library = make_repository(tmp_path / "library", {"words.txt": "one", "cases.csv": CASES})
    add_submodule(library, make_repository(tmp_path / "inner", {"deep.txt": "deep"}), "inner")
    root = make_repository(tmp_path / "my desk", {"app.py": ""})
    add_submodule(root, library, "vendor")
    return root


def experiment_of(root):
    return experiment_in(root, local_dataset_path="vendor/cases.csv")


@pytest.fixture
def worktree(root):
    with Worktree.open(Repository.around(root), experiment_of(root), "1") as opened:
        yield opened


def vendored(worktree, sha):
    worktree.check_out(sha)
    files = files_under(worktree.root / "vendor")
    return {name: data for name, data in files.items() if name != ".gitmodules"}


def test_each_commit_gets_its_own_version_without_the_cases(root, worktree):
    first = git(root, "rev-parse", "HEAD")
    bump(root, "two")
    git(root, "commit", "-am", "Bump")
    second = git(root, "rev-parse", "HEAD")
    assert vendored(worktree, first) == {"words.txt": b"one", "inner/deep.txt": b"deep"}
    assert vendored(worktree, second)["words.txt"] == b"two"
    git(root, "rm", "vendor")
    assert vendored(worktree, first) == {"words.txt": b"one", "inner/deep.txt": b"deep"}


@pytest.mark.parametrize("file", ["vendor/words.txt", "vendor/inner/deep.txt"])
def test_an_edit_rejects_the_change_and_never_reaches_the_checkout(root, worktree, file):
    head, before = git(root, "rev-parse", "HEAD"), users_state(root)
    clean = vendored(worktree, head)
    write_files(worktree.root, {file: "mine", "app.py": "x = 1"})
    with pytest.raises(OutOfScope, match=file):
        worktree.commit(head, "Edit")
    assert users_state(root) == before and git(root, "status", "--porcelain") == ""
    assert vendored(worktree, head) == clean
    shutil.rmtree(worktree.root / "vendor")
    with pytest.raises(OutOfScope, match="vendor"):
        worktree.commit(head, "Remove")


def test_a_new_file_is_dropped(root, worktree):
    worktree.check_out(head := git(root, "rev-parse", "HEAD"))
    write_files(worktree.root, {"vendor/new.py": ""})
    with pytest.raises(NothingChanged, match=r"dropped: vendor/new\.py\."):
        worktree.commit(head, "Add")


def test_the_baseline_takes_its_checked_out_commit_and_warns_of_edits(root, worktree):
    bump(root, "two")
    write_files(root, {"vendor/words.txt": "three"})
    plan = plan_baseline(Repository.around(root), experiment_of(root))
    assert [notice.key for notice in plan.notices] == ["snapshot", "submodule"]
    assert vendored(worktree, plan.commit())["words.txt"] == b"two"


def test_a_commit_that_was_not_fetched_is_named(root, worktree):
    git(root, "update-index", "--cacheinfo", f"160000,{'1' * 40},vendor")
    git(root, "commit", "-m", "Bump")
    with pytest.raises(RunStopped, match=r"vendor is wanted at commit 1{12}.*git fetch"):
        worktree.check_out(git(root, "rev-parse", "HEAD"))


def test_one_that_was_never_initialised_stays_empty(root, tmp_path):
    git(tmp_path, "clone", root, clone := tmp_path / "clone")
    with Worktree.open(Repository.around(clone), experiment_in(clone), "1") as worktree:
        assert vendored(worktree, git(clone, "rev-parse", "HEAD")) == {}


def test_compare_sees_a_bump_that_breaks_everything(tmp_path):
    library = make_repository(tmp_path / "library", {"words.txt": "billing"})
    files = {"router.py": "def route(text):\n    return open('vendor/words.txt').read()\n"}
    root = router_project(tmp_path / "desk", cases=tickets(50)[::5], files=files)
    add_submodule(root, library, "vendor")
    bump(root, "other")
    git(root, "commit", "-am", "Bump")
    assert len(cli_json("compare", "HEAD~", "HEAD", cwd=root, expect=1)["broken"]) == 10
