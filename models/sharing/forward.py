"""Prefix sharing and the label-only output head, behind the `forward` that TRL's trainers call.

TRL asks `model(input_ids, attention_mask, labels=labels, fused_lm_head=True)` for the log-probability of each label
of a padded batch. The same question gets the same answer here, from one pass over the batch's trie.
"""

import functools
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from ...errors import UserError
from ...patches import attention_of, replace_forward, set_attention
from ..adapters import without_adapter
from ..devices import computes_exactly
from ..transfer import to_device
from . import stateful
from .head import PER_TOKEN, score_labels, states_at
from .layout import IGNORED as IGNORED
from .layout import Layout, TreeLayout, up_to_last_label
from .long_rope import factors_by_row, longest_short_row
from .tree_attention import NAMES, use_tree_attention

logger = logging.getLogger(__name__)

# The argument by which a caller hands over a layout that it made ahead.
LAYOUT = "tuneyard_layout"
# The argument for a function that takes the head's place. It gets the state before each label, in reading order.
HEAD = "tuneyard_head"
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "hybrid")
_FEED_FORWARD_LAYERS = ("mlp", "moe")
_PROBE_TOKENS = 12
_TAKES_NO_TREE = "a probe found layers of the model that do not take a tree of tokens"

# (model, inputs) -> what the probe compares with sharing and without, as (rows, labels, ...)
Probed = Callable[[Any, dict[str, Any]], Tensor]


@dataclass
class Sharing:
    """Whether a model shares prefixes, and how many tokens it has computed."""

    config: Any  # the model's text config
    obstacle: str | None  # why it does not
    max_length: int | None = None  # longer rows take the plain path
    computed_tokens: int = 0
    temperature: float = 1.0  # must be the one that TRL's head was given

    def covers(self, length: int) -> bool:
        return self.obstacle is None and (self.max_length is None or length <= self.max_length)

    def lay_out(self, batch: dict[str, Any]) -> Layout:
        """For a padded batch with labels. One that is still on the host costs the device nothing, in any thread."""
        tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
        ids, labels = tensors.pop("input_ids").cpu().numpy(), tensors.pop("labels").cpu().numpy()[:, 1:]
        present = tensors.pop("attention_mask").cpu().numpy() if "attention_mask" in tensors else np.ones_like(ids)
        lengths, padded_on_the_right = present.sum(axis=1), not (present[:, 1:] > present[:, :-1]).any()
        is_long = (lengths > (longest_short_row(self.config) or np.inf)) & padded_on_the_right
        if tensors or not (padded_on_the_right and (labels != IGNORED).any() and self.covers(lengths.max())):
            return Layout(labels, is_long, ids.shape[1])
        # An expert-balancing loss counts the tokens after a row's last label too.
        kept = lengths if hasattr(self.config, "output_router_logits") else up_to_last_label(labels)
        rows = [row[:length] for row, length in zip(ids, kept, strict=True)]
        return TreeLayout(rows, labels, is_long, bool(_stateful_types(self.config)))


def share_prefixes(
    model: Any,
    setting: bool | Literal["auto"] = "auto",
    obstacle: str | None = None,
    temperature: float = 1.0,
    probed: Probed = lambda model, inputs: model(**inputs).log_probs,
) -> Sharing:
    """Wrap the forward of a model that has TRL's fused head. The head runs on labels only, with sharing or without.

    A model with another head is always called with HEAD, and needs a `probed` of its own.
    """
    model = without_adapter(model)
    config = model.config.get_text_config()
    sharing = Sharing(
        config, "compute.share_prefixes is off" if setting is False else obstacle or config_obstacle(config)
    )
    sharing.temperature = temperature
    replace_forward(model, _shared_forward(model.forward, type(model).forward, sharing))
    if sharing.obstacle is None:
        attention = attention_of(config)
        use_tree_attention(config)
        if _stateful_types(config):
            stateful.follow_chains(config)
        for module in model.modules():
            if getattr(module, "attn_temperature_tuning", False):
                module.register_forward_pre_hook(_no_tuning_in_a_tree, with_kwargs=True)
        sharing.obstacle = _probe(model, sharing, probed)
        if sharing.obstacle:
            set_attention(config, attention)
        sharing.computed_tokens = 0
    # Recipes that set it for these models, such as Falcon, must go on working.
    if sharing.obstacle == _TAKES_NO_TREE and setting is True:
        logger.warning(
            "compute.share_prefixes is true, but %s. Training is slower, with the same result.", _TAKES_NO_TREE
        )
    elif sharing.obstacle and setting is True:
        raise UserError(f"compute.share_prefixes is true, but {sharing.obstacle}. Set it to auto.")
    return sharing


def describe_sharing(sharing: Sharing) -> str:
    if sharing.obstacle:
        return f"Prefix sharing is off: {sharing.obstacle}."
    if sharing.max_length:
        return f"Prefix sharing is on for rows within the model's attention window of {sharing.max_length:,} tokens."
    return "Prefix sharing is on."


def config_obstacle(config: Any) -> str | None:
    other = set(_layer_types(config)) - {*_ATTENTION_LAYERS, *_FEED_FORWARD_LAYERS} | _stateful_types(config)
    if other and (unknown := other - stateful.known_layers(config)):
        return f"the model's {', '.join(sorted(unknown))} layers cannot follow a tree of tokens"
    if attention_of(config) not in ("sdpa", "eager", *NAMES):
        return f"it needs sdpa or eager attention, and model.attention is {attention_of(config)}"
    return None


def _no_tuning_in_a_tree(attention: Any, args: Any, options: dict[str, Any]) -> None:
    """Llama 4 scales a query by its column, which in a trie is not its position. Rows that share have a scale of 1."""
    attention.attn_temperature_tuning = "tuneyard_tree" not in options


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or []


def _stateful_types(config: Any) -> set[str]:
    return set(_layer_types(config)) & set(stateful.STATEFUL_LAYERS)


def _probe(model: Any, sharing: Sharing, probed: Probed) -> str | None:
    """Compare both paths on a small trie, and find out whether the model tells attention about its window."""
    config, layers = sharing.config, _layer_types(sharing.config)
    window = getattr(config, "sliding_window", None) if not layers or "sliding_attention" in layers else None
    # Another name for a window, and Llama 4's chunks.
    other_limits = [getattr(config, name, None) for name in ("window_size", "attention_chunk_size")]
    if getattr(config, "attn_temperature_tuning", False):
        other_limits.append(config.floor_scale - 1)
    balances = hasattr(config, "output_router_logits") and getattr(config, "router_aux_loss_coef", None)

    # A scan hands its state on only after a whole chunk.
    stem = stateful.CHUNK if _stateful_types(config) else 0
    size, random = (3, stem + _PROBE_TOKENS), torch.Generator().manual_seed(0)
    rows = torch.randint(10, min(config.vocab_size, 200), size, generator=random)
    rows[1, : stem + 6], rows[2, : stem + 3] = rows[0, : stem + 6], rows[0, : stem + 3]

    def run(length: int) -> tuple[Any, Tensor]:
        batch = {"input_ids": rows[:, :length], "labels": rows[:, :length]}
        layout = sharing.lay_out(batch)
        inputs: dict[str, Any] = {name: ids.to(model.device) for name, ids in batch.items()}
        inputs |= {LAYOUT: layout, "fused_lm_head": True} | ({"output_router_logits": True} if balances else {})
        return layout, probed(model, inputs)[:, -_PROBE_TOKENS:]

    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            layout, shared = run(size[1])
            seen = layout.tree.windows_seen
            windowed = layers.count("sliding_attention") if layers else config.num_hidden_layers
            honoured = bool(seen) and seen.count(window) == windowed
            limits = [limit for limit in (None if honoured else window, *other_limits) if limit]
            length = min([size[1], *limits])
            shared = shared if length == size[1] else run(length)[1]
            sharing.obstacle = "probing"
            plain = run(length)[1]
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        logger.debug("The probe failed", exc_info=True)
        first_line = str(error).strip().partition("\n")[0][:200].rstrip(".")
        return f"a probe with a tree of tokens failed ({type(error).__name__}: {first_line})"
    finally:
        model.train(was_training)
    sharing.max_length = min(limits, default=None)
    attending = sum(kind in _ATTENTION_LAYERS for kind in layers) if layers else config.num_hidden_layers
    if len(seen) != attending or (layout.chains and not layout.chains.served(layers)):
        return _TAKES_NO_TREE
    # In 16 bits, or while it is small, the comparison would not show it.
    if layout.tree.met_a_bias:
        return "a probe found that the model adds a mask or a bias of its own to attention"
    if not (shared - plain).abs().mean() <= (1e-4 if computes_exactly(model) else 0.1):
        return "a probe gave other log-probabilities with it than without"
    return None


def _shared_forward(fused_forward: Callable[..., Any], signature: Any, sharing: Sharing) -> Callable[..., Any]:
    @functools.wraps(signature)  # `generate` checks its arguments against the signature
    def forward(model: Any, *args: Any, **inputs: Any) -> Any:
        layout, head = inputs.pop(LAYOUT, None), inputs.pop(HEAD, None)
        if not inputs.get("fused_lm_head"):
            return fused_forward(*args, **inputs)
        inputs = {name: value for name, value in inputs.items() if value is not None}
        layout = layout or sharing.lay_out(inputs)
        del inputs["labels"]
        device, copies = inputs["input_ids"].device, inputs.get("attention_mask")
        if balances := inputs.get("output_router_logits", getattr(sharing.config, "output_router_logits", False)):
            inputs["output_router_logits"] = True
        if isinstance(layout, TreeLayout):
            inputs |= _tree_inputs(model, layout, device)
            copies = to_device(layout.copies, device) if balances else None
        sharing.computed_tokens += inputs["input_ids"].numel()
        places, labels = to_device(layout.places, device), to_device(layout.labels, device)
        with factors_by_row(model, to_device(layout.is_long, device)) if layout.is_long.any() else nullcontext():
            if head:
                return head(states_at(model, inputs, to_device(layout.places[layout.pair_at[layout.labelled]], device)))
            output, router_logits = score_labels(model, fused_forward, inputs, places, labels, sharing.temperature)
        output = _in_padded_rows(output, layout)
        return _with_balancing_loss(output, router_logits, copies, sharing.config) if balances else output

    return forward


def _tree_inputs(model: Any, layout: TreeLayout, device: torch.device) -> dict[str, Any]:
    tokens, positions = to_device(layout.tokens, device), to_device(layout.positions, device)
    # A 4D mask stops transformers from building its own. This one takes no memory and is never read.
    mask = torch.zeros((), dtype=model.dtype, device=device).expand(1, 1, tokens.numel(), tokens.numel())
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, "tuneyard_tree": layout.tree}
    return inputs | ({stateful.KEYWORD: layout.chains} if layout.chains else {})


def _in_padded_rows(output: Any, layout: Layout) -> Any:
    """Put what the head gave for each distinct pair at every place of the padded rows that has that pair."""
    mask, pairs = (to_device(values, output.log_probs.device) for values in (layout.labelled, layout.pair_at.ravel()))
    unlabelled = ~mask
    per_token = {
        name: values[0].index_select(0, pairs).view_as(mask).masked_fill(unlabelled, 0)
        for name in PER_TOKEN
        if (values := getattr(output, name)) is not None
    }
    loss = per_token["log_probs"].sum() / -max(int(layout.labelled.sum()), 1)
    return replace(output, loss=loss, label_mask=mask, **per_token)


def _with_balancing_loss(output: Any, router_logits: tuple[Tensor, ...], copies: Tensor | None, config: Any) -> Any:
    """transformers weights each token by the attention mask. A node's weight is the number of rows that hold it."""
    if not router_logits:
        return replace(output, aux_loss=output.loss.new_zeros(()))
    balance = load_balancing_loss_func(router_logits, router_logits[0].shape[-1], config.num_experts_per_tok, copies)
    return replace(output, aux_loss=balance, loss=output.loss + getattr(config, "router_aux_loss_coef", 0.0) * balance)
