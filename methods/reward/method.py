"""Reward modelling, as the pipeline sees it."""

from .. import Method
from .model import load_reward_model, load_starting_adapter, make_trainable
from .prediction import predict
from .scores import score
from .trainer import SharedRewardTrainer


def warn_if_length_does_as_well(after: dict[str, float], before: dict[str, float]) -> list[str]:
    if "longer_answer_accuracy" not in after:
        return []
    longer = after["longer_answer_accuracy"]
    which, by_length = ("longer", longer) if longer >= 0.5 else ("shorter", 1 - longer)
    if after["preference_accuracy"] > by_length:
        return []
    return [
        f"The reward model is right on {after['preference_accuracy']:.1%} of the pairs, and always picking the {which} "
        f"answer is right on {by_length:.1%}. It may have learned nothing but length. Before you use it as a reward, "
        "train it on more pairs whose answers are of similar length."
    ]


METHOD = Method(
    load_model=load_reward_model,
    make_trainable=make_trainable,
    trainer=SharedRewardTrainer,
    score=score,
    predict=predict,
    shares_prefixes=True,
    warnings=warn_if_length_does_as_well,
    load_starting_adapter=load_starting_adapter,
)
