import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForMaskedLM, BertForMaskedLM

from support.steps import relative_error
from tuneyard.methods.mlm.forward import MaskedForward
from tuneyard.methods.mlm.masking import MaskedRow, Masker
from tuneyard.methods.mlm.vocabulary import molecule_tokenizer
from tuneyard.models import encoder  # noqa: F401 (it registers tuneyard_encoder)
from tuneyard.recipes.mlm import MaskingSettings


@pytest.fixture(scope="module")
def tokenizer(molecules):
    tokenizer = molecule_tokenizer(lambda: iter(molecules))
    tokenizer.pad_token = "[SEP]"  # neither 0 nor a token of its own
    return tokenizer


@pytest.fixture(scope="module")
def rows(tokenizer, molecules):
    return [Masker(tokenizer, MaskingSettings()).for_scoring(tokenizer.encode(text)) for text in molecules[:4]]


def tiny(family, tokenizer, **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 32}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "pad_token_id"), 0)
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes, **ids, **settings)
    return AutoModelForMaskedLM.from_config(config).eval()


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weights.grad.clone() for name, weights in model.named_parameters() if weights.grad is not None}


@pytest.mark.parametrize("family", ["tuneyard_encoder", "bert", "distilbert", "roberta", "modernbert", "longformer"])
def test_the_head_runs_on_masked_positions_only_with_the_models_own_loss(family, tokenizer, rows):
    model = tiny(family, tokenizer, **({"attention_window": 8} if family == "longformer" else {}))
    forward = MaskedForward(model, tokenizer)
    batch = forward.collate(rows)
    own = model(**batch).loss
    expected, seen = gradient(model, own), []
    model.get_output_embeddings().register_forward_hook(
        lambda _, inputs, output: seen.append(output.shape[:-1].numel())
    )
    labels = batch["labels"][batch["labels"] != -100]
    loss = cross_entropy(forward.logits(model, batch), labels)
    assert seen == [len(labels)]
    torch.testing.assert_close(loss, own)
    assert relative_error(gradient(model, loss), expected) < 1e-5


def test_a_head_that_looks_at_neighbours_runs_on_every_position(tokenizer, rows):
    class Neighbourly(BertForMaskedLM):
        def forward(self, input_ids, attention_mask):
            hidden = self.bert(input_ids, attention_mask)[0]
            return {"logits": self.cls(hidden + hidden.roll(1, 1))}

    model = Neighbourly(tiny("bert", tokenizer).config).eval()
    forward = MaskedForward(model, tokenizer)
    batch = forward.collate(rows)
    expected = model(batch["input_ids"], batch["attention_mask"])["logits"][batch["labels"] != -100]
    assert torch.equal(forward.logits(model, batch), expected)


@pytest.mark.parametrize("family", ["tuneyard_encoder", "bert"])
def test_a_padded_batch_gives_what_its_single_rows_give(family, tokenizer, rows):
    model = tiny(family, tokenizer, sliding_window=3)
    forward = MaskedForward(model, tokenizer)
    singles = torch.cat([forward.logits(model, forward.collate([row])) for row in rows])
    torch.testing.assert_close(forward.logits(model, forward.collate(rows)), singles, atol=1e-4, rtol=1e-4)


def test_a_model_gets_the_global_tokens_in_the_form_that_it_takes(tokenizer):
    # [CLS] is 2, [SEP] is 3 and also pads, [MASK] is 4. The 9 is predicted though shown, which must not be given away.
    inputs, labels = [[2, 9, 4, 8, 4, 3], [2, 4, 3]], [[-100, 9, 7, -100, 7, -100], [-100, 7, -100]]
    rows = [MaskedRow(np.array(ids), np.array(wanted)) for ids, wanted in zip(inputs, labels, strict=True)]

    def extras(family, **settings):
        batch = MaskedForward(tiny(family, tokenizer, **settings), tokenizer).collate(rows)
        return {name: values.tolist() for name, values in batch.items() if "global" in name}

    assert extras("tuneyard_encoder") == {"global_positions": [[0, 2, 4, 5], [0, 1, 2, -1]]}
    assert extras("longformer", attention_window=4) == {
        "global_attention_mask": [[1, 0, 1, 0, 1, 1], [1, 1, 1, 0, 0, 0]]
    }
    assert extras("bert") == {}
