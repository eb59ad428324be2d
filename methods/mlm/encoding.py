"""Sets up the tokenizer of a masked LM, and turns a row into its tokens. Masks are drawn later, at each use."""

import inspect
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from ...data.chat.tokens import about_token_count, decode, enough_text, length_limit, token_count, token_ids
from ...data.rows import WINDOW, Encoded
from ...data.windows import frame, room_between, window_ids, window_row
from ...errors import UnusableRow, UserError
from ...models.tokenizers import fit_to_model, load_tokenizer
from ...recipes import MLMRecipe
from ...recipes.user_code import import_object
from ...store.records import RowText, StartingModel
from .. import Encoding
from . import vocabulary
from .architectures import longest_row
from .masking import special_ids

# Prepared data has a row for each window. So only a long text that is encoded as it is scored has this key.
_LATER_WINDOWS = "later_windows"


class MLMEncoder:
    schema = pa.schema({"ids": pa.list_(pa.int32())})
    forks = True
    uses_index = True

    def __init__(self, recipe: MLMRecipe, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.special = special_ids(tokenizer)
        self.max_length = length_limit(tokenizer, recipe.data.max_length)
        self.splits = recipe.data.long_text == "split"

    def encode(self, content: dict[str, Any]) -> Encoded:
        whole = content["text"]
        if WINDOW in content:
            # A model with another vocabulary or a shorter limit may need several windows for this one.
            return self._in_windows(whole, window_ids(self.tokenizer, content))
        text = enough_text(self.tokenizer, whole, self.max_length, self.tokenizer.truncation_side == "left")
        ids = self.tokenizer.encode(text, verbose=False)
        if len(ids) <= self.max_length:
            return self._encoded(ids)
        if self.splits:
            return self._in_windows(whole, token_ids(self.tokenizer, whole))
        return replace(
            self._encoded(self.tokenizer.encode(text, truncation=True, max_length=self.max_length)),
            truncated=f"it has {token_count(len(ids), text == whole)} tokens, past the limit of {self.max_length:,}",
            lost_tokens=max(about_token_count(self.tokenizer, whole) - self.max_length, len(ids) - self.max_length),
        )

    def _in_windows(self, text: str, ids: list[int]) -> Encoded:
        """Each stands between the special tokens that every input of the model has, and which are never predicted."""
        before, after = frame(self.tokenizer, text)
        room = room_between(before, after, self.max_length)
        parts = [ids[start : start + room] for start in range(0, len(ids), room)]
        # Where none has a token to mask, the first stays and gives the error.
        parts = [part for part in parts if not self.special.issuperset(part)] or [ids[:room]]
        windows = tuple((window_row(self.tokenizer, part), self._encoded([*before, *part, *after])) for part in parts)
        first, *later = (window for _, window in windows)
        record = first.record | ({_LATER_WINDOWS: [window.record["ids"] for window in later]} if later else {})
        return replace(first, record=record, windows=windows)

    def _encoded(self, ids: list[int]) -> Encoded:
        maskable = sum(token not in self.special for token in ids)
        if not maskable:
            raise UnusableRow("nothing to mask", "all of its tokens are special or unknown to the tokenizer")
        return Encoded({"ids": ids}, tokens=len(ids), trained_tokens=maskable)

    def show(self, record: dict[str, Any]) -> RowText:
        """The trained spans are those that masks can fall on."""
        runs = groupby(record["ids"], self.special.__contains__)
        return RowText(
            text=decode(self.tokenizer, record["ids"]),
            trained=[decode(self.tokenizer, list(ids)) for special, ids in runs if not special],
        )


def windows_of(record: dict[str, Any]) -> list[list[int]]:
    return [record["ids"], *record.get(_LATER_WINDOWS, ())]


def build_tokenizer(
    recipe: MLMRecipe, start: StartingModel, training_rows: Callable[[], Iterator[dict[str, Any]]]
) -> tuple[Any, list[str]]:
    def texts() -> Iterator[str]:
        return (row["text"] for row in training_rows())

    warnings = []
    if code := _tokenizer_code(recipe):
        tokenizer = _call_users_code(code, texts)
    elif start.tokenizer.path:
        tokenizer = load_tokenizer(start.tokenizer.path, recipe)
    else:
        tokenizer = _from_rows(recipe, texts)
    if tokenizer.mask_token is None:
        tokenizer.add_special_tokens({"mask_token": vocabulary.mask_token()})
        warnings.append(f"The tokenizer has no mask token, so {vocabulary.MASK} is added.")
    fit_to_model(tokenizer, recipe, start)
    if limit := longest_row(start.base.path, recipe, tokenizer):
        tokenizer.model_max_length = limit if recipe.from_scratch else min(limit, tokenizer.model_max_length)
    return tokenizer, warnings


def load_saved_tokenizer(folder: Path, recipe: MLMRecipe) -> Any:
    code, file = _tokenizer_code(recipe), folder / "tokenizer_config.json"
    saved_as = json.loads(file.read_bytes()).get("tokenizer_class", "") if code and file.is_file() else ""
    if not isinstance(code, type) or saved_as.removesuffix("Fast") != code.__name__.removesuffix("Fast"):
        return load_tokenizer(folder, recipe)
    try:
        return code.from_pretrained(folder)  # type: ignore[attr-defined]
    except Exception as error:
        raise UserError(
            f"model.tokenizer: {code.__name__} cannot load what it saved ({type(error).__name__}: {error}). "
            "It must work with save_pretrained and from_pretrained."
        ) from error


def _from_rows(recipe: MLMRecipe, texts: vocabulary.Texts) -> Any:
    kind = recipe.model.tokenizer.kind
    if kind == "molecules" or (kind == "auto" and vocabulary.are_molecules(texts)):
        return vocabulary.molecule_tokenizer(texts)
    size = recipe.model.config.get("vocab_size", vocabulary.TEXT_VOCABULARY)
    if not isinstance(size, int) or size < 1:
        raise UserError(f"model.config.vocab_size is {size!r}. Give a whole number, such as 8000.")
    return vocabulary.text_tokenizer(texts, size)


def _tokenizer_code(recipe: MLMRecipe) -> Any:
    name = recipe.model.tokenizer.name or ""
    return import_object(name, "model.tokenizer") if ":" in Path(name).name else None


def _call_users_code(code: Any, texts: vocabulary.Texts) -> Any:
    mend = "Called with no argument, or with the training rows as `texts`, it must give a transformers tokenizer."
    try:
        tokenizer = code(texts=texts()) if "texts" in inspect.signature(code).parameters else code()
    except Exception as error:
        raise UserError(f"model.tokenizer failed ({type(error).__name__}: {error}). {mend}") from error
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UserError(f"model.tokenizer gave a {type(tokenizer).__name__}. {mend}")
    return tokenizer


ENCODING = Encoding(build_processor=build_tokenizer, load_processor=load_saved_tokenizer, encoder=MLMEncoder)
