"""The baseline of every race: a plain TRL or transformers script, which imports nothing of Tuneyard.

    python -P doctor/stock.py JOB.json search | default | VARIANT

The job holds the token ids of every step's rows, in order. A variant is JSON, as `search` prints it.
"""

import gc
import json
import re
import resource
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, Trainer, TrainerCallback, TrainingArguments
from transformers.utils import is_kernels_available
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

Values = dict[str, Any]


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds, self.ends = 0.0, list[float]()

    def on_step_begin(self, *args: Any, **options: Any) -> None:
        self.began = time.monotonic()

    def on_step_end(self, settings: Any, *args: Any, **options: Any) -> None:
        if settings.device.type != "cpu":
            torch.accelerator.synchronize()
        self.ends.append(time.monotonic())
        self.seconds += self.ends[-1] - self.began

    def warm_seconds(self, reference_seconds: float) -> float:
        """All that passed after the first step, and those steps' part of a reference pass."""
        return self.ends[-1] - self.ends[0] + reference_seconds * (1 - 1 / len(self.ends))


def forget_peak_memory(device: str) -> None:
    gc.collect()  # a trainer refers to itself
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_reserved()
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, a process inherits getrusage's peak from its parent.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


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
    device, switches = job["device"], dict(variant)
    attention = switches.pop("attn_implementation", None)
    forget_peak_memory(device)
    with tempfile.TemporaryDirectory() as folder:
        settings = switches | {
            "output_dir": folder,
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": batch_size // size,
            "max_steps": len(rows) // batch_size,
            "train_sampling_strategy": "sequential",
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
            "use_cpu": device == "cpu",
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
            transformers.set_seed(settings["seed"])  # for weights that the model's files lack
            model = AutoModelForCausalLM.from_pretrained(
                job["model"],
                dtype=dtype if job["lora"] else torch.float32,
                device_map={"": device},
                attn_implementation=attention,
                use_kernels=is_kernels_available(),  # the default, which fails without that package
            )
            lora = job["lora"] and LoraConfig(**job["lora"], target_modules="all-linear", task_type="CAUSAL_LM")
            kind, config = (TokenDPOTrainer, DPOConfig) if job["method"] == "dpo" else (SFTTrainer, SFTConfig)
            trainer = kind(model, args=config(**settings, max_length=None), train_dataset=dataset, peft_config=lora)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(watch)
        with torch.no_grad():  # Tuneyard's probes, too, load the weights and kernels before its clock starts
            trainer.model(input_ids=torch.ones(3, 12, dtype=torch.long, device=trainer.model.device))
        trainer.train()
        trainer.save_model()
    reference_seconds = getattr(trainer, "reference_seconds", 0)
    return {
        "train_seconds": watch.seconds + reference_seconds,
        "warm_seconds": watch.warm_seconds(reference_seconds),
        "peak_memory_bytes": peak_memory(device),
        "loss": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1],
        "variant": variant,
    }


def search(job: Values, clock: str = "train_seconds", seconds: float = float("inf")) -> Values:
    """Changes the micro-batch until two sizes in a row are slower, then tries the other switches at the best size.

    Once one variant has run, none begins after `seconds`. The result is then not `complete`.
    """
    count, began = job["search_rows"], time.monotonic()
    stride = len(job["rows"]) // count
    rows, batch_size = job["rows"][stride // 2 :: stride][:count], min(job["batch_size"], count)
    tried: list[tuple[float, Values]] = []
    too_large, left_out = [], []

    def attempt(variant: Values, share_of_time: float = 1) -> float | None:
        if tried and time.monotonic() - began > share_of_time * seconds:
            left_out.append(variant)
            return None
        try:
            tried.append((train(job, rows, batch_size, variant)[clock], variant))
        except torch.OutOfMemoryError:
            too_large.append(variant)
            return None
        return tried[-1][0]

    def best() -> tuple[float, Values]:
        return min(tried, key=lambda entry: entry[0])

    plain = {"activation_checkpointing": False}
    with suppress(torch.OutOfMemoryError):
        train(job, [min(rows, key=lambda row: len(str(row)))], 1, plain)  # warms up
    sizes = [size for size in range(1, batch_size + 1) if batch_size % size == 0]
    # Small rows, or a GPU, want large micro-batches: there the search starts from the largest.
    slower = 0
    for size in reversed(sizes) if job["device"] != "cpu" or job["method"] == "mlm" else sizes:
        if taken := attempt(plain | {"per_device_train_batch_size": size}, share_of_time=0.6):
            slower = slower + 1 if taken > best()[0] else 0
        if slower == 2:
            break
    if tried and job["method"] == "dpo":
        attempt(best()[1] | {"precompute_ref_log_probs": True})
    if tried and job["method"] == "sft" and len(sizes) > 1:
        # TRL's packing changes which rows make a step. This is its way of not padding that keeps them.
        size = max(sizes[1], best()[1]["per_device_train_batch_size"])
        flash = job["device"] == "cuda" and job["dtype"] == "bfloat16" and find_spec("flash_attn")
        attention = {"attn_implementation": "flash_attention_2"} if flash else {}
        attempt(best()[1] | {"padding_free": True, "per_device_train_batch_size": size} | attention)
    # Activation checkpointing only adds work, so it is tried where memory calls for it.
    for variant in list(too_large):
        if attempt(variant | {"activation_checkpointing": True}):
            break
    if not tried:
        raise MemoryError("No variant fits in memory.")
    return {"variant": best()[1], "tried": tried, "complete": not left_out}


def main() -> None:
    warnings.simplefilter("ignore")
    job, what = json.loads(Path(sys.argv[1]).read_bytes()), sys.argv[2]
    if what == "search":
        print(json.dumps(search(job)))
    else:
        print(json.dumps(train(job, job["rows"], job["batch_size"], {} if what == "default" else json.loads(what))))


if __name__ == "__main__":
    main()
