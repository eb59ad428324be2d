"""Races the generation that evaluation does against transformers' batched `generate`, under a shared prompt."""

import time
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from tuneyard.data.inputs import data_files
from tuneyard.data.rows import Row, parse_rows
from tuneyard.evaluation.likelihood import prepare_for_scoring
from tuneyard.methods import row_format
from tuneyard.models.causal_lm import fit_to_tokenizer
from tuneyard.models.cpu.layers import speed_up_layers
from tuneyard.models.devices import compute_dtype, current_device
from tuneyard.models.generation import generate
from tuneyard.models.memory import scoring_tokens
from tuneyard.recipes import load_recipe

NEW_TOKENS = 16


def race_generation(recipe_file: Path) -> dict[str, Any]:
    recipe, device = load_recipe(recipe_file), current_device()
    count, sizes = (32, (8, 32)) if device.type == "cpu" else (512, (32, 128))
    rows = parse_rows(data_files(recipe)["train"], row_format("sft"), recipe.data)
    dialogues = [row.content["messages"][:-1] for _, row in islice(rows, count) if isinstance(row, Row)]
    tokenizer = AutoTokenizer.from_pretrained(recipe.model.name, padding_side="left")
    dtype = compute_dtype(recipe.model, device)
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name, dtype=dtype, device_map=device).eval()
    fit_to_tokenizer(model, tokenizer)
    prompts = tokenizer.apply_chat_template(dialogues, add_generation_prompt=True)["input_ids"]

    def stock(own: list[list[int]], size: int) -> list[str]:
        answers = []
        for first in range(0, len(own), size):
            batch = tokenizer.pad({"input_ids": own[first : first + size]}, return_tensors="pt").to(device)
            output = model.generate(**batch, do_sample=False, max_new_tokens=NEW_TOKENS)
            answers += tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        return answers

    stock(prompts[:1], 1)  # warms up
    tried = []
    for size in sizes:
        began = time.monotonic()
        expected = stock(prompts, size)
        tried.append({"seconds": time.monotonic() - began, "batch_size": size})
    speed_up_layers(model)
    sharing = prepare_for_scoring(model, recipe)
    began = time.monotonic()
    answers = generate(model, tokenizer, prompts, NEW_TOKENS, scoring_tokens(recipe), sharing.obstacle is None)
    return {
        "tuneyard": {"seconds": time.monotonic() - began},
        "best": min(tried, key=lambda entry: entry["seconds"]),
        "rows": len(prompts),
        "dtype": str(dtype).removeprefix("torch."),
        "same_answers": sum(answer.text == text for answer, text in zip(answers, expected, strict=True)),
    }
