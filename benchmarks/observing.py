"""What seeing a model call adds to it, through the real command.

    python -m benchmarks.observing [--calls N]

The peer is the same evaluation, whose app posts the same bytes to a path that is no model's.
The target is for the call as the app feels it. The engine then reads, prices and stores it, in its
own process. Calls go one at a time here, so that shows in the time of a whole case.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.speed import Job
from tests.fakes.provider import Provider
from tests.projects import toml
from tests.support import COMMAND, write_files

TARGET_MS = 1.0
ROUNDS = 7
APP = """
import os, time, httpx
client, TIMES = httpx.Client(), open(os.environ["BENCHMARK_TIMES"], "a", buffering=1)

def run(text):
    messages = [{"role": "system", "content": "A rule. " * 500}, {"role": "user", "content": text}]
    started = time.time()
    with client.stream("POST", %r, json=%r | {"messages": messages}) as reply:
        reply.read()
    print(started, time.time(), file=TIMES)
    return "ok"
"""
WHOLE = {"model": "gpt-4o-mini", "max_tokens": 100}
STREAMED = WHOLE | {"stream": True, "stream_options": {"include_usage": True}}


def milliseconds(url: str, body: dict[str, object], calls: int, cap: float | None) -> list[float]:
    """Of one call as the app feels it, and of one case from its start to the next one's."""
    settings = {
        "local_dataset_path": "cases.jsonl",
        "concurrency": 1,
        "app": {"callable": "app:run", "python": sys.executable, "cost_usd": 0},
        "scorer": {"kind": "regex", "pattern": "ok"},
        "budget": {"max_usd": cap},
    }
    files = {
        "cases.jsonl": "".join(json.dumps({"input": f"Case {n}"}) + "\n" for n in range(calls)),
        "app.py": APP % (url, body),
        "experiment.toml": toml(settings),
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_files(scratch, files)
        (work := Job([*COMMAND, "eval", "--json"], Path(scratch))).run()
        times = work.times()
        log = next(Path(scratch).glob(".auto_experiment/*/*/events.jsonl")).read_text()
    assert log.count('"received"') == (calls if url.endswith("/completions") else 0)
    inside = sum(end - start for start, end in times)
    return [1000 * inside / calls, 1000 * (times[-1][1] - times[0][0]) / calls]


def measure(name: str, body: dict[str, object], calls: int, cap: float | None = None) -> float:
    with Provider() as provider:
        # The fake answers by what comes before a semicolon.
        urls = [f"{provider.url}/v1/chat/completions{end}" for end in ("", ";unseen")]
        rounds = [[milliseconds(url, body, calls, cap) for url in urls] for _ in range(ROUNDS)]
    added = []
    for place, what in enumerate(("in the call", "a case")):
        seen, peer = (median(each[side][place] for each in rounds) for side in (0, 1))
        added.append(seen - peer)
        print(f"{name}, {what}: {seen:.2f} ms against {peer:.2f} ({seen / peer:.2f}x)", flush=True)
    return added[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=2000)
    calls = parser.parse_args().calls
    added = [measure("whole", WHOLE, calls), measure("streamed", STREAMED, calls)]
    added.append(measure("under max_usd", WHOLE, calls, cap=1000))
    print(f"At most {max(added):.2f} ms is added to a call. Target: under {TARGET_MS:g} ms")
    sys.exit(max(added) >= TARGET_MS)


if __name__ == "__main__":
    main()
