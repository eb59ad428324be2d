import pytest
import yaml

from support.tiny import colour_rows, write_rows
from tuneyard.recipes import load_recipe


@pytest.fixture
def colour_pairs():
    """Pairs of unequal lengths, whose chosen answer names the right colour."""

    def make(count):
        wrong = ["It is red.", "Hello there, how are you?", "No.", "It is what it is, the sky and the snow."]
        return [
            {"prompt": row["prompt"], "chosen": row["completion"] + " Yes." * (at % 3), "rejected": wrong[at % 4]}
            for at, row in enumerate(colour_rows(count))
        ]

    return make


@pytest.fixture
def dpo_recipe(tmp_path, tiny_llama, colour_pairs):
    """dpo_recipe(*overrides, rows=...) trains the tiny model on every row. It is saved as tmp_path/pairs.yaml."""

    def make(*overrides, rows=None):
        write_rows(tmp_path / "pairs.jsonl", colour_pairs(11) if rows is None else rows)
        values = {
            "method": "dpo",
            "output_dir": "runs",
            "model": {"name": str(tiny_llama)},
            "data": {"train": "pairs.jsonl", "validation_fraction": 0, "test_fraction": 0},
            "train": {"batch_size": 4, "learning_rate": 0.003},
            "evaluate": {"max_new_tokens": 4},
        }
        (tmp_path / "pairs.yaml").write_text(yaml.safe_dump(values))
        return load_recipe(tmp_path / "pairs.yaml", overrides)

    return make
