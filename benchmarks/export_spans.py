"""Span export beside ddtrace's LLM Observability writer, and its memory on large files.

    python -m benchmarks.export_spans [--skip-memory] [--spans N]

Both send the same spans to one sink on loopback, in turns. The sink's copy is checked after each.
"""

import argparse
import json
import os
import random
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.peers import peer_python

DDTRACE = "ddtrace==4.16.1"
SPANS = 20_000
ROUNDS = 7
TIMES = ("on the clock", "of CPU")
SPEED_TARGET = 0.4  # ddtrace's writer is given finished events, and checks nothing
MEMORY_SIZES = (100_000, 1_000_000)
MEMORY_TARGET = 1.5
SENDER = Path(__file__).with_name("export_sender.py")
WORDS = "card lost refund parcel late invoice wrong account locked please help today".split()  # noqa: SIM905


class Sink(socketserver.ThreadingTCPServer):
    """Does as little as it can while a sender is timed, since they share the machine."""

    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _SinkHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.keeps_bodies = True
        self.bodies: list[bytes] = []
        self.counts: list[int] = []
        self.strays: list[bytes] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def take_spans(self) -> list[dict]:
        bodies, self.bodies = self.bodies, []
        spans = (envelope["spans"][0] for body in bodies for envelope in json.loads(body))
        return sorted(spans, key=lambda span: span["span_id"])


class _SinkHandler(socketserver.StreamRequestHandler):
    server: Sink

    def handle(self) -> None:
        while request := self.rfile.readline():
            length = 0
            while header := self.rfile.readline().strip():
                if header.lower().startswith(b"content-length:"):
                    length = int(header.partition(b":")[2])
            body = self.rfile.read(length)
            if request.startswith(b"GET /info "):
                pass  # ddtrace asks what the Agent can do, before it is timed
            elif b"/evp_proxy/v2/api/v2/llmobs " not in request:
                self.server.strays.append(request)
            elif self.server.keeps_bodies:
                self.server.bodies.append(body)
            else:
                self.server.counts.append(body.count(b'"event_type":"span"'))
            self.wfile.write(b"HTTP/1.1 202 Accepted\r\nContent-Length: 2\r\n\r\n{}")


def make_rows(count: int) -> Iterator[dict]:
    """Chat calls of about 1 kB on the wire, four to a trace."""
    dice, now = random.Random(0), time.time_ns()

    # Drawn once, or writing a million rows would take half as long as exporting them.
    questions, answers = (
        [" ".join(dice.choices(WORDS, k=k)) for _ in range(997)] for k in (30, 15)
    )

    for number in range(count):
        yield {
            "trace_id": f"{number // 4 + 2**100:032x}",
            "span_id": str(10**17 + number),
            "session_id": f"s-{number // 40}",
            "kind": "llm",
            "name": "triage",
            "start_ns": now - number * 1000,
            "duration_ns": dice.randrange(10**8, 10**9),
            "model_name": "m-small",
            "model_provider": "acme",
            "input": [
                {"role": "system", "content": "Route each ticket to the right team."},
                {"role": "user", "content": questions[number % 997]},
            ],
            "output": answers[number % 997],
            "metadata": {"temperature": 0.2, "retrieval": {"top_k": 4}},
            "metrics": {"input_tokens": 48, "output_tokens": 21, "total_tokens": 69},
            "tags": ["team:support", f"ticket:t-{number}"],
        }


def write_lines(path: Path, rows: Iterable[dict]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def sealed_environment(sink: Sink, scratch: Path) -> dict[str, str]:
    """No key and no site. Whatever ddtrace can send by itself is off, or aimed at the sink."""
    switches = (
        "INSTRUMENTATION_TELEMETRY REMOTE_CONFIGURATION CRASHTRACKING TRACE RUNTIME_METRICS "
        "PROFILING LLMOBS LLMOBS_AGENTLESS"
    )
    return {f"DD_{name}_ENABLED": "false" for name in switches.split()} | {
        "DD_TRACE_AGENT_URL": sink.url,
        "DD_DOGSTATSD_URL": f"unix://{scratch}/no-statsd.sock",
        "HOME": str(scratch),
    }


def run_command(sink: Sink, scratch: Path, rows: Path) -> tuple[float, float, int]:
    """Seconds, CPU seconds and peak bytes of the real command, from its start to its end."""
    command = [sys.executable, "-m", "llmobs_tui.tui.cli", "export", "spans", rows, "--json"]
    started = time.perf_counter()
    process = subprocess.Popen(
        [*command, "--ml-app", "bench", "--agent-url", sink.url],
        cwd=scratch,
        env=sealed_environment(sink, scratch),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The export command failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak


def compare_speed(sink: Sink, scratch: Path, spans: int) -> bool:
    rows = write_lines(scratch / "rows.jsonl", make_rows(spans))
    command_s, _, _ = run_command(sink, scratch, rows)
    # ddtrace's writer takes finished events, so it is given the very spans that we sent.
    expected = sink.take_spans()
    if len({span["span_id"] for span in expected}) != spans:
        sys.exit("The export command lost spans.")
    sides = {
        "ours": (sys.executable, rows),
        "ddtrace": (peer_python("ddtrace", DDTRACE), write_lines(scratch / "wire.jsonl", expected)),
    }
    rates = {(side, by): [] for side in sides for by in TIMES}
    for _ in range(ROUNDS):
        for side, (python, path) in sides.items():
            env = sealed_environment(sink, scratch)
            seconds = subprocess.check_output([python, SENDER, side, sink.url, path], env=env)
            if sink.take_spans() != expected:
                sys.exit(f"{side} dropped or changed spans.")
            for by, each in zip(TIMES, seconds.split(), strict=True):
                rates[side, by].append(spans / float(each))
    print(f"{spans:,} spans, none dropped; median (range) of {ROUNDS} rounds")
    ratios = []
    for by in TIMES:
        print(f"  Spans a second {by}")
        ours, theirs = rates["ours", by], rates["ddtrace", by]
        for label, each in (("ExportClient", ours), (DDTRACE, theirs)):
            print(f"    {label:<18}{median(each):>9,.0f}  ({min(each):,.0f} to {max(each):,.0f})")
        ratios.append(median(ours) / median(theirs))
        print(f"    ratio {ratios[-1]:.2f} (target: {SPEED_TARGET:g} or more)")
    print(f"  `export spans`, with start-up, parsing and the outbox: {spans / command_s:,.0f}")
    return min(ratios) >= SPEED_TARGET


def compare_memory(sink: Sink, scratch: Path) -> bool:
    sink.keeps_bodies, peaks = False, []
    for size in MEMORY_SIZES:
        rows = write_lines(scratch / "rows.jsonl", make_rows(size))
        sink.counts.clear()
        seconds, cpu_s, peak = run_command(sink, scratch, rows)
        if sum(sink.counts) != size:
            sys.exit(f"{sum(sink.counts):,} of {size:,} spans arrived.")
        print(
            f"`export spans` on {size:,} rows: {peak / 1e6:.0f} MB at most, {seconds:.1f} s, "
            f"{cpu_s / size * 1e6:.0f} µs of CPU a row"
        )
        peaks.append(peak)
    print(f"  ratio {peaks[1] / peaks[0]:.2f} (target: {MEMORY_TARGET:g} or less)")
    return peaks[1] / peaks[0] <= MEMORY_TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--skip-memory", action="store_true", help="needs 2 GB of disk otherwise")
    parser.add_argument("--spans", type=int, default=SPANS, help="how many each side is timed on")
    options = parser.parse_args()
    with Sink() as sink, tempfile.TemporaryDirectory() as scratch:
        # Memory first: on Linux a child's peak is never below that of its parent when it started.
        memory_met = options.skip_memory or compare_memory(sink, Path(scratch))
        sink.keeps_bodies = True
        speed_met = compare_speed(sink, Path(scratch), options.spans)
        sink.shutdown()
        if sink.strays:
            sys.exit(f"The sink got other requests too: {sink.strays[:3]}")
    sys.exit(0 if speed_met and memory_met else 1)


if __name__ == "__main__":
    main()
