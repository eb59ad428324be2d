"""Turns a recipe's validation errors into sentences that name the key and the fix."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from .fields import Settings, fields_of, listed_sections_of, named_sections_of, optional_section_of, section_of

# What TRL, axolotl and LLaMA-Factory call our keys.
_OUR_NAMES = {
    "train.batch_size": "per_device_train_batch_size gradient_accumulation_steps micro_batch_size",
    "train.num_train_epochs": "epochs num_epochs",
    "train.learning_rate": "lr",
    "train.warmup_steps": "warmup_ratio",
    "train.optim": "optimizer",
    "train.lr_scheduler_type": "lr_scheduler",
    "train.keep": "load_best_model_at_end metric_for_best_model",
    "train.eval_steps": "eval_strategy evaluation_strategy",
    "train.save_steps": "save_strategy",
    "model.name": "base_model model_name model_name_or_path",
    "model.adapter": "adapter_name_or_path lora_model_dir",
    "model.quantization": "load_in_4bit load_in_8bit quantization_bit",
    "model.dtype": "bf16 fp16 torch_dtype",
    "model.attention": "attn_implementation flash_attention flash_attn",
    "lora.enabled": "use_peft finetuning_type",
    "lora.variant": "use_dora use_rslora peft_use_dora peft_use_rslora",
    "lora.r": "lora_r lora_rank rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "lora_target lora_target_modules",
    "data.train": "dataset datasets dataset_name train_file",
    "data.validation": "eval_dataset validation_file",
    "data.validation_fraction": "val_set_size val_size",
    "data.max_length": "max_seq_length sequence_len cutoff_len",
    "data.max_rows": "max_samples",
    "data.columns": "dataset_text_field",
    "data.chat_template": "template chat_template_path",
    "dpo.beta": "pref_beta rl_beta dpo_beta",
    "dpo.loss_type": "pref_loss",
    "dpo.label_smoothing": "dpo_label_smoothing",
    "dpo.reference": "ref_model",
    "hub.repo_id": "push_to_hub hub_model_id",
    "wandb.project": "report_to wandb_project",
    "compute.activation_checkpointing": "gradient_checkpointing",
    "compute.fused_kernels": "use_liger_kernel use_kernels",
    "compute.share_prefixes": "packing sample_packing padding_free",
    "compute.micro_batch_tokens": "per_device_eval_batch_size",
}
FAMILIAR_KEYS = {theirs: ours for ours, names in _OUR_NAMES.items() for theirs in names.split()}
# These depend on the method, so they count only within its section.
_FAMILIAR_IN_A_SECTION = {
    "max_completion_length": "max_new_tokens",
    "lmbda": "on_policy",
    "teacher_model_name_or_path": "teacher",
}
_SEARCHED = ("train.", "lora.")  # the sections whose numbers people list, hoping for a sweep


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """The sentence that suggests the choice closest to `word`, or nothing."""
    spelt = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower(), spelt, n=1, cutoff=cutoff)
    return f" Did you mean {spelt[matches[0]]}?" if matches else ""


def explain(error: ValidationError, settings: type[Settings], source: str, overridden: Sequence[str]) -> str:
    problems: dict[str, list[ErrorDetails]] = {}
    for problem in error.errors():
        problems.setdefault(_key(problem, settings), []).append(problem)
    lines = []
    for key, alternatives in problems.items():
        from_file = source and not any(f"{given}.".startswith(f"{key}.") for given in overridden)
        lines.append((f"{source}: " if from_file else "") + _sentence(key, alternatives, settings))
    return "\n".join(lines)


def _key(problem: ErrorDetails, settings: type[Settings] | None) -> str:
    """The dotted key, without the branch names that pydantic appends for a union."""
    parts, rest = [], iter(problem["loc"])
    for part in rest:
        if settings is None:
            break
        parts.append(str(part))
        field = fields_of(settings).get(str(part))
        settings = section_of(field) or optional_section_of(field.annotation) if field else None
        if field and (named := named_sections_of(field.annotation)) and (name := next(rest, None)) is not None:
            parts.append(str(name))
            settings = named
        if field and (listed := listed_sections_of(field.annotation)) and (number := next(rest, None)) is not None:
            parts.append(str(number))
            settings = listed if next(rest, None) == "table" else None
    return ".".join(parts)


def _sentence(key: str, alternatives: list[ErrorDetails], settings: type[Settings]) -> str:
    kind = alternatives[0]["type"]
    if kind == "extra_forbidden":
        return f"{key} is not a setting.{_suggestion(key, settings)}"
    if kind in ("missing", "too_short"):
        needed = {"model": "model.name", "data": "data.train"}.get(key, key)
        return f"{needed} is missing. Add it to the recipe."
    if kind == "model_type":
        return f"{key} is a section. Put its settings on indented lines below it, or write {key}.KEY=VALUE."
    if kind == "string_type":
        return f"{key} should be text. Put quotes around a value that starts with [ or {{, or is null."
    if kind == "string_pattern_mismatch":
        return f"{key} is not well formed. Use letters, digits, - _ and . as in owner/name."
    wanted = " or ".join(
        dict.fromkeys(problem["msg"].removeprefix("Value error, ").split(", unable")[0] for problem in alternatives)
    )
    wanted = wanted.replace(" or Input should be", " or")
    if kind in ("int_type", "float_type") and isinstance(alternatives[0]["input"], list) and key.startswith(_SEARCHED):
        return f"{key} takes one number. For `tuneyard sweep` to try several, put them in sweep.space.{key}."
    if wanted.startswith("Input "):
        return f"{key} {wanted.removeprefix('Input ')}."
    return f"{key}: {wanted}." if key else f"{wanted}."


def _suggestion(key: str, settings: type[Settings]) -> str:
    section, _, name = key.rpartition(".")
    if name in ("token", "hf_token", "hub_token", "api_key"):
        return " Secrets travel by environment (HF_TOKEN, WANDB_API_KEY) or by Prefect Secret block."
    keys = list(_keys(settings))
    if named := _named_section(section, settings):
        keys = list(_keys(named, f"{section}."))
    if key.startswith("sweep.") and (searched := key.removeprefix("sweep.")) in keys and "." in searched:
        return f" To search it, write sweep.space.{searched}."
    if FAMILIAR_KEYS.get(name) in keys:
        return f" Here that is {FAMILIAR_KEYS[name]}."
    if (ours := f"{section}.{_FAMILIAR_IN_A_SECTION.get(name)}") in keys:
        return f" Here that is {ours}."
    elsewhere = [known for known in keys if known.rpartition(".")[2] == name.lower()]
    if elsewhere:
        return f" Did you mean {' or '.join(elsewhere)}?"
    siblings = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == section]
    matches = get_close_matches(name.lower(), siblings, n=1)
    if matches:
        return f" Did you mean {key.removesuffix(name)}{matches[0]}?"
    if section == "train":
        return " Other arguments of the trainer go under train.extra."
    return f" The settings here are: {', '.join(siblings)}."


def _named_section(key: str, settings: type[Settings] | None) -> type[Settings] | None:
    """The class of a section such as evaluate.sets.NAME, data.train.0 or evaluate.judge."""
    first, _, rest = key.partition(".")
    field = fields_of(settings).get(first) if settings else None
    if field is None or not rest:
        return field and optional_section_of(field.annotation)
    inner = named_sections_of(field.annotation) or listed_sections_of(field.annotation)
    return inner or _named_section(rest, section_of(field))


def _keys(settings: type[Settings], prefix: str = "") -> Iterator[str]:
    for name, field in fields_of(settings).items():
        yield prefix + name
        if section := section_of(field):
            yield from _keys(section, f"{prefix}{name}.")
