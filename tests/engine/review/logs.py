"""Small logs to review."""

import json

from llmobs_tui.engine.core.case import sample
from llmobs_tui.engine.review.review import Review


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def called(*calls):
    """Each call is an id, a tool's name and its arguments."""
    made = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for id, name, given in calls
    ]
    return said("assistant", None, tool_calls=made)


def chat(number):
    """Every fifth one has a refund that failed."""
    fails = number % 5 == 0
    return [
        said("system", "You help with parcels and refunds.\nNever promise a date."),
        said("user", f"Where is order {number}?"),
        called(
            ("a", "refund" if fails else "track", {"order": number, "town": f"Tromsø-{number}"})
        ),
        said("tool", "Error: card expired" if fails else '{"state": "sent"}', tool_call_id="a"),
        said("assistant", "It is **on its way**."),
        said("user", "Thanks"),
    ]


def write_log(folder, count=20):
    rows = [
        {"id": f"c{n}", "messages": chat(n), "metadata": {"channel": "app" if n % 2 else "web"}}
        for n in range(count)
    ]
    (path := folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def order_of(count=20, seed=0):
    return sample([f"c{n}" for n in range(count)], count, seed)


def read_review(path, **options):
    review = Review([path], **{"author": "ann"} | options)
    review.read()
    return review


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def write_rows(path, rows, mode="w"):
    path.parent.mkdir(exist_ok=True)
    with path.open(mode) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path
