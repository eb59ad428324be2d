import csv
import random

import numpy as np
import pytest

from tuneyard.data import feed
from tuneyard.data.chat.classes import find_classes
from tuneyard.data.chat.exchanges import dialogue_exchange, pair_exchange
from tuneyard.data.feed_changes import compare_feeds
from tuneyard.data.splits import text_hash


def digest(rows):
    """Of (prompt, answer) or (prompt, chosen, rejected)."""
    contents = [
        {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": ""} | turn(answers[0])]}
        if len(answers) == 1
        else dict(zip(("prompt", "chosen", "rejected"), (prompt, *answers), strict=True))
        for prompt, *answers in rows
    ]
    classes, part = find_classes(contents), feed.FeedPart()
    for index, (row, content) in enumerate(zip(rows, contents, strict=True)):
        exchange = (dialogue_exchange if "messages" in content else pair_exchange)(content)
        part.add(index, text_hash(row[0]), content, exchange, classes)
    whole = feed.Feed(len(rows), classes)
    whole.add(part)
    return whole.digest(every := np.ones(len(rows), dtype=bool), every)


def turn(answer):
    return {"content": answer} if isinstance(answer, str) else {"tool_calls": [{"function": answer}]}


def tickets(count, first=0, classes=12):
    return [(f"ticket {number}", f"c{number % classes}") for number in range(first, first + count)]


def swapped(rows, one="c0", other="c1"):
    return [(prompt, {one: other, other: one}.get(label, label)) for prompt, label in rows]


def held(today, earlier):
    return [change.reason for change in compare_feeds(digest(today), digest(earlier)) if change.holds]


@pytest.mark.parametrize("answer", [str, lambda name: {"name": name, "arguments": {}}, '{{"team": "{}"}}'.format])
def test_a_feed_that_is_left_with_one_class_holds(answer):
    earlier = [(prompt, answer(label)) for prompt, label in tickets(300, classes=2)]
    only = [(prompt, answer("c0")) for prompt, _ in tickets(300, first=1000)]
    [reason] = held(only, earlier)
    assert '"c1" (150 rows)' in reason


@pytest.mark.parametrize(("rows", "classes"), [(48, 12), (1200, 12), (770, 77)])
def test_two_swapped_classes_hold_and_are_named_with_their_counts(rows, classes):
    [reason] = held(swapped(tickets(rows + 30, classes=classes)), tickets(rows, classes=classes))
    each = rows // classes
    assert f'"c0" to "c1" ({each} of {each})' in reason and f'"c1" to "c0" ({each} of {each})' in reason


def test_a_swap_holds_when_the_old_rows_stay_beside_the_new_ones():
    assert held(tickets(240) + swapped(tickets(240)), tickets(240))


def test_a_swap_holds_in_a_field_of_json_answers_and_in_tool_names():
    for shape in (lambda n, c: f'{{"team": "{c}", "id": "{n}"}}', lambda n, c: {"name": c, "arguments": {"id": n}}):
        today, earlier = ([(n, shape(n, c)) for n, c in rows] for rows in (swapped(tickets(240)), tickets(240)))
        assert '"c0" to "c1" (20 of 20)' in held(today, earlier)[0]


def test_a_few_corrected_labels_are_noted_and_hold_nothing():
    today = [(prompt, "c5" if number < 4 else label) for number, (prompt, label) in enumerate(tickets(300))]
    [change] = compare_feeds(digest(today), digest([*tickets(240), ("odd", "misspelt")]))[:1]
    assert (change.rows, change.holds) == (4, False)
    assert not held(today, [*tickets(240), ("odd", "misspelt")])


@pytest.mark.parametrize("step", [30, 150, 300])
def test_a_rolling_window_with_rare_classes_and_noisy_labels_is_not_held(step):
    chance = random.Random(step)
    labels = chance.choices([f"c{n}" for n in range(30)], [1 / (n + 1) ** 1.5 for n in range(30)], k=300 + 30 * step)
    stream = [("Hello" if chance.random() < 0.02 else f"t{n}", label) for n, label in enumerate(labels)]
    nights = [stream[start : start + 300] for start in range(0, 30 * step, step)]
    assert [reason for night in range(1, 30) for reason in held(nights[night], nights[night - 1])] == []


def test_a_vanished_class_and_a_sudden_shrinking_hold():
    without = [row for row in tickets(150) if row[1] != "c3"]
    assert held(without, tickets(120)) == ['The feed lost 1 of the release\'s 12 classes: "c3" (10 rows).']
    assert held(tickets(100), tickets(240)) == ["The feed shrank from the release's 240 rows to 100."]
    assert not held(tickets(200), tickets(240))


def test_free_answers_hold_when_many_change_but_not_for_stock_prompts():
    def chats(first, greeting):
        stock = [(f"Hi {number}", f"{greeting} {number}") for number in range(15)]
        return stock + [(f"q{number}", f"A long answer to {number}") for number in range(first, first + 500)]

    earlier = chats(0, "Hello")
    assert not held(chats(500, "Good day"), earlier)
    broken = [(prompt, "Error 429" if number % 4 == 0 else answer) for number, (prompt, answer) in enumerate(earlier)]
    assert 'various answers to "Error 429" (129)' in held(broken, earlier)[0]


def test_flipped_pairs_hold_and_new_rejected_answers_do_not():
    pairs = [(f"q{number // 2}", f"good {number}", f"bad {number}") for number in range(100)]
    flipped = [(prompt, bad, good) for prompt, good, bad in pairs[:30]] + pairs[30:]
    assert held(flipped, pairs) == [
        "The feed swapped chosen and rejected in 30 of 100 pairs that the release's feed had too."
    ]
    assert not held(flipped[:2] + pairs[2:], pairs)
    assert not held([(prompt, good, f"worse {bad}") for prompt, good, bad in pairs], pairs)


def test_a_large_feed_keeps_a_bounded_sample_that_still_shows_a_swap(monkeypatch):
    monkeypatch.setattr(feed, "_MOST_ENTRIES", 200)
    assert len(digest(tickets(3000)).entries) == 200 and digest(tickets(3000)).rows == 3000
    assert not held(tickets(5000), tickets(3000))
    assert '"c0" to "c1"' in held(swapped(tickets(5000)), tickets(3000))[0]


def test_a_swapped_pair_of_banking77_is_held_and_its_growth_is_not(shared_data):
    with (shared_data / "banking77_train.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    assert not held(rows[:3000], rows[:2000])
    [reason] = held(swapped(rows[:3000], "card_arrival", "exchange_rate"), rows[:2000])
    assert '"card_arrival" to "exchange_rate"' in reason and '"exchange_rate" to "card_arrival"' in reason
