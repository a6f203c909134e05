import os
import signal
import subprocess
import sys

from llmobs_tui.engine.apps.git import Repository
from llmobs_tui.engine.apps.worktree import Worktree
from tests.engine.apps.project import experiment_in
from tests.engine.apps.rig import is_gone, project
from tests.support import REPOSITORY, git, wait_until

ENGINE = """
import signal, sys, pathlib
from tests.engine.apps.rig import ask
signal.signal(signal.SIGINT, lambda *_: None)
outcome = ask(pathlib.Path(sys.argv[1]), [sys.argv[2]], app={"retries": 0})
print(outcome.outputs, outcome.state.calls)
"""


def start_engine(root, note):
    command = [sys.executable, "-c", ENGINE, root, note]
    engine = subprocess.Popen(
        command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    wait_until(lambda: note.exists() and note.read_text())
    return engine


def test_kill_9_takes_stuck_workers_and_their_children_and_the_next_run_clears_up(tmp_path):
    source = """
        import ctypes, os, pathlib, subprocess
        def run(note):
            child = subprocess.Popen(["sleep", "600"])
            pathlib.Path(note).write_text(f"{os.getpid()}|{child.pid}|{os.getcwd()}")
            ctypes.PyDLL(None).sleep(600)
    """
    root, note = project(tmp_path, source), tmp_path / "note"
    with start_engine(root, note) as engine:
        engine.kill()
    worker, child, folder = note.read_text().split("|")
    wait_until(lambda: is_gone(int(worker)) and is_gone(int(child)))
    assert os.path.exists(folder)
    with Worktree.open(Repository.around(root), experiment_in(root), "another run"):
        assert not os.path.exists(folder)
    assert len(git(root, "worktree", "list").splitlines()) == 1


def test_ctrl_c_does_not_reach_a_call_in_flight(tmp_path):
    source = """
        import os, pathlib, time
        def run(note):
            pathlib.Path(note).write_text("in flight")
            while os.path.exists(note): time.sleep(0.02)
            return "finished"
    """
    root, note = project(tmp_path, source), tmp_path / "note"
    with start_engine(root, note) as engine:
        os.killpg(engine.pid, signal.SIGINT)
        note.unlink()
        assert engine.communicate(timeout=30)[0] == "['finished'] 1\n"
