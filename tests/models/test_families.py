"""Each family, at a tiny size, through SFT, DPO, a resume and the export, against stock transformers and PEFT."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoTokenizer
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from support.families import FAMILIES, IMAGE_FAMILIES, family_recipe, save_family, stock_class
from support.steps import prepare, relative_error
from tuneyard.errors import Interrupted
from tuneyard.methods.chat.encoding import sequences_of
from tuneyard.worker.export import export

RATE, STEPS, BETA = 0.2, 2, 0.1
PLAIN_SGD = (
    *("train.optim=sgd", f"train.learning_rate={RATE}", f"train.max_steps={STEPS}", "train.max_grad_norm=0"),
    *("train.lr_scheduler_type=constant", "train.warmup_steps=0", "train.weight_decay=0"),
    "compute.micro_batch_tokens=8192",  # one micro-batch, since experts are balanced over each
)
IDS = torch.randint(10, 200, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def base(family, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("models") / family, family)


def log_probabilities(model, sequences):
    """Of each row's answer, from the full logits of a padded batch, and the experts' balancing loss."""
    config = model.config.get_text_config()
    if len(sequences) > 1 and "longrope" in str(config.rope_parameters):
        # In a padded batch, a long row would change the rotary frequencies of a short one.
        return torch.cat([log_probabilities(model, [one])[0] for one in sequences]), 0
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(one.ids) for one in sequences], batch_first=True)
    mask = (torch.arange(ids.shape[1]) < torch.tensor([len(one.ids) for one in sequences])[:, None]).long()
    weight = getattr(config, "router_aux_loss_coef", 0)
    output = model(input_ids=ids, attention_mask=mask, **({"output_router_logits": True} if weight else {}))
    picked = output.logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    sums = [sum(picked[row, a - 1 : b - 1].sum() for a, b in one.spans) for row, one in enumerate(sequences)]
    routed = output.router_logits if weight else None
    balancing = routed and load_balancing_loss_func(routed, routed[0].shape[-1], config.num_experts_per_tok, mask)
    return torch.stack(sums), weight * (balancing or 0)


def sft_loss(model, sequences):
    sums, balancing = log_probabilities(model, sequences)
    return -sums.sum() / sum(one.trained_tokens for one in sequences) + balancing


def dpo_loss(model, sequences):
    with torch.no_grad(), model.disable_adapter():
        reference, _ = log_probabilities(model, sequences)
    sums, balancing = log_probabilities(model, sequences)
    gains = (sums - reference).view(-1, 2)
    return -torch.nn.functional.logsigmoid(BETA * (gains[:, 0] - gains[:, 1])).mean() + balancing


def plain_loop(model, loss, prepared):
    """How far each weight moves. Every step holds all the rows."""
    sequences = [one for record in prepared.data.split("train") for one in sequences_of(record)]
    start = {name: weights.detach().clone() for name, weights in model.named_parameters() if weights.requires_grad}
    optimizer = torch.optim.SGD([model.get_parameter(name) for name in start], lr=RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(model.train(), sequences).backward()
        optimizer.step()
    return start, moves(model, start)


def moves(model, start):
    return {name: model.get_parameter(name).detach() - weights for name, weights in start.items()}


def with_a_stop(prepared):
    with pytest.raises(Interrupted):
        prepared.train(stop_after=1)
    assert prepared.train().resumed_from_step == 1
    return prepared


def check_adapter(family, prepared, loss):
    """Returns the trained adapter as stock PEFT loads it."""
    config = LoraConfig.from_pretrained(prepared.run.model)
    config.inference_mode, stock = False, stock_class(family).from_pretrained(prepared.start.base.path)
    torch.manual_seed(prepared.recipe.seed)
    stock = get_peft_model(stock, config)
    start, expected = plain_loop(stock, loss, prepared)
    assert len(start) == len(prepared.weights())
    assert [name for name, move in expected.items() if not move.any()] == []
    ours = PeftModel.from_pretrained(stock_class(family).from_pretrained(prepared.start.base.path), prepared.run.model)
    assert relative_error(moves(ours, start), expected) < 2e-4
    return ours


def documented(family):
    """The family's row of the table in docs/families.md, by column."""
    lines = (Path(__file__).parents[2] / "docs" / "families.md").read_text(encoding="utf-8").splitlines()
    header, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| "))
    (row,) = (row for row in rows if f"`{family}`" in row[1])
    return dict(zip(header, row, strict=True))


def test_lora_sft_its_scores_and_its_export_are_those_of_stock_transformers(family, base, tmp_path, caplog):
    scoring = (f"data.test={tmp_path}/rows.jsonl", "evaluate.max_new_tokens=3")
    prepared = prepare(family_recipe(tmp_path, base, "sft", *PLAIN_SGD, *scoring))
    with caplog.at_level("INFO", "tuneyard"):
        prepared.train()
    adapter = check_adapter(family, prepared, sft_loss)

    export(prepared.recipe, prepared.start.base, prepared.run.model, merged := tmp_path / "merged")
    assert AutoConfig.from_pretrained(merged).architectures == AutoConfig.from_pretrained(base).architectures
    model, report = stock_class(family).from_pretrained(merged, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.no_grad():
        torch.testing.assert_close(model(IDS).logits, adapter(input_ids=IDS).logits, atol=1e-4, rtol=1e-4)

    _, scores = prepared.evaluate()
    tokenizer = AutoTokenizer.from_pretrained(merged)
    for record, row in zip(prepared.data.split("test"), scores.rows, strict=True):
        (sequence,) = sequences_of(record)
        with torch.no_grad():
            loss = -log_probabilities(model, [sequence])[0] / sequence.trained_tokens
        assert row.values["loss"] == pytest.approx(loss.item(), rel=1e-4)
        prompt = torch.tensor([sequence.ids[: sequence.spans[0][0]]])
        answer = tokenizer.decode(model.generate(prompt, max_new_tokens=3)[0, prompt.shape[1] :])
        assert row.answer.strip() == answer.partition("<|im_end|>")[0].strip()

    (said,) = (line for line in caplog.messages if line.startswith("Prefix sharing is"))
    sharing = "no" if "is off" in said else "within the window" if "window" in said else "yes"
    found = {"prefix sharing": sharing, "images": "yes" if family in IMAGE_FAMILIES else "no"}
    for column, cell in found.items():
        assert documented(family)[column] == cell, f'In docs/families.md, set {family}, {column} to "{cell}". {said}'


def test_lora_dpo_with_a_resume_equals_a_plain_loop(family, base, tmp_path):
    check_adapter(family, with_a_stop(prepare(family_recipe(tmp_path, base, "dpo", *PLAIN_SGD))), dpo_loss)


def test_full_sft_equals_a_plain_loop_and_resumes_to_the_same_bits(family, base, tmp_path):
    recipe = family_recipe(tmp_path, base, "sft", *PLAIN_SGD, "lora.enabled=false")
    whole = prepare(recipe)
    training = whole.train()
    stock = stock_class(family).from_pretrained(base)
    start, expected = plain_loop(stock, sft_loss, whole)
    assert relative_error(moves(stock_class(family).from_pretrained(whole.run.model), start), expected) < 2e-4
    # DDP refuses a trainable weight that gets no gradient.
    assert training.trainable_parameters == sum(one.numel() for one in stock.parameters() if one.grad is not None)
    assert relative_error(with_a_stop(prepare(recipe, fresh=True)).weights(), whole.weights()) == 0
