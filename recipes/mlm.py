"""The recipe for masked-LM pre-training."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from .base import (
    FROM_SCRATCH,
    DataSettings,
    EvaluateSettings,
    LoraSettings,
    ModelSettings,
    Recipe,
    TokenizerSettings,
    TrainSettings,
)
from .fields import Location, LocationOrCode, NameOrCode, NamesOrCode, Settings
from .methods import CardTask, MethodInfo, register
from .user_code import code_identity

RANGER21 = "ranger21"
_WARMUP = 0.05


class MLMTokenizerSettings(TokenizerSettings):
    name: LocationOrCode = Field(
        None,
        description="A tokenizer to use in place of the model's: a Hub id, a folder, or your own as module:Class. "
        "From scratch, the default is one built from the training rows.",
    )
    kind: Literal["auto", "molecules", "text"] = Field(
        "auto",
        description="The kind of tokenizer to build from the training rows. molecules: one token for each SMILES atom "
        "or SELFIES bracket. text: byte-level BPE. auto: detected from the rows.",
    )


class MLMModelSettings(ModelSettings):
    name: Location = Field(
        min_length=1, description=f"The masked LM to continue (a Hub id or a folder), or {FROM_SCRATCH}."
    )
    tokenizer: MLMTokenizerSettings = Field(
        default_factory=MLMTokenizerSettings, description="Changes to the tokenizer. A plain string is its `name`."
    )
    config: dict[str, Any] = Field(
        default_factory=dict,
        description="Values that override the model's config.json. From scratch, they set the model's size, and "
        "`model_type` chooses a transformers architecture in place of the built-in encoder.",
    )


class MLMLoraSettings(LoraSettings):
    enabled: bool = Field(False, description="Train a LoRA adapter. false trains every weight.")


class MLMDataSettings(DataSettings):
    validation_fraction: float = Field(0.15, ge=0, lt=1, description="The share split off for validation; 0 for none.")
    test_fraction: float = Field(0.15, ge=0, lt=1, description="The share split off for the test; 0 for none.")
    max_length: int | None = Field(
        None,
        ge=3,
        description="The maximum number of tokens in a row. With null or too large a value, the model's limit applies.",
    )


class MaskingSettings(Settings):
    probability: float = Field(0.15, gt=0, le=1, description="The share of a row's tokens to predict; at least one.")
    mask_fraction: float = Field(
        0.8, ge=0, le=1, description="The share of the predicted tokens that is replaced by the mask token."
    )
    random_fraction: float = Field(
        0.1,
        ge=0,
        le=1,
        description="The share of the predicted tokens that is replaced by a random token. The rest stay unchanged.",
    )

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.mask_fraction + self.random_fraction > 1 + 1e-9:
            raise ValueError("mask_fraction and random_fraction add up to more than 1. Lower one of them")
        return self


class MLMTrainSettings(TrainSettings):
    batch_size: int = Field(32, ge=1, description="Rows in an optimizer step, over all devices.")
    optim: NameOrCode = Field(
        None,
        description="An optimizer by its transformers name, ranger21, or module:Class. Default: AdamW.",
    )
    warmup_steps: float = Field(
        _WARMUP, ge=0, description="The number of warm-up steps. A value under 1 is a share of all steps."
    )

    @model_validator(mode="after")
    def _one_schedule(self) -> Self:
        scheduled = self.lr_scheduler_type != "linear" or self.warmup_steps != _WARMUP
        if self.optim == RANGER21 and scheduled:
            raise ValueError(
                "ranger21 has a schedule of its own. Leave out lr_scheduler_type and warmup_steps, and set "
                "num_warmup_iterations or warmdown_active in optim_args"
            )
        return self


class MLMEvaluateSettings(EvaluateSettings):
    metrics: NamesOrCode = Field(
        default_factory=list,
        description="Metrics of a row with its masks filled, against the original: exact_match, or your own as "
        "module:function. Loss, perplexity and masked accuracy are always scored.",
    )
    max_rows: int = Field(2000, ge=1, description="Score a fixed sample of at most this many test rows.")


@register
class MLMRecipe(Recipe):
    """Masked-LM pre-training on molecules or text."""

    learning_rates = (5e-4, 5e-5)
    info = MethodInfo(
        task=CardTask("fill-mask", "AutoModelForMaskedLM"),
        metrics=("loss", "perplexity", "masked_accuracy", "commonest_token_accuracy"),
        optional_metrics=("exact_match",),
        undirected=("commonest_token_accuracy",),
        column_hints={"text": "text sentence body content message molecule"},
    )
    built_in_models = (FROM_SCRATCH,)
    own_optimizers = (RANGER21,)
    splits_text = True

    method: Literal["mlm"] = Field("mlm", description="The training method.")
    model: MLMModelSettings = Field(description="The model to start from.")
    lora: MLMLoraSettings = Field(default_factory=MLMLoraSettings, description="The adapter.")
    data: MLMDataSettings = Field(description="The rows.")
    masking: MaskingSettings = Field(default_factory=MaskingSettings, description="Which tokens are predicted.")
    train: MLMTrainSettings = Field(default_factory=MLMTrainSettings, description="The optimisation.")
    evaluate: MLMEvaluateSettings = Field(default_factory=MLMEvaluateSettings, description="How models are scored.")

    @property
    def from_scratch(self) -> bool:
        return self.model.name == FROM_SCRATCH

    @property
    def builds_tokenizer(self) -> bool:
        return self.from_scratch and not self.model.tokenizer.name

    @property
    def learning_rate(self) -> float:
        if self.train.learning_rate or not self.from_scratch:
            return super().learning_rate
        # Other architectures may be large, or normalise after each block, and diverge at the rate that suits ours.
        return 2e-4 if self.model.class_ or "model_type" in self.model.config else 2e-3

    def data_identity(self) -> dict[str, Any]:
        # The model's class decides how long a row may be.
        model_class = self.model.class_ and code_identity(self.model.class_)
        return super().data_identity() | {"tokenizer": self.model.tokenizer.kind, "class": model_class}

    def scoring_identity(self) -> dict[str, Any]:
        return super().scoring_identity() | {"masking": self.masking.model_dump()}

    @model_validator(mode="after")
    def _start_fits(self) -> Self:
        if self.from_scratch and self.lora.enabled:
            raise ValueError("a model from scratch has no trained weights for an adapter. Turn lora.enabled off")
        if self.gate.metric == "commonest_token_accuracy":
            raise ValueError("gate.metric: commonest_token_accuracy is the same for every model. Use masked_accuracy")
        if self.model.tokenizer.kind != "auto" and not self.builds_tokenizer:
            raise ValueError(
                f"model.tokenizer.kind is for a tokenizer built from the rows, which takes model.name: {FROM_SCRATCH} "
                "and no model.tokenizer.name. Leave it out"
            )
        return self
