"""The real search, log, meter, scorer, census step and statistics, around a simulated app.

Only git and the worker processes are left out, so that thousands of runs fit into minutes.
"""

import asyncio
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

from llmobs_tui.engine.apps.app import AppResult
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.config.experiment import Config
from llmobs_tui.engine.core.config.loading import Experiment
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.evaluation import evaluate
from llmobs_tui.engine.evaluation.scorers.build import Scorer, build_scorer
from llmobs_tui.engine.jobs.assembly import open_census
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.models.chat import Usage
from llmobs_tui.engine.models.meter import BudgetReached, Meter
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.loop import take_step
from llmobs_tui.engine.search.proposers.proposal import Briefing
from llmobs_tui.engine.store.events import ChangeProposed, RunCreated
from llmobs_tui.engine.store.folder import RunFolder, new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.settings import dump_config
from llmobs_tui.engine.store.state import RunState

BASELINE = 0.6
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

    def text_of(self, change: str) -> str:
        """What it adds to the files."""
        return change

    def conflict(self, change: str, dropped: str) -> bool:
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
        dropped = set(below).difference(changes_in(onto))
        return None if any(self.conflict(change, each) for each in dropped) else f"{onto}/{change}"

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

    async def answer(self, case_input: Json) -> AppResult:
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
    )
    begin_log(folder, created)
    return folder


def finish_run(folder: RunFolder, simulation: Simulation, scorer: Scorer | None = None) -> RunState:
    """From wherever its log ends."""
    # Nothing is gained by really waiting for a simulated service.
    with patch.object(evaluate, "backoff", lambda failures: 0), Journal.open(folder) as journal:
        asyncio.run(_run(journal, simulation, scorer))
    return journal.state


async def _run(journal: Journal, simulation: Simulation, scorer: Scorer | None) -> None:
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
            retries_errors=False,
            versions=simulation,
            census=census,
        )
        while run.state.final is None:
            try:
                await take_step(run)
            except BudgetReached:
                raise
            except RunStopped:  # a person resumes it
                run = replace(run, retries_errors=True)


# A version of the app is each case's chance of being answered correctly.
Chances = list[float]


@dataclass(frozen=True)
class World:
    """An app whose true quality is known."""

    val: int
    test: int
    changes: int  # iterations
    noisy: bool = False
    fixes: float = 0.0  # the share of all cases that a change fixes, and that it breaks;
    breaks: float = 0.0  # with neither, it is worthless
    single_pass: bool = False
    outage: int = 0  # calls in a row that fail, from a random moment of the final test
    trials: int = 1  # the most in a round

    def draw(self, rng: random.Random) -> float:
        if self.noisy:
            return rng.betavariate(BASELINE, 1 - BASELINE)
        return float(rng.random() < BASELINE)

    def change(self, chances: Chances, rng: random.Random) -> dict[int, float]:
        if not self.fixes:
            # A fifth of the cases turn out differently, but no better on average.
            return {case: self.draw(rng) for case in range(len(chances)) if rng.random() < 0.2}
        flips = {0.0: self.fixes / (1 - BASELINE), 1.0: self.breaks / BASELINE}
        return {case: 1 - was for case, was in enumerate(chances) if rng.random() < flips[was]}


class _Dice(Simulation):
    def __init__(self, world: World, rng: random.Random) -> None:
        self._world, self._rng = world, rng
        calls = 2 * world.test
        # Counts down to the outage, and on through it.
        self._until_outage = rng.randrange(calls) if world.outage else 0
        self._versions = {(): [world.draw(rng) for _ in range(world.val + world.test)]}
        self._changes: dict[str, dict[int, float]] = {}

    def answer(self, changes: Changes, case_input: int) -> AppResult:
        if self._is_down():
            return AppResult(error="The service is down.")
        is_right = self._rng.random() < self._chances(changes)[case_input]
        return AppResult("right" if is_right else "wrong")

    async def propose(self, changes: Changes, briefing: Briefing) -> str:
        name = f"change{len(self._changes) + 1}"
        self._changes[name] = self._world.change(self._chances(changes), self._rng)
        return name

    def _chances(self, changes: Changes) -> Chances:
        if changes not in self._versions:
            last, before = self._changes[changes[-1]], self._chances(changes[:-1])
            self._versions[changes] = [last.get(case, was) for case, was in enumerate(before)]
        return self._versions[changes]

    def _is_down(self) -> bool:
        if self.state.held_out is None:
            return False
        self._until_outage -= 1
        return -self._world.outage <= self._until_outage < 0


def simulate(world: World, seed: int) -> RunState:
    cases = [Case(f"c{n}", n, "right") for n in range(world.val + world.test)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = begin_run(
            Path(scratch),
            cases[: world.val],
            cases[world.val :],
            max_iterations=world.changes,
            plateau=world.changes + 1,
            single_pass=world.single_pass,
            search={"trials": world.trials},
        )
        return finish_run(folder, _Dice(world, random.Random(f"{world} {seed}")))
