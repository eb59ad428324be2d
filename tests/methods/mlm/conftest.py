from importlib.resources import files

import pytest
import yaml

from tuneyard.recipes import load_recipe

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "sliding_window": 4}


@pytest.fixture(scope="session")
def molecules():
    return (files("tuneyard.examples") / "mlm" / "molecules.csv").read_text(encoding="utf-8").split()[1:161]


@pytest.fixture
def mlm_recipe(tmp_path, molecules):
    """mlm_recipe(*overrides, rows=..., model=...) is a recipe for a tiny encoder, also saved as tmp_path/tiny.yaml."""

    def make(*overrides, rows=molecules, model=None):
        (tmp_path / "rows.txt").write_text("\n".join(rows), encoding="utf-8")
        values = {
            "method": "mlm",
            "output_dir": "runs",
            "model": model or {"name": "from-scratch", "config": TINY},
            "data": {"train": "rows.txt"},
            "train": {"batch_size": 16},
        }
        (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(values))
        return load_recipe(tmp_path / "tiny.yaml", overrides)

    return make


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory, molecules):
    """The `model` section for a saved BERT without dropout, whose pad id is not 0."""
    import torch
    from transformers import BertConfig, BertForMaskedLM

    from tuneyard.methods.mlm.vocabulary import molecule_tokenizer

    tokenizer = molecule_tokenizer(lambda: iter(molecules))
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=96,
        pad_token_id=tokenizer.pad_token_id,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.1,
    )
    folder = tmp_path_factory.mktemp("models") / "tiny-bert"
    torch.manual_seed(0)
    BertForMaskedLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {"name": str(folder)}
