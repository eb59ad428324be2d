import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from support.tiny import colour_rows, write_rows
from tuneyard.recipes import load_recipe

WRONG = ["It is red.", "Hello there, how are you?", "No.", "It is what it is, the sky and the snow."]


@pytest.fixture(autouse=True)
def _no_garbage_collection(monkeypatch):
    """The Trainer collects as it starts, which would take most of these tests' time."""
    monkeypatch.setattr("gc.collect", lambda *generation: 0)


@pytest.fixture(scope="session")
def pairs():
    """Of unequal lengths. The chosen answer names the right colour."""
    return [
        {"prompt": row["prompt"], "chosen": row["completion"] + " Yes." * (at % 3), "rejected": WRONG[at % 4]}
        for at, row in enumerate(colour_rows(60))
    ]


@pytest.fixture
def reward_recipe(tmp_path, tiny_llama, pairs):
    """reward_recipe(*overrides, rows=...) trains the tiny model on every row. It is saved as tmp_path/quality.yaml."""

    def make(*overrides, rows=None):
        write_rows(tmp_path / "pairs.jsonl", pairs[:11] if rows is None else rows)
        values = {
            "method": "reward",
            "output_dir": "runs",
            "model": {"name": str(tiny_llama)},
            "data": {"train": "pairs.jsonl", "validation_fraction": 0, "test_fraction": 0},
            "train": {"batch_size": 4, "learning_rate": 0.003},
        }
        (tmp_path / "quality.yaml").write_text(yaml.safe_dump(values))
        return load_recipe(tmp_path / "quality.yaml", overrides)

    return make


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
