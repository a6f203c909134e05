"""A few rules in place of a language model, so that the example runs anywhere and for nothing.

It follows system.md, and takes and gives messages in OpenAI's chat shape. Like a model, it knows
only the messages that it is shown, passes an order number on as it was typed, and takes a tool's
silence for success.
"""

import json
import re

ORDER_NUMBER = re.compile(r"\bbk[- ]?\d{4}\b", re.IGNORECASE)
WANTS_REFUND = re.compile(r"refund|money back|return", re.IGNORECASE)
AGREES = re.compile(r"\W*(yes|sure|ok|go ahead|please do)\b", re.IGNORECASE)
QUESTION = "Shall I refund it?"


def complete(messages):
    turn = max(place for place, each in enumerate(messages) if each["role"] == "user")
    request, before = messages[turn]["content"], messages[turn - 1]["content"] if turn else ""
    result = json.loads(messages[-1]["content"]) if messages[-1]["role"] == "tool" else None
    if before.endswith(QUESTION) and AGREES.match(request):
        return refund(ORDER_NUMBER.findall(before)[0], result, messages)
    if numbers := ORDER_NUMBER.findall(request):
        return look_up(numbers[-1], result, request, messages)
    if before.endswith(QUESTION):
        return say("All right, I have changed nothing.")
    return say("Goodbye, and happy reading." if turn else "Which order is this about?")


def look_up(number, order, request, messages):
    if order is None:
        return call("find_order", messages, order_id=number)
    if "error" in order:
        return say(f"Sorry, I can't find an order {number}.")
    if WANTS_REFUND.search(request):
        return say(f"{order['id']} is your {order['item']}, for ${order['price']}. {QUESTION}")
    if "arrives_on" in order:
        return say(f"Your {order['item']} arrives on {order['arrives_on']}.")
    return say(f"Your {order['item']} was delivered {order['delivered_days_ago']} days ago.")


def refund(number, result, messages):
    if result is None:
        is_voucher = any("voucher" in m["content"] for m in messages if m["role"] == "user")
        return call("refund", messages, order_id=number, to="voucher" if is_voucher else "card")
    if "error" in result:
        return say(f"Sorry, I can't refund {number}, as {result['error']}.")
    return say(f"Done. I have refunded {number}.")


def say(text):
    return {"role": "assistant", "content": text}


def call(tool, messages, **arguments):
    function = {"name": tool, "arguments": json.dumps(arguments)}
    tool_call = {"id": f"{tool}-{len(messages)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [tool_call]}
