"""A real worktree, meter and journal around an app."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from textwrap import dedent

import psutil

from llmobs_tui.engine.apps.git import Repository
from llmobs_tui.engine.apps.process import Site
from llmobs_tui.engine.apps.start import check_app, start_app
from llmobs_tui.engine.apps.worktree import Worktree
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.store.journal import Journal
from llmobs_tui.engine.store.state import RunState
from tests.engine.apps.project import experiment_in
from tests.support import empty_run, make_repository, write_files


@dataclass
class Outcome:
    answers: list
    state: RunState

    @property
    def outputs(self):
        return [answer.output for answer in self.answers]

    @property
    def errors(self):
        return {index: answer.error for index, answer in enumerate(self.answers) if answer.error}


def project(tmp_path, source, **files):
    return make_repository(tmp_path / "my project", {"app.py": dedent(source)} | files)


@asynccontextmanager
async def running(root, *, candidate=None, **settings):
    """The app and the run's state. `candidate` holds files to change before it starts."""
    experiment, repo = experiment_in(root, **settings), Repository.around(root)
    check_app(experiment)
    with Journal.open(empty_run(root)) as journal, Worktree.open(repo, experiment, "1") as worktree:
        worktree.check_out(repo.head())
        if candidate:
            write_files(worktree.folder, candidate)
            worktree.check_out(worktree.commit(repo.head(), "Change").sha)
        meter = Meter(journal, experiment.config.budget)
        async with start_app(experiment, Site.of(worktree, experiment), meter, None) as app:
            yield app, journal.state


def ask(root, inputs, *, in_turn=False, **settings):
    async def run():
        async with running(root, **settings) as (app, state):
            if in_turn:
                return Outcome([await app.answer(each) for each in inputs], state)
            return Outcome(await asyncio.gather(*map(app.answer, inputs)), state)

    return asyncio.run(run())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
