import numpy as np
import pytest
import torch

from support.tiny import make_model, make_tokenizer
from tuneyard.evaluation.generation import generate


@pytest.mark.parametrize("share_prefix", [True, False])
@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 8})],
    ids=lambda value: str(value),
)
def test_a_batch_answers_as_single_rows_do(family, config, share_prefix):
    tokenizer = make_tokenizer()
    model = make_model(family, len(tokenizer), **config).eval()
    stops = list(range(0, len(tokenizer), 12))
    model.generation_config.update(eos_token_id=stops, pad_token_id=stops[0], repetition_penalty=1.3)
    random = np.random.default_rng(0)
    prefix = random.integers(0, 300, 30).tolist()
    prompts = [prefix + random.integers(0, 300, length).tolist() for length in (1, 9, 4, 17, 2, 9, 30, 5)]

    answers = generate(model, tokenizer, prompts, 10, budget=30, share_prefix=share_prefix)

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
