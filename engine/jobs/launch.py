"""Driving a run in a child process, so that a screen stays quick and only ever reads the log."""

import subprocess
import sys

from llmobs_tui.engine.store.folder import RunFolder

_ERROR_FILE = "driver.log"


def launch_driver(
    folder: RunFolder, *, finish: bool = False, census_only: bool = False
) -> "subprocess.Popen[bytes]":
    """`census_only` serves the waiting describe and regroup requests, and takes no other step."""
    mode = "census" if census_only else "finish" if finish else "run"
    with (folder.path / _ERROR_FILE).open("wb") as errors:
        return subprocess.Popen(
            # -P keeps modules in the user's folder from standing in for ours.
            [sys.executable, "-P", "-m", "llmobs_tui.engine.jobs.child", str(folder.path), mode],
            stdin=subprocess.DEVNULL,
            stdout=errors,
            stderr=errors,
        )


def launch_failure(folder: RunFolder) -> str:
    """Why the last child exited with an error."""
    lines = (folder.path / _ERROR_FILE).read_text(errors="replace").strip().splitlines()
    return "\n".join(lines[-12:]) or "The process that drove the run was killed."
