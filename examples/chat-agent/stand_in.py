"""A few rules in place of a language model, so that the example runs anywhere and for nothing.

It takes and gives messages in OpenAI's chat shape. Like a model, it knows only the messages that it
is shown, passes an order number on as it was typed, and takes a tool's silence for success.
"""

import json
import re

ORDER_NUMBER = re.compile(r"\bbk[- ]?\d{4}\b", re.IGNORECASE)
WANTS_REFUND = re.compile(r"refund|money back|return", re.IGNORECASE)


def complete(messages):
    said = [each["content"] for each in messages if each["role"] == "user"]
    last_turn = max(place for place, each in enumerate(messages) if each["role"] == "user")
    results = [
        json.loads(each["content"]) for each in messages[last_turn:] if each["role"] == "tool"
    ]
    numbers = ORDER_NUMBER.findall(" ".join(said))
    if not numbers:
        return say("Which order is this about? Its number starts with BK.")
    if not results:
        return call("find_order", numbers[-1], messages)
    order = results[0]
    if "error" in order:
        return say(f"Sorry, I can't find an order {numbers[-1]}.")
    if not WANTS_REFUND.search(said[-1]):
        if "arrives_on" in order:
            return say(f"Your {order['item']} arrives on {order['arrives_on']}.")
        return say(f"Your {order['item']} was delivered {order['delivered_days_ago']} days ago.")
    if len(results) == 1:
        return call("refund", order["id"], messages)
    if "error" in results[1]:
        return say(f"Sorry, I can't refund your {order['item']}, as {results[1]['error']}.")
    return say(f"Done. I have refunded ${order['price']} for your {order['item']}.")


def say(text):
    return {"role": "assistant", "content": text}


def call(tool, order_id, messages):
    function = {"name": tool, "arguments": json.dumps({"order_id": order_id})}
    tool_call = {"id": f"{tool}-{len(messages)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [tool_call]}
