"""The two ways in which training runs our encoder's rows end to end, held to its own forward on a padded batch."""

import numpy as np
import pytest

from support.steps import prepare, relative_error
from tuneyard.methods.loading import starting_model
from tuneyard.methods.mlm.fused_encoder import LONGEST_ROW, Layout
from tuneyard.methods.mlm.masking import MaskedRow


def gradient(model, loss):
    loss.backward()
    return {name: weights.grad for name, weights in model.named_parameters()}


@pytest.mark.parametrize(
    ("longest", "config"),
    [
        (LONGEST_ROW, "sliding_window: 4"),
        (LONGEST_ROW + 1, "sliding_window: 4"),
        # 16 rows of equal length need no padding and leave no remainder.
        (None, "sliding_window: null, num_key_value_heads: 4, rope_theta: 50.0"),
    ],
)
def test_the_loss_and_gradients_are_those_of_the_padded_batch(mlm_recipe, longest, config):
    prepared = prepare(mlm_recipe(f"model.config={{num_hidden_layers: 3, initializer_range: 0.2, {config}}}"))
    trainer = prepared.trainer()
    tokens = [token for record in trainer.train_dataset for token in record["ids"]]
    lengths = [30, longest, 3, 28, 1, 90, 85, 30] if longest else [20] * 16
    rows = [trainer.masker.for_scoring(tokens[at * 7 :][:length]) for at, length in enumerate(lengths)]
    rows[3] = MaskedRow(rows[3].inputs, np.full_like(rows[3].labels, -100))
    stock = starting_model(prepared.recipe, prepared.start, trainer.processing_class)
    expected = stock(**trainer.masked_forward.collate(rows)).loss

    batch = trainer.collate([row.item() for row in rows])
    assert isinstance(batch["attention_mask"], Layout) == (max(lengths) <= LONGEST_ROW)
    loss = trainer.micro_batch_loss(trainer.model, batch)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradient(trainer.model, loss), gradient(stock, expected)) < 1e-5
