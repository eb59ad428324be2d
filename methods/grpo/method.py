"""GRPO, as the pipeline sees it."""

from dataclasses import replace
from typing import Any

from ...data.chat import dialogues
from ...data.chat.tokens import token_ids
from ...data.columns import Columns
from ...errors import BadRow
from ...models.adapters import train_on_text
from ...models.causal_lm import load_causal_lm
from ...models.footprint import FrozenModel
from ...models.memory import scoring_tokens
from ...recipes import GRPORecipe
from ...recipes.reward_models import NamedRewardModel
from ...store.records import StartingModel
from .. import Method, Prediction, Request
from ..chat.prediction import predict_text
from ..chat.prompts import asked_messages
from ..chat.scores import warn_of_endless_answers
from ..reward.scorer import without_weights
from .checks import try_rewards
from .rollouts import Policy, Rollout
from .scores import score
from .trainer import SharedGRPOTrainer


def predict(recipe: GRPORecipe, model: Any, tokenizer: Any, request: Request) -> list[Prediction]:
    """A model that was trained with tools calls them here too."""
    limit = request.max_new_tokens or recipe.answer_limit
    if request.images or not recipe.grpo.tools:
        return predict_text(recipe, model, tokenizer, replace(request, max_new_tokens=limit))
    policy, rollouts = Policy(recipe, model, tokenizer, scoring_tokens(recipe)), []
    policy.max_length = tokenizer.model_max_length
    for fields in request.rows:
        columns = Columns(fields, request.mapping)
        turns, content = asked_messages(columns, request, recipe.data.system_prompt), dialogues.tools_of(columns)
        prompt, _ = policy.template.prompt(policy.template.dialogue(turns, policy.toolbox.added_to(content)))
        rollouts.append(Rollout(ids := token_ids(tokenizer, prompt), content))
        if len(ids) >= policy.max_length:
            raise BadRow("prompt too long", f"the prompt has {len(ids):,} tokens, more than the model takes")
    policy.answer(rollouts, limit)
    return [
        Prediction(policy.as_score(0, one, None).answer or "", {"stopped": not one.is_cut_off, "turns": one.turns})
        for one in rollouts
    ]


def reward_models(recipe: GRPORecipe, start: StartingModel, tokenizer: Any) -> list[FrozenModel]:
    return [without_weights(named) for named in map(NamedRewardModel.in_text, recipe.grpo.rewards) if named]


METHOD = Method(
    load_model=load_causal_lm,
    make_trainable=train_on_text,
    trainer=SharedGRPOTrainer,
    score=score,
    predict=predict,
    shares_prefixes=True,
    warnings=warn_of_endless_answers,
    frozen_models=reward_models,
    try_settings=try_rewards,
)
