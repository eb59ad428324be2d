"""The typed records that steps hand on and that run folders hold."""

import json
import logging
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from ..errors import DamagedFile, NewerFormat
from .files import write_text
from .locations import PortablePath, is_mirrored

logger = logging.getLogger(__name__)


@cache
def warn_once(warning: str) -> None:
    """A command reads the same stored file many times."""
    logger.warning("%s", warning)


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="null")


class StoredRecord(Record):
    """A record that is a JSON file of its own."""

    file_name: ClassVar[str]  # where the folder that holds it has only one of its kind
    newest_format: ClassVar[int] = 1

    format_version: int = 1

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            values = json.loads(path.read_bytes())
            if isinstance(values, dict) and values.get("format_version", 1) > cls.newest_format:
                raise NewerFormat(f"{path} was written by a newer Tuneyard. Upgrade to open it.")
            return cls.model_validate(values)
        except (ValueError, TypeError, FileNotFoundError):
            raise DamagedFile(f"{path} is {'damaged' if path.exists() else 'missing'}.") from None

    @classmethod
    def read_if_present(cls, path: Path) -> Self | None:
        """A damaged file counts as missing. The caller makes it again, or finds what it said elsewhere."""
        if not path.is_file() and is_mirrored(path):
            from .mirror import fetch_all_but_weights  # its own files are records

            fetch_all_but_weights(path)
        try:
            return cls.read(path) if path.is_file() else None
        except DamagedFile as error:
            warn_once(f"{error} It is passed over.")
            return None

    def save_in(self, folder: Path) -> None:
        self.write(folder / self.file_name)

    @classmethod
    def stored_in(cls, folder: Path) -> Self | None:
        return cls.read_if_present(folder / cls.file_name)


class ModelSource(Record):
    """A model, adapter or tokenizer, pinned to its content."""

    path: PortablePath | None = None  # the files on this machine; None for a model made from a config
    hub_id: str | None = None
    commit: str  # the Hub commit, or a hash of a folder's files


class StartingModel(Record):
    base: ModelSource
    adapter: ModelSource | None = None
    tokenizer: ModelSource
    others: dict[str, ModelSource] = Field(default_factory=dict)  # further models that a method needs, by recipe key
    weight_bytes: int = 0


class RowCounts(Record):
    train: int = 0
    validation: int = 0
    test: int = 0


class RowText(Record):
    """A row as the model gets it."""

    text: str  # all that the model sees
    trained: list[str]  # the spans that carry loss


class SourceSummary(Record):
    """What one entry of `data.train` gives to an epoch."""

    name: str
    rows: int  # with repeats
    available_rows: int  # the training rows that it has
    tokens: int
    trained_tokens: int


class DataSummary(Record):
    """What became of the rows."""

    rows_read: int
    rows_kept: int
    rows: RowCounts
    dropped: dict[str, int] = Field(default_factory=dict)  # by reason
    truncated: int = 0
    truncated_fraction: float = 0.0  # the share of the kept rows' tokens that truncation loses
    tokens: int = 0  # in the training rows
    trained_tokens: int = 0  # those that carry loss
    lengths: dict[str, int] = Field(default_factory=dict)  # min, median, p95 and max tokens of a training row
    files: dict[str, str] = Field(default_factory=dict)  # the content hash of each data file
    sources: list[SourceSummary] = Field(default_factory=list)  # where `data.train` has several
    warnings: list[str] = Field(default_factory=list)


class PromptDefaults(Record):
    """What comes with a prompt that brings none of its own."""

    system: str | None = None
    tools: list[dict[str, Any]] | None = None


class Training(StoredRecord):
    """How the model was made. A run is trained once this file and the model exist."""

    file_name = "training.json"

    steps: int
    kept_step: int  # the step whose weights are the model
    resumed_from_step: int | None = None
    stopped_early: bool = False
    train_seconds: float
    trainable_parameters: int
    total_parameters: int
    tokens: int = 0  # in the rows of all steps
    computed_tokens: int = 0  # those that went through the model, after prefix sharing
    peak_memory_bytes: int = 0  # of the main process in the last attempt: on its GPU, or else resident
    precision: str  # for people
    # The first release stored this only as the first word of `precision`.
    dtype: str = Field(default_factory=lambda fields: fields["precision"].partition(" ")[0])
    reads_images: bool = False  # its class has a vision tower, even if it was trained on text alone
    hardware: str
    versions: dict[str, str]
    files: dict[str, int] = Field(default_factory=dict)  # the size of each file of the model
    model_hash: str = ""
    warnings: list[str] = Field(default_factory=list)


CLASS = "class"  # the name of the slices that are found by themselves
SOURCE = "source"  # the name of the slices that the entries of `data.train` make
FEWEST_GROUPS = 10  # the distinct rows that a bootstrap interval takes
MATCHED_PAIR = "matched pair"
_PAIR_METRICS = ("preference_accuracy", "reward_accuracy", "reward_margin")


class Classes(Record):
    """The classes of a data set whose answers are labels, tool calls, or JSON with a label in one field."""

    kind: Literal["label", "tool", "field"]
    field: str | None = None
    counts: dict[str, int] = Field(default_factory=dict)  # rows, by class
    free_sources: list[str] = Field(default_factory=list)  # those of a mixture whose answers are free text


class FullPrompt(Record):
    """All that a model was given of a dialogue, as text."""

    system: str = ""
    tools: str = ""  # as JSON
    prompt: str  # the other turns, with their tool calls


class RowScore(Record):
    """One model's result on one test row."""

    index: int  # the row's place in the test sample
    group: str = ""  # the hash that decided its split
    values: dict[str, float]  # by metric
    weights: dict[str, float] = Field(default_factory=dict)  # a value's weight in the mean, such as tokens; default 1
    prompt: str | None = None
    reference: str | None = None
    answer: str | None = None
    # PNG data: URIs that show the prompt, the reference and the answer, where a method has pictures.
    prompt_images: list[str] = Field(default_factory=list)
    reference_image: str | None = None
    answer_image: str | None = None
    # The row's value in each column of `evaluate.slices`, and under CLASS its label or the tool that it calls.
    slices: dict[str, str] = Field(default_factory=dict)
    answer_class: str | None = None  # the label or tool that the model gave, where rows have classes
    # The answer and the reference as chat messages, where their text has a template's wrapper or calls a tool.
    answer_message: dict[str, Any] | None = None
    reference_message: dict[str, Any] | None = None
    # For rewards: the answer's tokens, and the tool calls and results that came before it.
    answer_ids: list[int] | None = None
    earlier_turns: list[dict[str, Any]] | None = None
    full_prompt: FullPrompt | None = None  # only where a judge grades the answer

    def unit(self, metric: str | None) -> str:
        """What one value of the metric stands for. A rated answer is half a pair, so it is matched with others."""
        is_rated = ("chosen_log_probability" in self.values) != ("rejected_log_probability" in self.values)
        return MATCHED_PAIR if is_rated and metric in _PAIR_METRICS else "row"


class Scores(StoredRecord):
    """One model's results on the test sample."""

    metrics: dict[str, float]
    lower_is_better: list[str] = Field(default_factory=list)
    undirected: list[str] = Field(default_factory=list)  # metrics, such as a length, that have no better side
    vocabulary: str = ""  # a hash of the tokenizer: losses under different ones do not compare
    test_tokens: str | None = None  # as in the prepared data; None in the first release's files
    truncated: int = 0  # the rows that were too long for this model, and were cut
    classes: list[str] = Field(default_factory=list)  # the answer classes that are no invented labels
    rows: list[RowScore] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)

    def unit(self, metric: str | None) -> str:
        return self.rows[0].unit(metric) if self.rows else "row"


class Check(Record):
    """One comparison that the gate made."""

    kind: Literal["gate metric", "floor", "slice", "best release", "other metric", "feed", "set", "export"]
    subject: str  # what was compared on, for people: "all test rows", "class: card_arrival", or a set's name
    metric: str | None = None
    baseline: str | None = None  # "starting model", or the run id of the release that it was compared with
    rows: int
    value: float | None = None
    baseline_value: float | None = None
    gain: float | None = None  # above 0 is better, whichever way the metric runs
    interval: tuple[float, float] | None = None  # of the gain
    passed: bool
    reason: str  # one plain sentence


class Verdict(StoredRecord):
    """What the gate compared, and what it decided."""

    file_name = "verdict.json"

    verdict: Literal["passed", "refused", "waiting"]
    judged: bool  # false when there was too little to compare
    reason: str  # one or two plain sentences
    metric: str
    baseline: str  # "starting model", or the run id of the release that it was compared with
    rows: int
    baseline_value: float | None = None
    value: float | None = None
    gain: float | None = None  # above 0 is better, whichever way the metric runs
    interval: tuple[float, float] | None = None  # of the gain
    confidence: float = 0.95
    key: str = ""  # a hash of the model and the settings that it was reached on
    checks: list[Check] = Field(default_factory=list)
    could_miss: float | None = None  # the largest loss in `metric` that these test rows could have hidden
    best: str | None = None  # the release that stays the best if this model is released; None if it becomes the best

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"


class Metrics(Record):
    before: dict[str, float] = Field(default_factory=dict)  # the starting model
    after: dict[str, float] = Field(default_factory=dict)
    release: dict[str, float] = Field(default_factory=dict)  # the release that the gate compared it with


# "replaced" is an earlier release. "superseded" waited, and another run has been released since it was judged.
Status = Literal["current", "replaced", "rolled back", "waiting", "superseded", "refused", "running", "unfinished"]


class RunResult(StoredRecord):
    """What a flow returns, `--json` prints and result.json holds."""

    file_name = "result.json"

    name: str
    method: str
    run_id: str
    run_dir: PortablePath
    model_dir: PortablePath
    cached: bool  # nothing was trained this time
    steps: int
    resumed_from_step: int | None
    train_seconds: float
    rows: RowCounts
    metrics: Metrics
    gate: Verdict
    released: bool
    status: Status | None = None  # None in the first release's files
    unchanged: bool = False  # nothing was trained, scored anew or released this time
    rescored: bool = False  # its scores or the gate's settings have changed since it was released on `gate`
    hub_url: str | None = None
    warnings: list[str] = Field(default_factory=list)


class StoredMemoryPlan(StoredRecord):
    """What `auto` came to at the first start. A resumed run must cut its steps the same way to round the same way."""

    file_name = "compute.json"

    micro_batch_tokens: int
    activation_checkpointing: bool
    asked: list[Any]  # the recipe's own two values


class SetEvaluation(Record):
    """The keys of the scores on one of `evaluate.sets`."""

    before: str
    after: str
    release: str | None = None
    best: str | None = None
    trained_rows: int = 0  # how many of its rows are among the training rows too


class Evaluation(StoredRecord):
    """The keys of the scores that a run's result rests on."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
    file_name = "evaluation.json"

    before: str | None = None
    after: str | None = None
    release: str | None = None  # the current release's scores, when it was the baseline
    release_id: str | None = None
    best: str | None = None  # the best earlier release's scores, when that is not the current one
    best_id: str | None = None
    sets: dict[str, SetEvaluation] = Field(default_factory=dict)
    scoring_key: str | None = Field(None, alias="questions")  # a hash of the test rows and of how they are scored
    comparable_key: str | None = None  # the same, without what changes no metric's value; None in older files
    after_release: bool = False  # it passed the gate and was released on other scores or settings than these
    warnings: list[str] = Field(default_factory=list)  # those that rest on several scores, or on the training's log


class Progress(Record):
    """How far a heavy step has come."""

    label: str
    done: int
    total: int
    loss: float | None = None
    is_training: bool = False  # it counts optimizer steps, and a request to stop is given time to save
