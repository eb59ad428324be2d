"""GRPO on whole steps: the ranks share out the rollouts, and each prompt is computed once."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate.utils import gather_object
from trl import GRPOConfig

from ...data.chat.tokens import TokenSequence
from ...errors import TuneyardError, UserError
from ...evaluation.metrics import JUDGE
from ...evaluation.reward_warnings import CUT_OFF, EQUAL_GROUPS, of_training
from ...evaluation.rewards import Context, Rewards
from ...models.lockstep import lockstep
from ...models.micro_batches import BatchItem, pad_sequences
from ...models.sharing.forward import share_prefixes
from ...recipes import GRPORecipe
from ...recipes.grpo import REWARD
from ...store.checkpoints import checkpoint_folder
from ...training.arguments import trainer_options
from ...training.order import StepRows
from ...training.setup import TrainingSetup
from ...training.trainer import StepTrainer
from ..chat.prompt_encoding import prompt_ids
from .advantages import advantages, are_equal
from .judging import Judge
from .loss import MEANS_OVER_TOKENS, GRPOLoss, loss_arguments
from .reference import StartingPolicy
from .rollouts import Policy, Rollout

logger = logging.getLogger(__name__)

T = TypeVar("T")
_STEPS_BEFORE_WARNING = 10
# What a reward logs under one of these names must not take their place.
_TAKEN = (REWARD, "loss", "step", "epoch", "learning_rate", "grad_norm")


@dataclass
class Outcome:
    """A rewarded rollout, as the ranks exchange it."""

    sequence: TokenSequence
    values: dict[str, float]  # the rewards, and what else is logged as a mean over answers
    is_cut_off: bool
    log_probability: float
    reference: Any = None  # the starting policy's log-probabilities
    advantage: float = 0.0


class SharedGRPOTrainer(StepTrainer, GRPOLoss):
    steps_need_the_model = True

    def __init__(self, setup: TrainingSetup[GRPORecipe]) -> None:
        recipe, budget = setup.recipe, setup.memory.micro_batch_tokens
        self.settings, self.rewards = recipe.grpo, Rewards(recipe)
        self.rewards.check_rows(setup.train_rows)
        # Before TRL seeds each rank, since loading a model seeds them all alike.
        self.rewards.load_models()
        self.judge = Judge(recipe, budget) if JUDGE in self.rewards.weights else None
        options = trainer_options(setup, GRPOConfig, **loss_arguments(recipe))
        try:
            super().__init__(setup, beta=self.settings.beta, **options)
        except ValueError as error:
            raise UserError(f"TRL's GRPOTrainer refuses the recipe: {error}") from error
        with self.accelerator.autocast():
            self.sharing = share_prefixes(self.model, recipe.compute.share_prefixes, None, self.settings.temperature)
        self.policy = Policy(recipe, self.model, setup.processor, budget)
        self.starting_policy = StartingPolicy(self.model, self.sharing, budget) if self.settings.beta else None
        self._kept_share = 1.0

    @staticmethod
    def items_of(record: dict[str, Any]) -> list[BatchItem]:
        """A guess at a group: answers that differ from their first token, each as long as it may be."""
        prompt, items = prompt_ids(record), []
        for number in range(record["generations"]):
            ids = np.array(prompt + [number] * (record["tokens"] - len(prompt)), dtype=np.int64)
            items.append(BatchItem([ids], 1, None))
        return items

    def step_items(self, rows: StepRows, epoch: int | None) -> list[BatchItem]:
        size = self.settings.num_generations
        try:
            outcomes = self._outcomes(rows, size, self.settings.temperature)
        except TuneyardError:
            self._save_finished_steps()
            raise
        rewards = np.array([one.values.get(REWARD, np.nan) for one in outcomes]).reshape(-1, size)
        for one, advantage in zip(outcomes, advantages(rewards, self.settings.scale_rewards).flat, strict=True):
            one.advantage = advantage
        self.note_step(self._step_metrics(outcomes, rewards))
        if self.state.global_step == _STEPS_BEFORE_WARNING and self.is_world_process_zero():
            self._warn_early()
        return self._worth_computing(outcomes)

    def collate(self, items: list[BatchItem]) -> dict[str, Any]:
        outcomes: list[Outcome] = [item.payload for item in items]
        batch = pad_sequences([one.sequence for one in outcomes], self.processing_class.pad_token_id)
        batch["advantages"] = torch.tensor([one.advantage for one in outcomes], dtype=torch.float32)
        if self.starting_policy:
            rows = [torch.from_numpy(one.reference) for one in outcomes]
            batch["reference"] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return batch

    def labelled_rows(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {name: inputs[name] for name in ("input_ids", "attention_mask", "labels")}

    def micro_batch_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        return self.mean_loss(model, inputs) * self._kept_share

    def evaluate(self, *args: Any, **options: Any) -> dict[str, float]:
        """The reward of a greedy answer to each prompt. Its negative stands for the loss, which picks the best step."""
        self.model_wrapped.eval()
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        outcomes = self._outcomes(list(self.eval_dataset), 1, temperature=0)
        means = _means([one.values for one in outcomes])
        metrics = {f"eval_{name}": value for name, value in ({"loss": -means.get(REWARD, np.nan)} | means).items()}
        self.log(dict(metrics))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _outcomes(self, rows: StepRows, size: int, temperature: float) -> list[Outcome]:
        """`size` answers to each row, in the order of the rows. A row's group stays on one rank."""
        mine = range(self.args.process_index, len(rows), self.args.world_size)
        rollouts, references = [], []
        for row in mine:
            prompt, content = prompt_ids(rows[row]), json.loads(rows[row]["content"])
            rollouts += [Rollout(prompt, content, (self.state.global_step, row, number)) for number in range(size)]
            references += [rows[row]["reference"]] * size
        with lockstep(self.model):
            # Also in validation, which picks the weights: evaluate.max_new_tokens is no part of a run's identity.
            self.policy.answer(rollouts, self.settings.max_new_tokens, temperature)
        outcomes = _on_every_rank(lambda: self._rewarded(rollouts, references))
        if self.starting_policy and temperature:
            with self.accelerator.autocast():
                found = self.starting_policy.log_probabilities([one.sequence for one in outcomes])
            for one, reference in zip(outcomes, found, strict=True):
                one.reference = reference
        by_place = dict(gather_object([(one.place, own) for one, own in zip(rollouts, outcomes, strict=True)]))
        return [by_place[place] for place in sorted(by_place)]

    def _rewarded(self, rollouts: list[Rollout], references: list[str | None]) -> list[Outcome]:
        answers = [
            (self.policy.as_score(0, one, reference), one.content)
            for one, reference in zip(rollouts, references, strict=True)
        ]
        logged = defaultdict(list)
        self.rewards.add_to(answers, Context(self.state, lambda name, value: logged[name].append(float(value))))
        if self.judge:
            self.judge.add_to(answers)
        outcomes = []
        for rollout, (score, _) in zip(rollouts, answers, strict=True):
            values = {f"own_{name}" if name in _TAKEN else name: fmean(own) for name, own in logged.items()}
            values |= {f"rewards/{name}": score.values[name] for name in self.rewards.weights if name in score.values}
            values |= {REWARD: score.values[REWARD]} if REWARD in score.values else {}
            values["completions/mean_length"] = rollout.sequence.trained_tokens
            values[CUT_OFF] = rollout.is_cut_off
            if self.settings.tools:
                values |= {"tools/calls": rollout.calls, "tools/failures": rollout.failed_calls}
            outcomes.append(Outcome(rollout.sequence, values, rollout.is_cut_off, rollout.log_probability))
        return outcomes

    def _step_metrics(self, outcomes: list[Outcome], rewards: Any) -> dict[str, float]:
        """The entropy is estimated from the sampled tokens, since not every answer is run again."""
        known, tokens = rewards[~np.isnan(rewards)], sum(one.sequence.trained_tokens for one in outcomes)
        return _means([one.values for one in outcomes]) | {
            "entropy": -sum(one.log_probability for one in outcomes) / tokens,
            "reward_std": float(known.std(ddof=1)) if len(known) > 1 else 0.0,
            EQUAL_GROUPS: float(are_equal(rewards).mean()),
        }

    def _worth_computing(self, outcomes: list[Outcome]) -> list[BatchItem]:
        """Answers without a gradient are not run. They still count in the mean, as they do in TRL."""
        by_tokens, items, total = self.settings.loss_type in MEANS_OVER_TOKENS, [], 0
        for one in outcomes:
            masked = one.is_cut_off and self.settings.mask_truncated_completions
            weight = (0 if masked else one.sequence.trained_tokens) if by_tokens else 1
            total += weight
            if not masked and (one.advantage or not self.only_advantages_move_weights):
                items.append(_item(one, weight))
        self._kept_share = sum(item.weight for item in items) / max(total, 1)
        # With none, one still runs: the optimizer steps on a gradient of zeros, and skips a weight that has none.
        return items or [_item(min(outcomes, key=lambda one: len(one.sequence.ids)), 1)]

    def _warn_early(self) -> None:
        steps = {
            name: [step[name] for step in self.state.log_history if name in step] for name in (EQUAL_GROUPS, CUT_OFF)
        }
        for warning in of_training(steps):
            logger.warning("After %d steps: %s", self.state.global_step, warning)

    def _save_finished_steps(self) -> None:
        self.finish_saving()
        step = self.state.global_step
        # A rank on another machine does not see the checkpoints.
        if step and not any(gather_object([checkpoint_folder(self.setup.run.checkpoints, step).exists()])):
            self.save_between_steps()
        self.finish_saving()


def _item(outcome: Outcome, weight: float) -> BatchItem:
    return BatchItem([np.array(outcome.sequence.ids, dtype=np.int64)], weight, outcome)


def _means(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: fmean(row[name] for row in rows if name in row) for name in names}


def _on_every_rank(work: Callable[[], T]) -> T:
    """One rank's failure is raised by all, so that none waits for it."""
    failure = None
    try:
        result = work()
    except TuneyardError as error:
        failure = error
    for other in gather_object([failure]):
        if other:
            raise failure or other
    return result
