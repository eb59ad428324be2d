"""KTO, as the pipeline sees it."""

from typing import Any

from ...models.adapters import train_on_text
from ...models.causal_lm import load_causal_lm
from ...recipes import KTORecipe
from ...store.prepared import PreparedData
from ...store.records import FEWEST_GROUPS
from .. import Method, Trial
from ..chat.prediction import predict_text
from ..dpo.method import warn_of_unlikely_chosen_answers
from .balance import Votes, loss_weights
from .scores import score
from .trainer import SharedKTOTrainer


def count_votes(recipe: KTORecipe, data: PreparedData, tokenizer: Any) -> Trial:
    train, test = Votes.of(data.split("train")), Votes.of(data.sample("test", recipe.evaluate.max_rows))
    up, down = loss_weights(recipe.kto, train)
    fact = f"{train.up:,} up and {train.down:,} down in training, with weights of {up:.3g} and {down:.3g}"
    warnings = []
    if any(test) and min(test) < FEWEST_GROUPS:
        warnings.append(
            f"The test rows have {test.up:,} thumbs up and {test.down:,} down. preference_accuracy takes "
            f"{FEWEST_GROUPS} of each to compare two models. Raise data.test_fraction or evaluate.max_rows."
        )
    return Trial({"thumbs": train._asdict() | {"weights": [up, down]}}, {"Thumbs": fact}, warnings)


METHOD = Method(
    load_model=load_causal_lm,
    make_trainable=train_on_text,
    trainer=SharedKTOTrainer,
    score=score,
    predict=predict_text,
    shares_prefixes=True,
    reference_pass_per_epoch=True,
    warnings=lambda after, before: warn_of_unlikely_chosen_answers(after, before, "kto"),
    try_settings=count_votes,
)
