"""What the tests of DPO, KTO and reward models share."""

import pytest
import yaml

from support.tiny import colour_rows, write_rows
from tuneyard.recipes import load_recipe


@pytest.fixture(scope="session")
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
def preference_recipe(tmp_path, tiny_llama):
    """A recipe that trains the tiny model on every row. It is saved as tmp_path/NAME.yaml, beside NAME.jsonl."""

    def make(method, name, *overrides, rows):
        write_rows(tmp_path / f"{name}.jsonl", rows)
        values = {
            "method": method,
            "output_dir": "runs",
            "model": {"name": str(tiny_llama)},
            "data": {"train": f"{name}.jsonl", "validation_fraction": 0, "test_fraction": 0},
            "train": {"batch_size": 4, "learning_rate": 0.003},
            "evaluate": {} if method == "reward" else {"max_new_tokens": 4},
        }
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(values))
        return load_recipe(tmp_path / f"{name}.yaml", overrides)

    return make
