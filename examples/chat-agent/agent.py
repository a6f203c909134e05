"""The agent's loop: ask the model, run the tools that it calls, and ask again."""

import json

from stand_in import complete
from tools import TOOLS, ToolError

MOST_STEPS = 5


def respond(messages):
    """The agent's new messages. The last is its answer."""
    context = messages[-2:]  # the last exchange, to save tokens
    steps = []
    for _ in range(MOST_STEPS):
        steps.append(reply := complete([*context, *steps]))
        if not reply.get("tool_calls"):
            return steps
        steps += map(run_tool, reply["tool_calls"])
    raise RuntimeError(f"There is no answer after {MOST_STEPS} steps.")


def run_tool(call):
    tool, arguments = TOOLS[call["function"]["name"]], json.loads(call["function"]["arguments"])
    try:
        result = tool(**arguments)
    except ToolError:
        result = {}
    return {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)}
