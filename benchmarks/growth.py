"""How time and memory grow with a dialogue's turns and with the gate's rows: `python benchmarks/growth.py`."""

import resource
import time
from collections.abc import Callable
from importlib.resources import files

import numpy as np

from tuneyard.evaluation.gate import judge
from tuneyard.recipes import SFTRecipe
from tuneyard.recipes.base import GateSettings
from tuneyard.store.records import RowScore, Scores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, EXCHANGES = (100, 5_000, 50_000), (20, 200)


def cpu_seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def gate() -> None:
    """First, because the peak memory is the whole process's."""
    for rows in ROWS:
        losses = np.random.default_rng(0).random((2, rows)).tolist()
        models = [
            Scores(metrics={}, rows=[RowScore(index=row, values={"loss": loss}) for row, loss in enumerate(own)])
            for own in losses
        ]
        seconds = cpu_seconds(judge, GateSettings(), *models)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"the gate on {rows:,} rows: {seconds:.2f} s, peak {peak:.0f} MB")


def dialogue(exchanges: int) -> dict[str, object]:
    texts = {"user": "What follows {}?", "assistant": "The number after {}."}
    return {"messages": [{"role": r, "content": t.format(n)} for n in range(exchanges) for r, t in texts.items()]}


def turns() -> None:
    from transformers import AutoTokenizer

    from tuneyard.methods.sft.encoding import SFTEncoder

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    qwen3 = (files("trl") / "chat_templates" / "qwen3.jinja").read_text(encoding="utf-8")
    for name, template in (("SmolLM2", tokenizer.chat_template), ("Qwen3", qwen3)):
        tokenizer.chat_template = template
        for max_length in (2048, None):
            recipe = SFTRecipe.model_validate(
                {"model": {"name": MODEL}, "data": {"train": "-", "max_length": max_length}}
            )
            encoder = SFTEncoder(recipe, tokenizer)
            encoder.encode(dialogue(2))  # probes the template
            times = (f"{cpu_seconds(encoder.encode, dialogue(count)):.3f} s for {count}" for count in EXCHANGES)
            print(f"{name}'s template, max_length {max_length}: {' and '.join(times)} exchanges")


def main() -> None:
    gate()
    turns()


if __name__ == "__main__":
    main()
