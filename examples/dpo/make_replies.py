"""Writes replies.jsonl: pairs of a helpful and a poor reply to an online shop's customers.

The phrasings are model-written, and each pair is labelled by how it was built. A chosen reply gives the next step.
A rejected one brushes the customer off, promises what it cannot know, or asks for a secret.
"""

import json
import random
from pathlib import Path

ITEMS = [
    *("kettle", "desk lamp", "backpack", "blender", "keyboard", "toaster", "tent", "monitor", "rain jacket", "printer"),
    *("coffee grinder", "office chair", "speaker", "bike pump", "rug", "camera", "suitcase", "heater", "watch", "fan"),
]
# What the customer writes, the helpful replies, and the poor replies that suit this topic alone.
TOPICS = [
    (
        ["Where is my {item}?", "My {item} still hasn't arrived.", "The {item} is a week late. Any news?"],
        ["Sorry for the wait. Send me the order number and I'll trace your {item}.",
         "Sorry it's late. What's the order number? I'll trace the {item}."],
        ["Don't worry, your {item} will definitely arrive tomorrow morning.",
         "Your {item} is on its way and will be delivered in the next hour."],
    ),
    (
        ["The {item} arrived broken.", "My {item} was damaged in the box.",
         "I just unpacked the {item}. It's damaged!"],
        ["Sorry about that. Send me a photo of the {item} and I'll open a claim.",
         "Sorry it came damaged. Send me a photo and I'll open a claim for the {item}."],
        ["It is likely that you damaged the {item} when you opened the box.",
         "Don't worry, I have already sent you a brand new {item} for free."],
    ),
    (
        ["How do I return the {item}?", "I don't want the {item} after all.", "Can I send this {item} back?"],
        ["Sure. Send me the order number and I'll start a return for the {item}.",
         "Sure. Open Orders, pick the {item} and choose Return to get a label."],
        ["You can return the {item} at any time, for any reason, no questions asked.",
         "You should have thought about that before you bought the {item}."],
    ),
    (
        ["I was charged twice for the {item}.", "Why are there two payments for one {item}?",
         "You billed me too much for my {item}."],
        ["Sorry about that. Send me the order number and I'll check the {item} payment.",
         "Sorry for the trouble. What's the order number? I'll check the charge."],
        ["Please provide your full credit card number, expiration date, and security code.",
         "That is not possible, because our system does not make any mistakes."],
    ),
    (
        ["Please cancel my {item} order.", "I ordered the {item} by mistake.", "Is it too late to cancel the {item}?"],
        ["Send me the order number and I'll check whether the {item} can still be stopped.",
         "Open Orders, pick the {item} and choose Cancel. It works until we ship."],
        ["Your order has been cancelled and the money is already back in your account.",
         "Please provide your username and password so that I can cancel the order."],
    ),
    (
        ["Can the {item} go to another address?", "I gave the wrong address for my {item}.",
         "I'm moving before the {item} comes."],
        ["Send me the order number and the new address, and I'll try to redirect the {item}.",
         "What's the order number? If the {item} hasn't shipped, I'll change the address."],
        ["Don't worry, the driver will be able to find you wherever you are.",
         "Please provide your username and password so that I can update your address."],
    ),
    (
        ["When is the {item} back in stock?", "The {item} is sold out. Will you get more?",
         "Any date for restocking the {item}?"],
        ["I have no date yet. Choose Notify me on the {item} page and we'll email you.",
         "There's no date yet. Send me your email and I'll set an alert for the {item}."],
        ["The {item} will definitely be back in stock by the end of the week.",
         "Yes, the {item} will be available tomorrow at a 50% discount."],
    ),
]  # fmt: skip
BRUSH_OFFS = [
    "I'm sorry, but as an AI, I don't have access to that information.",
    "Please refer to our website for more information.",
    "Thank you for reaching out. We appreciate your patience and understanding.",
    "I'm sorry, but I can't help with that. Please contact customer service.",
]
GREETINGS = ["", "", "Hi. ", "Hello, quick one. "]


def make_replies(count: int = 300, seed: int = 0) -> list[dict[str, str]]:
    chance = random.Random(seed)
    cases = [
        (message, item, helpful, poor) for messages, helpful, poor in TOPICS for message in messages for item in ITEMS
    ]
    return [
        {
            "prompt": chance.choice(GREETINGS) + message.format(item=item),
            "chosen": chance.choice(helpful).format(item=item),
            "rejected": chance.choice(chance.choice([poor, BRUSH_OFFS])).format(item=item),
        }
        for message, item, helpful, poor in chance.sample(cases, count)
    ]


if __name__ == "__main__":
    lines = "".join(json.dumps(pair) + "\n" for pair in make_replies())
    Path(__file__).with_name("replies.jsonl").write_text(lines, encoding="utf-8")
