import os
import shutil
from contextlib import contextmanager

import pytest

from llmobs_tui.engine.apps.git import Repository
from llmobs_tui.engine.apps.worktree import NothingChanged, OutOfScope, Worktree
from llmobs_tui.engine.core.redaction import protect
from tests.engine.apps.project import CASES, experiment_in, files_under, users_state
from tests.support import git, make_repository, write_files

FILES = {
    "app.py": "run = str\n",
    "checks.py": "score = max\n",
    "prompts/system.md": "Be brief.\n",
    "prompts/old.md": "Old.\n",
    "cases.csv": CASES,
    "experiment.toml": "",
    ".gitignore": "index/\n*.log\n",
}


@pytest.fixture
def root(tmp_path):
    return make_repository(tmp_path / "my désk", FILES)


@contextmanager
def checked_out(folder, scope=("prompts/",), **settings):
    repo = Repository.around(folder)
    experiment = experiment_in(folder, files_to_optimize=list(scope), **settings)
    with Worktree.open(repo, experiment, "run-1") as worktree:
        worktree.check_out(repo.head())
        yield worktree, repo.head()


def changes(root, a, b):
    return git(root, "diff", "--name-status", "--no-renames", a, b).replace("\t", " ").splitlines()


def test_a_change_becomes_one_commit_and_the_user_sees_nothing_of_it(root):
    write_files(root, {"app.py": "staged"})
    git(root, "add", "app.py")
    before = users_state(root)
    with checked_out(root) as (worktree, head):
        assert not worktree.root.is_relative_to(root)
        write_files(
            worktree.folder, {"prompts/system.md": "New.", "prompts/a b.md": "", "notes": ""}
        )
        (worktree.folder / "prompts/old.md").unlink()
        commit = worktree.commit(head, "Reword")
    assert changes(root, head, commit.sha) == [
        "A prompts/a b.md",
        "D prompts/old.md",
        "M prompts/system.md",
    ]
    assert (len(commit.files), commit.dropped) == (3, ["notes"])
    assert users_state(root) == before and not worktree.root.exists()


def test_hooks_signing_and_inherited_variables_play_no_part(root, tmp_path, monkeypatch):
    for hook in ("pre-commit", "post-checkout", "reference-transaction", "post-index-change"):
        write_files(root, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch {tmp_path}/ran; exit 1"})
    for key, value in {"commit.gpgsign": "true", "user.useConfigOnly": "true"}.items():
        git(root, "config", key, value)
    for hook in (root / ".git/hooks").iterdir():
        hook.chmod(0o755)
    before = users_state(root)
    with monkeypatch.context() as inherited:
        inherited.setenv("GIT_DIR", str(tmp_path / "elsewhere"))
        inherited.setenv("GIT_INDEX_FILE", str(root / ".git/index"))
        with checked_out(root) as (worktree, head):
            write_files(worktree.folder, {"prompts/system.md": "New."})
            sha = worktree.commit(head, "Reword").sha
            Repository.around(root).keep_reachable("run-1", 1, sha)
    assert git(root, "rev-parse", "refs/auto-experiment/run-1/1") == sha
    assert users_state(root) == before and not (tmp_path / "ran").exists()


def test_no_case_is_among_the_files_and_no_diff_shows_that(root):
    hidden = {"gold/a.json": CASES, ".auto_experiment/data.jsonl": CASES}
    write_files(root, hidden | {"index/vectors": "1", "index/deep/raw.csv": CASES})
    (root / "shortcut.csv").symlink_to(root / "cases.csv")
    git(root, "add", "-A")
    git(root, "commit", "-m", "More")
    settings = {"data": {"hide": ["gold", "index/*/*.csv"]}, "app": {"link": ["index"]}}
    with checked_out(root, ["."], **settings) as (worktree, head):
        for _ in range(2):
            texts = files_under(worktree.root).values()
            assert b"1" in texts and CASES.encode() not in texts
            worktree.start_history()
            assert "parcel" not in git(worktree.root, "log", "--all", "--reflog", "-p")
            assert git(worktree.root, "status", "--porcelain") == ""
            write_files(worktree.folder, {"cases.csv": "forged", "app.py": f"# {head}"})
            commit = worktree.commit(head, "Edit")
            assert changes(root, head, commit.sha) == ["M app.py"]
            worktree.check_out(head := commit.sha)


def test_check_out_leaves_exactly_the_commit_and_the_links(root):
    write_files(root, {"index/vectors": "1"})
    with checked_out(root, app={"link": ["index/"]}) as (worktree, head):
        clean = files_under(worktree.root)
        assert clean["index/vectors"] == b"1"
        write_files(worktree.folder, {"prompts/new.md": "", "prompts/system.md": "Be terse.\n"})
        commit = worktree.commit(head, "Add")
        assert commit.dropped == []
        worktree.check_out(commit.sha)
        write_files(worktree.folder, {"build.log": "", "dist/out.js": "", "app.py": "run = int\n"})
        git(worktree.root, "init", "-q", "nested")
        write_files(worktree.folder, {"index/vectors": "2", "index/more/cache": ""})
        shutil.rmtree(worktree.root / "prompts")
        (worktree.root / "prompts").symlink_to(root / "index")
        worktree.check_out(head)
        assert files_under(worktree.root) == clean
    assert files_under(root / "index") == {"vectors": b"1"}


def test_the_proposers_own_commits_are_its_edit(root):
    with checked_out(root) as (worktree, head):
        worktree.start_history()
        git(worktree.root, "switch", "-c", "idea")
        write_files(worktree.folder, {"prompts/system.md": "One."})
        git(worktree.root, "commit", "-am", "One")
        write_files(worktree.folder, {"prompts/old.md": "Two."})
        commit = worktree.commit(head, "Both")
        worktree.check_out(commit.sha)
    assert changes(root, head, commit.sha) == ["M prompts/old.md", "M prompts/system.md"]
    assert git(root, "rev-parse", f"{commit.sha}^") == head
    assert git(root, "branch") == "* main"


@pytest.mark.parametrize(
    ("scope", "file"),
    [
        ("prompts", "app.py"),
        ("*", "checks.py"),
        ("**/*", "experiment.toml"),
        ("*.md", "prompts/old.md"),
    ],
)
def test_an_edit_outside_the_scope_rejects_the_whole_change(root, scope, file):
    settings = {"scorer": {"callable": "checks:score"}}
    with checked_out(root, [scope, "prompts/system.md"], **settings) as (worktree, head):
        assert file not in worktree.files_in_scope()
        worktree.start_history()
        git(worktree.root, "update-index", "--assume-unchanged", file)
        write_files(worktree.folder, {file: "changed", "prompts/system.md": "New."})
        with pytest.raises(OutOfScope, match=file):
            worktree.commit(head, "Edit")


def test_a_file_that_holds_both_app_and_scorer_stays_editable(root):
    with checked_out(root, ["*.py"], scorer={"callable": "app:score"}) as (worktree, _):
        assert worktree.files_in_scope() == ["app.py", "checks.py"]


def test_symbolic_links_are_no_way_out(root):
    (root / "prompts/shared.md").symlink_to("../app.py")
    git(root, "add", "-A")
    git(root, "commit", "-m", "Link")
    with checked_out(root) as (worktree, head):
        assert worktree.files_in_scope() == ["prompts/old.md", "prompts/system.md"]
        (worktree.folder / "prompts/cases.md").symlink_to(root / "cases.csv")
        with pytest.raises(NothingChanged, match=r"dropped: prompts/cases\.md"):
            worktree.commit(head, "Link the data")
        (worktree.folder / "prompts/cases.md").replace(worktree.folder / "prompts/old.md")
        with pytest.raises(OutOfScope, match=r"prompts/old\.md"):
            worktree.commit(head, "Link the data")


def test_no_commit_holds_a_key(root):
    protect("hunter2-hunter2")
    with checked_out(root) as (worktree, head):
        write_files(worktree.folder, {"prompts/system.md": "Use hunter2-hunter2."})
        with pytest.raises(OutOfScope, match="writes a key into prompts/system"):
            worktree.commit(head, "Edit")
        write_files(worktree.folder, {"prompts/system.md": "Fine.", "prompts/.env": "A=1"})
        commit = worktree.commit(head, "Tried hunter2-hunter2 \x1b[2J\x9b")
    assert commit.dropped == ["prompts/.env"]
    assert git(root, "log", "-1", "--format=%B", commit.sha) == r"Tried [redacted] \x1b[2J\x9b"


def test_paths_are_relative_to_a_config_in_a_subfolder(root):
    (root / "evals").mkdir()
    settings = {"local_dataset_path": "../cases.csv"}
    with checked_out(root / "evals", ["../prompts/s[xy]*.md"], **settings) as (worktree, head):
        assert worktree.files_in_scope() == ["../prompts/system.md"]
        assert not (worktree.root / "cases.csv").exists()
        write_files(worktree.folder, {"../prompts/system.md": "New."})
        assert worktree.commit(head, "Edit").files == ["../prompts/system.md"]


def test_a_submodule_stays_in_every_commit(root, tmp_path):
    library = make_repository(tmp_path / "library", {"words.txt": "a"})
    git(root, "-c", "protocol.file.allow=always", "submodule", "add", str(library), "vendor")
    git(root, "commit", "-m", "Vendor")
    with checked_out(root, ["."]) as (worktree, head):
        write_files(worktree.folder, {"app.py": ""})
        commit = worktree.commit(head, "Edit")
        worktree.check_out(commit.sha)
        assert (worktree.root / "vendor/words.txt").read_text() == "a"
    assert changes(root, head, commit.sha) == ["M app.py"] and commit.dropped == []
    assert (root / "vendor/words.txt").exists()


def test_the_users_own_worktree_and_sparse_checkout_are_fine(root, tmp_path):
    git(root, "worktree", "add", str(side := tmp_path / "side"))
    git(side, "sparse-checkout", "set", "--sparse-index", "nothing")
    with checked_out(side) as (worktree, head):
        write_files(worktree.folder, {"prompts/system.md": "New."})
        assert (worktree.root / "prompts/old.md").exists()
        assert changes(root, head, worktree.commit(head, "Edit").sha) == ["M prompts/system.md"]
    assert len(git(root, "worktree", "list").splitlines()) == 2


def test_committed_line_ends_that_break_gitattributes_are_no_edit(root):
    write_files(root, {"legacy.txt": "a\r\nb\r\n"})
    git(root, "add", "-A")
    write_files(root, {".gitattributes": "*.txt text eol=lf"})
    git(root, "add", ".gitattributes")
    git(root, "commit", "-m", "Normalise from now on")
    with checked_out(root) as (worktree, head):
        os.utime(worktree.root / "legacy.txt", (1, 1))
        write_files(worktree.folder, {"prompts/system.md": "New."})
        assert worktree.commit(head, "Edit").files == ["prompts/system.md"]


def test_cases_stay_out_of_versions_in_which_they_differ(root):
    first = git(root, "rev-parse", "HEAD")
    versions = [first]
    for files in ({"cases.csv": CASES * 2}, {"gold/a.json": CASES}):
        write_files(root, files)
        git(root, "add", "-A")
        git(root, "commit", "-m", "More cases")
        versions.append(git(root, "rev-parse", "HEAD"))
    with checked_out(root, data={"hide": ["gold"]}) as (worktree, _):
        for sha in (*versions, first):
            worktree.check_out(sha)
            assert not {"cases.csv", "gold/a.json"} & files_under(worktree.root).keys()
            write_files(worktree.folder, {"prompts/system.md": "New."})
            assert changes(root, sha, worktree.commit(sha, "Edit").sha) == ["M prompts/system.md"]


def test_links_inside_a_linked_folder_lead_to_the_versions_own_files(root, tmp_path):
    write_files(root, {"index/tool/main.js": "", "build.log": "old"})
    write_files(tmp_path, {"disk/big": "old", "blob": "old"})
    links = {
        "blob": tmp_path / "blob",
        "bin": "tool/main.js",
        "package": "../prompts",
        "log": root / "build.log",
    }
    for name, target in (
        links | {"data": "../cases.csv", "up": tmp_path, "git": "../.git"}
    ).items():
        (root / "index" / name).symlink_to(target)
    (root / "disk.log").symlink_to(tmp_path / "disk")
    before = users_state(root)
    with checked_out(root, app={"link": ["index", "disk.log"]}) as (worktree, head):
        written = ["index/bin", "index/package/old.md", "index/log", "disk.log/big", "index/blob"]
        untouched = (worktree.root / "index/tool/main.js").stat().st_ctime_ns
        worktree.check_out(head)
        assert (worktree.root / "index/bin").stat().st_ctime_ns == untouched
        write_files(worktree.root, dict.fromkeys(written, "new"))
        assert all(
            each.resolve().is_relative_to(worktree.root) for each in worktree.root.rglob("*")
        )
        assert not (worktree.root / "index/data").exists()
        worktree.check_out(head)
        assert "new" not in [(worktree.root / name).read_text() for name in written]
    assert users_state(root) == before and (tmp_path / "disk/big").read_text() == "old"


def test_no_variable_leads_a_proposer_to_the_checkout(root, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    env = {"TOP": f"{tmp_path}/alias", "PATH": f"{root}/.venv/bin:/bin", "OLDPWD": str(tmp_path)}
    env |= {"DB": f"sqlite:///{root}/a.db", "DATA": str(tmp_path / "all.csv"), "NEXT": f"{root}2"}
    with checked_out(root, local_dataset_path="../all.csv") as (worktree, head):
        own = worktree.root
        moved = {"TOP": str(own), "DATA": "", "NEXT": env["NEXT"]}
        assert worktree.environment(env) == moved | {"PATH": env["PATH"], "DB": env["DB"]}
        worktree.check_out(head, for_proposer=True)
        moved |= {"PATH": f"{own}/.venv/bin:/bin", "DB": f"sqlite:///{own}/a.db"}
        assert worktree.environment(env) == moved
