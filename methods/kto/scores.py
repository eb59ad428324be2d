"""Scores a model on rated test rows: whether it ranks good answers above bad ones, and how far it has moved."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...evaluation.likelihood import Likelihood, likelihoods, prepare_for_scoring
from ...evaluation.scoring import HeldOutRow, Scoring
from ...recipes import KTORecipe
from ...store.records import RowScore
from ..chat.encoding import sequences_of
from ..sft.scores import add_answers
from .balance import Votes
from .rows import turns_of

_LOG_PROBABILITY = {True: "chosen_log_probability", False: "rejected_log_probability"}


def score(scoring: Scoring[KTORecipe]) -> list[RowScore]:
    sharing, rivals = prepare_for_scoring(scoring.model, scoring.recipe), match_rows(scoring.all_rows)
    # A rival may be another process's row.
    needed = {one.index: one for row in scoring.rows for one in (row, *rivals.get(row.index, ()))}
    sequences = [sequences_of(row.record)[0] for row in needed.values()]
    results = likelihoods(
        scoring.model,
        sharing,
        sequences,
        scoring.micro_batch_tokens,
        lambda done, total: scoring.progress(done, 3 * total),
    )
    found = dict(zip(needed, results, strict=True))
    rewards = {index: _reward(scoring, needed[index], one) for index, one in found.items()}
    up = sum(row.record["label"] for row in scoring.all_rows)
    weights = dict(zip((True, False), Votes(up, len(scoring.all_rows) - up).balancing_weights(), strict=True))
    scores = []
    for row in scoring.rows:
        own = RowScore(index=row.index, values=_against(row, rivals.get(row.index, []), found, rewards))
        if (reward := rewards[row.index]) is not None:
            own.values["loss"] = float(1 - np.tanh(_sign(row) * reward / 2)) / 2  # 1 - sigmoid, without its overflow
            own.weights["loss"] = weights[row.record["label"]]
        own.values[_LOG_PROBABILITY[row.record["label"]]] = found[row.index].log_probability
        scores.append(own)
    _add_answers(scoring, scores, share_prefix=sharing.obstacle is None)
    return scores


def match_rows(rows: Sequence[HeldOutRow]) -> dict[int, list[HeldOutRow]]:
    """For each row with the rarer label, by its index: the rows with the other label that it is compared with.

    No row is in two comparisons, so they are independent, as the gate's interval assumes. Rows with the same prompt
    are matched first, and the rest are dealt out evenly.
    """
    rare, common = sorted(([row for row in rows if row.record["label"] == label] for label in (False, True)), key=len)
    if not rare:
        return {}
    rivals: dict[int, list[HeldOutRow]] = {row.index: [] for row in rare}
    by_prompt: dict[tuple[int, ...], list[int]] = {}
    for row in rare:
        by_prompt.setdefault(_prompt(row), []).append(row.index)
    rest: list[HeldOutRow] = []
    for row in common:
        waiting = by_prompt.get(_prompt(row))
        (rivals[waiting.pop()] if waiting else rest).append(row)
    emptiest = sorted((len(own), index) for index, own in rivals.items())
    for row in rest:
        size, index = emptiest[0]
        rivals[index].append(row)
        heapq.heapreplace(emptiest, (size + 1, index))
    return rivals


def _prompt(row: HeldOutRow) -> tuple[int, ...]:
    return tuple(row.record["ids"][0][: row.record["spans"][0][0][0]])


def _sign(row: HeldOutRow) -> int:
    return 1 if row.record["label"] else -1


def _reward(scoring: Scoring[KTORecipe], row: HeldOutRow, found: Likelihood) -> float | None:
    """β times the gain in log-probability over the starting model. None where there is no such model."""
    if scoring.before is None:
        return 0.0
    if (start := scoring.before.get(row.index)) is None:
        return None
    return scoring.recipe.kto.beta * (found.log_probability - start.values[_LOG_PROBABILITY[row.record["label"]]])


def _against(
    row: HeldOutRow, rivals: list[HeldOutRow], found: dict[int, Likelihood], rewards: dict[int, float | None]
) -> dict[str, float]:
    """DPO's metrics of a pair, as means over the pairs that the row makes with its rivals."""
    if not rivals:
        return {}
    indexes = [one.index for one in (row, *rivals)]
    own, *others = (found[index].log_probability / found[index].tokens for index in indexes)
    values = {"preference_accuracy": _wins(_sign(row) * (own - np.array(others)))}
    gains = [reward for index in indexes if (reward := rewards[index]) is not None]
    if len(gains) == len(indexes):
        margins = _sign(row) * (gains[0] - np.array(gains[1:]))
        values |= {"reward_accuracy": _wins(margins), "reward_margin": float(margins.mean())}
    return values


def _wins(leads: np.ndarray) -> float:
    """A tie counts as half."""
    return float(np.sign(leads).mean() + 1) / 2


def _add_answers(scoring: Scoring[KTORecipe], scores: list[RowScore], share_prefix: bool) -> None:
    """Every prompt is asked as in SFT, and an answer with a thumbs down is then no reference."""

    def as_dialogues(rows: Sequence[HeldOutRow]) -> list[HeldOutRow]:
        return [replace(row, content=row.content | {"messages": turns_of(row.content)}) for row in rows]

    asked = replace(scoring, rows=as_dialogues(scoring.rows), all_rows=as_dialogues(scoring.all_rows))
    add_answers(asked, scores, share_prefix)
    for row, own in zip(scoring.rows, scores, strict=True):
        if not row.record["label"]:
            own.reference = own.reference_message = None
