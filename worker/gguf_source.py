"""The step that readies a model for a GGUF converter, and notes what the converted file must reproduce."""

import gc
import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..data.chat.arguments import on_training_day
from ..data.chat.messages import Message
from ..data.chat.rendering import Dialogue, Renderer
from ..data.chat.template import ChatTemplate
from ..data.chat.tokens import token_ids
from ..errors import BadRow, UserError
from ..evaluation.answers import question_of
from ..methods import encoding
from ..methods.loading import base_model, saved_model
from ..models.devices import join_processes
from ..models.generation import new_token_limit
from ..models.modelfile import find_layout, modelfile
from ..recipes import GRPORecipe
from ..store.exports import Expected, NextToken, Prompt
from ..store.portable import make_portable, tokenizer_config
from ..store.records import Progress, Scores
from ..store.samples import SampleRow, read_sample
from .evaluate import score_model
from .export import export
from .jobs import Channel, GGUFSourceJob

# What tokenizers split in different ways: digits, punctuation, white space, contractions and other scripts.
_QUESTION = 'Order 12345 isn\'t here!  Is it {"late": true}, or lost?\n\n\tIt cost 1,299.50 € in Köln (東京).'
_PROBES: list[list[Message]] = [
    [{"role": "user", "content": _QUESTION}],
    [
        {"role": "user", "content": "Hello there, how are you?"},
        {"role": "assistant", "content": "I am well, thank you. What can I do for you today?"},
        {"role": "user", "content": _QUESTION},
    ],
]
_PROBED_TOKENS, _LIKELIEST = 192, 5
_OLLAMAS_CONTEXT = 4096


def run(job: GGUFSourceJob, channel: Channel) -> None:
    recipe = job.recipe
    rows = read_sample(job.data, recipe.evaluate.max_rows) if job.data else []
    answers = _answer(job, rows, channel) if rows and job.needs_answers else None
    gc.collect()
    export(recipe, job.start.base, job.model, job.out)
    gc.collect()
    tokenizer = encoding(recipe.method).load_processor(job.out, recipe)
    config = json.loads((job.out / "config.json").read_bytes())
    dtype = config.get("dtype") or "float32"
    as_saved: dict[str, Any] = {"quantization": "none", "config": {}, "attention": None, "fused_kernels": False}
    model = base_model(recipe, job.out, tokenizer, device=torch.device("cpu"), dtype=getattr(torch, dtype), **as_saved)

    template = _chat_template(tokenizer)
    prompts = _prompts(template, tokenizer, job, rows) if template else [_plain_prompt(tokenizer)]
    new_tokens = new_token_limit(_answer_lengths(job, tokenizer, rows), recipe.answer_limit)
    longest = max(len(prompt.ids) for prompt in prompts) + new_tokens
    # A file that adds BOS gives it to every prompt, also where the chat template writes none.
    adds_bos = bool(tokenizer_config(job.out).get("add_bos_token")) and prompts[0].ids[0] == tokenizer.bos_token_id
    expected = Expected(
        prompts=prompts,
        next_tokens=_next_tokens(model.eval(), prompts),
        dtype=dtype,
        answers=answers,
        max_new_tokens=new_tokens,
        context=longest,
        repetition_penalty=model.generation_config.repetition_penalty or 1.0,
        bos=tokenizer.bos_token if adds_bos else None,
        pre_tokenizer=_pre_tokenizer(tokenizer),
        system=job.defaults.system if template else None,
        modelfile=None,
    )
    ends = model.generation_config.eos_token_id
    stops = tokenizer.convert_ids_to_tokens([ends] if isinstance(ends, int) else ends or [])
    _add_modelfile(expected, tokenizer, stops, recipe.data.max_length or 0)
    _add_vocabulary(job, tokenizer)
    if template:
        _pin_template(job.out, tokenizer, template, prompts)
    expected.save_in(job.out.parent)


def _answer(job: GGUFSourceJob, rows: Sequence[SampleRow], channel: Channel) -> Scores:
    def progress(done: int, total: int) -> None:
        channel.progress(Progress(label="Scoring the unconverted model", done=done, total=total))

    join_processes()
    model, tokenizer = saved_model(job.recipe, job.start.base, job.model)
    return score_model(job.recipe, job.start, model, tokenizer, rows, progress=progress)


def _chat_template(tokenizer: Any) -> ChatTemplate | None:
    # A model that was trained on plain text alone may come with a template that we cannot use.
    with suppress(UserError):
        return ChatTemplate(tokenizer) if tokenizer.chat_template else None
    return None


def _plain_prompt(tokenizer: Any) -> Prompt:
    return Prompt(messages=None, text=_QUESTION, ids=tokenizer.encode(_QUESTION))


def _prompts(template: ChatTemplate, tokenizer: Any, job: GGUFSourceJob, rows: Sequence[SampleRow]) -> list[Prompt]:
    """Two probes, then the test rows."""

    def prompt(index: int | None, dialogue: Dialogue, turns: int) -> Prompt:
        asked = dialogue.having(*dialogue.messages[:turns])
        text = template.prompt(asked)[0]
        fields = {"messages": asked.messages, "tools": asked.tools, "arguments": asked.arguments}
        return Prompt(index=index, text=text, ids=token_ids(tokenizer, text), **fields)

    system = [{"role": "system", "content": job.defaults.system}] if job.defaults.system else []
    prompts = [prompt(None, Dialogue(system + turns, job.defaults.tools), len(system + turns)) for turns in _PROBES]
    # An engine calls no tools, so its answers could not be compared with ours.
    calls_tools = isinstance(job.recipe, GRPORecipe) and job.recipe.grpo.tools
    for index, row in enumerate(() if calls_tools else rows):
        if question := question_of(row.content):
            # Its answers decide whether the prompt has thinking on.
            messages = row.content.get("messages") or question + row.content.get("chosen", [])
            dialogue = template.dialogue(messages, row.content, row.content.get("rejected", ()))
            with suppress(BadRow):
                prompts.append(prompt(index, dialogue, len(dialogue.messages) - len(messages) + len(question)))
    limit = min(job.recipe.data.max_length or tokenizer.model_max_length, tokenizer.model_max_length)
    return [prompt for prompt in prompts if prompt.index is None or len(prompt.ids) < limit]


def _answer_lengths(job: GGUFSourceJob, tokenizer: Any, rows: Sequence[SampleRow]) -> list[int]:
    encoder = encoding(job.recipe.method).encoder(job.recipe, tokenizer)
    records = (encoder.encode(row.content).record for row in rows if question_of(row.content))
    return [spans[-1][1] - spans[-1][0] for record in records for spans in record["spans"]]


@torch.no_grad()
def _next_tokens(model: Any, prompts: Sequence[Prompt]) -> list[NextToken]:
    """At a few places in the first prompt and the last. Within a prompt a model is unsure, so faults show there."""
    found = []
    for ids in dict.fromkeys(tuple(prompt.ids[-_PROBED_TOKENS:]) for prompt in (prompts[0], prompts[-1])):
        logits = model(input_ids=torch.tensor([ids])).logits[0]  # (tokens, vocabulary)
        for length in (len(ids) * quarters // 4 or 1 for quarters in (1, 2, 3, 4)):
            values, tokens = logits[length - 1].float().log_softmax(-1).topk(_LIKELIEST)
            likeliest = dict(zip(tokens.tolist(), values.tolist(), strict=True))
            found.append(NextToken(ids=list(ids[:length]), log_probabilities=likeliest))
    return found


def _pre_tokenizer(tokenizer: Any) -> str | None:
    """Ollama's converter knows a pre-tokenizer by its regular expression, and these two are written without one."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    first_step = (json.loads(backend.to_str())["pre_tokenizer"] if backend else None) or {"type": None}
    steps = tuple(step["type"] for step in first_step.get("pretokenizers", [first_step]))
    names: dict[tuple[str, ...], str] = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
    return names.get(steps)


def _add_modelfile(expected: Expected, tokenizer: Any, stops: list[str], max_length: int) -> None:
    layout = None
    if expected.prompts[0].messages:
        renderer = Renderer(tokenizer)
        layout = find_layout(lambda messages: renderer.probe(Dialogue(messages), generation_prompt=True))
        for prompt in expected.prompts:
            messages = prompt.messages or []
            if prompt.tools:
                expected.why_no_modelfile = "Ollama's templates cannot write tools as the chat template does"
            elif expected.system and messages[0]["role"] != "system":
                expected.why_no_modelfile = "some test rows have no system turn, and Ollama would add the usual one"
            elif not layout or layout.render(messages) != prompt.text:
                dialogue = "a dialogue" if prompt.index is None else f"test row {prompt.index + 1}"
                expected.why_no_modelfile = f"no Ollama template was found that writes {dialogue} as training did"
            if expected.why_no_modelfile:
                return
    context = min(max(_OLLAMAS_CONTEXT, max_length, expected.context), tokenizer.model_max_length)
    parameters = {
        "temperature": 0,
        # Ollama's own default is 1.1, over the last 64 tokens.
        "repeat_penalty": expected.repetition_penalty,
        # Its manual offers -1 for this. That turns the penalty off, and newer versions refuse it.
        "repeat_last_n": context,
        "num_ctx": context,
    }
    layout = layout.without_bos(expected.bos) if layout and expected.bos else layout
    expected.modelfile = modelfile(layout, expected.system, stops, parameters)


def _add_vocabulary(job: GGUFSourceJob, tokenizer: Any) -> None:
    """Both converters read a SentencePiece vocabulary from files that transformers 5 no longer saves."""
    folders = (source.path for source in (job.start.tokenizer, job.start.base) if source.path)
    if pieces := next((file for folder in folders for file in folder.glob("tokenizer.model")), None):
        shutil.copyfile(pieces, job.out / pieces.name)
        (job.out / "added_tokens.json").write_text(json.dumps(tokenizer.get_added_vocab()))


def _pin_template(folder: Path, tokenizer: Any, template: ChatTemplate, prompts: Sequence[Prompt]) -> None:
    """llama-server gives every template today's date and `enable_thinking`. The file keeps what training had."""
    source = tokenizer.chat_template
    if not isinstance(source, str):
        return
    probe = Dialogue(prompts[0].messages or [], prompts[0].tools, {"enable_thinking": True})
    changes = "enable_thinking" in template.arguments_read and template.prompt(probe)[0] != prompts[0].text
    if changes and not any("enable_thinking" in prompt.arguments for prompt in prompts):
        source = "{%- set enable_thinking = false %}\n" + source
    if "date_string" in template.arguments_read and not any("date_string" in prompt.arguments for prompt in prompts):
        source = "{%- set date_string = left_undefined %}\n" + source
    source = on_training_day(source) if "strftime_now" in source else source
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    make_portable(folder)
