"""Chat SFT, as the pipeline sees it."""

from ...models.adapters import train_on_text
from ...models.causal_lm import load_causal_lm
from .. import Method
from ..chat.prediction import predict_text
from ..chat.scores import warn_of_endless_answers
from .scores import score
from .trainer import SharedSFTTrainer

METHOD = Method(
    load_model=load_causal_lm,
    make_trainable=train_on_text,
    trainer=SharedSFTTrainer,
    score=score,
    predict=predict_text,
    shares_prefixes=True,
    warnings=warn_of_endless_answers,
)
