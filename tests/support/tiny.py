"""Tiny tokenizers, random models and rows."""

import json
import random
from functools import cache

import yaml

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black"}
_CORPUS = [
    "system user assistant tool: What colour is the sky, the grass, the snow or the coal in picture 12?",
    "It is blue. It is green. It is white. It is black.\n\nYou name colours. Hello there, how are you? Answer: yes",
]


@cache
def _vocabulary():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(vocab_size=380, initial_alphabet=alphabet, show_progress=False)
    )
    return tokenizer.to_str()


def make_tokenizer(template=CHATML, markers=("<|im_start|>", "<|im_end|>"), add_bos=False, **special):
    """Byte-level, so any text survives. By default EOS is </s>, which is not the token that ends a ChatML turn."""
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_str(_vocabulary())
    backend.add_special_tokens(["<s>", "</s>", *markers])
    if add_bos:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
        )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, **({"bos_token": "<s>", "eos_token": "</s>"} | special)
    )
    tokenizer.chat_template = template
    return tokenizer


def make_model(family="llama", vocab_size=400, seed=0, **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
    if family == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2}
    sizes |= {
        "vocab_size": vocab_size,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **(sizes | config)))


def save_model(folder, family="llama", tokenizer=None, **config):
    tokenizer = tokenizer or make_tokenizer()
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    make_model(family, len(tokenizer), **(ids | config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def colour_rows(count, first=0, answers=COLOURS):
    """A task that a tiny model learns in a few dozen steps."""
    things = [random.Random(number).choice(list(COLOURS)) for number in range(first, first + count)]
    return [
        {"prompt": f"In picture {number}: What colour is the {thing}?", "completion": f"It is {answers[thing]}."}
        for number, thing in enumerate(things, first)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_colours(folder, model, rows=None, system_prompt="You name colours."):
    """Writes rows.jsonl, and colours.yaml, a recipe for them."""
    write_rows(folder / "rows.jsonl", colour_rows(120) if rows is None else rows)
    values = {
        "output_dir": "runs",
        "model": {"name": str(model)},
        "data": {"train": "rows.jsonl", "system_prompt": system_prompt, "test_fraction": 0.2},
        "train": {"batch_size": 8, "learning_rate": 0.01},
    }
    (folder / "colours.yaml").write_text(yaml.safe_dump(values))
    return folder / "colours.yaml"
