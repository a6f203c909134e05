"""Plays made-up customers to the agent, in this process. The agent writes chat.log."""

import os
import random
from pathlib import Path

from api import Chat, chat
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


def talk(conversation_id, order_id, dice):
    channel, messages = dice.choice(["web", "web", "phone"]), []

    def say(text):
        messages.append({"role": "user", "content": text})
        reply = chat(Chat(messages=messages, conversation_id=conversation_id, channel=channel))
        messages.extend([*reply["trace"], {"role": "assistant", "content": reply["output"]}])
        return reply["output"]

    if say(opening(order_id, channel, dice)).endswith("?"):
        say(dice.choice(YES) if dice.random() < 0.9 else NO)
    say(dice.choice(GOODBYE))


def main():
    log = Path("chat.log")
    log.unlink(missing_ok=True)
    os.environ["CHAT_LOG"] = str(log)
    dice = random.Random(0)
    for number, order_id in enumerate(dice.sample(sorted(ORDERS), COUNT), 1):
        talk(f"chat-{number}", order_id, dice)
    print(f"{COUNT} conversations are in {log}.")


if __name__ == "__main__":
    main()
