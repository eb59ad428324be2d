"""TRL's GRPO loss on rollouts that are given to it, padded on the right so that their prefixes are shared.

Every private name of GRPOTrainer that we rely on is used here.
"""

import dataclasses
import logging
from typing import Any

import torch
from transformers import TrainingArguments
from trl import GRPOConfig, GRPOTrainer

from ...errors import UserError
from ...models.sharing.forward import IGNORED
from ...patches import as_one_process
from ...recipes import GRPORecipe

logger = logging.getLogger(__name__)

# These are a mean over a step's tokens. The others are a mean over its answers.
MEANS_OVER_TOKENS = ("dapo", "bnpo", "cispo", "vespo")
# The arguments of TRL's own that act on the loss alone. The others would change a sampler that is not used.
_OPEN_TO_EXTRA = (
    *("importance_sampling_level", "use_bias_correction_kl", "router_aux_loss_coef", "disable_dropout"),
    *("epsilon", "epsilon_high", "delta", "sapo_", "vespo_"),
)
_LOGGED = ("kl", "aux_loss")


def loss_arguments(recipe: GRPORecipe) -> dict[str, Any]:
    """For GRPOConfig."""
    for warning in check_extra(recipe):
        logger.warning("%s", warning)
    settings = recipe.grpo
    return {
        "per_device_train_batch_size": recipe.train.batch_size * settings.num_generations,
        "per_device_eval_batch_size": settings.num_generations,
        "num_generations": settings.num_generations,
        "max_completion_length": settings.max_new_tokens,
        "temperature": settings.temperature,
        "loss_type": settings.loss_type,
        "beta": 0.0,  # or TRL would load a reference model, or add an adapter that is saved with ours
    }


def check_extra(recipe: GRPORecipe) -> list[str]:
    """Returns a warning for each setting that is accepted and changes nothing."""
    general, trls = ({field.name for field in dataclasses.fields(kind)} for kind in (TrainingArguments, GRPOConfig))
    for key in recipe.train.extra:
        ours = "max_new_tokens" if key == "max_completion_length" else key
        if ours in type(recipe.grpo).model_fields:
            raise UserError(f"train.extra.{key} is set by Tuneyard. Here that is grpo.{ours}.")
        if key in trls - general and not key.startswith(_OPEN_TO_EXTRA):
            raise UserError(
                f"train.extra.{key} is not supported: Tuneyard samples the answers itself, and takes one step on them. "
                "Remove it."
            )
    return [
        f"train.extra.{key} has no effect: Tuneyard takes one step on each sample, so no ratio is clipped. Remove it."
        for key in _idle_bounds(recipe)
    ]


def _idle_bounds(recipe: GRPORecipe) -> list[str]:
    """Every ratio is 1, so only an upper bound below 1 acts. For cispo, that bound is epsilon_high."""
    extra = recipe.train.extra
    bound = {"cispo": "epsilon_high", "sapo": "", "vespo": ""}.get(recipe.grpo.loss_type, "delta")
    acts = isinstance(value := extra.get(bound), int | float) and value < 1
    return [key for key in ("epsilon", "epsilon_high", "delta") if key in extra and not (acts and key == bound)]


class GRPOLoss(GRPOTrainer):
    """Takes `input_ids`, `attention_mask`, `labels`, `advantages` and, for the KL term, `reference`."""

    def __init__(self, beta: float, data_collator: Any, optimizer_cls_and_kwargs: Any, **options: Any) -> None:
        super().__init__(reward_funcs=_never_called, **options)
        self.beta, self.optimizer_cls_and_kwargs = beta, optimizer_cls_and_kwargs
        self._forward_inputs: dict[str, Any] = {}

    @property
    def only_advantages_move_weights(self) -> bool:
        return not (self.beta or self.aux_loss_enabled)

    def mean_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        """To TRL, a row's first token is its prompt, and every other token without a label is a tool's output."""
        self._forward_inputs = {
            name: value for name, value in inputs.items() if name not in ("advantages", "reference")
        }
        ids, present, labelled = inputs["input_ids"], inputs["attention_mask"], inputs["labels"][:, 1:] != IGNORED
        theirs = {
            "prompt_ids": ids[:, :1],
            "prompt_mask": present[:, :1],
            "completion_ids": ids[:, 1:],
            "completion_mask": present[:, 1:],
            "tool_mask": labelled.long(),
            "advantages": inputs["advantages"],
            "ref_per_token_logps": inputs.get("reference"),
            "num_items_in_batch": labelled.sum(),
        }
        with as_one_process(self):
            loss = self._compute_loss(model, theirs)
        # With one step on each sample, no ratio is ever clipped.
        for logged in self._metrics.values():
            for name in logged.keys() - _LOGGED:
                del logged[name]
        return loss

    def save_between_steps(self) -> None:
        self._save_checkpoint(self.model_wrapped, None)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        return super(GRPOTrainer, self).training_step(model, inputs, num_items_in_batch)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        """TRL would generate here."""
        return super(GRPOTrainer, self)._prepare_inputs(generation_batch)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **options: Any) -> tuple[Any, Any, Any]:
        balances = {"output_router_logits": True} if self.aux_loss_enabled else {}
        output = model(**self._forward_inputs, **balances, fused_lm_head=True)
        return output.log_probs, output.entropy, output.aux_loss


def _never_called(**rows: Any) -> list[float | None]:
    raise AssertionError("TRL asks for a reward function, but the advantages are given.")
