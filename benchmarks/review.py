"""The review screen on a huge log, measured on the real program through a pseudo-terminal.

    python -m benchmarks.review [CONVERSATIONS]

The default is 100,000 conversations of about 10 kB. The key is `p`, which writes a label to disk
and paints the next conversation. It is timed while the log is being read, and again afterwards.
"""

import json
import random
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import psutil

from benchmarks.screens import OURS, Terminal

KEYS, SMALL = 20, 100
FIRST_SECONDS, KEY_RATIO, MOST_MEGABYTES = 2, 2, 500
_WORDS = ["the", "order", "parcel", "refund", "was", "not", "your", "can", "we", "please", "today"]


def write_log(path: Path, count: int) -> None:
    chance = random.Random(0)
    texts = [" ".join(chance.choices(_WORDS, k=60)) for _ in range(500)]
    with path.open("w") as file:
        for number in range(count):
            messages = [{"role": "system", "content": " ".join(texts[:8])}]
            for turn in range(6):
                function = {"name": f"tool_{turn}", "arguments": json.dumps({"order": number})}
                call = {"id": f"t{turn}", "type": "function", "function": function}
                asked, result, answer = chance.sample(texts, 3)
                messages += [
                    {"role": "user", "content": asked},
                    {"role": "assistant", "content": None, "tool_calls": [call]},
                    {"role": "tool", "tool_call_id": call["id"], "content": result},
                    {"role": "assistant", "content": f"**Done.** {answer}"},
                ]
            row = {"id": f"c{number:06}", "messages": messages, "channel": f"web-{number % 5}"}
            file.write(json.dumps(row) + "\n")


def key_to_repaint(terminal: Terminal, first: int) -> float:
    times = []
    for labelled in range(first, first + KEYS):
        time.sleep(0.25)
        terminal.press("p")
        times.append(terminal.seconds_until(f" {labelled} of "))
    return median(times)


def measure(log: Path, count: int) -> dict[str, float]:
    start = time.perf_counter()
    with closing(Terminal([*OURS, "review", str(log)], log.parent)) as terminal:
        first = terminal.seconds_until("tool_0")
        early = key_to_repaint(terminal, 1)
        # The total is painted only when its line changes, which a key makes sure of.
        terminal.press("p")
        terminal.seconds_until(f" of {count:,} reviewed", patience=600)
        read = time.perf_counter() - start
        time.sleep(1)
        late = key_to_repaint(terminal, KEYS + 2)
        [program] = psutil.Process().children()
        megabytes = program.memory_info().rss / 1e6
    return {"first": first, "early": early, "late": late, "read": read, "megabytes": megabytes}


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else 100_000
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for size in (SMALL, count):
            # Apart, or the larger log would have the labels of the smaller.
            (log := Path(scratch, str(size), "log.jsonl")).parent.mkdir()
            write_log(log, size)
            each = results[size] = measure(log, size)
            print(
                f"{size:,} conversations, {log.stat().st_size / 1e6:,.0f} MB: the first shows in "
                f"{each['first']:.2f} s; all are read within {each['read']:.0f} s; a key takes "
                f"{each['early'] * 1000:.0f} ms at the start and {each['late'] * 1000:.0f} ms "
                f"at the end; {each['megabytes']:.0f} MB of memory at the end"
            )
    large = results[count]
    ratio = max(large["early"], large["late"]) / results[SMALL]["late"]
    print(
        f"The slower key takes {ratio:.2f}x its time at {SMALL}. Targets: the first within "
        f"{FIRST_SECONDS} s, a key within {KEY_RATIO}x, and under {MOST_MEGABYTES} MB."
    )
    if large["first"] > FIRST_SECONDS or ratio > KEY_RATIO or large["megabytes"] > MOST_MEGABYTES:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
