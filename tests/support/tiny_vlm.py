"""Image-text models at a tiny size, with their real model and processor classes, and rows of plain pictures."""

import json
import random
from functools import cache

import yaml
from PIL import Image

from support.families import make_family
from support.tiny import make_tokenizer, write_rows

FAMILIES = ("qwen", "smol")
COLOURS = {"blue": (20, 30, 230), "green": (20, 200, 30), "white": (240, 240, 240), "black": (20, 20, 20)}

_PARTS = (
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for p in m['content'] %}"
    "{% if p['type'] == 'image' %}IMAGE{% else %}{{ p['text'] }}{% endif %}{% endfor %}{% endif %}"
)
_QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}{{ '\\n' }}"
    + _PARTS.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SMOL_TEMPLATE = (
    "<s>{% for m in messages %}{{ m['role'] }}: "
    + _PARTS.replace("IMAGE", "<image>")
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def _qwen():
    import transformers as hf

    marks = {name: f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")}
    tokenizer = make_tokenizer(None, ("<|im_start|>", "<|im_end|>", *marks.values()))
    ids = {f"{name.removesuffix('_pad')}_token_id": tokenizer.convert_tokens_to_ids(at) for name, at in marks.items()}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    config = hf.Qwen2_5_VLConfig(
        text_config=_TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config=vision | {"fullatt_block_indexes": [1], "initializer_range": 0.1},
        **ids,
    )
    images, videos = hf.Qwen2VLImageProcessor(), hf.Qwen2VLVideoProcessor()
    return config, hf.Qwen2_5_VLProcessor(images, tokenizer, videos, chat_template=_QWEN_TEMPLATE)


def _smol():
    import transformers as hf

    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    marks = ("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tiles)
    tokenizer = make_tokenizer(None, marks)
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=vision | {"image_size": 96, "patch_size": 16, "initializer_range": 0.1},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 384}, max_image_size={"longest_edge": 96})
    return config, hf.Idefics3Processor(images, tokenizer, image_seq_len=9, chat_template=_SMOL_TEMPLATE)


def _chat(image, marks, **options):
    """A ChatML tokenizer that has `marks`, and a template that writes `image` for each image."""
    template = _QWEN_TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", image)
    return make_tokenizer(template, ("<|im_start|>", "<|im_end|>", *marks), pad_token="</s>", **options), template


def _qwen3():
    import transformers as hf

    marks = {name: f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")}
    tokenizer, template = _chat("<|vision_start|><|image_pad|><|vision_end|>", marks.values())
    images = hf.Qwen2VLImageProcessor(patch_size=16)
    processor = hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=template)
    return processor, {f"{name.removesuffix('_pad')}_token_id": mark for name, mark in marks.items()}


def _gemma_chat(image):
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    marks |= {"boa_token": "<boa>", "eoa_token": "<eoa>", "audio_token": "<sound>"}
    return _chat(image, marks.values(), extra_special_tokens=marks)


def _gemma3():
    import transformers as hf

    tokenizer, template = _gemma_chat("<boi>")
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return hf.Gemma3Processor(images, tokenizer, template, image_seq_length=4), {"image_token_index": "<soft>"}


def _gemma4():
    import transformers as hf

    tokenizer, template = _gemma_chat("<soft>")
    sound, images = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessor(patch_size=4)
    processor = hf.Gemma4Processor(sound, images, tokenizer, hf.Gemma4VideoProcessor(), template)
    return processor, {"image_token_id": "<soft>"}


def _llama4():
    import transformers as hf

    marks = [f"<|{name}|>" for name in ("image", "patch", "image_start", "image_end")]
    tokenizer, template = _chat("<|image|>", [*marks, "<|tile_x_separator|>", "<|tile_y_separator|>"])
    images = hf.Llama4ImageProcessor(size={"height": 32, "width": 32})
    return hf.Llama4Processor(images, tokenizer, 8, chat_template=template), {"image_token_index": "<|patch|>"}


def _mistral3():
    import transformers as hf

    tokenizer, template = _chat("[IMG]", ("[IMG]", "[IMG_BREAK]", "[IMG_END]"))
    images = hf.PixtralImageProcessor(patch_size=8, size={"longest_edge": 128})
    return hf.PixtralProcessor(images, tokenizer, 8, 2, template), {"image_token_index": "[IMG]"}


def _lfm2():
    import transformers as hf

    tiles = [f"<|img_row_{row}_col_{column}|>" for row in (1, 2) for column in (1, 2)]
    marks = ("<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *tiles)
    tokenizer, template = _chat("<image>", marks)
    images = hf.Lfm2VlImageProcessor(encoder_patch_size=8, tile_size=64, min_image_tokens=4, max_image_tokens=16)
    return hf.Lfm2VlProcessor(images, tokenizer, template), {"image_token_id": "<image>"}


def _llava():
    """A family that no code of ours names. Its tokenizer adds the BOS, which its template does not write."""
    import transformers as hf

    tokenizer, template = _chat("<image>", ["<image>"], add_bos=True)
    vision = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlavaConfig(
        text_config=_TEXT | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=vision | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return config, hf.LlavaProcessor(images, tokenizer, 16, "default", template, num_additional_image_tokens=1)


_WITH_CONFIGS = {"qwen": _qwen, "smol": _smol, "llava": _llava}
# For the models of `support.families`: a processor, and the tokens whose ids the config holds.
_PROCESSORS = {
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), _qwen3),
    **{"gemma3": _gemma3, "gemma4": _gemma4, "llama4": _llama4, "mistral3": _mistral3, "lfm2_vl": _lfm2},
}


@cache
def tiny_vlm(family, root):
    import torch
    from transformers import AutoModelForImageTextToText

    if family in _PROCESSORS:
        processor, marks = _PROCESSORS[family]()
        ids = {key: processor.tokenizer.convert_tokens_to_ids(mark) for key, mark in marks.items()}
        # As in published checkpoints. Gemma 4 looks the pad token up in the place of each image token.
        pad = processor.tokenizer.pad_token_id
        model = make_family(family, len(processor.tokenizer) + 8, wrapper=ids, pad_token_id=pad)
    else:
        config, processor = _WITH_CONFIGS[family]()
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(root / f"tiny-{family}")
    processor.save_pretrained(root / f"tiny-{family}")
    return root / f"tiny-{family}"


def picture(folder, number, colour, size=None):
    """A plain picture that no other number repeats. Returns its name."""
    rng = random.Random(number)
    image = Image.new("RGB", size or rng.choice([(56, 56), (84, 56), (56, 112)]), COLOURS[colour])
    image.putpixel((0, 0), (number % 256, number // 256, 0))
    image.save(folder / f"{number}.png")
    return f"{number}.png"


def picture_rows(folder, count):
    """Only the picture tells the answer."""
    colours = [list(COLOURS)[number % 4] for number in range(count)]
    return [
        {"image": picture(folder, number, colour), "prompt": "What colour?", "completion": f"It is {colour}."}
        for number, colour in enumerate(colours)
    ]


def mixed_rows(folder):
    """An image and a prompt, an image alone, two images, no image, and an image in a later turn."""
    names = [picture(folder, number, colour) for number, colour in enumerate([*COLOURS, "blue", "green"])]
    turns = ["<image>What colour?", "It is black.", "Hello <image> there", "It is blue."]
    return [
        {"image": names[0], "prompt": "What colour is the sky?", "completion": "It is blue."},
        {"image": names[1], "completion": "It is green, the grass in picture 12, how are you?"},
        {"images": [names[2], names[5]], "prompt": "<image> or <image>?", "completion": "white"},
        {"prompt": "Hello there", "completion": "yes"},
        {
            "images": names[3:5],
            "messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)],
        },
    ]


def vlm_recipe(folder, family, rows, *overrides):
    """Also saved as folder/pictures.yaml. `folder` is a test's tmp_path, and the models are kept beside it."""
    from tuneyard.recipes import load_recipe

    write_rows(folder / "rows.jsonl", rows)
    values = {
        "method": "vlm",
        "output_dir": "runs",
        "model": {"name": str(tiny_vlm(family, folder.parent))},
        "data": {"train": "rows.jsonl", "max_pixels": 96 * 96, "test_fraction": 0, "validation_fraction": 0},
        "train": {"batch_size": 8, "learning_rate": 0.01},
    }
    (folder / "pictures.yaml").write_text(yaml.safe_dump(values))
    return load_recipe(folder / "pictures.yaml", overrides)


def stock_inputs(processor, content, generation_prompt=False):
    """A row as transformers alone makes it."""
    import torch

    images = iter(content["images"])
    messages = [
        message
        | {
            "content": [{"type": "text", "text": message["content"]}]
            if isinstance(message["content"], str)
            else [part | {"path": next(images)} if part["type"] == "image" else part for part in message["content"]]
        }
        for message in content["messages"]
    ]
    return processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", add_generation_prompt=generation_prompt
    ).to(torch.float32)


def stock_loss(model, processor, records):
    """The mean over all labels, with each row run alone from its pixels."""
    total = labelled = 0
    for record in records:
        inputs = stock_inputs(processor, json.loads(record["row"]))
        log_probs = model(**inputs).logits[0].log_softmax(-1)
        for at in (at for start, end in record["spans"][0] for at in range(start, end)):
            total, labelled = total - log_probs[at - 1, inputs["input_ids"][0, at]], labelled + 1
    return total / labelled
