"""Gives a model the Hub's fused kernels that transformers uses by default, if a probe finds them sound."""

import logging
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import hub_kernels
from transformers.utils import is_kernels_available
from transformers.utils.generic import suppress_kernels_logging
from transformers.utils.import_utils import is_env_variable_true

from ..errors import is_out_of_memory
from ..patches import hub_offline
from .devices import computes_exactly

logger = logging.getLogger(__name__)

# Others would run code that `model.trust_remote_code` has not allowed.
_PUBLISHER = "kernels-community/"
# Mamba's whole-layer kernels multiply by the projections' weights themselves, so they would skip an adapter on those.
_READING_WEIGHTS = ("mamba_split_conv1d_scan_combined", "mamba_inner_fn")
_PROBE_TOKENS = 96  # more than one chunk of a scan


def try_hub_kernels(model: Any, may_fetch: bool, computes_in: torch.dtype = torch.float32) -> list[str]:
    """The kinds of layer that now run on a kernel. Without `may_fetch`, only downloaded kernels are tried.

    The probe runs under the autocast that `computes_in` will bring, where a kernel meets mixed precisions.
    transformers would choose them anew at each switch to training and back, and ask the Hub again for missing ones.
    Here those for training are set once, so that a step is the same whether or not a validation came before it.
    """
    if not is_kernels_available() or not is_env_variable_true("USE_HUB_KERNELS", default="YES"):
        return []
    if not hasattr(model, "get_decoder"):
        return []
    # The probe has only text, so a vision tower is left as it is.
    decoder, was_training = model.get_decoder(), model.training
    try:
        with nullcontext() if may_fetch else hub_offline():
            modules = _kernelize(decoder, mapping := _trusted_kernels())
            obstacle = _probe(decoder.train(), mapping, modules, computes_in) if modules else None
    except Exception as error:  # the kernels are downloaded code, which may raise anything
        if is_out_of_memory(error):
            raise
        logger.debug("The kernels failed", exc_info=True)
        obstacle = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    finally:
        model.train(was_training)
    if obstacle:
        _kernelize(decoder, {})
        logger.info("The Hub's fused kernels are not used: %s", obstacle)
        return []
    if kinds := sorted({module.kernel_layer_name for module in modules}):
        logger.info("The Hub's fused kernels passed a probe, and run: %s.", ", ".join(kinds))
    return kinds


def _trusted_kernels() -> dict[str, Any]:
    def is_trusted(entry: Any) -> bool:
        return all(map(is_trusted, entry.values())) if isinstance(entry, dict) else _PUBLISHER in str(entry)

    offered = hub_kernels.get_kernel_mapping_transformers().items()
    return {kind: entry for kind, entry in offered if is_trusted(entry) and kind not in _READING_WEIGHTS}


@suppress_kernels_logging
def _kernelize(decoder: Any, mapping: dict[str, Any]) -> list[Any]:
    """The modules that now run on a kernel. One that the mapping lacks gets its own `forward` back."""
    import kernels

    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(decoder, mode=kernels.Mode.TRAINING, use_fallback=kernels.KernelizeFallback.ALL)
    found = kernels.get_kernelized_layers(decoder)
    return [one.module for one in (*found.layers.values(), *found.funcs.values())]


def _probe(decoder: Any, mapping: dict[str, Any], modules: list[Any], dtype: torch.dtype) -> str | None:
    """Why not to use the kernels, which are in place before and after."""
    weights = [own for module in modules for own in module.parameters() if own.requires_grad]
    fused, fused_again = (_both_passes(decoder, weights, dtype) for _ in range(2))
    _kernelize(decoder, {})
    plain, plain_again = (_both_passes(decoder, weights, dtype) for _ in range(2))
    _kernelize(decoder, mapping)
    # In 16 bits, rounding alone moves a deep model's gradient by several percent.
    tolerance = 1e-3 if dtype == torch.float32 and computes_exactly(decoder) else 0.1
    if not all((ours - due).norm() <= tolerance * due.norm() for ours, due in zip(fused, plain, strict=True)):
        return "a probe gave other outputs or gradients with them than without."
    if all(map(torch.equal, plain, plain_again)) and not all(map(torch.equal, fused, fused_again)):
        return "a probe gave other results when it was repeated."
    return None


@torch.inference_mode(False)
@torch.enable_grad()
def _both_passes(decoder: Any, weights: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The output, the gradient of the embedded tokens, and that of `weights`. It leaves no trace on the model."""
    embed, random = decoder.get_input_embeddings(), torch.Generator().manual_seed(0)
    ids = torch.randint(10, min(len(embed.weight), 200), (2, _PROBE_TOKENS), generator=random).to(decoder.device)
    embedded: list[Tensor] = []

    def keep(module: Any, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    autocast = nullcontext() if dtype == torch.float32 else torch.autocast(decoder.device.type, dtype)
    # Each pass starts from the same random state, for dropout, and gives it back.
    with torch.random.fork_rng([decoder.device] if ids.is_cuda else []), embed.register_forward_hook(keep), autocast:
        output = decoder(input_ids=ids, use_cache=False)[0].float()
    slope = torch.randn(output.shape, generator=random).to(output.device)
    first, *others = torch.autograd.grad(output, [embedded[0], *weights], slope, materialize_grads=True)
    return [output.detach(), first.float(), torch.cat([first.new_zeros(1), *map(torch.flatten, others)]).float()]
