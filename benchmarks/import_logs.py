"""`import` on large logs: its time beside a tenth of the size, its memory, and the first row.

    python -m benchmarks.import_logs [--conversations 100000]

A conversation takes about 10 kB in either format, so the default is about 1 GB of each.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.data.logs import read_logs

MEMORY_TARGET_MB = 500
LINEAR_TARGET = 1.5  # the time for each conversation, over that at a tenth of the size
FIRST_TARGET_S = 2.0
AT_ONCE = 500  # conversations whose spans are mixed in the log
WORDS = ("order", "refund", "pump", "tyre", "please", "arrive", "card", "größe", "the", "my")


def chat(number: int, words_each: int) -> list[Json]:
    chance = random.Random(number)

    def said(role: str, **more: str) -> Json:
        return {"role": role, "content": " ".join(chance.choices(WORDS, k=words_each)), **more}

    function = {"name": "lookup", "arguments": json.dumps({"order": number})}
    calls = [{"id": "c1", "type": "function", "function": function}]
    return [
        *(said("system"), said("user")),
        {"role": "assistant", "content": None, "tool_calls": calls},
        said("tool", tool_call_id="c1"),
        *(said("assistant"), said("user"), said("assistant")),
    ]


def message_log(count: int) -> Iterator[Json]:
    return ({"id": f"chat-{n}", "messages": chat(n, 270)} for n in range(count))


def span_log(count: int) -> Iterator[Json]:
    """Three calls in two traces, each resending the history, far apart in the file."""
    for first in range(0, count, AT_ONCE):
        chats = {n: chat(n, 105) for n in range(first, min(count, first + AT_ONCE))}
        for place in (2, 4, 6):
            spans = [span(number, messages, place) for number, messages in chats.items()]
            yield {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def span(number: int, messages: list[Json], place: int) -> Json:
    values = {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": f"chat-{number}",
        "gen_ai.input.messages": json.dumps(messages[:place], ensure_ascii=False),
        "gen_ai.output.messages": json.dumps([messages[place]], ensure_ascii=False),
    }
    trace = random.Random(f"{number} {place == 6}").randbytes(16).hex()
    return {
        "traceId": trace,
        "spanId": f"{trace[:15]}{place}",
        "startTimeUnixNano": str(1_790_000_000 * 10**9 + number * 1000 + place),
        "attributes": [
            {"key": key, "value": {"stringValue": each}} for key, each in values.items()
        ],
    }


def imported(log: Path, count: int) -> tuple[float, float]:
    """The command's seconds and its peak in MB, once its rows are checked.

    On Linux the peak is never less than this process's own, so it may be too high.
    """
    out = log.with_name("out.jsonl")
    command = [sys.executable, "-m", "llmobs_tui.tui.cli", "import", str(log), "-o", str(out)]
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit("The import failed.")
    with out.open(encoding="utf-8") as file:
        whole = sum(len(row["input"]) == 6 and bool(row["output"]) for row in map(json.loads, file))
    if whole != count:
        sys.exit(f"Only {whole:,} of {count:,} conversations came out whole.")
    out.unlink()
    return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(name: str, rows: Callable[[int], Iterator[Json]], count: int, folder: Path) -> bool:
    log, each = folder / "log.jsonl", []
    for size in (count // 10, count):
        with log.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows(size))
        seconds, peak = imported(log, size)
        each.append(seconds / size)
        megabytes = log.stat().st_size / 1e6
        print(f"{name}: {size:,} in {megabytes:,.0f} MB: {seconds:.1f} s, peak {peak:.0f} MB")
    began = time.perf_counter()
    next(read_logs([log]).conversations())
    first, ratio = time.perf_counter() - began, each[1] / each[0]
    print(f"{name}: time for each is {ratio:.2f} of that at a tenth; the first after {first:.2f} s")
    # A log's last line can add to its first conversation, so spans cannot be shown sooner.
    is_prompt = first <= FIRST_TARGET_S or rows is span_log
    return is_prompt and ratio <= LINEAR_TARGET and peak < MEMORY_TARGET_MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=100_000)
    count = parser.parse_args().conversations
    with tempfile.TemporaryDirectory() as folder:
        logs = {"messages": message_log, "spans": span_log}
        met = [measure(name, rows, count, Path(folder)) for name, rows in logs.items()]
    if not all(met):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
