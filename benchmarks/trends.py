"""How often a trend raises a false alarm, holds the true share, and finds a rise; and how
long a year of weekly censuses takes to open, over the time of one.

python -m benchmarks.trends [TRIALS]
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from llmobs_tui.engine.core.buckets import Description
from llmobs_tui.engine.core.tally import ErrorRates, Outcome, Tally
from llmobs_tui.engine.core.trend import Period, changes_in, periods_of
from llmobs_tui.engine.jobs.census import create_census, plan_census
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.store.folder import RunFolder
from tests.fakes.model_server import ModelServer

MOST_ALARMS, LEAST_COVERAGE, LEAST_FOUND = 0.05, 0.93, 0.90
MOST_SLOWER = 2
KEYS = [f"kind-{number}" for number in range(20)]
RISING, BEFORE, AFTER = KEYS[0], 0.05, 0.15
NOTHING = "nothing-wrong"
_DESCRIBED = {
    cause: Description(id="", text="", author="", cause=cause) for cause in ("app", "none")
}
_OPEN = """
import asyncio, pathlib, sys
from llmobs_tui.tui.screens.app import LlmobsApp
from llmobs_tui.tui.screens.kinds import screen_of

async def main(app):
    async with app.run_test(size=(160, 48)) as pilot:
        await pilot.press("2")
        while not any(table.rows for table in app.screen.query("TrendTable")):
            await pilot.pause(0.005)
        await pilot.pause()

asyncio.run(main(LlmobsApp(screen_of(pathlib.Path(sys.argv[1])))))
"""


@dataclass(frozen=True)
class World:
    others: tuple[float, ...] = (0.015,) * 19  # the shares of the buckets that never change
    right: float = 0.9  # how often the judge is, on passes and failures alike
    labels: int = 100  # that it was checked on
    false_failures: str = "evenly"  # how the buckets get them
    described: int = 200
    conversations: int = 1_000
    periods: int = 2


_TAIL = tuple(0.05 / rank**1.2 for rank in range(2, 21))
# The targets are for these.
WORLDS = {
    "20 buckets, a third of all fails": World(),
    "false failures follow the true ones": World(false_failures="alike"),
    "the describer clears false failures": World(false_failures="cleared"),
    "a long tail, down to 0.14%": World(_TAIL),
    "a long tail; false failures cleared": World(_TAIL, false_failures="cleared"),
    "the same, in its twelfth week": World(_TAIL, false_failures="cleared", periods=12),
    "every failure described": World(_TAIL, false_failures="alike", described=1_000),
    "a judge checked on 40 labels": World(labels=40),
}
OTHER_WORLDS = {
    "all false failures in the rising bucket": World(false_failures="one"),
    "four fifths of all fails": World((0.04,) * 19),
    "50 described": World(described=50),
    "exact scores, all described, a long tail": World(_TAIL, right=1.0, described=1_000),
    "the same, in its twelfth week": World(_TAIL, right=1.0, described=1_000, periods=12),
}


def checked(world: World, failing: float, dice: random.Random) -> ErrorRates | None:
    if world.right == 1:
        return None
    cells = Counter(
        (dice.random() < failing, dice.random() > world.right) for _ in range(world.labels)
    )
    return ErrorRates(
        passes=cells[False, False] + cells[False, True],
        false_fails=cells[False, True],
        failures=cells[True, False] + cells[True, True],
        false_passes=cells[True, True],
    )


def week(
    world: World, number: int, rising: float, errors: ErrorRates | None, dice: random.Random
) -> Tally:
    shares = [rising, *world.others]
    kinds = dice.choices([*KEYS, None], [*shares, 1 - sum(shares)], k=world.conversations)
    spread = {"evenly": [1.0] * 20, "alike": shares, "one": [1.0] + [0.0] * 19}
    outcomes, room = [], world.described
    for place, kind in enumerate(kinds):
        fails = (kind is not None) == (dice.random() < world.right)
        outcome = Outcome(str(place), 0, "", fails, "score")
        if fails and (room := room - 1) >= 0:
            if kind is None and world.false_failures in spread:
                [kind] = dice.choices(KEYS, spread[world.false_failures])
            description = _DESCRIBED["app" if kind else "none"]
            outcome = outcome._replace(bucket=kind or NOTHING, description=description)
        outcomes.append(outcome)
    source = Tally(period=str(number), by="", census="", path="", time="", scored_by="")
    return source.replace(errors=errors).of(outcomes, [])


def _holds(period: Period, key: str, truth: float) -> bool:
    ci95 = period.share(key).ci95
    return ci95 is not None and ci95[0] <= truth <= ci95[1]


def trial(world: World, seed: int) -> tuple[bool, list[bool], bool]:
    """Whether an unchanged week raises an alarm, its intervals hold, and a rise is found."""
    dice = random.Random(seed)
    errors = checked(world, BEFORE + sum(world.others), dice)
    earlier = [week(world, number, BEFORE, errors, dice) for number in range(1, world.periods)]
    same, risen = (
        periods_of([*earlier, week(world, world.periods, share, errors, dice)], {})
        for share in (BEFORE, AFTER)
    )
    truths = zip(KEYS, [BEFORE, *world.others], strict=True)
    return (
        any(each.kind != "shrank" for each in changes_in(same, (), {})),
        [_holds(same[-1], key, truth) for key, truth in truths],
        any(each.key == RISING and each.kind != "shrank" for each in changes_in(risen, (), {})),
    )


def rates(world: World, trials: int) -> tuple[float, float, float, float]:
    """Of alarms; of coverage, over all buckets and in the worst; and of finding the rise."""
    alarms, held, found = zip(*(trial(world, seed) for seed in range(trials)), strict=True)
    by_bucket = [*map(fmean, zip(*held, strict=True))]
    return fmean(alarms), fmean(by_bucket), min(by_bucket), fmean(found)


def weekly_censuses(folder: Path, weeks: int) -> RunFolder:
    """The last. Each has 1,000 scored conversations, of which a scripted model describes 200."""
    dice, last = random.Random(0), None
    with ModelServer(describer=lambda _: f"It failed; wanted {dice.choice(KEYS)}.") as server:
        for number in range(weeks):
            log, began = folder / f"week-{number}.jsonl", 1_767_600_000 + number * 604_800
            with log.open("w") as file:
                for place in range(1_000):
                    said, score = f"Where is my order? {dice.random()} " * 8, dice.random() > 0.3
                    row = {"id": f"{number}-{place}", "input": said, "output": said, "score": score}
                    print(json.dumps(row | {"time": began + place}), file=file)
            flags = {"name": "scripted", "base_url": server.url}
            plan = plan_census([log], model_flags=flags, after=last and str(last.path), by="week")
            last = drive(create_census(plan, folder)).own_folder
    assert last is not None
    return last


def _seconds_to_open(folder: RunFolder) -> float:
    """From the start of a process until it has drawn the trend."""
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", _OPEN, folder.path], check=True)
    return time.perf_counter() - began


def opening_ratio() -> float:
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as year:
        first, last = weekly_censuses(Path(one), 1), weekly_censuses(Path(year), 52)
        times = [[_seconds_to_open(each) for each in (first, last)] for _ in range(5)]
    alone, after = map(median, zip(*times, strict=True))
    print(f"One opens in {alone:.2f} s, the 52nd in {after:.2f} s: {after / alone:.2f} times.")
    return after / alone


def main(trials: int = 1_000) -> bool:
    print(f"{'':42}{'alarms':>8}{'holds':>8}{'worst':>8}{'found':>8}")
    is_met = True
    for worlds in (WORLDS, OTHER_WORLDS):
        for name, world in worlds.items():
            found = alarms, _, worst, rises = rates(world, trials)
            print(f"{name:42}" + "".join(f"{each:8.1%}" for each in found), flush=True)
            is_good = alarms <= MOST_ALARMS and worst >= LEAST_COVERAGE and rises >= LEAST_FOUND
            is_met &= is_good or worlds is OTHER_WORLDS
        print()
    return opening_ratio() <= MOST_SLOWER and is_met


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
