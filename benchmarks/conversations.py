"""The engine's own cost in whole conversations, through the real command.

    python -m benchmarks.conversations [--conversations N]

1,000 conversations of ten 50 ms turns, 64 at a time, must take at most 1.2 times the app's own
time from the first call to the last. Its own is that of 64 callers who wait for nothing else.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from benchmarks.speed import CONCURRENCY, HERE, Job
from tests.projects import toml
from tests.support import COMMAND, write_files

TURNS = 10
TARGET = 1.2


def logged(number: int) -> str:
    words = f"This is about order {number}, which has still not come. " * 3
    turns = [{"role": role, "content": words} for role in ("user", "assistant")] * TURNS
    return json.dumps({"id": f"c{number}", "messages": turns}) + "\n"


def measure(app: str, conversations: int) -> float:
    settings = {
        "local_dataset_path": "logs.jsonl",
        "concurrency": CONCURRENCY,
        "conversation": {"replay": "logged"},
        "app": {"callable": f"speed_app:{app}", "python": sys.executable},
        "scorer": {"kind": "regex", "pattern": "ok"},
    }
    files = {
        "logs.jsonl": "".join(map(logged, range(conversations))),
        "speed_app.py": (HERE / "speed_app.py").read_text(),
        "experiment.toml": toml(settings),
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_files(scratch, files)
        work, launched = Job([*COMMAND, "eval", "--json"], Path(scratch)), time.monotonic()
        work.run()
        whole, times = time.monotonic() - launched, work.times()
    assert len(times) == conversations * TURNS
    turn = fmean(end - start for start, end in times)
    own = math.ceil(conversations / CONCURRENCY) * TURNS * turn
    calling = max(end for _, end in times) - min(start for start, _ in times)
    print(
        f"{app}: the app's own time {own:.2f} s; first call to last {calling:.2f} s "
        f"({calling / own:.2f}x); the whole command {whole:.2f} s ({whole / own:.2f}x)"
    )
    return calling / own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--conversations", type=int, default=1000)
    count = parser.parse_args().conversations
    ratios = [measure(app, count) for app in ("slow", "slow_on_a_thread")]
    print(f"Target for first call to last: {TARGET}x or less")
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
