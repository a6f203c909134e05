"""Stands in for a proposer. It invents nothing: it picks one of three edits written in advance."""

import json
import sys
from collections import Counter
from pathlib import Path

# By the scorer's reason: a summary, a file, the old text and the new.
EDITS = {
    "Could not find an order that exists.": (
        "Find an order however its number is typed.",
        "tools.py",
        "ORDERS.get(order_id, ",
        'ORDERS.get(f"BK-{order_id[-4:]}", ',
    ),
    "Claimed a refund that was never made.": (
        "Tell the model when a tool fails.",
        "agent.py",
        "except ToolError:\n        result = {}",
        'except ToolError as error:\n        result = {"error": str(error)}',
    ),
    "Refunded the card, not a voucher as asked.": (
        "Show the model the whole conversation.",
        "agent.py",
        "context = messages[-2:]  # the last exchange, to save tokens",
        "context = messages",
    ),
}

if __name__ == "__main__":
    reasons = Counter(failure["justification"] for failure in json.load(sys.stdin)["failures"])
    for summary, name, old, new in (EDITS[r] for r, _ in reasons.most_common() if r in EDITS):
        if old in (text := Path(name).read_text()):
            Path(name).write_text(text.replace(old, new))
            print(summary)
            break
