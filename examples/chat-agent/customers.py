"""Plays 200 made-up customers to the agent, in this process. The agent writes chat.log."""

import os
import random
from pathlib import Path

from api import Chat, chat
from shop import ORDERS

COUNT = 200
WHERE = ["Where is {}?", "Any news on my order {}?", "Hi, has {} been sent yet?"]
REFUND = ["Please refund {}.", "I want my money back for {}.", "Can I return {}? Wrong edition."]
FOLLOW_UP = ["Thanks. Can I get a refund for it?", "I'd like to return it, please."]


def turns_of(order_id, channel, dice):
    if channel == "phone" and dice.random() < 0.5:
        order_id = order_id.lower().replace("-", dice.choice(["-", " ", ""]))
    wish = dice.choices(["where", "refund", "both"], [45, 42, 13])[0]
    first = dice.choice(REFUND if wish == "refund" else WHERE).format(order_id)
    return [first, dice.choice(FOLLOW_UP)] if wish == "both" else [first]


def main():
    log = Path("chat.log")
    log.unlink(missing_ok=True)
    os.environ["CHAT_LOG"] = str(log)
    dice = random.Random(0)
    for number, order_id in enumerate(dice.sample(sorted(ORDERS), COUNT), 1):
        channel, messages = dice.choice(["web", "web", "phone"]), []
        for text in turns_of(order_id, channel, dice):
            messages.append({"role": "user", "content": text})
            reply = chat(Chat(messages=messages, conversation_id=f"chat-{number}", channel=channel))
            messages += [*reply["trace"], {"role": "assistant", "content": reply["output"]}]
    print(f"{COUNT} conversations are in {log}.")


if __name__ == "__main__":
    main()
