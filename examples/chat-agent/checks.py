"""A scorer that needs no model: it holds the answer against the shop's own records."""

import re

from shop import ORDERS, RETURN_DAYS


def is_right(input, output, expected):
    fault = fault_in(input, output)
    return {"score": fault is None, "justification": fault or "It agrees with the shop's records."}


def fault_in(messages, answer):
    said = [each["content"] for each in messages if each["role"] == "user"]
    order = ORDERS["BK-" + re.findall(r"\d{4}", " ".join(said))[-1]]
    if "Which order" in answer:
        return "Asked for the order number, which the customer had already given."
    if "can't find" in answer:
        return "Could not find an order that exists."
    if not re.search("refund|money back|return", said[-1]):
        fact = order.get("arrives_on") or f" {order['delivered_days_ago']} days"
        return None if fact in answer else "Did not say where the order is."
    if "arrives_on" not in order and order["delivered_days_ago"] <= RETURN_DAYS:
        return None if f"refunded ${order['price']} " in answer else "Gave no refund that was due."
    if "refunded" in answer:
        return "Claimed a refund that the shop's rules refuse."
    return None if "can't refund" in answer else "Did not say that there is no refund."
