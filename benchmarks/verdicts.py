"""How often the verdict is wrong, beside upstream's rule on the same test passes.

python -m benchmarks.verdicts [RUNS [PATTERN]]

With a pattern, only the rows that match it are run.
"""

import math
import random
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean, pvariance

from llmobs_tui.engine.apps.app import AppResult
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.core.stats import MIN_DELTA, Pair, paired_test
from llmobs_tui.engine.search.proposers.proposal import Briefing
from llmobs_tui.engine.store.evaluation import pass_means
from llmobs_tui.engine.store.state import RunState
from tests.fakes.simulation import Changes, Simulation, begin_run, finish_run

BASELINE = 0.6
CHANGE_RATES = [(0.05, 0), (0.1, 0), (0.02, 0.02), (0.05, 0.05), (0.15, 0.05), (0.3, 0.1)]

# A version of the app is each case's chance of being answered correctly.
Chances = list[float]


@dataclass(frozen=True)
class World:
    """An app whose true quality is known."""

    val: int
    test: int
    rounds: int
    noisy: bool = False
    fixes: float = 0.0  # the share of all cases that a change fixes, and that it breaks;
    breaks: float = 0.0  # with neither, it is worthless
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
            max_iterations=world.rounds,
            plateau=world.rounds + 1,
            search={"trials": world.trials},
        )
        app, after_stop = _Dice(world, random.Random(f"{world} {seed}")), False
        while True:
            try:
                return finish_run(folder, app, after_stop=after_stop)
            except RunStopped:  # by an outage, and a person resumes it
                after_stop = True


TRUE_GAIN = World(val=467, test=200, rounds=1, fixes=0.15, breaks=0.05)


@dataclass(frozen=True)
class Ending:
    improved: bool
    upstream_confirms: bool
    changes: int


def worthless(cases: int, noisy: bool) -> World:
    test = round(0.3 * cases)
    return World(val=cases - test, test=test, rounds=10, noisy=noisy)


def outcome(world: World, seed: int) -> Ending:
    state = simulate(world, seed)
    assert state.final
    confirms = False
    if numbers := state.final.held_out_evaluations:
        before, after = (pass_means(state.evaluations[number].passes) for number in numbers)
        confirms = upstream_confirms(before, after)
    return Ending(state.final.verdict == "improved", confirms, len(state.trials))


def upstream_confirms(before: list[float], after: list[float]) -> bool:
    """By the means of whole passes."""
    delta = fmean(after) - fmean(before)
    error = math.sqrt(sum(pvariance(means) / len(means) for means in (before, after)))
    return delta >= max(MIN_DELTA, 2 * error)


def coverage(cases: int, fixed: float, broken: float) -> float:
    """The exact chance that the interval holds the true difference, over every possible outcome."""
    covered = 0.0
    for ups in range(cases + 1):
        for downs in range(cases - ups + 1):
            same = cases - ups - downs
            chance = math.comb(cases, ups) * math.comb(cases - ups, downs)
            chance *= fixed**ups * broken**downs * (1 - fixed - broken) ** same
            # What is skipped counts as not covered.
            if chance > 1e-8:
                low, high = _interval(ups, downs, same)
                covered += chance * (low <= fixed - broken <= high)
    return covered


@cache
def _interval(ups: int, downs: int, same: int) -> tuple[float, float]:
    scores = [(0.0, 1.0)] * ups + [(1.0, 0.0)] * downs + [(1.0, 1.0)] * same
    return paired_test([Pair(unit, *pair) for unit, pair in enumerate(scores)]).ci95


def main(runs: int, only: str = "") -> None:
    worlds = {
        f"worthless, {cases} cases, {'noisy' if noisy else 'deterministic'}": worthless(
            cases, noisy
        )
        for cases in (50, 200, 700)
        for noisy in (False, True)
    }
    worlds["true gain of 0.10, 200 test cases"] = TRUE_GAIN
    for outage in (30, 120):
        worlds[f"worthless, outage of {outage}"] = replace(worthless(200, False), outage=outage)
        worlds[f"true gain, outage of {outage}"] = replace(TRUE_GAIN, outage=outage)
    # A stack of many lucky trials looks best on validation.
    for name, world in list(worlds.items()):
        worlds[f"[search] {name}"] = replace(world, trials=16, rounds=min(world.rounds, 3))
    worlds = {name: world for name, world in worlds.items() if re.search(only, name)}
    print(f"{runs} runs each: improved / upstream confirms / changes tried a run")
    with ProcessPoolExecutor() as pool:
        for name, world in worlds.items():
            outcomes = list(pool.map(partial(outcome, world), range(runs), chunksize=10))
            ours = sum(each.improved for each in outcomes) / runs
            theirs = sum(each.upstream_confirms for each in outcomes) / runs
            changes = sum(each.changes for each in outcomes) / runs
            print(f"  {name:48} {ours:7.2%} {theirs:7.2%} {changes:5.1f}", flush=True)
    if only:
        return
    sizes = [*range(30, 101), 150, 200, 300]
    print("Lowest coverage of the 95% interval, at 30 to 100, 150, 200 and 300 test cases")
    for fixed, broken in CHANGE_RATES:
        lowest, cases = min((coverage(cases, fixed, broken), cases) for cases in sizes)
        print(f"  {fixed:.0%} fixed, {broken:.0%} broken: {lowest:.1%} (at {cases})")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400, *sys.argv[2:3])
