"""Loads a tokenizer, and sets it up as it will be trained and served."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer

from ..data.chat.arguments import arguments_read, with_defaults
from ..data.chat.messages import Message
from ..data.chat.parsing import CHATML
from ..data.chat.template import ChatTemplate, tokenizer_of
from ..errors import UserError
from ..recipes import Recipe
from ..store.records import StartingModel


def load_tokenizer(folder: Path, recipe: Recipe) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=recipe.model.trust_remote_code)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise cannot_load("the tokenizer", folder, error) from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserError(f"{folder} holds no tokenizer. Save one there, or name one in model.tokenizer.")
    if not tokenizer.chat_template and (file := folder / "chat_template.json").is_file():
        # Some models with a vision tower keep their template with the processor alone.
        try:
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
        except (ValueError, KeyError, TypeError) as error:
            raise cannot_load("the chat template", folder, error) from error
    return tokenizer


def cannot_load(what: str, folder: Path | None, error: Exception) -> UserError:
    if "trust_remote_code" in str(error):
        return UserError(f"{what.capitalize()} needs its own Python code. Read it, then set model.trust_remote_code.")
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    return UserError(f"{what.capitalize()} in {folder} cannot be loaded: {cause}. Check model.name and the method.")


def fit_to_model(tokenizer: Any, recipe: Recipe, start: StartingModel) -> None:
    """Add the recipe's tokens, make sure of a pad token, and take on the model's length limit."""
    add_special_tokens(tokenizer, recipe.model.tokenizer.special_tokens)
    if tokenizer.pad_token is None:
        # Padding is masked by position, so any token will do.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)
    config = json.loads((start.base.path / "config.json").read_bytes()) if start.base.path else {}
    config = config | (config.get("text_config") or {}) | recipe.model.config
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if positions and ("max_position_embeddings" in recipe.model.config or positions < tokenizer.model_max_length):
        tokenizer.model_max_length = positions


def add_special_tokens(tokenizer: Any, tokens: list[str]) -> None:
    if new := [token for token in tokens if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_tokens(new, special_tokens=True)


def set_up_chat(
    processor: Any,
    template: str | None,
    arguments: Mapping[str, Any] | None = None,
    dialogues: Iterable[list[Message]] = (),
) -> list[str]:
    """Install the template and its default arguments, and make the token that ends its turns the EOS.

    If all training `dialogues` have reasoning, thinking is on by default. Returns warnings.
    """
    tokenizer, arguments = tokenizer_of(processor), arguments or {}
    warnings = []
    if template is None and not processor.chat_template:
        template = "chatml"
        warnings.append("The model has no chat template, so it learns ChatML. Set data.chat_template for another.")
    if template == "chatml":
        add_special_tokens(tokenizer, ["<|im_start|>", "<|im_end|>"])
    if template:
        # A model that was pre-trained behind a BOS does badly without one.
        needs_bos = template == "chatml" and tokenizer.encode("a")[0] == tokenizer.bos_token_id
        source = "{{- bos_token -}}\n" * needs_bos + _read_template(template)
        if template == "chatml" and getattr(tokenizer, "response_template", None):
            tokenizer.response_template = None  # it describes the model's own template
        processor.chat_template = tokenizer.chat_template = source
    read = arguments_read(processor.chat_template) if arguments else set()
    _save_defaults(processor, {name: value for name, value in arguments.items() if name in read})
    warnings += [
        f'data.template_kwargs: the chat template never reads "{name}", so it has no effect. Check its spelling.'
        for name in arguments
        if name not in read
    ]
    chat = ChatTemplate(processor)
    if switch := chat.switch_for_all(dialogues):
        _save_defaults(processor, switch)
        warnings.append(f"Every dialogue has reasoning, so the saved chat template turns {', '.join(switch)} on.")
    # A template that writes `eos_token` between other turns would change its text if the EOS changed.
    if chat.endings.written and "eos_token" not in str(processor.chat_template):
        tokenizer.eos_token = chat.endings.answer
    return warnings


def _save_defaults(processor: Any, arguments: dict[str, Any]) -> None:
    if arguments:
        template = with_defaults(processor.chat_template, arguments)
        processor.chat_template = tokenizer_of(processor).chat_template = template


def _read_template(template: str) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    file = CHATML if template == "chatml" else Path(template)
    try:
        text = file.read_text(encoding="utf-8-sig")
        render_jinja_template([], chat_template=text)
    except (OSError, UnicodeDecodeError):
        raise UserError(f"data.chat_template: {file} is not a UTF-8 file. Name a Jinja file, or chatml.") from None
    except TemplateSyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.message} Fix the Jinja template.") from None
    return text
