"""The independent answer of the equality checks: SGD on a padded batch, in plain PyTorch, transformers and PEFT."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from ..methods.chat.encoding import sequences_of
from ..models.devices import current_device
from ..patches import keep_trainable_layout
from ..worker.jobs import TrainJob

Weights = dict[str, Tensor]
_FLOAT16_LOSS_SCALE = 1024


@dataclass(frozen=True)
class Course:
    losses: list[float]
    change: Tensor  # of all trained weights, as one vector


def plain_model(base: Path, adapter: Path | None, dtype: torch.dtype, quantised: bool = False) -> Any:
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = AutoModelForCausalLM.from_pretrained(
        base,
        dtype=dtype if adapter else torch.float32,
        device_map={"": current_device()},
        attn_implementation="sdpa",
        use_kernels=False,
        **({"quantization_config": four_bits} if quantised else {}),
    )
    keep_trainable_layout(model)
    return PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def train_plainly(job: TrainJob, dtype: torch.dtype) -> Course:
    """Every step takes all of the job's rows."""
    recipe, device, start = job.recipe, current_device(), job.start
    assert start.base.path
    adapter = start.adapter.path if start.adapter else None
    model = plain_model(start.base.path, adapter, dtype, recipe.model.quantization != "none")
    sequences = [sequence for record in job.data.split("train") for sequence in sequences_of(record)]
    ids = pad_sequence([torch.tensor(sequence.ids) for sequence in sequences], batch_first=True).to(device)
    labels = torch.full_like(ids, -100)
    for row, sequence in enumerate(sequences):
        for first, end in sequence.spans:
            labels[row, first:end] = ids[row, first:end]

    scale, losses, reference = _FLOAT16_LOSS_SCALE if dtype == torch.float16 else 1, [], None
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], recipe.learning_rate / scale)
    for _ in range(recipe.train.max_steps or 1):
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            # The padding is on the right, where a causal model does not see it.
            logits = model(input_ids=ids, use_cache=False).logits
        log_probs = -cross_entropy(logits[:, :-1].float().transpose(1, 2), labels[:, 1:], reduction="none").sum(1)
        if recipe.method == "dpo":
            reference = log_probs.detach() if reference is None else reference
            gains = log_probs - reference
            loss = -logsigmoid(recipe.dpo.beta * (gains[::2] - gains[1::2])).mean()  # type: ignore[attr-defined]
        else:
            loss = -log_probs.sum() / (labels[:, 1:] != -100).sum()
        (loss * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return Course(losses, change_of(job, get_peft_model_state_dict(model) if adapter else model.state_dict()))


def saved_weights(folder: Path) -> Weights:
    files = list(folder.glob("adapter_model.safetensors")) or folder.glob("*.safetensors")
    return {name: values for file in files for name, values in load_file(file).items()}


def change_of(job: TrainJob, after: Weights) -> Tensor:
    folder = (job.start.adapter or job.start.base).path
    assert folder
    before = saved_weights(folder)
    return torch.cat([(after[name].detach().cpu().double() - before[name]).flatten() for name in sorted(before)])
