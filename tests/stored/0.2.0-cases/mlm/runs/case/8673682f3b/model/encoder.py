"""A small encoder to train from scratch: rotary positions, grouped-query attention, a window and global tokens.

This file is saved beside the weights, so it imports only torch and transformers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput, MaskedLMOutput

__all__ = ["EncoderConfig", "EncoderForMaskedLM", "EncoderModel"]


class EncoderConfig(PreTrainedConfig):
    model_type = "tuneyard_encoder"

    vocab_size: int = 8000
    hidden_size: int = 128
    intermediate_size: int | None = None  # default: three times hidden_size
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    max_position_embeddings: int = 512
    sliding_window: int | None = 64  # how far a token sees to either side; None for no limit
    global_token_ids: list[int] | None = None  # the global tokens, when `forward` gets no positions
    rope_theta: float = 10000.0
    dropout: float = 0.0
    initializer_range: float = 0.05
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    tie_word_embeddings: bool = True

    def __post_init__(self, **options: Any) -> None:
        for name in ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a whole number, 1 or more")
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size must be a multiple of twice num_attention_heads")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.sliding_window is not None and (not isinstance(self.sliding_window, int) or self.sliding_window < 1):
            raise ValueError("sliding_window must be a whole number, 1 or more, or null")
        self.intermediate_size = self.intermediate_size or 3 * self.hidden_size
        super().__post_init__(**options)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return (heads * cos + torch.cat([-second, first], dim=-1) * sin).to(heads.dtype)


def attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """From (rows, length, heads, size) to (rows, length, heads × size)."""
    query, key, value = (one.transpose(1, 2) for one in (query, key, value))
    # CUDA's memory-efficient kernel, the one that takes a mask, needs as many key heads as query heads.
    key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, visible).transpose(1, 2).flatten(2)


class EncoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        assert inner
        self.head_size = hidden // config.num_attention_heads
        self.attention_norm = nn.LayerNorm(hidden)
        self.q_proj = nn.Linear(hidden, hidden)
        self.k_proj = nn.Linear(hidden, config.num_key_value_heads * self.head_size)
        self.v_proj = nn.Linear(hidden, config.num_key_value_heads * self.head_size)
        self.o_proj = nn.Linear(hidden, hidden)
        self.mlp_norm = nn.LayerNorm(hidden)
        self.up_proj = nn.Linear(hidden, inner)
        self.down_proj = nn.Linear(inner, hidden)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor, attend: Callable[..., Tensor], cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        query, key, value = (  # (rows, length, heads, head size)
            projection(normed).unflatten(-1, (-1, self.head_size))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        hidden = hidden + self.dropout(self.o_proj(attend(_rotate(query, cos, sin), _rotate(key, cos, sin), value)))
        return hidden + self.dropout(self.down_proj(functional.gelu(self.up_proj(self.mlp_norm(hidden)))))


class EncoderPreTrainedModel(PreTrainedModel):
    config_class = EncoderConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules: ClassVar[list[str]] = ["EncoderLayer"]


class EncoderModel(EncoderPreTrainedModel):
    """The encoder without a head. A token sees its window and the global tokens; a global token sees every token."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, global_positions: Tensor | None = None, **_: Any
    ) -> BaseModelOutput:
        """`global_positions` is (rows, any number), padded with -1. Default: where `global_token_ids` stand."""
        attend = partial(attention, visible=self.visible(input_ids, attention_mask, global_positions))
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        return BaseModelOutput(last_hidden_state=self.run_layers(input_ids, positions, attend))

    def run_layers(self, input_ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        hidden = self.embed_tokens(input_ids)
        head_size = self.config.hidden_size // self.config.num_attention_heads
        speeds = self.config.rope_theta ** -(torch.arange(0, head_size, 2, device=hidden.device) / head_size)
        angles = positions[:, None, None] * speeds.repeat(2)
        cos, sin = angles.cos(), angles.sin()
        for layer in self.layers:
            hidden = layer(hidden, attend, cos, sin)
        return self.norm(hidden)

    def visible(self, input_ids: Tensor, attention_mask: Tensor | None, global_positions: Tensor | None) -> Tensor:
        """(rows, 1, queries, keys)."""
        rows, length = input_ids.shape
        if global_positions is None:
            is_global = torch.isin(input_ids, input_ids.new_tensor(self.config.global_token_ids or []))
        else:
            # A further column takes the -1s.
            is_global = input_ids.new_zeros(rows, length + 1, dtype=torch.bool)
            is_global = is_global.scatter(1, global_positions.long() % (length + 1), True)[:, :length]
        places = torch.arange(length, device=input_ids.device)
        distance = (places[:, None] - places).abs()
        visible = (distance <= (self.config.sliding_window or length)) | is_global[:, :, None] | is_global[:, None, :]
        if attention_mask is not None:
            # Padding sees itself, since a query that sees nothing gives NaN in some kernels.
            visible = (visible & attention_mask.bool()[:, None, :]) | (distance == 0)
        return visible[:, None]


class EncoderForMaskedLM(EncoderPreTrainedModel):
    """The encoder with a head that predicts tokens."""

    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.model = EncoderModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        global_positions: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> MaskedLMOutput:
        """`labels` is -100 wherever there is nothing to predict."""
        logits = self.lm_head(self.model(input_ids, attention_mask, global_positions).last_hidden_state)
        if labels is None:
            return MaskedLMOutput(logits=logits)
        total = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        return MaskedLMOutput(loss=total / (labels != -100).sum().clamp(min=1), logits=logits)


AutoConfig.register(EncoderConfig.model_type, EncoderConfig, exist_ok=True)
AutoModel.register(EncoderConfig, EncoderModel, exist_ok=True)
AutoModelForMaskedLM.register(EncoderConfig, EncoderForMaskedLM, exist_ok=True)
# These have `save_pretrained` copy this file.
EncoderConfig.register_for_auto_class()
EncoderModel.register_for_auto_class("AutoModel")
EncoderForMaskedLM.register_for_auto_class("AutoModelForMaskedLM")
