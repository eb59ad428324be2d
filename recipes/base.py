"""The settings that every method shares."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from .export import ExportSettings
from .fields import (
    FolderOrName,
    GivenNameOrCode,
    Location,
    LocationOrCode,
    Locations,
    NameOrCode,
    Names,
    NamesOrCode,
    OptionalLocation,
    OptionalPath,
    PathOrStore,
    Settings,
    is_task,
    seconds_in,
)
from .methods import MethodInfo
from .sources import Sources, SourceSettings, source_names
from .sweep import SweepSettings

FROM_SCRATCH = "from-scratch"  # as `model.name`, for the methods that can build a model

SECRET_NAME = re.compile(
    r"(^|_)(ACCESS_KEY|API_?KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS|(CONNECTION|AUTH)_STRING)(_|$)|(^|_)(TOKEN|KEY)$"
)
SECRET_VALUE = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|^(\S*@)?\w+://[^/\s]*:[^/\s]*@|^(\S*@)?\w+://\S*[?&][\w-]*(?i:signature|sig|token)=(?!\$\{)"
)
REFERENCE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")  # stands for the value of an environment variable


class TokenizerSettings(Settings):
    name: LocationOrCode = Field(None, description="A tokenizer to use in place of the model's: a Hub id or a folder.")
    special_tokens: Names = Field(
        default_factory=list, description="Tokens to add to the vocabulary. Their embeddings are trained and saved."
    )


class ModelSettings(Settings):
    name: Location = Field(min_length=1, description="The model to start from: a Hub id or a folder.")
    revision: str | None = Field(None, description="A branch, tag or commit of a Hub model.")
    adapter: OptionalLocation = Field(
        None,
        description="An adapter to continue training: a folder, a Hub id, a run's folder or URL, or the name of an "
        "earlier recipe in `output_dir`, which means its current release.",
    )
    quantization: Literal["none", "4bit", "8bit"] = Field(
        "none", description="Store the frozen weights in 4 bits (QLoRA: nf4, double quantisation) or in 8 bits."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The precision of the computation. auto: bfloat16 or float16 on CUDA, else float32."
    )
    attention: str | None = Field(
        None, description="transformers' attention implementation, such as sdpa, eager or flash_attention_2."
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with the model.")
    tokenizer: TokenizerSettings = Field(
        default_factory=TokenizerSettings, description="Changes to the tokenizer. A plain string is its `name`."
    )
    class_: NameOrCode = Field(None, alias="class", description="Your own model class, as module:Class.")
    config: dict[str, Any] = Field(default_factory=dict, description="Values that override the model's config.json.")

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("quantization", mode="before")
    @classmethod
    def _null_is_none(cls, value: Any) -> Any:
        return value or "none"


class LoraSettings(Settings):
    enabled: bool = Field(True, description="Train a LoRA adapter. false trains every weight.")
    variant: Literal["plain", "dora", "rslora"] | None = Field(
        None,
        description="dora also trains the length of each row of weights. rslora scales the adapter by alpha / √r in "
        "place of alpha / r. Default: plain, or that of `model.adapter`.",
    )
    r: int | None = Field(None, ge=1, description="The adapter's rank. Default: 16, or that of `model.adapter`.")
    alpha: int | None = Field(None, ge=1, description="The adapter's scale. Default: 32, or that of `model.adapter`.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on the adapter's input.")
    target_modules: Names = Field(
        default_factory=lambda: ["all-linear"],
        min_length=1,
        description="The layers that get an adapter: all-linear, or names such as q_proj. all-linear leaves out "
        "routers and routed experts. Add `experts` to include the routed experts.",
    )
    modules_to_save: Names = Field(
        default_factory=list, description="Modules whose weights are all trained, and saved with the adapter."
    )


class DataSettings(Settings):
    train: Sources = Field(
        min_length=1,
        description="A file, folder, glob, fsspec URL or Hub data set, or a list of them. In a mixture, an entry is a "
        "table with its `path` and settings of its own.",
    )
    validation: Locations = Field(
        default_factory=list, description="The rows that choose the best checkpoint. Default: split from `train`."
    )
    test: Locations = Field(
        default_factory=list,
        description="The rows for the reported scores and for the gate. Default: split from `train`.",
    )
    validation_fraction: float = Field(0.05, ge=0, lt=1, description="The share split off for validation; 0 for none.")
    test_fraction: float = Field(0.05, ge=0, lt=1, description="The share split off for the test; 0 for none.")
    columns: dict[str, str] = Field(
        default_factory=dict,
        description="Maps Tuneyard's column names to yours, such as `{prompt: question}`. Default: detected. Rows "
        "with the same `group` stay in the same split.",
    )
    max_length: int | None = Field(
        2048,
        ge=2,
        description="The maximum number of tokens in a row. With null or too large a value, the model's limit applies.",
    )
    long_text: Literal["truncate", "split"] = Field(
        "truncate",
        description="What becomes of plain text past `max_length`. split trains on all of it, in windows, and reads "
        "each .txt or .md file of a folder as one document. It is for sft and mlm.",
    )
    max_rows: int | None = Field(None, ge=1, description="Train on a seeded sample of this many rows.")
    max_bad_fraction: float = Field(
        0.05, ge=0, le=1, description="Stop before training when more than this share of the rows cannot be read."
    )
    max_age: str | None = Field(
        None, description="Fail when the newest training file is older than this, such as 36h or 7d."
    )

    @property
    def is_mixture(self) -> bool:
        """Whether an entry of `train` has settings of its own."""
        return any(isinstance(entry, SourceSettings) for entry in self.train)

    @property
    def sources(self) -> list[SourceSettings]:
        """The entries of `train` as tables. A plain location that is named twice counts once."""
        entries = self.train if self.is_mixture else dict.fromkeys(self.train)
        return [SourceSettings.model_construct(path=one) if isinstance(one, str) else one for one in entries]

    @property
    def source_names(self) -> list[str]:
        return source_names([source.path for source in self.sources])

    @property
    def main_source(self) -> int:
        """The first without a weight, or else the first. A mixture is taken to teach this one's task."""
        return next((number for number, source in enumerate(self.sources) if source.weight is None), 0)

    @property
    def has_documents(self) -> bool:
        """Whether each text file of a folder is one row."""
        return self.long_text == "split"

    def for_source(self, number: int | None) -> Self:
        """The settings by which that source's rows are read. None is for the held-out files."""
        if number is None or not self.is_mixture:
            return self
        own = self.sources[number].model_dump(include={"columns", "system_prompt"} & type(self).model_fields.keys())
        return self.model_copy(update={key: None if value == "" else value for key, value in own.items()})

    @field_validator("max_age")
    @classmethod
    def _is_duration(cls, value: str | None) -> str | None:
        if value is not None:
            seconds_in(value)
        return value

    @model_validator(mode="after")
    def _leave_rows_to_train_on(self) -> Self:
        if self.validation_fraction + self.test_fraction >= 1:
            raise ValueError("validation_fraction and test_fraction leave no rows to train on. Lower them")
        return self


class TrainSettings(Settings):
    batch_size: int = Field(16, ge=1, description="Rows in an optimizer step, over all devices.")
    shuffle_by: Literal["row", "group"] = Field(
        "row",
        description="Shuffle single rows, or whole groups. With group, the turns of one dialogue stay together and "
        "share their history, but a step has fewer different dialogues.",
    )
    num_train_epochs: float = Field(1, gt=0, description="Passes over the training rows.")
    max_steps: int | None = Field(None, ge=1, description="Take this many steps, whatever `num_train_epochs` says.")
    learning_rate: float | None = Field(
        None, gt=0, description="The peak learning rate. Default: the method's, which is lower without LoRA."
    )
    optim: NameOrCode = Field(
        None,
        description="An optimizer by its transformers name, or module:Class. Default: AdamW.",
    )
    optim_args: dict[str, Any] = Field(default_factory=dict, description="Keyword arguments for the optimizer.")
    lr_scheduler_type: str = Field("linear", description="The learning-rate schedule, by its transformers name.")
    warmup_steps: float = Field(
        0, ge=0, description="The number of warm-up steps. A value under 1 is a share of all steps."
    )
    weight_decay: float = Field(0.0, ge=0, description="Weight decay.")
    max_grad_norm: float = Field(1.0, ge=0, description="Clip the gradient to this norm; 0 for no clipping.")
    logging_steps: int = Field(1, ge=1, description="Steps between rows of metrics.csv.")
    eval_steps: int | None = Field(
        None, ge=1, description="Steps between validations. Default: a quarter of the run, from 10 to 500."
    )
    save_steps: int | None = Field(
        None,
        ge=1,
        description="Steps between checkpoints. Each validation also saves one, unless saving is slow and its loss is "
        "not the best so far.",
    )
    save_total_limit: int = Field(2, ge=1, description="The newest checkpoints to keep. The best one is kept too.")
    early_stopping_patience: int | None = Field(
        None, ge=1, description="Stop after this many validations in a row without a lower loss."
    )
    keep: Literal["best", "last"] = Field(
        "best", description="The weights that become the model: those with the lowest validation loss, or the last."
    )
    resume_from_checkpoint: OptionalPath = Field(
        None,
        description="A checkpoint of another tool's Trainer to continue from. A run resumes from its own checkpoints "
        "without this.",
    )
    extra: dict[str, Any] = Field(
        default_factory=dict, description="Other arguments of the underlying trainer. They may change with its version."
    )


class SetSettings(Settings):
    data: Locations = Field(
        min_length=1,
        description="The set's rows: anything that `data.test` takes. Or an lm-eval task, as lm-eval:NAME or its YAML "
        "file.",
    )
    metric: GivenNameOrCode = Field(
        "loss", description="The set's metric: a built-in name, module:function, or a metric of its lm-eval task."
    )
    tolerance: float | None = Field(
        None, ge=0, description="Refuse a model that is significantly worse on this set by more than this."
    )
    floor: float | None = Field(
        None, description="The worst value that a release may have. For a metric such as loss, it is a maximum."
    )
    columns: dict[str, str] = Field(
        default_factory=dict,
        description="Maps Tuneyard's column names to yours, such as `{prompt: question}`. Default: detected.",
    )
    system_prompt: str | None = Field(None, description="The system prompt for this set's dialogues that have none.")

    @property
    def task(self) -> str | None:
        return self.data[0] if is_task(self.data[0]) else None

    @field_validator("metric", mode="before")
    @classmethod
    def _null_is_loss(cls, metric: object) -> object:
        return "loss" if metric in (None, "") else metric

    @model_validator(mode="after")
    def _task_stands_alone(self) -> Self:
        if any(map(is_task, self.data)) and (len(self.data) > 1 or self.columns or self.system_prompt):
            raise ValueError("an lm-eval task makes its own prompts. Name it alone, without columns or system_prompt")
        return self


class JudgeSettings(Settings):
    model: FolderOrName = Field(
        min_length=1,
        description="The judge's model name at `base_url`. Without `base_url`, a Hub id, a folder or a run.",
    )
    base_url: str | None = Field(
        None, description="An OpenAI-compatible endpoint. Without it, the judge runs on this machine."
    )
    rubric: str = Field(min_length=1, description="What makes an answer good, in your words.")
    key_block: str | None = Field(None, description="The name of a Prefect Secret block that holds the API key.")


class EvaluateSettings(Settings):
    metrics: NamesOrCode = Field(
        default_factory=list, description="Metrics beside the loss: built-in names, or your own as module:function."
    )
    max_rows: int = Field(500, ge=1, description="Score a fixed sample of at most this many test rows.")
    slices: Names = Field(
        default_factory=list,
        description="Columns that divide the test rows into slices, each with its own score. Classes are detected "
        "automatically.",
    )
    sets: dict[str, SetSettings] = Field(
        default_factory=dict,
        description="Named sets: extra files that every model is scored on, and that no model is trained on.",
    )
    judge: JudgeSettings | None = Field(None, description="The model that grades answers for the metric `judge`.")

    @field_validator("sets", mode="before")
    @classmethod
    def _null_takes_a_set_out(cls, sets: Any) -> Any:
        return {name: one for name, one in sets.items() if one is not None} if isinstance(sets, dict) else sets

    @field_validator("sets")
    @classmethod
    def _plain_set_names(cls, sets: dict[str, SetSettings]) -> dict[str, SetSettings]:
        for name in sets:
            if not re.fullmatch(r"\w[\w-]{0,49}", name):
                raise ValueError(f'"{name[:60]}" cannot name a set. Use up to 50 letters, digits, _ and -')
        return sets


class GateSettings(Settings):
    metric: str = Field(
        "loss", description="The metric that the gate compares. A significantly worse model is refused."
    )
    tolerance: float = Field(
        0.0, ge=0, description="Refuse a model only if it is significantly worse by more than this."
    )
    min_gain: float | None = Field(
        None, ge=0, description="Refuse a model unless it is significantly better, and its gain is at least this."
    )
    confidence: float = Field(0.95, ge=0.5, le=0.999, description="The confidence level of the gate's comparisons.")
    floors: dict[str, float] = Field(
        default_factory=dict,
        description="The worst value that a release may have, for each metric. For a metric such as loss, it is a "
        "maximum.",
    )
    approval: Literal["auto", "manual"] = Field(
        "auto", description="manual: a model that passes waits for `tuneyard promote`."
    )
    safeguards: bool = Field(
        True,
        description="Make a model wait if a slice or another metric is worse, if it is worse than the best earlier "
        "release, or if the data looks damaged. false checks only what the recipe names.",
    )

    @model_validator(mode="after")
    def _one_margin(self) -> Self:
        if self.tolerance and self.min_gain is not None:
            raise ValueError("tolerance and min_gain contradict each other. Keep one")
        return self


class HubSettings(Settings):
    repo_id: str | None = Field(
        None, pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$", description="Publish each release to this Hub repository."
    )
    private: bool = Field(True, description="Create the repository private, and refuse to push to a public one.")
    merge: bool = Field(False, description="Publish the adapter merged into its base model.")
    checkpoints: bool = Field(False, description="Also upload each checkpoint, to the branch `checkpoints`.")
    keep_checkpoints: int | None = Field(
        None, ge=1, description="How many of a run's newest checkpoints stay on the Hub. Default: all."
    )
    token_block: str | None = Field(
        None, description="The name of a Prefect Secret block that holds the Hub token. Default: HF_TOKEN or the login."
    )


class WandbSettings(Settings):
    project: str | None = Field(None, description="Log to this Weights & Biases project.")
    entity: str | None = Field(None, description="The W&B user or team.")
    group: str | None = Field(None, description="The W&B group.")
    name: str | None = Field(None, description="The run's name in W&B. Default: the recipe's name and the run id.")
    tags: Names = Field(default_factory=list, description="W&B tags.")
    mode: Literal["online", "offline"] | None = Field(
        None, description="offline keeps the log in the run folder, for `wandb sync`. Default: WANDB_MODE, or online."
    )
    key_block: str | None = Field(
        None, description="The name of a Prefect Secret block that holds the API key. Default: WANDB_API_KEY."
    )


class MlflowSettings(Settings):
    experiment: str | None = Field(
        None, description="Log to this MLflow experiment, and register each release as a version of the model `name`."
    )
    tracking_uri: str | None = Field(None, description="The MLflow server. Default: MLFLOW_TRACKING_URI.")


class ComputeSettings(Settings):
    processes: int | Literal["auto"] = Field(
        "auto", description="Processes on each machine. auto: one for each free GPU, or one."
    )
    strategy: Literal["auto", "ddp", "fsdp"] = Field(
        "auto",
        description="ddp copies the model to each GPU, and fsdp shards it. auto: fsdp if the model does not fit one "
        "GPU, or as `accelerate_config` says.",
    )
    machines: int | None = Field(
        None,
        ge=1,
        description="Train on this many machines: pods of `tuneyard deploy`, or hosts that run `tuneyard join`. "
        "Default: one, or the Slurm job's.",
    )
    main_address: str | None = Field(
        None,
        description="The address at which the other machines reach the one that runs the flow. Default: its host "
        "name, or its pod's address.",
    )
    accelerate_config: OptionalPath = Field(
        None, description="Your own accelerate config file. The `compute` keys and `model.dtype` override it."
    )
    micro_batch_tokens: int | Literal["auto"] = Field(
        "auto", description="The maximum number of tokens in one forward pass. A longer row runs alone."
    )
    activation_checkpointing: bool | Literal["auto"] = Field(
        "auto", description="Gradient checkpointing, which saves memory. auto: only when the longest row would not fit."
    )
    share_prefixes: bool | Literal["auto"] = Field(
        "auto",
        description="Prefix sharing: compute the tokens that rows start with in common only once. auto: for every "
        "model where the result is the same.",
    )
    fused_kernels: bool | Literal["auto"] = Field(
        "auto",
        description="The Hub's fused GPU kernels. auto uses those that pass a probe, and downloads them only if "
        "`model.name` is a Hub id. true is transformers' `use_kernels`. Ignored without CUDA.",
    )
    env: dict[str, str] = Field(
        default_factory=dict,
        description="Environment variables for the subprocesses that prepare data, train and score.",
    )

    @field_validator("processes", "micro_batch_tokens")
    @classmethod
    def _positive(cls, value: int | str) -> int | str:
        if isinstance(value, int) and value < 1:
            raise ValueError("must be auto, or 1 or more")
        return value

    @field_validator("env")
    @classmethod
    def _no_secret_names(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if SECRET_NAME.search(name.upper()) and not REFERENCE.fullmatch(value):
                raise ValueError(f"{name} is a secret, and recipes are stored and shown. Set it in the environment")
        return env


class Recipe(Settings):
    """What to train, on what, and where the result goes. Each method has its own subclass."""

    info: ClassVar[MethodInfo]
    # The default peak learning rates with LoRA and without.
    learning_rates: ClassVar[tuple[float, float]] = (2e-4, 2e-5)
    # Values of `model.name` that the method builds from a config, with nothing to fetch.
    built_in_models: ClassVar[tuple[str, ...]] = ()
    # The keys among `other_models` that may name an adapter on another base than the model's.
    standalone_models: ClassVar[tuple[str, ...]] = ()
    # Values of `train.optim` that the method builds itself.
    own_optimizers: ClassVar[tuple[str, ...]] = ()
    # Whether its encoder can cut plain text into windows.
    splits_text: ClassVar[bool] = False

    # The values that `secrets.sealed` took out of the settings. They are never dumped or printed.
    _secrets: dict[str, str] = PrivateAttr(default_factory=dict)

    method: str = Field(description="The training method.")
    name: str | None = Field(
        None,
        description="The name that its runs and releases are stored under. Default: the recipe's file name, or the "
        "method.",
    )
    seed: int = Field(42, ge=0, lt=2**32, description="Seeds the weights, the order of the rows and every sample.")
    output_dir: PathOrStore = Field(
        "runs",
        description="The folder for runs, the registry and prepared data, or a place in object storage such as "
        "s3://bucket/runs.",
    )
    model: ModelSettings = Field(description="The model to start from.")
    lora: LoraSettings = Field(default_factory=LoraSettings, description="The adapter.")
    data: DataSettings = Field(description="The rows.")
    train: TrainSettings = Field(default_factory=TrainSettings, description="The optimisation.")
    evaluate: EvaluateSettings = Field(default_factory=EvaluateSettings, description="How models are scored.")
    gate: GateSettings = Field(default_factory=GateSettings, description="What a model must pass to be released.")
    sweep: SweepSettings = Field(default_factory=SweepSettings, description="What `tuneyard sweep` searches.")
    export: ExportSettings = Field(default_factory=ExportSettings, description="A file to release beside the model.")
    hub: HubSettings = Field(default_factory=HubSettings, description="Publishing to the Hugging Face Hub.")
    wandb: WandbSettings = Field(default_factory=WandbSettings, description="Tracking in Weights & Biases.")
    mlflow: MlflowSettings = Field(default_factory=MlflowSettings, description="Tracking in MLflow.")
    tensorboard: bool = Field(False, description="Write a TensorBoard log in the run's folder.")
    compute: ComputeSettings = Field(
        default_factory=ComputeSettings, description="Speed and memory. Nothing here changes the mathematics."
    )

    @property
    def release_name(self) -> str:
        """The name under which runs and releases are filed."""
        return self.name or self.method

    @property
    def learning_rate(self) -> float:
        return self.train.learning_rate or self.learning_rates[0 if self.lora.enabled else 1]

    @property
    def answer_limit(self) -> int | None:
        """The most tokens of a generated test answer, where the recipe sets one."""
        return getattr(self.evaluate, "max_new_tokens", None)

    def parts_of(self, metric: str) -> list[str]:
        """The metrics that this one is made of, which are scored with it."""
        return []

    def other_models(self) -> dict[str, str]:
        """Further models that the method needs, by recipe key. Each is pinned and fetched before the run."""
        return {}

    def data_identity(self) -> dict[str, Any]:
        """The settings that decide the prepared data, beside the content of the files and the tokenizer."""
        data = self.data.model_dump(
            exclude={"train", "validation", "test", "max_bad_fraction", "max_age"}, exclude_defaults=True
        )
        sources = self.data.sources
        if self.data.is_mixture:
            data["train"] = [source.own_settings for source in sources]
        is_sampled = self.data.max_rows or any(source.weight or source.max_rows for source in sources)
        return {
            "method": self.method,
            "data": data,
            "seed": self.seed if is_sampled else None,
            "special_tokens": self.model.tokenizer.special_tokens,
            "config": self.model.config,
        }

    def weights_identity(self) -> dict[str, Any]:
        """Sections as the run's identity holds them, where they name code, which counts by its content."""
        return {}

    def scoring_identity(self) -> dict[str, Any]:
        """The settings outside `evaluate` that decide a model's scores on given rows."""
        return {"max_length": self.data.max_length} | self.data.model_dump(include={"long_text"}, exclude_defaults=True)

    @field_validator("name")
    @classmethod
    def _folder_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r'[^\x00-\x1f/\\:*?"<>|. ][^\x00-\x1f/\\:*?"<>|]{0,99}', name):
            raise ValueError('names a folder: use up to 100 characters, none of / \\ : * ? " < > |, and no leading dot')
        return name

    @model_validator(mode="after")
    def _settings_fit_together(self) -> Self:
        if not self.lora.enabled and self.model.quantization != "none":
            raise ValueError("quantised weights cannot be trained. Turn lora.enabled on, or model.quantization to none")
        if not self.lora.enabled and self.model.adapter:
            raise ValueError(
                "model.adapter needs lora.enabled. To train all of its weights, merge it with `tuneyard export` "
                "and name the result in model.name"
            )
        if self.hub.checkpoints and not self.hub.repo_id:
            raise ValueError("hub.checkpoints needs hub.repo_id")
        if self.mlflow.tracking_uri and not self.mlflow.experiment:
            raise ValueError("mlflow.tracking_uri needs mlflow.experiment")
        if hasattr(self, "info"):  # a plain `Recipe` has none, and a flow checks it again as its own method's
            self._check_metrics()
            self._check_data()
            for name, settings in self.evaluate.sets.items():
                self._check_set(f"evaluate.sets.{name}", settings)
        for key, text in _texts(self.model_dump()):
            if SECRET_VALUE.search(text):
                raise ValueError(f"{key} holds a credential, and recipes are stored and shown. Use the environment")
        return self

    def _check_data(self) -> None:
        if self.data.long_text == "split" and not self.splits_text:
            raise ValueError(f"data.long_text: the rows of {self.method} cannot be split into windows. Leave it out")
        for number, source in enumerate(self.data.sources):
            if source.system_prompt and "system_prompt" not in type(self.data).model_fields:
                raise ValueError(
                    f"data.train.{number}.system_prompt: the rows of {self.method} have no system turn. Leave it out"
                )

    def _check_set(self, key: str, settings: SetSettings) -> None:
        metric, info = settings.metric, self.info
        choices = [name for name in (*info.metrics, *info.optional_metrics) if name not in info.undirected]
        if settings.task and info.task.pipeline_tag != "text-generation":
            raise ValueError(f"{key}.data: lm-eval scores text models, and not those of {self.method}. Name a file")
        if not settings.task and ":" not in metric and metric not in choices:
            listing = ", ".join((*choices, "module:function for your own"))
            raise ValueError(f'{key}.metric: there is no metric "{metric}". Choose from {listing}')
        if settings.system_prompt and "system_prompt" not in type(self.data).model_fields:
            raise ValueError(f"{key}.system_prompt: the rows of {self.method} have no system turn. Leave it out")

    def _check_metrics(self) -> None:
        for metric in self.evaluate.metrics:
            if ":" not in metric and metric not in (*self.info.metrics, *self.info.optional_metrics):
                choices = ", ".join((*self.info.optional_metrics, "module:function for your own"))
                raise ValueError(f'evaluate.metrics: there is no metric "{metric}". Choose from {choices}')
        scored = [*self.info.metrics, *(metric.rpartition(":")[2] for metric in self.evaluate.metrics)]
        _require_scored("gate.metric", self.gate.metric, scored)
        # It comes with every generated answer.
        scored += ["stop_rate"] if "stop_rate" in self.info.optional_metrics else []
        for metric in self.gate.floors:
            _require_scored("gate.floors", metric, scored)


def _require_scored(key: str, metric: str, scored: list[str]) -> None:
    if metric not in scored:
        choices = ", ".join(scored)
        raise ValueError(f'{key}: "{metric}" is not scored. Add it to evaluate.metrics, or choose from {choices}')


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}" if key else name)
