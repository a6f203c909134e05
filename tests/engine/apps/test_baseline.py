import pytest

from llmobs_tui.engine.apps.baseline import plan_baseline
from llmobs_tui.engine.apps.git import Repository
from llmobs_tui.engine.apps.worktree import Worktree
from llmobs_tui.engine.core.errors import InputError
from llmobs_tui.engine.core.redaction import protect
from tests.engine.apps.project import CASES, experiment_in, users_state
from tests.support import git, make_repository, write_files


@pytest.fixture
def root(tmp_path):
    files = {
        "app.py": "",
        "rules.txt": "a",
        "gone.py": "",
        "cases.csv": CASES,
        ".gitignore": "out/",
    }
    return make_repository(tmp_path / "desk", files)


def plan(root, scope=("rules.txt",), **settings):
    experiment = experiment_in(root, files_to_optimize=list(scope), **settings)
    return plan_baseline(Repository.around(root), experiment)


def test_without_uncommitted_work_the_baseline_is_head(root):
    clutter = ["experiment.toml", "cases.csv", ".env", "__pycache__/a.pyc", "node_modules/a/b.js"]
    write_files(root, dict.fromkeys(clutter, "x"))
    baseline = plan(root)
    assert (baseline.commit(), baseline.notices) == (git(root, "rev-parse", "HEAD"), [])
    assert baseline.files == ["rules.txt"]


def test_only_tracked_files_and_those_in_scope_reach_the_snapshot(root):
    protect("hunter2-hunter2")
    write_files(root, {"rules.txt": "staged", "lib/new.py": ""})
    git(root, "add", "rules.txt", "lib")
    git(root, "rm", "-q", "gone.py")
    copied = {"db.yaml": "password: swordfish", "export.json": "[1]", "helper.py": ""}
    left_out = {"app.py": "KEY = 'hunter2-hunter2'", "prompts/big.md": "1" * 2_000_000}
    edited = {"rules.txt": "edited", "prompts/a.md": "", "cases.csv": "x", ".env.local": "A=1"}
    write_files(root, copied | left_out | edited)
    before = users_state(root)
    baseline = plan(root, ["rules.txt", "prompts"])
    sha = baseline.commit()
    changed = git(root, "diff", "--name-status", "--no-renames", "HEAD", sha).split()
    assert changed == ["D", "gone.py", "A", "lib/new.py", "A", "prompts/a.md", "M", "rules.txt"]
    assert git(root, "show", f"{sha}:rules.txt") == "edited"
    taken, copies, left = baseline.notices
    assert "gone.py, lib/new.py, prompts/a.md, rules.txt" in taken.message
    assert "db.yaml, export.json, helper.py." in copies.message
    assert all(name in left.message for name in left_out) and left.level == "warning"
    assert users_state(root) == before
    assert plan(root, ["rules.txt", "prompts"]).commit() == sha


def test_a_resumed_run_has_the_untracked_files_that_it_began_with(root):
    write_files(root, {"helper.py": "old"})
    plan(root).keep_untracked("1")
    write_files(root, {"helper.py": "new", "later.py": ""})
    repo, experiment = Repository.around(root), experiment_in(root, files_to_optimize=["app.py"])
    with Worktree.open(repo, experiment, "1") as worktree:
        worktree.check_out(repo.head())
        assert (worktree.root / "helper.py").read_text() == "old"
        assert not (worktree.root / "later.py").exists()
        assert "helper.py" not in worktree.readable_files()


@pytest.mark.parametrize("text", ["hunter2-hunter2", "DB_PASSWORD = 'sword4fish'"])
def test_a_key_in_a_file_to_optimize_stops_the_run(root, text):
    protect("hunter2-hunter2")
    write_files(root, {"rules.txt": text})
    with pytest.raises(InputError, match=r"rules\.txt .*holds a key"):
        plan(root)


@pytest.mark.parametrize(
    ("scope", "cause"),
    [
        (["rules.txt", "rule.txt"], r"rule\.txt matches no file\. Did you mean .*rules\.txt"),
        (["cases.csv"], "holds cases"),
        (["out/prompt.md"], "ignored by git"),
        (["../elsewhere"], "outside the repository"),
        (["link.txt"], "symbolic link"),
    ],
)
def test_a_scope_that_cannot_work_says_why(root, scope, cause):
    write_files(root, {"out/prompt.md": ""})
    (root / "link.txt").symlink_to("rules.txt")
    with pytest.raises(InputError, match=cause):
        plan(root, scope)


def test_a_merge_conflict_stops_the_run(root):
    for branch in ("a", "b"):
        git(root, "switch", "-c", branch, "main")
        write_files(root, {"rules.txt": branch * 2})
        git(root, "commit", "-am", branch)
    git(root, "read-tree", "-m", "main", "b", "a")
    with pytest.raises(InputError, match=r"rules\.txt: resolve the merge conflict"):
        plan(root)


def test_a_folder_without_repository_or_commit_is_told_the_commands(tmp_path):
    with pytest.raises(InputError, match="git init && git add -A && git commit"):
        plan(tmp_path)
    git(tmp_path, "init")
    with pytest.raises(InputError, match=r"(?s)no commit yet.*git add -A && git commit"):
        plan(tmp_path)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@example.com/a/b.git?token=1", "https://example.com/a/b.git"),
        ("git@example.com:a/b.git", "git@example.com:a/b.git"),
    ],
)
def test_the_remote_url_has_no_credentials(root, url, shown):
    assert Repository.around(root).remote_url() is None
    git(root, "remote", "add", "upstream", url)
    assert Repository.around(root).remote_url() == shown


def test_a_branch_that_the_user_has_checked_out_is_not_moved(root):
    repo, first = Repository.around(root), git(root, "rev-parse", "HEAD")
    git(root, "commit", "--allow-empty", "-m", "Second")
    for name in ("main", "scratch"):
        repo.set_branch(name, first)
    assert repo.resolve("scratch") == first != repo.resolve("main")
