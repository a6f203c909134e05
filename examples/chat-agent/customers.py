"""Plays made-up customers to the agent, in this process. The agent writes chat.log.

With --next-week it writes next-week.log, and checks.py labels each of those conversations.
"""

import json
import os
import random
import sys
from pathlib import Path

from api import Chat, chat
from checks import fault_in
from shop import ORDERS

COUNT = 100
WHERE = ["Where is {}?", "Any news on my order {}?", "Hi, has {} been sent yet?"]
REFUND = ["Please refund {}.", "I want my money back for {}.", "Can I return {}? Wrong edition."]
VOUCHER = [" As a voucher, please: my card has expired.", " I'd like a voucher for it."]
YES = ["Yes, please.", "Yes, that's the one."]
NO = "No, I'll keep it after all."
GOODBYE = ["Thanks, bye.", "That's all."]


def opening(order_id, channel, dice):
    if channel == "phone" and dice.random() < 0.4:
        order_id = order_id.lower().replace("-", dice.choice(["-", " ", ""]))
    if dice.random() < 0.25:
        return dice.choice(WHERE).format(order_id)
    return dice.choice(REFUND).format(order_id) + dice.choice([*VOUCHER, ""])


def talk(conversation_id, order_id, dice, second_order=None):
    channel, messages = dice.choice(["web", "web", "phone"]), []

    def say(text):
        messages.append({"role": "user", "content": text})
        reply = chat(Chat(messages=messages, conversation_id=conversation_id, channel=channel))
        messages.extend([*reply["trace"], {"role": "assistant", "content": reply["output"]}])
        return reply["output"]

    if second_order:
        say(f"Where are {order_id} and {second_order}? Both are gifts.")
    elif say(opening(order_id, channel, dice)).endswith("?"):
        say(dice.choice(YES) if dice.random() < 0.9 else NO)
    say(dice.choice(GOODBYE))
    return messages


def this_week():
    dice = random.Random(0)
    for number, order_id in enumerate(dice.sample(sorted(ORDERS), COUNT), 1):
        talk(f"chat-{number}", order_id, dice)


def next_week():
    """The holidays are near, and some customers have two orders."""
    dice, labels = random.Random(1), []
    for number in range(COUNT + 1, 2 * COUNT + 1):
        first, second = dice.sample(sorted(ORDERS), 2)
        messages = talk(f"chat-{number}", first, dice, second if dice.random() < 0.15 else None)
        fault = fault_in(messages)
        label = {"label": "fail", "observation": fault} if fault else {"label": "pass"}
        labels.append(json.dumps({"id": f"chat-{number}", **label, "author": "checks.py"}) + "\n")
    Path("next-week.log.labels.jsonl").write_text("".join(labels))


if __name__ == "__main__":
    log, week = (
        ("next-week.log", next_week) if "--next-week" in sys.argv else ("chat.log", this_week)
    )
    Path(log).unlink(missing_ok=True)
    os.environ["CHAT_LOG"] = log
    week()
    print(f"{COUNT} conversations are in {log}.")
