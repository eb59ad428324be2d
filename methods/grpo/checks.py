"""Tries the rewards on references, empty answers and junk, for `tuneyard check`."""

import json
from statistics import fmean
from typing import Any

from ...data.chat.messages import text_of
from ...data.chat.tokens import token_ids
from ...evaluation.answers import question_of
from ...evaluation.metrics import JUDGE
from ...evaluation.rewards import Rewards, reward_name
from ...recipes import GRPORecipe
from ...recipes.grpo import REWARD
from ...recipes.reward_models import NamedRewardModel
from ...reports.wording import number
from ...store.prepared import PreparedData
from .. import Trial
from ..chat.prompt_encoding import prompt_ids
from .loss import check_extra
from .rollouts import Policy, Rollout

_ROWS = 32
_REFERENCES = "references"
_JUNK = "lorem ipsum 73 zebra, the the the {purple} 0.5 yes no!"
_ADVICE = "It was tried on references, empty answers and junk, since a model may write any text."


def try_rewards(recipe: GRPORecipe, data: PreparedData, tokenizer: Any) -> Trial:
    """The judge and reward models are left out, since they may need a GPU or cost money."""
    idle, rows = check_extra(recipe), data.split("train")
    Rewards(recipe).check_rows(rows)
    all_rewards = recipe.grpo.weights
    tried = {name: weight for name, weight in all_rewards.items() if not _is_a_model(name)}
    if not tried:
        return Trial(warnings=idle)
    settings = recipe.grpo.model_copy(update={"rewards": list(tried), "reward_weights": list(tried.values())})
    rewards = Rewards(recipe.model_copy(update={"grpo": settings}), _ADVICE)
    records = rows.__getitems__(list(range(0, len(rows), len(rows) // _ROWS + 1)))
    # All kinds of answer are tried on the same rows.
    records = [record for record in records if record["reference"] is not None] or records
    policy, means = Policy(recipe, None, tokenizer, budget=0), {}
    stop = tokenizer.convert_tokens_to_ids(policy.template.endings.answer)
    for kind in _answers(records[0], tokenizer, stop):
        answers = []
        for record in records:
            rollout = Rollout(prompt_ids(record), json.loads(record["content"]))
            ids = _answers(record, tokenizer, stop)[kind]
            rollout.add(ids, stopped=tokenizer.convert_ids_to_tokens(ids[-1]) in policy.template.stop_tokens)
            answers.append((policy.as_score(0, rollout, record["reference"]), rollout.content))
        rewards.add_to(answers)
        if values := [score.values[REWARD] for score, _ in answers if REWARD in score.values]:
            means[kind] = fmean(values)
    text = ", ".join(f"{number(mean)} for {kind}" for kind, mean in means.items())
    if left_out := ["the judge" if name == JUDGE else reward_name(name) for name in filter(_is_a_model, all_rewards)]:
        return Trial({"rewards": means}, {"Rewards": f"{text}; without {' and '.join(left_out)}"}, idle)
    warnings = idle + _warnings(means, records[0]["reference"] is not None)
    return Trial({"rewards": means}, {"Rewards": text or "none"}, warnings)


def _is_a_model(reward: str) -> bool:
    return reward == JUDGE or bool(NamedRewardModel.in_text(reward))


def _answers(record: dict[str, Any], tokenizer: Any, stop: int) -> dict[str, list[int]]:
    question = text_of((question_of(json.loads(record["content"])) or [])[-1])
    texts = {"empty answers": "", "junk": _JUNK, "copies of the question": question}
    reference = record["ids"][0][len(prompt_ids(record)) :]
    made = {kind: [*token_ids(tokenizer, text), stop] for kind, text in texts.items()}
    return ({_REFERENCES: reference} if reference else {}) | made


def _warnings(means: dict[str, float], has_references: bool) -> list[str]:
    if not means or (has_references and _REFERENCES not in means):
        which = "the references" if means else "any answer that was tried"
        return [f"grpo.rewards gave no value to {which}. Have them return a number."]
    as_good = [
        kind for kind, mean in means.items() if has_references and kind != _REFERENCES and mean >= means[_REFERENCES]
    ]
    if not as_good:
        return []
    return [
        f"grpo.rewards scores {' and '.join(as_good)} at least as well as the references "
        f"({number(max(map(means.__getitem__, as_good)))} against {number(means[_REFERENCES])}), so the model may "
        "learn to write those. Check the rewards, and that the references have the form that they ask for."
    ]
