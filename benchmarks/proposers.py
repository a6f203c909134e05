"""How long a round takes with four proposers, as a share of its time with one.

    python -m benchmarks.proposers

Git, the workers and the proposer command are real, and the embedded model groups the failures. A
proposal takes a second and a call 50 ms. Each change adds a line at the end of the same file, and
fixes one of 16 kinds of failure. A missed target is exit status 1.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from llmobs_tui.engine.core.config.loading import load_experiment
from llmobs_tui.engine.jobs.job import drive
from llmobs_tui.engine.jobs.prepare import create_run, plan_run
from llmobs_tui.engine.store.view import RunView
from tests.projects import proposer, router_project

PROPOSERS, TRIALS, CASES, REPEATS = 4, 16, 300, 3
TARGET = 0.4

APP = """\
import time
from pathlib import Path

KNOWN = Path("rules.txt").read_text().split()


def route(text):
    time.sleep(0.05)
    team = text.split()[0]
    return team if team in KNOWN or team == "front" else "other"
"""
PROPOSER = """\
import time

time.sleep(1)
team = briefing["failures"][0]["expected"]
with open("rules.txt", "a") as rules:
    rules.write(team + "\\n")
print("Know", team)
"""


def seconds_of_a_round(proposers: int) -> float:
    teams = (f"team{n // 2 % TRIALS}" if n % 2 else "front" for n in range(CASES))
    cases = [{"input": f"{team} {n}", "expected_output": team} for n, team in enumerate(teams)]
    times: dict[bool, float] = {}

    def note_time(view: RunView) -> None:
        if view.state.iteration:
            times.setdefault(len(view.state.rows) > 1, time.monotonic())

    with tempfile.TemporaryDirectory() as scratch:
        project = router_project(
            Path(scratch, "app"),
            cases=cases,
            files={"router.py": APP, "propose.py": proposer(PROPOSER)},
            max_iterations=1,
            concurrency=None,
            census=None,
            model={"provider": "local"},
            search={"trials": TRIALS, "proposers": proposers},
        )
        folder = create_run(plan_run(load_experiment(Path(project, "experiment.toml"))))
        state = drive(folder, watcher=note_time).state
    seconds, kept = times[True] - times[False], sum(not each.cause for each in state.trials)
    print(
        f"  {proposers}: {seconds:.1f} s, {state.calls:,} calls, {kept} of {len(state.trials)} "
        f"trials accepted, score {state.rows[1].after_score:.3f}",
        flush=True,
    )
    return seconds


if __name__ == "__main__":
    share = median(seconds_of_a_round(PROPOSERS) / seconds_of_a_round(1) for _ in range(REPEATS))
    print(f"{PROPOSERS} proposers take {share:.2f} of the time of one (target: {TARGET})")
    if share > TARGET:
        sys.exit("The target was missed.")
