"""The shop's made-up orders. They are the same every time."""

import random

RETURN_DAYS = 30
BOOKS = ["atlas", "cookbook", "dictionary", "field guide", "novel", "songbook"]
WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]


def _order(number):
    dice = random.Random(number)
    order = {"id": f"BK-{number}", "item": dice.choice(BOOKS), "price": dice.randrange(8, 60)}
    if dice.random() < 0.15:
        return order | {"arrives_on": dice.choice(WEEKDAYS)}
    return order | {"delivered_days_ago": dice.randrange(2, 40)}


ORDERS = {order["id"]: order for order in map(_order, range(1000, 2000))}
