"""How often the verdict is wrong, beside upstream's run-level rule on the same test passes.

python -m benchmarks.verdicts [RUNS [PATTERN]]

With a pattern, only the rows that match it are run.
"""

import math
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial

from benchmarks.simulation import World, simulate
from llmobs_tui.engine.core.stats import Pair, paired_test, pass_level_test
from llmobs_tui.engine.store.evaluation import pass_means

TRUE_GAIN = World(val=467, test=200, changes=1, fixes=0.15, breaks=0.05)
CHANGE_RATES = [(0.05, 0), (0.1, 0), (0.02, 0.02), (0.05, 0.05), (0.15, 0.05), (0.3, 0.1)]


@dataclass(frozen=True)
class Ending:
    improved: bool
    upstream_confirms: bool
    changes: int


def worthless(cases: int, noisy: bool) -> World:
    test = round(0.3 * cases)
    return World(val=cases - test, test=test, changes=10, noisy=noisy)


def outcome(world: World, seed: int) -> Ending:
    state = simulate(world, seed)
    assert state.final and state.calibration
    confirms = False
    if numbers := state.final.held_out_evaluations:
        before, after = (pass_means(state.evaluations[number].passes) for number in numbers)
        test = pass_level_test(before, after, state.calibration.min_delta)
        confirms = test.significant and test.delta > 0
    return Ending(state.final.verdict == "improved", confirms, len(state.trials or state.rows[1:]))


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
    for single_pass, passes in ((True, "one pass"), (False, "three passes")):
        for outage in (30, 120):
            down = {"single_pass": single_pass, "outage": outage}
            worlds[f"worthless, outage of {outage}, {passes}"] = replace(
                worthless(200, False), **down
            )
            worlds[f"true gain, outage of {outage}, {passes}"] = replace(TRUE_GAIN, **down)
    # Under [search] the changes are trials, and a stack of lucky ones looks best on validation.
    for name, world in list(worlds.items()):
        if "three passes" not in name:
            rounds = replace(world, trials=16, changes=min(world.changes, 3), single_pass=False)
            worlds[f"[search] {name.removesuffix(', one pass')}"] = rounds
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
