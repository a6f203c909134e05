"""Logs week after week, whose faults a scripted model can judge, describe and group."""

import json
import re
from datetime import datetime, timedelta
from pathlib import Path

from tests.fakes.judge import judge_by_rubric

FIRST_MONDAY = datetime(2026, 1, 5, 9)  # of 2026-W02


def describe(asked):
    found = re.search(r"FAULT-(\w+)", asked.block("datapoint_conversation"))
    return f"It went wrong; wanted {found[1] if found else 'nothing'}."


ROLES = {"judge": judge_by_rubric, "describer": describe}


def week(number, size=100, without=(), **faults):
    """Rows with a time, a release and a score. `faults` has how many there are of each kind."""
    kinds = [kind for kind, count in faults.items() for _ in range(count)]
    kinds += [None] * (size - len(kinds))
    began = FIRST_MONDAY + timedelta(weeks=number)
    rows = [
        {
            "id": f"w{number}-{place:03}",
            "messages": [
                {"role": "user", "content": f"Where is order {number}-{place}?"},
                {"role": "assistant", "content": f"FAULT-{kind}" if kind else "On its way."},
            ],
            "timestamp": (began + timedelta(days=place % 5, seconds=place)).isoformat(),
            "release": f"v1.{number + 8}",
            "score": int(kind is None),
        }
        for place, kind in enumerate(kinds)
    ]
    return [{key: each for key, each in row.items() if key not in without} for row in rows]


def write(name, *weeks):
    Path(name).write_text("".join(json.dumps(row) + "\n" for rows in weeks for row in rows))
    return name
