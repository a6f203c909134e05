"""Running the real command and real git, for any test."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from llmobs_tui.engine.store.events import RunCreated
from llmobs_tui.engine.store.folder import new_folder
from llmobs_tui.engine.store.journal import begin_log, write_cases
from tests.forked import run_forked

REPOSITORY = Path(__file__).parent.parent
BANKING77 = REPOSITORY.parent / "shared" / "data" / "banking77"
COMMAND = [sys.executable, "-m", "llmobs_tui.tui.cli"]

needs_banking77 = pytest.mark.skipif(
    not BANKING77.is_dir(), reason="the BANKING77 data is not beside this checkout"
)


def cli(*arguments, cwd, env=None, expect=0, timeout=180, fresh=False):
    """Run `llmobs-tui`, and check its exit status and that it showed no traceback.

    `fresh` starts a new interpreter, for what depends on how Python itself starts or ends.
    """
    arguments, env = list(map(str, arguments)), os.environ | (env or {})
    if fresh:
        done = subprocess.run(
            [*COMMAND, *arguments],
            cwd=cwd,
            env=env,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            timeout=timeout,
        )
    else:
        done = run_forked(arguments, os.path.abspath(cwd), env, timeout)
    assert "Traceback (most recent call last)" not in done.stderr, done.stderr
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.004)


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    done = subprocess.run(
        ["git", *identity, *arguments], cwd=folder, capture_output=True, text=True, check=True
    )
    return done.stdout.strip()


def write_files(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def make_repository(folder, files):
    write_files(folder, files)
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "-m", "Start")
    return Path(folder)


def add_version_1_review(inbox, **review):
    """Agreement with a judge's score, as version 1 stored it."""
    tables = json.loads(inbox.path.read_text()) if inbox.path.exists() else {}
    rows = tables.setdefault("reviews", {})
    rows[str(len(rows) + 1)] = review | {"number": len(rows) + 1, "time": "2026-01-05T09:00:00Z"}
    inbox.path.write_text(json.dumps(tables))


def empty_run(parent, cases=(), **created):
    """A run folder with validation cases and no results, for `Journal.open`."""
    folder = new_folder(parent)
    write_cases(folder, "val", cases)
    fields = {"time": "2026-01-05T09:00:00.000Z", "name": "desk", "val_count": len(cases)}
    begin_log(folder, RunCreated(id=folder.path.name, **fields | created))
    return folder
