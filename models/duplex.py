"""A causal language model that listens and speaks at once, in frames of 80 ms."""

import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
import torch
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, normalize, pad
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.audio_utils import mel_filter_bank
from transformers.configuration_utils import SubConfigSpec
from transformers.utils import ModelOutput, cached_file, find_adapter_config_file

from ..data.audio import FRAME_SAMPLES, SAMPLE_RATE
from .dora import gains_held
from .vocabulary import grow_embeddings

IGNORED = -100
SILENCE = 0
# An adapter's folder holds the model's config under this name: with a config.json it would pass for a whole model.
ADAPTED_CONFIG = "duplex_config.json"
SPEECH_MODULES = ["frame_encoder", "frame_heads"]

_WINDOW, _HOP, _MELS = 480, 240, 40
_FEATURES = _MELS * ((FRAME_SAMPLES - _WINDOW) // _HOP + 1)
_LOGITS_AT_ONCE = 2**25
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")
_QUANTISATION = ("is_loaded_in_4bit", "is_loaded_in_8bit", "is_quantized", "quantization_method", "hf_quantizer")


class DuplexConfig(PreTrainedConfig):
    model_type = "tuneyard_duplex"
    sub_configs_defaults = {"text_config": SubConfigSpec(config_class=AutoConfig, model_type="llama")}  # noqa: RUF012

    text_config: dict | PreTrainedConfig | None = None
    codebooks: int = 8
    codebook_size: int = 2048
    voice_size: int = 512
    audio_context: int = 4  # the frames of audio that one position's encoding covers
    audio_hidden_size: int = 256
    text_pad_id: int = 0  # [PAD], the text of a frame without a word
    loss_weights: list[float] | None = None  # the user's text, the machine's, then each codebook; default 1 each
    tie_word_embeddings: bool = False

    def get_text_config(self, *arguments: Any, **options: Any) -> Any:
        """The language model may have a vision tower, and so a text config of its own."""
        return self.text_config.get_text_config(*arguments, **options)  # type: ignore[union-attr]


@dataclass
class DuplexOutput(ModelOutput):
    """With labels, the first four; without, the rest. The heads are the user's text, the machine's, each codebook."""

    loss: Tensor | None = None
    head_losses: Tensor | None = None  # (heads,): means over the batch's frames, before weighting
    frame_losses: Tensor | None = None  # (rows, heads, frames); 0 where there is no label
    predictions: Tensor | None = None  # (rows, heads, frames)
    listener_logits: Tensor | None = None  # (rows, frames, vocabulary)
    speaker_logits: Tensor | None = None
    codec_logits: Tensor | None = None  # (rows, frames, codebooks, codebook_size)
    cache: Any = None


@dataclass
class Conversation:
    """What a model made of some audio. All three are aligned with its frames, and the codes no longer lag."""

    listener_texts: Tensor  # (rows, frames)
    speaker_texts: Tensor
    codes: Tensor  # (rows, codebooks, frames)


def head_labels(speaker_codec_labels: Tensor, speaker_texts: Tensor, listener_texts: Tensor) -> Tensor:
    """(rows, heads, frames). A text's label is its next input, so a row's last frame has none."""
    padding = speaker_codec_labels[:, :1] == IGNORED
    texts = torch.stack([listener_texts, speaker_texts], dim=1).masked_fill(padding, IGNORED)
    return torch.cat([pad(texts[..., 1:], (0, 1), value=IGNORED), speaker_codec_labels], dim=1)


@lru_cache
def _mel_filters() -> np.ndarray:
    filters = mel_filter_bank(_WINDOW // 2 + 1, _MELS, 0, 8000, SAMPLE_RATE, mel_scale="slaney")
    return filters.astype(np.float32)


def _log_mel(frames: Tensor) -> Tensor:
    """(…, FRAME_SAMPLES) to (…, _FEATURES), from each frame's own samples. Silence gives zeros."""
    with torch.autocast(frames.device.type, enabled=False):
        windows = frames.float().unfold(-1, _WINDOW, _HOP) * torch.hann_window(_WINDOW, device=frames.device)
        power = torch.view_as_real(torch.fft.rfft(windows)).square()
        mels = (power[..., 0] + power[..., 1]) @ torch.from_numpy(_mel_filters()).to(frames.device)
        return (torch.log1p(10 * mels) / 5).flatten(-2)


class FrameEncoder(nn.Module):
    """All that a frame adds to the embedding of the machine's text."""

    def __init__(self, config: DuplexConfig, width: int) -> None:
        super().__init__()
        self.context, self.codebook_size = config.audio_context, config.codebook_size
        self.audio_in = nn.Linear(_FEATURES, config.audio_hidden_size)
        self.audio_mix = nn.Linear(config.audio_context * config.audio_hidden_size, config.audio_hidden_size)
        self.audio_out = nn.Linear(config.audio_hidden_size, width)
        # Both texts use one embedding table. Without this, their sum would not tell who said what.
        self.listener = nn.Linear(width, width, bias=False)
        self.codes = nn.Embedding(config.codebooks * config.codebook_size, width)
        self.voice = nn.Linear(config.voice_size, width, bias=False)

    def forward(self, audio: Tensor, codes: Tensor, voices: Tensor, listener: Tensor) -> Tensor:
        dtype, offsets = self.codes.weight.dtype, torch.arange(codes.shape[1], device=codes.device) * self.codebook_size
        return (
            self._hear(audio, codes.shape[-1], dtype)
            + self.listener(listener.to(dtype))
            + self.codes(codes + offsets[:, None]).sum(dim=1)
            + self.voice(normalize(voices.float(), dim=-1).to(dtype))[:, None]
        )

    def _hear(self, audio: Tensor, count: int, dtype: torch.dtype) -> Tensor:
        """Position t hears the frames before t. Frame t is muted when the machine speaks, and would give that away."""
        span = (count + self.context) * FRAME_SAMPLES
        audio = audio[:, -span:]
        frames = pad(audio, (span - audio.shape[1], 0)).unflatten(1, (-1, FRAME_SAMPLES))[:, :-1]
        heard = gelu(self.audio_in(_log_mel(frames).to(dtype)))
        return self.audio_out(gelu(self.audio_mix(heard.unfold(1, self.context, 1).flatten(-2))))


class FrameHeads(nn.Module):
    def __init__(self, config: DuplexConfig, width: int) -> None:
        super().__init__()
        self.codebooks = config.codebooks
        # Feeds the language model's head, which saves a second matrix of the vocabulary's size.
        self.listener = nn.Linear(width, width)
        self.codes = nn.Linear(width, config.codebooks * config.codebook_size)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.to(self.codes.weight.dtype)
        return self.listener(hidden), self.codes(hidden).unflatten(-1, (self.codebooks, -1))


class DuplexModel(PreTrainedModel):
    config_class = DuplexConfig
    main_input_name = "input_values"
    supports_gradient_checkpointing = True
    # Only given a table does PEFT look into the language model, and train a new token's row in a tied head too.
    _tied_weights_keys: ClassVar[dict[str, str]] = {}
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: DuplexConfig, language_model: Any = None) -> None:
        """`language_model` is a loaded causal LM to build on. Without one, it is made from `config.text_config`."""
        if language_model is not None:
            config.text_config = copy.deepcopy(language_model.config)
        config.tie_word_embeddings = getattr(config.text_config, "tie_word_embeddings", False)
        super().__init__(config)
        # A stand-in takes the initialisation, which could otherwise overwrite loaded weights.
        with torch.device(torch.get_default_device() if language_model is None else "meta"):
            self.language_model = AutoModelForCausalLM.from_config(config.text_config)
        width = self.language_model.get_input_embeddings().weight.shape[1]
        self.frame_encoder, self.frame_heads = FrameEncoder(config, width), FrameHeads(config, width)
        self.post_init()
        if language_model is not None:
            self._adopt(language_model)

    def _adopt(self, language_model: Any) -> None:
        self.language_model, self.config.text_config = language_model, language_model.config
        # PEFT looks at the outermost model for its base's name and for quantisation.
        self.name_or_path, language_model.config.name_or_path = language_model.name_or_path, ""
        for name in _QUANTISATION:
            if hasattr(language_model, name):
                setattr(self, name, getattr(language_model, name))
        for name in SPEECH_MODULES:
            getattr(self, name).to(language_model.device)

    @classmethod
    def from_pretrained(cls, name: Any, *arguments: Any, **options: Any) -> Self | PeftModel:
        """Takes a whole model, or a LoRA adapter, which comes back as a PeftModel on the base that it names."""
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
        if find_adapter_config_file(str(name), **hub) is None:
            return super().from_pretrained(name, *arguments, **options)
        adapter = PeftConfig.from_pretrained(name, **hub)
        base, options = adapter.base_model_name_or_path, options | {"revision": adapter.revision}
        config = cls.config_class.from_json_file(cached_file(name, ADAPTED_CONFIG, **hub))
        tokens = config.get_text_config().vocab_size
        stored = AutoConfig.from_pretrained(base, **{key: options[key] for key in _HUB_OPTIONS if key in options})
        # The config may hold overrides that the base's own lacks, but the base's embeddings are yet to grow.
        config.get_text_config().vocab_size = stored.get_text_config().vocab_size
        options.setdefault("dtype", config.text_config.dtype)
        if isinstance(stored, DuplexConfig):
            model = super().from_pretrained(base, config=config, **options)
        else:
            model = cls(config, AutoModelForCausalLM.from_pretrained(base, config=config.text_config, **options))
        grow_embeddings(model.language_model, tokens)
        return PeftModel.from_pretrained(model, name, **hub).eval()

    def get_input_embeddings(self) -> Any:
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return self.language_model.get_output_embeddings()

    def forward(
        self,
        input_values: Tensor,  # (rows, frames * 1920); with a cache, all the audio so far
        speaker_codecs: Tensor,  # (rows, codebooks, frames)
        speaker_embs: Tensor,  # (rows, voice_size)
        speaker_texts: Tensor,  # (rows, frames)
        listener_texts: Tensor,  # (rows, frames)
        speaker_codec_labels: Tensor | None = None,  # like speaker_codecs; -100 marks padding, which is on the right
        cache: Any = None,
        use_cache: bool = False,
    ) -> DuplexOutput:
        embed = self.get_input_embeddings()
        text = embed(speaker_texts)
        frames = text + self.frame_encoder(input_values, speaker_codecs, speaker_embs, embed(listener_texts))
        past = {"cache": cache} if use_cache else {}
        # No attention mask: padding comes after every frame that counts.
        output = self.language_model.base_model(inputs_embeds=frames.to(text.dtype), use_cache=use_cache, **past)
        if speaker_codec_labels is not None:
            return self._score(output[0], head_labels(speaker_codec_labels, speaker_texts, listener_texts))
        listener, speaker, codes = self._logits(output[0])
        return DuplexOutput(
            listener_logits=listener,
            speaker_logits=speaker,
            codec_logits=codes,
            cache=output.get("cache"),
        )

    @torch.no_grad()
    def converse(self, input_values: Tensor, speaker_embs: Tensor, mute_user: bool = True) -> Conversation:
        """Run frame by frame on the user's audio, (rows, samples), feeding back the likeliest outputs."""
        rows, frames = len(input_values), -(-input_values.shape[1] // FRAME_SAMPLES)
        audio = pad(input_values, (0, (frames + 1) * FRAME_SAMPLES - input_values.shape[1])).to(self.device)
        voices, past = speaker_embs.to(self.device), None
        texts = torch.full((2, rows, frames + 2), self.config.text_pad_id, device=self.device)
        codes = torch.full((rows, self.config.codebooks, frames + 2), SILENCE, device=self.device)
        with gains_held(self):
            for t in range(frames + 1):
                output = self(
                    input_values=audio[:, : (t + 1) * FRAME_SAMPLES],
                    speaker_codecs=codes[..., t : t + 1],
                    speaker_embs=voices,
                    speaker_texts=texts[1, :, t : t + 1],
                    listener_texts=texts[0, :, t : t + 1],
                    cache=past,
                    use_cache=True,
                )
                past = output.cache
                texts[0, :, t + 1] = output.listener_logits[:, 0].argmax(dim=-1)
                texts[1, :, t + 1] = output.speaker_logits[:, 0].argmax(dim=-1)
                codes[..., t + 1] = output.codec_logits[:, 0].argmax(dim=-1)
                if mute_user:
                    audio[:, t * FRAME_SAMPLES : (t + 1) * FRAME_SAMPLES] *= codes[:, :1, t + 1] == SILENCE
        spoken = torch.cat([codes[:, :1, 1:-1], codes[:, 1:, 2:]], dim=1)
        return Conversation(texts[0, :, 1:-1], texts[1, :, :-2], spoken * (spoken[:, :1] != SILENCE))

    def _logits(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        listener, codes = self.frame_heads(hidden)
        return self._text_logits(listener.to(hidden.dtype)), self._text_logits(hidden), codes.float()

    def _text_logits(self, hidden: Tensor) -> Tensor:
        """Cohere, Falcon-H1, Granite and Gemma 2 each change the head's product in their own forward."""
        config, logits = self.config.get_text_config(), self.get_output_embeddings()(hidden).float()
        ups = (getattr(config, name, None) for name in ("logit_scale", "lm_head_multiplier", "output_multiplier"))
        up = next(filter(None, ups), 1)
        down = (getattr(config, "logits_scaling", None) or 1) ** (-1 if config.model_type == "hyperclovax" else 1)
        if (scale := up / down) != 1:
            logits = logits * scale
        cap = getattr(config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    def _score(self, hidden: Tensor, labels: Tensor) -> DuplexOutput:
        """Logits are made a chunk at a time, and again for the backward pass: all at once they could fill a GPU."""
        config, labels = self.config, labels.transpose(1, 2)
        real = labels[..., -1] != IGNORED
        size = max(
            1, _LOGITS_AT_ONCE // (2 * config.get_text_config().vocab_size + config.codebooks * config.codebook_size)
        )
        chunks = list(zip(hidden[real].split(size), labels[real].split(size), strict=True))
        recompute = len(chunks) > 1 and torch.is_grad_enabled()
        scored = [
            checkpoint(self._score_frames, *chunk, use_reentrant=False) if recompute else self._score_frames(*chunk)
            for chunk in chunks
        ]
        losses, predictions = (torch.cat(parts) for parts in zip(*scored, strict=True))  # (real frames, heads)
        means = losses.mean(dim=0)
        return DuplexOutput(
            loss=(means * means.new_tensor(config.loss_weights or 1.0)).sum(),
            head_losses=means.detach(),
            frame_losses=losses.new_zeros(labels.shape).index_put((real,), losses.detach()).transpose(1, 2),
            predictions=torch.zeros_like(labels).index_put((real,), predictions).transpose(1, 2),
        )

    def _score_frames(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        listener, speaker, codes = self._logits(hidden)
        logits = [listener, speaker, *codes.unbind(dim=1)]
        losses = [cross_entropy(own, labels[:, head], reduction="none") for head, own in enumerate(logits)]
        return torch.stack(losses, dim=1), torch.stack([own.argmax(dim=-1) for own in logits], dim=1)


AutoConfig.register(DuplexConfig.model_type, DuplexConfig, exist_ok=True)
AutoModel.register(DuplexConfig, DuplexModel, exist_ok=True)
