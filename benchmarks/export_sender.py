"""One timed sender for export_spans.py: `python export_sender.py ours|ddtrace URL FILE`.

Each side starts with its spans in memory, in its own form, and is timed until the last reply.
"""

import json
import sys
import time


def time_ours(url: str, rows: list[dict]) -> float:
    from llmobs_tui.engine.export import ExportClient

    client = ExportClient("bench", agent_url=url)
    started = time.perf_counter()
    client.send_spans(rows)
    return time.perf_counter() - started


def time_ddtrace(url: str, events: list[dict]) -> float:
    """The writer drops what does not fit its buffer, so it is flushed each time that is full.

    That is its fastest use without loss: it never waits for its own timer.
    """
    from ddtrace.llmobs._writer import LLMObsSpanWriter

    writer = LLMObsSpanWriter(interval=3600, timeout=30, is_agentless=False, _override_url=url)
    started = time.perf_counter()
    for count, event in enumerate(events, 1):
        writer.enqueue(event)
        if count % writer.BUFFER_LIMIT == 0:
            writer.periodic()
    writer.periodic()
    return time.perf_counter() - started


if __name__ == "__main__":
    side, url, path = sys.argv[1:]
    with open(path) as file:
        spans = [json.loads(line) for line in file]
    print({"ours": time_ours, "ddtrace": time_ddtrace}[side](url, spans))
