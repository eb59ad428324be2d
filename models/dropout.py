"""Turns off a model's own dropout, for the methods that compare two of its outputs."""

from torch import nn


def turn_off_own_dropout(model: nn.Module) -> None:
    """Its noise would count as a difference between the two. TRL's switch would silence `lora.dropout` too."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
