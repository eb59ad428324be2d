"""The training methods, one folder each, and what the pipeline asks of one.

A method's folder has three modules, loaded by name and only when needed, from the lightest to the heaviest:
`rows.ROWS` reads rows, `encoding.ENCODING` makes model input of them, and `method.METHOD` trains and scores.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..recipes.methods import recipe_class

if TYPE_CHECKING:
    from ..data.rows import Encoder, RowFormat
    from ..evaluation.scoring import Scoring
    from ..models.footprint import FrozenModel
    from ..models.loading import Loading
    from ..store.prepared import PreparedData
    from ..store.records import RowScore, StartingModel
    from ..training.trainer import StepTrainer

# Each `Any` that stands first in a signature below is the method's own recipe class.


@dataclass(frozen=True)
class Encoding:
    # (recipe, starting model, a way to go through the training rows) -> the tokenizer or processor, and warnings
    build_processor: Callable[[Any, "StartingModel", Callable[[], Iterator[dict[str, Any]]]], tuple[Any, list[str]]]
    load_processor: Callable[[Path, Any], Any]  # (folder, recipe)
    encoder: Callable[[Any, Any], "Encoder"]  # (recipe, processor)


@dataclass(frozen=True)
class Request:
    """What `tuneyard predict` was asked."""

    rows: Sequence[dict[str, Any]]  # columns as in a data file; typed text comes as {"prompt": text}
    folder: Path | None = None  # what relative paths in the rows are relative to
    mapping: dict[str, str] = field(default_factory=dict)  # `data.columns`, where it applies to these rows
    images: Sequence[Path] = ()
    out: Path | None = None  # where a method that makes files puts them
    max_new_tokens: int | None = None
    history: Sequence[tuple[str, str]] = ()  # earlier prompts and answers of an interactive session


@dataclass(frozen=True)
class Prediction:
    text: str  # for a person
    fields: dict[str, Any] = field(default_factory=dict)  # further results, for JSON


@dataclass(frozen=True)
class Trial:
    """What a method found when `tuneyard check` had it try its own settings."""

    fields: dict[str, Any] = field(default_factory=dict)  # for JSON
    facts: dict[str, str] = field(default_factory=dict)  # for a person, by heading
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Method:
    # (what to load, recipe, processor) -> the model without an adapter
    load_model: Callable[["Loading", Any, Any], Any]
    # (model, recipe, the tokens that it has not learned) -> the model with a new adapter, or with parts frozen
    make_trainable: Callable[[Any, Any, list[int]], Any]
    trainer: type["StepTrainer"]  # built from a TrainingSetup
    score: Callable[["Scoring[Any]"], list["RowScore"]]
    predict: Callable[[Any, Any, Any, Request], list[Prediction]]  # (recipe, model, processor, request)
    shares_prefixes: bool = False
    reference_pass_per_epoch: bool = False  # whether the pass before the first step grows with the epochs
    packs_rows: Callable[[Any], bool] = lambda model: False  # whether the trainer runs this model without padding
    # (recipe, starting model, processor) -> other models that training holds, without their weights
    frozen_models: Callable[[Any, "StartingModel", Any], list["FrozenModel"]] = lambda recipe, start, processor: []
    # What a model predicts beside its tokenizer's tokens, from its processor. Losses compare only where it is equal.
    targets: Callable[[Any], Any] = lambda processor: None
    # (the metrics of a model, those of the starting model) -> warnings. The second are empty where nothing is trained.
    warnings: Callable[[dict[str, float], dict[str, float]], list[str]] = lambda after, before: []
    # (recipe, prepared data, processor). It loads no weights.
    try_settings: Callable[[Any, "PreparedData", Any], Trial] = lambda recipe, data, processor: Trial()
    # For a method that must convert `model.adapter`. It takes the arguments of `load_adapter`.
    load_starting_adapter: Callable[..., Any] | None = None


def method_package(method: str) -> str:
    return recipe_class(method).info.package.format(method=method)


def row_format(method: str) -> "RowFormat":
    return import_module(f"{method_package(method)}.rows").ROWS


def encoding(method: str) -> Encoding:
    return import_module(f"{method_package(method)}.encoding").ENCODING


def load_method(method: str) -> Method:
    return import_module(f"{method_package(method)}.method").METHOD
