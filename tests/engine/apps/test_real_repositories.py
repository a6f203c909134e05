"""Repositories as people keep them, through whole runs."""

import json
import sys

import pytest

from tests.engine.apps.project import users_state
from tests.engine.apps.test_candidate_runs import install, own_environment
from tests.projects import (
    ADD_A_RULE,
    ROUTER,
    configure,
    decisions,
    proposer,
    router_project,
    run_here,
    run_project,
    tickets,
    view_of,
)
from tests.support import cli, git, make_repository, write_files

KEY = "not-a-real-key-0123456789"
APP = {"callable": "router:route", "python": sys.executable}


def small_project(folder, **options):
    return router_project(folder, cases=tickets(40), **options)


def gains(root, *arguments, cwd=None):
    """Runs one iteration, and checks that the candidate was scored and the user left alone."""
    before = users_state(root)
    result = run_project(cwd, *arguments) if cwd else run_here(root)
    assert users_state(root) == before
    assert [decision for decision, _ in decisions(result)] == ["baseline", "kept"]
    assert result["final_result"]["held_out"]["delta"] > 0
    return result


def notices(result):
    return {key: notice.message for key, notice in view_of(result).state.notices.items()}


def test_uncommitted_edits_are_the_baseline_and_apply_goes_on_top_of_them(tmp_path):
    root = small_project(tmp_path / "désk with spaces", max_iterations=1)
    write_files(root, {"rules.txt": "invoice billing\nparcel shipping\n", "helper.py": ""})
    git(root, "add", "rules.txt")
    write_files(root, {"router.py": "import helper\n" + ROUTER})
    result = gains(root)
    assert ": router.py, rules.txt" in notices(result)["snapshot"]
    assert "helper.py" not in git(root, "ls-tree", result["branch"])
    cli("apply", cwd=root)
    rules = (root / "rules.txt").read_text().splitlines()
    assert rules[:2] == ["invoice billing", "parcel shipping"] and len(rules) == 3


def test_hooks_signing_and_no_identity(tmp_path):
    root = small_project(tmp_path / "desk", max_iterations=1)
    for hook in ("pre-commit", "commit-msg", "post-checkout", "reference-transaction"):
        write_files(root, {f".husky/{hook}": f"#!/bin/sh\ntouch {tmp_path}/ran; exit 1"})
        (root / ".husky" / hook).chmod(0o755)
    settings = {"core.hooksPath": root / ".husky", "commit.gpgsign": "true", "gpg.program": "false"}
    for key, value in (settings | {"user.useConfigOnly": "true"}).items():
        git(root, "config", key, str(value))
    gains(root)
    assert not (tmp_path / "ran").exists()


def test_an_editable_src_layout_in_its_own_environment_with_the_config_in_a_subfolder(tmp_path):
    flat = small_project(tmp_path / "flat")
    router = ROUTER.replace('Path("rules.txt")', 'Path(__file__).with_name("rules.txt")')
    files = {
        ".gitignore": ".venv/\n",
        "pyproject.toml": "",
        "src/desk/__init__.py": "import only_in_the_project",
        "src/desk/router.py": router,
        "src/desk/rules.txt": "invoice billing\n",
        "evals/propose.py": proposer(ADD_A_RULE.replace("rules.txt", "../src/desk/rules.txt")),
        "evals/cases.jsonl": (flat / "cases.jsonl").read_text(),
    }
    root = make_repository(tmp_path / "desk", files)
    site = own_environment(root)
    install("path", root / "src/desk", site)
    (site / "only_in_the_project.py").touch()
    configure(
        root / "evals",
        files_to_optimize=["../src"],
        max_iterations=1,
        app={"callable": "desk.router:route"},
        proposer={"command": ["python", "propose.py"]},
    )
    gains(root, "desk/evals/experiment.toml", cwd=tmp_path)


def test_an_ignored_env_file_an_ignored_index_and_a_build_step(tmp_path):
    needs = "import os\nopen('index/vectors').close(), os.environ['DESK_API_KEY']\n"
    files = {
        ".gitignore": ".env\nindex/\n",
        "router.py": needs + ROUTER.replace("rules.txt", "built.txt"),
    }
    root = small_project(tmp_path / "desk", files=files)
    write_files(root, {".env": f"DESK_API_KEY={KEY}", "index/vectors": "0" * 5_000_000})

    failed = run_project(root, expect=1)
    assert view_of(failed).state.calls == 0
    assert "[app] link" in view_of(failed).state.status_reason

    app = APP | {"link": ["index/"], "setup": ["cp", "rules.txt", "built.txt"]}
    configure(root, app=app, env_file=".env", max_iterations=1, files_to_optimize=["."])
    result = gains(root)
    assert (
        git(root, "diff", "--name-only", "HEAD", result["final_result"]["best_sha"]) == "rules.txt"
    )
    assert KEY not in git(root, "log", "--all", "-p")


@pytest.mark.parametrize("initialised", [False, True])
def test_a_folder_without_a_commit_is_told_what_to_run(tmp_path, initialised):
    root = small_project(tmp_path / "desk")
    (root / ".git").rename(tmp_path / "gone")
    if initialised:
        git(root, "init")
    assert "git add -A && git commit" in cli("run", cwd=root, expect=2).stderr
    assert not (root / ".auto_experiment").exists()


def test_a_proposer_that_searches_its_files_finds_no_test_case(tmp_path):
    search = f"""
found = [open(os.path.join(at, name), errors="replace").read()
         for at, _, names in os.walk(".", followlinks=True) for name in names]
json.dump([found, briefing, dict(os.environ)], open({str(tmp_path / "seen")!r}, "w"))
"""
    root = small_project(
        tmp_path / "desk",
        files={"propose.py": proposer(search + ADD_A_RULE), "raw/all.json": json.dumps(tickets())},
        files_to_optimize=["**/*"],
        max_iterations=1,
    )
    result = gains(root)
    seen, view = (tmp_path / "seen").read_text(), view_of(result)
    assert any(case.input in seen for case in view.cases("val").values())
    assert not any(case.input in seen for case in view.cases("test").values())
    assert str(root) not in seen and "raw/all.json" in notices(result)["hidden"]
    assert not list(root.glob(".git/llmobs-tui/worktrees/*"))
