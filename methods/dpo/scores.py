"""Scores a model on each test pair: which answer it prefers, how far it has moved, and what it generates."""

import numpy as np

from ...data.chat.template import ChatTemplate
from ...data.chat.tokens import TokenSequence, decode
from ...evaluation.answers import prompt_text
from ...evaluation.likelihood import prepare_for_scoring
from ...evaluation.scoring import Scoring
from ...models.generation import generate, new_token_limit
from ...recipes import DPORecipe
from ...store.records import RowScore
from ..chat.encoding import sequences_of
from ..chat.reference import Pair, pair_likelihoods
from ..chat.scores import add_answer, parse_answer
from .encoding import is_plain_text, prompt_ids
from .reference import named_reference

ANSWERS_WITHOUT_METRICS = 32


def score(scoring: Scoring[DPORecipe]) -> list[RowScore]:
    sharing = prepare_for_scoring(scoring.model, scoring.recipe)
    pairs = pair_likelihoods(
        scoring.model,
        sharing,
        [row.record for row in scoring.rows],
        scoring.micro_batch_tokens,
        lambda done, total: scoring.progress(done, 2 * total),
    )
    scores = []
    for row, (chosen, rejected), margin in zip(scoring.rows, pairs, _reward_margins(scoring, pairs), strict=True):
        preference = chosen.log_probability / chosen.tokens - rejected.log_probability / rejected.tokens
        values = {"preference_accuracy": _win(preference)}
        if margin is not None:
            loss = float(np.logaddexp(0, -margin))
            values |= {"reward_accuracy": _win(margin), "reward_margin": margin, "loss": loss}
        values["chosen_log_probability"] = chosen.log_probability
        values["rejected_log_probability"] = rejected.log_probability
        scores.append(RowScore(index=row.index, values=values))
    _add_answers(scoring, scores, share_prefix=sharing.obstacle is None)
    return scores


def _win(lead: float) -> float:
    return 0.5 if lead == 0 else float(lead > 0)


def _lead(pair: Pair) -> float:
    return pair[0].log_probability - pair[1].log_probability


def _reward_margins(scoring: Scoring[DPORecipe], pairs: list[Pair]) -> list[float | None]:
    """β times how much further the chosen answer leads the rejected one than it does under the reference."""
    recipe, beta = scoring.recipe, scoring.recipe.dpo.beta
    if scoring.before is not None:
        # The starting model's margin is measured from the reference already, so the reference is not needed again.
        starts = [scoring.before[row.index].values if row.index in scoring.before else None for row in scoring.rows]
        return [
            start["reward_margin"]
            + beta * (_lead(pair) - (start["chosen_log_probability"] - start["rejected_log_probability"]))
            if start
            else None
            for pair, start in zip(pairs, starts, strict=True)
        ]
    reference = pairs
    if recipe.dpo.reference:
        with named_reference(recipe, scoring.start, scoring.processor, scoring.micro_batch_tokens) as score_pairs:
            reference = score_pairs([row.record for row in scoring.rows], lambda *_: scoring.progress(1, 2))
    return [beta * (_lead(own) - _lead(theirs)) for own, theirs in zip(pairs, reference, strict=True)]


def _add_answers(scoring: Scoring[DPORecipe], scores: list[RowScore], share_prefix: bool) -> None:
    settings, tokenizer = scoring.recipe.evaluate, scoring.processor
    asked = [
        (row.content, sequences_of(row.record), row_score)
        for row, row_score in zip(scoring.rows, scores, strict=True)
        if scoring.is_answered(row, ANSWERS_WITHOUT_METRICS)
    ]
    if not asked:
        return
    pairs = (sequences_of(row.record) for row in scoring.all_rows if scoring.is_answered(row, ANSWERS_WITHOUT_METRICS))
    answers = generate(
        scoring.model,
        tokenizer,
        [prompt_ids(pair[0]) for _, pair, _ in asked],
        new_token_limit([len(_first_answer(side)) for pair in pairs for side in pair], settings.max_new_tokens),
        scoring.micro_batch_tokens,
        share_prefix,
        lambda done, total: scoring.progress(total + done, 2 * total),
    )
    stops = scoring.model.generation_config.eos_token_id
    template = None if all(is_plain_text(content) for content, _, _ in asked) else ChatTemplate(tokenizer)
    for (content, (chosen, _), row_score), answer in zip(asked, answers, strict=True):
        row_score.prompt = content["prompt"] if is_plain_text(content) else prompt_text(content["prompt"])
        ids = _first_answer(chosen)
        add_answer(row_score, answer, decode(tokenizer, ids[:-1] if ids[-1] in stops else ids))
        if template and not is_plain_text(content):
            parse_answer(row_score, template, decode(tokenizer, prompt_ids(chosen)), content)
        row_score.values["answer_length"] = answer.tokens


def _first_answer(sequence: TokenSequence) -> list[int]:
    return sequence.ids[slice(*sequence.spans[0])]
