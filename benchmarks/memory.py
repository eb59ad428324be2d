"""Compares the memory forecast with a training step of a real-size model on fake tensors, which hold no data."""

import argparse
import weakref
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM
from trl.trainer.utils import add_fused_lm_head

from tuneyard.models.adapters import train_on_text, without_adapter
from tuneyard.models.cpu.layers import speed_up_layers
from tuneyard.models.footprint import LIBRARIES, footprint
from tuneyard.models.hardware import Hardware
from tuneyard.models.sharing import forward, head, tree_attention
from tuneyard.recipes import SFTRecipe

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Llama-3.1-8B": ("llama", (128256, 4096, 14336, 32, 32), {"num_key_value_heads": 8}),
    "Gemma-2-9B": ("gemma2", (256000, 3584, 14336, 42, 16), {"num_key_value_heads": 8, "head_dim": 256}),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        (151936, 2048, 6144, 48, 32),
        {"num_key_value_heads": 4, "head_dim": 128} | _EXPERTS,
    ),
}
CASES = [("Llama-3.1-8B", True), ("Llama-3.1-8B", False), ("Gemma-2-9B", True), ("Qwen3-30B-A3B", True)]
_ROWS, _PROMPT, _OWN, _ANSWER = 16, 512, 480, 128  # 8,192 distinct tokens


class Peaks(NamedTuple):
    """In bytes, without the libraries' own memory, which fake tensors do not show."""

    forecast: int
    measured: int


class _LiveBytes(TorchDispatchMode):
    """Follows every storage that an operation returns, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def peaks(name: str, lora: bool, checkpointing: bool, layers: int | None = None, variant: str = "plain") -> Peaks:
    """One bfloat16 micro-batch on one GPU, while the gradients of an earlier one and Adam's moments are held."""
    family, sizes, more = MODELS[name]
    settings = dict(zip(_SIZES, sizes, strict=True)) | more | ({"num_hidden_layers": layers} if layers else {})
    adapter = {"enabled": True, "r": 16, "alpha": 32, "variant": variant} if lora else {"enabled": False}
    recipe = SFTRecipe.model_validate({"model": {"name": name}, "data": {"train": "none"}, "lora": adapter})
    with torch.device("meta"):
        config = AutoConfig.for_model(family, max_position_embeddings=8192, **settings)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if lora else torch.float32)
        model = train_on_text(model, recipe, []).train()
    cost = footprint(model, recipe, Hardware("cuda", 80 * 10**9, torch.bfloat16))

    with ExitStack() as stack:
        # Fake tensors have no values to probe, and pass for a CPU's.
        stack.enter_context(patch.object(forward, "_probe", return_value=None))
        stack.enter_context(patch.object(head, "_do_without_triton_if_it_fails"))
        stack.enter_context(patch.object(tree_attention, "has_kernel", lambda *states: True))
        stack.enter_context(patch.dict(tree_attention._BLOCK_QUERIES, clear=True))
        add_fused_lm_head(without_adapter(model))
        layout = forward.share_prefixes(model).lay_out(batch := _batch())
        if checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        live = stack.enter_context(_LiveBytes())
        _make_fake(model)
        speed_up_layers(model)
        moments = []
        for weights in (weights for weights in model.parameters() if weights.requires_grad):
            weights.grad = torch.zeros_like(weights)
            moments += [torch.zeros_like(weights), torch.zeros_like(weights)]
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch, fused_lm_head=True, use_cache=False, **{forward.LAYOUT: layout}).loss
        loss.backward()
    return Peaks(cost.peak(_PROMPT + _ROWS * _OWN, checkpointing) - LIBRARIES, live.peak)


def _batch() -> dict[str, torch.Tensor]:
    random = np.random.default_rng(0)
    prompt = np.tile(random.integers(10, 30_000, _PROMPT), (_ROWS, 1))
    ids = torch.from_numpy(np.hstack([prompt, random.integers(10, 30_000, (_ROWS, _OWN))]))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(ids.shape[1]) < _PROMPT + _OWN - _ANSWER, -100)}


def _make_fake(model: Any) -> None:
    made: dict[int, Any] = {}
    originals = [*model.parameters(), *model.buffers()]  # held, so that no id is used twice
    for old in originals:
        new = torch.empty(old.shape, dtype=old.dtype)
        made[id(old)] = torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
    for module in model.modules():
        for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, made[id(old)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="fewer layers than the real models have, for a quick look")
    parser.add_argument("--variant", choices=("plain", "dora", "rslora"), default="plain", help="of LoRA")
    arguments = parser.parse_args()
    print("| model | training | checkpointing | forecast | measured | error |\n|---|---|---|---|---|---|")
    for name, lora in CASES:
        for checkpointing in (False, True):
            forecast, measured = peaks(name, lora, checkpointing, arguments.layers, arguments.variant)
            cells = [name, "LoRA" if lora else "full", "on" if checkpointing else "off"]
            cells += [f"{forecast / 1e9:.1f} GB", f"{measured / 1e9:.1f} GB", f"{forecast / measured - 1:+.0%}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
