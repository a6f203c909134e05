"""The two screen targets, measured on the real program through a pseudo-terminal.

    python -m benchmarks.screens

First paint is from starting the process to its first text, beside an empty Textual app. That text
says what is being read, so the time until the panels are filled is given too.
Key to repaint is from writing a key to seeing the cursor on the next case, while this process
holds the run's lock and appends results as a driver would.
"""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from statistics import median

from llmobs_tui.engine.core.case import Case
from llmobs_tui.engine.core.files import LineAppender
from llmobs_tui.engine.core.results import IterationRow
from llmobs_tui.engine.store import events as ev
from llmobs_tui.engine.store.folder import RunFolder, new_folder
from llmobs_tui.engine.store.journal import begin_log, write_cases

STARTS, KEYS, RESULTS_PER_SECOND = 5, 30, 1000
OURS = [sys.executable, "-m", "llmobs_tui.tui.cli"]
EMPTY_APP = """
from textual.app import App
from textual.widgets import Label

class Empty(App):
    def compose(self):
        yield Label("empty-app")

Empty().run()
"""
_COLOURS = re.compile(rb"\x1b\[[0-9;]*m")


class Terminal:
    def __init__(self, command: list[str], folder: Path) -> None:
        self._near, far = pty.openpty()
        fcntl.ioctl(far, termios.TIOCSWINSZ, struct.pack("HHHH", 48, 160, 0, 0))
        env = os.environ | {"TERM": "xterm-256color", "COLUMNS": "160", "LINES": "48"}
        self._since, self._seen = time.perf_counter(), b""
        self._process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=far, stdout=far, stderr=far
        )
        os.close(far)

    def press(self, key: str) -> None:
        while select.select([self._near], [], [], 0)[0]:
            os.read(self._near, 65536)
        self._since, self._seen = time.perf_counter(), b""
        os.write(self._near, key.encode())

    def seconds_until(self, text: str, patience: float = 120) -> float:
        """Since the start, or the last key."""
        while text.encode() not in _COLOURS.sub(b"", self._seen):
            if time.perf_counter() - self._since > patience:
                raise TimeoutError(f"{text!r} was never painted.")
            if select.select([self._near], [], [], 1)[0]:
                # What was searched already would otherwise be searched again and again.
                self._seen = self._seen[-4096:] + os.read(self._near, 65536)
        return time.perf_counter() - self._since

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._near)


def opened(number: int, size: int) -> ev.EvaluationOpened:
    return ev.EvaluationOpened(
        number=number, sha="0" * 40, split="val", iteration=number, case_count=size, passes=1
    )


def result(evaluation: int, index: int) -> list[ev.Event]:
    case = f"c{index:06}"
    return [
        ev.CallStarted(role="app"),
        ev.OutputRecorded(evaluation=evaluation, case=case, rep=0, output="billing"),
        ev.ScoreRecorded(evaluation=evaluation, case=case, rep=0, score=index % 2),
    ]


def scored_run(parent: Path, size: int) -> RunFolder:
    parent.mkdir()
    folder = new_folder(parent)
    write_cases(folder, "val", (Case(f"c{i:06}", f"Ticket {i}", "billing") for i in range(size)))
    row = IterationRow(iteration=0, decision="baseline", evaluation=0, runs=1, after_score=0.5)
    begin_log(
        folder,
        ev.RunCreated(id=folder.path.name, time="", name="benchmark", val_count=size),
        [
            opened(0, size),
            *(event for index in range(size) for event in result(0, index)),
            ev.IterationDecided(row=row),
        ],
    )
    return folder


@contextmanager
def going_on(folder: RunFolder, size: int) -> Iterator[None]:
    """The same rate of new results at every size."""
    done = threading.Event()

    def append() -> None:
        with closing(LineAppender(folder.events)) as log:
            for total in count():
                if total % (RESULTS_PER_SECOND // 100) == 0 and done.wait(0.01):
                    return
                evaluation, index = divmod(total, size)
                start = [opened(evaluation + 1, size)] if index == 0 else []
                for event in (*start, *result(evaluation + 1, index)):
                    log.append(event.model_dump_json())

    with folder.driving():
        (writer := threading.Thread(target=append)).start()
        try:
            yield
        finally:
            done.set()
            writer.join()


def key_to_repaint(folder: RunFolder, size: int) -> float:
    command = [*OURS, "audit", str(folder.path)]
    with going_on(folder, size), closing(Terminal(command, folder.path)) as terminal:
        terminal.seconds_until("Domain notes")
        terminal.press("3")
        terminal.seconds_until("▸   c000000")
        times = []
        for row in range(1, KEYS + 1):
            time.sleep(0.13)
            terminal.press("j")
            times.append(terminal.seconds_until(f"▸   c{row:06}"))
    return median(times)


def first_paints(small: RunFolder, large: RunFolder) -> dict[str, float]:
    starts = {
        "empty Textual app": ([sys.executable, "-c", EMPTY_APP], "empty-app"),
        "llmobs-tui": (OURS, "Looking for runs"),
        "llmobs-tui, runs listed (no target)": (OURS, "interrupted"),
        "a run of 100,000 cases": ([*OURS, "audit", str(large.path)], "Reading the run"),
        "100 cases, panels filled (no target)": ([*OURS, "audit", str(small.path)], "0.500"),
    }
    times: dict[str, list[float]] = {name: [] for name in starts}
    for _ in range(STARTS):
        for name, (command, text) in starts.items():
            with closing(Terminal(command, small.path.parents[2])) as terminal:
                times[name].append(terminal.seconds_until(text))
    return {name: median(each) for name, each in times.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs = {size: scored_run(Path(scratch, str(size)), size) for size in (100, 100_000)}
        paints = first_paints(*runs.values())
        print(f"First paint, median of {STARTS} (target: within 2x)")
        for name, seconds in paints.items():
            print(f"  {name:<40}{seconds:6.2f} s {seconds / paints['empty Textual app']:5.2f}x")
        keys = {size: key_to_repaint(folder, size) for size, folder in runs.items()}
        print(f"Key to repaint during a live run, median of {KEYS} (target: within 2x)")
        for size, seconds in keys.items():
            print(f"  {f'{size:,} cases':<40}{seconds * 1000:5.1f} ms {seconds / keys[100]:5.2f}x")


if __name__ == "__main__":
    main()
