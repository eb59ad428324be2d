import pytest
import yaml

from support.tiny import colour_rows, write_rows
from tuneyard.recipes import load_recipe


@pytest.fixture
def votes():
    """Answers of unequal lengths. Two in three name the right colour, and have a thumbs up."""

    def make(count, first=0):
        wrong = ["It is red.", "Hello there, how are you? It is what it is, the sky and the snow.", "No."]
        return [
            row | ({"label": True} if at % 3 else {"completion": wrong[at // 3 % 3], "label": False})
            for at, row in enumerate(colour_rows(count, first), first)
        ]

    return make


@pytest.fixture
def kto_recipe(tmp_path, tiny_llama, votes):
    """kto_recipe(*overrides, rows=...) trains the tiny model on every row. It is saved as tmp_path/votes.yaml."""

    def make(*overrides, rows=None):
        write_rows(tmp_path / "votes.jsonl", votes(12) if rows is None else rows)
        values = {
            "method": "kto",
            "output_dir": "runs",
            "model": {"name": str(tiny_llama)},
            "data": {"train": "votes.jsonl", "validation_fraction": 0, "test_fraction": 0},
            "train": {"batch_size": 4, "learning_rate": 0.003},
            "evaluate": {"max_new_tokens": 4},
        }
        (tmp_path / "votes.yaml").write_text(yaml.safe_dump(values))
        return load_recipe(tmp_path / "votes.yaml", overrides)

    return make
