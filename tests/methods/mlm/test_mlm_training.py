import csv
import json
import math
from collections import Counter

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, Trainer, TrainingArguments

from support.ranks import train_on_ranks
from support.steps import prepare, relative_error, weights_in
from tuneyard.errors import Interrupted, UserError
from tuneyard.methods.loading import starting_model
from tuneyard.methods.mlm.masking import Masker
from tuneyard.worker.export import export

SGD = ("train.optim=sgd", "train.learning_rate=0.5", "train.warmup_steps=0", "train.max_steps=2")


def logged(prepared, column):
    with prepared.run.metrics.open() as file:
        return [float(row[column]) for row in csv.DictReader(file) if row[column]]


def trained(recipe, **options):
    prepared = prepare(recipe, **options)
    prepared.train()
    return prepared


def change(weights, start):
    return {name: value - start[name] for name, value in weights.items()}


@pytest.mark.parametrize("packed", [False, True])
def test_a_step_equals_the_stock_trainers_however_it_is_cut(mlm_recipe, tiny_bert, tmp_path, packed):
    model = None if packed else tiny_bert
    # One step over all rows, so that their order cannot differ.
    settings = (*SGD, "train.max_steps=1", "train.batch_size=500")
    prepared = prepare(mlm_recipe(*settings, model=model))
    ours = prepared.trainer()
    assert ours.packs_rows == packed
    items = [item for record in ours.train_dataset for item in ours.batch_items(record, 0)]
    stock = starting_model(prepared.recipe, prepared.start, ours.processing_class)
    start = {name: value.clone() for name, value in stock.state_dict().items()}
    options = {"optim": "sgd", "learning_rate": 0.5, "max_steps": 1, "per_device_train_batch_size": 500}
    args = TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", remove_unused_columns=False, **options)
    rows = [item.payload for item in items]
    Trainer(stock, args, data_collator=ours.masked_forward.collate, train_dataset=rows).train()
    for compute in ("micro_batch_tokens=1", "micro_batch_tokens=300", "activation_checkpointing=true"):
        weights = trained(mlm_recipe(*settings, f"compute.{compute}", model=model), fresh=True).weights()
        expected = {name: stock.state_dict()[name] for name in weights}
        assert relative_error(change(weights, start), change(expected, start)) < 1e-4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_packed_rows_in_16_bits_follow_float32(mlm_recipe):
    half, full = (prepare(mlm_recipe(*SGD, "compute.processes=1", f"model.dtype={way}")) for way in ("auto", "float32"))
    assert "16" in half.train_in_subprocess().precision
    full.train_in_subprocess()
    assert logged(half, "grad_norm") == pytest.approx(logged(full, "grad_norm"), rel=0.05)


def test_two_processes_give_the_weights_of_one(mlm_recipe, warm_python):
    one = prepare(mlm_recipe(*SGD, "compute.activation_checkpointing=true"))
    start = one.trainer().model.state_dict()
    one.train()
    two = prepare(mlm_recipe(*SGD, "compute.processes=2"), fresh=True)
    assert "2 ×" in train_on_ranks(warm_python, two).hardware
    assert relative_error(change(two.weights(), start), change(one.weights(), start)) < 1e-4
    assert logged(two, "eval_masked_accuracy") == pytest.approx(logged(one, "eval_masked_accuracy"))


@pytest.mark.parametrize(
    "optimizer",
    [
        "{}",
        "{optim: ranger21, weight_decay: 0.1}",
        "{optim: ranger21, optim_args: {use_adabelief: true, warmdown_active: false}}",
        "{optim: ranger21, optim_args: {use_madgrad: true, num_warmup_iterations: 10}}",
    ],
)
def test_a_run_resumed_in_its_second_epoch_ends_the_same(mlm_recipe, optimizer):
    recipe = mlm_recipe(f"train={optimizer}", "train.batch_size=16", "train.max_steps=13", "model.config.dropout=0.1")
    whole, parts = trained(recipe), prepare(recipe, fresh=True)
    with pytest.raises(Interrupted):
        parts.train(stop_after=9)
    assert parts.train().resumed_from_step == 9
    assert relative_error(parts.weights(), whole.weights()) == 0
    assert logged(parts, "learning_rate") == logged(whole, "learning_rate")


def test_ranger21_follows_its_own_schedule_alone_and_prints_nothing(mlm_recipe, capsys):
    options = "{num_warmup_iterations: 4, warmdown_start_pct: 0.7, warmdown_min_lr: 0.002}"
    settings = ("train.optim=ranger21", "train.learning_rate=0.01", "train.max_steps=10", f"train.optim_args={options}")
    rates = logged(trained(mlm_recipe(*settings)), "learning_rate")
    assert rates == pytest.approx([0.0025, 0.005, 0.0075, 0.01, 0.01, 0.01, 0.008, 0.006, 0.004, 0.002])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("switches", [{}, {"use_adabelief": True}, {"use_madgrad": True}, {"use_warmup": False}])
def test_ranger21_steps_as_the_package_does(mlm_recipe, switches):
    from ranger21 import Ranger21

    from tuneyard.methods.mlm.ranger import ResumableRanger21, ranger_options

    recipe = mlm_recipe("train.optim=ranger21", "train.learning_rate=0.01", f"train.optim_args={json.dumps(switches)}")
    ours, theirs = (torch.arange(12.0).view(3, 4).cos().requires_grad_() for _ in range(2))
    optimizers = [
        ResumableRanger21([{"params": [ours], "weight_decay": 0}], **ranger_options(recipe, 12)),
        Ranger21([theirs], lr=0.01, num_epochs=3, num_batches_per_epoch=4, weight_decay=0, **switches),
    ]
    for _ in range(12):
        for weights, optimizer in zip((ours, theirs), optimizers, strict=True):
            weights.grad = weights.detach().square()
            optimizer.step()
    assert torch.equal(ours, theirs)


def test_ranger21_decays_every_weight():
    from tuneyard.methods.mlm.ranger import ResumableRanger21

    tensors = [torch.ones(2, 2, requires_grad=True) for _ in range(3)]
    for weights in tensors:
        weights.grad = torch.zeros(2, 2)
    options = {"num_epochs": 1, "num_batches_per_epoch": 100, "use_warmup": False, "normloss_active": False}
    ResumableRanger21([{"params": tensors, "weight_decay": 0.5}], lr=0.1, **options).step()
    torch.testing.assert_close(torch.stack(tensors), torch.full((3, 2, 2), 0.95))


@pytest.mark.parametrize(
    ("options", "message"),
    [("{use_madgard: true}", "use_madgrad"), ("{lr: 1}", "train.learning_rate"), ("{use_warmup: nope}", "true or")],
)
def test_a_wrong_ranger21_option_is_named(mlm_recipe, options, message):
    with pytest.raises(UserError, match=message):
        prepare(mlm_recipe("train.optim=ranger21", f"train.optim_args={options}")).trainer()


def test_early_stopping_saves_the_best_model_and_the_last(mlm_recipe):
    settings = (
        "train.learning_rate=0.3",
        "train.eval_steps=1",
        "train.early_stopping_patience=2",
        "train.max_steps=40",
    )
    prepared = prepare(mlm_recipe(*settings))
    training, losses = prepared.train(), logged(prepared, "eval_loss")
    assert training.stopped_early and training.steps == training.kept_step + 2 == losses.index(min(losses)) + 3
    for folder, step in (("model", training.kept_step), ("last_model", training.steps)):
        checkpoint = weights_in(prepared.run.checkpoints / f"checkpoint-{step}")
        assert relative_error(weights_in(prepared.run.folder / folder), checkpoint) == 0
    assert logged(prepared, "eval_perplexity") == pytest.approx([math.exp(loss) for loss in losses])
    assert training.computed_tokens == training.tokens


def test_validation_masks_are_fixed_and_training_masks_are_not(mlm_recipe):
    settings = ("train.optim=sgd", "train.learning_rate=1e-30", "train.batch_size=500", "train.eval_steps=1")
    prepared = trained(mlm_recipe(*settings, "train.num_train_epochs=3"))
    assert len(set(logged(prepared, "eval_loss"))) == 1
    assert len({round(loss, 4) for loss in logged(prepared, "loss")}) == 3
    before, after = prepared.evaluate()
    assert before.metrics == after.metrics
    assert [row.prompt for row in before.rows] == [row.prompt for row in after.rows]


def test_a_batch_without_a_masked_token_has_a_finite_loss(mlm_recipe):
    trainer = prepare(mlm_recipe()).trainer()
    batch = trainer.collate(trainer.batch_items(trainer.train_dataset[0], 0))
    batch["labels"].fill_(-100)
    assert trainer.compute_loss(trainer.model, batch) == 0


def test_the_scores_are_those_of_the_saved_model_in_stock_transformers(mlm_recipe, tiny_bert):
    prepared = trained(mlm_recipe("train.learning_rate=0.01", "evaluate.metrics=[exact_match]", model=tiny_bert))
    _, after = prepared.evaluate()
    model, tokenizer = (kind.from_pretrained(prepared.run.model) for kind in (AutoModelForMaskedLM, AutoTokenizer))
    ids = [tokenizer.encode(row.reference) for row in after.rows]
    commonest = Counter(token for row in ids for token in row[1:-1]).most_common(1)[0][0]
    sums = Counter()
    for row in map(Masker(tokenizer, prepared.recipe.masking).for_scoring, ids):
        inputs, labels = torch.tensor(row.inputs)[None], torch.tensor(row.labels)[None]
        output, count = model(inputs, labels=labels), int((labels >= 0).sum())
        sums.update(
            count=count, loss=output.loss.item() * count, commonest_token_accuracy=int((labels == commonest).sum())
        )
        sums.update(masked_accuracy=int((output.logits.argmax(-1) == labels).sum()))
    count = sums.pop("count")
    expected = {name: total / count for name, total in sums.items()}
    expected["exact_match"] = sum(row.answer == row.reference for row in after.rows) / len(after.rows)
    assert after.metrics == pytest.approx(expected | {"perplexity": math.exp(expected["loss"])}, rel=1e-5)


@pytest.mark.parametrize("quantization", ["none", "4bit"])
def test_an_adapter_trains_merges_and_trains_on(mlm_recipe, tiny_bert, tmp_path, quantization):
    settings = ("lora.enabled=true", "train.learning_rate=0.01", f"model.quantization={quantization}")
    settings += ("model.tokenizer.special_tokens=[<new>]",)
    first = trained(mlm_recipe(*settings, model=tiny_bert))
    before, after = first.evaluate()
    assert after.metrics["loss"] < before.metrics["loss"] - 0.2
    quantised = any(type(module).__name__ == "Linear4bit" for module in first.trainer().model.modules())
    assert quantised == (quantization == "4bit")

    second = trained(mlm_recipe(*settings, f"model.adapter={first.run.folder}", model=tiny_bert))
    start, end = second.evaluate()
    assert end.metrics["loss"] < start.metrics["loss"] == pytest.approx(after.metrics["loss"])

    export(first.recipe, first.start.base, first.run.model, tmp_path / "merged")
    merged = trained(mlm_recipe("train.max_steps=1", model={"name": str(tmp_path / "merged")})).evaluate()[0]
    assert merged.metrics["loss"] == pytest.approx(after.metrics["loss"], rel=0.03 if quantised else 1e-4)


@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_a_transformers_architecture_trains_from_scratch_up_to_its_longest_row(mlm_recipe, molecules, family):
    config = {"model_type": family, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 2, "max_position_embeddings": 24}
    prepared = trained(mlm_recipe("train.learning_rate=0.01", model={"name": "from-scratch", "config": config}))
    before, after = prepared.evaluate()
    assert prepared.data.summary.lengths["max"] == {"roberta": 23, "modernbert": 24}[family]
    assert after.metrics["loss"] < before.metrics["loss"]
    assert AutoModelForMaskedLM.from_pretrained(prepared.run.model).config.model_type == family
    assert AutoTokenizer.from_pretrained(prepared.run.model).tokenize("CCl") == ["C", "Cl"]


def test_an_earlier_run_of_our_encoder_is_continued(mlm_recipe):
    first = trained(mlm_recipe())
    second = trained(mlm_recipe("train.learning_rate=0.002", model={"name": str(first.run.folder)}))
    start, end = second.evaluate()
    assert end.metrics["loss"] < start.metrics["loss"] == first.evaluate()[1].metrics["loss"]


OWN_CODE = """
import json, os
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizer


class BagConfig(PreTrainedConfig):
    model_type = "bag"

    def __init__(self, width=8, **options):
        self.width = width
        super().__init__(**options)


class Bag(PreTrainedModel):
    config_class = BagConfig

    def __init__(self, config):
        super().__init__(config)
        self.tokens = torch.nn.Embedding(config.vocab_size, config.width)
        self.out = torch.nn.Linear(config.width, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, attention_mask, global_positions):
        assert (global_positions[:, 0] == 0).all()
        return (self.out(self.tokens(input_ids)),)


class Letters(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "letters.json"}

    def __init__(self, texts=None, vocab_file=None, **options):
        special = {"unk_token": "?", "cls_token": "<", "sep_token": ">", "mask_token": "_", "pad_token": "~"}
        self.letters = json.load(open(vocab_file)) if vocab_file else [*special.values(), *sorted(set("".join(texts)))]
        super().__init__(**({"special_tokens_pattern": "cls_sep"} | special | options))

    vocab_size = property(lambda self: len(self.letters))

    def get_vocab(self):
        return {letter: index for index, letter in enumerate(self.letters)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return self.get_vocab().get(token, 0)

    def _convert_id_to_token(self, index):
        return self.letters[index]

    def save_vocabulary(self, folder, filename_prefix=None):
        with open(os.path.join(folder, "letters.json"), "w") as file:
            json.dump(self.letters, file)
        return (file.name,)
"""


def test_a_users_own_model_class_and_tokenizer_train(mlm_recipe, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_CODE)
    model = {"name": "from-scratch", "class": "mine:Bag", "tokenizer": "mine:Letters", "config": {"width": 12}}
    prepared = trained(mlm_recipe("train.learning_rate=0.1", model=model))
    before, after = prepared.evaluate()
    assert after.metrics["loss"] < before.metrics["loss"] - 0.2
    assert prepared.weights()["tokens.weight"].shape[1] == 12
    assert "l" in json.loads((prepared.run.model / "letters.json").read_text())
    with pytest.raises(UserError, match="cannot recompute"):
        prepare(mlm_recipe("compute.activation_checkpointing=true", model=model)).trainer()
