"""Randomly initialised Llama models and their tokenizer, made without any download."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from ..patches import import_bitsandbytes
from .made_rows import WORDS

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    inner: int
    layers: int
    head_size: int
    key_heads: int
    vocabulary: int
    tied: bool
    least_gib: int  # of a GPU that races it

    def config(self, **settings: Any) -> LlamaConfig:
        return LlamaConfig(
            hidden_size=self.hidden,
            intermediate_size=self.inner,
            num_hidden_layers=self.layers,
            num_attention_heads=self.hidden // self.head_size,
            num_key_value_heads=self.key_heads,
            vocab_size=self.vocabulary,
            tie_word_embeddings=self.tied,
            max_position_embeddings=8192,
            bos_token_id=None,
            eos_token_id=1,
            **settings,
        )


TINY = Shape("tiny", 256, 704, 2, 64, 2, 1024, False, 0)
# Those of Llama 3.1 and 3.2.
SHAPES = (
    Shape("8B", 4096, 14336, 32, 128, 8, 128256, False, 36),
    Shape("3B", 3072, 8192, 28, 128, 8, 128256, True, 20),
    Shape("1B", 2048, 8192, 16, 64, 8, 128256, True, 6),
    TINY,
)


def shape_for(device: torch.device, memory_bytes: int) -> Shape:
    return next(shape for shape in SHAPES if shape.least_gib * 2**30 <= memory_bytes) if device.type == "cuda" else TINY


def save_without_weights(shape: Shape, folder: Path) -> Path:
    """transformers draws missing weights from the seed, on the device. Writing 16 GB would take minutes."""
    if not folder.exists():
        shape.config().save_pretrained(folder)
        save_file({"model.norm.weight": torch.ones(shape.hidden)}, folder / "model.safetensors", {"format": "pt"})
        _tokenizer().save_pretrained(folder)
    return folder


def save_with_adapter(folder: Path) -> tuple[Path, Path]:
    """A tiny model, and an adapter that changes its answers. Its weights are large enough for attention to matter."""
    base, adapter = folder / "base", folder / "adapter"
    if not adapter.exists():
        import_bitsandbytes()
        torch.manual_seed(0)
        model = LlamaForCausalLM(TINY.config(initializer_range=0.06))
        # Values that 16 bits hold exactly, so that every precision quantises them alike.
        model = model.bfloat16().float()
        model.save_pretrained(base)
        _tokenizer().save_pretrained(base)
        lora = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, lora)
        for name, weights in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weights, std=0.1)
        model.save_pretrained(adapter)
    return base, adapter


def _tokenizer() -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TINY.vocabulary,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([f"{word} {word}" for word in (*WORDS.split(), "system", "user", "assistant")], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_TEMPLATE)
