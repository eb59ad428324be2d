"""Counts what a GPU would do for one micro-batch and for one decoded token, beside stock TRL. It needs no GPU.

    python benchmarks/operations.py

The model is a narrow Llama with LoRA, in bfloat16. The counts depend on its depth and not on its width.
"""

import random
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from counter import Counts, as_on_a_gpu, counting
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, PrinterCallback
from trl import SFTConfig, SFTTrainer

from tuneyard.methods.chat.encoding import sequences_of
from tuneyard.models.generation import generate
from tuneyard.models.micro_batches import pad_sequences
from tuneyard.recipes import load_recipe

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.steps import prepare
from support.tiny import save_model, write_colours

LAYERS, STEPS, ROWS, PROMPT = 32, 100, 16, 550


def trainers(folder: Path, layers: int, steps: int, prompt: int) -> tuple[Any, Any]:
    """Ours and stock TRL's, on the same rows and in one micro-batch a step. The rows share `prompt` tokens."""
    rng = random.Random(0)

    def text(fewest: int, most: int) -> str:
        return "".join(rng.choices("0456789", k=rng.randint(fewest, most)))  # a token a digit

    model = save_model(
        folder / "model", num_hidden_layers=layers, hidden_size=32, intermediate_size=32, max_position_embeddings=1024
    )
    rows = [{"prompt": text(5, 25), "completion": text(3, 7)} for _ in range(2 * steps * ROWS)]
    settings = [f"train.batch_size={ROWS}", f"train.max_steps={steps}", "model.dtype=bfloat16"]
    settings += ["compute.micro_batch_tokens=16384", "compute.activation_checkpointing=false"]
    recipe = load_recipe(write_colours(folder, model, rows, text(prompt, prompt) or None), settings)
    ours = prepare(recipe).trainer()
    ours.eval_dataset, ours.args.eval_strategy = None, "no"
    batches = (pad_sequences(sequences_of(record), 0) for record in ours.train_dataset)
    dataset = Dataset.from_list([{name: batch[name][0] for name in ("input_ids", "labels")} for batch in batches])
    config = SFTConfig(
        str(folder / "stock"),
        per_device_train_batch_size=ROWS,
        max_steps=steps,
        pad_to_multiple_of=128,  # its default on an H100
        use_cpu=True,
        bf16=True,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    adapter = ours.model.peft_config["default"]
    lora = LoraConfig(r=adapter.r, lora_alpha=adapter.lora_alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    weights = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, use_kernels=False)
    stock = SFTTrainer(weights, config, train_dataset=dataset, peft_config=lora)
    stock.remove_callback(PrinterCallback)
    return ours, stock


class _Enough(Exception):
    pass


def count_steps(trainer: Any, steps: int) -> list[Counts]:
    """Of the trainer's own `training_step`, in its own loop. Collation and the optimizer are outside of it."""
    found, training_step = list[Counts](), trainer.training_step

    def counted(model: Any, inputs: Any, *args: Any) -> torch.Tensor:
        inputs = inputs if isinstance(inputs, dict) else iter(list(inputs))
        with counting() as counts, suppress(_Enough):
            found.append(counts)
            training_step(model, inputs, *args)
        if len(found) == steps:
            raise _Enough
        return torch.zeros(())

    trainer.training_step = counted
    with suppress(_Enough):
        trainer.train()
    return found


def planned_shapes(trainer: Any, steps: int) -> int:
    """Every layer has the same shapes, so each step ends with the first attention."""

    def stop(*args: Any) -> None:
        raise _Enough

    trainer.model.get_base_model().model.layers[0].self_attn.register_forward_hook(stop)
    return len(set().union(*(counts.planned_shapes for counts in count_steps(trainer, steps))))


def per_token(decode: Callable[[int], Any]) -> int:
    decode(1)  # the first call probes the model
    totals = []
    for tokens in (2, 4):
        with counting() as counts:
            decode(tokens)
        totals.append(counts.operations)
    return (totals[1] - totals[0]) // 2


def decoding(ours: Any, stock: Any, prompt: int) -> tuple[int, int]:
    """With adapters that have learned something, and with no token that stops an answer."""
    prompts = [[5] * prompt + [6 + row] * (3 + row) for row in range(4)]
    for model in (ours.model, stock.model):
        model.eval().generation_config.eos_token_id = [len(ours.processing_class)]
        for name, weights in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weights, std=0.02)
    batch = ours.processing_class.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    return (
        per_token(partial(generate, ours.model, ours.processing_class, prompts, budget=8192, share_prefix=True)),
        per_token(lambda tokens: stock.model.generate(**batch, do_sample=False, max_new_tokens=tokens, use_cache=True)),
    )


def measure(folder: Path, prompt: int, layers: int = LAYERS, steps: int = STEPS) -> dict[str, tuple[float, ...]]:
    """Each figure for Tuneyard and for TRL."""
    with as_on_a_gpu():
        pair = trainers(folder / "deep", layers, 2, prompt)
        second = [count_steps(trainer, 2)[1] for trainer in pair]
        return {
            "operations a micro-batch": tuple(counts.operations for counts in second),
            "casts among them": tuple(counts.casts for counts in second),
            "host syncs": tuple(counts.syncs for counts in second),
            "attention calls a layer": tuple(counts.attention_calls / layers for counts in second),
            "operations a decoded token": decoding(*pair, prompt),
            "shapes for cuDNN to plan": tuple(
                planned_shapes(trainer, steps) for trainer in trainers(folder / "shallow", 1, steps, prompt)
            ),
        }


def main() -> None:
    for prompt in (0, PROMPT):
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(Path(folder), prompt)
        print(f"\n{f'{ROWS} rows under {prompt} shared tokens':<36}{'Tuneyard':>10}{'TRL':>10}")
        for name, (ours, stock) in figures.items():
            print(f"{name:<36}{ours:>10,g}{stock:>10,g}", flush=True)


if __name__ == "__main__":
    main()
