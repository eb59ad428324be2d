"""Rows that share prefixes, and models that are asked about them as a trainer asks."""

import numpy as np
from peft import LoraConfig, get_peft_model
from trl.trainer.utils import add_fused_lm_head

from tuneyard.data.chat.tokens import TokenSequence
from tuneyard.models.cpu.layers import speed_up_layers
from tuneyard.models.sharing.forward import share_prefixes


def random_rows(seed):
    """Rows that branch off each other anywhere, with duplicates, rows inside rows, and labels on shared tokens."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(random.integers(3, 9)):
        parent = rows[random.integers(len(rows))] if rows and random.random() < 0.85 else []
        stem = parent[: random.integers(len(parent) + 1)] if random.random() < 0.8 else parent
        rows.append(stem + random.integers(0, 300, random.integers(0 if len(stem) > 3 else 4, 25)).tolist())
    edges = [sorted(random.choice(np.arange(1, len(row) + 1), 4, replace=False).tolist()) for row in rows]
    return [TokenSequence(row, [tuple(at[:2]), tuple(at[2:])]) for row, at in zip(rows, edges, strict=True)]


def with_sharing(model, setting="auto"):
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    add_fused_lm_head(base, outputs=("log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs"))
    speed_up_layers(model)
    return share_prefixes(model, setting)


def with_lora(model):
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False, r=4))


def loss_and_gradients(model, batch, **options):
    model.zero_grad()
    loss = model(**batch, **options).loss
    loss.backward()
    return loss.item(), {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
