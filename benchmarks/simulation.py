"""The real loop, log, scorer and statistics, around a simulated app whose true quality is known.

Only git and the worker processes are left out, so that thousands of runs fit into minutes.
"""

import asyncio
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

from llmobs_tui.engine.apps.app import AppResult
from llmobs_tui.engine.base.errors import RunStopped
from llmobs_tui.engine.config.experiment import Config
from llmobs_tui.engine.config.loading import Experiment
from llmobs_tui.engine.domain.case import Case
from llmobs_tui.engine.jobs.assembly import open_census
from llmobs_tui.engine.jobs.driver import Driver
from llmobs_tui.engine.scoring.build import build_scorer
from llmobs_tui.engine.search import outages
from llmobs_tui.engine.search.context import Context
from llmobs_tui.engine.search.proposers.proposal import Briefing
from llmobs_tui.engine.search.steps import take_step
from llmobs_tui.engine.store.events import ChangeProposed, RunCreated
from llmobs_tui.engine.store.folder import RunFolder, new_folder
from llmobs_tui.engine.store.journal import Journal, begin_log, write_cases
from llmobs_tui.engine.store.state import RunState

BASELINE = 0.6

# A version of the app is each case's chance of being answered correctly.
Chances = list[float]


@dataclass(frozen=True)
class World:
    val: int
    test: int
    changes: int
    noisy: bool = False
    fixes: float = 0.0  # the share of all cases that a change mends, and that it breaks;
    breaks: float = 0.0  # with neither, it is worthless
    single_pass: bool = False
    outage: int = 0  # calls in a row that fail, from a random moment of the final test

    def draw(self, rng: random.Random) -> float:
        if self.noisy:
            return rng.betavariate(BASELINE, 1 - BASELINE)
        return float(rng.random() < BASELINE)

    def change(self, chances: Chances, rng: random.Random) -> Chances:
        if not self.fixes:
            # A fifth of the cases turn out differently, but no better on average.
            return [self.draw(rng) if rng.random() < 0.2 else chance for chance in chances]
        flips = {0.0: self.fixes / (1 - BASELINE), 1.0: self.breaks / BASELINE}
        return [1 - chance if rng.random() < flips[chance] else chance for chance in chances]


@dataclass(frozen=True)
class _App:
    chances: Chances
    rng: random.Random
    is_down: Callable[[], bool]

    async def answer(self, case_input: int) -> AppResult:
        if self.is_down():
            return AppResult(error="The service is down.")
        return AppResult("right" if self.rng.random() < self.chances[case_input] else "wrong")


class _Versions:
    def __init__(self, world: World, rng: random.Random, state: RunState) -> None:
        self._world, self._rng, self._state = world, rng, state
        calls = 2 * world.test * (1 if world.single_pass else 3)
        # Counts down to the outage, and on through it.
        self._until_outage = rng.randrange(calls) if world.outage else 0
        self._chances = {"v0": [world.draw(rng) for _ in range(world.val + world.test)]}

    async def app(self, sha: str) -> _App:
        return _App(self._chances[sha], self._rng, self._is_down)

    def _is_down(self) -> bool:
        if self._state.held_out is None:
            return False
        self._until_outage -= 1
        return -self._world.outage <= self._until_outage < 0

    async def change(self, parent: str, brief: Callable[[list[str]], Briefing]) -> ChangeProposed:
        number = len(self._chances)
        sha = f"v{number}"
        self._chances[sha] = self._world.change(self._chances[parent], self._rng)
        return ChangeProposed(iteration=number, sha=sha, summary=sha, author="dice", diff=f"+{sha}")

    def mark_best(self, sha: str) -> bool:
        return True


def simulate(world: World, seed: int) -> RunState:
    with tempfile.TemporaryDirectory() as scratch:
        folder = new_folder(Path(scratch))
        cases = [Case(f"c{n}", n, "right") for n in range(world.val + world.test)]
        write_cases(folder, "val", cases[: world.val])
        write_cases(folder, "test", cases[world.val :])
        created = RunCreated(id="simulated", time="", name="", start_sha="v0")
        begin_log(folder, created)
        # Nothing is gained by really waiting for a simulated service.
        with patch.object(outages, "backoff", lambda failures: 0):
            return asyncio.run(_run(folder, world, random.Random(f"{world} {seed}")))


async def _run(folder: RunFolder, world: World, rng: random.Random) -> RunState:
    config = Config.model_validate(
        {
            "goal": "Answer correctly.",
            "evaluators": "1 if right, else 0.",
            "files_to_optimize": ["app"],
            "max_iterations": world.changes,
            "plateau": world.changes + 1,
            "concurrency": 1,
            "single_pass": world.single_pass,
            "app": {"callable": "simulated:app"},
            "census": {"max_described": 0},
        }
    )
    with Journal.open(folder) as journal:
        driver = Driver(journal, config.budget)
        async with open_census(Experiment(folder.path, config, {}), driver) as (census, _):
            scorer = build_scorer(config.scorer, config.evaluators, None)
            versions = _Versions(world, rng, journal.state)
            parts = (config, journal, driver.meter, lambda each: versions.app(each.sha), scorer, {})
            run = Context(*parts, False, versions, census)
            while run.state.final is None:
                try:
                    await take_step(run)
                except RunStopped:  # a person resumes it
                    run = replace(run, retries_errors=True)
    return journal.state
