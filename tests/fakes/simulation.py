"""The real search, log, meter, scorer, census step and statistics, around a simulated app.

Only git and the worker processes are left out, so that thousands of runs fit into minutes.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from llmobs_tui.engine.apps.app import AppResult, AppUnusable
from llmobs_tui.engine.core.case import Case, Score
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.evaluation import evaluate
from llmobs_tui.engine.evaluation.scorers.build import Scorer, build_scorer
from llmobs_tui.engine.jobs.assembly import open_census
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.models.chat import ChatRequest, Usage
from llmobs_tui.engine.models.meter import Meter
from llmobs_tui.engine.reports.audit.log import check_log
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.loop import search
from llmobs_tui.engine.search.proposers.proposal import Briefing, ProposalFailed
from llmobs_tui.engine.store.events import ChangeProposed, RunCreated
from llmobs_tui.engine.store.folder import RunFolder, new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.settings import dump_config
from llmobs_tui.engine.store.state import RunState
from llmobs_tui.engine.store.view import RunView

_ROOT = "v0"

# A version is the names of its changes, in order.
Changes = tuple[str, ...]


class Simulation:
    """Stands in for git and the workers. A subclass says how the app answers and is changed."""

    meter: Meter
    state: RunState

    def answer(self, changes: Changes, case_input: Json) -> AppResult:
        raise NotImplementedError

    async def propose(self, changes: Changes, briefing: Briefing) -> str:
        """The new change's name, with no slash in it."""
        raise NotImplementedError

    async def ask(self, request: ChatRequest) -> str:
        """As the simulator's model, with [conversation]."""
        raise NotImplementedError

    def text_of(self, change: str) -> str:
        """What it adds to the files."""
        return change

    def conflict(self, change: str, other: str) -> bool:
        """Whether it cannot be moved once the other has come or gone beneath it."""
        return False

    async def app(self, sha: str) -> "_App":
        return _App(self, changes_in(sha))

    async def change(self, parent: str, brief: Callable[[list[str]], Briefing]) -> ChangeProposed:
        briefing = brief([])
        name = await self.propose(changes_in(parent), briefing)
        sha = f"{parent}/{name}"
        return ChangeProposed(
            iteration=briefing.iteration,
            sha=sha,
            summary=name,
            author="a simulation",
            diff=self.diff(parent, sha),
        )

    def replay(self, sha: str, onto: str) -> str | None:
        *below, change = changes_in(sha)
        others = set(below).symmetric_difference(changes_in(onto))
        return None if any(self.conflict(change, each) for each in others) else f"{onto}/{change}"

    def diff(self, before: str, after: str) -> str:
        added = changes_in(after)[len(changes_in(before)) :]
        return "".join(f"+{line}\n" for each in added for line in self.text_of(each).split("\n"))

    def mark_best(self, sha: str) -> bool:
        return True


def changes_in(sha: str) -> Changes:
    return tuple(sha.split("/")[1:])


@dataclass(frozen=True)
class _App:
    simulation: Simulation
    changes: Changes

    async def answer(self, case_input: Json, session: object = None) -> AppResult:
        await self.simulation.meter.enter("app")
        result = self.simulation.answer(self.changes, case_input)
        usage = None if result.cost_usd is None else Usage(usd=result.cost_usd)
        self.simulation.meter.leave("app", usage)
        return result


def begin_run(
    parent: Path, val: Sequence[Case], test: Sequence[Case], **settings: Json
) -> RunFolder:
    """`settings` are keys of experiment.toml."""
    config = Config.model_validate(
        {
            "goal": "Answer correctly.",
            "evaluators": "1 if right, else 0.",
            "files_to_optimize": ["app"],
            "concurrency": 1,
            "app": {"callable": "simulated:app"},
            "census": {"max_described": 0},
        }
        | settings
    )
    folder = new_folder(parent)
    write_cases(folder, "val", val)
    write_cases(folder, "test", test)
    created = RunCreated(
        id="simulated",
        time="",
        name="",
        start_sha=_ROOT,
        config=dump_config(config),
        maximize=config.direction == "maximize",
        pass_at=config.scorer.pass_at,
        val_count=len(val),
        test_count=len(test),
        test_units=len(test),
    )
    begin_log(folder, created)
    return folder


def finish_run(
    folder: RunFolder,
    simulation: Simulation,
    scorer: Scorer | None = None,
    *,
    after_stop: bool = False,
) -> RunState:
    """From wherever its log ends. Raises what would stop or fail a real run."""
    # Nothing is gained by really waiting for a simulated service, or for the disk.
    with (
        patch.object(evaluate, "backoff", lambda failures: 0),
        patch("os.fsync", lambda file: None),
        Journal.open(folder) as journal,
    ):
        asyncio.run(_run(journal, simulation, scorer, after_stop))
    return journal.state


async def _run(
    journal: Journal, simulation: Simulation, scorer: Scorer | None, after_stop: bool
) -> None:
    config = Config.model_validate(journal.state.config)
    driver = Driver(journal, config.budget)
    simulation.meter, simulation.state = driver.meter, journal.state
    async with open_census(Experiment(journal.view.path, config, {}), driver) as (census, _):
        run = Context(
            config=config,
            journal=journal,
            meter=driver.meter,
            app_of=lambda version: simulation.app(version.sha),
            scorer=scorer or build_scorer(config.scorer, config.evaluators, None),
            metric_scorers={},
            retries_errors=after_stop,
            simulator=lambda: simulation,
            versions=simulation,
            census=census,
        )
        await search(run, after_step=lambda: None)


KINDS = 10


def text(number):
    return f"question number {number} about kind {number % KINDS} today"


class Scripted(Simulation):
    """Cases are of ten kinds, and the app begins by knowing kinds 0 to 4.

    A change is words: +5 learns a kind, -0 forgets one, !0 crashes on one, #7 fixes that one case,
    $3 triples the cost of a call, `table` looks up every failure, and `dead` does not start.
    """

    def __init__(self, *script, conflicts=(), right="right", wrong="wrong", cost=None):
        self.script, self.conflicts = script, conflicts
        self.outputs, self.cost = {True: right, False: wrong}, cost
        self.briefings, self.table = [], []

    async def app(self, sha):
        if "dead" in changes_in(sha):
            raise AppUnusable("SyntaxError")
        return await super().app(sha)

    def answer(self, changes, case_input):
        number = int(case_input.split()[2])
        kind, cost = number % KINDS, self.cost
        is_right = kind < 5
        for word in " ".join(changes).split():
            if word == f"!{kind}":
                return AppResult(error="It crashed.")
            if word in (f"+{kind}", f"#{number}") or (word == "table" and case_input in self.table):
                is_right = True
            elif word == f"-{kind}":
                is_right = False
            elif word.startswith("$"):
                cost *= int(word[1:])
        return AppResult(self.outputs[is_right], cost_usd=cost)

    async def propose(self, changes, briefing):
        self.briefings.append(briefing)
        made = len(self.state.trials) - 1
        if made >= len(self.script) or self.script[made] is None:
            raise ProposalFailed("No idea.")
        if self.script[made] == "table":
            self.table = [text(n) for n in range(200) if n % KINDS >= 5]
        return self.script[made]

    def text_of(self, change):
        return "\n".join(self.table) if change == "table" else change

    def conflict(self, change, other):
        return (change, other) in self.conflicts


class AsGiven:
    """The output is the score. Each note takes a tenth off."""

    async def score(self, case, output, trace, notes, *, cut_short=False):
        return Score((output if isinstance(output, int | float) else 0) * 0.9 ** len(notes))


def begin(tmp_path, val=200, test=60, trials=4, proposers=1, **settings):
    cases = [Case(f"c{n}", text(n), "right") for n in range(val + test)]
    rounds = {"trials": trials, "proposers": proposers}
    settings = {"max_iterations": 1, "search": rounds} | settings
    tmp_path.mkdir(exist_ok=True)
    return begin_run(tmp_path, cases[:val], cases[val:], **settings)


def audit(folder):
    view = RunView.load(folder)
    return [each.message for each in check_log(view)]


def run(tmp_path, app, scorer=None, **settings):
    """The state of a finished run, which has passed its audit."""
    folder = begin(tmp_path, **settings)
    state = finish_run(folder, app, scorer)
    assert audit(folder) == []
    return state


def fates(state):
    return [trial.cause or trial.outcome for trial in state.trials]
