"""Chat SFT, as the pipeline sees it."""

from ...models.adapters import train_on_text
from ...models.loading import load_causal_lm
from .. import Method
from ..chat_prediction import predict_text
from .scores import score
from .trainer import SharedSFTTrainer, pieces_of


def warn_of_endless_answers(after: dict[str, float], before: dict[str, float]) -> list[str]:
    if after.get("stop_rate", 1) >= 0.8:
        return []
    return [
        f"{1 - after['stop_rate']:.0%} of the answers did not end by themselves. Train longer, or raise "
        "evaluate.max_new_tokens if they are meant to be long."
    ]


METHOD = Method(
    load_model=load_causal_lm,
    make_trainable=train_on_text,
    trainer=SharedSFTTrainer,
    pieces=pieces_of,
    score=score,
    predict=predict_text,
    shares_prefixes=True,
    warnings=warn_of_endless_answers,
)
