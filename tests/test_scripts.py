"""How the scripts make their environment, with stand-ins for Python that install nothing."""

import shutil
import subprocess

import pytest

from tests.support import REPOSITORY, write_files

# Its environments hold a copy of itself.
PYTHON = """#!/bin/sh
case "$1 $2" in
  -c*) exit {too_old} ;;
  "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  "-m pip") exit {pip_fails} ;;
  *) exit 9 ;;
esac
"""
OLD, FIT = PYTHON.format(too_old=1, pip_fails=1), PYTHON.format(too_old=0, pip_fails=0)


def set_up(folder, programs):
    write_files(folder, {"pyproject.toml": ""} | programs)
    shutil.copytree(REPOSITORY / "scripts", folder / "scripts")
    for name in programs:
        (folder / name).chmod(0o755)
    for tool in ("dirname", "cmp", "cp", "rm", "mkdir"):
        (folder / "bin" / tool).symlink_to(shutil.which(tool))
    command = [shutil.which("bash"), "-euc", "extras=dev; source scripts/environment.sh"]
    env = {"PATH": str(folder / "bin")}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_an_old_python_is_passed_over_and_its_environment_replaced(tmp_path):
    done = set_up(tmp_path, {"bin/python3": OLD, "bin/python3.12": FIT, ".venv/bin/python": OLD})
    assert done.returncode == 0, done.stderr
    assert (tmp_path / ".venv/bin/python").read_text() == FIT


@pytest.mark.parametrize("python", [OLD, PYTHON.format(too_old=0, pip_fails=1)], ids=["old", "pip"])
def test_a_failed_set_up_leaves_no_environment(tmp_path, python):
    done = set_up(tmp_path, {"bin/python3": python})
    assert done.returncode == 1 and not (tmp_path / ".venv").exists()
    assert ("needs Python 3.11 or later" in done.stderr) == (python == OLD)
