"""The engine's own cost, beside three peers on the same work. Ours is the real command.

    python -m benchmarks.speed [--quick]

`eval` must take no more CPU for a call than pydantic-evals, and both commands must start no slower.
"""

import argparse
import compileall
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from benchmarks.peers import peer_python
from tests.projects import router_project, tickets
from tests.support import COMMAND

HERE = Path(__file__).parent
RUN, EVAL = OURS = ("run", "eval")
PEERS = ("pydantic-evals", "gepa", "inspect-ai")
CONCURRENCY = 64
REPEATS = 5
# Calls in the small and the large run, whose difference gives the cost of an extra one.
SIZES = dict.fromkeys((*OURS, *PEERS), (600, 30_000)) | {"inspect-ai": (60, 600)}


@dataclass(frozen=True)
class Job:
    command: list[str]
    folder: Path

    def start(self) -> "subprocess.Popen[bytes]":
        env = os.environ | {"BENCHMARK_TIMES": str(self.folder / ".times")}
        quiet = subprocess.DEVNULL
        return subprocess.Popen(self.command, cwd=self.folder, env=env, stdout=quiet, stderr=quiet)

    def run(self) -> None:
        if self.start().wait():
            raise SystemExit(f"{self.command} failed.")

    def times(self) -> list[tuple[float, ...]]:
        path = self.folder / ".times"
        lines = path.read_text().splitlines() if path.exists() else []
        return [tuple(map(float, line.split())) for line in lines]


@contextmanager
def job(tool: str, app: str, calls: int) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if tool in PEERS:
            python = peer_python(tool, tool)
            yield Job([str(python), str(HERE / "speed_peer.py"), tool, app, str(calls)], folder)
            return
        # A run holds one case out, and since every other passes, it ends after its baseline.
        count = calls + 1 if tool == RUN else calls
        cases = [{"input": f"case {n}", "expected_output": "ok"} for n in range(count)]
        router_project(
            folder,
            cases=cases,
            files={"speed_app.py": (HERE / "speed_app.py").read_text(), ".gitignore": ".times"},
            app={"callable": f"speed_app:{app}", "python": sys.executable},
            data={"test_fraction": 1e-9},
            concurrency=CONCURRENCY,
            single_pass=True,
        )
        yield Job([*COMMAND, tool, "--json"], folder)


def first_call_to_last(tool: str) -> float:
    with job(tool, "slow", 1002) as work:
        work.run()
        starts, ends = zip(*work.times(), strict=True)
    assert len(starts) == 1002
    return max(ends) - min(starts)


def start_to_first_case(tool: str) -> float:
    with job(tool, "slow", 60) as work:
        launched = time.time()
        work.run()
        return min(work.times())[0] - launched


def cpu_seconds(tool: str, calls: int) -> float:
    """Of the process and of every child that it waited for, which includes our workers."""
    with job(tool, "empty", calls) as work:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        work.run()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cpu_ms_an_extra_call(tool: str) -> float:
    small, large = SIZES[tool]
    return 1000 * (cpu_seconds(tool, large) - cpu_seconds(tool, small)) / (large - small)


def lost_to_a_kill() -> int:
    """Calls that the app finished and the log does not hold."""
    with job(RUN, "slow", 3000) as work:
        process = work.start()
        while len(work.times()) < 500:
            time.sleep(0.007)
        process.kill()
        process.wait()
        time.sleep(0.3)
        (log,) = work.folder.glob(".auto_experiment/runs/*/events.jsonl")
        return len(work.times()) - log.read_text().count('{"type":"output"')


def whole_run(cases: int) -> tuple[float, float]:
    """Seconds, and peak megabytes of the engine and its workers together, with 1 KB cases."""
    padding = " ".join(["lorem ipsum dolor sit amet"] * 36)
    rows = [row | {"input": f"{row['input']} {padding}"} for row in tickets(cases)]
    with tempfile.TemporaryDirectory() as scratch:
        work = Job(
            [*COMMAND, "run"], router_project(scratch, cases=rows, max_iterations=1, concurrency=16)
        )
        started, process, peak = time.monotonic(), work.start(), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                engine = psutil.Process(process.pid)
                family = [engine, *engine.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.1)
        seconds = time.monotonic() - started
        (config,) = work.folder.glob(".auto_experiment/runs/*/config.json")
        assert json.loads(config.read_text())["final_result"]["verdict"] == "improved"
    return seconds, peak / 1e6


def table_row(
    name: str, measure: Callable[[str], float], tools: Sequence[str], repeats: int
) -> dict[str, float]:
    rounds = [[measure(tool) for tool in tools] for _ in range(repeats)]
    medians = dict(zip(tools, map(median, zip(*rounds, strict=True)), strict=True))
    print(name.ljust(44), *(f"{each:15.3f}" for each in medians.values()), flush=True)
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="once, and only beside pydantic-evals")
    quick = parser.parse_args().quick
    peers, repeats = (PEERS[:1], 1) if quick else (PEERS, REPEATS)
    # An installed package has its bytecode, as the peers do.
    for package in ("engine", "tui"):
        compileall.compile_dir(HERE.parent / package, quiet=2)
    for peer in peers:
        code = f"from importlib.metadata import version; print({peer!r}, version({peer!r}))"
        subprocess.run([peer_python(peer, peer), "-c", code], check=True)
    tools = (*OURS, *peers)
    print(f"Median of {repeats}".ljust(44), *(f"{tool:>15}" for tool in tools))
    table_row("1,002 calls of 50 ms, 64 at a time (s)", first_call_to_last, tools, repeats)
    cpu = table_row(
        "CPU for an extra call and its score (ms)", cpu_ms_an_extra_call, tools, repeats
    )
    start = table_row("Start to first case (s)", start_to_first_case, tools, repeats)
    ratios = {"CPU for a call in eval": cpu[EVAL] / cpu[PEERS[0]]}
    ratios |= {f"Start of {tool}": start[tool] / start[PEERS[0]] for tool in OURS}
    for name, ratio in ratios.items():
        print(f"{name}, as a share of that of {PEERS[0]}: {ratio:.2f} (target: 1 or less)")
    print(f"Lost to kill -9, {CONCURRENCY} in flight:", [lost_to_a_kill() for _ in range(repeats)])
    for cases in () if quick else (10_000, 100_000):
        seconds, megabytes = whole_run(cases)
        print(f"A whole run of {cases:,} cases: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)
    sys.exit(max(ratios.values()) > 1)


if __name__ == "__main__":
    main()
