"""How often the verdict is wrong, beside upstream's rule on the same test passes.

python -m benchmarks.verdicts [RUNS [PATTERN]]

With a pattern, only the rows that match it are run.
"""

import json
import math
import random
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean, pvariance

from llmobs_tui.engine.apps.app import AppResult
from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.conversation import Message
from llmobs_tui.engine.core.errors import RunStopped
from llmobs_tui.engine.core.stats import MIN_DELTA, Pair, paired_test
from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.data.relatives import traits_of
from llmobs_tui.engine.data.split import split_cases
from llmobs_tui.engine.models.chat import ChatRequest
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


@dataclass(frozen=True)
class Conversations(World):
    """Each case is a conversation, and the simulated user may fail once its outcome is settled."""

    # The chance of that for the baseline's wrong and right answers, and for those of a change.
    faults: tuple[float, float, float, float] = (0, 0, 0, 0)


FAULTS = {
    "at random": (0.1, 0.1, 0.1, 0.1),
    "on failures": (0.4, 0, 0.4, 0),
    "on a change's failures": (0, 0, 0.6, 0),
    "on the baseline's passes": (0, 0.4, 0, 0),
    "on both of those": (0, 0.4, 0.6, 0),
}


class _Talks(_Dice):
    """The app answers at its second turn, and its words show the simulator who spoke, and how."""

    _world: Conversations

    def answer(self, changes: Changes, case_input: list[Message]) -> AppResult:
        if len(case_input) == 1:
            return AppResult("Which order?")
        is_right = super().answer(changes, int(case_input[0]["content"])).output == "right"
        fails = self._rng.random() < self._world.faults[2 * bool(changes) + is_right]
        return AppResult("garbled" if fails else "right" if is_right else "wrong")

    async def ask(self, request: ChatRequest) -> str:
        heard = request.messages[0]["content"].partition("<current_conversation>")[2]
        if "garbled" in heard:
            return "?"
        is_done = "right" in heard or "wrong" in heard
        return json.dumps({"message": "" if is_done else "The last one.", "done": is_done})


@dataclass(frozen=True)
class Memorised(World):
    """A noisy app, and changes that learn by rote each question that they are shown."""

    leak: str = ""  # how the rows of one question are related
    noisy: bool = True


def _turns(question: int, row: int) -> list[Message]:
    more = [{"role": "assistant", "content": "One moment."}, {"role": "user", "content": "Well?"}]
    return [{"role": "user", "content": f"Question {question}"}, *more * row]


LEAKS: dict[str, Callable[[int, int], dict[str, Json]]] = {
    "near copies": lambda n, row: {
        "input": (f"Question {n}", f"QUESTION  {n}", f"Question {n}?")[row]
    },
    "sessions": lambda n, row: {"input": f"Question {n}, part {row}", "group": str(n)},
    "earlier turns": lambda n, row: {"input": _turns(n, row)},
    "an earlier run": lambda n, row: {"input": f"Question {3 * n + row}"},
}


class _Rote(_Dice):
    known: set[int]

    def answer(self, changes: Changes, case_input: Json) -> AppResult:
        if changes and _question(case_input) in self.known:
            return AppResult("right")
        return super().answer((), _question(case_input))

    async def propose(self, changes: Changes, briefing: Briefing) -> str:
        self.known |= {_question(each.input) for each in briefing.failures}
        return f"change{len(self.state.trials)}"


def _question(case_input: Json) -> int:
    return int(re.findall(r"\d+", str(case_input))[0])


def _set_up(world: World, seed: int) -> tuple[_Dice, list[Case], list[Case]]:
    """The app, and its validation and test cases."""
    rng, numbers = random.Random(f"{world} {seed}"), range(world.val + world.test)
    if isinstance(world, Memorised):
        rows = product(numbers[::3], range(3))
        cases = [
            Case(f"c{n + row}", expected="right", **LEAKS[world.leak](n // 3, row))
            for n, row in rows
        ]
        earlier = split_cases(cases, 0.3, -1 - seed)[0] if world.leak == "an earlier run" else []
        app = _Rote(world, rng)
        app.known = {_question(case.input) for case in earlier}
        return app, *split_cases(cases, 0.3, seed, set(map(traits_of, earlier)))
    if isinstance(world, Conversations):
        cases = [Case(f"c{n}", str(n), "right", scenario="Ask.") for n in numbers]
        return _Talks(world, rng), cases[: world.val], cases[world.val :]
    cases = [Case(f"c{n}", n, "right") for n in numbers]
    return _Dice(world, rng), cases[: world.val], cases[world.val :]


def simulate(world: World, seed: int) -> RunState:
    (app, val, test), after_stop = _set_up(world, seed), False
    settings = {"conversation": {}} if isinstance(world, Conversations) else {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = begin_run(
            Path(scratch),
            val,
            test,
            max_iterations=world.rounds,
            plateau=world.rounds + 1,
            search={"trials": world.trials},
            **settings,
        )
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


def talks(faults: tuple[float, float, float, float]) -> World:
    return Conversations(val=70, test=60, rounds=3, noisy=True, faults=faults)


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
    worlds["true gain of 0.10, 200 held-out cases"] = TRUE_GAIN
    for outage in (30, 120):
        worlds[f"worthless, outage of {outage}"] = replace(worthless(200, False), outage=outage)
        worlds[f"true gain, outage of {outage}"] = replace(TRUE_GAIN, outage=outage)
    for name, faults in FAULTS.items():
        worlds[f"worthless, simulator fails {name}"] = talks(faults)
    for share in (0, 0.02, 0.1):
        gain = Conversations(val=100, test=200, rounds=1, fixes=0.25, breaks=0.05)
        worlds[f"true gain of 0.20, simulator fails on {share:.0%}"] = replace(
            gain, faults=(share,) * 4
        )
    for leak in LEAKS:
        worlds[f"memorised, {leak}"] = Memorised(val=126, test=54, rounds=2, leak=leak)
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
            print(f"  {name:62} {ours:7.2%} {theirs:7.2%} {changes:5.1f}", flush=True)
    if only:
        return
    sizes = [*range(30, 101), 150, 200, 300]
    print("Lowest coverage of the 95% interval, at 30 to 100, 150, 200 and 300 held-out cases")
    for fixed, broken in CHANGE_RATES:
        lowest, cases = min((coverage(cases, fixed, broken), cases) for cases in sizes)
        print(f"  {fixed:.0%} fixed, {broken:.0%} broken: {lowest:.1%} (at {cases})")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400, *sys.argv[2:3])
