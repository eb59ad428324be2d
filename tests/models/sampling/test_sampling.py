from collections import Counter

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BitsAndBytesConfig

from support.families import FAMILIES, make_family
from support.tiny import make_model
from tuneyard.models import inference
from tuneyard.models.cpu import packed_weights
from tuneyard.models.cpu.layers import speed_up_layers
from tuneyard.models.sampling import Sample, Sampling, attention, sample, sample_seed, shared
from tuneyard.models.sampling.cache import BatchCache
from tuneyard.models.sampling.draws import Draws
from tuneyard.models.sampling.probe import decoder_of
from tuneyard.patches import import_bitsandbytes, keep_trainable_layout

STOPS = list(range(0, 400, 16))
GREEDY = Sampling(temperature=0, stop_tokens=STOPS)
HYBRIDS = {"qwen3_next", "granitemoehybrid", "lfm2", "qwen3_5", "qwen3_5_moe", "lfm2_vl"}
# Latent attention, whose keys and values differ in size.
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "first_k_dense_replace": 2}


def tokens(seed, length):
    return np.random.default_rng(seed).integers(20, 300, length).tolist()


def nested_prompts():
    """A stem within a stem, a second stem, a prompt that is another's beginning, a lone one, and repeated ones."""
    first, second = tokens(0, 20), tokens(1, 17)
    deeper = first + tokens(2, 18)
    distinct = [deeper + tokens(3, 4), deeper + tokens(4, 1), deeper, first + tokens(5, 9), first + tokens(6, 2)]
    distinct += [second + tokens(7, 6), second + tokens(8, 3), tokens(9, 11), tokens(10, 1)]
    return [prompt for prompt, count in zip(distinct, (4, 1, 4, 1, 3, 8, 1, 1, 2), strict=True) for _ in range(count)]


def stock_answers(model, prompts, limit, **settings):
    answers, settings = {}, settings | {"max_new_tokens": limit, "eos_token_id": STOPS, "pad_token_id": 0}
    for prompt in dict.fromkeys(map(tuple, prompts)):
        ids = torch.tensor([prompt])
        answers[prompt] = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :]
    return [answers[tuple(prompt)].tolist() for prompt in prompts]


def tokens_of(samples):
    return [one.tokens for one in samples]


def with_adapter(model, **settings):
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **settings))
    for name, weights in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weights, std=0.1)
    speed_up_layers(model)
    return model


def count_passes(model):
    """The tokens of each forward pass, from after the probe."""
    with torch.no_grad():
        assert decoder_of(model.eval())
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, args: sizes.append(args[0].numel()))
    return sizes


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_are_those_of_stock_generate(family):
    model, prompts = make_family(family).eval(), nested_prompts()
    samples = sample(model, prompts, [0] * len(prompts), 5, GREEDY, budget=30)
    assert tokens_of(samples) == stock_answers(model, prompts, 5)
    assert [one.stopped for one in samples] == [one.tokens[-1] in STOPS for one in samples]
    assert (decoder_of(model) is None) == (family in HYBRIDS)


@pytest.mark.parametrize(
    ("family", "config", "shares"),
    [("deepseek_v3", LATENT, True), ("gpt2", {}, True), ("mistral", {"sliding_window": 8}, True), ("bloom", {}, False)],
)
def test_greedy_answers_with_other_kinds_of_attention(family, config, shares):
    model, prompts = make_model(family, **config).eval(), nested_prompts()
    assert tokens_of(sample(model, prompts, [0] * len(prompts), 6, GREEDY, 30)) == stock_answers(model, prompts, 6)
    assert bool(decoder_of(model)) == shares


def test_a_window_that_attention_is_not_told_of_limits_the_rows_that_share(monkeypatch):
    def untold(*states, sliding_window, **options):
        return attention._attention(*states, **options)

    monkeypatch.setitem(attention.AttentionInterface._global_mapping, attention._NAME, untold)
    model, prompts = make_model("mistral", sliding_window=24).eval(), nested_prompts()
    assert tokens_of(sample(model, prompts, [0] * len(prompts), 6, GREEDY, 30)) == stock_answers(model, prompts, 6)
    assert decoder_of(model).max_length == 24


def test_a_models_own_mask_is_followed_though_it_hides_nothing_of_a_short_row():
    model, prompts = make_model("doge", keep_window_size=8).eval(), [tokens(0, 30)]
    assert tokens_of(sample(model, prompts, [0], 6, GREEDY, 64)) == stock_answers(model, prompts, 6)


def test_the_probe_catches_a_layer_that_mixes_tokens_outside_of_attention():
    model = make_model().eval()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output.cumsum(dim=1))
    assert tokens_of(sample(model, [tokens(0, 9)] * 2, [0, 0], 4, GREEDY, 30))[:1] == stock_answers(
        model, [tokens(0, 9)], 4
    )
    assert decoder_of(model) is None


@pytest.mark.parametrize("share_prefixes", [True, False])
@pytest.mark.parametrize("setting", [{"repetition_penalty": 3.0}, {"suppress_tokens": list(range(200))}])
def test_the_generation_configs_penalties_apply_only_when_asked_for(setting, share_prefixes):
    model, prompts = make_model().eval(), nested_prompts()
    plain, penalised = stock_answers(model, prompts, 10), stock_answers(model, prompts, 10, **setting)
    model.generation_config.update(**setting)
    assert plain != penalised
    for penalties, expected in ((False, plain), (True, penalised)):
        sampling = Sampling(temperature=0, stop_tokens=STOPS, penalties=penalties)
        assert tokens_of(sample(model, prompts, [0] * len(prompts), 10, sampling, 2048, share_prefixes)) == expected


def assert_frequencies(drawn, probabilities):
    counts = np.bincount(drawn, minlength=len(probabilities))
    expected = probabilities.numpy() / float(probabilities.sum()) * len(drawn)
    assert not counts[expected == 0].any()
    assert counts[expected >= 10].all()
    rare = expected < 5
    pooled = [np.append(one[~rare], [one[rare].sum()] * bool(expected[rare].sum())) for one in (counts, expected)]
    chi_squared = ((pooled[0] - pooled[1]) ** 2 / pooled[1]).sum()
    assert torch.special.gammaincc(*torch.tensor([len(pooled[0]) - 1, chi_squared]) / 2) > 1e-3  # its p-value


@pytest.mark.parametrize("temperature", [0.6, 1, 2])
def test_tokens_are_drawn_as_often_as_their_probabilities_say(temperature):
    logits, rows = 2 * torch.randn(2, 700, generator=torch.Generator().manual_seed(0)), range(400)
    sampling = Sampling(temperature)
    draws, sources = Draws(sampling, [sample_seed(0, 0, row) for row in rows]), torch.arange(400) % 2
    drawn = torch.stack([draws.next_tokens(logits, rows, sources) for _ in range(40)])
    for source, probabilities in enumerate((logits.double() / temperature).softmax(dim=-1)):
        assert_frequencies(drawn[:, source::2].flatten().numpy(), probabilities)


def test_whole_answers_are_drawn_as_often_as_the_model_says():
    model, prompt = make_model(initializer_range=0.3).eval(), tokens(0, 9)
    sampling = Sampling(temperature=0.4, stop_tokens=[])
    samples = sample(model, [prompt] * 2000, [sample_seed(1, 2, 3, number) for number in range(2000)], 2, sampling, 64)
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, token] for token in range(400)])).logits
    logs = (logits.double() / 0.4).log_softmax(dim=-1)
    joint = (logs[:1, -2].T + logs[:, -1]).exp()
    assert_frequencies([400 * one.tokens[0] + one.tokens[1] for one in samples], joint.flatten())
    for one in samples[:20]:
        first, second = one.tokens
        assert one.log_probability == pytest.approx(float(logs[0, -2, first] + logs[first, -1, second]), abs=1e-4)


@pytest.mark.parametrize("temperature", [0.3, 1.0])  # answers that part late, and at once
def test_answers_do_not_depend_on_batches_order_ranks_or_sharing(temperature, monkeypatch):
    model, prompts = with_adapter(make_model(initializer_range=0.2)), nested_prompts()
    rows, sampling = range(len(prompts)), Sampling(temperature, stop_tokens=STOPS[::2])
    seeds, limits = [sample_seed(7, 1, row) for row in rows], [40 - row for row in rows]
    plain = sample(model, prompts, seeds, limits, sampling, 2048, share_prefixes=False)
    expected = [Sample(one.tokens, one.stopped, pytest.approx(one.log_probability, abs=2e-3)) for one in plain]

    def answers(*calls, budget=2048):
        found = {}
        for call in calls:
            own = ([values[row] for row in call] for values in (prompts, seeds, limits))
            found.update(zip(call, sample(model, *own, sampling, budget), strict=True))
        return [found[row] for row in rows]

    assert len({tuple(one.tokens) for one in plain}) > 20
    assert {one.stopped for one in plain} == {True, False}
    assert answers(rows) == expected
    assert answers(rows[::-1], budget=1) == expected
    assert answers(rows[::3], rows[1::3], rows[2::3]) == expected
    assert answers(rows[1:], rows[:1]) == expected
    monkeypatch.setattr(shared, "_MAX_ROWS", {"cpu": 5})
    assert answers(rows) == expected


def test_every_part_of_an_answers_place_changes_its_seed():
    places = list(np.ndindex(3, 3, 3, 3, 3))
    assert len({sample_seed(*place) for place in places}) == len(places)
    assert sample_seed(1, 23, 4) != sample_seed(12, 3, 4)


@pytest.mark.parametrize(("budget", "most_rows"), [(2048, 128), (25, 128), (25, 8)])
def test_each_distinct_prefix_is_computed_once_and_finished_rows_not_at_all(budget, most_rows, monkeypatch):
    monkeypatch.setattr(shared, "_MAX_ROWS", {"cpu": most_rows})
    model, prompts = make_model(initializer_range=0.3), nested_prompts()[: 25 if most_rows > 8 else 13]
    sizes = count_passes(model)
    samples = sample(model, prompts, range(len(prompts)), 12, Sampling(0.3, stop_tokens=STOPS), budget)

    in_prompts = {tuple(ids[: end + 1]) for ids in prompts for end in range(len(ids))}
    answered = zip(map(tuple, prompts), tokens_of(samples), strict=True)
    in_answers = {(prompt, *ids[:end]) for prompt, ids in answered for end in range(1, len(ids))}
    assert len(in_answers) < sum(len(one.tokens) - 1 for one in samples) < 11 * len(prompts)
    assert sum(sizes) == len(in_prompts) + len(in_answers)
    assert max(sizes) <= max(budget, *map(len, prompts))


def cache_sizes(monkeypatch):
    sizes = []

    def measured(*arguments):
        cache = BatchCache(*arguments)
        sizes.append(sum(block.nbytes for level in (*cache._shared, cache._own) for block in level.blocks))
        return cache

    monkeypatch.setattr(shared, "BatchCache", measured)
    return sizes


def test_the_cache_holds_a_label_list_once_and_a_rows_prompt_once_for_its_answers(monkeypatch):
    model, sizes = make_model(max_position_embeddings=1024), cache_sizes(monkeypatch)
    prompts = [[*tokens(0, 550), 20 + row, *tokens(row, 19)] for row in range(4) for _ in range(8)]
    sample(model, prompts, range(32), 5, Sampling(stop_tokens=[]), 2048)
    token_bytes = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, size, float32
    assert sizes == [(550 + 4 * 20 + 32 * 4) * token_bytes]


def test_a_batchs_cache_fits_in_the_free_memory(monkeypatch):
    model, sizes = make_model(num_hidden_layers=12, num_key_value_heads=4), cache_sizes(monkeypatch)
    prompts = [[row] * 30 for row in range(12)]
    expected = sample(model, prompts, range(12), 3, GREEDY, 2048)
    free, weights = sizes.pop(), sum(parameter.nbytes for parameter in model.parameters())
    monkeypatch.setattr(inference, "memory_bytes", lambda device: weights + free)
    assert sample(model, prompts, range(12), 3, GREEDY, 2048) == expected
    assert free / 5 < max(sizes) < free * 0.6


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_a_model_in_training_is_left_as_it_was(share_prefixes):
    model, prompts = with_adapter(make_model(attention_dropout=0.5), lora_dropout=0.5), nested_prompts()[:6]
    expected = stock_answers(model.eval(), prompts, 36)
    model.train().activation_checkpointing_enable()
    model.get_base_model().model.layers[0].eval()

    def state():
        modules = [(module.training, vars(module).get("forward")) for module in model.modules()]
        weights = [values.numpy().tobytes() for values in (*model.state_dict().values(), torch.get_rng_state())]
        return modules, weights, np.random.get_state()[1].tobytes(), model.config._attn_implementation

    before, beats = state(), []
    samples = sample(model, prompts, range(6), 36, GREEDY, 2048, share_prefixes, lambda: beats.append(1))
    sample(model, prompts, range(6), 3, Sampling(), 2048, share_prefixes)
    assert tokens_of(samples) == expected
    assert state() == before
    assert len(beats) == max(map(len, expected)) > 8


@pytest.mark.skipif(not packed_weights.has_onednn(), reason="needs oneDNN")
def test_only_long_answers_are_decoded_on_packed_weights(monkeypatch):
    model, calls, product = with_adapter(make_model("qwen2")), Counter(), packed_weights._product
    monkeypatch.setattr(packed_weights, "_product", lambda *arguments: calls.update([limit]) or product(*arguments))
    for limit in (16, 40):
        answer = sample(model, [tokens(0, 9)], [0], limit, Sampling(0, stop_tokens=[]), 2048)[0]
    assert calls == {40: 32 * (2 * 7 + 1)}
    assert answer.tokens == model.generate(torch.tensor([tokens(0, 9)]), max_new_tokens=40)[0, 9:].tolist()


@pytest.mark.parametrize("quantised", [False, True])
def test_a_16_bit_or_quantised_model_shares_and_gives_its_own_probabilities(quantised, tmp_path):
    model, prompts = make_model().bfloat16(), nested_prompts()
    if quantised:
        import_bitsandbytes()
        model.save_pretrained(tmp_path)
        settings = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
        model = type(model).from_pretrained(tmp_path, dtype=torch.float32, **settings)
        keep_trainable_layout(model)
    model = with_adapter(model).train()
    samples = sample(model, prompts, range(len(prompts)), 4, Sampling(stop_tokens=[]), 2048)
    assert decoder_of(model.get_base_model())
    for prompt, one in list(zip(prompts, samples, strict=True))[::5]:
        logs = model(input_ids=torch.tensor([prompt + one.tokens])).logits[0, -5:-1].float().log_softmax(dim=-1)
        assert one.log_probability == pytest.approx(logs[range(4), one.tokens].sum().item(), abs=0.15)


def test_under_mixed_precision_a_float32_model_shares_and_casts_its_weights_once():
    model, cast = make_model(), Counter()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as accelerate does

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            cast[limit] += operation is torch.ops.aten._to_copy.default and args[0].shape == model.lm_head.weight.shape
            return operation(*args, **kwargs or {})

    for limit in (1, 5):
        with Casts():
            answer = sample(model, [tokens(0, 9)], [0], limit, Sampling(0, stop_tokens=[]), 64)[0]
    assert decoder_of(model)
    assert cast[5] == 1
    assert answer.tokens == model.generate(torch.tensor([tokens(0, 9)]), max_new_tokens=5)[0, 9:].tolist()
    model(torch.tensor([tokens(0, 9)])).logits.sum().backward()
    assert model.lm_head.weight.grad is not None


def test_no_prompts_and_no_room_give_empty_answers():
    model = make_model()
    assert sample(model, [], [], 5, Sampling(), 64) == []
    first, second = sample(model, [[5], [6]], [0, 1], [0, 1], Sampling(stop_tokens=[]), 64)
    assert (first, len(second.tokens)) == (Sample([], stopped=False), 1)
