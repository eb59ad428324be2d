from functools import partial

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


@pytest.fixture(scope="session")
def pairs(colour_pairs):
    return colour_pairs(60)


@pytest.fixture
def reward_recipe(preference_recipe, pairs):
    """reward_recipe(*overrides, rows=...), saved as tmp_path/quality.yaml."""
    return partial(preference_recipe, "reward", "quality", rows=pairs[:11])


@pytest.fixture(scope="session")
def stock_scores():
    """stock_scores(folder, [(prompt, answer), ...]): what transformers alone gives, in one padded batch."""

    @torch.no_grad()
    def scores(folder, exchanges, system=None, model=None):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = model or AutoModelForSequenceClassification.from_pretrained(folder)
        first = [{"role": "system", "content": system}] if system else []
        dialogues = [
            [*first, {"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            for prompt, answer in exchanges
        ]
        return (
            model(**tokenizer.apply_chat_template(dialogues, padding=True, return_tensors="pt")).logits[:, 0].tolist()
        )

    return scores
