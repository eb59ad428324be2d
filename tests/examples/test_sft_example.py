import json
import re
import runpy
from importlib.resources import files

from tuneyard.recipes import load_recipe

FOLDER = files("tuneyard.examples") / "sft"
TICKETS = [json.loads(line) for line in (FOLDER / "tickets.jsonl").read_text(encoding="utf-8").splitlines()]


def test_the_shipped_rows_are_what_the_generator_writes():
    assert runpy.run_path(str(FOLDER / "make_tickets.py"))["make_tickets"]() == TICKETS


def test_no_message_repeats():
    assert len({ticket["prompt"].lower() for ticket in TICKETS}) == len(TICKETS)


def test_each_answer_follows_from_the_message_and_the_system_prompt():
    system_prompt = load_recipe(FOLDER / "triage.yaml").data.system_prompt
    for ticket in TICKETS:
        answer = json.loads(ticket["completion"])
        assert answer["team"] in system_prompt
        assert re.findall(r"\d{5}", ticket["prompt"]) == ([answer["order"]] if answer["order"] else [])
