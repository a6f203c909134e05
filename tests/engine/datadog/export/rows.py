"""Rows for export tests, and files of them."""

import json
import time

NOW_NS = time.time_ns()


def span(number=1, **fields):
    ids = {"trace_id": "6a10f3c2", "span_id": f"s{number:05}"}
    return ids | {"kind": "llm", "name": "triage", "start_ns": NOW_NS, "duration_ns": 7} | fields


def spans(count):
    return [span(number) for number in range(count)]


def evaluation(**fields):
    return {"label": "exact", "trace_id": "6a10f3c2", "span_id": "s1", "score_value": 1.0} | fields


def ids_of(rows):
    return sorted(row["span_id"] for row in rows)


def write_rows(path, rows):
    """A string stands for a line as it is."""
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path
