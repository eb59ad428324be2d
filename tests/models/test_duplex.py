import pytest
import torch
from torch.nn.functional import cross_entropy, pad
from transformers import AutoModel, AutoModelForCausalLM

from support.steps import relative_error
from support.tiny import make_model
from tuneyard.models import duplex
from tuneyard.models.duplex import DuplexConfig, DuplexModel

FRAME = 1920
LOGITS = ("listener_logits", "speaker_logits", "codec_logits")
SIZES = {"codebooks": 3, "codebook_size": 5, "voice_size": 4, "audio_hidden_size": 16}


def build(family="llama", **options):
    return DuplexModel(DuplexConfig(**SIZES), make_model(family, 30, **options)).eval()


def inputs(frames, rows=1, seed=0):
    torch.manual_seed(seed)
    return {
        "input_values": 0.1 * torch.randn(rows, frames * FRAME),
        "speaker_codecs": torch.randint(5, (rows, 3, frames)),
        "speaker_embs": torch.randn(rows, 4),
        "speaker_texts": torch.randint(30, (rows, frames)),
        "listener_texts": torch.randint(30, (rows, frames)),
    }


def logits(model, batch):
    with torch.no_grad():
        output = model(**batch)
    return torch.cat([output[name].flatten(2) for name in LOGITS], dim=-1)


def gradients(model, batch):
    model.zero_grad()
    model(**batch).loss.backward()
    return {name: weights.grad.clone() for name, weights in model.named_parameters()}


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4})])
def test_frame_by_frame_logits_equal_the_teacher_forced_ones(family, options):
    model, batch, past = build(family, **options), inputs(9, rows=2), None
    whole = model(**batch)
    for t in range(9):
        now = {name: batch[name][..., t : t + 1] for name in ("speaker_codecs", "speaker_texts", "listener_texts")}
        now["input_values"] = batch["input_values"][:, : (t + 1) * FRAME]
        step = model(**(batch | now), cache=past, use_cache=True)
        past = step.cache
        for name in LOGITS:
            torch.testing.assert_close(step[name][:, 0], whole[name][:, t], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stream", ["speaker_codecs", "speaker_texts", "listener_texts"])
def test_changing_a_frame_changes_its_own_prediction_and_no_earlier_one(stream):
    model, batch = build(), inputs(8)
    before = logits(model, batch)
    batch[stream][..., 4] = (batch[stream][..., 4] + 1) % 5
    after = logits(model, batch)
    assert torch.equal(after[:, :4], before[:, :4])
    assert not torch.allclose(after[:, 4], before[:, 4])


def test_a_muted_audio_frame_cannot_give_away_that_the_machine_speaks_in_it():
    model, batch = build(), inputs(8)
    before = logits(model, batch)
    batch["input_values"][:, 4 * FRAME : 5 * FRAME] = 0
    after = logits(model, batch)
    assert torch.equal(after[:, :5], before[:, :5])
    assert not torch.allclose(after[:, 5], before[:, 5])


def test_the_voice_and_who_said_a_word_both_matter():
    model, batch = build(), inputs(4)
    swapped = {"speaker_texts": batch["listener_texts"], "listener_texts": batch["speaker_texts"]}
    for change in (swapped, {"speaker_embs": -batch["speaker_embs"]}):
        assert not torch.allclose(logits(model, batch | change), logits(model, batch), atol=1e-3)


def test_the_loss_is_the_weighted_sum_of_each_heads_cross_entropy():
    model, batch, labels = build(), inputs(6), torch.randint(5, (1, 3, 6))
    model.config.loss_weights = [0.5, 2.0, 1.0, 0.0, 3.0]
    free = model(**batch)
    expected = [
        cross_entropy(free.listener_logits[0, :-1], batch["listener_texts"][0, 1:], reduction="sum") / 6,
        cross_entropy(free.speaker_logits[0, :-1], batch["speaker_texts"][0, 1:], reduction="sum") / 6,
        *(cross_entropy(free.codec_logits[0, :, book], labels[0, book]) for book in range(3)),
    ]
    output = model(**batch, speaker_codec_labels=labels)
    torch.testing.assert_close(output.head_losses, torch.stack(expected))
    torch.testing.assert_close(output.loss, 0.5 * expected[0] + 2 * expected[1] + expected[2] + 3 * expected[4])


def test_a_padded_batch_equals_its_single_rows():
    model = build()
    long, short = (inputs(n, seed=n) | {"speaker_codec_labels": torch.randint(5, (1, 3, n))} for n in (9, 4))
    batch = {
        name: torch.cat([values, pad(short[name], (0, values.shape[-1] - short[name].shape[-1]), value=fill)])
        for name, values in long.items()
        for fill in [-100 if name == "speaker_codec_labels" else 1]
    }
    together, alone = model(**batch), model(**short)
    torch.testing.assert_close(together.frame_losses[1:, :, :4], alone.frame_losses)
    assert not together.frame_losses[1, :, 4:].any()
    first, second = gradients(model, long), gradients(model, short)
    expected = {name: (9 * first[name] + 4 * second[name]) / 13 for name in first}
    assert relative_error(gradients(model, batch), expected) < 1e-5


def test_chunked_heads_and_activation_checkpointing_leave_the_gradient_alone(monkeypatch):
    model, batch = build().train(), inputs(9, rows=2) | {"speaker_codec_labels": torch.randint(5, (2, 3, 9))}
    expected, calls = gradients(model, batch), []
    monkeypatch.setattr(duplex, "_LOGITS_AT_ONCE", 300)
    model.activation_checkpointing_enable()
    model.language_model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    assert relative_error(gradients(model, batch), expected) < 1e-5
    assert len(calls) == 2


def test_running_free_feeds_back_its_own_outputs_and_undoes_the_delay():
    model, batch, fed = build(), inputs(12), []
    model.register_forward_pre_hook(lambda _, args, options: fed.append(options), with_kwargs=True)
    heard = model.converse(batch["input_values"], batch["speaker_embs"])
    names = ("speaker_codecs", "speaker_texts", "listener_texts")
    replay = fed[-1] | {name: torch.cat([step[name] for step in fed], dim=-1) for name in names}
    output = model(**(replay | {"cache": None, "use_cache": False}))
    best = output.codec_logits[0].argmax(dim=-1).T
    speaks = best[0, :12] != 0
    assert speaks.any()
    assert torch.equal(replay["speaker_codecs"][0, :, 1:], best[:, :-1])
    assert torch.equal(heard.codes[0], torch.cat([best[:1, :12], best[1:, 1:]]) * speaks)
    assert torch.equal(heard.listener_texts, output.listener_logits.argmax(dim=-1)[:, :12])
    assert torch.equal(heard.speaker_texts[:, 1:], output.speaker_logits.argmax(dim=-1)[:, :11])
    assert torch.equal(replay["input_values"].view(13, FRAME)[:12].any(dim=1), ~speaks)
    assert batch["input_values"].all()


@pytest.mark.parametrize("tied", [False, True])
def test_it_keeps_its_language_models_weights_and_reloads(tmp_path, tied):
    original = make_model("llama", 30, tie_word_embeddings=tied)
    original.save_pretrained(tmp_path / "text")
    model = DuplexModel(DuplexConfig(**SIZES), AutoModelForCausalLM.from_pretrained(tmp_path / "text")).eval()
    assert relative_error(model.language_model.state_dict(), original.state_dict()) == 0
    model.save_pretrained(tmp_path / "speech")
    assert str(tmp_path) not in (tmp_path / "speech" / "config.json").read_text()
    for loader in (DuplexModel, AutoModel):
        loaded = loader.from_pretrained(tmp_path / "speech")
        assert torch.equal(logits(loaded, inputs(5)), logits(model, inputs(5)))
        assert (loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight) == tied
