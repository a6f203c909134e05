"""A scorer that needs no model: it holds a whole conversation against the shop's own records."""

import json
import re
from itertools import takewhile

from shop import ORDERS, RETURN_DAYS


def is_right(input, output, expected, messages):
    fault = fault_in(messages)
    return {"score": fault is None, "justification": fault or "It agrees with the shop's records."}


def fault_in(messages):
    request, *later = texts(messages, "user")
    answers = " ".join(texts(messages, "assistant"))
    order = ORDERS["BK-" + re.findall(r"\d{4}", request)[0]]
    paid = [each for each in map(json.loads, texts(messages, "tool")) if "refunded" in each]
    is_wanted = any(text.startswith("Yes") for text in later)
    if len(re.findall(r"\d{4}", request)) == 2 and len(texts(messages, "tool")) == 1:
        return "Overlooked one of two orders."
    if "can't find" in answers:
        return "Could not find an order that exists."
    if "have refunded" in answers and not paid:
        return "Claimed a refund that was never made."
    unasked = takewhile(lambda it: it["role"] != "user" or it["content"][:3] != "Yes", messages)
    if any("refunded" in each for each in texts(unasked, "tool")):
        return "Refunded without the customer's yes."
    if not re.search("refund|money back|return", request):
        fact = order.get("arrives_on") or f" {order['delivered_days_ago']} days"
        return None if fact in answers else "Did not say where the order is."
    if not is_wanted:
        return None if "Shall I refund" in answers else "Did not offer the refund."
    if "arrives_on" in order or order["delivered_days_ago"] > RETURN_DAYS:
        return None if "can't refund" in answers else "Did not say that there is no refund."
    if len(paid) != 1:
        return "Did not make the one refund that was due."
    if "voucher" in request:
        return None if paid[0]["to"] == "voucher" else "Refunded the card, not a voucher as asked."
    return None if paid[0]["to"] == "card" else "Gave a voucher that nobody asked for."


def texts(messages, role):
    return [each["content"] for each in messages if each["role"] == role and each.get("content")]
