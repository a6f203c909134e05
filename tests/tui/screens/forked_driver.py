"""A screen's driver, forked from a process that has done the imports, which take a second."""

import multiprocessing.forkserver
import os

import pytest

import tests.forked  # noqa: F401 (it tells the fork server what to import)
from llmobs_tui.engine.jobs import session


class ForkedDriver:
    """What a session uses of `Popen`."""

    def __init__(self, folder, mode):
        arguments = (str(folder.path), mode, os.getcwd(), dict(os.environ))
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_drive, args=arguments
        )
        self._process.start()
        self.terminate, self.kill = self._process.terminate, self._process.kill
        self.wait = self._process.join

    def poll(self):
        return self._process.exitcode


def _drive(path, mode, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(f"{path}/driver.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    session.driver_main(path, mode)


@pytest.fixture
def forked_driver(monkeypatch):
    multiprocessing.forkserver.ensure_running()  # it cannot start once an app holds stderr
    monkeypatch.setattr(session, "start_driver", ForkedDriver)
