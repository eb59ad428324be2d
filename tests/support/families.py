"""Today's model families at a tiny size, each under the class that its published checkpoints have."""

from copy import deepcopy

import yaml

from support.tiny import make_tokenizer, write_rows

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN3_5 = _DELTA_NET | {
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5},
}
# The last two layers read the keys and values of the first two.
_SMALL_GEMMA = _WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": _WINDOW["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
_LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}

# By model type. Each has what sets its published configs apart from Llama's.
_TEXT_MODELS = {
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": _QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 16},
    "mixtral": _EXPERTS,
    "gemma2": _WINDOW | {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    # The class with the towers needs timm, which Tuneyard does not install.
    "gemma3n_text": _SMALL_GEMMA | {"laurel_rank": 4, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    # LongRoPE takes its long factors as soon as one position of the batch is past the original length.
    "phi3": {
        "original_max_position_embeddings": 32,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "short_factor": [1.0, 1.1, 1.2, 1.3],
            "long_factor": [2.0, 4.0, 8.0, 16.0],
        },
    },
    "glm4": {},
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE
    | _EXPERTS
    | {
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 16,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
    "gpt_oss": _WINDOW
    | _EXPERTS
    | {
        "intermediate_size": 32,  # MXFP4 stores blocks of 32
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 100.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "lfm2": _LFM2,
}

_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
# The language model, the vision tower, and the settings of the class that joins them.
_IMAGE_MODELS = {
    "llama4": (
        {
            "num_local_experts": 4,
            "intermediate_size_mlp": 48,
            "interleave_moe_layer_step": 2,
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 64,
            "floor_scale": 64,
        },
        _TOWER
        | {
            "intermediate_size": 64,
            "image_size": 32,
            "patch_size": 8,
            "vision_output_dim": 16,
            "projector_input_dim": 16,
            "projector_output_dim": 16,
        },
        {},
    ),
    "qwen3_5": (_QWEN3_5, _QWEN_TOWER, {}),
    "qwen3_5_moe": (_QWEN3_5 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}, _QWEN_TOWER, {}),
    "qwen3_vl": ({"rope_parameters": _MROPE}, _QWEN_TOWER | {"deepstack_visual_indexes": [0]}, {}),
    "gemma3": (
        _WINDOW | {"query_pre_attn_scalar": 8},
        _TOWER | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        {"mm_tokens_per_image": 4},
    ),
    "gemma4": (
        _SMALL_GEMMA | {"global_head_dim": 16, "pad_token_id": 0},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 256},
        {},
    ),
    "mistral3": (
        {
            "model_type": "ministral3",
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 100.0,
                "factor": 32.0,
                "original_max_position_embeddings": 16,
                "llama_4_scaling_beta": 0.1,
            },
        },
        _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 128, "patch_size": 8},
        {"tie_word_embeddings": False},
    ),
    "lfm2_vl": (
        _LFM2 | {"model_type": "lfm2"},
        _TOWER | {"model_type": "siglip2_vision_model", "patch_size": 8, "num_patches": 16, "vision_use_head": False},
        {"projector_hidden_size": 16},
    ),
}

FAMILIES = (*_TEXT_MODELS, *_IMAGE_MODELS)
IMAGE_FAMILIES = tuple(_IMAGE_MODELS)


def family_config(family, vocab_size=400, wrapper=None, **text):
    """`text` overrides the language model's settings, and `wrapper` those of the class around it."""
    from transformers import AutoConfig

    own, tower, joined = deepcopy(_IMAGE_MODELS.get(family) or (_TEXT_MODELS[family], None, None))
    text = _TEXT | {"vocab_size": vocab_size} | own | text
    if "num_kv_shared_layers" in text:
        text["vocab_size_per_layer_input"] = vocab_size
    if tower is None:
        return AutoConfig.for_model(family, **text)
    tower["initializer_range"] = 0.1
    return AutoConfig.for_model(family, text_config=text, vision_config=tower, **joined | (wrapper or {}))


def stock_class(family):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if family in IMAGE_FAMILIES else AutoModelForCausalLM


def make_family(family, vocab_size=400, seed=0, wrapper=None, **text):
    import torch

    torch.manual_seed(seed)
    model = stock_class(family).from_config(family_config(family, vocab_size, wrapper, **text))
    for weights in model.parameters():
        if not weights.any():  # a scale that starts at zero would hide all that comes before it
            torch.nn.init.normal_(weights, std=0.1)
    return model


def save_family(folder, family, **text):
    """With the ChatML tokenizer of `support.tiny`."""
    tokenizer = make_tokenizer()
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    # With spare rows, since transformers adds a token to the tokenizer of some families as it loads it.
    make_family(family, len(tokenizer) + 8, **ids | text).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def family_recipe(folder, base, method, *overrides):
    """Four rows in one step. They share a beginning, and some are longer than the windows and LongRoPE's 32 tokens."""
    from tuneyard.recipes import load_recipe

    asked = ["Hello", "Hello there", "What colour is the sky, the grass, the snow or the coal in picture 12?", "coal"]
    answers = ["It is blue.", "yes", "It is green. It is white. It is black.", "It is black."]
    rows = [
        {"prompt": prompt} | ({"completion": answer} if method == "sft" else {"chosen": answer, "rejected": "It is"})
        for prompt, answer in zip(asked, answers, strict=True)
    ]
    values = {
        "method": method,
        "output_dir": "runs",
        "model": {"name": str(base)},
        "data": {"train": str(write_rows(folder / "rows.jsonl", rows)), "test_fraction": 0, "validation_fraction": 0},
        "train": {"batch_size": len(rows)},
    }
    (folder / "family.yaml").write_text(yaml.safe_dump(values))
    return load_recipe(folder / "family.yaml", overrides)
