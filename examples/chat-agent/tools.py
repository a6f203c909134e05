"""What the agent can do. A refund moves no money, so a conversation can be replayed."""

from shop import ORDERS, RETURN_DAYS


class ToolError(Exception):
    pass


def find_order(order_id):
    return ORDERS.get(order_id, {"error": "There is no such order."})


def refund(order_id, to):
    order = ORDERS[order_id]
    if "arrives_on" in order:
        raise ToolError("it has not been delivered yet")
    if order["delivered_days_ago"] > RETURN_DAYS:
        raise ToolError(f"it was delivered more than {RETURN_DAYS} days ago")
    return {"refunded": order["price"], "to": to}


TOOLS = {"find_order": find_order, "refund": refund}
