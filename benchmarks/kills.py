"""Runs that are killed at seeded moments, and must resume to the end of an undisturbed one.

    python -m benchmarks.kills [RUNS [TRIALS]]

Each run is killed five times, taking the phases in turn. Ten runs make fifty kills.
A round has up to TRIALS trials, by default 2.
"""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from llmobs_tui.engine.api import resume_run
from tests.fakes.model_server import ModelServer
from tests.projects import router_project, run_here, tickets, view_of
from tests.support import COMMAND, git, wait_until

KILLS = 5
CONCURRENCY = 2
# Events that a resumed run writes again, so they are no measure of how far it has come.
REPEATED = {"call", "charge", "phase", "status", "settings"}


@dataclass(frozen=True)
class Undisturbed:
    result: dict
    stretches: dict[str, set[int]]  # the progress that each phase covers
    trials: int


def start(project, *arguments, **options):
    return subprocess.Popen(
        [*COMMAND, *arguments],
        cwd=project,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )


def events_of(project):
    logs = list(Path(project).glob(".auto_experiment/runs/*/events.jsonl"))
    return [json.loads(line) for line in logs[0].read_bytes().split(b"\n")[:-1]] if logs else []


def progress_of(events):
    return sum(event["type"] not in REPEATED for event in events)


def essence(result):
    view = view_of(result)
    rows = [
        row.model_dump(exclude={"sha", "time_start", "time_end", "author"})
        for row in view.state.rows
    ]
    buckets = [
        [(bucket.tag, sorted(bucket.members)) for bucket in census.buckets]
        for census in view.censuses()
    ]
    diffs = [change.diff for change in view.state.changes.values()]
    trials = [each.model_dump(exclude={"sha", "author"}) for each in view.state.trials]
    return rows, buckets, diffs, trials, view.state.final.model_dump(exclude={"best_sha"})


def leftovers(project):
    worktrees = git(project, "worktree", "list").splitlines()[1:]
    return worktrees + list(Path(project).glob(".auto_experiment/runs/*/driver.lock"))


def judged_project(folder, server, trials):
    return router_project(
        folder,
        cases=tickets(16),
        scorer={"kind": "judge"},
        census={},
        model=server.settings(),
        concurrency=CONCURRENCY,
        search={"trials": trials},
    )


def run_undisturbed(folder, server, trials):
    project = judged_project(folder, server, trials)
    result, events, stretches, phase = run_here(project), events_of(project), {}, None
    for index, event in enumerate(events):
        phase = event["phase"] if event["type"] == "phase" else phase
        stretches.setdefault(phase, set()).add(progress_of(events[: index + 1]))
    del stretches[None]
    return Undisturbed(result, stretches, trials)


def kill_at(project, command, moment, delay):
    """Its exit status. It may have ended by itself first."""
    seen, process = len(events_of(project)), start(project, command)

    def has_come_that_far():
        events = events_of(project)
        return len(events) > seen and progress_of(events) >= moment

    wait_until(lambda: process.poll() is not None or has_come_that_far())
    time.sleep(delay)
    process.kill()
    return process.wait()


def calls_of(result):
    return sum(spend["calls"] for spend in result["spend"].values())


def faults_after_kills(folder, server, calm, seed):
    draw, phases = random.Random(seed), list(calm.stretches.values())
    moments = [draw.choice(sorted(phases[(KILLS * seed + k) % len(phases)])) for k in range(KILLS)]
    project = judged_project(folder, server, calm.trials)
    statuses = [
        kill_at(project, "resume" if kill else "run", moment, draw.random() * 0.01)
        for kill, moment in enumerate(sorted(moments))
    ]
    result = resume_run(next(project.glob(".auto_experiment/runs/*")))
    extra = calls_of(result) - calls_of(calm.result)
    end, calm_end, left = essence(result), essence(calm.result), leftovers(project)
    tip = git(project, "rev-parse", result["branch"])
    checks = {
        f"its processes ended with {statuses}": set(statuses) <= {-signal.SIGKILL, 0},
        f"it ended in {end}, not in {calm_end}": end == calm_end,
        f"it made {extra} more calls": 0 <= extra <= KILLS * CONCURRENCY,
        "its branch is not at the winner": tip == result["final_result"]["best_sha"],
        f"it left {left}": not left,
    }
    return [fault for fault, holds in checks.items() if not holds]


def main(runs=10, trials=2):
    with tempfile.TemporaryDirectory() as scratch, ModelServer() as server:
        calm = run_undisturbed(Path(scratch, "calm"), server, trials)
        faults = [faults_after_kills(Path(scratch, str(n)), server, calm, n) for n in range(runs)]
    print(f"{runs * KILLS} kills in {len(calm.stretches)} phases:", end=" ")
    print(f"{faults.count([])} of {runs} runs ended as the undisturbed one did.")
    if any(faults):
        sys.exit("\n".join(f"Seed {n}: {each}" for n, found in enumerate(faults) for each in found))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
