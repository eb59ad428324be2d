import copy

import pytest
import torch

from support.families import make_family
from support.sharing import loss_and_gradients, with_sharing
from support.steps import relative_error
from tuneyard.data.chat.tokens import TokenSequence
from tuneyard.evaluation.likelihood import likelihoods
from tuneyard.models.micro_batches import pad_sequences

# The model takes its long factors from 33 tokens on. All rows begin alike, and one is long only after its last label.
ROWS = [
    TokenSequence([*range(10, 25), *range(100 + length, 85 + 2 * length)], [(5, labelled)])
    for length, labelled in ((20, 20), (32, 32), (33, 33), (50, 50), (40, 25))
]


@pytest.mark.parametrize("shared", [True, False])
def test_each_row_is_trained_and_scored_as_it_is_alone_whatever_the_lengths_beside_it(shared):
    stock = make_family("phi3")
    ours = copy.deepcopy(stock)
    sharing = with_sharing(ours, setting=shared)
    alone = [-stock(**pad_sequences([row], 0)).loss * row.trained_tokens for row in ROWS]
    (-sum(alone) / sum(row.trained_tokens for row in ROWS)).backward()

    gradients = loss_and_gradients(ours, pad_sequences(ROWS, 0), fused_lm_head=True)[1]
    assert relative_error(gradients, {name: weights.grad for name, weights in stock.named_parameters()}) < 1e-5
    scored = [one.log_probability for one in likelihoods(ours, sharing, ROWS, budget=1000)]
    assert scored == pytest.approx(torch.stack(alone).tolist(), rel=1e-5)
