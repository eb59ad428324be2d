"""The loss on the references, for the methods whose rows need none."""

from dataclasses import replace
from typing import Any

from ...evaluation.likelihood import loss_scores
from ...evaluation.scoring import Scoring
from ...models.sharing.forward import Sharing
from ...store.records import RowScore
from .encoding import sequences_of


def add_reference_loss(scores: dict[int, RowScore], scoring: Scoring[Any], sharing: Sharing) -> None:
    with_reference = replace(scoring, rows=[row for row in scoring.rows if row.record["reference"] is not None])
    for loss in loss_scores(with_reference, sharing, sequences_of, scoring.progress):
        scores[loss.index].values["loss"] = loss.values["loss"]
        scores[loss.index].weights["loss"] = loss.weights["loss"]
