"""Writes tickets.jsonl: synthetic support messages of an online shop, each with the team that should get it.

The phrasings are model-written. No message repeats, but a phrasing does, with other products, numbers and greetings.
"""

import json
import random
import re
from pathlib import Path

ROWS_PER_TEAM = 96
SEED = 7

PHRASINGS = {
    "billing": [
        "I was charged twice for the {item}.",
        "why did you charge my card {price}?",
        "can you send me an invoice for the {item}?",
        "my payment keeps getting declined.",
        "the invoice shows the wrong tax amount.",
        "there's an extra {price} fee on my bill.",
        "my discount code wasn't taken off the total.",
        "I need a receipt for my expenses.",
        "you billed me full price for the {item}.",
        "my bank shows two payments to you.",
        "can I pay for the {item} in installments?",
        "please put my company name on the invoice.",
        "the checkout won't accept my credit card.",
        "I paid already but got a payment reminder.",
        "I think I was overcharged by {price}.",
        "my gift card balance wasn't used for the payment.",
        "you charged me in the wrong currency.",
        "can I move the charge to my debit card?",
        "the total on my receipt doesn't add up.",
        "did my payment for the {item} go through?",
        "I don't recognize this charge on my statement.",
        "why was I billed sales tax on the {item}?",
    ],
    "shipping": [
        "my {item} still hasn't arrived.",
        "where is my package? It's been {days} days.",
        "tracking hasn't updated since {day}.",
        "it says delivered, but there's no parcel here.",
        "when will the {item} ship?",
        "can you deliver to my office instead?",
        "the courier left my parcel at the wrong house.",
        "I never got a tracking number.",
        "will the {item} arrive by {day}?",
        "my package is stuck in customs.",
        "I missed the delivery, can the driver come back?",
        "the delivery is {days} days late.",
        "is it too late to switch to express shipping?",
        "only one of my two parcels showed up.",
        "has my {item} left the warehouse yet?",
        "I think the carrier lost my {item}.",
        "could you hold the delivery until {day}?",
        "the tracking link shows my parcel in another city.",
        "I've been waiting {days} days for my {item} to arrive.",
        "which courier is bringing the {item}?",
        "please have the package left with my neighbor.",
        "the delivery date keeps getting pushed back.",
    ],
    "returns": [
        "I'd like to return the {item}.",
        "the {clothing} is too small, can I exchange it?",
        "how do I send the {item} back?",
        "my {item} came broken and I want a refund.",
        "can you email me a return label?",
        "I changed my mind about the {item}, please take it back.",
        "you sent the wrong color, I need an exchange.",
        "I returned the {item} on {day}, any news?",
        "can I swap the {clothing} for a bigger size?",
        "the {device} stopped working, so I'm returning it.",
        "is it too late to return my {item}?",
        "can I return it without the original box?",
        "the {clothing} doesn't fit, I want to send it back.",
        "did you receive the {item} I sent back?",
        "the {item} was a gift, can I exchange it?",
        "where do I drop off my return?",
        "the {item} is scratched, please replace it.",
        "this {item} looks nothing like the photo. Refund please.",
        "I bought the wrong {item} and need to return it.",
        "the {clothing} has a hole in it, I'd like a replacement.",
        "can someone collect the {item} I'm returning?",
        "the {device} is faulty, can you exchange it?",
    ],
    "account": [
        "I can't log in since {day}.",
        "I forgot my password and need to reset it.",
        "the password reset email never came.",
        "how do I change the email on my account?",
        "please delete my account and all my data.",
        "my account got locked after a few wrong tries.",
        "I think someone else signed in as me.",
        "the login code doesn't reach my phone.",
        "can you merge my two accounts?",
        "my name is misspelled on my profile.",
        "the app logs me out every few minutes.",
        "how do I turn on two-factor login?",
        "I don't remember my username.",
        "please unsubscribe me from your newsletter.",
        "I need to update the phone number in my profile.",
        "the site says my password is wrong, but it isn't.",
        "my wishlist vanished from my account.",
        "the link to verify my account has expired.",
        "I've been locked out for {days} days now.",
        "why was my account suspended?",
        "signing in just gives me a blank page.",
        "can I get a copy of my account data?",
    ],
    "product": [
        "does the {item} come in {color}?",
        "what material is the {clothing} made of?",
        "is the {clothing} machine washable?",
        "what are the dimensions of the {furniture}?",
        "how much does the {item} weigh?",
        "when will the {color} {item} be back in stock?",
        "is there a manual for the {device}?",
        "how do I clean the {item}?",
        "does the {device} work on 220 volts?",
        "is the {clothing} warm enough for winter?",
        "how do I assemble the {furniture}?",
        "can the {furniture} be used outdoors?",
        "how loud is the {device}?",
        "do you sell spare parts for the {device}?",
        "is the {furniture} solid wood or veneer?",
        "how long is the cable on the {device}?",
        "is the {item} safe for kids?",
        "where is the {item} made?",
        "what's the difference between your two {device} models?",
        "does the {device} have a timer?",
        "do you have a size chart for the {clothing}?",
        "how much weight can the {furniture} hold?",
    ],
}

# How often a customer names an order when writing to each team.
ORDER_SHARE = {"billing": 0.8, "shipping": 0.85, "returns": 0.8, "account": 0.2, "product": 0.3}

CLOTHING = ["jacket", "sweater", "raincoat", "hoodie", "dress", "shirt", "cardigan", "coat", "vest"]
DEVICES = ["blender", "kettle", "toaster", "heater", "fan", "coffee maker", "vacuum", "speaker", "air fryer"]
FURNITURE = ["desk", "bookshelf", "chair", "bench", "side table", "stool", "shoe rack"]
SLOTS = {
    "clothing": CLOTHING,
    "device": DEVICES,
    "furniture": FURNITURE,
    "item": [*CLOTHING, *DEVICES, *FURNITURE, "backpack", "lamp", "rug", "yoga mat", "tent", "blanket"],
    "color": ["black", "white", "green", "navy", "red", "gray"],
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"],
    "days": ["three", "four", "five", "6", "8", "ten", "12"],
    "price": ["$8", "$12", "$15", "$24", "$39", "$60"],
}

GREETINGS = ["Hi, ", "Hello, ", "Hey, ", "Hi there, ", "Good morning, ", "Hi team, ", "Sorry to bother you, but "]
CLOSINGS = [" Thanks!", " Thank you.", " Please help.", " Thanks in advance.", " Cheers", " Let me know.", " thx"]
WITH_ORDER = [
    "{message} Order {order}.",
    "{message} Order #{order}",
    "{message} My order is {order}.",
    "{message} It's order {order}.",
    "{message} (order {order})",
    "{message} Ref {order}",
    "order {order}: {message}",
    "about order #{order}, {message}",
    "re #{order} - {message}",
]


def make_tickets(seed: int = SEED) -> list[dict[str, str]]:
    rng = random.Random(seed)
    by_message: dict[str, dict[str, str]] = {}
    for team, phrasings in PHRASINGS.items():
        for place in range(ROWS_PER_TEAM):
            order = str(rng.randrange(10_000, 100_000)) if rng.random() < ORDER_SHARE[team] else None
            phrasing = phrasings[place % len(phrasings)]
            message = write_message(phrasing, order, rng)
            while message.lower() in by_message:
                message = write_message(phrasing, order, rng)
            by_message[message.lower()] = {"prompt": message, "completion": json.dumps({"team": team, "order": order})}
    tickets = list(by_message.values())
    rng.shuffle(tickets)
    return tickets


def write_message(phrasing: str, order: str | None, rng: random.Random) -> str:
    message = phrasing.format(**{slot: rng.choice(words) for slot, words in SLOTS.items()})
    if rng.random() < 0.1:
        message = with_typo(message, rng)
    if order:
        message = rng.choice(WITH_ORDER).format(message=message, order=order)
    courtesy = 0.3 if order else 0.75
    if rng.random() < courtesy:
        message = rng.choice(GREETINGS) + message
    if rng.random() < courtesy and message.endswith((".", "?")):
        message += rng.choice(CLOSINGS)
    return message.lower() if rng.random() < 0.12 else message[0].upper() + message[1:]


def with_typo(message: str, rng: random.Random) -> str:
    """Swaps two neighbouring letters inside a word."""
    places = [match.start() for match in re.finditer(r"(?<=[a-z]{2})(?=[a-z]{3})", message)]
    if not places:
        return message
    at = rng.choice(places)
    return message[:at] + message[at + 1] + message[at] + message[at + 2 :]


if __name__ == "__main__":
    lines = [json.dumps(ticket) + "\n" for ticket in make_tickets()]
    Path(__file__).with_name("tickets.jsonl").write_text("".join(lines), encoding="utf-8", newline="\n")
