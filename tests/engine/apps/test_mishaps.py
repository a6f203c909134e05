"""A fault of a run's repository or worktree never counts against a version."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from llmobs_tui.engine.api import resume_run
from llmobs_tui.engine.apps.git import Git, Repository
from llmobs_tui.engine.apps.scratch import Watch
from llmobs_tui.engine.core.errors import InputError, RunStopped
from llmobs_tui.engine.core.redaction import masking_variables, protect_named
from llmobs_tui.engine.store.folder import find_run
from tests.engine.apps.project import users_state
from tests.projects import (
    ADD_A_RULE,
    ROUTER,
    configure,
    decisions,
    proposer,
    router_project,
    run_here,
    tickets,
    view_of,
)
from tests.support import empty_run, git, make_repository, write_files

SMALL = {"max_iterations": 1, "concurrency": 1}
KEPT = [("baseline", "baseline"), ("kept", "within_noise")]
WIPE = "shutil.rmtree(os.getcwd())"
FULL = "raise OSError(28, os.strerror(28))"


def small_project(folder, **options):
    return router_project(folder, cases=tickets(20), **SMALL | options)


def once(flag, action):
    """A function `mishap` that does `action` the first time that it is called in any process."""
    return (
        "import os, shutil\n"
        "def mishap():\n"
        f"    if not os.path.exists({str(flag)!r}):\n"
        f"        open({str(flag)!r}, 'w').close()\n"
        f"        {action}\n"
    )


# Each reads its rules anew for every call.
STRICT_APP = """
def route(text):
    rules = [line.split() for line in open("rules.txt")]
    if len(rules) > 1:
        mishap()
    return next((team for word, team in map(str.split, open("rules.txt")) if word in text), "other")
"""
FORGIVING_APP = (
    STRICT_APP
    + """
def route(text, strict=route):
    try:
        return strict(text)
    except OSError:
        return "other"
"""
)


@pytest.mark.parametrize(
    ("file", "source", "action", "cause"),
    [
        ("router.py", STRICT_APP, WIPE, "was deleted"),
        ("router.py", STRICT_APP, "os.remove('rules.txt')", "rules.txt of the worktree"),
        ("router.py", FORGIVING_APP, WIPE, "was deleted"),
        ("router.py", STRICT_APP, FULL, "no room"),
        ("router.py", ROUTER + "if len(RULES) > 1:\n    mishap()\n", FULL, "no room"),
        ("propose.py", proposer("mishap()\n" + ADD_A_RULE), WIPE, "was deleted"),
        ("propose.py", proposer("mishap()\n" + ADD_A_RULE), FULL, "no room"),
    ],
    ids=["call", "one file", "silent", "full call", "full start", "proposer", "full proposer"],
)
def test_a_lost_or_full_worktree_stops_the_run(tmp_path, file, source, action, cause):
    files = {file: once(tmp_path / "happened", action) + source}
    app = {"callable": "router:route", "python": sys.executable, "retries": 0}
    stopped = run_here(small_project(tmp_path / "desk", files=files, app=app))
    assert stopped["status"] == "stopped" and cause in stopped["status_reason"]
    assert decisions(stopped) == KEPT[:1]

    result = resume_run(stopped["run_dir"])

    assert decisions(result) == KEPT
    assert [row["after_score"] for row in result["iteration_results"]] == [4 / 16, 7 / 16]
    evaluations = view_of(result).state.evaluations.values()
    assert not any(each.errors for evaluation in evaluations for each in evaluation.passes)


def test_a_folder_that_takes_no_more_is_found_out_whatever_the_error_says(tmp_path, monkeypatch):
    Watch(tmp_path, []).check_room("KeyError: 'rules'")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
    if not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    with pytest.raises(RunStopped, match="No space left on device"):
        Watch(tmp_path, []).check_room("KeyError: 'rules'")


def test_a_case_about_a_full_disk_stops_nothing(tmp_path):
    cases = tickets(20)
    cases[0]["input"] += " No space left on device"
    source = ROUTER + "def route(text, old=route):\n    assert 'space' not in text, text\n"
    files = {"router.py": source + "    return old(text)\n"}
    result = run_here(router_project(tmp_path, cases=cases, files=files, **SMALL))
    assert result["status"] == "completed"


def test_a_snapshot_baseline_outlives_garbage_collection(tmp_path):
    root = small_project(tmp_path, budget={"max_calls": 5})
    write_files(root, {"router.py": ROUTER + "# Not committed.\n"})
    stopped = run_here(root)
    assert (stopped["status"], stopped["iteration_results"]) == ("stopped", [])
    git(root, "gc", "-q", "--prune=now")
    configure(root, **SMALL)
    assert decisions(resume_run(stopped["run_dir"])) == KEPT


def test_another_clone_is_told_how_to_get_the_runs_commits(tmp_path):
    files = {"router.py": once(tmp_path / "happened", WIPE) + STRICT_APP}
    first = small_project(tmp_path / "first", files=files)
    stopped = run_here(first)
    assert stopped["status"] == "stopped" and view_of(stopped).state.trials[0].sha
    git(tmp_path, "clone", "-q", "--no-local", first, second := tmp_path / "second")
    shutil.copytree(first / ".auto_experiment", second / ".auto_experiment")
    folder = find_run(None, second)
    with pytest.raises(InputError, match="a clone leaves out") as refusal:
        Repository.of_run(view_of({"run_dir": folder.path}).state)

    git(second, "fetch", first, refusal.value.message.split()[-1].strip("'"))
    assert decisions(resume_run(folder.path)) == KEPT


def test_an_absolute_link_into_the_checkout_leads_to_each_versions_own_file(tmp_path):
    files = {
        "router.py": ROUTER.replace("rules.txt", "current.txt"),
        "propose.py": proposer(ADD_A_RULE.replace("rules.txt", "around/rules.txt")),
    }
    root = small_project(tmp_path / "desk", files=files)
    (root / "current.txt").symlink_to(root / "rules.txt")
    (root / "around").symlink_to("../desk")
    git(root, "add", "-A")
    git(root, "commit", "-m", "Link")
    before = users_state(root)
    result = run_here(root)
    assert users_state(root) == before
    assert decisions(result) == KEPT
    assert "around, current.txt" in view_of(result).state.notices["absolute_link"].message


def git_that_is_signalled(folder, monkeypatch, times):
    script = folder / "bin" / "git"
    steps = [f"[ -e {folder}/{n} ] || {{ : > {folder}/{n}; kill -TERM $$; }}" for n in range(times)]
    lines = ["#!/bin/sh", *steps, f'exec {shutil.which("git")} "$@"']
    write_files(folder, {"bin/git": "\n".join(lines)})
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent))


def test_git_is_started_again_when_a_signal_for_us_ends_it(tmp_path, monkeypatch):
    root = make_repository(tmp_path / "desk", {"a": ""})
    head = git(root, "rev-parse", "HEAD")
    git_that_is_signalled(tmp_path, monkeypatch, times=1)
    assert Git(root).text_or_none("rev-parse", "HEAD") == head


def test_git_that_is_ended_again_stops_the_run_with_the_signal(tmp_path, monkeypatch):
    git_that_is_signalled(tmp_path, monkeypatch, times=2)
    with pytest.raises(RunStopped, match="ended by signal 15"):
        Git(tmp_path).text_or_none("rev-parse", "HEAD")


def test_each_service_of_a_repository_finds_its_own_newest_run(tmp_path):
    names = ["a/experiment.toml", "a/src/app.py", "b/experiment.toml", "c/experiment.toml", "d/x"]
    root = make_repository(tmp_path, dict.fromkeys(names, ""))

    def run_of(service, hour):
        config = f"/srv/shop/{service}/experiment.toml"
        time = f"2026-01-05T{hour}:00:00.000Z"
        return empty_run(root, repo_root="/srv/shop", config_path=config, time=time)

    # Ids run against the times, as after a flight to the west.
    of_b, of_a, _ = run_of("b", 12), run_of("a", 11), run_of("a", 10)
    found = [find_run(None, root / folder) for folder in ("a", "a/src", "b", "d", ".")]
    assert found == [of_a, of_a, of_b, of_b, of_b]
    with pytest.raises(InputError, match=f"no runs of {root / 'c'}.*{of_b.path.name}"):
        find_run(None, root / "c")


def test_another_kind_is_found_by_its_id_or_when_asked_for(tmp_path):
    run, later = empty_run(tmp_path), empty_run(tmp_path, time="2026-02-01T09:00:00.000Z")
    (tmp_path / ".auto_experiment/evaluations").mkdir()
    moved = later.path.rename(tmp_path / ".auto_experiment/evaluations" / later.path.name)
    assert find_run(None, tmp_path) == run
    assert find_run(None, tmp_path, of_any_kind=True).path == moved
    assert find_run(moved.name, tmp_path).path == moved


def test_a_variable_that_names_a_field_masks_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTITION_KEY", "customer_id")
    cases = [{"input": {"customer_id": f"c{n}"}, "expected_output": f"c{n}"} for n in range(10)]
    files = {"router.py": "def route(order):\n    return order['customer_id']\n"}
    result = run_here(router_project(tmp_path, cases=cases, files=files, **SMALL))
    assert result["iteration_results"][0]["after_score"] == 1
    assert "redacted" not in Path(result["run_dir"], "data.jsonl").read_text()


def test_only_variables_that_may_hold_a_key_mask_and_each_is_named():
    harmless = {
        "DYNAMO_SORT_KEY": "order#2026",
        "ANSWER_KEY": "expected_output",
        "USER_KEY": "customerId",
        "EOS_TOKEN": "<|endoftext|>",
        "PASSWORD_FIELD": "user_password",
        "COOKIE_DOMAIN": "example.com",
    }
    keys = {
        "DB_PASSWORD": "correct_horse_battery",
        "SECRET_KEY": "my_dev_secret",
        "STRIPE_KEY": "rk_test_4eC39HqLyjWDarjt",
        "SHOP_TOKEN": 'Bearer with"quote',
    }
    env = harmless | keys
    protect_named(env | {"OTHER_API_KEY": "stands-in-no-case"})
    assert masking_variables(json.dumps(list(env.values())), env) == sorted(keys)
    assert masking_variables("my_dev_secret", env) == ["SECRET_KEY"]
