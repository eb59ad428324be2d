"""Races the sampler against transformers' `generate` and its continuous batching, on the rollouts of one GRPO step.

    python benchmarks/sampling.py PUBLIC_DATA [--prompts 4] [--works banking77 gsm8k] [--sides tuneyard generate]

Each prompt gets 8 answers at temperature 1, from a model with a LoRA adapter.
"""

import argparse
import csv
import json
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig
from works import MODEL

from tuneyard.models.cpu.layers import speed_up_layers
from tuneyard.models.devices import current_device
from tuneyard.models.sampling import Sampling, sample

ANSWERS = 8
Dialogues = list[list[dict[str, str]]]
Answer = Callable[[Any, list[list[int]], int], list[list[int]]]


def banking77(public: Path, count: int) -> Dialogues:
    labels = ", ".join(json.loads((public / "banking77_categories.json").read_bytes()))
    system = {
        "role": "system",
        "content": f"Classify the customer's message. Answer with one of these labels: {labels}",
    }
    with (public / "banking77_train.csv").open(encoding="utf-8") as file:
        rows = islice(csv.DictReader(file), 0, 200 * count, 200)  # the file is sorted by label
        return [[system, {"role": "user", "content": row["text"]}] for row in rows]


def gsm8k(public: Path, count: int) -> Dialogues:
    with (public / "gsm8k_train.jsonl").open(encoding="utf-8") as file:
        return [[{"role": "user", "content": json.loads(line)["question"]}] for line in islice(file, count)]


def _settings(model: Any, limit: int) -> GenerationConfig:
    stop = model.generation_config.eos_token_id
    return GenerationConfig(do_sample=True, top_k=0, max_new_tokens=limit, eos_token_id=stop, pad_token_id=stop)


def ours(model: Any, prompts: list[list[int]], limit: int) -> list[list[int]]:
    return [one.tokens for one in sample(model, prompts, range(len(prompts)), limit, Sampling(), 2048)]


def padded(model: Any, prompts: list[list[int]], limit: int) -> list[list[int]]:
    settings, longest = _settings(model, limit), max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    rows = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, generation_config=settings)[:, longest:].tolist()
    return [row[: row.index(settings.eos_token_id) + 1] if settings.eos_token_id in row else row for row in rows]


def continuous(model: Any, prompts: list[list[int]], limit: int) -> list[list[int]]:
    """With small pages, since only whole pages are shared."""
    pages = sum((len(prompt) + limit) // 32 + 2 for prompt in prompts)
    batching = ContinuousBatchingConfig(page_size=32, num_blocks=pages, max_batch_tokens=512)
    outputs = model.get_base_model().generate_batch(prompts, _settings(model, limit), batching, warmup=False)
    return [output.generated_tokens for output in outputs.values()]


WORKS = {"banking77": (banking77, 16), "gsm8k": (gsm8k, 128)}
SIDES: dict[str, Answer] = {"tuneyard": ours, "generate": padded, "generate_batch": continuous}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("public_data", type=Path)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    arguments, device = parser.parse_args(), current_device()
    tokenizer, dtype = AutoTokenizer.from_pretrained(MODEL), torch.bfloat16 if device.type == "cuda" else torch.float32
    for side in arguments.sides:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, device_map=device)
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")).eval()
        if side == "tuneyard":
            speed_up_layers(model)
        SIDES[side](model, [[5, 6, 7]], 2)  # warms up
        for work in arguments.works:
            read, limit = WORKS[work]
            rendered = tokenizer.apply_chat_template(
                read(arguments.public_data, arguments.prompts), add_generation_prompt=True
            )
            prompts = [ids for ids in rendered["input_ids"] for _ in range(ANSWERS)]
            torch.manual_seed(0)
            began, cpu_began = time.monotonic(), time.process_time()
            tokens = sum(map(len, SIDES[side](model, prompts, limit)))
            seconds, cpu_seconds = time.monotonic() - began, time.process_time() - cpu_began
            print(f"{work:<10}{side:<16}{seconds:7.1f} s{cpu_seconds:7.1f} CPU s{tokens:7,} tokens", flush=True)


if __name__ == "__main__":
    main()
