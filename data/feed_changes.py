"""Compares a feed with the one that the current release was made from."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from ..store.feed import FeedChange, FeedDigest
from ..store.records import Classes
from .chat.classes import NO_TOOL
from .feed import short_hash
from .rows import THUMBS_DOWN

# A class has moved when this many of its known prompts, and this share of them, have another answer.
_MOVED_IN_A_CLASS, _MOVED_SHARE = 3, 1 / 3
_MOVED_IN_ALL = 5
# Whatever the answers are: this many known prompts, and this share of them.
_CHANGED, _CHANGED_SHARE = 10, 0.1
_ROWS_OF_A_CLASS = 5  # a rarer one may have been a misspelling
_CHANCE = 0.001  # of holding a rolling window for a class that left it by luck
_SHRUNK_TO, _SHRUNK_BY_ROWS = 0.5, 20
_NAMED = 4

Answers = dict[int, Counter[int]]  # for each prompt, the rows with each answer


def compare_feeds(today: FeedDigest, earlier: FeedDigest) -> list[FeedChange]:
    """The changes that hold a model back come first."""
    limit, texts = min(today.limit, earlier.limit), earlier.texts | today.texts
    new, old = (_Sample(digest, limit) for digest in (today, earlier))
    same_classes = today.classes and earlier.classes and _rule(today.classes) == _rule(earlier.classes)
    flips = _flipped_pairs(new, old)
    labels = _changed_classes(new, old, texts) if same_classes else None
    answers = _changed_answers(new, old, texts, skipped=flips)
    changes = [
        _flip_change(flips, new, old),
        labels if labels and (labels.holds or not (answers and answers.holds)) else answers,
        _vanished_classes(today, earlier, new, old) if same_classes else _lost_classes(earlier, new),
        shrinking(today.rows, earlier.rows) or _shrunk_source(today, earlier),
    ]
    return sorted(filter(None, changes), key=lambda change: not change.holds)


def shrinking(rows: int, earlier: int, what: str = "The feed") -> FeedChange | None:
    if rows > _SHRUNK_TO * earlier or earlier - rows < _SHRUNK_BY_ROWS:
        return None
    reason = f"{what} shrank from the release's {earlier:,} rows to {rows:,}."
    return FeedChange(kind="shrunk", reason=reason, rows=earlier - rows, holds=True)


def _shrunk_source(today: FeedDigest, earlier: FeedDigest) -> FeedChange | None:
    """A large source that never changes would hide that a small one has dried up."""
    both = (name for name in today.sources if name in earlier.sources)
    changes = (shrinking(today.sources[name], earlier.sources[name], f"The source {name}") for name in both)
    return next(filter(None, changes), None)


class _Sample:
    """The part of a digest that the other one covers too."""

    def __init__(self, digest: FeedDigest, limit: int) -> None:
        self.answers: Answers = defaultdict(Counter)
        self.labels: Answers = defaultdict(Counter)
        self.pairs: set[tuple[int, int, int]] = set()
        entries = digest.entries
        for prompt, answer, rejected, label, rows in entries[entries["prompt"] < limit].tolist():
            self.answers[prompt][answer] += rows
            self.labels[prompt][label] += rows
            if rejected:
                self.pairs.add((prompt, answer, rejected))


def _rule(classes: Classes) -> tuple[str, str | None]:
    return classes.kind, classes.field


def _is_much(changed: int, known: int, new: int, old: int) -> bool:
    """Where two feeds share only their few stock prompts, such as "Hi", other answers to those say little."""
    return changed >= max(_CHANGED, _CHANGED_SHARE * max(known, min(new, old) / 2))


def _changed_classes(new: _Sample, old: _Sample, texts: Mapping[int, str]) -> FeedChange | None:
    known: Counter[int] = Counter()
    moves: Counter[tuple[int, int]] = Counter()
    for prompt in sorted(new.labels.keys() & old.labels.keys()):
        now, before = new.labels[prompt], old.labels[prompt]
        known[was := _commonest(before)] += 1
        # A feed that only grows keeps the old row beside the new one.
        others = Counter({label: rows for label, rows in now.items() if label not in before})
        if 2 * others.total() >= now.total():
            moves[was, _commonest(others)] += 1
    if not moves:
        return None
    left = Counter(was for was, _ in moves.elements())
    moved = {was for was, count in left.items() if count >= max(_MOVED_IN_A_CLASS, _MOVED_SHARE * known[was])}
    holds = sum(left[was] for was in moved) >= _MOVED_IN_ALL or _is_much(
        moves.total(), known.total(), len(new.labels), len(old.labels)
    )
    ranked = sorted(moves.most_common(), key=lambda move: move[0][0] not in moved)
    named = [
        f"{_quoted(was, texts)} to {_quoted(now, texts)} ({count:,} of {known[was]:,})" for (was, now), count in ranked
    ]
    return _answer_change(moves.total(), known.total(), named, holds)


def _changed_answers(
    new: _Sample, old: _Sample, texts: Mapping[int, str], skipped: set[tuple[int, int, int]]
) -> FeedChange | None:
    known, flipped = new.answers.keys() & old.answers.keys(), {prompt for prompt, _, _ in skipped}
    moves = [
        (_commonest(old.answers[prompt]), _commonest(new.answers[prompt]))
        for prompt in sorted(known - flipped)
        if new.answers[prompt].keys().isdisjoint(old.answers[prompt])
    ]
    if not moves:
        return None
    pairs = Counter(move for move in moves if move[0] in texts and move[1] in texts).most_common(_NAMED + 1)
    named = [f"{_quoted(was, texts)} to {_quoted(now, texts)} ({count:,})" for (was, now), count in pairs]
    target, count = Counter(now for _, now in moves).most_common(1)[0]
    if count > 1 and target in texts and (not pairs or pairs[0][1] == 1):
        named = [f"various answers to {_quoted(target, texts)} ({count:,})"]
    holds = _is_much(len(moves), len(known), len(new.answers), len(old.answers))
    return _answer_change(len(moves), len(known), named, holds)


def _answer_change(changed: int, known: int, named: list[str], holds: bool) -> FeedChange:
    reason = f"The feed changed the answer to {changed:,} of {known:,} prompts that the release's feed had too"
    reason += f": {_listing(named)}." if named else "."
    return FeedChange(kind="changed answers", reason=reason, rows=changed, holds=holds)


def _flipped_pairs(new: _Sample, old: _Sample) -> set[tuple[int, int, int]]:
    return {pair for pair in new.pairs - old.pairs if (pair[0], pair[2], pair[1]) in old.pairs}


def _flip_change(flips: set[tuple[int, int, int]], new: _Sample, old: _Sample) -> FeedChange | None:
    if not flips:
        return None
    known = len(flips) + len(new.pairs & old.pairs)
    are_votes = all(short_hash(THUMBS_DOWN) in pair[1:] for pair in flips)
    change, rows = ("thumbs up and down on", "answers") if are_votes else ("chosen and rejected in", "pairs")
    reason = f"The feed swapped {change} {len(flips):,} of {known:,} {rows} that the release's feed had too."
    holds = len(flips) >= max(_MOVED_IN_ALL, _CHANGED_SHARE * known)
    return FeedChange(kind="flipped pairs", reason=reason, rows=len(flips), holds=holds)


def _vanished_classes(today: FeedDigest, earlier: FeedDigest, new: _Sample, old: _Sample) -> FeedChange | None:
    assert today.classes and earlier.classes
    counts = earlier.classes.counts
    gone = {name: rows for name, rows in counts.items() if name not in today.classes.counts}
    if not gone:
        return None
    # In a rolling window, the chance that one row of a class both left it and was not one of those that came.
    stayed = len(new.answers.keys() & old.answers.keys())
    left = 1 - stayed / max(len(old.answers), 1)
    chance = left * len(old.answers) / max(len(old.answers) + len(new.answers) - stayed, 1)
    most = max(gone.values())
    holds = most >= _ROWS_OF_A_CLASS and math.pow(chance, most) * len(counts) < _CHANCE
    named = _listing(f'"{name}" ({rows:,} row{"s" * (rows > 1)})' for name, rows in Counter(gone).most_common())
    reason = f"The feed lost {len(gone):,} of the release's {len(counts):,} classes: {named}."
    return FeedChange(kind="vanished classes", reason=reason, rows=sum(gone.values()), holds=holds)


def _lost_classes(earlier: FeedDigest, new: _Sample) -> FeedChange | None:
    """Today's answers have no classes of the release's kind, as when a single label is left."""
    if earlier.classes is None:
        return None
    gone = Counter(earlier.classes.counts)
    if earlier.classes.kind == "label":
        answers = {answer for counts in new.answers.values() for answer in counts}
        gone = Counter({name: rows for name, rows in gone.items() if short_hash(name) not in answers})
    elif earlier.classes.kind == "tool":
        gone.pop(NO_TOOL, None)
    if not gone:
        return None
    named = _listing(f'"{name}" ({rows:,} row{"s" * (rows > 1)})' for name, rows in gone.most_common())
    reason = f"The feed's answers no longer fall into the release's classes, which included {named}."
    holds = max(gone.values()) >= _ROWS_OF_A_CLASS
    return FeedChange(kind="vanished classes", reason=reason, rows=gone.total(), holds=holds)


def _commonest(counts: Counter[int]) -> int:
    return max(counts, key=counts.__getitem__)


def _quoted(key: int, texts: Mapping[int, str]) -> str:
    return f'"{texts[key]}"' if key in texts else "other text"


def _listing(items: Iterable[str]) -> str:
    items = list(items)
    return ", ".join(items[:_NAMED]) + (", and others" if len(items) > _NAMED else "")
