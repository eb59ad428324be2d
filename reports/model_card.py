"""The model card: what a run made and how, with no row of its data and no local path."""

import json
import re
from typing import Any

import huggingface_hub as hf
import yaml

from ..integrations.hub import public_name
from ..recipes.methods import recipe_class
from ..recipes.reward import SCORES_TEXT
from ..recipes.reward_models import NamedRewardModel
from ..store.records import ModelSource, RunResult
from .findings import Findings
from .markdown import render_markdown
from .summary import RunSummary
from .wording import count, gate_reason

_PRIVATE_SETTINGS = {
    "output_dir": True,
    "compute": {"env"},
    "hub": {"token_block"},
    "wandb": {"key_block"},
    "mlflow": True,
    "evaluate": {"judge": {"key_block"}},
}
# Text for the model, which may begin with a slash without being a path.
_FREE_TEXT = ("system_prompt", "special_tokens", "rubric")
_URL = re.compile(r"\b[A-Za-z][\w+:]*://[^\s\"'<>`)]+")
_PATH_IN_TEXT = re.compile(r"(?<![\w/<.])(~?/|[A-Za-z]:\\)([\w.@+-]+[/\\])+[\w.@+*-]+")


def model_card(summary: RunSummary, merged: bool, repo_id: str | None = None) -> str:
    """README.md for the Hub. `repo_id` is the full id, for when the recipe's lacks its owner."""
    recipe, result, base = summary.recipe, summary.result, summary.start.base
    adapter = recipe.lora.enabled and not merged
    card_data = hf.ModelCardData(
        base_model=base.hub_id,
        library_name="peft" if adapter else "transformers",
        pipeline_tag=recipe_class(recipe.method).info.task.pipeline_tag,
        tags=["tuneyard", recipe.method, *(["lora"] if recipe.lora.enabled else [])],
    )
    settings = _public(recipe.model_dump(exclude=_PRIVATE_SETTINGS))  # type: ignore[arg-type]
    return render_markdown(
        "model_card.md.jinja",
        card_data=card_data.to_yaml(),
        recipe=recipe,
        adapter=adapter,
        base_name=_name(base, recipe.model.name) if base.path or base.hub_id else None,
        result=result,
        findings=Findings(summary),
        reason=_public(_reason(result)),
        loading_code=_loading_code(summary, adapter, repo_id or recipe.hub.repo_id or recipe.release_name),
        facts=_public(_facts(summary)),
        settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=120),
    )


def _reason(result: RunResult) -> str:
    """The reasons of other checks than the gate metric's may quote the data's labels, so these are only counted."""
    gate = result.gate
    if gate.checks:
        sentences = [check.reason for check in gate.checks if check.kind == "gate metric"]
        sentences.append(f"{sum(check.passed for check in gate.checks)} of {count(len(gate.checks), 'check')} passed.")
    else:
        sentences = [gate_reason(gate)]
    return " ".join(sentences + ([] if gate.passed else ["It was released by hand."]))


def _facts(summary: RunSummary) -> dict[str, str]:
    recipe, training, rows, start = summary.recipe, summary.training, summary.result.rows, summary.start
    facts = {"Run": summary.result.run_id}
    if start.base.path or start.base.hub_id:
        facts["Base model"] = _pinned(start.base, recipe.model.name)
    if start.adapter:
        facts["Starting adapter"] = _pinned(start.adapter, recipe.model.adapter or "")
    return facts | {
        "Rows": f"{rows.train:,} for training, {rows.validation:,} for validation, {rows.test:,} for the test",
        "Steps": f"{training.steps:,} in {training.train_seconds:,.0f} s; the weights are those of step "
        f"{training.kept_step:,}",
        "Trained parameters": f"{training.trainable_parameters:,} of {training.total_parameters:,}",
        "Hardware": f"{training.hardware}, {training.precision}",
        "Libraries": ", ".join(f"{name} {version}" for name, version in training.versions.items()),
    }


def _loading_code(summary: RunSummary, adapter: bool, repo_id: str) -> str:
    settings, base = summary.recipe.model, summary.start.base
    _, model_class, processor_class, module = recipe_class(summary.recipe.method).info.task
    if summary.training.reads_images:
        model_class = "AutoModelForImageTextToText"
    repo = json.dumps(repo_id)
    ships_code = module == "transformers" and any(name.endswith(".py") for name in summary.training.files)
    trust = ", trust_remote_code=True" if settings.trust_remote_code or ships_code else ""
    adapter = adapter and module == "transformers"
    lines = ["from peft import PeftModel"] if adapter else []
    # The base is stored beside an adapter that has stop tokens or a vocabulary of its own.
    departs = adapter and "config.json" in summary.training.files
    lines.append(f"from transformers import {processor_class}{', GenerationConfig' if departs else ''}")
    variable = processor_class.removeprefix("Auto").lower()
    lines += [
        f"from {module} import {model_class}",
        "",
        f"{variable} = {processor_class}.from_pretrained({repo}{trust})",
    ]
    if settings.class_:
        lines.append(f"# Trained as {json.dumps(_public(settings.class_))}: use that class in place of {model_class}.")
    if not adapter:
        return "\n".join([*lines, f"model = {model_class}.from_pretrained({repo}{trust})", ""])
    revision = f", revision={json.dumps(base.commit)}" if base.hub_id else ""
    if not base.hub_id:
        lines.append("# The base model was a local folder: give the path of your copy.")
    if settings.quantization != "none":
        lines.append(
            f"# Trained and scored on {settings.quantization} weights. Unquantised, answers may differ a little."
        )
    options = revision + trust + "".join(f", {key}={value!r}" for key, value in _public(settings.config).items())
    scores_text = recipe_class(summary.recipe.method).info.task == SCORES_TEXT
    options += ", num_labels=1, pad_token_id=tokenizer.pad_token_id" if scores_text else ""
    lines.append(f"base = {model_class}.from_pretrained({json.dumps(_name(base, settings.name))}{options})")
    if departs:
        lines.append(f"base.generation_config = GenerationConfig.from_pretrained({repo})")
    if departs or scores_text or settings.tokenizer.special_tokens or settings.tokenizer.name:
        tokenizer = "tokenizer" if variable == "tokenizer" else f"{variable}.tokenizer"
        lines.append(f"base.resize_token_embeddings(max(len({tokenizer}), base.get_input_embeddings().num_embeddings))")
    return "\n".join([*lines, f"model = PeftModel.from_pretrained(base, {repo})", ""])


def _name(source: ModelSource, setting: str) -> str:
    return source.hub_id or _public(setting)


def _pinned(source: ModelSource, setting: str) -> str:
    return f"{_name(source, setting)}, {'commit' if source.hub_id else 'content hash'} {source.commit}"


def _public(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {_public(name): _public(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_public(item, key) for item in value]
    if not isinstance(value, str):
        return value
    if key not in _FREE_TEXT and (named := NamedRewardModel.in_text(value)):
        return str(named._replace(location=_public(named.location)))
    if key not in _FREE_TEXT:
        # A whole value may hold spaces, at which the search within a text would stop.
        value = _url_name(value) if _URL.match(value) else public_name(value)
    value = _URL.sub(lambda url: _url_name(url[0]), value)
    return _PATH_IN_TEXT.sub(lambda path: public_name(path[0]), value)


def _url_name(url: str) -> str:
    """The last part of the URL's path: never its host, bucket or query."""
    path = re.split(r"[?#]", url.rpartition("://")[2])[0].partition("/")[2]
    return path.rstrip("/").rpartition("/")[2] or "URL"
