"""Writes feedback.csv: a help desk's log of answers, with the thumbs that its users gave.

The phrasings are model-written. An answer that gives a step to try gets a thumbs up, and one that stalls gets a thumbs
down. As in a real log, most votes are up, some answers were never rated, and a few votes are wrong.
"""

import csv
import random
from pathlib import Path

APPS = [
    "Mail",
    "Chat",
    "Wiki",
    "Payroll",
    "Calendar",
    "Expenses",
    "Drive",
    "Forms",
    "Booking",
    "Notes",
    "Tasks",
    "Meet",
]
# What the user asks, and the answers that help.
TOPICS = [
    (
        ["I can't log in to {app}.", "{app} rejects my password.", "Locked out of {app}!"],
        ["Click Forgot password in {app}, then check your phone.", "Click Forgot password and use the code we text."],
    ),
    (
        ["{app} is very slow.", "{app} takes ages to load.", "Why does {app} lag?"],
        ["Clear your browser cache, then reload {app}.", "Close other tabs and clear your browser cache."],
    ),
    (
        ["{app} keeps crashing.", "{app} closes by itself.", "{app} froze again."],
        ["Install the latest update of {app}, then restart.", "Restart your laptop and install the latest update."],
    ),
    (
        ["I need access to {app}.", "How do I get {app}?", "{app} says access denied."],
        ["Open the IT portal and request {app}.", "Request {app} in the IT portal. It takes a day."],
    ),
    (
        ["{app} won't open from home.", "No {app} outside the office.", "{app} times out on hotel wifi."],
        ["Connect to the VPN first, then open {app}.", "Turn on the VPN and try {app} again."],
    ),
]
STALLS = [
    "I'm sorry, but I can't help with that.",
    "I'm sorry to hear that. Please contact support.",
    "As an AI, I don't have access to {app}.",
    "Thank you for your message. We value your feedback.",
]
OPENINGS = ["", "Hi. ", "Help! "]


def make_feedback(count: int = 300, seed: int = 0) -> list[dict[str, str]]:
    chance, rows = random.Random(seed), []
    cases = [
        (opening + question, app, steps)
        for questions, steps in TOPICS
        for question in questions
        for app in APPS
        for opening in OPENINGS
    ]
    for question, app, steps in chance.sample(cases, count):
        helps = chance.random() < 0.65
        vote = "up" if helps != (chance.random() < 0.03) else "down"
        answer = chance.choice(steps if helps else STALLS)
        rated = chance.random() < 0.9
        rows.append({"question": question.format(app=app), "answer": answer.format(app=app), "thumbs": vote * rated})
    return rows


if __name__ == "__main__":
    with Path(__file__).with_name("feedback.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["question", "answer", "thumbs"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(make_feedback())
