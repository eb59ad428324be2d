import copy

import numpy as np
import pytest
import torch

from support.tiny import make_model, make_tokenizer
from tuneyard.evaluation.likelihood import prepare_for_scoring
from tuneyard.models import inference
from tuneyard.models.generation import generate
from tuneyard.models.sharing import tree_attention

# Latent attention, which caches something other than the keys that attention gets.
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "first_k_dense_replace": 2}


@pytest.mark.parametrize("share_prefix", [False, True])
@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {}), ("qwen3", {}), ("deepseek_v3", LATENT), ("gpt2", {}), ("mistral", {"sliding_window": 8})],
    ids=lambda value: str(value),
)
def test_a_batch_answers_as_single_rows_do(family, config, share_prefix, sft_recipe, monkeypatch):
    tokenizer = make_tokenizer()
    model = make_model(family, len(tokenizer), **config).eval()
    stops = list(range(0, len(tokenizer), 12))
    model.generation_config.update(eos_token_id=stops, pad_token_id=stops[0], repetition_penalty=1.3)
    random = np.random.default_rng(0)
    prefix = random.integers(0, 300, 30).tolist()
    prompts = [prefix + random.integers(0, 300, length).tolist() for length in (1, 9, 4, 17, 2, 9, 30, 5)]

    ours = copy.deepcopy(model)
    if share_prefix:
        prepare_for_scoring(ours, sft_recipe())
        monkeypatch.setattr(ours, "generate", None)

    answers = generate(ours, tokenizer, prompts, 10, budget=30, share_prefix=share_prefix)

    for prompt, answer in zip(prompts, answers, strict=True):
        ids = torch.tensor([prompt])
        alone = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=10)[0, len(prompt) :].tolist()
        assert answer.stopped == (alone[-1] in stops)
        assert answer.text == tokenizer.decode(alone[:-1] if answer.stopped else alone)


def test_a_prompt_near_the_end_of_the_context_shortens_only_its_own_answer():
    tokenizer = make_tokenizer(model_max_length=32)
    model = make_model("gpt2", len(tokenizer), max_position_embeddings=32).eval()
    model.generation_config.update(eos_token_id=[len(tokenizer) - 1], pad_token_id=0)
    assert [answer.tokens for answer in generate(model, tokenizer, [[5] * 30, [6] * 4], 10, 2048)] == [2, 10]


def answers_alone(model, tokenizer, prompts, tokens):
    model.generation_config.update(eos_token_id=[len(tokenizer)], pad_token_id=0)
    outputs = (model.generate(torch.tensor([ids]), max_new_tokens=tokens)[0, len(ids) :] for ids in prompts)
    return [tokenizer.decode(ids) for ids in outputs]


def test_a_long_prompt_does_not_give_a_short_one_longropes_other_factors():
    factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "original_max_position_embeddings": 32}
    rope, tokenizer = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 16.0} | factors, make_tokenizer()
    model = make_model("llama", len(tokenizer), rope_parameters=rope, initializer_range=0.4).eval()
    prompts = [list(range(10, 10 + length)) for length in (40, 29, 20, 18)]
    expected = answers_alone(model, tokenizer, prompts, 6)
    assert [answer.text for answer in generate(model, tokenizer, prompts, 6, 2048, share_prefix=True)] == expected


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_eager_attention_answers_as_before_once_it_takes_trees(family):
    tokenizer = make_tokenizer()
    sizes = {"attn_logit_softcapping": 0.5} if family == "gemma2" else {"num_local_experts": 4}
    model = make_model(family, len(tokenizer), head_dim=16, sliding_window=6, tie_word_embeddings=False, **sizes).eval()
    prompts = [list(range(10, 10 + length)) for length in (25, 20, 18)]
    expected = answers_alone(model, tokenizer, prompts, 6)
    tree_attention.use_tree_attention(model.config)
    assert model.config._attn_implementation in tree_attention.NAMES
    assert [answer.text for answer in generate(model, tokenizer, prompts, 6, 2048, share_prefix=True)] == expected


def test_a_batchs_cache_fits_in_the_free_memory(monkeypatch):
    tokenizer, caches = make_tokenizer(), []
    model = make_model("llama", len(tokenizer), num_hidden_layers=12, num_key_value_heads=4).eval()
    model.generation_config.update(eos_token_id=[len(tokenizer)], pad_token_id=0)
    model.model.register_forward_hook(lambda module, args, output: caches.append(output.cache))

    def largest_cache():
        caches.clear()
        generate(model, tokenizer, [[row] * 30 for row in range(12)], 3, 2048)
        return max(sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) for cache in caches)

    free = largest_cache()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    monkeypatch.setattr(inference, "memory_bytes", lambda device: weights + free)
    assert free / 5 < largest_cache() < free * 0.6
    assert 1 < inference.tokens_that_fit(model, 10**6) < free / (3 * 128 * 4)


def test_a_float32_head_beside_a_16_bit_base_generates_as_in_training():
    tokenizer = make_tokenizer()
    model = make_model("llama", len(tokenizer)).bfloat16().eval()
    model.lm_head.float()
    with torch.autocast("cpu", torch.bfloat16):
        expected = answers_alone(model, tokenizer, [[5, 6, 7]], 4)
    assert [answer.text for answer in generate(model, tokenizer, [[5, 6, 7]], 4, 2048)] == expected
