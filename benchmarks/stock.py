"""The baseline of the speed benchmark: a plain TRL or transformers script, which imports nothing of Tuneyard.

    python benchmarks/stock.py JOB.json search | default | VARIANT

The job holds the token ids of every step's rows, in order. A variant is JSON, as `search` prints it.
"""

import json
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, Trainer, TrainerCallback, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

Values = dict[str, Any]
ON_GPU = torch.cuda.is_available()


class Stopwatch(TrainerCallback):
    seconds = 0.0

    def on_step_begin(self, *args: Any, **options: Any) -> None:
        self.began = time.monotonic()

    def on_step_end(self, *args: Any, **options: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.seconds += time.monotonic() - self.began


class TokenDPOTrainer(DPOTrainer):
    """Takes rows that are tokens already, and times the reference pass."""

    reference_seconds = 0.0

    def _prepare_dataset(self, dataset: Dataset, *args: Any) -> Dataset:
        return dataset

    def _precompute_ref_logps(self, *args: Any) -> Dataset:
        began = time.monotonic()
        dataset = super()._precompute_ref_logps(*args)
        self.reference_seconds += time.monotonic() - began
        return dataset


def padded(rows: list[Values]) -> Values:
    fills = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    return {name: pad_sequence([torch.tensor(row[name]) for row in rows], True, fill) for name, fill in fills.items()}


def masked_loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor) -> torch.Tensor:
    return cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum") / num_items_in_batch


def train(job: Values, rows: list[Values], batch_size: int, variant: Values) -> Values:
    size, dtype = variant.get("per_device_train_batch_size", 8), getattr(torch, job["dtype"])
    size = max(own for own in range(1, size + 1) if batch_size % own == 0)
    with tempfile.TemporaryDirectory() as folder:
        settings = variant | {
            "output_dir": folder,
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": batch_size // size,
            "max_steps": len(rows) // batch_size,
            "train_sampling_strategy": "sequential",
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
            "use_cpu": not ON_GPU,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            **job["settings"],
        }
        # TRL would otherwise find the reference pass of an earlier variant in its cache.
        dataset, watch = Dataset.from_list([row | {"trial": folder} for row in rows]), Stopwatch()
        if job["method"] == "mlm":
            model = AutoModelForMaskedLM.from_pretrained(job["model"], trust_remote_code=True)
            args = TrainingArguments(**settings, remove_unused_columns=False)
            trainer = Trainer(model, args, padded, dataset, compute_loss_func=masked_loss)
        else:
            model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype if job["lora"] else torch.float32)
            lora = job["lora"] and LoraConfig(**job["lora"], target_modules="all-linear", task_type="CAUSAL_LM")
            kind, config = (TokenDPOTrainer, DPOConfig) if job["method"] == "dpo" else (SFTTrainer, SFTConfig)
            trainer = kind(model, args=config(**settings, max_length=None), train_dataset=dataset, peft_config=lora)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(watch)
        with torch.no_grad():  # Tuneyard's probes, too, load the weights and kernels before its clock starts
            trainer.model(input_ids=torch.ones(3, 12, dtype=torch.long, device=trainer.model.device))
        trainer.train()
        trainer.save_model()
    # Not getrusage, whose peak a process inherits from its parent.
    resident = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return {
        "train_seconds": watch.seconds + getattr(trainer, "reference_seconds", 0),
        "peak_memory_bytes": torch.cuda.max_memory_reserved() if ON_GPU else resident,
        "loss": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1],
        "variant": variant,
    }


def search(job: Values) -> Values:
    """Changes the micro-batch until two sizes in a row are slower, then tries the other switches at the best size."""
    count = job["search_rows"]
    stride = len(job["rows"]) // count
    rows, batch_size = job["rows"][stride // 2 :: stride][:count], min(job["batch_size"], count)
    tried: list[tuple[float, Values]] = []

    def attempt(variant: Values) -> float:
        try:
            seconds = train(job, rows, batch_size, variant)["train_seconds"]
        except torch.OutOfMemoryError:
            # Recomputation only adds work, so it is tried where memory calls for it.
            recomputing = variant | {"activation_checkpointing": True}
            return attempt(recomputing) if variant != recomputing else float("inf")
        tried.append((seconds, variant))
        return seconds

    def best() -> tuple[float, Values]:
        return min(tried, key=lambda entry: entry[0])

    plain = {"activation_checkpointing": False}
    train(job, [min(rows, key=lambda row: len(str(row)))], 1, plain)  # warms up
    sizes = [size for size in range(1, batch_size + 1) if batch_size % size == 0]
    # Small rows, or a GPU, want large micro-batches: there the search starts from the largest.
    slower = 0
    for size in reversed(sizes) if ON_GPU or job["method"] == "mlm" else sizes:
        seconds = attempt(plain | {"per_device_train_batch_size": size})
        slower = slower + 1 if tried and seconds > best()[0] else 0
        if slower == 2:
            break
    if job["method"] == "dpo":
        attempt(best()[1] | {"precompute_ref_log_probs": True})
    if job["method"] == "sft" and len(sizes) > 1:
        # TRL's packing changes which rows make a step. This is its way of not padding that keeps them.
        size = max(sizes[1], best()[1]["per_device_train_batch_size"])
        attempt(best()[1] | {"padding_free": True, "per_device_train_batch_size": size})
    return {"variant": best()[1], "tried": tried}


def main() -> None:
    warnings.simplefilter("ignore")
    job, what = json.loads(Path(sys.argv[1]).read_bytes()), sys.argv[2]
    if what == "search":
        print(json.dumps(search(job)))
    else:
        print(json.dumps(train(job, job["rows"], job["batch_size"], {} if what == "default" else json.loads(what))))


if __name__ == "__main__":
    main()
