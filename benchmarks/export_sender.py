"""One timed sender for export_spans.py: `python export_sender.py ours|ddtrace URL FILE`.

Each side starts with its spans in memory, in its own form, and is timed until the last reply.
It prints the seconds on the clock, then those of CPU in all of its threads.
"""

import json
import sys
import time
from collections.abc import Callable


def timed(work: Callable[[], object]) -> tuple[float, float]:
    clock, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - clock, time.process_time() - cpu


def time_ours(url: str, rows: list[dict]) -> tuple[float, float]:
    from llmobs_tui.engine.export import ExportClient

    client = ExportClient("bench", agent_url=url)
    return timed(lambda: client.send_spans(rows))


def time_ddtrace(url: str, events: list[dict]) -> tuple[float, float]:
    """The writer drops what does not fit its buffer, so it is flushed each time that is full.

    That is its fastest use without loss: it never waits for its own timer.
    """
    from ddtrace.llmobs._writer import LLMObsSpanWriter

    writer = LLMObsSpanWriter(interval=3600, timeout=30, is_agentless=False, _override_url=url)

    def send() -> None:
        for count, event in enumerate(events, 1):
            writer.enqueue(event)
            if count % writer.BUFFER_LIMIT == 0:
                writer.periodic()
        writer.periodic()

    return timed(send)


if __name__ == "__main__":
    side, url, path = sys.argv[1:]
    with open(path) as file:
        spans = [json.loads(line) for line in file]
    print(*{"ours": time_ours, "ddtrace": time_ddtrace}[side](url, spans))
