import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from support.ranks import train_on_ranks
from support.speech import speech_recipe
from support.steps import prepare, relative_error
from support.tiny import make_model, save_model
from tuneyard.errors import Interrupted, UserError
from tuneyard.methods.loading import saved_model, starting_model
from tuneyard.methods.speech.scores import stream_scores
from tuneyard.methods.speech.streams import collate
from tuneyard.methods.speech.tokenizer import pad_id
from tuneyard.models.duplex import DuplexModel
from tuneyard.worker.export import export

SGD = ("train.optim=sgd", "train.learning_rate=0.1", "train.max_steps=2", "train.max_grad_norm=0")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A LoRA run and a full one, on a model whose head is tied to its embeddings."""
    folder = tmp_path_factory.mktemp("speech")
    base = save_model(folder / "tied", tie_word_embeddings=True)
    runs = {name: prepare(speech_recipe(folder, base, f"lora.enabled={name == 'lora'}")) for name in ("lora", "full")}
    for run in runs.values():
        run.train()
    return runs


def ours(run):
    model, tokenizer = saved_model(run.recipe, run.start.base, run.run.model)
    return model, collate(run.data.first_records(3), pad_id(tokenizer), True)


def loss(model, batch):
    with torch.no_grad():
        return float(model(**batch).loss)


def test_lora_trains_the_new_modules_whole_and_the_pad_row(trained):
    names = list(trained["lora"].weights())
    assert any("q_proj.lora_B" in name for name in names)
    assert any("trainable_tokens" in name for name in names)
    new = {name.removeprefix("base_model.model.") for name in names if ".frame_" in name}
    assert new == {name for name in trained["full"].weights() if name.startswith("frame_")}


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_training_lowers_the_loss_and_logs_each_head(trained, kind):
    before, after = trained[kind].evaluate()
    assert after.metrics["loss"] < before.metrics["loss"]
    assert set(trained[kind].recipe.info.metrics) <= set(after.metrics)
    assert (after.rows[0].prompt, after.rows[0].reference) == ("sky", "blue")
    first = next(csv.DictReader(trained[kind].run.metrics.read_text().splitlines()))
    heads = [float(first[f"{name}_loss"]) for name in ("user_text", "machine_text", "codebook_1", "codebook_2")]
    assert sum(heads) == pytest.approx(float(first["loss"]), rel=1e-3)


def test_saved_and_exported_models_reload_in_a_new_process(trained, tmp_path):
    lora = trained["lora"]
    export(lora.recipe, lora.start.base, lora.run.model, tmp_path / "merged")
    model, batch = ours(lora)
    torch.save(batch, tmp_path / "batch.pt")
    script = (
        "import sys, torch; from tuneyard.models.duplex import DuplexModel; batch = torch.load(sys.argv[1])\n"
        "print([DuplexModel.from_pretrained(folder)(**batch).loss.item() for folder in sys.argv[2:]])"
    )
    folders = [tmp_path / "batch.pt", lora.run.model, tmp_path / "merged", trained["full"].run.model]
    done = subprocess.run([sys.executable, "-c", script, *folders], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    expected = [loss(model, batch), loss(model, batch), loss(*ours(trained["full"]))]
    assert json.loads(done.stdout) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_stopped_run_ends_with_the_same_weights(trained, kind):
    again = prepare(trained[kind].recipe, fresh=True)
    with pytest.raises(Interrupted):
        again.train(stop_after=2)
    assert again.train().resumed_from_step == 2
    assert relative_error(again.weights(), trained[kind].weights()) == 0


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_trained_model_is_trained_further(trained, kind, tmp_path):
    earlier = trained[kind]
    start = [earlier.start.base.path, f"model.adapter={earlier.run.model}"] if kind == "lora" else [earlier.run.model]
    run = prepare(speech_recipe(tmp_path, *start))
    model, tokenizer = saved_model(earlier.recipe, earlier.start.base, earlier.run.model)
    batch = ours(earlier)[1]
    assert loss(starting_model(run.recipe, run.start, tokenizer), batch) == pytest.approx(loss(model, batch))
    run.train()
    assert loss(DuplexModel.from_pretrained(run.run.model), batch) == pytest.approx(loss(*ours(run)))
    assert loss(*ours(run)) < loss(model, batch)
    with pytest.raises(UserError, match="made with 16"):
        prepare(speech_recipe(tmp_path, *start, "data.codebook_size=32"))


def test_a_step_is_the_same_however_it_is_cut_and_on_two_processes(tmp_path, tiny_llama, warm_python):
    def update(*overrides, processes=1):
        recipe = speech_recipe(tmp_path, tiny_llama, *SGD, *overrides, f"compute.processes={processes}")
        run = prepare(recipe, fresh=True)
        run.train() if processes == 1 else train_on_ranks(warm_python, run)
        # LoRA's B starts at zero, so it holds nothing but the updates.
        return {name: values for name, values in run.weights().items() if "lora_B" in name or "bias" in name}

    whole = update()
    assert relative_error(update("compute.micro_batch_tokens=1", "compute.activation_checkpointing=true"), whole) < 1e-4
    assert relative_error(update("compute.micro_batch_tokens=30", processes=2), whole) < 1e-4


def test_qlora_trains_on_4_bit_layers_and_exports_whole_ones(tmp_path, tiny_llama):
    run = prepare(speech_recipe(tmp_path, tiny_llama, "model.quantization=4bit", "train.max_steps=1"))
    model = run.trainer().model
    layer = model.language_model.model.layers[0].self_attn.q_proj
    assert (type(layer).__name__, type(layer.base_layer).__name__) == ("Linear4bit", "Linear4bit")
    run.train()
    export(run.recipe, run.start.base, run.run.model, tmp_path / "merged")
    merged, batch = DuplexModel.from_pretrained(tmp_path / "merged"), ours(run)[1]
    assert {weights.dtype for weights in merged.parameters()} == {torch.float32}
    assert loss(DuplexModel.from_pretrained(run.run.model), batch) == pytest.approx(loss(merged, batch), rel=1e-4)


OWN_CLASSES = """
import torch
from transformers import LlamaForCausalLM
from tuneyard.models.duplex import DuplexModel

class Doubled(DuplexModel):
    def forward(self, **inputs):
        return super().forward(**inputs | {"input_values": 2 * inputs["input_values"]})

class TextOnly(LlamaForCausalLM):
    def forward(self, input_values, speaker_codecs, speaker_codec_labels, speaker_embs, speaker_texts, listener_texts):
        labels = speaker_texts.masked_fill(speaker_codec_labels[:, 0] < 0, -100)
        return {"loss": super().forward(speaker_texts, labels=labels).loss}
"""


@pytest.mark.parametrize(("name", "runs_free"), [("Doubled", True), ("TextOnly", False)])
def test_a_users_own_class_trains(tmp_path, tiny_llama, name, runs_free):
    (tmp_path / "own_speech.py").write_text(OWN_CLASSES)
    run = prepare(speech_recipe(tmp_path, tiny_llama, f"model.class={tmp_path}/own_speech.py:{name}"))
    run.train()
    before, after = run.evaluate()
    assert after.metrics["loss"] < before.metrics["loss"]
    assert ("turn_taking_accuracy" in after.metrics) == runs_free


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.class=transformers:LlamaConfig", "whose forward takes input_values"),
        ("model.config.hiden_size=8", "no setting hiden_size"),
        ("model.config.hidden_size=wide", "model.config"),
    ],
)
def test_a_model_that_cannot_be_built_is_a_users_mistake(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        prepare(speech_recipe(tmp_path, "from-scratch", override)).trainer()


def test_speech_and_silence_are_scored_apart():
    pad = 9
    labels = np.array([[pad, 1, -100, -100], [pad, pad, -100, -100], [0, 5, 6, -100]])
    predictions = np.array([[pad, pad, 0, 0], [pad, 2, 0, 0], [0, 5, 0, 0]])
    losses = np.array([[1.0, 2, 0, 0], [3, 5, 0, 0], [1, 2, 4, 0]])
    assert stream_scores(0, labels, losses, predictions, pad, [1, 0, 3]).values == {
        "loss": (3 + 3 * 7) / 3,
        **{"user_text_speech_loss": 2, "user_text_speech_accuracy": 0},
        **{"user_text_silence_loss": 1, "user_text_silence_accuracy": 1},
        **{"machine_text_silence_loss": 4, "machine_text_silence_accuracy": 0.5},
        **{"codes_speech_loss": 3, "codes_speech_accuracy": 0.5, "codes_silence_loss": 1, "codes_silence_accuracy": 1},
        **{"codebook_1_speech_loss": 3, "codebook_1_speech_accuracy": 0.5},
    }


def test_a_resized_model_reloads_and_runs_free_on_rows_that_fill_its_positions(tmp_path):
    config = "model.config={hidden_size: 32, max_position_embeddings: 12}"
    prepared = prepare(speech_recipe(tmp_path, "from-scratch", config, "train.max_steps=1"))
    prepared.train()
    assert prepared.data.summary.truncated
    assert 0 <= prepared.evaluate()[1].metrics["turn_taking_accuracy"] <= 1


@pytest.mark.parametrize("config", [{"family": "granite", "logits_scaling": 8}, {"family": "gemma2", "head_dim": 16}])
def test_the_machines_text_logits_are_the_language_models_own(config):
    text_model, ids = make_model(**config).eval(), torch.arange(9)[None]
    model = DuplexModel(DuplexModel.config_class(codebooks=1, codebook_size=4, voice_size=1), text_model).eval()
    for weights in model.frame_encoder.parameters():
        weights.data.zero_()
    output = model(torch.zeros(1, 9 * 1920), torch.zeros(1, 1, 9, dtype=torch.long), torch.ones(1, 1), ids, ids)
    torch.testing.assert_close(output.speaker_logits, text_model(ids).logits)
